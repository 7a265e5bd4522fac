//! Reads who this process is from the variables that its launcher set.

use std::{process, time::UNIX_EPOCH};

use muster_api::{Error, Result};

type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Debug, PartialEq)]
pub(crate) struct Identity {
    pub(crate) job: String,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// Absent if the launcher does not say, or if all ranks are on this machine.
    pub(crate) first_node: Option<String>,
}

struct Launcher {
    name: &'static str,
    rank: &'static str,
    size: &'static str,
    /// Together these tell the job from others that run at the same time.
    job: &'static [&'static str],
    first_node: fn(Environment) -> Option<String>,
}

/// Innermost first: torchrun and mpirun are often started by Slurm, and inherit its variables.
const LAUNCHERS: &[Launcher] = &[
    Launcher { name: "muster", rank: "MUSTER_RANK", size: "MUSTER_SIZE", job: &[], first_node: |_| None },
    Launcher {
        name: "torchrun",
        rank: "RANK",
        size: "WORLD_SIZE",
        job: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
        first_node: |env| env("MASTER_ADDR").filter(|_| env("LOCAL_WORLD_SIZE") != env("WORLD_SIZE")),
    },
    Launcher {
        name: "openmpi",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        job: &["PMIX_NAMESPACE"],
        // mpirun makes a step only for the nodes other than its own, so the ranks agree on the allocation alone.
        first_node: |env| {
            let spread = env("OMPI_COMM_WORLD_LOCAL_SIZE") != env("OMPI_COMM_WORLD_SIZE");
            env("SLURM_JOB_NODELIST").filter(|_| spread).map(|list| first_host(&list))
        },
    },
    Launcher {
        name: "mpich",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "PMI_JOBID"],
        first_node: |env| slurm_first_node(env).filter(|_| env("MPI_LOCALNRANKS") != env("PMI_SIZE")),
    },
    // A batch script has SLURM_PROCID too, but only a step has this size. In a heterogeneous step, all of these
    // variables span the components.
    Launcher {
        name: "slurm",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
        first_node: |env| slurm_first_node(env).filter(|_| env("SLURM_STEP_NUM_NODES").as_deref() != Some("1")),
    },
];

fn slurm_first_node(env: Environment) -> Option<String> {
    env("SLURM_STEP_NODELIST").or_else(|| env("SLURM_JOB_NODELIST")).map(|list| first_host(&list))
}

/// The first name in a host list such as `rack[1-2]n[03,07-09],login`.
fn first_host(list: &str) -> String {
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

/// A name for a job of one, which must not meet another that the same shell started. Containers repeat process ids.
fn unique(name: &str) -> String {
    format!("{name}-{}-{:x}", process::id(), UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos())
}

pub(crate) fn identify(env: Environment) -> Result<Identity> {
    for (set, missing) in [("MUSTER_RANK", "MUSTER_SIZE"), ("MUSTER_SIZE", "MUSTER_RANK")] {
        if env(set).is_some() && env(missing).is_none() {
            return Err(Error::invalid(missing, format!("it is not set, though {set} is")));
        }
    }
    let mut present = LAUNCHERS.iter().filter(|launcher| env(launcher.rank).is_some() && env(launcher.size).is_some());
    let Some(inner) = present.clone().next() else {
        let job = env("MUSTER_JOB").unwrap_or_else(|| unique("alone"));
        return Ok(Identity { job, rank: 0, size: 1, first_node: None });
    };
    let number = |name: &str| {
        let text = env(name).unwrap_or_default();
        text.parse().map_err(|_| Error::invalid(name, format!("{text:?} is not a whole number")))
    };
    // Ranks that were numbered by hand may still have a launcher that names their job.
    let namer = present.find(|launcher| launcher.job.iter().any(|name| env(name).is_some())).unwrap_or(inner);
    let name = namer.job.iter().filter_map(|name| env(name)).fold(namer.name.to_owned(), |job, part| job + "-" + &part);
    let (rank, size) = (number(inner.rank)?, number(inner.size)?);
    let job = env("MUSTER_JOB").unwrap_or_else(|| if size == 1 { unique(&name) } else { name });
    Ok(Identity { job, rank, size, first_node: (namer.first_node)(env) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn under(variables: &str) -> Result<Identity> {
        identify(&|name| variables.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into())))
    }

    const BATCH: &str = "SLURM_JOB_ID=9 SLURM_JOB_NODELIST=n[1-3] SLURM_NTASKS=6 SLURM_PROCID=0";
    const STEP: &str =
        "SLURM_PROCID=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[2-3]";

    /// Earlier variables hide later ones.
    fn in_step(variables: &str) -> Identity {
        under(&format!("{variables} {STEP} {BATCH}")).unwrap()
    }

    #[test]
    fn the_first_host_is_found_in_each_spelling() {
        for (list, host) in [
            ("a", "a"),
            ("a-1,b", "a-1"),
            ("a b", "a"),
            (",a\nb", "a"),
            ("n[7]", "n7"),
            ("n[03-09]", "n03"),
            ("n[098-102],m[1-2]", "n098"),
            ("login,n[1-2]", "login"),
            ("n[1,5]-ib.example.org", "n1-ib.example.org"),
            ("10.0.0.[5-9]", "10.0.0.5"),
            ("r[2,4]-n[07,9-11]x,z", "r2-n07x"),
        ] {
            assert_eq!(first_host(list), host);
        }
    }

    #[test]
    fn steps_and_reruns_have_names_of_their_own() {
        for (variables, job) in
            [("", "slurm-9-0"), ("SLURM_STEP_ID=1", "slurm-9-1"), ("SLURM_RESTART_COUNT=1", "slurm-9-0-1")]
        {
            assert_eq!(in_step(variables).job, job);
        }
    }

    #[test]
    fn a_batch_script_is_a_job_of_one() {
        let alone = under(BATCH).unwrap();
        assert_eq!((alone.rank, alone.size, alone.first_node), (0, 1, None));
    }

    #[test]
    fn jobs_of_one_in_the_same_step_stay_apart() {
        let job = in_step("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1").job;
        assert!(job.starts_with(&format!("slurm-9-0-{}-", process::id())), "{job}");
    }

    #[test]
    fn ranks_numbered_by_hand_keep_the_name_and_first_node_of_their_step() {
        for numbers in ["RANK=3 WORLD_SIZE=4", "MUSTER_RANK=3 MUSTER_SIZE=4"] {
            let expected = Identity { job: "slurm-9-0".into(), rank: 3, size: 4, first_node: Some("n2".into()) };
            assert_eq!(in_step(numbers), expected);
        }
    }

    #[test]
    fn open_mpi_ranks_agree_whether_or_not_a_step_started_them() {
        let mpirun = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=p";
        let beside_mpirun = under(&format!("{mpirun} {BATCH}")).unwrap();
        assert_eq!(beside_mpirun.first_node.as_deref(), Some("n1"));
        assert_eq!(beside_mpirun, in_step(mpirun));
    }

    #[test]
    fn torchrun_wins_over_the_slurm_step_that_started_it() {
        let slurm = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n[1-2]";
        assert_eq!(
            under(slurm).unwrap(),
            Identity { job: "slurm-9-0".into(), rank: 1, size: 2, first_node: Some("n1".into()) }
        );
        let torch =
            under(&format!("{slurm} RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 MASTER_ADDR=m MASTER_PORT=1")).unwrap();
        assert_eq!(torch, Identity { job: "torchrun-m-1".into(), rank: 5, size: 8, first_node: Some("m".into()) });
    }

    #[test]
    fn a_missing_or_malformed_variable_is_named() {
        assert_eq!(under("MUSTER_RANK=0").unwrap_err().argument(), Some("MUSTER_SIZE"));
        assert_eq!(under("MUSTER_RANK=-1 MUSTER_SIZE=2").unwrap_err().argument(), Some("MUSTER_RANK"));
    }
}
