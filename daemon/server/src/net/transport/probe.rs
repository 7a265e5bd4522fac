//! A connection that only asks who is there, and never becomes a link.

use std::net::SocketAddr;
use std::sync::Arc;

use prost::Message;
use tokio::time::timeout;

use super::failure::Failure;
use super::id::PeerId;
use super::network::{Incoming, Network};
use super::stream::Stream;
use crate::config::Transport;

/// The lane that a probe names.
pub const LANE: u32 = u32::MAX;

#[derive(Clone, PartialEq, Message)]
struct Question {
    /// An address for the other daemon to probe, if not empty.
    #[prost(string, tag = "1")]
    call_back: String,
}

/// What a daemon says of itself.
#[derive(Clone, PartialEq, Message)]
pub struct PeerInfo {
    /// Drawn anew at each start.
    #[prost(fixed64, tag = "1")]
    pub identity: u64,
    /// What it advertises.
    #[prost(string, tag = "2")]
    pub address: String,
    #[prost(string, tag = "3")]
    pub release: String,
    /// Whom it met at the address that it was asked to call back, or else why it met nobody.
    #[prost(fixed64, optional, tag = "4")]
    pub met: Option<u64>,
    #[prost(string, tag = "5")]
    pub failure: String,
}

/// Asks the daemon at `peer` who it is, and to probe `call_back` first, over the same transport.
pub async fn probe(
    network: &Network,
    peer: SocketAddr,
    by: Transport,
    call_back: Option<SocketAddr>,
) -> Result<PeerInfo, Failure> {
    let question = Question { call_back: call_back.map(|address| address.to_string()).unwrap_or_default() };
    let ask = async {
        let mut stream = network.connect(PeerId::any(peer), by, LANE).await?;
        stream.send(&question).await?;
        Ok(stream.receive().await?)
    };
    let limit = network.timeout() * if call_back.is_some() { 3 } else { 1 };
    timeout(limit, ask).await.unwrap_or_else(|_| Err(Failure::Broken(format!("no answer within {limit:?}"))))
}

pub async fn answer(network: Arc<Network>, incoming: Incoming) {
    let answer = async {
        let mut stream = incoming.establish().await.map_err(Failure::broken)?;
        let question: Question = stream.receive().await?;
        let (address, release) = (network.address().to_string(), env!("CARGO_PKG_VERSION").to_owned());
        let mut info = PeerInfo { identity: network.id().instance.0, address, release, ..PeerInfo::default() };
        if let Ok(address) = question.call_back.parse() {
            let by = if matches!(stream, Stream::Quic(_)) { Transport::Quic } else { Transport::Tcp };
            match probe(&network, address, by, None).await {
                Ok(theirs) => info.met = Some(theirs.identity),
                Err(failure) => info.failure = failure.explain(address).0,
            }
        }
        Ok::<_, Failure>(stream.send_last(&info).await?)
    };
    if let Ok(Err(failure)) = timeout(4 * network.timeout(), answer).await {
        tracing::debug!("a probe broke off: {failure:?}");
    }
}
