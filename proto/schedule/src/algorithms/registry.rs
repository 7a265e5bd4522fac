//! The list of algorithms, which drives selection, forcing and the tests.

use muster_api::Kind::{self, *};

use super::{
    allgather, allreduce, alltoall, barrier, broadcast, gather,
    method::{Algorithm, Order, Pacing},
    reduce, reduce_scatter, scan, scatter,
};
use crate::topology::{pattern::Pattern::*, tree::Tree::*};

const ALLGATHERS: &[Kind] = &[Allgather, Allgatherv];
const REDUCE_SCATTERS: &[Kind] = &[ReduceScatter, ReduceScatterv];
const ALLTOALLS: &[Kind] = &[Alltoall, Alltoallv];

/// Of two that cost the same, the earlier is chosen. A mesh's name lists its phases in the order of running.
static REGISTRY: &[Algorithm] = &[
    Algorithm::new(1, "flat", &[Barrier], barrier::flat::METHOD),
    Algorithm::new(2, "dissemination", &[Barrier], barrier::dissemination::METHOD),
    Algorithm::new(3, "exchange", &[Barrier], allreduce::exchange::METHOD).patterns(&[Direct]),
    Algorithm::new(4, "mesh_exchange_exchange", &[Barrier], allreduce::exchange::METHOD).patterns(&[Direct, Direct]),
    Algorithm::new(10, "flat", &[Broadcast], broadcast::flat::METHOD),
    Algorithm::new(11, "chain", &[Broadcast], broadcast::tree::METHOD).trees(&[Chain]),
    Algorithm::new(12, "binary", &[Broadcast], broadcast::tree::METHOD).trees(&[Binary]),
    Algorithm::new(13, "binomial", &[Broadcast], broadcast::tree::METHOD).trees(&[Binomial]),
    Algorithm::new(14, "alpha", &[Broadcast], broadcast::alpha::METHOD),
    Algorithm::new(15, "double_tree", &[Broadcast], broadcast::double_tree::METHOD),
    Algorithm::new(16, "scatter_ring", &[Broadcast], broadcast::scattered::METHOD).patterns(&[Ring]),
    Algorithm::new(17, "scatter_direct", &[Broadcast], broadcast::scattered::METHOD).patterns(&[Direct]),
    Algorithm::new(18, "scatter_circulant", &[Broadcast], broadcast::scattered::METHOD).patterns(&[Circulant]),
    Algorithm::new(100, "mesh_flat_flat", &[Broadcast], broadcast::mesh::METHOD).trees(&[Flat, Flat]),
    Algorithm::new(101, "mesh_flat_chain", &[Broadcast], broadcast::mesh::METHOD).trees(&[Flat, Chain]),
    Algorithm::new(102, "mesh_chain_flat", &[Broadcast], broadcast::mesh::METHOD).trees(&[Chain, Flat]),
    Algorithm::new(103, "mesh_chain_chain", &[Broadcast], broadcast::mesh::METHOD).trees(&[Chain, Chain]),
    Algorithm::new(104, "mesh_binomial_chain", &[Broadcast], broadcast::mesh::METHOD).trees(&[Binomial, Chain]),
    Algorithm::new(105, "mesh_flat_flat_flat", &[Broadcast], broadcast::mesh::METHOD).trees(&[Flat, Flat, Flat]),
    Algorithm::new(106, "mesh_chain_chain_chain", &[Broadcast], broadcast::mesh::METHOD).trees(&[Chain, Chain, Chain]),
    Algorithm::new(20, "flat", &[Reduce], reduce::flat::METHOD),
    Algorithm::new(21, "chain", &[Reduce], reduce::tree::METHOD).trees(&[Chain]),
    Algorithm::new(22, "binomial", &[Reduce], reduce::tree::METHOD).trees(&[Binomial]),
    Algorithm::new(23, "direct", &[Reduce], reduce::direct::METHOD),
    Algorithm::new(24, "binary", &[Reduce], reduce::tree::METHOD).trees(&[Binary]),
    Algorithm::new(25, "alpha", &[Reduce], reduce::alpha::METHOD),
    Algorithm::new(26, "double_tree", &[Reduce], reduce::double_tree::METHOD),
    Algorithm::new(27, "ring_gather", &[Reduce], reduce::gathered::METHOD).patterns(&[Ring]),
    Algorithm::new(28, "circulant_gather", &[Reduce], reduce::gathered::METHOD).patterns(&[Circulant]),
    Algorithm::new(120, "mesh_flat_flat", &[Reduce], reduce::mesh::METHOD).trees(&[Flat, Flat]),
    Algorithm::new(121, "mesh_flat_chain", &[Reduce], reduce::mesh::METHOD).trees(&[Flat, Chain]),
    Algorithm::new(122, "mesh_chain_flat", &[Reduce], reduce::mesh::METHOD).trees(&[Chain, Flat]),
    Algorithm::new(123, "mesh_chain_chain", &[Reduce], reduce::mesh::METHOD).trees(&[Chain, Chain]),
    Algorithm::new(124, "mesh_chain_binomial", &[Reduce], reduce::mesh::METHOD).trees(&[Chain, Binomial]),
    Algorithm::new(125, "mesh_flat_flat_flat", &[Reduce], reduce::mesh::METHOD).trees(&[Flat, Flat, Flat]),
    Algorithm::new(126, "mesh_chain_chain_chain", &[Reduce], reduce::mesh::METHOD).trees(&[Chain, Chain, Chain]),
    Algorithm::new(30, "flat", &[Allreduce], allreduce::flat::METHOD),
    Algorithm::new(31, "recursive_doubling", &[Allreduce], allreduce::recursive_doubling::METHOD),
    Algorithm::new(32, "ring", &[Allreduce], allreduce::routed::METHOD).patterns(&[Ring]),
    Algorithm::new(33, "direct", &[Allreduce], allreduce::direct::METHOD),
    Algorithm::new(34, "circulant", &[Allreduce], allreduce::routed::METHOD).patterns(&[Circulant]),
    Algorithm::new(35, "direct_ring", &[Allreduce], allreduce::direct_ring::METHOD),
    Algorithm::new(36, "binomial", &[Allreduce], allreduce::binomial::METHOD),
    Algorithm::new(37, "double_tree", &[Allreduce], allreduce::double_tree::METHOD),
    Algorithm::new(38, "exchange", &[Allreduce], allreduce::exchange::METHOD).patterns(&[Direct]),
    Algorithm::new(200, "hierarchical", &[Allreduce], allreduce::hierarchical::METHOD).patterns(&[Ring]),
    Algorithm::new(140, "mesh_ring_ring", &[Allreduce], allreduce::routed::METHOD).patterns(&[Ring, Ring]),
    Algorithm::new(141, "mesh_ring_direct", &[Allreduce], allreduce::routed::METHOD).patterns(&[Ring, Direct]),
    Algorithm::new(142, "mesh_direct_ring", &[Allreduce], allreduce::routed::METHOD).patterns(&[Direct, Ring]),
    Algorithm::new(143, "mesh_direct_direct", &[Allreduce], allreduce::routed::METHOD).patterns(&[Direct, Direct]),
    Algorithm::new(144, "mesh_ring_ring_ring", &[Allreduce], allreduce::routed::METHOD).patterns(&[Ring, Ring, Ring]),
    Algorithm::new(145, "mesh_direct_direct_direct", &[Allreduce], allreduce::routed::METHOD)
        .patterns(&[Direct, Direct, Direct]),
    Algorithm::new(150, "mesh_exchange_exchange", &[Allreduce], allreduce::exchange::METHOD)
        .patterns(&[Direct, Direct]),
    Algorithm::new(151, "mesh_exchange_exchange_exchange", &[Allreduce], allreduce::exchange::METHOD)
        .patterns(&[Direct, Direct, Direct]),
    Algorithm::new(40, "direct", &[Gather, Gatherv], gather::direct::METHOD),
    Algorithm::new(50, "direct", &[Scatter, Scatterv], scatter::direct::METHOD),
    Algorithm::new(60, "ring", ALLGATHERS, allgather::ring::METHOD),
    Algorithm::new(61, "direct", ALLGATHERS, allgather::direct::METHOD),
    Algorithm::new(62, "bruck", ALLGATHERS, allgather::routed::METHOD).patterns(&[Bruck]),
    Algorithm::new(63, "circulant", ALLGATHERS, allgather::routed::METHOD).patterns(&[Circulant]),
    Algorithm::new(201, "hierarchical", ALLGATHERS, allgather::hierarchical::METHOD),
    Algorithm::new(160, "mesh_ring_ring", ALLGATHERS, allgather::routed::METHOD).patterns(&[Ring, Ring]),
    Algorithm::new(161, "mesh_ring_direct", ALLGATHERS, allgather::routed::METHOD).patterns(&[Ring, Direct]),
    Algorithm::new(162, "mesh_direct_ring", ALLGATHERS, allgather::routed::METHOD).patterns(&[Direct, Ring]),
    Algorithm::new(163, "mesh_direct_direct", ALLGATHERS, allgather::routed::METHOD).patterns(&[Direct, Direct]),
    Algorithm::new(164, "mesh_ring_ring_ring", ALLGATHERS, allgather::routed::METHOD).patterns(&[Ring, Ring, Ring]),
    Algorithm::new(165, "mesh_direct_direct_direct", ALLGATHERS, allgather::routed::METHOD)
        .patterns(&[Direct, Direct, Direct]),
    Algorithm::new(70, "ring", REDUCE_SCATTERS, reduce_scatter::ring::METHOD),
    Algorithm::new(71, "direct", REDUCE_SCATTERS, reduce_scatter::direct::METHOD),
    Algorithm::new(72, "circulant", REDUCE_SCATTERS, reduce_scatter::routed::METHOD).patterns(&[Circulant]),
    Algorithm::new(202, "hierarchical", REDUCE_SCATTERS, reduce_scatter::hierarchical::METHOD),
    Algorithm::new(180, "mesh_ring_ring", REDUCE_SCATTERS, reduce_scatter::routed::METHOD).patterns(&[Ring, Ring]),
    Algorithm::new(181, "mesh_ring_direct", REDUCE_SCATTERS, reduce_scatter::routed::METHOD).patterns(&[Ring, Direct]),
    Algorithm::new(182, "mesh_direct_ring", REDUCE_SCATTERS, reduce_scatter::routed::METHOD).patterns(&[Direct, Ring]),
    Algorithm::new(183, "mesh_direct_direct", REDUCE_SCATTERS, reduce_scatter::routed::METHOD)
        .patterns(&[Direct, Direct]),
    Algorithm::new(184, "mesh_ring_ring_ring", REDUCE_SCATTERS, reduce_scatter::routed::METHOD)
        .patterns(&[Ring, Ring, Ring]),
    Algorithm::new(185, "mesh_direct_direct_direct", REDUCE_SCATTERS, reduce_scatter::routed::METHOD)
        .patterns(&[Direct, Direct, Direct]),
    Algorithm::new(80, "pairwise", ALLTOALLS, alltoall::pairwise::METHOD).pacing(Pacing::OneShot),
    Algorithm::new(81, "scheduled", ALLTOALLS, alltoall::pairwise::METHOD).pacing(Pacing::Always(Order::Scheduled)),
    Algorithm::new(82, "rotation", ALLTOALLS, alltoall::pairwise::METHOD).pacing(Pacing::Always(Order::Rotation)),
    Algorithm::new(83, "greedy", ALLTOALLS, alltoall::pairwise::METHOD).pacing(Pacing::Always(Order::Greedy)),
    Algorithm::new(84, "unscheduled", ALLTOALLS, alltoall::pairwise::METHOD).pacing(Pacing::Always(Order::Unscheduled)),
    Algorithm::new(85, "bruck", &[Alltoall], alltoall::bruck::METHOD),
    Algorithm::new(90, "chain", &[Scan, Exscan], scan::chain::METHOD),
    Algorithm::new(91, "recursive_doubling", &[Scan, Exscan], scan::recursive_doubling::METHOD),
    Algorithm::new(92, "flat", &[Scan, Exscan], scan::flat::METHOD),
    Algorithm::new(93, "direct", &[Scan, Exscan], scan::direct::METHOD),
];

/// The algorithms for `kind`. A send and a receive have none.
pub fn algorithms(kind: Kind) -> impl Iterator<Item = &'static Algorithm> {
    REGISTRY.iter().filter(move |algorithm| algorithm.kinds.contains(&kind))
}

/// The algorithm for `kind` that has exactly this name.
pub fn algorithm(kind: Kind, name: &str) -> Option<&'static Algorithm> {
    algorithms(kind).find(|algorithm| algorithm.name == name)
}

/// Their names, for an error message.
pub(crate) fn names(algorithms: impl Iterator<Item = &'static Algorithm>) -> String {
    algorithms.map(|algorithm| algorithm.name).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_distinct_and_not_zero_and_names_are_distinct_within_a_kind() {
        for (index, a) in REGISTRY.iter().enumerate() {
            assert_ne!(a.id, 0);
            for b in &REGISTRY[..index] {
                assert_ne!(a.id, b.id);
                assert!(a.name != b.name || !a.kinds.iter().any(|kind| b.kinds.contains(kind)));
            }
        }
    }
}
