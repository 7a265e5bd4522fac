//! A group of ranks, and the untyped calls on which all others are built.

use std::{
    fmt, mem,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU8, Ordering::Relaxed},
    },
};

use muster_api::{
    Call, Dtype, Error, ErrorKind, GroupId, Kind, Membership, Rank, Received, Resolved, Result, Signature,
};
use muster_shm::Region;
use parking_lot::Mutex;

use crate::{
    ArenaBuffer, Element,
    delta::{Deltas, Marking},
    path::Order,
    raw::{Idle, Pending},
    session::Session,
};

/// An ordered set of a job's ranks, as one of them sees it.
///
/// Threads may share a group, but its collectives must be called in the same order on every rank.
/// A clone is the same group; [`Group::duplicate`] makes another. The rank gives up its place when
/// the last clone and request are dropped, and leaves the job with its last group.
#[derive(Clone)]
pub struct Group(Arc<Member>);

/// This rank's place in one group.
pub(crate) struct Member {
    pub(crate) session: Arc<Session>,
    pub(crate) id: GroupId,
    pub(crate) rank: Rank,
    pub(crate) size: u32,
    /// Whether all its ranks are on this node.
    pub(crate) local: bool,
    pub(crate) membership: Mutex<Membership>,
    pub(crate) order: Mutex<Order>,
    pub(crate) deferred: Arc<Deferred>,
    pub(crate) deltas: Deltas,
    closed: AtomicBool,
    /// See [`Group::force`].
    forced: AtomicU8,
}

/// The failure of an operation whose call had already returned.
#[derive(Default)]
pub(crate) struct Deferred {
    present: AtomicBool,
    error: Mutex<Option<Error>>,
}

impl Deferred {
    pub(crate) fn set(&self, error: Error) {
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
    #[cold]
    pub(crate) fn explain(&self, kind: Kind, error: Error) -> Error {
        error.context(format_args!("{kind} on job {:?}", self.session.job))
    }

    #[inline]
    fn check(&self) -> Result<()> {
        self.session.check()?;
        if self.closed.load(Relaxed) { Err(Error::invalid("group", "it has been closed")) } else { Ok(()) }
    }

    #[inline]
    fn resolve(&self, call: &Call) -> Result<Resolved> {
        self.check()?;
        let mut resolved = call.resolve(self.rank, self.size)?;
        resolved.signature.reproducible = self.session.reproducible && call.kind.reduces();
        resolved.signature.forced = self.forced.load(Relaxed);
        Ok(resolved)
    }
}

/// The output, if it is bools, into which a peer in another language may have put any byte.
///
/// # Safety
/// The output stays valid while the region is used.
#[inline]
unsafe fn bools(resolved: &Resolved) -> Option<Region> {
    let Signature { dtype, reduction, .. } = resolved.signature;
    // SAFETY: the caller's promise.
    (dtype == Dtype::Bool && reduction.is_none()).then(|| unsafe { Region::private(resolved.output.clone()) })
}

impl Drop for Member {
    fn drop(&mut self) {
        if self.check().is_ok() {
            // Only `close` reports errors.
            let _ = self.session.path.free(self, false);
        }
    }
}

impl Group {
    fn new(session: Arc<Session>, membership: Membership) -> Group {
        let here = session.nodes[session.rank.index()];
        Group(Arc::new(Member {
            id: membership.id,
            rank: membership.rank,
            size: membership.members.len() as u32,
            local: membership.members.iter().all(|rank| session.nodes[rank.index()] == here),
            membership: Mutex::new(membership),
            order: Mutex::default(),
            deferred: Arc::default(),
            deltas: Deltas::default(),
            closed: AtomicBool::new(false),
            forced: AtomicU8::new(0),
            session,
        }))
    }

    pub(crate) fn world(session: Session) -> Group {
        let membership = Membership::world(session.world, session.rank, session.nodes.len() as u32);
        Group::new(Arc::new(session), membership)
    }

    /// This rank's number in the group.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.rank.index()
    }

    /// The number of ranks in the group.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.size as usize
    }

    /// Each member's number in the job.
    pub fn world_ranks(&self) -> Vec<usize> {
        self.0.membership.lock().members.iter().map(|rank| rank.index()).collect()
    }

    /// Each member's node, as the job numbers them. Members with equal numbers share a daemon.
    pub fn nodes(&self) -> Vec<usize> {
        self.world_ranks().into_iter().map(|rank| self.0.session.nodes[rank] as usize).collect()
    }

    /// Makes `len` zeros in shared memory. They, or any slice of them, serve in any of the job's groups.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<ArenaBuffer<T>> {
        self.0.session.check()?;
        ArenaBuffer::zeroed(&self.0.session.arena, len)
    }

    /// Forms a group of `ranks`, in that order. Each of them calls this, and none waits for another.
    /// The nth group that each forms from one list is the same group.
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Group> {
        self.form(ranks, None)
    }

    /// As [`Group::subgroup`], where `key` and not the order of the calls tells groups apart. A key
    /// that is used again with one list gives a fresh group: the nth that each rank forms with it is the same.
    pub fn subgroup_with_key(&self, ranks: &[usize], key: u64) -> Result<Group> {
        self.form(ranks, Some(key))
    }

    fn form(&self, ranks: &[usize], key: Option<u64>) -> Result<Group> {
        self.0.check()?;
        let ranks: Vec<u32> = ranks.iter().map(|&rank| u32::try_from(rank).unwrap_or(u32::MAX)).collect();
        // The lock spans both steps, since a daemon that is asked over gRPC counts the groups too.
        let mut parent = self.0.membership.lock();
        let membership = parent.form(&ranks, key)?;
        self.0.session.path.form(self.0.id, &ranks, key, &membership)?;
        Ok(Group::new(self.0.session.clone(), membership))
    }

    /// Forms a group of the same ranks, whose operations are independent of this one's.
    pub fn duplicate(&self) -> Result<Group> {
        self.subgroup(&(0..self.size()).collect::<Vec<_>>())
    }

    /// A collective that forms a group for each `color`, ordered by `key` and then by rank. A rank
    /// without a color joins none.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Group>> {
        self.split_with(color, key, None)
    }

    /// As [`Group::split`], calling `idle` while it waits.
    pub fn split_with(&self, color: Option<u32>, key: i64, idle: Idle) -> Result<Option<Group>> {
        let mine = [color.map_or(-1, i64::from), key];
        let mut all = vec![[0_i64; 2]; self.size()];
        let mut call = Call::new(Kind::Allgather, i64::DTYPE, 2);
        call.input = muster_api::Side::new(mine.as_ptr().cast(), mem::size_of_val(&mine));
        call.output = muster_api::Side::new(all.as_mut_ptr().cast(), mem::size_of_val(&all[..]));
        // SAFETY: both buffers outlive the call.
        unsafe { self.run(&call, idle) }?;
        let mut ranks: Vec<usize> = (0..self.size()).filter(|&rank| all[rank][0] == mine[0]).collect();
        ranks.sort_by_key(|&rank| all[rank][1]);
        color.map(|_| self.subgroup(&ranks)).transpose()
    }

    /// Forms a group of the ranks that are left, in their old order, and fails whatever is still to
    /// come on this one. Each survivor calls it once, usually after [`ErrorKind::RankFailed`], and all
    /// get the same group. A rank that dies meanwhile may be in it: then shrink that group in turn.
    ///
    /// It needs a majority of the group's nodes, or exactly half with the first among them, so at
    /// most one side of a partition goes on. The other gets [`ErrorKind::Unreachable`].
    pub fn shrink(&self) -> Result<Group> {
        self.shrink_with(None)
    }

    /// As [`Group::shrink`], calling `idle` while it waits.
    pub fn shrink_with(&self, idle: Idle) -> Result<Group> {
        self.0.check()?;
        let explain = |error: Error| error.context(format_args!("shrink on job {:?}", self.0.session.job));
        let formed = self.0.session.path.shrink(&self.0, idle).map_err(explain)?;
        Ok(Group::new(self.0.session.clone(), formed))
    }

    /// For `muster tune`: this rank's next calls use the algorithm with this id, or with 0 the usual one.
    /// It works only through the rings, for collectives that span nodes.
    #[doc(hidden)]
    pub fn force(&self, algorithm: u8) {
        self.0.forced.store(algorithm, Relaxed);
    }

    /// Fails the group's pending and later operations on all its ranks. Any thread may call it.
    pub fn abort(&self) -> Result<()> {
        self.0.check()?;
        self.0.session.path.abort(&self.0)
    }

    /// Gives up this rank's place now, for all clones, and reports any failure of a call that had
    /// already returned. Operations that it has posted still run, but delta calls must have been marked to their ends.
    pub fn close(self) -> Result<()> {
        if self.0.check().is_err_and(|error| error.kind() == ErrorKind::InvalidArgument) {
            return Ok(());
        }
        if self.0.deltas.any_unmarked() {
            return Err(Error::invalid("group", "a delta call on it has input that is not marked yet"));
        }
        self.0.closed.store(true, Relaxed);
        self.0.session.path.free(&self.0, true)
    }

    /// Leaves the job in good order now, whatever groups remain. They can then only be dropped.
    /// Bindings call this when their process exits.
    pub fn leave(&self) -> Result<()> {
        self.0.session.leave()
    }

    /// Runs a raw call to its end. If `idle` stops the wait, the group is aborted.
    ///
    /// # Safety
    /// The call's input is readable and its output writable until this returns.
    #[inline]
    pub unsafe fn run(&self, call: &Call, idle: Idle) -> Result<Received> {
        let member = &*self.0;
        let explain = |error| member.explain(call.kind, error);
        let resolved = member.resolve(call).map_err(explain)?;
        // SAFETY: the caller's promise.
        let (bools, outcome) = unsafe { (bools(&resolved), member.session.path.run(member, call, resolved, idle)) };
        bools.iter().for_each(Region::normalise_bools);
        outcome.map_err(explain)
    }

    /// Starts a raw call. When this returns, the operation needs nothing more from this rank.
    ///
    /// # Safety
    /// The call's input is readable and its output writable until the operation is reported
    /// finished, or the [`Pending`] is dropped. The counts are needed only until this returns.
    pub unsafe fn post(&self, call: &Call) -> Result<Pending> {
        let member = &*self.0;
        let explain = |error| member.explain(call.kind, error);
        let resolved = member.resolve(call).map_err(explain)?;
        // SAFETY: the caller's promise.
        let (bools, flight) = unsafe { (bools(&resolved), member.session.path.post(member, call, resolved)) };
        Ok(Pending::new(self.0.clone(), call.kind, bools, flight.map_err(explain)?))
    }

    /// Starts a raw send, receive, broadcast, reduce or allreduce before its input exists. The rank
    /// then gives the input with [`Pending::ready`], and may use the output as [`Pending::wait_for`] allows.
    ///
    /// # Safety
    /// As for [`Group::post`]. Until the operation is reported finished, the caller neither writes
    /// input that it has marked, nor touches output that it has not waited for.
    pub unsafe fn post_delta(&self, call: &Call) -> Result<Pending> {
        let member = &*self.0;
        let post = || {
            let resolved = member.resolve(call)?;
            let marking = Marking::new(&self.0, &resolved)?;
            // SAFETY: the caller's promise.
            let (bools, flight) = unsafe { (bools(&resolved), member.session.path.post_delta(member, resolved)?) };
            Ok(Pending::new(self.0.clone(), call.kind, bools, flight).with_marking(marking))
        };
        post().map_err(|error| member.explain(call.kind, error))
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Member { session, rank, size, .. } = &*self.0;
        f.debug_struct("Group").field("job", &session.job).field("rank", &rank.0).field("size", size).finish()
    }
}
