//! A group of ranks: how it is formed, changed and given up.

use std::{
    ffi::CStr,
    fmt, mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use muster_api::{Call, Error, ErrorKind, Kind, Result};

use super::{
    buffer::{ArenaBuffer, Element},
    grow::grow,
    handle::Handle,
    job::Job,
};
use crate::{
    path::member::Member,
    session::{call_timer::Entry, join::Joined, options::Options},
    wait::Idle,
};

/// An ordered set of a job's ranks, as one of them sees it.
///
/// Threads may share a group, but its collectives must be called in the same order on every rank.
/// A clone is the same group; [`Group::duplicate`] makes another. The rank gives up its place when
/// the last clone and request are dropped, and leaves the job with its last group.
#[derive(Clone)]
pub struct Group {
    pub(super) handle: Arc<Handle>,
    /// The deadline of calls through this clone.
    pub(super) timeout: Option<Duration>,
}

/// See [`Group::enter_foreign`].
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ForeignCall {
    entry: Entry,
    /// Its number in the trace, or zero.
    serial: u64,
}

impl Options {
    /// Joins the job, and returns the group of all its ranks once they have all joined.
    pub fn join(&self) -> Result<Group> {
        self.join_with(None)
    }

    /// As [`Options::join`], calling `idle` while it waits.
    pub fn join_with(&self, mut idle: Idle) -> Result<Group> {
        let joined = Joined::ask(self, None, &mut idle)?;
        Handle::world(Job::open(self, None, joined)?).map(Group::new)
    }
}

impl Group {
    fn new(handle: Handle) -> Group {
        Group { timeout: handle.job.session.options.timeout, handle: Arc::new(handle) }
    }

    #[inline]
    pub(super) fn member(&self) -> &Member {
        &self.handle.member
    }

    /// The same group, whose calls have this deadline in place of the job's. `None` is no deadline.
    pub fn with_timeout(&self, timeout: Option<Duration>) -> Group {
        Group { handle: self.handle.clone(), timeout }
    }

    /// This rank's number in the group.
    #[inline]
    pub fn rank(&self) -> usize {
        self.member().position.rank.index()
    }

    /// The number of ranks in the group.
    #[inline]
    pub fn size(&self) -> usize {
        self.member().position.size as usize
    }

    /// Each member's number in the job.
    pub fn world_ranks(&self) -> Vec<usize> {
        self.member().membership.lock().members.iter().map(|rank| rank.index()).collect()
    }

    /// Each member's node, as the job numbers them. Members with equal numbers share a daemon.
    pub fn nodes(&self) -> Vec<usize> {
        self.world_ranks().into_iter().map(|rank| self.member().session.nodes[rank] as usize).collect()
    }

    /// Makes `len` zeros in shared memory. They, or any slice of them, serve in any of the job's groups.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<ArenaBuffer<T>> {
        self.member().session.check()?;
        ArenaBuffer::zeroed(&self.member().session, len)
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
        self.member().check()?;
        let ranks: Vec<u32> = ranks.iter().map(|&rank| u32::try_from(rank).unwrap_or(u32::MAX)).collect();
        // The lock spans both steps, since a daemon that is asked over gRPC counts the groups too.
        let mut parent = self.member().membership.lock();
        let membership = parent.form(&ranks, key)?;
        self.handle.job.path.form(self.member().id, &ranks, key, &membership)?;
        Ok(Group::new(Handle::new(self.handle.job.clone(), membership)))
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
    /// most one side of a partition goes on. The other gets [`ErrorKind::Unreachable`], as does one of
    /// any two nodes that have lost each other. A node that has left in good order does not count.
    pub fn shrink(&self) -> Result<Group> {
        self.shrink_with(None)
    }

    /// As [`Group::shrink`], calling `idle` while it waits.
    pub fn shrink_with(&self, mut idle: Idle) -> Result<Group> {
        let formed = self.vote(c"shrink", || self.handle.job.path.shrink(self.member(), &mut idle))?;
        Ok(Group::new(Handle::new(self.handle.job.clone(), formed)))
    }

    /// Gives every living member the AND of their flags, whoever dies meanwhile, and even if the group has failed.
    /// A member that calls [`Group::shrink`] or [`Group::grow`] instead counts as `false`. It needs the same majority
    /// of nodes as a shrink, and leaves the group as it was.
    pub fn agree(&self, flag: bool) -> Result<bool> {
        self.agree_with(flag, None)
    }

    /// As [`Group::agree`], calling `idle` while it waits.
    pub fn agree_with(&self, flag: bool, mut idle: Idle) -> Result<bool> {
        self.vote(c"agree", || self.handle.job.path.agree(self.member(), flag, self.timeout, &mut idle))
    }

    /// Lets in all [newcomers](Options::newcomer) that wait, once there are `at_least` so many. Every member calls it,
    /// and gets a new world in which it has its rank in this group, and the newcomers follow. With `at_least` 0 it never
    /// waits for one, and gives a clone of this group if none has come.
    ///
    /// Either all members get the new world or none does. If one has died, all get [`ErrorKind::RankFailed`], and can
    /// shrink this group and grow that one. Buffers from [`Group::alloc`] stay valid, but the new world copies them.
    pub fn grow(&self, at_least: usize) -> Result<Group> {
        self.grow_with(at_least, None)
    }

    /// As [`Group::grow`], calling `idle` while it waits.
    pub fn grow_with(&self, at_least: usize, mut idle: Idle) -> Result<Group> {
        let at_least = u32::try_from(at_least).unwrap_or(u32::MAX);
        let grown = self.vote(c"grow", || grow(&self.handle, at_least, self.timeout, &mut idle))?;
        Ok(grown.map_or_else(|| self.clone(), Group::new))
    }

    /// Makes a call in which the members vote, under this `name` in the trace and in an error.
    fn vote<T>(&self, name: &CStr, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.member().check()?;
        let entered = self.enter_foreign(|| Some(name));
        let outcome = call();
        self.leave_foreign(entered);
        outcome.map_err(|error| self.member().explain(name.to_string_lossy(), error))
    }

    /// For `muster tune`: this rank's next calls use the algorithm with this id, or with 0 the usual one.
    /// It works only through the rings, for collectives that span nodes.
    #[doc(hidden)]
    pub fn force(&self, algorithm: u8) {
        self.member().forced.store(algorithm, Relaxed);
    }

    /// For `muster tune`: what the job chooses algorithms by.
    #[doc(hidden)]
    pub fn table(&self) -> &muster_schedule::Table {
        &self.member().session.table
    }

    /// How many of this rank's calls on the group have run over direct links, and not through its daemon.
    pub fn direct_calls(&self) -> u64 {
        self.member().direct_calls()
    }

    /// Begins to open the group's direct links, which otherwise takes a few milliseconds once it is in steady use.
    /// It waits for no other rank, and has its effect once all have called it.
    pub fn connect(&self) -> Result<()> {
        self.member().check().map(|()| self.handle.job.path.connect(self.member()))
    }

    /// Fails the group's pending and later operations on all its ranks. Any thread may call it.
    pub fn abort(&self) -> Result<()> {
        self.member().check()?;
        self.handle.job.path.abort(self.member())
    }

    /// For bindings: notes a collective call that was refused before it got here.
    ///
    /// A refused collective takes no place in the group's order, so a rank that goes on after one would pair its next
    /// call with an earlier one of its peers. Ranks therefore compare their numbers of refusals, and get
    /// [`ErrorKind::Mismatch`] if those differ. A call that fails with [`ErrorKind::Limit`] does not count.
    pub fn count_refusal(&self) {
        self.member().count_refusal();
    }

    /// For bindings: the rank enters another library's call, in which it may wait for members of this group.
    /// `muster status` then does not take that time for the rank's own work, and a trace shows the call if `name`
    /// gives one. The result must go to [`Group::leave_foreign`].
    #[inline]
    pub fn enter_foreign<'a>(&self, name: impl FnOnce() -> Option<&'a CStr>) -> ForeignCall {
        let Handle { member, job, .. } = &*self.handle;
        let serial = job.trace.as_ref().and_then(|trace| Some(trace.begin_named(name()?.to_bytes())));
        ForeignCall { entry: member.session.timer.enter(member.id, false), serial: serial.unwrap_or(0) }
    }

    /// The call has returned.
    #[inline]
    pub fn leave_foreign(&self, ForeignCall { entry, serial }: ForeignCall) {
        self.member().session.timer.leave(entry);
        if let Some(trace) = self.handle.job.trace.as_ref().filter(|_| serial != 0) {
            trace.end_named(serial);
        }
    }

    /// Gives up this rank's place now, for all clones, and reports any failure of a call that had
    /// already returned. Operations that it has posted still run, but delta calls must have been marked to their ends.
    pub fn close(self) -> Result<()> {
        self.free().inspect_err(|error| self.member().session.mismatches.told(self.member().id, error))
    }

    /// As [`Group::close`], for a caller that may ignore the error: a mismatch that no other call has returned is
    /// also printed when the process exits, and makes it fail.
    pub fn release(self) -> Result<()> {
        self.free().inspect_err(|error| self.member().session.mismatches.found(self.member().id, error))
    }

    fn free(&self) -> Result<()> {
        let Handle { member, deltas, job } = &*self.handle;
        if member.check().is_err_and(|error| error.kind() == ErrorKind::InvalidArgument) {
            return Ok(());
        }
        if deltas.any_unmarked() {
            return Err(Error::invalid("group", "a delta call on it has input that is not marked yet"));
        }
        job.unwaited.await_collectives(member.id, &mut None);
        job.unwaited.deliver();
        if member.closed.swap(true, Relaxed) { Ok(()) } else { job.path.free(member, true) }
    }

    /// Leaves the job in good order now, whatever groups remain, before or after a grow. They can then only be dropped.
    /// Bindings call this when their process exits. A mismatch that no call has returned is printed
    /// when the process exits, and makes it fail.
    pub fn leave(&self) -> Result<()> {
        self.handle.job.leave_all()
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (job, rank, size) = (&self.member().session.options.job, self.rank(), self.size());
        f.debug_struct("Group").field("job", job).field("rank", &rank).field("size", &size).finish()
    }
}
