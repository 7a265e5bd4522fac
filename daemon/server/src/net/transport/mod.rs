//! Authenticated connections between daemons, over TCP or QUIC on one port number.

mod accept;
mod attempt;
mod bulk;
mod connection;
mod datagrams;
mod direct;
mod failure;
mod fallback;
mod id;
mod incoming;
mod meter;
mod network;
mod pending;
mod preamble;
mod probe;
mod quic;
mod routes;
mod shared;
mod stream;
mod tcp;
#[cfg(test)]
mod tests;
mod throttle;
mod tls;

pub use self::{
    accept::serve,
    attempt::{AttemptTimer, PortState},
    connection::{Connection, DirectStream},
    direct::{accept_direct, await_direct_route, dial_direct},
    failure::{Failure, explain},
    id::PeerId,
    incoming::Incoming,
    meter::{Meters, Reading},
    network::Network,
    probe::{Direction, PeerInfo, answers_preamble, measure, probe},
    routes::{AddressBook, ReturnBackoff, Route},
    stream::Stream,
    tcp::{is_failing, is_stalled},
    throttle::Throttle,
};
