//! Marked mode: the program says how much input is final, and asks how much output has arrived.

use std::time::Duration;

use muster_api::{Error, Kind, Received, Result};
use muster_shm::EventCount;

use crate::{
    api::pending::{Pending, State},
    delta::{
        marking::{Bracket, Marking},
        pages::{self, made_from_junk},
    },
    path::{InFlight, queue::operation::InFlight as Queued},
    wait::{Idle, Poll, Work, wait},
};

/// A wait for the start of the output.
struct Arrival<'a> {
    in_flight: &'a mut Queued,
    bytes: u64,
}

impl Work for Arrival<'_> {
    /// Present if the whole operation has finished.
    type Output = Option<Received>;

    fn poll(&mut self) -> Result<Poll<Option<Received>>> {
        Ok(match self.in_flight.poll()? {
            Poll::Done(received) => Poll::Done(Some(received)),
            _ if self.in_flight.arrived() >= self.bytes => Poll::Done(None),
            Poll::Moved => Poll::Moved,
            Poll::Stalled => Poll::Stalled,
        })
    }

    fn event(&self) -> &EventCount {
        self.in_flight.event()
    }

    fn watch(&mut self, waited: Duration) -> Result<()> {
        self.in_flight.watch(waited)
    }
}

/// The methods of a [delta call](crate::Group::post_delta). Counts are elements from the start of the buffer.
impl Pending {
    /// The call's marking, and its operation unless it has finished. A failed call gives its error.
    #[inline]
    pub(super) fn delta(&mut self) -> Result<(&mut Marking, Option<&mut Queued>)> {
        let Some(marking) = &mut self.marking else {
            return Err(Error::invalid("request", "it was not posted as a delta call"));
        };
        self.handle.member.session.check_process()?;
        match &mut self.state {
            State::InFlight(InFlight::Queue(in_flight)) => Ok((marking, Some(in_flight))),
            State::Finished(Err(error)) => Err(error.clone()),
            _ => Ok((marking, None)),
        }
    }

    /// Whether the operation can finish only after more marks.
    pub(crate) fn owes_input(&self) -> bool {
        self.marking.as_ref().is_some_and(|marking| marking.owes_input.is_some())
    }

    #[cold]
    pub(crate) fn unmarked(&self, argument: &str, what: &str) -> Error {
        let (marked, count) = (self.marked(), self.input_count());
        let reason = format!("{what} while this rank has marked only {marked} of its {count} elements as ready");
        Error::invalid(argument, reason)
    }

    /// The elements that this rank gives: none at a broadcast's receiver, or in a receive.
    pub fn input_count(&self) -> u64 {
        self.marking.as_ref().filter(|marking| marking.input.is_some()).map_or(0, |marking| marking.count)
    }

    /// The elements that this rank gets; in a receive, at most.
    pub fn output_count(&self) -> u64 {
        self.marking.as_ref().filter(|marking| marking.output.is_some()).map_or(0, |marking| marking.count)
    }

    /// The last mark.
    pub fn marked(&self) -> u64 {
        self.marking.as_ref().map_or(0, |marking| marking.marked)
    }

    /// How many elements to compute between two marks. It comes from the cost model, and is whole slabs.
    pub fn increment(&self) -> u64 {
        self.marking.as_ref().map_or(0, |marking| marking.increment)
    }

    /// Overrides [`Pending::increment`], for this rank's loops and later brackets.
    pub fn set_increment(&mut self, count: u64) -> Result<()> {
        let (marking, _) = self.delta()?;
        if count == 0 {
            return Err(Error::invalid("increment", "it must be at least one element"));
        }
        marking.increment = count.min(marking.count).max(1);
        Ok(())
    }

    /// Says that the first `count` elements of the input are final. It never waits. Data moves in
    /// whole slabs, so the end of a mark may move only with the next.
    ///
    /// A broadcast's receiver may call it too, to no effect.
    #[inline]
    pub fn ready(&mut self, count: u64) -> Result<()> {
        let kind = self.kind;
        let (marking, in_flight) = self.delta()?;
        marking.check_within(count)?;
        if count < marking.marked {
            return Err(Error::invalid("count", format!("{count} goes back on the mark of {}", marking.marked)));
        }
        if kind == Kind::Recv {
            return Err(Error::invalid("request", "a receive has no input to mark"));
        }
        if marking.bracket == Some(Bracket::Writing) {
            return Err(Error::invalid("request", "its writing bracket makes the marks"));
        }
        let Some(in_flight) = in_flight.filter(|_| marking.owes_input.is_some() && count >= marking.worth_giving)
        else {
            marking.marked = count;
            return Ok(());
        };
        if pages::is_reading_junk() {
            return Err(self.fail_with(made_from_junk()));
        }
        in_flight.give(count * marking.element);
        (marking.marked, marking.worth_giving) = (count, ((count | (marking.slab - 1)) + 1).min(marking.count));
        if count == marking.count {
            marking.owes_input = None;
        }
        if in_flight.has_failed() { self.test().map(drop) } else { Ok(()) }
    }

    /// Waits until the first `count` elements of the output are there, and returns how many are.
    ///
    /// It is refused if they need input that this rank has not marked, or a message ends before
    /// them. In a collective, a rank that has no output returns at once.
    pub fn wait_for(&mut self, count: u64) -> Result<u64> {
        self.wait_for_with(count, None, None).map(Option::unwrap_or_default)
    }

    /// As [`Pending::wait_for`], but returns `None` once `idle` says to stop or `limit` has passed.
    pub fn wait_for_with(&mut self, count: u64, idle: Idle, limit: Option<Duration>) -> Result<Option<u64>> {
        let kind = self.kind;
        let (marking, _) = self.delta()?;
        marking.check_within(count)?;
        if kind == Kind::Send {
            return Err(Error::invalid("request", "a send has no output to wait for"));
        }
        if marking.output.is_none() {
            return Ok(Some(count));
        }
        match self.arrive(count, idle, limit)? {
            Some(arrived) if arrived < count => {
                Err(Error::invalid("count", format!("{count} is past the end of a message of {arrived} elements")))
            }
            arrived => Ok(arrived),
        }
    }

    /// Waits for the increment of the output that starts at `from`, and returns its end. That is
    /// `from` itself once the output is over. Returns `None` if `idle` ended the wait.
    pub fn next_increment(&mut self, from: u64, idle: Idle) -> Result<Option<u64>> {
        let (marking, _) = self.delta()?;
        marking.check_within(from)?;
        if marking.output.is_none() {
            return Ok(Some(from));
        }
        let end = (from + marking.increment).min(marking.count);
        Ok(self.arrive(end, idle, None)?.map(|arrived| arrived.clamp(from, end)))
    }

    /// Returns fewer than `count` only at the end of a short message.
    pub(super) fn arrive(&mut self, count: u64, mut idle: Idle, limit: Option<Duration>) -> Result<Option<u64>> {
        let (marking, _) = self.delta()?;
        let Marking { element, arrived: before, marked, slab, .. } = *marking;
        if (1..=before).contains(&count) {
            return Ok(Some(before));
        }
        let needed = count.next_multiple_of(slab).min(marking.count);
        if marking.owes_input.is_some() && marked < needed {
            self.test()?;
            return Err(self.unmarked("count", &format!("{count} elements of output need {needed} of input")));
        }
        let mut bytes = None;
        let finished = self.drive(|in_flight| {
            let InFlight::Queue(in_flight) = in_flight else { return wait(in_flight, &mut idle, limit) };
            in_flight.want(count * element);
            let outcome = wait(&mut Arrival { in_flight, bytes: count * element }, &mut idle, limit);
            in_flight.want(u64::MAX);
            match outcome? {
                Some(None) => bytes = Some(in_flight.arrived()),
                // A wait that is cut short may not have looked whether the daemon lives.
                None => in_flight.watch(Duration::ZERO)?,
                Some(received) => return Ok(received),
            }
            Ok(None)
        })?;
        let arrived = match (finished, bytes) {
            (Some(message), _) if self.kind == Kind::Recv => message.count,
            (Some(_), _) => self.output_count(),
            (None, Some(bytes)) => (bytes / element).min(self.output_count()),
            (None, None) => return Ok(None),
        };
        if let Some(bools) = &self.bools {
            bools.normalise_bools_in(before..arrived);
        }
        self.delta()?.0.arrived = arrived;
        Ok(Some(arrived))
    }

    /// Gives up on a delta call. It closes any bracket without marking. If input is still owed, it
    /// aborts the group, so that no consumer waits for it, and the call has then finished.
    pub fn cancel(&mut self) {
        if let Ok((marking, _)) = self.delta() {
            (marking.bracket, marking.guard) = (None, None);
        }
        if self.owes_input() && self.test().is_ok() {
            // A rank that cannot abort has left or has lost its daemon, and the others hear of that.
            let _ = self.handle.job.path.abort(&self.handle.member);
            let _failed = self.drive(|in_flight| wait(in_flight, &mut None, None));
        }
    }

    /// Cancels the call because of `error`, which becomes its outcome.
    #[cold]
    pub(super) fn fail_with(&mut self, error: Error) -> Error {
        self.cancel();
        let error = self.explain(error);
        if self.is_finished() {
            self.state = State::Finished(Err(error.clone()));
        }
        error
    }
}
