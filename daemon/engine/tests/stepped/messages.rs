//! Receives that are taken back or outlive a death, and round trips.

use muster_api::{ANY, ANY_LIVING, ErrorKind, Kind, Node, Rank, Signature};

use crate::nodes::{Nodes, WORLD, signature};

fn message(kind: Kind, peer: u32) -> Signature {
    Signature { root: Rank(peer), ..signature(kind, 8) }
}

#[test]
fn a_withdrawn_receive_leaves_its_message_to_the_next() {
    let mut nodes = Nodes::new(0..2, 0);
    let [first, second] = [(); 2].map(|()| nodes.post(0, message(Kind::Recv, 1), 8));
    assert!(nodes.engine(0).withdraw(WORLD, first));
    nodes.post(1, message(Kind::Send, 0), 8);
    nodes.settle();
    assert!(!nodes.answers.contains_key(&first) && nodes.answers[&second].is_ok());
    assert!(!nodes.engine(0).withdraw(WORLD, second) && nodes.engine(0).is_idle());
}

#[test]
fn a_receive_from_any_living_rank_fails_only_when_none_is_left() {
    let mut nodes = Nodes::new(0..3, 0);
    let [any, served, last] = [ANY, ANY_LIVING, ANY_LIVING].map(|source| nodes.post(0, message(Kind::Recv, source), 8));
    nodes.engine(1).rank_gone(Rank(1), true).unwrap();
    nodes.settle();
    nodes.post(2, message(Kind::Send, 0), 8);
    nodes.settle();
    assert_eq!(nodes.answers[&any].as_ref().unwrap_err().ranks(), [1]);
    assert!(nodes.answers[&served].as_ref().unwrap().source == 2 && !nodes.answers.contains_key(&last));
    nodes.engine(2).free(Rank(2), WORLD).unwrap();
    nodes.settle();
    assert_eq!(nodes.answers[&last].as_ref().unwrap_err().kind(), ErrorKind::RankFailed);
}

#[test]
fn a_flush_ends_once_a_mismatch_in_what_was_sent_is_known() {
    let mut nodes = Nodes::new(0..2, 0);
    for rank in 0..2 {
        nodes.post(rank, message(Kind::Broadcast, rank), 8);
    }
    let (now, ticket) = (nodes.now, nodes.ticket());
    nodes.engine(0).flush(now, Some(WORLD), ticket);
    nodes.settle();
    assert!(nodes.answers[&ticket].is_ok());
    assert_eq!(nodes.engine(0).free(Rank(0), WORLD).unwrap_err().kind(), ErrorKind::Mismatch);
}

#[test]
fn a_flush_does_not_wait_for_a_lost_node() {
    let mut nodes = Nodes::new(0..3, 0);
    nodes.engine(2).node_lost(Node(0), "it is silent");
    let (now, ticket) = (nodes.now, nodes.ticket());
    nodes.engine(0).flush(now, None, ticket);
    nodes.settle();
    assert!(!nodes.answers.contains_key(&ticket));
    nodes.engine(0).node_lost(Node(2), "it is silent");
    nodes.settle();
    assert!(nodes.answers[&ticket].is_ok() && nodes.engine(0).is_idle());
}
