//! A TCP connection that a daemon opens and authenticates, for a rank to use.

use std::io;
use std::sync::Arc;

use prost::Message;
use tokio::time::timeout;

use super::connection::{Connection, DirectStream};
use super::failure::Failure;
use super::id::PeerId;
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
    #[prost(fixed64, tag = "3")]
    instance: u64,
}

fn greeting(network: &Network, label: Vec<u8>) -> Greeting {
    let PeerId { address, instance } = network.id();
    Greeting { address: address.to_string(), label, instance: instance.0 }
}

async fn finish(stream: Stream, Greeting { address, label, instance }: Greeting) -> Result<DirectStream, Failure> {
    let peer = PeerId::parse(&address, instance).ok_or_else(|| Failure::broken("it gave no address"))?;
    match stream.finish().await? {
        (Connection::Tcp { socket, .. }, keys) => Ok(DirectStream { socket: socket.into_std()?, keys, label, peer }),
        _ => Err(io::Error::from(io::ErrorKind::Unsupported).into()),
    }
}

async fn in_time<T>(network: &Network, step: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    timeout(network.timeout(), step).await.unwrap_or_else(|_| Err(Failure::broken("it did not answer in time")))
}

/// Opens a direct link within the failure timeout, over TCP whatever the daemon's transport.
pub async fn dial_direct(network: &Network, peer: PeerId, label: Vec<u8>) -> Result<DirectStream, Failure> {
    let call = async {
        let mut stream = network.connect(peer, Transport::Tcp, LANE).await?;
        stream.send(&greeting(network, label.clone())).await?;
        let answer = stream.receive().await?;
        finish(stream, Greeting { label, ..answer }).await
    };
    in_time(network, call).await
}

/// The next direct link that another daemon has opened. It may be cancelled, and called on any runtime.
pub async fn accept_direct(network: &Network) -> DirectStream {
    network.direct.1.lock().await.recv().await.expect("the network holds a sender")
}

pub async fn answer(network: Arc<Network>, incoming: Incoming) {
    let answer = async {
        let mut stream = incoming.establish().await.map_err(Failure::broken)?;
        let theirs = stream.receive().await?;
        stream.send(&greeting(&network, Vec::new())).await?;
        finish(stream, theirs).await
    };
    match in_time(&network, answer).await {
        Ok(stream) => drop(network.direct.0.try_send(stream)),
        Err(failure) => tracing::debug!("dropped a direct link: {failure:?}"),
    }
}
