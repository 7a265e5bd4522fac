//! How an operation runs: its program, and how its messages travel. Plans are cached, so this work is seldom done.

use std::{rc::Rc, time::Duration};

use muster_api::{Kind, Node, Rank, Result, Signature, WINDOW, max_slab};
use muster_schedule::{Part, Placement, Schedule, Step, Value};
use muster_shm::{rings::Forecast, stage::KINDS};
use rustc_hash::FxHashMap;

use crate::{exchange::Turns, executor::Program, layout::Layout};

/// A message may start without a grant for this many bytes, which covers the first grant's round trip.
const EAGER: u64 = 256 << 10;
/// The slab of a send. Its first one overtakes bulk data, so it is short.
const SEND_SLAB: u64 = 64 << 10;
/// A group that calls with more signatures than this, or whose plans have more steps, has them made again.
const MOST_PLANS: usize = 256;
const MOST_STEPS: usize = 1 << 17;

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) program: Program,
    /// Present if it is paced.
    pub(crate) turns: Option<Turns>,
    /// Whether ranks may be waiting for it on direct links.
    pub(crate) may_be_direct: bool,
    /// The program's messages by what frames call them: their other end, numbered in the job, and their number.
    pub(super) receives: FxHashMap<(Node, u32), u32>,
    pub(super) sends: FxHashMap<(Node, u32), u32>,
    /// The most payloads that may wait in the links' queues.
    pub(super) most_unsent: u32,
    layout: Rc<Layout>,
}

impl Plan {
    fn collective(signature: &Signature, layout: &Rc<Layout>) -> Result<Plan> {
        let choice = layout.table.choose(signature, &layout.placement)?;
        let schedule = choice.schedule(signature, &layout.placement, layout.here);
        // Nodes that send in turns use few of their windows at a time, and each must cover a grant's round trip.
        let window = if choice.paced && signature.reduction.is_none() { 4 * WINDOW } else { WINDOW };
        let mut program = Program::new(schedule, signature, layout.local_ranks(), choice.slab, window)?;
        program.depth = program.depth.min(choice.window.unwrap_or(u32::MAX));
        let program = program.widened(layout.table.widening);
        let turns = choice.paced.then(|| Turns::new(&program, signature, layout, &choice, WINDOW));
        let has_no_stage = layout.size() as usize == layout.nodes.len();
        let may_be_direct = KINDS.contains(&signature.kind) && (has_no_stage || !signature.kind.is_uneven())
            || choice.is_one_hop(signature, &layout.placement);
        Ok(Plan { may_be_direct, ..Plan::new(program, turns, layout) })
    }

    /// A send from `source`. Its callers are whichever of the source and the destination are here, in that order.
    fn send(signature: &Signature, source: Rank, layout: &Rc<Layout>) -> Result<Plan> {
        let (dest, value, part) = (signature.root, Value(0), Part::WHOLE);
        let (from, to) = (layout.placement.node_of(source), layout.placement.node_of(dest));
        let first = if from == layout.here {
            Step::Read { rank: source, block: 0, part }
        } else {
            Step::Recv { from, message: 0, part }
        };
        let last = if to == layout.here {
            Step::Write { rank: dest, block: 0, value }
        } else {
            Step::Send { to, message: 0, value }
        };
        let callers: Vec<Rank> = [source, dest].into_iter().filter(|&rank| layout.local(rank).is_some()).collect();
        let program = Program::new(Schedule { steps: vec![first, last] }, signature, &callers, SEND_SLAB, WINDOW)?;
        Ok(Plan::new(program.widened(layout.table.widening), None, layout))
    }

    fn new(program: Program, turns: Option<Turns>, layout: &Rc<Layout>) -> Plan {
        let by_name = |sends: bool| {
            let messages = (0..).zip(&program.messages).filter(|(_, message)| message.value.is_some() == sends);
            messages.map(|(index, message)| ((layout.nodes[message.peer.index()], message.number), index)).collect()
        };
        // Without a pacer, grants alone would let every pair of ranks queue its slabs at once.
        let most_unsent = if program.crowded && turns.is_none() { (WINDOW / program.slab) as u32 } else { u32::MAX };
        let (receives, sends) = (by_name(false), by_name(true));
        Plan { receives, sends, most_unsent, program, turns, may_be_direct: false, layout: layout.clone() }
    }

    #[inline]
    pub(super) fn is_paced(&self) -> bool {
        self.turns.is_some()
    }

    /// The other end of a message, numbered in the job.
    #[inline]
    pub(super) fn peer(&self, message: u32) -> Node {
        self.layout.nodes[self.program.messages[message as usize].peer.index()]
    }

    /// Whether a send may go without a grant. Where many nodes send to one, only tiny messages do.
    #[inline]
    pub(super) fn may_be_eager(&self, step: u32, slab: u32, length: u64) -> bool {
        let program = &self.program;
        if let Some(turns) = &self.turns {
            return program.slabs(length) == 1 && program.piece_len(step, 0, length) <= turns.one_shot;
        }
        slab == 0 || u64::from(slab + 1) * program.slab <= EAGER * u64::from(program.steps[step as usize].part.of)
    }
}

/// The plans of one group's recent signatures.
#[derive(Default)]
pub(crate) struct Plans {
    plans: FxHashMap<(Signature, Option<Rank>), Rc<Plan>>,
    steps: usize,
}

impl Plans {
    /// The plan for a collective, or for a send from `source`.
    pub(crate) fn get(&mut self, layout: &Rc<Layout>, signature: &Signature, source: Option<Rank>) -> Result<Rc<Plan>> {
        let any_send =
            || Signature { root: signature.root, ..Signature::new(Kind::Send, signature.dtype, Default::default()) };
        let shape = if source.is_some() { any_send() } else { *signature };
        if let Some(plan) = self.plans.get(&(shape, source)) {
            return Ok(plan.clone());
        }
        let plan = match source {
            Some(source) => Plan::send(&shape, source, layout)?,
            None => Plan::collective(&shape, layout)?,
        };
        // The largest plan does not count, so that one which is over the limit alone is not made for each call.
        let steps = plan.program.steps.len();
        let largest = self.plans.values().map(|plan| plan.program.steps.len()).fold(steps, usize::max);
        if self.plans.len() >= MOST_PLANS || self.steps + steps - largest > MOST_STEPS {
            *self = Plans::default();
        }
        self.steps += steps;
        Ok(self.plans.entry((shape, source)).or_insert(Rc::new(plan)).clone())
    }
}

/// How an operation would be cut up, and how long the cost model expects it to take.
pub(crate) fn forecast(layout: &Layout, signature: &Signature) -> Result<Forecast> {
    signature.check(layout.size())?;
    let is_collective = signature.kind.is_collective();
    let choice = if is_collective {
        layout.table.choose(signature, &layout.placement)
    } else {
        // A send costs what a broadcast between two nodes does.
        let pair = Signature::new(Kind::Broadcast, signature.dtype, signature.count);
        layout.table.choose(&pair, &Placement::new([0, 1]))
    };
    // It is for the call itself to be refused, since every rank must count it.
    let most = max_slab(signature.kind, layout.size());
    let (slab, seconds) = choice.map_or((most, 0.0), |choice| (choice.slab, choice.seconds));
    let slab = if is_collective { slab } else { SEND_SLAB };
    // The model leaves out the copy between a node's ranks, which is all there is to do on one node.
    let seconds = seconds.max(signature.bytes() as f64 / layout.table.model.combine_rate);
    Ok(Forecast { slab, time: Duration::try_from_secs_f64(seconds).unwrap_or_default() })
}
