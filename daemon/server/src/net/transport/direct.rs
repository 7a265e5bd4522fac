//! A TCP connection that a daemon opens and authenticates, for a rank to use.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use muster_api::Result;
use prost::Message;
use tokio::time::timeout;

use super::connection::{Connection, DirectStream};
use super::failure::Failure;
use super::network::{Incoming, Network};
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
}

async fn finish(stream: Stream, Greeting { address, label }: Greeting) -> Result<DirectStream, Failure> {
    let peer = address.parse().map_err(Failure::broken)?;
    match stream.finish().await? {
        (Connection::Tcp { socket, .. }, keys) => Ok(DirectStream { socket: socket.into_std()?, keys, label, peer }),
        _ => Err(io::Error::from(io::ErrorKind::Unsupported).into()),
    }
}

async fn in_time<T>(network: &Network, step: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    timeout(network.timeout(), step).await.unwrap_or_else(|_| Err(Failure::broken("it did not answer in time")))
}

/// Opens a direct link within the failure timeout, over TCP whatever the daemon's transport.
pub async fn dial_direct(network: &Network, peer: SocketAddr, label: Vec<u8>) -> Result<DirectStream> {
    let call = async {
        let mut stream = network.connect(peer, Transport::Tcp, LANE).await?;
        stream.send(&Greeting { address: network.address().to_string(), label: label.clone() }).await?;
        let answer = stream.receive().await?;
        finish(stream, Greeting { label, ..answer }).await
    };
    in_time(network, call).await.map_err(|failure| failure.into_error(peer))
}

/// The next direct link that another daemon has opened. It may be cancelled, and called on any runtime.
pub async fn accept_direct(network: &Network) -> DirectStream {
    network.direct.1.lock().await.recv().await.expect("the network holds a sender")
}

pub async fn answer(network: Arc<Network>, incoming: Incoming) {
    let answer = async {
        let mut stream = incoming.establish().await.map_err(Failure::broken)?;
        let greeting = stream.receive().await?;
        stream.send(&Greeting { address: network.address().to_string(), label: Vec::new() }).await?;
        finish(stream, greeting).await
    };
    match in_time(&network, answer).await {
        Ok(stream) => drop(network.direct.0.try_send(stream)),
        Err(failure) => tracing::debug!("dropped a direct link: {failure:?}"),
    }
}
