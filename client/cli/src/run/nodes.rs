//! The embedded daemons of one job.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::Result;
use muster_server::{Config, Daemon, Key};

use super::args::Launch;

pub(super) struct Nodes {
    daemons: Vec<(PathBuf, Daemon)>,
    ranks: usize,
}

impl Nodes {
    pub(super) fn start(launch: &Launch, folder: &Path) -> Result<Nodes> {
        let key = (launch.nodes() > 1).then(Key::generate);
        let profile = launch.profile.as_deref().map(muster_server::read_profile).transpose()?;
        let start = |node| {
            let socket = folder.join(format!("{node}.sock"));
            let mut config = Config::new(&socket);
            config.listen = (Ipv4Addr::LOCALHOST, 0).into();
            config.key = key.clone();
            config.transport = launch.transport.unwrap_or(config.transport);
            config.plaintext = launch.plaintext;
            config.threads = launch.threads.unwrap_or(config.threads);
            config.profile = profile.clone();
            Ok((socket, Daemon::start(config)?))
        };
        Ok(Nodes { daemons: (0..launch.nodes()).map(start).collect::<Result<_>>()?, ranks: launch.ranks() })
    }

    pub(super) fn socket_of(&self, rank: usize) -> &Path {
        &self.daemons[rank * self.daemons.len() / self.ranks].0
    }

    /// Absent if there is only one node.
    pub(super) fn rendezvous(&self) -> Option<SocketAddr> {
        self.daemons[0].1.address()
    }

    pub(super) fn are_running(&self) -> bool {
        self.daemons.iter().all(|(_, daemon)| daemon.is_running())
    }

    /// Whether some rank is waiting for all the others to join `job`.
    pub(super) fn is_joining(&self, job: &str) -> bool {
        let replies = self.daemons.iter().filter_map(|(socket, _)| muster::daemon_status(socket).ok());
        replies.flat_map(|reply| reply.jobs).any(|found| {
            found.name == job && found.size as usize == self.ranks && found.nodes == 0 && !found.local_ranks.is_empty()
        })
    }
}
