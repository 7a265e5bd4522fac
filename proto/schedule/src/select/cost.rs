//! The cost model: what an algorithm's load takes in time, and at which slab size.
//!
//! All nodes must reach the same choice, so this uses only arithmetic that IEEE 754 fixes to the bit.

use muster_api::{Kind, Signature, max_slab};

use crate::{
    algorithms::{Load, Order, Pacing, Shape},
    model::Placement,
    topology::{alpha::Lag, domain::UplinkLoad},
};

/// A page. Smaller slabs would be mostly overhead.
const MIN_SLAB: u64 = 4 << 10;
/// The bytes in a data frame's header.
pub(crate) const HEADER: f64 = 80.0;
/// A switch's queue takes about this much from several senders at once without dropping any.
const UNPACED_BYTES: f64 = (128 << 10) as f64;
/// Waiting for grants leaves a link idle about a tenth of the time.
pub(crate) const PACED_SLOWDOWN: f64 = 1.1;
/// Flows that share a link without grants divide it unevenly, and the slowest sets the pace.
const CONTENDED_SLOWDOWN: f64 = 1.1;
/// Bulk data from many senders that wait for no grant overflows the switch's queue.
const INCAST_SLOWDOWN: f64 = 1.25;
/// The most that a frame of a stream costs. A longer gap is the time to wake, which only the first frame takes.
const STREAM_GAP: f64 = 10e-6;
/// The seconds that a shared core takes to turn to another daemon, for each message that wakes one.
pub(crate) const SWITCH: f64 = 15e-6;
/// A byte takes as much processor time at each end of a link as combining so many.
pub(crate) const LINK_WORK: f64 = 5.0;
/// The largest frame where nothing forwards it: more would leave the second-level cache.
const PAIR_FRAME: f64 = (256 << 10) as f64;
/// The largest frame among more than two nodes: a millisecond at 500 Mbit/s.
const FRAME: f64 = (64 << 10) as f64;
/// The largest paced frame, so that a few grants fit in a switch's queue.
const PACED_FRAME: f64 = (16 << 10) as f64;
/// Filling a pipeline may take this share of a block's time on the wire, however slow the links...
const FILL_SHARE: f64 = 1.0 / 32.0;
/// ...unless that takes frames smaller than this, the size of a TLS record.
const PIPELINE_FRAME: f64 = (16 << 10) as f64;
/// So few avoidable bytes are not worth many more messages, even on a slow link.
const HARMLESS_EXCESS: f64 = (32 << 10) as f64;
/// What stands for a block whose length no signature gives. It is large, as only the slab size depends on it.
const UNKNOWN_BLOCK: u64 = 1 << 20;

/// What the parts of a cluster cost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CostModel {
    /// The seconds that a message is under way. With the gap at each end, that makes one hop.
    pub latency: f64,
    /// The seconds for which a node is busy with a short message that it sends or receives.
    pub gap: f64,
    /// The bytes that a link carries each way in a second.
    pub bandwidth: f64,
    /// The seconds that a message is under way longer if it leaves its rack.
    pub uplink_latency: f64,
    /// How many times as much as a node's link the uplink of a rack or a zone carries.
    pub uplink_width: f64,
    /// The bytes of input that are combined or copied in a second.
    pub combine_rate: f64,
    /// The weight of a byte that another algorithm would keep off the busiest link, and of a message that
    /// it would not send. It is 1 if the rest was measured, and more if the cluster may be much slower.
    pub caution: f64,
    /// The most nodes on one machine.
    pub sharers: u32,
    /// The cores that those nodes share.
    pub cores: u32,
}

impl Default for CostModel {
    fn default() -> Self {
        CostModel {
            latency: 25e-6,
            gap: 3e-6,
            bandwidth: 1.25e9,
            // Neither is known, and to take an uplink for better than it is costs far more than the reverse.
            uplink_latency: 50e-6,
            uplink_width: 1.0,
            combine_rate: 10e9,
            caution: 3.0,
            sharers: 1,
            cores: 1,
        }
    }
}

/// The least that any algorithm that applies asks of the busiest link, and of an average node.
#[derive(Clone, Copy)]
pub(crate) struct Least {
    wire: f64,
    writes: f64,
}

impl Least {
    pub(crate) fn of(model: &CostModel, shape: &Shape, loads: impl Iterator<Item = Load>) -> Least {
        loads.fold(Least { wire: f64::INFINITY, writes: f64::INFINITY }, |least, load| Least {
            wire: least.wire.min(model.busiest(load.wire, load.on_uplinks(shape))),
            writes: least.writes.min(load.mean_writes(shape)),
        })
    }
}

/// The best way found to run a load.
pub(crate) struct Estimate {
    pub slab: u64,
    pub paced: bool,
    /// Whether it would be paced if that were left to its load.
    pub needs_pacing: bool,
    pub seconds: f64,
}

/// The bytes in a block: on average, or at a guess, where blocks are uneven.
pub(crate) fn block_bytes(signature: &Signature, placement: &Placement) -> u64 {
    match signature.kind {
        Kind::Allgatherv | Kind::ReduceScatterv => signature.bytes().div_ceil(placement.size().into()),
        kind if kind.is_uneven() => UNKNOWN_BLOCK,
        _ => signature.bytes(),
    }
}

impl CostModel {
    /// Refuses figures that no cluster has, and says which.
    pub fn check(&self) -> Result<(), String> {
        let figures = [
            ("latency", self.latency, 0.0..=100.0),
            ("gap", self.gap, 0.0..=100.0),
            ("bandwidth", self.bandwidth, 1.0..=1e15),
            ("uplink_latency", self.uplink_latency, 0.0..=100.0),
            ("uplink_width", self.uplink_width, 1e-6..=1e6),
            ("combine_rate", self.combine_rate, 1.0..=1e15),
            ("caution", self.caution, 1.0..=1e3),
            ("sharers", self.sharers.into(), 1.0..=1e9),
            ("cores", self.cores.into(), 1.0..=1e9),
        ];
        figures.into_iter().find(|(_, value, range)| !range.contains(value)).map_or(Ok(()), |(name, value, range)| {
            Err(format!("{name} is {value}, but must be from {} to {}", range.start(), range.end()))
        })
    }

    /// How many of a group's nodes share each core.
    pub fn crowding(&self, nodes: u32) -> f64 {
        f64::from(self.sharers.min(nodes)) / f64::from(self.cores)
    }

    /// What takes longer, in blocks on a node's link: so many of those, or the load of the busiest uplink.
    fn busiest(&self, wire: f64, uplinks: UplinkLoad) -> f64 {
        wire.max(uplinks.wire / self.uplink_width)
    }

    /// The gap of each slab of a message but the first.
    pub(crate) fn stream_gap(&self) -> f64 {
        self.gap.min(STREAM_GAP)
    }

    /// The shape of the α-tree that would end soonest if each node passed on whole blocks.
    pub(crate) fn lag(&self, signature: &Signature, placement: &Placement) -> Lag {
        let bytes = block_bytes(signature, placement) as f64;
        let combining = if signature.kind.reduces() { bytes / self.combine_rate } else { 0.0 };
        let send = self.gap + bytes / self.bandwidth + combining;
        Lag::new(send, send + self.latency + self.gap, placement.nodes())
    }

    pub(crate) fn estimate(
        &self,
        kind: Kind,
        block: u64,
        shape: &Shape,
        load: &Load,
        pacing: Pacing,
        least: Least,
    ) -> Estimate {
        let (bytes, several) = (block as f64, shape.nodes > 2);
        let incast = several && load.incast > 0.0;
        let bulk = incast && load.incast * bytes > UNPACED_BYTES;
        let needs_pacing = bulk || incast && kind.is_uneven();
        let (paced, granted) = match pacing {
            Pacing::AsNeeded | Pacing::OneShot => (needs_pacing, bulk),
            Pacing::Always(Order::Unscheduled) => (false, bulk),
            Pacing::Always(_) => (several, several),
        };
        let slowdown = match (granted, paced) {
            (true, true) => PACED_SLOWDOWN,
            (true, false) => INCAST_SLOWDOWN,
            _ if several && load.contended => CONTENDED_SLOWDOWN,
            _ => 1.0,
        };

        let mut frame = if several { FRAME } else { PAIR_FRAME };
        if granted || paced {
            frame = PACED_FRAME;
        }
        if several && load.fill > 0.0 {
            frame = frame.min((bytes * FILL_SHARE / load.fill).max(PIPELINE_FRAME));
        }
        let limit = ((frame * load.parts) as u64).min(max_slab(kind, shape.ranks as u32));

        let uplinks = load.on_uplinks(shape);
        let seconds = |slab| {
            self.seconds(block, slab, load, uplinks, granted, slowdown)
                + self.waiting_for_cores(block, slab, shape, load)
        };
        let mut best = Estimate { slab: MIN_SLAB, paced, needs_pacing, seconds: seconds(MIN_SLAB) };
        for slab in (MIN_SLAB.ilog2() + 1..=limit.ilog2()).map(|bits| 1 << bits) {
            let seconds = seconds(slab);
            // Slabs longer than the block tie, and some uneven blocks are far longer than the average.
            if seconds < best.seconds || seconds == best.seconds && kind.is_uneven() {
                (best.slab, best.seconds) = (slab, seconds);
            }
        }
        if several && load.fill > 0.0 && self.crowding(shape.nodes) > 1.0 && block > best.slab {
            // On shared cores a shorter frame fills a pipeline no sooner, since each takes a core from another node.
            best.slab = best.slab.max((1 << limit.ilog2()).min(PIPELINE_FRAME as u64));
        }
        let excess = ((self.busiest(load.wire, uplinks) * slowdown - least.wire) * bytes - HARMLESS_EXCESS).max(0.0);
        let avoidable = excess / self.bandwidth + (load.mean_writes(shape) - least.writes) * self.gap;
        best.seconds += (self.caution - 1.0) * avoidable;
        best
    }

    /// The fewest slabs under way that keep a link busy: one in each round, one more, and those on the wire.
    pub(crate) fn window(&self, slab: u64, load: &Load, uplinks: UplinkLoad) -> u32 {
        // A grant and its answer take two hops.
        let (hops, crossings) = (load.rounds.max(2.0), 2.0 * uplinks.crossings.min(1.0));
        let on_the_wire = self.bandwidth * (hops * self.latency + crossings * self.uplink_latency);
        (hops + 1.0 + on_the_wire / (load.wire * slab as f64)) as u32
    }

    fn seconds(&self, block: u64, slab: u64, load: &Load, uplinks: UplinkLoad, granted: bool, slowdown: f64) -> f64 {
        let (bytes, slabs, first) = (block as f64, block.div_ceil(slab).max(1) as f64, slab.min(block) as f64);
        let (mut rounds, mut crossings) = (load.rounds, uplinks.crossings);
        let mut writes = load.gaps();
        let busiest = self.busiest(load.wire, uplinks);
        let wire = busiest * (bytes + slabs * load.parts * HEADER) + load.fill * first / load.parts;
        if granted {
            // The first grant makes a round trip. Frames go one by one, each with a grant of its own.
            rounds += 2.0;
            crossings += 2.0 * crossings.min(1.0);
            writes = 2.0 * writes.max(load.wire * load.parts);
        }
        // Nothing overlaps the copy of the first slab in, or of the last slab out.
        let local = load.combined * bytes + 2.0 * first;
        rounds * (self.latency + 2.0 * self.gap)
            + crossings * self.uplink_latency
            + writes * (self.gap + (slabs - 1.0) * self.stream_gap())
            + wire * slowdown / self.bandwidth
            + local / self.combine_rate
    }

    /// Where nodes share cores, each also waits for the work of the others, so the total counts.
    fn waiting_for_cores(&self, block: u64, slab: u64, shape: &Shape, load: &Load) -> f64 {
        let bytes = block as f64;
        let messages = load.mean_writes(shape) * (self.gap + SWITCH);
        let data = 2.0 * load.mean_wire(shape) * bytes * LINK_WORK / self.combine_rate;
        let waiting = (self.crowding(shape.nodes) - 1.0).max(0.0) * (messages + data);
        if load.fill == 0.0 || load.incast > 0.0 {
            return waiting;
        }
        // While the first frames go down a pipeline, the cores are already at work on the rest.
        let rest = (1.0 - (slab as f64).max(PIPELINE_FRAME * load.parts) / bytes).max(0.0);
        let fill = load.fill * slab as f64 / load.parts / self.bandwidth;
        waiting - rest * waiting.min(load.rounds * (self.latency + 2.0 * self.gap) + fill)
    }
}
