//! Works out who this process is from all that its launchers have left behind.
//!
//! The innermost launcher numbers the ranks. Evidence that conflicts, or is half there, is an error, and a process
//! runs alone only if nothing says that it has peers.

mod environment;
mod known;
#[cfg(test)]
mod tests;

use std::{fmt, process, time::UNIX_EPOCH};

use muster_api::{Error, Result};

use self::known::{LAUNCHERS, Launcher, MUSTER, SLURM};
pub(crate) use self::{environment::Environment, known::Hosts};

const REMEDY: &str = "unset what is left over from elsewhere, or set both MUSTER_RANK and MUSTER_SIZE";

#[derive(Debug, PartialEq)]
pub(crate) struct Identity {
    /// Absent if nothing tells this launch from another.
    pub(crate) job: Option<String>,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) hosts: Hosts,
    /// The variables that gave the rank and size, with their values.
    pub(crate) source: String,
}

/// One launcher's variables, of which at least one is set.
struct Evidence<'a> {
    launcher: &'static Launcher,
    rank: Option<&'a str>,
    size: Option<&'a str>,
    age: usize,
    is_automatic: bool,
}

impl<'a> Evidence<'a> {
    fn find(env: &'a Environment, launcher: &'static Launcher) -> Option<Self> {
        let names: Vec<&str> = [launcher.rank].into_iter().chain(launcher.size).collect();
        let (rank, size) = (env.get(launcher.rank), launcher.size.and_then(|name| env.get(name)));
        let is_automatic = (launcher.is_automatic)(env);
        let is_stale = is_automatic && env.came_through_sbatch(&names);
        rank.or(size).filter(|_| !(launcher.is_spurious)(env) && !is_stale)?;
        Some(Evidence { launcher, rank, size, age: env.age(&names), is_automatic })
    }

    fn size(&self) -> Option<usize> {
        self.size?.parse().ok()
    }

    fn numbers(&self) -> Result<(usize, usize)> {
        let number = |name: &str, text: Option<&str>| {
            let text = text.unwrap_or_default();
            text.parse().map_err(|_| Error::invalid(name, format!("{text:?} is not a whole number")))
        };
        Ok((number(self.launcher.rank, self.rank)?, number(self.launcher.size.unwrap_or_default(), self.size)?))
    }

    /// The error for evidence that is half there.
    fn incomplete(&self) -> Error {
        let missing = self.rank.map_or(self.launcher.rank, |_| self.launcher.size.unwrap_or("MUSTER_SIZE"));
        Error::invalid(missing, format!("it is not set, though {self} is: {REMEDY}"))
    }

    fn agrees_with(&self, rank: usize, size: usize) -> bool {
        [(self.rank, rank), (self.size, size)].iter().all(|&(text, n)| text.is_none_or(|text| text.parse() == Ok(n)))
    }

    /// Whether these numbers hold though `other` has different ones.
    fn overrides(&self, other: &Evidence) -> bool {
        let (has_peers, is_ours) = (self.size() > Some(1), self.launcher.name == MUSTER);
        if self.age < other.age {
            // A script that sets RANK=0 and WORLD_SIZE=1 may not know that it was launched.
            return has_peers || is_ours || self.is_automatic;
        }
        // Nothing shows which came later, but a task may well start several ranks.
        let may_nest = self.is_automatic || other.launcher.name == SLURM;
        (has_peers && is_ours) || (may_nest && other.size.is_some() && self.size() > other.size())
    }
}

impl fmt::Display for Evidence<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = [Some(self.launcher.rank).zip(self.rank), self.launcher.size.zip(self.size)].into_iter().flatten();
        f.write_str(&pairs.map(|(name, text)| format!("{name}={}", text.escape_debug())).collect::<Vec<_>>().join(" "))
    }
}

/// A name for a job of one, which must not meet another that the same shell started. Containers repeat process ids.
fn unique(name: &str) -> String {
    format!("{name}-{}-{:x}", process::id(), UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos())
}

pub(crate) fn identify(env: &Environment) -> Result<Identity> {
    let mut all: Vec<Evidence> = LAUNCHERS.iter().filter_map(|launcher| Evidence::find(env, launcher)).collect();
    let ours = all.iter().find(|found| found.launcher.name == MUSTER);
    if let Some(half) = ours.filter(|ours| ours.rank.is_none() || ours.size.is_none()) {
        return Err(half.incomplete());
    }
    let has_ours = ours.is_some();
    // Scripts set RANK=0 and WORLD_SIZE=1 for other libraries' sake.
    all.retain(|found| !has_ours || found.is_automatic || found.launcher.name == MUSTER || found.size != Some("1"));
    all.sort_by_key(|found| found.age);

    let given = env.get("MUSTER_JOB").map(str::to_owned);
    let Some(inner) = all.iter().find(|found| found.rank.is_some() && found.size.is_some()) else {
        if let Some(half) = all.iter().find(|found| found.size != Some("1")) {
            return Err(half.incomplete());
        }
        let (job, source) = (given.or_else(|| Some(unique("alone"))), "no launcher".to_owned());
        return Ok(Identity { job, rank: 0, size: 1, hosts: Hosts::One, source });
    };
    let (rank, size) = inner.numbers()?;
    if let Some(other) = all.iter().find(|other| !other.agrees_with(rank, size) && !inner.overrides(other)) {
        return Err(Error::invalid(inner.launcher.rank, format!("{inner} conflicts with {other}: {REMEDY}")));
    }

    // Ranks that were numbered by hand belong to the launch around them, unless each of its tasks may run a job.
    // One that gives no size may be the same launch as any other.
    let fits = |outer: &Evidence| outer.size().is_none_or(|tasks| (2..=size).contains(&tasks));
    let spans = |outer: &&Evidence| if outer.size.is_some() { fits(outer) } else { all.iter().all(fits) };
    let name = |found: &Evidence| Some(format!("{}-{}", found.launcher.name, (found.launcher.launch)(env)?));
    let launch = name(inner).or_else(|| all.iter().filter(spans).find_map(name));
    let launch = if size == 1 { Some(unique(launch.as_deref().unwrap_or("alone"))) } else { launch };
    // The name that came with an outer MUSTER_RANK is the outer job's.
    let job = if has_ours && inner.is_automatic { launch.or(given) } else { given.or(launch) };
    let hosts = (inner.launcher.hosts)(env).or_else(|| all.iter().find_map(|outer| (outer.launcher.hosts)(env)));
    Ok(Identity { job, rank, size, hosts: hosts.filter(|_| size > 1).unwrap_or_default(), source: inner.to_string() })
}
