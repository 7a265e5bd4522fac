//! Why a handshake failed, and how to say so.

use std::io;
use std::net::SocketAddr;

use muster_api::{Error, ErrorKind};
use quinn::{ConnectionError, TransportErrorCode};
use rustls::AlertDescription;

/// The TLS alerts that reject a certificate.
const KEY_ALERTS: [AlertDescription; 3] =
    [AlertDescription::DecryptError, AlertDescription::UnknownCA, AlertDescription::BadCertificate];

/// A failed handshake.
#[derive(Debug)]
pub enum Failure {
    /// The peer has another key.
    Key,
    /// The peer speaks another protocol version.
    Version { ours: u16, theirs: u16 },
    /// One end has `--plaintext`; `ours` says whether it is this one.
    Plaintext { ours: bool },
    /// Another run of the daemon has answered, and the one that was called is gone.
    Restarted,
    /// The peer's host says that nothing listens at the port.
    Closed,
    /// Anything that trying again might cure.
    Broken(String),
}

impl Failure {
    pub fn broken(cause: impl ToString) -> Failure {
        Failure::Broken(cause.to_string())
    }

    /// Whether the two daemons are set up so that they can never link.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Failure::Key | Failure::Version { .. } | Failure::Plaintext { .. })
    }

    /// Whether the daemon that was called no longer runs.
    pub fn is_gone(&self) -> bool {
        matches!(self, Failure::Restarted | Failure::Closed)
    }

    /// Whether there is no use in trying again.
    pub fn is_final(&self) -> bool {
        self.is_refusal() || self.is_gone()
    }

    /// What went wrong with `peer` and, for a refusal, what to do.
    pub fn explain(&self, peer: SocketAddr) -> (String, Option<&'static str>) {
        let both = Some("set it on both or on neither");
        match self {
            Failure::Key => {
                (format!("the daemon at {peer} has a different key"), Some("copy one key file to every node"))
            }
            Failure::Version { ours, theirs } => (
                format!("the daemon at {peer} speaks protocol version {theirs}, and this one {ours}"),
                Some("run the same release of Muster on every node"),
            ),
            Failure::Plaintext { ours: true } => {
                (format!("this daemon has --plaintext, but the one at {peer} does not"), both)
            }
            Failure::Plaintext { ours: false } => {
                (format!("the daemon at {peer} has --plaintext, but this one does not"), both)
            }
            Failure::Restarted => (format!("the daemon at {peer} has restarted"), None),
            Failure::Closed => {
                (format!("cannot link with {peer}: {}", io::Error::from_raw_os_error(libc::ECONNREFUSED)), None)
            }
            Failure::Broken(cause) => (format!("cannot link with {peer}: {cause}"), None),
        }
    }

    pub fn into_error(self, peer: SocketAddr) -> Error {
        match self.explain(peer) {
            (message, Some(fix)) => Error::new(ErrorKind::Refused, format!("{message}: {fix}")),
            (message, None) => Error::new(ErrorKind::Unreachable, message),
        }
    }
}

/// An error with all its causes. Of itself, quinn says no more than that the connection is lost.
pub fn explain(error: &io::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Failure {
        match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) => Failure::Key,
            Some(rustls::Error::AlertReceived(alert)) if KEY_ALERTS.contains(alert) => Failure::Key,
            _ if cause.kind() == io::ErrorKind::ConnectionRefused => Failure::Closed,
            _ if cause.kind() == io::ErrorKind::UnexpectedEof => Failure::broken("it hung up during the handshake"),
            _ => Failure::Broken(explain(&cause)),
        }
    }
}

impl From<ConnectionError> for Failure {
    fn from(cause: ConnectionError) -> Failure {
        let is_key = |code| KEY_ALERTS.iter().any(|&alert| code == TransportErrorCode::crypto(alert.into()));
        match cause {
            ConnectionError::TransportError(error) if is_key(error.code) => Failure::Key,
            ConnectionError::ConnectionClosed(close) if is_key(close.error_code) => Failure::Key,
            ConnectionError::TimedOut => Failure::broken("no answer over QUIC: is a daemon there, and is UDP allowed?"),
            cause => Failure::broken(cause),
        }
    }
}
