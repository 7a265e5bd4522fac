//! What each launcher tells the processes that it starts.

use super::environment::Environment;

/// Where a launch's ranks are.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Hosts {
    /// All on this machine, as far as anything says.
    #[default]
    One,
    /// Perhaps on several, of which this one suits as the rendezvous.
    From(String),
    /// On several, none of which is named.
    Unnamed,
}

pub(super) struct Launcher {
    pub(super) name: &'static str,
    pub(super) rank: &'static str,
    /// Some launchers give the size only through their own library.
    pub(super) size: Option<&'static str>,
    /// Whether the launcher itself set the numbers, and not a person or a script.
    pub(super) is_automatic: fn(&Environment) -> bool,
    /// Whether the variables are set though nothing was launched.
    pub(super) is_spurious: fn(&Environment) -> bool,
    /// What tells this launch from all others that are running. It must be the same for all its ranks.
    pub(super) launch: fn(&Environment) -> Option<String>,
    pub(super) hosts: fn(&Environment) -> Option<Hosts>,
}

pub(super) const MUSTER: &str = "muster";
pub(super) const SLURM: &str = "slurm";

const fn rank_only(name: &'static str, rank: &'static str) -> Launcher {
    Launcher {
        name,
        rank,
        size: None,
        is_automatic: |_| true,
        is_spurious: |_| false,
        launch: |_| None,
        hosts: |_| None,
    }
}

/// In the order in which they usually nest, innermost first.
pub(super) const LAUNCHERS: &[Launcher] = &[
    Launcher { size: Some("MUSTER_SIZE"), is_automatic: |_| false, ..rank_only(MUSTER, "MUSTER_RANK") },
    Launcher {
        size: Some("WORLD_SIZE"),
        is_automatic: |env| env.get("TORCHELASTIC_RUN_ID").is_some(),
        launch: torchrun_launch,
        hosts: |env| hosts(env, "LOCAL_WORLD_SIZE", "WORLD_SIZE", env.get("MASTER_ADDR").map(str::to_owned)),
        ..rank_only("torchrun", "RANK")
    },
    Launcher {
        size: Some("OMPI_COMM_WORLD_SIZE"),
        launch: |env| joined(env, &["PMIX_NAMESPACE"]),
        hosts: |env| {
            let first = first_of_allocation(env).or_else(|| mpirun_host(env));
            hosts(env, "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE", first)
        },
        ..rank_only("openmpi", "OMPI_COMM_WORLD_RANK")
    },
    // Also srun with --mpi=pmi2, and Flux.
    Launcher {
        size: Some("PMI_SIZE"),
        launch: |env| {
            let hydra = hydra_option(env, "--control-port").zip(hydra_option(env, "--pgid"));
            let hydra = hydra.map(|(control, group)| format!("{control}-{group}"));
            hydra
                .or_else(|| joined(env, &["I_MPI_HYDRA_UUID"]))
                .or_else(|| joined(env, &["PMI_JOBID", "SLURM_RESTART_COUNT"]))
        },
        hosts: |env| {
            env.get("MPI_LOCALNRANKS")?;
            let mpiexec = || Some(hydra_option(env, "--control-port")?.rsplit_once(':')?.0.to_owned());
            hosts(env, "MPI_LOCALNRANKS", "PMI_SIZE", first_of_allocation(env).or_else(mpiexec))
        },
        ..rank_only("mpich", "PMI_RANK")
    },
    // In a heterogeneous step, all of these variables span the components.
    Launcher {
        size: Some("SLURM_STEP_NUM_TASKS"),
        // A batch script is task 0 of no step.
        is_spurious: |env| env.get("SLURM_PROCID") == Some("0") && env.get("SLURM_STEP_NUM_TASKS").is_none(),
        launch: |env| joined(env, &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"]),
        hosts: |env| match env.get("SLURM_STEP_NUM_NODES") {
            Some("1") => Some(Hosts::One),
            _ => env.get("SLURM_STEP_NODELIST").map(first_host).or_else(|| first_of_allocation(env)).map(Hosts::From),
        },
        ..rank_only(SLURM, "SLURM_PROCID")
    },
    Launcher {
        // Open MPI 4 sets them in a process that calls MPI_Init without mpirun.
        is_spurious: |env| env.get("OMPI_MCA_ess") == Some("singleton"),
        launch: |env| joined(env, &["PMIX_NAMESPACE"]),
        ..rank_only("pmix", "PMIX_RANK")
    },
    Launcher { launch: |env| joined(env, &["PALS_APID"]), ..rank_only("pals", "PALS_RANKID") },
    rank_only("hydra", "PMI_ID"),
    rank_only("mvapich", "MV2_COMM_WORLD_RANK"),
    rank_only("flux", "FLUX_TASK_RANK"),
    rank_only("alps", "ALPS_APP_PE"),
];

/// The values of these variables, if the first is set.
fn joined(env: &Environment, names: &[&str]) -> Option<String> {
    env.get(names.first()?)?;
    Some(names.iter().filter_map(|name| env.get(name)).collect::<Vec<_>>().join("-"))
}

fn hosts(env: &Environment, local_size: &str, size: &str, first: Option<String>) -> Option<Hosts> {
    match env.get(local_size) {
        Some(local) if Some(local) == env.get(size) => Some(Hosts::One),
        Some(_) => Some(first.map_or(Hosts::Unnamed, Hosts::From)),
        None => first.map(Hosts::From),
    }
}

/// Each agent counts restarts by itself, and may know the master by a name of its own, such as `localhost`. The port
/// is enough where the job gathers at the master's daemon, since two launches cannot hold one port there.
fn torchrun_launch(env: &Environment) -> Option<String> {
    let run = env.get("TORCHELASTIC_RUN_ID").filter(|&run| run != "none");
    let master = env.get("MASTER_ADDR").filter(|_| run.is_none() && env.get("MUSTER_RENDEZVOUS").is_some());
    let port = env.get("MASTER_PORT");
    run.or(port).map(|_| [run, master, port].into_iter().flatten().collect::<Vec<_>>().join("-"))
}

/// An MPI launcher makes a step only for the nodes other than its own, so its ranks agree on the allocation alone.
fn first_of_allocation(env: &Environment) -> Option<String> {
    env.get("SLURM_JOB_NODELIST").map(first_host)
}

/// From a namespace such as `prterun-node-7-4711@1`, which Open MPI 5 makes of mpirun's host and process id.
fn mpirun_host(env: &Environment) -> Option<String> {
    let (_tool, rest) = env.get("PMIX_NAMESPACE")?.rsplit_once('@')?.0.split_once('-')?;
    Some(rest.rsplit_once('-')?.0.to_owned())
}

/// Hydra names a launch in no variable, but it starts each node's proxy with mpiexec's host and port.
fn hydra_option<'a>(env: &'a Environment, flag: &str) -> Option<&'a str> {
    let mut ancestors = env.processes.iter();
    ancestors
        .find(|process| process.arguments.first().is_some_and(|name| name.ends_with("hydra_pmi_proxy")))?
        .option(flag)
}

/// The first name in a host list such as `rack[1-2]n[03,07-09],login`.
pub(super) fn first_host(list: &str) -> String {
    let separates = |letter: char| letter == ',' || letter.is_whitespace();
    let (mut host, mut in_brackets, mut skipping) = (String::new(), false, false);
    for letter in list.trim_start_matches(separates).chars() {
        match letter {
            '[' => in_brackets = true,
            ']' => (in_brackets, skipping) = (false, false),
            ',' | '-' if in_brackets => skipping = true,
            _ if skipping => {}
            _ if separates(letter) => break,
            _ => host.push(letter),
        }
    }
    host
}
