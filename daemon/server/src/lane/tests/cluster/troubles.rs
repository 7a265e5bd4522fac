//! Drives the simulated network, and brings a script's troubles about.

use std::{mem, time::Duration};

use muster_api::{Error, ErrorKind};

use super::{Cluster, Event};
use crate::lane::{
    jobs::Jobs,
    tests::{
        network::{Network, Output},
        node::address,
        script::Trouble,
    },
};

impl Cluster<'_> {
    /// Lets `act` use the network, if there is one, and carries out what comes of that.
    pub(super) fn on_network(&mut self, act: impl FnOnce(&mut Network)) {
        let Some(network) = &mut self.network else { return };
        let before = network.writes;
        act(network);
        let (writes, script) = (before + 1..=network.writes, self.script);
        for output in mem::take(&mut network.output) {
            match output {
                Output::Later(delay, act, node, other) => self.at(self.now + delay, Event::Link(act, node, other)),
                Output::Deliver(node, from, event) => {
                    _ = self.with(node, |jobs, now| jobs.deliver(now, address(from), event))
                }
                Output::Lose(node, other, why) => self.lose(node, other, why),
            }
        }
        script.troubles.iter().filter(|(at, _)| writes.contains(at)).for_each(|&(_, trouble)| self.befall(trouble));
    }

    fn befall(&mut self, trouble: Trouble) {
        self.trace(|| format!("{trouble:?}"));
        let now = self.now;
        self.has_death |= matches!(trouble, Trouble::KillRank(_) | Trouble::KillDaemon { .. });
        match trouble {
            Trouble::Reset(node) => self.on_network(|network| network.reset(node)),
            Trouble::Outage(node, length) => self.on_network(|network| {
                network.hosts[node].unplugged = network.hosts[node].unplugged.max(now + length);
            }),
            Trouble::StopDaemon(node, length) => self.on_network(|network| network.hosts[node].stopped = now + length),
            Trouble::Suspend { with_daemons, length } => {
                self.suspended = now + length;
                let stopped = if with_daemons { 0..self.hosts.len() } else { 0..0 };
                stopped.for_each(|node| self.befall(Trouble::StopDaemon(node, length)));
            }
            Trouble::TakeOver(node) => self.on_network(|network| {
                network.hosts[node].handing_over = now + Duration::from_millis(50);
                network.reset(node);
            }),
            Trouble::KillRank(rank) => self.go(rank, true),
            Trouble::KillDaemon { node, with_host } => {
                self.kill(node);
                self.on_network(|network| network.kill(node, with_host));
            }
        }
    }

    pub(super) fn kill(&mut self, dead: usize) {
        (self.hosts[dead].daemon.jobs, self.hosts[dead].dead) = (Jobs::default(), true);
        for (process, node) in self.processes.iter_mut().zip(&self.script.nodes) {
            process.gone |= node.index() == dead;
        }
    }

    pub(super) fn lose(&mut self, node: usize, other: usize, why: &str) {
        self.trace(|| format!("node {node} loses node {other}: {why}"));
        let error = Error::new(ErrorKind::Unreachable, why);
        self.with(node, |jobs, _| jobs.each(|job| job.node_lost(address(other), &error)));
    }
}
