//! Dials another daemon in each way that a job would.

use std::{net::SocketAddr, pin::pin, time::Duration};

use muster_api::v1::{Finding, finding::Level};
use tokio::time::{Instant, timeout};

use super::{
    finding::{ok, problem, warning},
    speed::{STALL, Trial, frames_lost},
};
use crate::{
    Transport,
    config::address,
    net::transport::{Failure, Network, PeerInfo, Route, answers_preamble, probe},
};

/// How long QUIC may take after TCP has had its answer.
const QUIC_LAG: Duration = Duration::from_secs(2);

/// `serving` says whether anybody answers at `network`'s address, and so whether the peer can call back.
/// It also returns each pair of addresses that jobs would use, to be measured.
pub(super) async fn examine(
    network: Option<&Network>,
    dials: Transport,
    serving: bool,
    name: &str,
) -> (Vec<Finding>, Vec<Trial>) {
    let Some(network) = network else {
        let fix = "run `muster keygen FILE`, copy FILE to each node, and set `key-file`";
        return (vec![problem(name, "this node's daemon has no key, and so dials nobody", fix)], Vec::new());
    };
    let peer = match address::look_up(name).await {
        Ok(found) => network.choose(name, &found).unwrap_or(network.address()),
        Err(cause) => {
            let fix = "give HOST[:PORT], with a name that is in DNS or /etc/hosts";
            return (vec![problem(name, format!("it does not resolve: {cause}"), fix)], Vec::new());
        }
    };
    let mut has_stalled = false;
    let (tcp, quic) = probe_both(network, peer, &mut has_stalled).await;
    // The handshake is the first thing that fills a packet.
    if has_stalled && (dials == Transport::Tcp || quic.is_err()) && answers_preamble(network, Route::to(peer)).await {
        return (vec![frames_lost(name, "to or from", peer)], Vec::new());
    }
    let is_by_quic = quic.is_ok() && (dials == Transport::Quic || tcp.is_err());
    let open = |protocol| format!("allow {protocol} port {} between the nodes", peer.port());
    let (info, by, link) = match (tcp, quic) {
        (Ok(info), Ok(_)) => (info, Transport::Tcp, ok(name, format!("{peer} links over TCP and QUIC"))),
        (Ok(info), Err(_)) if dials == Transport::Quic => {
            let message = format!("UDP does not get through to {peer}, so links fall back to TCP");
            (info, Transport::Tcp, warning(name, message, open("UDP") + ", or set `transport` to tcp"))
        }
        (Ok(info), Err(_)) => {
            let message = format!("{peer} links over TCP; UDP does not get through, which only QUIC needs");
            (info, Transport::Tcp, ok(name, message))
        }
        (Err(failure), Ok(info)) => {
            let message = format!("only QUIC gets through, not TCP: {}", failure.explain(peer).0);
            let level = if dials == Transport::Quic { warning } else { problem };
            (info, Transport::Quic, level(name, message, open("TCP") + ", or set `transport` to quic on every node"))
        }
        (Err(tcp), Err(quic)) => {
            let (message, fix) = if quic.is_refusal() && !tcp.is_refusal() { quic } else { tcp }.explain(peer);
            let fix = fix.map_or_else(|| format!("start a daemon with a key there, and {}", open("TCP")), Into::into);
            return (vec![problem(name, message, fix)], Vec::new());
        }
    };
    let (theirs, ours) = tokio::join!(their_address(network, name, peer, by, &info), async {
        if serving { Some(our_address(network, name, peer, by).await) } else { None }
    });
    let release = env!("CARGO_PKG_VERSION");
    let other_release = (info.release != release).then(|| {
        let message = format!("it runs release {}, and this node {release}", info.release);
        warning(name, message, "run the same release of Muster on every node")
    });
    let routes = match info.address.parse().ok().filter(|_| theirs.level() == Level::Ok) {
        Some(advertised) if advertised != network.address() => {
            network.addresses.learn(advertised, &info.further);
            network.addresses.routes(advertised, advertised)
        }
        _ => vec![Route::to(peer)],
    };
    let by = if is_by_quic { Transport::Quic } else { Transport::Tcp };
    let trials = routes.into_iter().map(|route| Trial { name: name.to_owned(), route, by }).collect();
    ([Some(link), Some(theirs), ours, other_release].into_iter().flatten().collect(), trials)
}

/// It notes whether TCP `has_stalled` before it failed.
async fn probe_both(
    network: &Network,
    peer: SocketAddr,
    has_stalled: &mut bool,
) -> (Result<PeerInfo, Failure>, Result<PeerInfo, Failure>) {
    let mut tcp = pin!(async {
        let (start, probed) = (Instant::now(), probe(network, peer, Transport::Tcp, None).await);
        *has_stalled = matches!(probed, Err(Failure::Broken(_))) && start.elapsed() > STALL;
        probed
    });
    let mut quic = pin!(probe(network, peer, Transport::Quic, None));
    tokio::select! {
        quic = &mut quic => (tcp.await, quic),
        tcp = &mut tcp => {
            let refused = tcp.as_ref().is_err_and(Failure::is_refusal);
            let quic = timeout(if refused { Duration::ZERO } else { QUIC_LAG }, quic).await;
            (tcp, quic.unwrap_or_else(|_| Err(Failure::broken("no answer"))))
        }
    }
}

/// A job's other nodes dial what a daemon advertises, whatever name its rendezvous was given by.
async fn their_address(network: &Network, name: &str, peer: SocketAddr, by: Transport, info: &PeerInfo) -> Finding {
    let fix = format!("on that node, set `advertise` to an address of its own that the others reach, such as {peer}");
    let advertised = &info.address;
    let met = match advertised.parse() {
        Ok(address) if address == peer => Ok(info.identity),
        Ok(address) if address == network.address() && info.identity != network.id().instance.0 => {
            return problem(name, format!("it advertises {advertised}, and so does this node"), fix);
        }
        Ok(address) => {
            let probed = probe(network, address, by, None).await;
            probed.map(|info| info.identity).map_err(|failure| failure.explain(address).0)
        }
        Err(cause) => Err(cause.to_string()),
    };
    match met {
        Ok(met) if met == info.identity => ok(name, format!("it advertises {advertised}, and answers there")),
        Ok(_) => problem(name, format!("it advertises {advertised}, where this node meets another daemon"), fix),
        Err(cause) => problem(name, format!("it advertises {advertised}, and is not found there: {cause}"), fix),
    }
}

async fn our_address(network: &Network, name: &str, peer: SocketAddr, by: Transport) -> Finding {
    let own = network.address();
    let fix =
        format!("on this node, set `advertise` to an address that the others reach, and open port {}", own.port());
    match probe(network, peer, by, Some(own)).await {
        Ok(info) if info.met == Some(network.id().instance.0) => ok(name, format!("it reaches this node at {own}")),
        Ok(PeerInfo { met: Some(_), .. }) => {
            problem(name, format!("this node advertises {own}, where it meets another daemon"), fix)
        }
        Ok(PeerInfo { failure, .. }) => problem(name, format!("it does not find this node at {own}: {failure}"), fix),
        Err(failure) => {
            let message = format!("it did not say whether it reaches this node: {}", failure.explain(peer).0);
            warning(name, message, "try again, or run `muster doctor` there with this node as its peer")
        }
    }
}
