//! What one node knows of one group.

use std::{collections::VecDeque, rc::Rc, sync::Arc};

use muster_api::{Error, ErrorKind, Kind, Node, Rank, Result, Signature};
use muster_schedule::{Placement, Table};
use rustc_hash::FxHashMap;

use crate::{
    exchange::counts::CountMatrices,
    group::ending::departure,
    operation::{
        plan::{Map, Plan},
        state::{Handle, Key},
    },
    p2p::mailbox::Receive,
};

/// How many ended operations keep their signatures, for a rank that calls one differently and late.
const HISTORY: usize = 64;
/// A program that calls with more signatures than this has its plans made again.
const MOST_PLANS: usize = 256;

/// One of this node's ranks in the group.
#[derive(Default)]
pub(crate) struct Local {
    pub(crate) collectives: u64,
    pub(crate) sends: u64,
    /// Sends that no receive has matched, and receives that no send has, oldest first.
    pub(crate) unexpected: VecDeque<Handle>,
    pub(crate) receives: VecDeque<Receive>,
    /// Receives that have been posted and have not ended.
    pub(crate) receiving: usize,
    /// It has freed the group, and leaves when its receives have ended.
    pub(crate) freed: bool,
    /// The first failure that one of its calls has met.
    pub(crate) heard: Option<Error>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    Here,
    /// It has freed the group and makes no more calls, but the receives that it had posted still take messages.
    Closed,
    Left,
    Crashed,
}

impl Presence {
    pub(crate) fn is_gone(self) -> bool {
        matches!(self, Presence::Left | Presence::Crashed)
    }
}

/// Collectives fail from a sequence number on.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) from: u64,
    pub(crate) error: Error,
    /// Sends and receives fail too.
    pub(crate) total: bool,
}

pub(crate) struct Group {
    /// The members, numbered in the job.
    pub(crate) members: Vec<Rank>,
    pub(crate) map: Map,
    /// This node's members: their numbers in the job, and their state, as `map` orders them.
    pub(crate) local_members: FxHashMap<Rank, usize>,
    pub(crate) locals: Vec<Local>,
    pub(crate) presence: Vec<Presence>,
    /// The members that still make calls, and those that have not gone.
    pub(crate) calling: usize,
    pub(crate) present: usize,
    /// The failure that made a member leave, which is blamed in its place.
    pub(crate) exit_causes: FxHashMap<Rank, Error>,
    /// For each source on another node, the number below which its sends have been heard of.
    pub(crate) sends_heard: FxHashMap<Rank, u64>,
    pub(crate) operations: FxHashMap<Key, Handle>,
    pub(crate) rows: CountMatrices,
    /// The earliest failure, and the first total one.
    pub(crate) failure: Option<Failure>,
    pub(crate) total: Option<Error>,
    history: Vec<Option<(u64, Signature, Rank)>>,
    plans: FxHashMap<(Signature, Option<Rank>), Rc<Plan>>,
}

impl Group {
    /// `node_of` is the node of each of the job's ranks. Some member is on `here`.
    pub(crate) fn new(members: Vec<Rank>, node_of: &[Node], here: Node, table: Arc<Table>) -> Self {
        let placement = Placement::new(members.iter().map(|member| node_of[member.index()]));
        let node = |node| node_of[members[placement.ranks_of(Node(node))[0].index()].index()];
        let nodes: Vec<Node> = (0..placement.nodes()).map(node).collect();
        let here = Node(nodes.iter().position(|&node| node == here).unwrap_or_default() as u32);
        let map = Map { placement, nodes, here, table };
        Group {
            local_members: map.local_ranks().iter().map(|rank| members[rank.index()]).zip(0..).collect(),
            locals: map.local_ranks().iter().map(|_| Local::default()).collect(),
            presence: vec![Presence::Here; members.len()],
            calling: members.len(),
            present: members.len(),
            exit_causes: FxHashMap::default(),
            sends_heard: FxHashMap::default(),
            members,
            map,
            operations: FxHashMap::default(),
            rows: CountMatrices::default(),
            failure: None,
            total: None,
            history: Vec::new(),
            plans: FxHashMap::default(),
        }
    }

    pub(crate) fn size(&self) -> u32 {
        self.members.len() as u32
    }

    pub(crate) fn plan(&mut self, signature: &Signature, source: Option<Rank>) -> Result<Rc<Plan>> {
        let shape = match source {
            Some(_) => {
                Signature { root: signature.root, ..Signature::new(Kind::Send, signature.dtype, Default::default()) }
            }
            None => *signature,
        };
        if let Some(plan) = self.plans.get(&(shape, source)) {
            return Ok(plan.clone());
        }
        let plan = match source {
            Some(source) => Plan::send(&shape, source, &self.map)?,
            None => Plan::collective(&shape, &self.map)?,
        };
        if self.plans.len() >= MOST_PLANS {
            self.plans.clear();
        }
        Ok(self.plans.entry((shape, source)).or_insert(Rc::new(plan)).clone())
    }

    /// Says why an operation is bound to fail, if it is.
    pub(crate) fn check(&self, key: Key) -> Result<()> {
        let error = match key.source {
            Some(_) => self.total.as_ref(),
            None => self.failure.as_ref().filter(|failure| key.sequence >= failure.from).map(|failure| &failure.error),
        };
        error.map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Says why a member makes no more calls, if that is so.
    pub(crate) fn check_member(&self, rank: Rank) -> Result<()> {
        let error = departure(rank, self.presence[rank.index()]);
        error.map_or(Ok(()), |error| Err(self.exit_causes.get(&rank).cloned().unwrap_or(error)))
    }

    /// A call of a local rank has failed.
    #[cold]
    pub(crate) fn note_heard(&mut self, local: usize, error: &Error) {
        if !matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Limit) {
            self.locals[local].heard.get_or_insert_with(|| error.clone());
        }
    }

    /// The mismatch that the group has met, which even a rank with no call pending must hear of.
    pub(crate) fn mismatch(&self) -> Result<()> {
        self.total.clone().filter(|error| error.kind() == ErrorKind::Mismatch).map_or(Ok(()), Err)
    }

    /// Whether all of this node's ranks have called collective number `sequence`.
    pub(crate) fn all_called(&self, sequence: u64) -> bool {
        self.locals.iter().all(|local| local.collectives > sequence)
    }

    /// This node's ranks that have not called collective number `sequence`.
    pub(crate) fn absent(&self, sequence: u64) -> impl Iterator<Item = Rank> {
        let ranks = self.map.local_ranks().iter().zip(&self.locals);
        ranks.filter(move |(_, local)| local.collectives <= sequence).map(|(&rank, _)| rank)
    }

    pub(crate) fn remember(&mut self, sequence: u64, signature: Signature, origin: Rank) {
        self.history.resize(HISTORY, None);
        self.history[sequence as usize % HISTORY] = Some((sequence, signature, origin));
    }

    pub(crate) fn recall(&self, sequence: u64) -> Option<(Signature, Rank)> {
        let (then, signature, origin) = (*self.history.get(sequence as usize % HISTORY)?)?;
        (then == sequence).then_some((signature, origin))
    }
}
