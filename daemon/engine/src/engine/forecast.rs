//! What a rank may expect of an operation before it calls.

use std::time::Duration;

use muster_api::{GroupId, Kind, Rank, Result, Signature, max_slab};
use muster_schedule::Placement;
use muster_shm::rings::Forecast;

use crate::{Engine, operation::plan::SEND_SLAB};

impl Engine {
    /// How an operation of `rank` would be cut up, and how long the cost model expects it to take.
    pub fn forecast(&mut self, rank: Rank, id: GroupId, signature: &Signature) -> Result<Forecast> {
        let (group, _) = self.local(rank, id)?;
        signature.check(group.size())?;
        let (map, is_collective) = (&group.map, signature.kind.is_collective());
        let choice = if is_collective {
            map.table.choose(signature, &map.placement)
        } else {
            // A send costs what a broadcast between two nodes does.
            let pair = Signature::new(Kind::Broadcast, signature.dtype, signature.count);
            map.table.choose(&pair, &Placement::new([0, 1]))
        };
        // It is for the call itself to be refused, since every rank must count it.
        let most = max_slab(signature.kind, group.size());
        let (slab, seconds) = choice.map_or((most, 0.0), |choice| (choice.slab, choice.seconds));
        let slab = if is_collective { slab } else { SEND_SLAB.min(most) };
        // The model leaves out the copy between a node's ranks, which is all there is to do on one node.
        let seconds = seconds.max(signature.bytes() as f64 / map.table.model.combine_rate);
        Ok(Forecast { slab, time: Duration::try_from_secs_f64(seconds).unwrap_or_default() })
    }
}
