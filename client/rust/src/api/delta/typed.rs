//! The typed face of a delta call, which lends only those elements that the daemon leaves alone.

use std::{fmt, ops::Range, slice};

use muster_api::{Error, Received, Result};

use crate::api::{
    buffer::Buffer,
    pending::Pending,
    request::{Failed, Request},
};

/// A call that starts before its input exists, and whose output can be used as it arrives.
///
/// ```no_run
/// # fn main() -> muster::Result<()> {
/// let world = muster::init()?;
/// let mut sum = world.delta_reduce(world.alloc::<f64>(1 << 20)?, muster::Reduction::Sum, 0)?;
/// // Each increment is on its way while the next is computed.
/// sum.produce(|start, part| part.iter_mut().zip(start..).for_each(|(x, i)| *x = (i as f64).sin()))?;
/// let sum = sum.wait()?;
/// # Ok(()) }
/// ```
///
/// It owns its buffer, and lends out the input that is not marked yet and the output that has
/// arrived. So marked elements cannot be changed:
///
/// ```compile_fail,E0499
/// # fn too_late(world: muster::Group) -> muster::Result<()> {
/// let mut send = world.delta_send(vec![0_u8; 8], 1, 0)?;
/// let data = send.unmarked();
/// send.ready(4)?;
/// data[0] = 1;
/// # Ok(()) }
/// ```
///
/// Dropping it before all input is marked aborts the group, so that no consumer waits for ever.
#[must_use = "the result comes back only through `wait`"]
pub struct Delta<B: Buffer> {
    request: Request<B>,
    elements: *mut [B::Item],
}

// SAFETY: `elements` points into the buffer that the request owns, and is used only through `&mut self`.
unsafe impl<B: Buffer> Send for Delta<B> {}

/// Cancels the call if the loop in its bracket panics.
fn bracketed<T>(pending: &mut Pending, work: impl FnOnce() -> T) -> T {
    let unwinding = scopeguard::guard(pending, Pending::cancel);
    let outcome = work();
    scopeguard::ScopeGuard::into_inner(unwinding);
    outcome
}

impl<B: Buffer> Delta<B> {
    /// # Safety
    /// `posted` is a delta call whose every side is `elements`, which are those of `data`.
    pub(crate) unsafe fn new(posted: Result<Pending>, data: B, elements: *mut [B::Item]) -> Result<Self, Failed<B>> {
        Ok(Delta { request: Request::new(posted, data)?, elements })
    }

    /// # Safety
    /// The range is in the buffer, and neither the daemon nor anybody else uses it for `'a`.
    unsafe fn lend<'a>(&mut self, range: Range<u64>) -> &'a mut [B::Item] {
        let (start, len) = (range.start as usize, (range.end - range.start) as usize);
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.elements.cast::<B::Item>().add(start), len) }
    }

    /// Output that has arrived.
    fn arrived(&mut self, range: Range<u64>) -> &[B::Item] {
        let (start, len) = (range.start as usize, (range.end - range.start) as usize);
        // SAFETY: the daemon writes each element of an output once, and has written these.
        unsafe { slice::from_raw_parts(self.elements.cast::<B::Item>().add(start), len) }
    }

    /// How many elements the loops take at a time. It comes from the cost model.
    pub fn increment(&self) -> usize {
        self.request.pending.increment() as usize
    }

    /// Overrides [`Delta::increment`] on this rank.
    pub fn set_increment(&mut self, count: usize) -> Result<()> {
        self.request.pending.set_increment(count as u64)
    }

    /// How many elements of the input are final.
    pub fn marked(&self) -> usize {
        self.request.pending.marked() as usize
    }

    /// The input from [`Delta::marked`] on. It is empty at a rank that gives nothing, and after a failure.
    pub fn unmarked(&mut self) -> &mut [B::Item] {
        let pending = &self.request.pending;
        let range = if pending.owes_input() { pending.marked()..pending.input_count() } else { 0..0 };
        // SAFETY: the daemon neither reads input past the mark, nor writes the output that lies on it.
        unsafe { self.lend(range) }
    }

    /// Says that the first `count` elements of the input are final. It never waits. Data moves in
    /// whole slabs, so the end of a mark may move only with the next.
    #[inline]
    pub fn ready(&mut self, count: usize) -> Result<()> {
        self.request.pending.ready(count as u64)
    }

    /// Waits for the first `count` elements of the output, and returns all that have arrived: none
    /// at a rank that gets nothing. It is refused if they need input that this rank has not marked.
    pub fn wait_for(&mut self, count: usize) -> Result<&[B::Item]> {
        let pending = &mut self.request.pending;
        let arrived = pending.wait_for(count as u64)?.min(pending.output_count());
        Ok(self.arrived(0..arrived))
    }

    /// Calls `fill` with each increment of the unmarked input, and where it starts, and marks it.
    pub fn produce(&mut self, mut fill: impl FnMut(usize, &mut [B::Item])) -> Result<()> {
        loop {
            let (start, increment) = (self.marked(), self.increment());
            let Some(part) = self.unmarked().chunks_mut(increment).next() else { return self.test().map(drop) };
            let end = start + part.len();
            fill(start, part);
            self.ready(end)?;
        }
    }

    /// Calls `take` with each increment of the output as it arrives, and where it starts.
    pub fn consume(&mut self, mut take: impl FnMut(usize, &[B::Item])) -> Result<()> {
        self.try_consume(|start, part| {
            take(start, part);
            Ok(())
        })
    }

    fn try_consume(&mut self, mut take: impl FnMut(usize, &[B::Item]) -> Result<()>) -> Result<()> {
        let mut start = 0;
        while let Some(end) = self.request.pending.next_increment(start, None)?.filter(|&end| end > start) {
            take(start as usize, self.arrived(start..end))?;
            start = end;
        }
        Ok(())
    }

    /// Chains two calls: as each increment of this one's output arrives, `compute` makes the same
    /// elements of `onward`'s input from it, and they are marked. It is also told where they start.
    ///
    /// `onward` has no marks yet, and is at least as long. What it has more is left unmarked.
    pub fn pipe<C: Buffer>(
        &mut self,
        onward: &mut Delta<C>,
        mut compute: impl FnMut(usize, &[B::Item], &mut [C::Item]),
    ) -> Result<()> {
        // A call that has failed has no input left to mark, and its own error says more.
        onward.test()?;
        let (arriving, room) = (self.request.pending.output_count(), onward.unmarked().len() as u64);
        if onward.marked() > 0 || room < arriving {
            let reason = format!("it needs {arriving} unmarked elements from its start, and has {room} unmarked");
            return Err(Error::invalid("onward", reason));
        }
        self.try_consume(|start, part| {
            compute(start, part, &mut onward.unmarked()[..part.len()]);
            onward.ready(start + part.len())
        })
    }

    /// Automatic mode: runs `fill`, an ordinary loop that writes the whole input from front to back,
    /// and finds its progress by page protection. The buffer is an [`ArenaBuffer`](crate::ArenaBuffer).
    /// At a rank that gives nothing the slice is empty.
    ///
    /// # Safety
    /// `fill` does not go back by more than an increment: that is reported as an error, but the
    /// daemon may be using the element. It changes neither the protection of the buffer's pages nor
    /// the handler of `SIGSEGV`.
    pub unsafe fn write_automatically<T>(&mut self, fill: impl FnOnce(&mut [B::Item]) -> T) -> Result<T> {
        let count = self.request.pending.input_count();
        // SAFETY: the caller's promise. A bracket opens only before any mark.
        let input = unsafe { self.request.pending.begin_writing().map(|()| self.lend(0..count)) }?;
        let pending = &mut self.request.pending;
        let outcome = bracketed(pending, || fill(input));
        pending.end_writing().map(|()| outcome)
    }

    /// Automatic mode: runs `take`, an ordinary loop over the whole output, whose reads wait for
    /// their data. The buffer is an [`ArenaBuffer`](crate::ArenaBuffer). At a rank that gets nothing
    /// the slice is empty. Past the end of a short message it holds what it did before.
    ///
    /// # Safety
    /// `take` changes neither the protection of the buffer's pages nor the handler of `SIGSEGV`. If
    /// the operation fails, it runs on over elements that may still change; the error then takes
    /// the place of its result.
    pub unsafe fn read_automatically<T>(&mut self, take: impl FnOnce(&[B::Item]) -> T) -> Result<T> {
        let (pending, start) = (&mut self.request.pending, self.elements.cast::<B::Item>());
        // SAFETY: the caller's promise. No element can be read before the daemon has written it.
        let output = unsafe {
            pending.begin_reading(None)?;
            slice::from_raw_parts(start, pending.output_count() as usize)
        };
        let outcome = bracketed(pending, || take(output));
        pending.end_reading().map(|()| outcome)
    }

    /// Whether the operation has finished, so that [`Delta::wait`] would return at once.
    pub fn test(&mut self) -> Result<bool> {
        self.request.test()
    }

    /// Waits until the operation has finished, and gives the buffer back. If some input is not
    /// marked it never can, so this aborts the group and says so.
    pub fn wait(self) -> Result<B, Failed<B>> {
        self.wait_received().map(|(data, _)| data)
    }

    /// As [`Delta::wait`], and describes the message that a receive took.
    pub fn wait_received(mut self) -> Result<(B, Received), Failed<B>> {
        let pending = &mut self.request.pending;
        if pending.owes_input() && pending.test().is_ok() {
            pending.fail_with(pending.unmarked("request", "it cannot finish"));
        }
        self.request.wait_received()
    }
}

impl<B: Buffer> fmt::Debug for Delta<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delta").field("request", &self.request.pending).field("marked", &self.marked()).finish()
    }
}
