//! Authenticated connections between daemons, over TCP or QUIC on one port number.

mod connection;
mod datagrams;
#[cfg_attr(not(test), expect(dead_code))]
mod direct;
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
mod throttle;
mod tls;

pub use self::{
    connection::Connection,
    dispatch::serve,
    failure::Failure,
    network::{Incoming, Network},
    probe::{PeerInfo, probe},
    stream::Stream,
    throttle::Throttle,
};
#[expect(unused_imports)]
pub use self::{
    connection::DirectStream,
    direct::{accept_direct, dial_direct},
};
