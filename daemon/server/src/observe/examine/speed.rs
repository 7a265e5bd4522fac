//! Tries large frames both ways on each route to each peer, and measures it.

use std::{
    convert::identity,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use muster_api::{human::bit_rate, v1::Finding};

use super::finding::{ok, problem, warning};
use crate::{
    Transport,
    net::transport::{Direction, Failure, Network, Route, answers_preamble, measure},
    observe::slow::is_slow,
};

/// A handshake that fails after so long has waited for something.
pub(super) const STALL: Duration = Duration::from_millis(500);

/// One of the routes to a peer that has answered.
pub(super) struct Trial {
    pub(super) name: String,
    pub(super) route: Route,
    pub(super) by: Transport,
}

/// The bytes a second there and back, and the round trip.
type Speed = ([u64; 2], Duration);

async fn run(network: &Network, &Trial { ref name, route, by }: &Trial) -> Result<Speed, Finding> {
    let both_ways = async {
        let (there, first) = measure(network, route, by, Direction::There).await?;
        let (back, second) = measure(network, route, by, Direction::Back).await?;
        Ok::<_, Failure>(([there, back], first.min(second)))
    };
    let start = Instant::now();
    let way = match both_ways.await {
        Ok(([0, 0], _)) => "to and from",
        Ok(([0, _], _)) => "to",
        Ok(([_, 0], _)) => "from",
        Ok(speed) => return Ok(speed),
        Err(_) if by == Transport::Tcp && start.elapsed() > STALL && answers_preamble(network, route).await => {
            "to or from"
        }
        Err(failure) => {
            let message = format!("a route could not be measured: {}", failure.explain(route.remote).0);
            return Err(warning(name, message, "check that both hosts are on that network, and allow its port"));
        }
    };
    Err(frames_lost(name, way, route.remote))
}

/// One route at a time, since they may share this node's interface.
pub(super) async fn examine(network: &Network, trials: &[Trial]) -> Vec<Finding> {
    let mut speeds = Vec::new();
    for trial in trials {
        speeds.push(run(network, trial).await);
    }
    // A route to this very host has no network in it to compare others with.
    let is_remote = |ip: IpAddr| ip != network.address().ip() && !ip.is_loopback();
    let remote = trials.iter().zip(&speeds).filter(|(trial, _)| is_remote(trial.route.remote.ip()));
    let best = remote.flat_map(|(_, speed)| speed).flat_map(|&(rates, _)| rates).max().unwrap_or(0);
    let finding = |(trial, speed): (_, Result<_, _>)| speed.map_or_else(identity, |speed| judge(trial, speed, best));
    trials.iter().zip(speeds).map(finding).collect()
}

pub(super) fn frames_lost(name: &str, way: &str, address: SocketAddr) -> Finding {
    let message = format!("large frames {way} {address} are lost, though small ones arrive: the path's MTU is too low");
    problem(
        name,
        message,
        "lower both hosts' MTU to the path's (`ip link set DEVICE mtu BYTES`), or raise the switches'",
    )
}

fn judge(Trial { name, route, .. }: &Trial, ([there, back], round_trip): Speed, best: u64) -> Finding {
    let address = route.remote;
    let (rates, milliseconds) = ([there, back].map(bit_rate), round_trip.as_secs_f64() * 1e3);
    let figures = format!("{} to {address} and {} back, round trip {milliseconds:.3} ms", rates[0], rates[1]);
    if is_slow(there.min(back) as f64, best as f64) {
        let fix = "check both hosts for a low link speed (`ethtool`), a cap (`tc qdisc`), losses and other traffic";
        return warning(name, format!("the link is slow: {figures}"), fix);
    }
    ok(name, format!("large frames pass: {figures}"))
}
