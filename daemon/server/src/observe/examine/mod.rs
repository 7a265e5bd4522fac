//! What `muster doctor` finds out from where a daemon stands: its limits, and how it links with its peers.

pub mod finding;
mod limits;
mod peer;
mod speed;

use std::{collections::HashSet, sync::Arc};

use muster_api::{Error, Result, v1::Finding};
use tokio::task::JoinSet;

use crate::{Config, net::transport::Network};

/// The most peers in one examination. Each takes two descriptors, of the few that links have in reserve.
pub const MOST_PEERS: usize = 16;

/// Examines a daemon that is not running, as if this process were it. It needs a tokio runtime.
pub async fn examine(config: &Config, peers: &[String]) -> Result<Vec<Finding>> {
    let mut stand_in = Config { advertise: config.address()?.filter(|address| address.port() != 0), ..config.clone() };
    stand_in.listen.set_port(0);
    stand_in.also_listen.clear();
    let key = config.key.as_ref().filter(|_| !peers.is_empty());
    let network = key.map(|key| Network::bind(&stand_in, key).map(Arc::new)).transpose()?;
    findings(config, network.as_ref(), false, peers).await
}

/// Examines a daemon with this `network`, on which it may be `serving`.
pub(crate) async fn findings(
    config: &Config,
    network: Option<&Arc<Network>>,
    serving: bool,
    peers: &[String],
) -> Result<Vec<Finding>> {
    if peers.len() > MOST_PEERS {
        return Err(Error::invalid("peers", format!("at most {MOST_PEERS} are examined at a time")));
    }
    let (mut probes, mut named) = (JoinSet::new(), HashSet::new());
    for (place, name) in peers.iter().filter(|&name| named.insert(name)).cloned().enumerate() {
        let (network, transport) = (network.cloned(), config.transport);
        probes.spawn(async move { (place, peer::examine(network.as_deref(), transport, serving, name.trim()).await) });
    }
    let mut probes = probes.join_all().await;
    probes.sort_by_key(|&(place, _)| place);
    let (mut findings, mut trials) = (limits::examine(config), Vec::new());
    for (_, (found, its_trials)) in probes {
        findings.extend(found);
        trials.extend(its_trials);
    }
    if let Some(network) = network {
        findings.extend(speed::examine(network, &trials).await);
    }
    Ok(findings)
}
