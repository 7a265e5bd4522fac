//! Authenticated connections between daemons, over TCP or QUIC on one port number.

mod connection;
mod datagrams;
mod direct;
mod dispatch;
mod failure;
mod fallback;
mod id;
mod network;
mod patience;
mod pending;
mod preamble;
mod probe;
mod quic;
mod shared;
mod stream;
mod tcp;
#[cfg(test)]
mod tests;
mod throttle;
mod tls;

pub use self::{
    connection::Connection,
    dispatch::serve,
    failure::{Failure, explain},
    id::PeerId,
    network::{Incoming, Network},
    patience::{Patience, Sign},
    probe::{PeerInfo, probe},
    stream::Stream,
    tcp::is_failing,
    throttle::Throttle,
};
pub use self::{
    connection::DirectStream,
    direct::{accept_direct, dial_direct},
};
