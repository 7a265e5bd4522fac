//! Whole groups on one thread: ranks take seeded turns, over real stages and sockets with short or long queues.

use std::os::{fd::OwnedFd, unix::net::UnixStream};

use muster_api::{Count, Dtype, ErrorKind, Kind, Node, Rank, Reduction, Result, Signature};
use muster_schedule::{Placement, algorithms};
use muster_shm::{
    Mapping, Region, WHOLE,
    stage::{KINDS, Stage},
};
use muster_wire::Keys;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};

use super::{
    call::{Call, Endpoint, Operation, Outcome},
    plan::{Layout, Plan},
};
use crate::wait::Poll;

struct Cluster {
    ranks: Vec<Endpoint>,
    /// A second descriptor of each link's end: this node, the other, and the socket.
    sockets: Vec<(Node, Node, UnixStream)>,
    sequence: u64,
    random: StdRng,
}

fn value(sequence: u64, rank: usize, index: usize) -> u32 {
    (sequence as u32 * 1_000_003 + rank as u32 * 7919).wrapping_add(index as u32).wrapping_mul(2_654_435_761)
}

fn expected(kind: Kind, sequence: u64, size: usize, rank: usize, count: usize) -> Vec<u32> {
    let sum = |index| (0..size).fold(0_u32, |sum, from| sum.wrapping_add(value(sequence, from, index)));
    let gathered = |offset| (0..size * count).map(move |at| value(sequence, at / count, offset + at % count));
    match kind {
        Kind::Allreduce => (0..count).map(sum).collect(),
        Kind::ReduceScatter => (rank * count..(rank + 1) * count).map(sum).collect(),
        Kind::Allgather => gathered(0).collect(),
        Kind::Alltoall => gathered(rank * count).collect(),
        _ => Vec::new(),
    }
}

fn signature(kind: Kind, count: u64) -> Signature {
    match kind {
        Kind::Barrier => Signature::new(kind, Dtype::U8, Count(0)),
        _ => Signature {
            reduction: kind.reduces().then_some(Reduction::Sum),
            ..Signature::new(kind, Dtype::U32, Count(count))
        },
    }
}

/// A rank's input, filled, and its output.
fn buffers(signature: &Signature, sequence: u64, size: u32, rank: u32, in_place: bool) -> (Region, Region) {
    let (kind, len) = (signature.kind, signature.bytes());
    let counts = [kind.input_blocks(Rank(rank), Rank(0), size), kind.output_blocks(Rank(rank), Rank(0), size)];
    let own = if counts[0] == counts[1] { 0 } else { u64::from(rank) * len };
    let offsets = match kind {
        Kind::Allgather if in_place => [own, 0],
        Kind::Allreduce | Kind::ReduceScatter if in_place => [0, own],
        _ => [0, u64::from(counts[0]) * len],
    };
    let mapping = Mapping::create("test", 1 + len * u64::from(counts[0] + counts[1])).unwrap().0.into();
    let [input, output] = [0, 1].map(|side| {
        let first = muster_api::Extent { offset: offsets[side], len };
        Region::new("test", &mapping, muster_api::Blocks::Even { first, count: counts[side], stride: len }, WHOLE)
            .unwrap()
    });
    let count = signature.count.0 as usize;
    for block in 0..counts[0] {
        let data: Vec<u32> = (0..count).map(|at| value(sequence, rank as usize, block as usize * count + at)).collect();
        input.span_mut(block, 0..len).copy_from(bytemuck::cast_slice::<_, u8>(&data).into());
    }
    (input, output)
}

impl Cluster {
    fn new(nodes: &[u32], seed: u64) -> Cluster {
        let placement = Placement::new(nodes.iter().copied());
        let stages: Vec<OwnedFd> = (0..placement.nodes())
            .map(|node| Stage::create(placement.ranks_of(Node(node)).len() as u32).unwrap().1)
            .collect();
        let endpoint = |rank| {
            let here = placement.node_of(Rank(rank));
            let local = placement.ranks_of(here);
            Endpoint {
                stage: Stage::open(&stages[here.index()], local.len() as u32).unwrap(),
                place: local.binary_search(&Rank(rank)).unwrap() as u32,
                layout: Layout { placement: placement.clone(), here, table: Default::default() },
                doorbell: UnixStream::pair().unwrap().0.into(),
                links: Default::default(),
                state: Default::default(),
            }
        };
        let (mut ranks, mut sockets): (Vec<_>, _) = ((0..placement.size()).map(endpoint).collect(), Vec::new());
        let queue = [20_000, 4 << 20][seed as usize % 2];
        for (a, b) in (0..placement.nodes()).flat_map(|a| (0..a).map(move |b| (Node(a), Node(b)))) {
            let (one, other) = UnixStream::pair().unwrap();
            for (here, there, socket) in [(a, b, one), (b, a, other)] {
                rustix::net::sockopt::set_socket_send_buffer_size(&socket, queue).unwrap();
                let secret = |from: Node, to: Node| [(from.0 * 16 + to.0) as u8; 32];
                let keys = Keys { send: secret(here, there), receive: secret(there, here) };
                sockets.push((here, there, socket.try_clone().unwrap()));
                let fds = vec![socket.into(), muster_shm::replay::create().unwrap()];
                let delivery = super::Delivery { state: Default::default(), fds, keys: Some(keys) };
                ranks[placement.ranks_of(here)[0].index()].links.add(there, delivery).unwrap();
            }
        }
        Cluster { ranks, sockets, sequence: 0, random: StdRng::seed_from_u64(seed) }
    }

    /// Each rank that has a signature calls the next operation. The run ends when all are done or stalled. Every
    /// rank that finishes must have the right result. Gives nothing if a call is the daemon's.
    fn run(&mut self, signatures: &[Option<Signature>], in_place: bool) -> Option<Vec<Option<Result<Outcome>>>> {
        let (sequence, size) = (self.sequence, self.ranks.len());
        let mut prepared = Vec::new();
        for (rank, (endpoint, signature)) in self.ranks.iter_mut().zip(signatures).enumerate() {
            let Some(signature) = *signature else { continue };
            let plan = Plan::new(&endpoint.layout, &endpoint.stage, endpoint.place == 0, &signature)?;
            let peers = plan.program.iter().flat_map(|program| &program.peers);
            let route: Vec<usize> = peers.map(|peer| endpoint.links.find(peer.node).unwrap()).collect();
            let (input, output) = buffers(&signature, sequence, size as u32, rank as u32, in_place);
            prepared.push((rank, signature, endpoint, plan, route, input, output));
        }
        self.sequence += 1;
        let mut calls = Vec::new();
        for (rank, signature, endpoint, plan, route, input, output) in &mut prepared {
            let operation = Operation {
                sequence,
                digest: 0,
                signature: *signature,
                input,
                output,
                finished: sequence,
                weight: None,
            };
            calls.push((*rank, *signature, &*output, Call::enter(endpoint, plan, route, operation, in_place)));
        }
        let mut outcomes = vec![None; size];
        while !calls.is_empty() {
            calls.shuffle(&mut self.random);
            let (mut index, mut moved) = (0, false);
            // Some ranks get far ahead while others rest.
            while index < calls.len() {
                let outcome = match calls[index].3.poll() {
                    Ok(Poll::Done(outcome)) => Ok(outcome),
                    Err(error) => Err(error),
                    Ok(poll) => {
                        moved |= matches!(poll, Poll::Moved);
                        index += usize::from(matches!(poll, Poll::Stalled) || self.random.random_bool(0.2));
                        continue;
                    }
                };
                let (rank, signature, output, _) = calls.swap_remove(index);
                if outcome == Ok(Outcome::Finished) {
                    let blocks = (0..output.blocks().count()).map(|block| output.span(block, 0..u64::MAX).to_vec());
                    let right = expected(signature.kind, sequence, size, rank, signature.count.0 as usize);
                    assert!(
                        blocks.collect::<Vec<_>>().concat() == bytemuck::cast_slice(&right),
                        "{signature} at {rank}"
                    );
                }
                (outcomes[rank], moved) = (Some(outcome), true);
            }
            if !moved {
                break;
            }
        }
        Some(outcomes)
    }

    /// All call alike, and must finish. Returns false if the call is the daemon's.
    fn finish(&mut self, signature: Signature, in_place: bool) -> bool {
        let outcomes = self.run(&vec![Some(signature); self.ranks.len()], in_place);
        let hang = outcomes.iter().flatten().find(|&outcome| *outcome != Some(Ok(Outcome::Finished)));
        assert!(hang.is_none(), "{signature}: {outcomes:?}");
        outcomes.is_some()
    }

    /// Does what the daemons do when some rank has given them the operation.
    fn redirect(&self, sequence: u64) {
        for endpoint in &self.ranks {
            endpoint.stage.signals().redirect(sequence);
        }
    }
}

const PLACEMENTS: [&[u32]; 6] =
    [&[0, 1], &[0, 1, 2], &[0, 1, 2, 3, 4, 5], &[0, 0, 1, 1], &[0, 1, 0, 2, 0, 1, 3], &[0, 1, 1, 1, 1, 1]];

#[test]
fn every_algorithm_gives_the_right_result_in_any_order_of_turns() {
    let mut ran = 0;
    for (seed, nodes) in (0..).zip(PLACEMENTS) {
        let mut cluster = Cluster::new(nodes, seed);
        for kind in KINDS.into_iter().filter(|kind| !kind.is_uneven()) {
            for forced in algorithms(kind).map(|algorithm| algorithm.id) {
                let long = if kind == Kind::Allreduce { 150_001 } else { 20_001 };
                for count in [0, 1, 1000, long].into_iter().take(if kind == Kind::Barrier { 1 } else { 4 }) {
                    let in_place = cluster.random.random();
                    ran += u32::from(cluster.finish(Signature { forced, ..signature(kind, count) }, in_place));
                }
            }
        }
    }
    assert!(ran > 300, "{ran}");
}

#[test]
fn an_operation_far_longer_than_its_windows_finishes() {
    for (seed, nodes) in (0..).zip([&[0, 1, 2][..], &[0, 0, 0, 1]]) {
        let mut cluster = Cluster::new(nodes, seed);
        assert!(cluster.finish(signature(Kind::Allreduce, 2_500_003), true));
        for kind in [Kind::Allgather, Kind::ReduceScatter, Kind::Alltoall] {
            assert!(cluster.finish(signature(kind, 400_001), false), "{kind}");
        }
    }
}

#[test]
fn no_algorithm_stalls_between_two_nodes_once_it_is_longer_than_their_lead() {
    for (seed, nodes) in (0..).zip([&[0, 1][..], &[0, 0, 1, 1], &[0, 0, 1]]) {
        let mut cluster = Cluster::new(nodes, seed);
        for kind in [Kind::Allreduce, Kind::Allgather, Kind::ReduceScatter, Kind::Alltoall] {
            let mut finish = |forced| cluster.finish(Signature { forced, ..signature(kind, 500_001) }, false);
            assert!(algorithms(kind).filter(|algorithm| finish(algorithm.id)).count() > 0, "{kind}");
        }
    }
}

#[test]
fn a_redirected_operation_finishes_nowhere_and_its_records_do_not_spoil_the_next() {
    for (seed, nodes) in (0..).zip(PLACEMENTS) {
        let mut cluster = Cluster::new(nodes, seed);
        for round in 0..20 {
            let signature = signature(KINDS[round % 5], [3, 3000][round % 2]);
            let mut signatures = vec![Some(signature); nodes.len()];
            signatures[cluster.random.random_range(0..nodes.len())] = None;
            let outcomes = cluster.run(&signatures, true).unwrap();
            assert!(outcomes.iter().all(Option::is_none), "{signature}: {outcomes:?}");

            cluster.redirect(cluster.sequence);
            let outcomes = cluster.run(&signatures, true).unwrap();
            let redirected = signatures.iter().map(|called| called.map(|_| Ok(Outcome::Redirected)));
            assert_eq!(outcomes, redirected.collect::<Vec<_>>());
            assert!(cluster.finish(signature, true));
        }
    }
}

#[test]
fn a_rank_that_calls_differently_is_found_and_nobody_finishes() {
    for (seed, nodes) in (0..).zip(PLACEMENTS) {
        for odd in 0..nodes.len() {
            let mut signatures = vec![Some(signature(Kind::Allreduce, 4)); nodes.len()];
            signatures[odd] = Some(signature(Kind::Allreduce, 5));
            let outcomes = Cluster::new(nodes, seed).run(&signatures, false).unwrap();
            let errors: Vec<_> = outcomes.into_iter().flatten().map(Result::unwrap_err).collect();
            assert!(!errors.is_empty());
            assert!(errors.iter().all(|error| error.kind() == ErrorKind::Mismatch), "{errors:?}");
        }
    }
}

#[test]
fn bytes_slipped_into_a_link_fail_it_and_name_its_node() {
    let mut cluster = Cluster::new(&[0, 1, 1], 0);
    assert!(cluster.finish(signature(Kind::Allreduce, 4), false));
    let (.., socket) = cluster.sockets.iter_mut().find(|socket| (socket.0, socket.1) == (Node(1), Node(0))).unwrap();
    std::io::Write::write_all(socket, &[0; 64]).unwrap();
    let outcomes = cluster.run(&[Some(signature(Kind::Allreduce, 4)); 3], false).unwrap();
    let error = outcomes[0].clone().unwrap().unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankFailed, &[1, 2][..]), "{error}");
}
