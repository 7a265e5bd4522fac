//! Authenticated connections between daemons, over TCP or QUIC on one port number.

mod attempt;
mod bulk;
mod connection;
mod datagrams;
mod direct;
mod dispatch;
mod failure;
mod fallback;
mod id;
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
    attempt::{AttemptTimer, PortState},
    connection::{Connection, DirectStream},
    direct::{accept_direct, await_direct_route, dial_direct},
    dispatch::serve,
    failure::{Failure, explain},
    id::PeerId,
    meter::{Meters, Reading},
    network::{Incoming, Network},
    probe::{Direction, PeerInfo, answers_preamble, measure, probe},
    routes::{AddressBook, ReturnBackoff, Route},
    stream::Stream,
    tcp::{is_failing, is_stalled},
    throttle::Throttle,
};
