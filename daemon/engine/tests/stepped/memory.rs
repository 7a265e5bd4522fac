//! What an exchange holds does not grow with its pairs of ranks.

use muster_api::Kind;

use crate::nodes::{Nodes, signature};

const MIB: u64 = 1 << 20;
const BLOCK: u64 = 64 << 10;

#[test]
fn an_alltoallv_among_many_ranks_holds_no_more_than_the_early_budget_for_late_ones() {
    for (count, each) in [(2, 40), (3, 24)] {
        let mut nodes = Nodes::new((0..count * each).map(|rank| rank / each), MIB);
        let (size, punctual) = ((count * each) as u32, ((count - 1) * each + 1) as u32);
        let post = |nodes: &mut Nodes, rank| nodes.post(rank, signature(Kind::Alltoallv, 0), BLOCK);
        let mut tickets: Vec<_> = (0..punctual).map(|rank| post(&mut nodes, rank)).collect();
        nodes.settle();
        // The last node's one punctual rank has all that could be sent to it.
        let held = nodes.arrived[count - 1] - u64::from(punctual - 1) * BLOCK;
        assert!(held <= MIB * 9 / 8, "{held} bytes wait on {count} nodes");
        tickets.extend((punctual..size).map(|rank| post(&mut nodes, rank)));
        nodes.settle();
        assert!(tickets.iter().all(|ticket| nodes.answers[ticket].is_ok()));
        assert!(nodes.most_queued <= 13 * MIB, "{} bytes were queued on {count} nodes", nodes.most_queued);
    }
}

#[test]
fn what_arrives_for_a_rank_that_has_called_is_written_however_far_behind_the_engine_is() {
    let mut nodes = Nodes::new((0..80).map(|rank| rank / 40), MIB);
    let tickets: Vec<_> = (0..80).map(|rank| nodes.post(rank, signature(Kind::Alltoallv, 0), BLOCK)).collect();
    nodes.settle();
    assert!(tickets.iter().all(|ticket| nodes.answers[ticket].is_ok()));
    assert!(nodes.most_held <= MIB / BLOCK, "{} slabs waited", nodes.most_held);
}
