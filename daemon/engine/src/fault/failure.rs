//! From where on a group has failed, and why.

use muster_api::{Error, ErrorKind, Result, link};

/// Collectives fail from a sequence number on.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) from: u64,
    pub(crate) error: Error,
    /// Sends and receives fail too.
    pub(crate) total: bool,
}

impl Failure {
    /// Only the end of a rank spares the sends and receives of the others.
    pub(crate) fn new(from: u64, error: Error) -> Self {
        Failure { from, total: error.kind() != ErrorKind::RankFailed, error }
    }

    pub(crate) fn total(from: u64, error: Error) -> Self {
        Failure { from, error, total: true }
    }
}

impl From<Failure> for link::Failure {
    fn from(Failure { from, error, total }: Failure) -> Self {
        link::Failure { from, error: Some(error.into()), total }
    }
}

impl From<link::Failure> for Failure {
    fn from(link::Failure { from, error, total }: link::Failure) -> Self {
        Failure { from, error: error.unwrap_or_default().into(), total }
    }
}

/// What a group has met.
#[derive(Default)]
pub(crate) struct Failures {
    pub(crate) earliest: Option<Failure>,
    /// The first that was total.
    pub(crate) total: Option<Error>,
}

impl Failures {
    /// Returns whether more fails than before. Of two that begin at the same operation, the first stands.
    pub(crate) fn add(&mut self, failure: &Failure) -> bool {
        let is_earlier = self.earliest.as_ref().is_none_or(|known| failure.from < known.from);
        let is_wider = failure.total && self.total.is_none();
        if is_earlier {
            self.earliest = Some(failure.clone());
        }
        if is_wider {
            self.total = Some(failure.error.clone());
        }
        is_earlier || is_wider
    }

    /// Says why collective number `sequence` is bound to fail, if it is.
    #[inline]
    pub(crate) fn check_collective(&self, sequence: u64) -> Result<()> {
        let failure = self.earliest.as_ref().filter(|failure| sequence >= failure.from);
        failure.map_or(Ok(()), |failure| Err(failure.error.clone()))
    }

    /// Says why sends and receives are bound to fail, if they are.
    #[inline]
    pub(crate) fn check_messages(&self) -> Result<()> {
        self.total.clone().map_or(Ok(()), Err)
    }

    /// The mismatch that the group has met, which even a rank with no call pending must hear of.
    pub(crate) fn mismatch(&self) -> Result<()> {
        self.total.clone().filter(|error| error.kind() == ErrorKind::Mismatch).map_or(Ok(()), Err)
    }

    pub(crate) fn include(&self, error: &Error) -> bool {
        self.total.as_ref() == Some(error) || self.earliest.as_ref().is_some_and(|known| known.error == *error)
    }
}
