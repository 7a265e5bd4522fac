//! The variables of this process and of its ancestors.
//!
//! Variables are inherited, so several launchers' may be set at once. The ancestors show who set which, and when.

use std::{collections::HashMap, fs, iter, os::unix::process::parent_id};

/// No launcher is further away.
const MOST_ANCESTORS: usize = 64;

pub(super) struct Process {
    pub(super) arguments: Vec<String>,
    /// Without the blank ones. An ancestor's are those that it started with, and none if it is another user's.
    variables: HashMap<String, String>,
}

impl Process {
    pub(super) fn new(arguments: Vec<String>, variables: impl IntoIterator<Item = (String, String)>) -> Process {
        let trimmed = variables.into_iter().map(|(name, value)| (name, value.trim().to_owned()));
        Process { arguments, variables: trimmed.filter(|(_, value)| !value.is_empty()).collect() }
    }

    fn read(id: u32) -> Process {
        let words = |file: &str| {
            let bytes = fs::read(format!("/proc/{id}/{file}")).unwrap_or_default();
            String::from_utf8_lossy(&bytes).split('\0').map(str::to_owned).collect::<Vec<_>>()
        };
        let pair = |entry: String| entry.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()));
        Process::new(words("cmdline"), words("environ").into_iter().filter_map(pair))
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    /// The word after `flag` on the command line.
    pub(super) fn option(&self, flag: &str) -> Option<&str> {
        self.arguments.iter().skip_while(|word| *word != flag).nth(1).map(String::as_str)
    }
}

/// This process, then its parent, and so on as far as they can be seen.
pub(crate) struct Environment {
    pub(super) processes: Vec<Process>,
}

impl Environment {
    pub(crate) fn current() -> Environment {
        let own = std::env::vars_os().map(|(name, value)| (name.display().to_string(), value.display().to_string()));
        let parent = |id: &u32| {
            let status = fs::read(format!("/proc/{id}/status")).ok()?;
            String::from_utf8_lossy(&status).lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
        };
        let ancestors = iter::successors(Some(parent_id()), parent).take_while(|&id| id != 0).take(MOST_ANCESTORS);
        Environment {
            processes: iter::once(Process::new(Vec::new(), own)).chain(ancestors.map(Process::read)).collect(),
        }
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.processes.first()?.get(name)
    }

    fn shares(&self, process: &Process, names: &[&str]) -> bool {
        names.iter().all(|name| process.get(name) == self.get(name))
    }

    /// For how many generations these variables have had their values. An inner launcher's are younger.
    pub(super) fn age(&self, names: &[&str]) -> usize {
        self.processes.iter().take_while(|process| self.shares(process, names)).count()
    }

    /// Whether a Slurm batch script started with these variables, which `sbatch` then copied from its caller.
    pub(super) fn came_through_sbatch(&self, names: &[&str]) -> bool {
        // Its title is like "slurmstepd: [4711.batch]".
        let is_stepd =
            |process: &Process| process.arguments.first().is_some_and(|title| title.starts_with("slurmstepd:"));
        let Some([script, stepd]) = self.processes.windows(2).find(|pair| is_stepd(&pair[1])) else { return false };
        stepd.arguments[0].contains(".batch") && self.shares(script, names)
    }
}
