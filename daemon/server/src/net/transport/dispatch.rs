//! Hands each incoming connection to the part of the daemon that it asks for.

use std::sync::Arc;

use super::network::{Incoming, Network};
use super::{direct, probe};

/// Serves the port for ever. It answers probes and direct links itself, and gives `link` the connections that name a lane.
pub async fn serve(network: Arc<Network>, link: impl Fn(Incoming) + Send + Sync + 'static) {
    let own = network.clone();
    let dispatch = move |incoming: Incoming| match incoming.lane {
        probe::LANE => drop(tokio::spawn(probe::answer(own.clone(), incoming))),
        direct::LANE => drop(tokio::spawn(direct::answer(own.clone(), incoming))),
        _ => link(incoming),
    };
    network.accept_all(dispatch).await;
}
