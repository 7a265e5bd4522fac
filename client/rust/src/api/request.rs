//! Operations that have been posted and may not have finished.

use std::{fmt, mem, sync::Arc, time::Duration};

use muster_api::{Error, Kind, Received, Result};
use muster_shm::Region;

use crate::{
    api::group::Member,
    delta::Marking,
    path::InFlight,
    wait::{Idle, Poll, Work, wait},
};

/// A posted raw call. Its output is written by the time that a method reports it finished, and
/// asking again gives the same answer.
///
/// Dropping it does not cancel the operation. Ordinary memory is then left alone, but arena
/// buffers stay in use until the operation ends: see [`Pending::abandon`]. A
/// [delta call](crate::Group::post_delta) whose input is not all marked can never end, so dropping
/// that aborts the group.
#[must_use = "the output is not complete until the operation is waited for"]
pub struct Pending {
    pub(crate) member: Arc<Member>,
    pub(crate) kind: Kind,
    /// An output of bools.
    pub(crate) bools: Option<Region>,
    pub(crate) state: State,
    /// Present in a delta call.
    pub(crate) marking: Option<Box<Marking>>,
}

#[allow(clippy::large_enum_variant)] // Boxing would allocate for each operation.
pub(crate) enum State {
    Flying(InFlight),
    Finished(Result<Received>),
}

impl Pending {
    pub(crate) fn new(member: Arc<Member>, kind: Kind, bools: Option<Region>, flight: Option<InFlight>) -> Self {
        bools.iter().filter(|_| flight.is_none()).for_each(Region::normalise_bools);
        let state = flight.map_or(State::Finished(Ok(Received::default())), State::Flying);
        Pending { member, kind, bools, state, marking: None }
    }

    pub(crate) fn with_marking(mut self, marking: Marking) -> Self {
        self.marking = Some(Box::new(marking));
        self
    }

    /// Whether its outcome is known. An error from a request that is not finished had no effect.
    pub fn is_finished(&self) -> bool {
        matches!(self.state, State::Finished(_))
    }

    pub(crate) fn drive(
        &mut self,
        how: impl FnOnce(&mut InFlight) -> Result<Option<Received>>,
    ) -> Result<Option<Received>> {
        let outcome = match &mut self.state {
            State::Finished(outcome) => return outcome.clone().map(Some),
            State::Flying(flight) => self.member.session.check_process().and_then(|()| how(flight)),
        };
        let outcome = outcome.map_err(|error| self.member.explain(self.kind, error));
        if let Some(outcome) = outcome.clone().transpose() {
            self.bools.iter().for_each(Region::normalise_bools);
            self.state = State::Finished(outcome);
            self.marking.iter_mut().for_each(|marking| marking.owe_nothing());
        }
        outcome
    }

    /// Returns at once: `Some` if the operation has finished.
    pub fn test(&mut self) -> Result<Option<Received>> {
        self.drive(|flight| {
            loop {
                match flight.poll()? {
                    Poll::Done(received) => return Ok(Some(received)),
                    Poll::Moved => {}
                    Poll::Stalled => return flight.watch(Duration::ZERO).map(|()| None),
                }
            }
        })
    }

    /// Waits until the operation has finished. It is refused while a delta call's input is not all marked.
    pub fn wait(&mut self) -> Result<Received> {
        self.wait_with(None, None).map(Option::unwrap_or_default)
    }

    /// Waits, but returns `None` once `idle` says to stop or `limit` has passed. The operation goes on.
    pub fn wait_with(&mut self, mut idle: Idle, limit: Option<Duration>) -> Result<Option<Received>> {
        if limit.is_none() && self.owes_input() {
            // A failure says more than a refusal would.
            return self
                .test()
                .and_then(|_| Err(self.member.explain(self.kind, self.unmarked("request", "it cannot finish"))));
        }
        self.drive(|flight| wait(flight, &mut idle, limit))
    }

    /// Lets the operation go on unwatched, and drops `keep` once its buffers are no longer used.
    pub fn abandon(mut self, keep: impl Send + 'static) {
        self.let_go(|| Some(Box::new(keep)));
    }

    fn let_go(&mut self, keep: impl FnOnce() -> Option<Box<dyn Send>>) {
        if self.owes_input() && !self.member.session.is_forked() {
            self.cancel();
        }
        if let State::Flying(flight) = mem::replace(&mut self.state, State::Finished(Ok(Received::default()))) {
            flight.abandon(&self.member, keep());
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.let_go(|| None);
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("kind", &self.kind).field("finished", &self.is_finished()).finish()
    }
}

/// A non-blocking call, which owns its buffers `B` until it has finished.
///
/// Dropping it neither cancels the operation nor waits: the buffers are freed when it ends.
#[must_use = "the result comes back only through `wait`"]
pub struct Request<B: Send + 'static> {
    /// Present until the request is consumed.
    parts: Option<(Pending, B)>,
}

/// The error of a non-blocking call, with the buffers that it was given. `?` turns it into an [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffers. An output may be partly written, unless the call was refused at once.
    pub buffers: B,
}

impl<B: Send + 'static> Request<B> {
    pub(crate) fn new(posted: Result<Pending>, buffers: B) -> Result<Self, Failed<B>> {
        match posted {
            Ok(pending) => Ok(Request { parts: Some((pending, buffers)) }),
            Err(error) => Err(Failed { error, buffers }),
        }
    }

    pub(crate) fn pending(&self) -> &Pending {
        &self.parts.as_ref().expect("only consuming a request empties it").0
    }

    #[inline]
    pub(crate) fn pending_mut(&mut self) -> &mut Pending {
        &mut self.parts.as_mut().expect("only consuming a request empties it").0
    }

    /// Whether the operation has finished, so that [`Request::wait`] would return at once.
    pub fn test(&mut self) -> Result<bool> {
        self.wait_timeout(Duration::ZERO)
    }

    /// Waits for at most `limit`, and says whether the operation has finished.
    pub fn wait_timeout(&mut self, limit: Duration) -> Result<bool> {
        let Some((pending, _)) = &mut self.parts else { return Ok(true) };
        let finished = if limit.is_zero() { pending.test() } else { pending.wait_with(None, Some(limit)) };
        finished.map(|received| received.is_some())
    }

    /// Waits until the operation has finished, and gives the buffers back.
    pub fn wait(self) -> Result<B, Failed<B>> {
        self.wait_received().map(|(buffers, _)| buffers)
    }

    /// As [`Request::wait`], and describes the message that a receive took.
    pub fn wait_received(mut self) -> Result<(B, Received), Failed<B>> {
        let (mut pending, buffers) = self.parts.take().expect("only consuming a request empties it");
        match pending.wait() {
            Ok(received) => Ok((buffers, received)),
            Err(error) => Err(Failed { error, buffers }),
        }
    }
}

impl<B: Send + 'static> Drop for Request<B> {
    fn drop(&mut self) {
        if let Some((pending, buffers)) = self.parts.take() {
            pending.abandon(buffers);
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.parts.as_ref().map(|(pending, _)| pending)).finish()
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {}
