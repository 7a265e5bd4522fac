//! What engines do for ranks that run collectives by themselves.

use std::time::Duration;

use muster_api::{ErrorKind, Kind, Node, Rank};
use muster_engine::Engine;

use crate::nodes::{Nodes, WORLD, signature};

const SECOND: Duration = Duration::from_secs(1);

fn direct(node_of: &[usize]) -> Nodes {
    let mut nodes = Nodes::new(node_of.iter().copied(), 1 << 20);
    nodes.engines.iter_mut().for_each(|engine| engine.open_direct(WORLD));
    nodes
}

#[test]
fn a_collective_that_one_rank_posts_is_redirected_on_every_node_that_waits_for_it() {
    let (mut nodes, call) = (direct(&[0, 0, 1]), signature(Kind::Allreduce, 8));
    (0..3).for_each(|rank| nodes.engine(rank).advance_to(Rank(rank), WORLD, 5).unwrap());
    nodes.watch(2, 5, call, None).unwrap();
    nodes.wait(SECOND);
    assert_eq!(nodes.redirects, [[]; 2]);
    let early = [(); 2].map(|()| nodes.post(0, call, 8));
    nodes.settle();
    assert_eq!(nodes.redirects, [[5]; 2]);
    let late = [1, 2].map(|rank| nodes.post(rank, call, 8));
    nodes.settle();
    assert_eq!(nodes.redirects, [[5, 6]; 2]);
    assert!([early[0], late[0], late[1]].iter().all(|ticket| nodes.answers[ticket].is_ok()));
}

#[test]
fn a_stall_that_ends_leaves_nothing_behind() {
    let mut nodes = direct(&[0, 1]);
    (0..2).for_each(|rank| nodes.watch(rank, 3, signature(Kind::Barrier, 0), Some(2 * SECOND)).unwrap());
    nodes.wait(SECOND);
    assert_eq!(nodes.engine(0).waiters().collect::<Vec<_>>(), [(WORLD, Rank(0))]);
    nodes.engine(0).unwatch(Rank(0), WORLD);
    nodes.engine(1).advance_to(Rank(1), WORLD, u64::MAX).unwrap();
    nodes.wait(5 * SECOND);
    assert!(nodes.engines.iter().all(Engine::is_idle) && nodes.failures.iter().all(Vec::is_empty));
    (0..2).for_each(|rank| nodes.engine(rank).free(Rank(rank), WORLD).unwrap());
    nodes.settle();
    assert_eq!(nodes.forgotten, [true; 2]);
}

#[test]
fn a_stalled_rank_has_its_deadline_its_signature_compared_and_its_partners_checked() {
    let failure = |stall: &dyn Fn(&mut Nodes)| {
        let mut nodes = direct(&[0, 1, 1]);
        nodes.watch(0, 7, signature(Kind::Allreduce, 8), Some(SECOND)).unwrap();
        stall(&mut nodes);
        nodes.wait(3 * SECOND);
        let (from, error) = nodes.failures[0].remove(0);
        (from, error.kind(), error.ranks().to_vec())
    };
    let other = |bytes| move |nodes: &mut Nodes| nodes.watch(1, 7, signature(Kind::Allreduce, bytes), None).unwrap();
    assert_eq!(failure(&other(8)), (7, ErrorKind::Timeout, vec![2]));
    assert_eq!(failure(&other(9)), (7, ErrorKind::Mismatch, vec![]));
    let lost = |nodes: &mut Nodes| nodes.engine(0).node_lost(Node(1), "it is silent");
    assert_eq!(failure(&lost), (7, ErrorKind::RankFailed, vec![1, 2]));
}

#[test]
fn a_node_that_runs_a_copy_does_not_wait_for_one_that_skips_it_before_or_after() {
    for (kind, is_asked_first) in
        [Kind::Allreduce, Kind::Broadcast].into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let mut nodes = direct(&[0, 1]);
        let ticket = nodes.post(1, signature(kind, 8), 8);
        if is_asked_first {
            nodes.settle();
        }
        nodes.engine(0).settle(WORLD, 1);
        nodes.engine(0).advance_to(Rank(0), WORLD, 1).unwrap();
        nodes.settle();
        assert!(nodes.answers[&ticket].is_ok() && nodes.engines.iter().all(Engine::is_idle));
    }
}

#[test]
fn a_node_whose_rank_leaves_says_what_it_has_skipped() {
    let mut nodes = direct(&[0, 1]);
    nodes.engine(0).settle(WORLD, 1);
    nodes.engine(0).advance_to(Rank(0), WORLD, 1).unwrap();
    nodes.engine(0).free(Rank(0), WORLD).unwrap();
    nodes.settle();
    assert!(nodes.engine(1).is_settled(WORLD, 0, &signature(Kind::Allreduce, 8)));
}
