//! Each test breaks right schedules, and expects the checker to name the fault.

use muster_api::{Dtype, Kind, Node, Rank, Reduction, Signature};
use muster_schedule::{Fault, Part, Placement, Schedule, Step, Step::*, Value, check};

use crate::{chosen, even, forcing, schedules, signature};

#[derive(Clone)]
struct Case {
    signature: Signature,
    placement: Placement,
    schedules: Vec<Schedule>,
}

impl Case {
    fn new(kind: Kind, name: &str, placement: Placement) -> Case {
        let signature = forcing(signature(kind, 4096), name);
        let schedules = schedules(&chosen(&signature, &placement), &signature, &placement);
        assert_eq!(check(&signature, &placement, &schedules), Ok(()));
        Case { signature, placement, schedules }
    }

    fn with(mut self, node: usize, index: usize, step: Step) -> Case {
        self.schedules[node].steps[index] = step;
        self
    }

    fn plus(mut self, node: usize, step: Step) -> Case {
        self.schedules[node].steps.push(step);
        self
    }

    fn cut(mut self, node: usize, steps: usize) -> Case {
        self.schedules[node].steps.truncate(steps);
        self
    }

    fn under(mut self, change: impl FnOnce(&mut Signature)) -> Case {
        change(&mut self.signature);
        self
    }

    fn fault(&self) -> Option<Fault> {
        check(&self.signature, &self.placement, &self.schedules).err().map(|flaw| flaw.fault)
    }
}

const HALF: Part = Part { index: 0, of: 2 };

fn read(rank: u32, block: u32, part: Part) -> Step {
    Read { rank: Rank(rank), block, part }
}

fn write(rank: u32, block: u32, value: u32) -> Step {
    Write { rank: Rank(rank), block, value: Value(value) }
}

fn send(to: u32, message: u32, value: u32) -> Step {
    Send { to: Node(to), message, value: Value(value) }
}

fn recv(from: u32, message: u32) -> Step {
    Recv { from: Node(from), message, part: Part::WHOLE }
}

fn combine(inputs: &[u32], terms: Option<u32>) -> Step {
    Combine { inputs: inputs.iter().copied().map(Value).collect(), terms }
}

/// Two nodes of one rank, each with: read, send, receive, combine, write.
fn swap() -> Case {
    Case::new(Kind::Allreduce, "recursive_doubling", even(2, 1))
}

/// One node of three ranks: three reads, combine, write.
fn local_reduce() -> Case {
    Case::new(Kind::Reduce, "flat", even(1, 3))
}

#[test]
fn a_flaw_says_where_it_is() {
    let case = swap().with(1, 3, combine(&[2, 0], Some(3)));
    let flaw = check(&case.signature, &case.placement, &case.schedules).unwrap_err();
    assert_eq!(flaw.to_string(), format!("node 1, step 3: {}", Fault::WrongTerms));
}

#[test]
fn steps_that_name_what_does_not_exist_are_caught() {
    assert_eq!(Case { placement: even(3, 1), ..swap() }.fault(), Some(Fault::ScheduleCount));
    for value in [1, 4, 99] {
        assert_eq!(swap().with(0, 4, write(0, 0, value)).fault(), Some(Fault::NoSuchValue));
    }
    for peer in [0, 2] {
        assert_eq!(swap().with(0, 1, send(peer, 0, 0)).fault(), Some(Fault::NoSuchPeer));
    }
    assert_eq!(swap().with(0, 0, read(0, 0, Part { index: 2, of: 2 })).fault(), Some(Fault::NoSuchPart));
    assert_eq!(swap().with(0, 0, read(0, 1, Part::WHOLE)).fault(), Some(Fault::NoSuchBlock(Rank(0), 1)));
    assert_eq!(local_reduce().plus(0, write(1, 0, 3)).fault(), Some(Fault::NoSuchBlock(Rank(1), 0)));
}

#[test]
fn touching_a_rank_of_another_node_is_caught() {
    assert_eq!(swap().with(0, 0, read(1, 0, Part::WHOLE)).fault(), Some(Fault::ForeignRank(Rank(1))));
    assert_eq!(swap().with(0, 4, write(1, 0, 3)).fault(), Some(Fault::ForeignRank(Rank(1))));
}

#[test]
fn messages_without_exactly_two_like_ends_are_caught() {
    assert_eq!(swap().plus(0, send(1, 1, 0)).fault(), Some(Fault::NeverReceived));
    assert_eq!(swap().plus(0, recv(1, 1)).fault(), Some(Fault::NeverSent));
    assert_eq!(swap().plus(0, send(1, 0, 0)).fault(), Some(Fault::MessageNumber));
    assert_eq!(swap().plus(0, recv(1, 0)).fault(), Some(Fault::MessageNumber));
    assert_eq!(swap().with(0, 1, send(1, 1, 0)).with(1, 2, recv(0, 1)).fault(), Some(Fault::MessageNumber));
    assert_eq!(swap().with(0, 2, Recv { from: Node(1), message: 0, part: HALF }).fault(), Some(Fault::WrongPart));
}

#[test]
fn a_cycle_is_caught_but_a_receive_before_an_independent_send_is_none() {
    let sending =
        |value| swap().with(0, 1, recv(1, 0)).with(0, 2, send(1, 0, value)).with(0, 3, combine(&[0, 1], Some(2)));
    let both = |value| {
        sending(value).with(1, 1, recv(0, 0)).with(1, 2, send(0, 0, value)).with(1, 3, combine(&[1, 0], Some(2)))
    };
    assert_eq!(both(0).fault(), None);
    assert_eq!(both(1).fault(), Some(Fault::Deadlock));
}

#[test]
fn an_order_of_receives_that_cannot_be_granted_is_caught() {
    // Node 1's second message echoes what node 0 makes of its first.
    let taking = |first: u32, second: u32| {
        let mut case = swap();
        let (input, echo) = (1 + first, 1 + second);
        case.schedules[0].steps = vec![read(0, 0, Part::WHOLE), recv(1, first), recv(1, second)];
        case.schedules[0].steps.extend([combine(&[0, input], Some(2)), send(1, 0, 3), write(0, 0, echo)]);
        case.with(1, 3, send(0, 1, 2)).with(1, 4, write(1, 0, 2))
    };
    assert_eq!(taking(0, 1).fault(), None);
    assert_eq!(taking(1, 0).fault(), Some(Fault::Deadlock));
}

#[test]
fn wasted_steps_are_caught() {
    assert_eq!(swap().plus(0, combine(&[0, 2], None)).fault(), Some(Fault::Unused));
    assert_eq!(swap().plus(0, combine(&[0], None)).fault(), Some(Fault::NeedlessCombine));
    assert_eq!(swap().plus(0, read(0, 0, Part::WHOLE)).fault(), Some(Fault::ReadTwice));
    assert_eq!(swap().plus(0, read(0, 0, HALF)).fault(), Some(Fault::ReadTwice));
    let gather = Case::new(Kind::Gather, "direct", even(1, 2));
    assert_eq!(gather.plus(0, combine(&[0, 1], None)).fault(), Some(Fault::NeedlessCombine));
}

#[test]
fn an_output_that_is_not_written_exactly_once_is_caught() {
    assert_eq!(swap().plus(0, write(0, 0, 3)).fault(), Some(Fault::WrittenTwice));
    assert_eq!(swap().cut(1, 4).fault(), Some(Fault::NeverWritten(Rank(1), 0)));
    let ring = Case::new(Kind::Allreduce, "ring", even(2, 1));
    assert_eq!(ring.clone().cut(0, 8).fault(), Some(Fault::NeverWritten(Rank(0), 0)));
    assert_eq!(ring.with(0, 8, write(0, 0, 4)).fault(), Some(Fault::WrittenTwice));
}

#[test]
fn a_missing_doubled_or_stray_contribution_is_caught() {
    assert_eq!(local_reduce().with(0, 3, combine(&[0, 2], Some(2))).fault(), Some(Fault::Missing(Rank(1))));
    assert_eq!(local_reduce().with(0, 3, combine(&[0, 1, 2, 1], Some(3))).fault(), Some(Fault::Doubled(Rank(1))));
    let scan = Case::new(Kind::Scan, "flat", even(1, 2));
    assert_eq!(scan.with(0, 2, combine(&[0, 1], Some(2))).fault(), Some(Fault::Stray(Rank(1))));
    let barrier = Case::new(Kind::Barrier, "dissemination", even(2, 1));
    assert_eq!(barrier.with(0, 4, write(0, 0, 0)).fault(), Some(Fault::Missing(Rank(1))));
}

#[test]
fn data_from_the_wrong_place_is_caught() {
    let scatter = Case::new(Kind::Scatter, "direct", even(1, 2));
    assert_eq!(scatter.with(0, 3, write(1, 0, 0)).fault(), Some(Fault::WrongBlock));
    let gather = Case::new(Kind::Gather, "direct", even(1, 2));
    assert_eq!(gather.with(0, 3, write(0, 1, 0)).fault(), Some(Fault::Stray(Rank(0))));
    let reduce_scatter = Case::new(Kind::ReduceScatter, "direct", even(1, 2));
    assert_eq!(reduce_scatter.with(0, 5, combine(&[0, 4], Some(2))).fault(), Some(Fault::WrongBlock));
    assert_eq!(local_reduce().with(0, 1, read(1, 0, HALF)).fault(), Some(Fault::WrongPart));
}

#[test]
fn a_result_that_is_not_completed_exactly_once_and_last_is_caught() {
    assert_eq!(local_reduce().with(0, 3, combine(&[0, 1, 2], None)).fault(), Some(Fault::Incomplete));
    assert_eq!(local_reduce().with(0, 3, combine(&[0, 1, 2], Some(2))).fault(), Some(Fault::WrongTerms));
    assert_eq!(local_reduce().plus(0, combine(&[3], Some(3))).fault(), Some(Fault::CombinedAfterCompletion));
    let barrier = Case::new(Kind::Barrier, "flat", even(1, 2));
    assert_eq!(barrier.with(0, 2, combine(&[0, 1], Some(2))).fault(), Some(Fault::WrongTerms));
}

#[test]
fn ranks_of_an_allreduce_that_combine_in_different_orders_are_caught() {
    assert_eq!(swap().with(1, 3, combine(&[0, 2], Some(2))).fault(), Some(Fault::DifferentBits));
}

#[test]
fn a_half_sum_that_is_rounded_on_two_other_nodes_is_caught() {
    let chain = |nodes, ranks| Case::new(Kind::Reduce, "chain", even(nodes, ranks)).under(|s| s.dtype = Dtype::F16);
    assert_eq!(chain(2, 2).fault(), None);
    assert_eq!(chain(3, 1).fault(), Some(Fault::RoundedTooOften));
    assert_eq!(chain(3, 2).under(|s| s.reduction = Some(Reduction::Max)).fault(), None);
    assert_eq!(chain(2, 2).under(|s| s.reduction = Some(Reduction::Avg)).fault(), Some(Fault::RoundedTooOften));
}

#[test]
fn a_reproducible_result_that_is_not_the_left_fold_is_caught() {
    let steps = |first: &[u32], second: &[u32]| {
        let case = local_reduce().under(|s| s.reproducible = true);
        case.with(0, 3, combine(first, None)).with(0, 4, combine(second, Some(3))).plus(0, write(0, 0, 4))
    };
    assert_eq!(steps(&[0, 1], &[3, 2]).fault(), None);
    assert_eq!(steps(&[1, 0], &[3, 2]).fault(), Some(Fault::OutOfOrder));
    assert_eq!(steps(&[1, 2], &[0, 3]).fault(), Some(Fault::OutOfOrder));
    assert_eq!(steps(&[0, 1], &[3, 2]).under(|s| s.dtype = Dtype::Bf16).fault(), Some(Fault::RoundedTooOften));
}
