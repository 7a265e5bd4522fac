//! Non-blocking calls that own their buffers.

use std::{fmt, time::Duration};

use muster_api::{Error, Received, Result};

use super::pending::Pending;

/// A non-blocking call, which owns its buffers `B` until it has finished.
///
/// Dropping it neither cancels the operation nor waits: a failure comes from the group's next call.
#[must_use = "the result comes back only through `wait`"]
pub struct Request<B: Send + 'static> {
    /// Dropped first, after which it leaves the buffers alone.
    pub(super) pending: Pending,
    buffers: B,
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
            Ok(pending) => Ok(Request { pending, buffers }),
            Err(error) => Err(Failed { error, buffers }),
        }
    }

    /// Whether the operation has finished, so that [`Request::wait`] would return at once.
    pub fn test(&mut self) -> Result<bool> {
        self.wait_timeout(Duration::ZERO)
    }

    /// Waits for at most `limit`, and says whether the operation has finished.
    pub fn wait_timeout(&mut self, limit: Duration) -> Result<bool> {
        let pending = &mut self.pending;
        let finished = if limit.is_zero() { pending.test() } else { pending.wait_with(None, Some(limit)) };
        finished.map(|received| received.is_some())
    }

    /// Waits until the operation has finished, and gives the buffers back.
    pub fn wait(self) -> Result<B, Failed<B>> {
        self.wait_received().map(|(buffers, _)| buffers)
    }

    /// As [`Request::wait`], and describes the message that a receive took.
    pub fn wait_received(self) -> Result<(B, Received), Failed<B>> {
        let Request { mut pending, buffers } = self;
        match pending.wait() {
            Ok(received) => Ok((buffers, received)),
            Err(error) => Err(Failed { error, buffers }),
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.pending).finish()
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
