//! Takes calls on both transports until their lane is known, and hands each to the part of the daemon that it asks for.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use muster_api::link::to_predecessor::Message;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::failure::Failure;
use super::incoming::{Half, Incoming};
use super::network::Network;
use super::pending::PendingHandshakes;
use super::preamble::Preamble;
use super::{direct, probe, quic, tcp};
use crate::config::address;
use crate::handover::Lineage;

/// A failed `accept` leaves its connection queued, so trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves the ports for ever. It answers probes and direct links itself, and gives `link` the calls that name a lane.
pub async fn serve(network: Arc<Network>, link: impl Fn(Incoming) + Clone + Send + 'static) {
    let own = network.clone();
    let deliver = move |incoming: Incoming| match incoming.lane {
        probe::LANE => drop(tokio::spawn(probe::answer(own.clone(), incoming))),
        direct::LANE => drop(tokio::spawn(direct::answer(own.clone(), incoming))),
        _ => link(incoming),
    };
    let mut tasks = JoinSet::new();
    for port in &network.ports {
        tasks.spawn(serve_quic(network.clone(), port.endpoint.clone(), deliver.clone()));
    }
    serve_tcp(&network, deliver).await;
}

async fn serve_quic(network: Arc<Network>, endpoint: quinn::Endpoint, deliver: impl Fn(Incoming)) {
    // Its own, so that datagrams with forged senders cannot crowd out TCP.
    let mut pending = PendingHandshakes::new(network.timeout);
    while let Some(attempt) = endpoint.accept().await {
        let Some(lane) = quic::lane(&attempt) else { continue };
        let (peer, own) = (address::canonical(attempt.remote_address()), Preamble { lane, ..network.own });
        deliver(Incoming { lane, peer, own, slot: pending.admit(), half: Half::Quic(Box::new(attempt)) });
    }
}

fn accept_tcp(network: &Network) -> impl Future<Output = io::Result<(TcpStream, SocketAddr)>> {
    poll_fn(|context| {
        let mut polls = network.ports.iter().map(|port| port.listener.poll_accept(context));
        polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
    })
}

async fn serve_tcp(network: &Network, deliver: impl Fn(Incoming) + Clone + Send + 'static) {
    let mut pending = PendingHandshakes::new(network.timeout);
    let (mut failing, mut passed) = (false, network.passed_calls.1.lock().await);
    loop {
        let accepted = tokio::select! {
            accepted = network.lineage.while_holding(|| accept_tcp(network)) => {
                accepted.map(|(socket, peer)| (socket, peer, None))
            }
            Some((socket, theirs)) = passed.recv() => {
                let Ok(peer) = socket.peer_addr() else { continue };
                TcpStream::from_std(socket).map(|socket| (socket, peer, Some(theirs)))
            }
        };
        let (socket, peer, theirs) = match accepted {
            Ok((socket, peer, theirs)) => (socket, address::canonical(peer), theirs),
            Err(cause) => {
                if !std::mem::replace(&mut failing, true) {
                    tracing::warn!("cannot accept links for now: {cause}");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        failing = false;
        let (mut slot, own, tls, deliver) = (pending.admit(), network.own, network.tls(), deliver.clone());
        let lineage = network.lineage.clone();
        tokio::spawn(async move {
            match slot.limit(greet_or_pass_on(socket, own, theirs, &lineage)).await {
                Ok(None) => {}
                Ok(Some((socket, own))) => {
                    deliver(Incoming { lane: own.lane, peer, own, slot, half: Half::Tcp(socket, tls) });
                }
                Err(failure) if failure.is_refusal() => tracing::warn!("{}", failure.into_error(peer)),
                Err(failure) => tracing::debug!("{}", failure.into_error(peer)),
            }
        });
    }
}

/// Gives `None` if the call was for a predecessor, which now has it.
async fn greet_or_pass_on(
    mut socket: TcpStream,
    own: Preamble,
    theirs: Option<Preamble>,
    lineage: &Lineage,
) -> Result<Option<(std::net::TcpStream, Preamble)>, Failure> {
    let theirs = match theirs {
        Some(theirs) => theirs,
        None => Preamble::read(&mut socket).await?,
    };
    if let Some(predecessor) = lineage.predecessor(|instance| instance == theirs.instance) {
        match predecessor.send(Message::Call(theirs.encode().into()), &[socket.as_fd()]).await {
            Ok(()) => return Ok(None),
            // The dialer is told that it has gone, which must be so.
            Err(_) if predecessor.await_end(Duration::ZERO) => {}
            Err(cause) => return Err(cause.into()),
        }
    }
    tcp::greet(socket, own, theirs).await.map(Some)
}
