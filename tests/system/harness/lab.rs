//! The namespace lab, through `tests/lab`.

use std::{ffi::OsStr, process::Command, thread};

use super::{process::command, skip};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/lab");

/// Hosts on a network of their own. Dropping it tears them down.
pub struct Lab {
    name: String,
    pub(super) hosts: usize,
    networks: usize,
}

fn script(arguments: &[&str]) -> String {
    let output = command(SCRIPT).args(arguments).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() || thread::panicking(), "tests/lab {arguments:?}: {errors}");
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

impl Lab {
    /// Makes hosts with links capped at `rate`, or skips the test where that is not allowed.
    pub fn up(hosts: usize, rate: &str) -> Option<Lab> {
        Lab::with_delay(hosts, rate, "")
    }

    /// As [`Lab::up`], where a packet takes `delay` longer from one host to another.
    pub fn with_delay(hosts: usize, rate: &str, delay: &str) -> Option<Lab> {
        let check = command(SCRIPT).arg("check").output().unwrap();
        if !check.status.success() {
            skip(String::from_utf8_lossy(&check.stderr).trim());
            return None;
        }
        Some(Lab { name: script(&["up", &hosts.to_string(), rate, "", delay]), hosts, networks: 1 })
    }

    /// Joins the hosts by one more network, on which their daemons listen too.
    pub fn and_network(mut self, rate: &str) -> Lab {
        script(&["add", &self.name, rate]);
        self.networks += 1;
        self
    }

    /// Has `tests/lab` do something to a host's link to one network.
    pub fn on_link(&self, verb: &str, host: usize, network: usize) -> String {
        script(&[verb, &self.name, &host.to_string(), &network.to_string()])
    }

    /// A host's addresses on all networks, as `--listen` takes them.
    pub(super) fn addresses(&self, host: usize) -> String {
        (0..self.networks).map(|network| self.on_link("address", host, network)).collect::<Vec<_>>().join(",")
    }

    /// As [`Lab::up`], where the test needs nftables too.
    pub fn with_filters(hosts: usize, rate: &str) -> Option<Lab> {
        let lab = Lab::up(hosts, rate)?;
        if !lab.command(0, "nft").args(["list", "ruleset"]).output().unwrap().status.success() {
            skip("nft is missing or does not work here: install nftables");
            return None;
        }
        Some(lab)
    }

    /// Drops, in silence, the packets that arrive at `host` and fit an nftables `condition`.
    pub fn filter(&self, host: usize, condition: &str) {
        let chain = "add table ip lab; add chain ip lab arriving { type filter hook input priority 0; }";
        script(&["run", &self.name, &host.to_string(), "nft", chain]);
        let rule = format!("add rule ip lab arriving {condition} counter drop");
        script(&["run", &self.name, &host.to_string(), "nft", &rule]);
    }

    /// How many packets the filters of `host` have dropped.
    pub fn dropped(&self, host: usize) -> u64 {
        let rules = script(&["run", &self.name, &host.to_string(), "nft", "list", "ruleset"]);
        let count = |rest: &str| rest.split(' ').next().unwrap().parse::<u64>().unwrap();
        rules.split("counter packets ").skip(1).map(count).sum()
    }

    /// Parts the hosts of `side` from the others.
    pub fn partition(&self, side: &[usize]) {
        let addresses: Vec<_> = (0..self.hosts).map(|host| self.address(host)).collect();
        for host in 0..self.hosts {
            let across = (0..self.hosts).filter(|other| side.contains(other) != side.contains(&host));
            let across: Vec<_> = across.map(|other| addresses[other].as_str()).collect();
            self.filter(host, &format!("ip saddr {{ {} }}", across.join(", ")));
        }
    }

    pub fn address(&self, host: usize) -> String {
        script(&["address", &self.name, &host.to_string()])
    }

    pub fn set_mtus(&self, hosts: usize, switch: usize) {
        for host in 0..self.hosts {
            script(&["mtu", &self.name, &host.to_string(), &hosts.to_string(), &switch.to_string()]);
        }
    }

    pub fn cut(&self, host: usize) {
        script(&["cut", &self.name, &host.to_string()]);
    }

    pub fn mend(&self, host: usize) {
        script(&["mend", &self.name, &host.to_string()]);
    }

    pub(super) fn command(&self, host: usize, program: impl AsRef<OsStr>) -> Command {
        let mut command = command(SCRIPT);
        command.args(["run", &self.name, &host.to_string()]).arg(program);
        command
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        script(&["down", &self.name]);
    }
}
