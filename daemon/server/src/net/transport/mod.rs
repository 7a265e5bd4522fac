//! Authenticated connections between daemons, over TCP or QUIC on one port number.

mod dispatch;
mod failure;
mod fallback;
mod network;
mod pending;
mod preamble;
mod probe;
mod quic;
mod stream;
mod tcp;
#[cfg(test)]
mod tests;
mod tls;

pub use self::{
    dispatch::serve,
    failure::Failure,
    network::{Incoming, Network},
    probe::{PeerInfo, probe},
    stream::Stream,
};
