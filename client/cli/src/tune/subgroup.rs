//! The groups that are timed.

use anyhow::Result;
use muster::Group;
use muster_api::Node;
use muster_schedule::{Placement, Table};

/// A group gets direct links after so many calls. One that had none yet would lose to any that has.
const WARM_UP: usize = 16;

/// Some of a job's ranks, as every rank of the job sees them.
pub(super) struct Subgroup {
    /// Absent on the other ranks.
    pub(super) group: Option<Group>,
    pub(super) placement: Placement,
    /// What the job's daemons choose by.
    pub(super) table: Table,
}

impl Subgroup {
    /// The first `ranks_each` ranks, or as many as there are, of each of the first `nodes` nodes.
    pub(super) fn new(world: &Group, nodes: u32, ranks_each: usize) -> Result<Subgroup> {
        let (node_of, mut taken) = (world.nodes(), vec![0; nodes as usize]);
        let mut is_member = |&rank: &usize| {
            taken.get_mut(node_of[rank]).is_some_and(|taken| {
                *taken += 1;
                *taken <= ranks_each
            })
        };
        let members: Vec<usize> = (0..world.size()).filter(&mut is_member).collect();
        let group = members.contains(&world.rank()).then(|| world.subgroup(&members)).transpose()?;
        if let Some(group) = &group {
            (0..WARM_UP).try_for_each(|_| group.barrier())?;
        }
        let placement = world.table().place(members.iter().map(|&rank| Node(node_of[rank] as u32)));
        Ok(Subgroup { group, placement, table: world.table().clone() })
    }

    pub(super) fn whole(world: &Group) -> Result<Subgroup> {
        Subgroup::new(world, Placement::new(world.nodes()).nodes(), usize::MAX)
    }

    /// The nodes and the ranks on each of the groups to tune: the whole job; then one rank of each node, as in
    /// data parallelism; then each lower power of two of nodes.
    pub(super) fn shapes(job: &Placement) -> Vec<(u32, usize)> {
        let mut shapes = vec![(job.nodes(), usize::MAX)];
        shapes.extend((job.size() > job.nodes()).then_some((job.nodes(), 1)));
        shapes.extend((1..job.nodes().next_power_of_two().ilog2()).rev().map(|bits| (1 << bits, usize::MAX)));
        shapes
    }
}
