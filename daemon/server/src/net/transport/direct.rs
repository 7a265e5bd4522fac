//! A TCP connection that a daemon opens and authenticates, for a rank to use.

use std::io;
use std::sync::Arc;

use prost::Message;
use tokio::time::timeout;

use super::connection::{Connection, DirectStream};
use super::failure::Failure;
use super::id::PeerId;
use super::incoming::Incoming;
use super::network::Network;
use super::routes::Route;
use super::stream::Stream;
use crate::config::Transport;

/// The lane that a direct link names.
pub const LANE: u32 = u32::MAX - 1;

#[derive(Clone, PartialEq, Message)]
struct Greeting {
    /// What the sender advertises.
    #[prost(string, tag = "1")]
    address: String,
    #[prost(bytes, tag = "2")]
    label: Vec<u8>,
    #[prost(fixed64, tag = "3")]
    instance: u64,
    /// The route that the dialer has taken.
    #[prost(uint32, tag = "4")]
    route: u32,
}

fn greeting(network: &Network) -> Greeting {
    let PeerId { address, instance } = network.id();
    Greeting { address: address.to_string(), instance: instance.0, ..Greeting::default() }
}

async fn finish(
    stream: Stream,
    Greeting { address, label, instance, route }: Greeting,
) -> Result<DirectStream, Failure> {
    let peer = PeerId::parse(&address, instance).ok_or_else(|| Failure::broken("it gave no address"))?;
    let (Connection::Tcp { socket, .. }, keys) = stream.finish().await? else {
        return Err(io::Error::from(io::ErrorKind::Unsupported).into());
    };
    Ok(DirectStream { socket: socket.into_std()?, keys, label, peer, route: route as usize })
}

async fn in_time<T>(network: &Network, step: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    timeout(network.timeout, step).await.unwrap_or_else(|_| Err(Failure::broken("it did not answer in time")))
}

/// Opens a direct link within the failure timeout, over TCP whatever the daemon's transport, and by the
/// `preferred` route if that works.
pub async fn dial_direct(
    network: &Network,
    peer: PeerId,
    label: Vec<u8>,
    preferred: usize,
) -> Result<DirectStream, Failure> {
    let call = async {
        let routes = network.routes(peer, peer.address);
        let (mut stream, route) = network.reach(peer, &routes, preferred, Some(Transport::Tcp), LANE).await?;
        let route = route as u32;
        stream.send(&Greeting { label: label.clone(), route, ..greeting(network) }).await?;
        let answer = stream.receive().await?;
        finish(stream, Greeting { label, route, ..answer }).await
    };
    in_time(network, call).await
}

/// Returns once a direct link could take `route`.
pub async fn await_direct_route(network: &Network, peer: PeerId, route: Route) {
    network.await_route(peer, route, Transport::Tcp, LANE).await;
}

/// The next direct link that another daemon has opened. It may be cancelled, and called on any runtime.
pub async fn accept_direct(network: &Network) -> DirectStream {
    network.direct.1.lock().await.recv().await.expect("the network holds a sender")
}

pub async fn answer(network: Arc<Network>, incoming: Incoming) {
    let answer = async {
        let mut stream = incoming.establish().await.map_err(Failure::broken)?;
        let theirs = stream.receive().await?;
        stream.send(&greeting(&network)).await?;
        finish(stream, theirs).await
    };
    match in_time(&network, answer).await {
        Ok(stream) => drop(network.direct.0.try_send(stream)),
        Err(failure) => tracing::debug!("dropped a direct link: {failure:?}"),
    }
}
