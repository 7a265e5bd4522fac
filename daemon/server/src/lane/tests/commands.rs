//! One lane and the commands of two ranks, step by step.

use std::{
    pin::pin,
    rc::Rc,
    task::{Context, Waker},
    time::{Duration, Instant},
};

use muster_api::{ANY, Count, Dtype, ErrorKind, GroupId, Kind, Node, Rank, Received, Reduction, Result, Signature};
use muster_shm::{Descriptor, Memory, Region, rings::Command};

use super::node::{Arena, Daemon, JOB, Sent};
use crate::{
    job::{LocalRank, Preferences},
    lane::{Groups, GrpcRequest, Submission},
};

struct Lane {
    daemon: Daemon,
    arena: Arena,
    now: Instant,
}

fn signature(kind: Kind) -> Signature {
    Signature { reduction: kind.reduces().then_some(Reduction::Sum), ..Signature::new(kind, Dtype::U32, Count(1)) }
}

impl Lane {
    fn new() -> Lane {
        let now = Instant::now();
        let daemon = Daemon::new(now, &[Node(0); 2], 0, 0, Preferences::default(), Rc::default());
        Lane { daemon, arena: Arena::default(), now }
    }

    fn groups(&mut self) -> &mut Groups {
        &mut self.daemon.jobs.get(self.now, JOB).unwrap().groups
    }

    fn answer(&mut self, rank: u32, slot: u32) -> Option<Result<Received>> {
        while self.daemon.jobs.poll(self.now, &mut Sent::default()) {}
        self.daemon.client(rank).take_answer(slot)
    }

    fn ask(&mut self, rank: u32, command: Command) -> Result<Received> {
        let slot = self.daemon.client(rank).submit(&command, u64::MAX);
        self.answer(rank, slot).expect("there is no answer")
    }

    /// Posts the world's first collective, a sum, and gives its slot and its output.
    fn sum(&mut self, rank: u32, term: u32, timeout: Option<Duration>) -> (u32, Region) {
        let sum = self.arena.store(&[0]);
        let (input, output) = (self.arena.describe(&self.arena.store(&[term])), self.arena.describe(&sum));
        let command =
            Command::Post { group: JOB, sequence: 0, signature: signature(Kind::Allreduce), timeout, input, output };
        (self.daemon.client(rank).submit(&command, u64::MAX), sum)
    }

    fn is_expelled(&mut self, rank: u32) -> bool {
        pin!(self.daemon.client(rank).expelled.notified()).poll(&mut Context::from_waker(Waker::noop())).is_ready()
    }
}

#[test]
fn what_a_rank_submitted_before_it_died_still_runs() {
    let mut lane = Lane::new();
    lane.sum(0, 3, None);
    lane.daemon.jobs.get(lane.now, JOB).unwrap().rank_gone(Rank(0), true).unwrap();
    let (slot, sum) = lane.sum(1, 4, None);
    lane.answer(1, slot).unwrap().unwrap();
    assert_eq!(sum.span(0, 0..4).to_vec(), 7_u32.to_le_bytes());
}

#[test]
fn a_deadline_on_a_board_passes_at_its_time_and_names_the_absent_rank() {
    let mut lane = Lane::new();
    let (slot, _) = lane.sum(0, 1, Some(Duration::from_secs(2)));
    let mut after = |milliseconds| {
        assert_eq!(lane.answer(0, slot), None);
        lane.now += Duration::from_millis(milliseconds);
        lane.daemon.jobs.each(|job| job.tick(lane.now));
    };
    [0, 1999, 1].into_iter().for_each(&mut after);
    let error = lane.answer(0, slot).unwrap().unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[1][..]));
}

#[test]
fn an_unknown_group_is_only_refused_but_a_wrong_descriptor_expels_its_rank() {
    let (mut lane, none) = (Lane::new(), Descriptor::default());
    let post = |group| Command::Post {
        group,
        sequence: 0,
        signature: signature(Kind::Allreduce),
        timeout: None,
        input: none,
        output: none,
    };
    assert_eq!(lane.ask(0, post(GroupId(9))).unwrap_err().argument(), Some("group"));
    assert!(!lane.is_expelled(0));
    assert_eq!(lane.ask(0, post(JOB)).unwrap_err().argument(), Some("input"));
    assert!(lane.is_expelled(0) && !lane.is_expelled(1));
    let slot = lane.daemon.client(0).submit(&Command::Open { group: JOB }, 0);
    assert_eq!(lane.answer(0, slot), None);
}

#[test]
fn a_group_and_its_board_go_with_their_last_member_and_the_job_with_its_last_rank() {
    let (mut lane, group) = (Lane::new(), GroupId(2));
    let members = lane.arena.describe(&lane.arena.store(&[1, 0]));
    let held = |lane: &Lane| (lane.daemon.job.groups.used(), lane.daemon.job.boards.len());
    (0..2).for_each(|rank| _ = lane.ask(rank, Command::Form { group, members }).unwrap());
    for (rank, left) in [(0, (2, 2)), (1, (1, 1))] {
        lane.ask(rank, Command::Free { group }).unwrap();
        assert_eq!(held(&lane), left);
    }
    for rank in 0..2 {
        lane.ask(rank, Command::Leave { crashed: false }).unwrap();
        assert_eq!(lane.daemon.jobs.remove_ended(), rank == 1);
    }
}

#[test]
fn a_receive_can_be_withdrawn_only_until_a_message_has_matched_it() {
    let mut lane = Lane::new();
    let receive = |lane: &mut Lane| {
        let (signature, output) =
            (Signature { root: Rank(1), tag: ANY, ..signature(Kind::Recv) }, lane.arena.store(&[0]));
        let submission =
            Submission { group: JOB, signature, timeout: None, input: Region::NONE, output, memory: Memory::Arena };
        let (caller, request) = (
            LocalRank { rank: Rank(0), preferences: Preferences::default() },
            GrpcRequest::new(u64::MAX, [None, None]),
        );
        lane.groups().post_from_grpc(&caller, submission, request.clone()).unwrap();
        request
    };
    let (first, second) = (receive(&mut lane), receive(&mut lane));
    assert!(lane.groups().withdraw(JOB, &first));
    let (input, output) = (lane.arena.describe(&lane.arena.store(&[5])), Descriptor::default());
    lane.ask(
        1,
        Command::Post { group: JOB, sequence: 0, signature: signature(Kind::Send), timeout: None, input, output },
    )
    .unwrap();
    assert_eq!(second.marks.borrow().outcome, Some(Ok(Received { source: 1, tag: 0, count: 1 })));
    assert!(!lane.groups().withdraw(JOB, &second));
}
