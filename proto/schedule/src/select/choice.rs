//! Picks an algorithm and a slab size, from nothing but what all of a group's nodes share.

use muster_api::{Compression, Count, Dtype, Error, Kind, Node, Result, Signature, max_slab};

use crate::{
    algorithms::{
        Algorithm, Builder, Load, Order, Pacing, Shape,
        registry::{algorithms, names},
    },
    model::{Placement, Schedule},
    select::cost::{CostModel, Estimate, Least, block_bytes},
    topology::alpha::Lag,
};

/// The most bytes that a rank sends or receives in a short call.
const SHORT: u64 = 64 << 10;
/// The most ranks in a short call that has no root, and so takes a link between every two.
const MOST_UNROOTED: u32 = 8;

/// Among more nodes, a few frames from each are too many for a switch's queue.
const MOST_WINDOWED_NODES: u32 = 16;

/// Whether a collective moves so little that the sockets can hold it for a late rank. Ranks and daemons must agree on
/// this, so a change needs new versions of the rings and the links.
#[inline]
pub fn is_short(signature: &Signature, size: u32) -> bool {
    let kind = signature.kind;
    kind.is_collective()
        && !kind.is_uneven()
        && (kind.has_root() || size <= MOST_UNROOTED)
        && signature.bytes().saturating_mul(u64::from(size) - 1) <= SHORT
}

/// How to run an operation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    /// What builds its schedules.
    pub algorithm: &'static Algorithm,
    /// The bytes of each block in one slab: a power of two.
    pub slab: u64,
    /// Whether receivers grant frames in the order of their schedules.
    pub paced: bool,
    /// The most slabs that may be under way, where that stands in for pacing.
    pub window: Option<u32>,
    /// The order of sending, if it is paced.
    pub order: Order,
    /// What the cost model expects it to take.
    pub seconds: f64,
    /// Whether it may run without being forced.
    pub eligible: bool,
    pub(crate) lag: Lag,
}

impl Choice {
    /// The share of `node`. The signature and the placement must be those of the choice.
    pub fn schedule(&self, signature: &Signature, placement: &Placement, node: Node) -> Schedule {
        let mut builder = Builder::new(self.algorithm.phases, self.lag, signature, placement, node);
        (self.algorithm.method.build)(&mut builder);
        builder.into_schedule()
    }

    /// The messages on the longest path, as the cost model counts them.
    pub fn rounds(&self, signature: &Signature, placement: &Placement) -> u32 {
        self.load(signature, placement).rounds as u32
    }

    /// Whether the call [is short](is_short), and each byte goes straight from one rank to another.
    pub fn is_one_hop(&self, signature: &Signature, placement: &Placement) -> bool {
        is_short(signature, placement.size())
            && placement.size() == placement.nodes()
            && self.rounds(signature, placement) == 1
    }

    /// The bytes on the busiest link, as the cost model counts them: without headers, as if blocks were
    /// even, and perhaps too many where nodes have unequal numbers of ranks.
    pub fn busiest_link(&self, signature: &Signature, placement: &Placement) -> f64 {
        self.load(signature, placement).wire * block_bytes(signature, placement) as f64
    }

    /// The same for the busiest uplink, where it is rougher.
    pub fn busiest_uplink(&self, signature: &Signature, placement: &Placement) -> f64 {
        let shape = Shape::new(signature, placement, self.lag);
        self.algorithm.load(&shape).on_uplinks(&shape).wire * block_bytes(signature, placement) as f64
    }

    pub(crate) fn load(&self, signature: &Signature, placement: &Placement) -> Load {
        self.algorithm.load(&Shape::new(signature, placement, self.lag))
    }
}

/// Prices those of the algorithms that apply for which `wanted` holds, in the registry's order.
fn priced(
    model: &CostModel,
    signature: &Signature,
    placement: &Placement,
    wanted: impl Fn(&Algorithm) -> bool,
) -> Vec<Choice> {
    if signature.check(placement.size()).is_err() {
        return Vec::new();
    }
    let (lag, block) = (model.lag(signature, placement), block_bytes(signature, placement));
    let shape = Shape::new(signature, placement, lag);
    let applying = algorithms(signature.kind).filter(|algorithm| algorithm.applies(&shape).is_ok());
    let loads: Vec<_> = applying.map(|algorithm| (algorithm, algorithm.load(&shape))).collect();
    let least = Least::of(model, &shape, loads.iter().map(|&(_, load)| load));
    // The model is asked about the bytes that travel.
    let ratio = signature.compression.map_or(1, Compression::ratio);
    let price = |(algorithm, load): (&'static Algorithm, Load)| {
        let Estimate { slab, paced, needs_pacing, seconds } =
            model.estimate(signature.kind, block / ratio, &shape, &load, algorithm.pacing, least);
        let slab = (slab * ratio).min(max_slab(signature.kind, placement.size()));
        // Grants would cost much of what compression gains. Where all nodes are as busy, each sends about as fast as it
        // receives, so a short window keeps the queues as short.
        let is_windowed = ratio > 1 && paced && load.messages.is_none() && shape.nodes <= MOST_WINDOWED_NODES;
        let window = is_windowed.then(|| model.window(slab / ratio, &load, load.on_uplinks(&shape)));
        let paced = paced && !is_windowed;
        let usual = if paced { Order::Rotation } else { Order::Unscheduled };
        let (order, eligible) = match algorithm.pacing {
            Pacing::AsNeeded => (usual, true),
            Pacing::OneShot => (usual, !needs_pacing),
            Pacing::Always(order) => (order, needs_pacing && order == Order::Scheduled),
        };
        Choice { algorithm, slab, paced, window, order, seconds, lag, eligible }
    };
    loads.into_iter().filter(|(algorithm, _)| wanted(algorithm)).map(price).collect()
}

/// Every algorithm that applies, cheapest first, whichever the signature forces.
pub fn candidates(model: &CostModel, signature: &Signature, placement: &Placement) -> Vec<Choice> {
    let mut choices = priced(model, signature, placement, |_| true);
    choices.sort_by(|a, b| a.seconds.total_cmp(&b.seconds).then(b.eligible.cmp(&a.eligible)));
    choices
}

/// The candidate that has this algorithm, if it applies.
pub fn price(model: &CostModel, signature: &Signature, placement: &Placement, algorithm: &Algorithm) -> Option<Choice> {
    priced(model, signature, placement, |other| other == algorithm).pop()
}

/// Why an algorithm does not apply, if it does not. The signature's root must be in the placement.
pub fn obstacle(signature: &Signature, placement: &Placement, algorithm: &Algorithm) -> Option<&'static str> {
    // No algorithm's use depends on the costs.
    algorithm.applies(&Shape::new(signature, placement, CostModel::default().lag(signature, placement))).err()
}

/// The algorithms for `kind` that may be forced on a placement, if any grouping of terms is allowed.
pub fn applicable(kind: Kind, placement: &Placement) -> impl Iterator<Item = &'static Algorithm> {
    let signature = Signature::new(kind, Dtype::U8, Count(0));
    algorithms(kind).filter(move |algorithm| obstacle(&signature, placement, algorithm).is_none())
}

/// The algorithm that the signature forces, or else the cheapest that is eligible.
pub fn choose(model: &CostModel, signature: &Signature, placement: &Placement) -> Result<Choice> {
    signature.check(placement.size())?;
    let choices = candidates(model, signature, placement);
    let allowed = |choice: &&Choice| {
        if signature.forced == 0 { choice.eligible } else { signature.forced == choice.algorithm.id }
    };
    choices.iter().find(allowed).copied().ok_or_else(|| refusal(signature, placement, &choices))
}

#[cold]
fn refusal(signature: &Signature, placement: &Placement, choices: &[Choice]) -> Error {
    let Signature { kind, forced, .. } = *signature;
    if choices.is_empty() {
        return Error::invalid("kind", format!("{kind} has no schedule"));
    }
    let usable = names(choices.iter().map(|choice| choice.algorithm));
    let algorithm = algorithms(kind).find(|algorithm| algorithm.id == forced);
    let why = match algorithm.map(|algorithm| (algorithm.name, obstacle(signature, placement, algorithm))) {
        Some((name, Some(why))) => {
            let free = Signature { forced: 0, ..*signature };
            format!("{name} cannot run {free} on {} nodes: {why}", placement.nodes())
        }
        _ => format!("{kind} has no algorithm number {forced}"),
    };
    Error::invalid("algorithm", format!("{why}; force none, or one of: {usable}"))
}
