//! This rank's state in one group, which all paths share.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU64, Ordering::Relaxed},
};

use muster_api::{Call, Error, ErrorKind, GroupId, Kind, Membership, Resolved, Result, Signature};
use muster_schedule::is_short;
use muster_shm::{Record, board::MemberState};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::{direct::Direct, unfinished::Unfinished};
use crate::{session::Session, staging::Position};

pub(crate) struct Member {
    pub(crate) session: Arc<Session>,
    pub(crate) id: GroupId,
    pub(super) lane: usize,
    pub(crate) position: Position,
    pub(crate) membership: Mutex<Membership>,
    pub(crate) deferred: Arc<Deferred>,
    pub(crate) closed: AtomicBool,
    /// See [`Group::force`](crate::Group::force).
    pub(crate) forced: AtomicU8,
    /// How many of its collective calls were refused, which the ranks must agree on.
    refused: AtomicU16,
    /// How many of them are in the job's trace.
    pub(crate) traced: AtomicU64,
    /// Its number among the group's members on this node, by which the record knows it.
    pub(super) place: u32,
    /// Whether no two members share a node.
    is_one_to_a_node: bool,
    /// Opened at the first call.
    pub(super) record: OnceLock<Record>,
    /// Held while a collective takes its number.
    pub(super) order: Arc<Mutex<Local>>,
}

/// What a rank keeps for the collectives that it runs by itself.
#[derive(Default)]
pub(super) struct Local {
    /// Present once the board has been used.
    pub(super) board: Option<MemberState>,
    pub(super) direct: Direct,
    /// Whether the lane may still be asleep, and take that broadcast for the next one to redirect.
    pub(super) has_taken_from_cache: bool,
    pub(super) unfinished: Arc<Unfinished>,
    /// The last call that it posted without waiting, and that the node's other ranks may begin on the stage.
    pub(super) posted_ahead: Option<u64>,
}

/// The failure of an operation whose call had already returned.
pub(crate) struct Deferred {
    session: Arc<Session>,
    group: GroupId,
    present: AtomicBool,
    error: Mutex<Option<Error>>,
}

impl Deferred {
    #[cold]
    pub(crate) fn set(&self, error: Error) {
        self.session.mismatches.found(self.group, &error);
        self.error.lock().get_or_insert(error);
        self.present.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn take(&self) -> Result<()> {
        if !self.present.load(Relaxed) {
            return Ok(());
        }
        self.present.store(false, Relaxed);
        self.error.lock().take().map_or(Ok(()), Err)
    }
}

impl Member {
    pub(crate) fn new(session: Arc<Session>, membership: Membership) -> Member {
        let Membership { id, rank, ref members, .. } = membership;
        let is_here = |other: &&muster_api::Rank| session.nodes[other.index()] == session.nodes[session.rank.index()];
        let ((present, error), mut nodes) = (Default::default(), FxHashSet::default());
        Member {
            id,
            lane: session.lane(id),
            position: Position { rank, size: members.len() as u32, one_node: members.iter().all(|it| is_here(&it)) },
            place: members[..rank.index()].iter().filter(is_here).count() as u32,
            is_one_to_a_node: members.iter().all(|rank| nodes.insert(session.nodes[rank.index()])),
            deferred: Arc::new(Deferred { session: session.clone(), group: id, present, error }),
            membership: Mutex::new(membership),
            closed: AtomicBool::new(false),
            forced: AtomicU8::new(0),
            refused: AtomicU16::new(0),
            traced: AtomicU64::new(0),
            record: OnceLock::new(),
            order: Arc::default(),
            session,
        }
    }

    /// Words an error that a call is about to return.
    #[cold]
    pub(crate) fn explain(&self, call: impl std::fmt::Display, error: Error) -> Error {
        if !self.session.is_forked() {
            self.session.mismatches.told(self.id, &error);
        }
        error.context(format_args!("{call} on job {:?}", self.session.options.job))
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.session.check()?;
        if self.closed.load(Relaxed) { Err(Error::invalid("group", "it has been closed")) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn resolve(&self, call: &Call) -> Result<Resolved> {
        self.check()?;
        let mut resolved = call.resolve(self.position.rank, self.position.size)?;
        let signature = &mut resolved.signature;
        signature.reproducible = self.session.options.reproducible && call.kind.reduces();
        signature.forced = self.forced.load(Relaxed);
        signature.refused = if call.kind.is_collective() { self.refused.load(Relaxed) } else { 0 };
        if signature.reproducible {
            signature.check(self.position.size)?;
        }
        Ok(resolved)
    }

    /// Whether a call is one of those that are [settled](Record::settled).
    #[inline]
    pub(super) fn is_short(&self, signature: &Signature) -> bool {
        self.is_one_to_a_node && !self.position.one_node && is_short(signature, self.position.size)
    }

    pub(crate) fn direct_calls(&self) -> u64 {
        self.order.lock().direct.calls()
    }

    pub(crate) fn count_refusal(&self) {
        self.refused.fetch_add(1, Relaxed);
    }

    /// A call fails before it has taken a number. A program that goes on would be one collective behind its peers,
    /// so that is counted. A call that met a limit is to be made again, and after a death no collective can run.
    #[cold]
    pub(crate) fn refuse(&self, kind: Kind, error: Error) -> Error {
        if kind.is_collective() && !matches!(error.kind(), ErrorKind::Limit | ErrorKind::RankFailed) {
            self.count_refusal();
        }
        error
    }
}
