//! The one error type, which crosses rings, links and gRPC unchanged.

use std::fmt;

use strum::{Display, FromRepr, VariantArray};

use crate::v1;

/// The result of anything that Muster does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, FromRepr, VariantArray)]
#[strum(serialize_all = "snake_case")]
#[repr(u8)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The call was wrong and had no effect. [`Error::argument`] names the argument.
    InvalidArgument = 1,
    /// A rank that the operation needs has died or left. [`Error::ranks`] names it.
    RankFailed,
    /// Ranks disagree about an operation.
    Mismatch,
    /// The deadline passed. [`Error::ranks`] lists the ranks that had not called.
    Timeout,
    /// This node's daemon has gone.
    DaemonLost,
    /// A rank aborted the group, or gave up a blocking call.
    Aborted,
    /// No daemon answers at the socket.
    NoDaemon,
    /// The rendezvous daemon cannot be reached.
    Unreachable,
    /// The other side has another key, protocol version or owner.
    Refused,
    /// A stated limit would be passed.
    Limit,
    /// A system call failed.
    System,
}

/// A failure: its kind, the ranks or the argument that it concerns, and a sentence for a person.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    message: String,
    ranks: Vec<u32>,
    argument: String,
}

impl Error {
    /// An error that concerns no particular rank or argument.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Error(Box::new(Details { kind, message: message.into(), ranks: Vec::new(), argument: String::new() }))
    }

    /// An [`ErrorKind::InvalidArgument`].
    #[cold]
    pub fn invalid(argument: &str, reason: impl fmt::Display) -> Self {
        let mut error = Error::new(ErrorKind::InvalidArgument, format!("invalid {argument}: {reason}"));
        error.0.argument = argument.to_owned();
        error
    }

    /// An [`ErrorKind::System`], where `action` completes "cannot ...".
    #[cold]
    pub fn system(action: &str, cause: impl fmt::Display) -> Self {
        Error::new(ErrorKind::System, format!("cannot {action}: {cause}"))
    }

    /// An error about some ranks, with the message "rank 3 `what`" or "ranks 0-2, 5 `what`".
    #[cold]
    pub fn of_ranks(kind: ErrorKind, ranks: impl IntoIterator<Item = u32>, what: impl fmt::Display) -> Self {
        let mut ranks: Vec<u32> = ranks.into_iter().collect();
        ranks.sort_unstable();
        ranks.dedup();
        let mut error = Error::new(kind, format!("{} {what}", name_ranks(&ranks)));
        error.0.ranks = ranks;
        error
    }

    /// An [`ErrorKind::Timeout`] after `limit`.
    #[cold]
    pub fn timeout(missing: Vec<u32>, limit: std::time::Duration) -> Self {
        if missing.is_empty() {
            return Error::new(
                ErrorKind::Timeout,
                format!("not finished within {limit:?}, though no rank is known to be missing"),
            );
        }
        Error::of_ranks(ErrorKind::Timeout, missing, format_args!("did not call within {limit:?}"))
    }

    /// Puts "`context`: " before the message.
    #[cold]
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// Puts "; `note`" after the message.
    #[cold]
    pub fn note(mut self, note: impl fmt::Display) -> Self {
        self.0.message = format!("{}; {note}", self.0.message);
        self
    }

    /// Why it failed.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The ranks that failed or are missing, numbered in the group of the call.
    pub fn ranks(&self) -> &[u32] {
        &self.0.ranks
    }

    /// The argument that was invalid.
    pub fn argument(&self) -> Option<&str> {
        Some(self.0.argument.as_str()).filter(|argument| !argument.is_empty())
    }
}

/// Such as "rank 3" or "ranks 0-2, 5", of ranks in rising order.
pub fn name_ranks(ranks: &[u32]) -> String {
    let runs = ranks.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", runs.collect::<Vec<_>>().join(", "))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {}

impl From<Error> for v1::Error {
    fn from(error: Error) -> Self {
        let Details { kind, message, ranks, argument } = *error.0;
        v1::Error { kind: kind as i32, message, ranks, argument }
    }
}

impl From<v1::Error> for Error {
    fn from(v1::Error { kind, message, ranks, argument }: v1::Error) -> Self {
        let kind = u8::try_from(kind).ok().and_then(ErrorKind::from_repr).unwrap_or(ErrorKind::System);
        Error(Box::new(Details { kind, message, ranks, argument }))
    }
}

#[cfg(feature = "grpc")]
mod status {
    use prost::Message;
    use tonic::{Code, Status, metadata::MetadataValue};

    use super::{Error, ErrorKind, v1};

    const TRAILER: &str = "muster-error-bin";
    /// gRPC libraries take 8 KiB of trailers, and end a call that has more as if its connection had broken.
    /// The message goes twice, once with escapes, and base64 adds a third.
    const MOST_TEXT: usize = 1024;
    const MOST_RANKS: usize = 960;

    /// Keeps the first ranks, and both ends of the message, which says what they have done after it names them.
    fn shorten(mut error: v1::Error) -> v1::Error {
        error.ranks.truncate(MOST_RANKS);
        let text = error.message.as_bytes();
        if text.len() > MOST_TEXT {
            let kept = (MOST_TEXT - " ... ".len()) / 2;
            let [head, tail] = [&text[..kept], &text[text.len() - kept..]].map(String::from_utf8_lossy);
            error.message = format!("{head} ... {tail}");
        }
        error
    }

    impl From<Error> for Status {
        fn from(error: Error) -> Self {
            let code = match error.kind() {
                ErrorKind::InvalidArgument => Code::InvalidArgument,
                ErrorKind::RankFailed | ErrorKind::Aborted => Code::Aborted,
                ErrorKind::Mismatch => Code::FailedPrecondition,
                ErrorKind::Timeout => Code::DeadlineExceeded,
                ErrorKind::DaemonLost | ErrorKind::NoDaemon | ErrorKind::Unreachable => Code::Unavailable,
                ErrorKind::Refused => Code::PermissionDenied,
                ErrorKind::Limit => Code::ResourceExhausted,
                ErrorKind::System => Code::Internal,
            };
            let error = shorten(error.into());
            let mut status = Status::new(code, &error.message);
            status.metadata_mut().insert_bin(TRAILER, MetadataValue::from_bytes(&error.encode_to_vec()));
            status
        }
    }

    /// A status without the trailer was made by the transport, so the daemon has gone.
    impl From<Status> for Error {
        fn from(status: Status) -> Self {
            let trailer = status.metadata().get_bin(TRAILER).and_then(|value| value.to_bytes().ok());
            match trailer.and_then(|bytes| v1::Error::decode(bytes).ok()) {
                Some(error) => error.into(),
                None => Error::new(ErrorKind::DaemonLost, format!("lost the daemon: {}", status.message())),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_named_in_runs() {
        let error = Error::of_ranks(ErrorKind::Timeout, [5, 1, 0, 2, 5], "did not call");
        assert_eq!(error.to_string(), "ranks 0-2, 5 did not call");
        assert_eq!(Error::from(v1::Error::from(error)).ranks(), [0, 1, 2, 5]);
    }

    #[cfg(feature = "grpc")]
    #[test]
    fn an_error_about_many_ranks_fits_in_a_calls_trailers() {
        let ranks = (100_000..crate::MAX_RANKS).step_by(2);
        let status = tonic::Status::from(Error::of_ranks(ErrorKind::Timeout, ranks, "did not call"));
        let response = status.clone().into_http::<()>();
        assert!(
            response.headers().iter().map(|(name, value)| name.as_str().len() + value.len() + 32).sum::<usize>() < 8192
        );
        let error = Error::from(status);
        assert_eq!((error.kind(), &error.ranks()[..2]), (ErrorKind::Timeout, &[100_000, 100_002][..]));
        assert!(error.to_string().ends_with("1048574 did not call"), "{error}");
    }
}
