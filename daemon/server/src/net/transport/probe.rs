//! A connection that only asks who is there or tries the way, and never becomes a link.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::failure::Failure;
use super::id::{Instance, PeerId};
use super::incoming::Incoming;
use super::network::Network;
use super::preamble::Preamble;
use super::routes::Route;
use super::stream::Stream;
use super::{bulk, tcp};
use crate::config::Transport;

/// The lane that a probe names.
pub const LANE: u32 = u32::MAX;

#[derive(Clone, PartialEq, Message)]
struct Question {
    /// An address for the other daemon to probe, if not empty.
    #[prost(string, tag = "1")]
    call_back: String,
    /// In place of an answer, large frames go from the caller, or if this is false to it.
    #[prost(bool, optional, tag = "2")]
    caller_sends: Option<bool>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    There,
    Back,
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
    /// Its addresses after the advertised one, with commas between.
    #[prost(string, tag = "6")]
    pub further: String,
}

/// Asks the daemon at `peer` who it is, and to probe `call_back` first, over the same transport.
pub async fn probe(
    network: &Network,
    peer: SocketAddr,
    by: Transport,
    call_back: Option<SocketAddr>,
) -> Result<PeerInfo, Failure> {
    let question =
        Question { call_back: call_back.map(|address| address.to_string()).unwrap_or_default(), caller_sends: None };
    let ask = async {
        let mut stream = network.connect(PeerId::any(peer), Route::to(peer), by, LANE).await?;
        stream.send(&question).await?;
        Ok(stream.receive().await?)
    };
    let limit = network.timeout * if call_back.is_some() { 3 } else { 1 };
    timeout(limit, ask).await.unwrap_or_else(|_| Err(Failure::Broken(format!("no answer within {limit:?}"))))
}

/// Whether the daemon at the end of `route` returns the few bytes with which a TCP connection begins.
pub async fn answers_preamble(network: &Network, route: Route) -> bool {
    let ask = async {
        let mut socket = tcp::connect(route).await.ok()?;
        let preamble = Preamble { lane: LANE, instance: Instance::ANY, ..network.own };
        socket.write_all(&preamble.encode()).await.ok()?;
        Preamble::read(&mut socket).await.ok()
    };
    matches!(timeout(bulk::RECEIVING, ask).await, Ok(Some(_)))
}

/// The bytes a second at which large frames arrive, which is zero if none does, and the round trip.
pub async fn measure(
    network: &Network,
    route: Route,
    by: Transport,
    direction: Direction,
) -> Result<(u64, Duration), Failure> {
    let connected = timeout(bulk::RECEIVING, network.connect(PeerId::any(route.remote), route, by, LANE)).await;
    let (mut stream, caller_sends) =
        (connected.map_err(|_| Failure::broken("no answer"))??, direction == Direction::There);
    let round_trip = match &stream {
        Stream::Tls { stream, .. } => tcp::min_rtt(stream.get_ref().0).unwrap_or_default(),
        Stream::Quic(stream) => stream.min_rtt(),
    };
    stream.send(&Question { caller_sends: Some(caller_sends), ..Question::default() }).await?;
    Ok((if caller_sends { bulk::send(stream).await? } else { bulk::receive(stream).await? }, round_trip))
}

pub async fn answer(network: Arc<Network>, incoming: Incoming) {
    let answer = async {
        let mut stream = incoming.establish().await.map_err(Failure::broken)?;
        let question: Question = stream.receive().await?;
        match question.caller_sends {
            Some(true) => return Ok(bulk::receive(stream).await.map(drop)?),
            Some(false) => return Ok(bulk::send(stream).await.map(drop)?),
            None => {}
        }
        let (address, release) = (network.address().to_string(), env!("CARGO_PKG_VERSION").to_owned());
        let mut info = PeerInfo { identity: network.id().instance.0, address, release, ..PeerInfo::default() };
        info.further = network.addresses.further(network.address());
        if let Ok(address) = question.call_back.parse() {
            match probe(&network, address, stream.transport(), None).await {
                Ok(theirs) => info.met = Some(theirs.identity),
                Err(failure) => info.failure = failure.explain(address).0,
            }
        }
        Ok::<_, Failure>(stream.send_last(&info).await?)
    };
    if let Ok(Err(failure)) = timeout(4 * network.timeout.max(bulk::RECEIVING), answer).await {
        tracing::debug!("a probe broke off: {failure:?}");
    }
}
