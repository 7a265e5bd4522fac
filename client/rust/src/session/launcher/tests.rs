//! Each launcher, and the ways in which they nest.

use super::{environment::Process, known::first_host, *};

/// Takes the command line of each process from the outermost, and the variables that it sets for its child.
fn under(chain: &[(&str, &str)]) -> Result<Identity> {
    let (mut processes, mut variables) = (Vec::new(), Vec::new());
    for (command, added) in chain {
        processes.push(Process::new(command.split('\t').map(Into::into).collect(), variables.clone()));
        variables.extend(added.split(' ').filter_map(|pair| pair.split_once('=')).map(|(a, b)| (a.into(), b.into())));
    }
    processes.push(Process::new(Vec::new(), variables));
    processes.reverse();
    identify(&Environment { processes })
}

/// Such as "1/2 slurm-9-0 From("n2")", without the part that makes a job of one unique.
fn who(chain: &[(&str, &str)]) -> String {
    let Identity { job, rank, size, hosts, .. } = under(chain).unwrap();
    let job = job.unwrap_or("unnamed".into());
    format!("{rank}/{size} {} {hosts:?}", job.split(&format!("-{}-", process::id())).next().unwrap())
}

/// With no ancestor to show which was set first.
fn at_once(variables: &[&str]) -> Result<Identity> {
    under(&[("sh", &variables.join(" "))])
}

type Link = (&'static str, &'static str);

const BATCH: Link = ("slurmstepd: [9.batch]", "SLURM_JOB_ID=9 SLURM_JOB_NODELIST=n[1-3] SLURM_PROCID=0");
const STEP: Link = (
    "slurmstepd: [9.0]",
    "SLURM_JOB_ID=9 SLURM_JOB_NODELIST=n[1-3] SLURM_PROCID=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 \
     SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[2-3]",
);
const RUN: Link = ("muster", "MUSTER_JOB=run-7 MUSTER_RANK=0 MUSTER_SIZE=1");
const MPIRUN: Link = (
    "prted",
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_RANK=3 \
     PMIX_NAMESPACE=prterun-a-1-77@1",
);
const HYDRA: Link =
    ("/bin/hydra_pmi_proxy\t--control-port\tb:38\t--pgid\t0", "PMI_RANK=2 PMI_SIZE=3 MPI_LOCALNRANKS=1");
const TORCHRUN: Link =
    ("python", "RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 MASTER_ADDR=m MASTER_PORT=29 TORCHELASTIC_RUN_ID=none");
const LEFTOVER: Link = ("sh", "RANK=0 WORLD_SIZE=1");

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
fn each_launcher_gives_numbers_a_name_and_a_rendezvous() {
    assert_eq!(who(&[]), "0/1 alone One");
    assert_eq!(who(&[BATCH]), "0/1 alone One");
    assert_eq!(who(&[RUN]), "0/1 run-7 One");
    assert_eq!(who(&[STEP]), r#"1/2 slurm-9-0 From("n2")"#);
    assert_eq!(who(&[STEP, ("sh", "SLURM_RESTART_COUNT=1")]), r#"1/2 slurm-9-0-1 From("n2")"#);
    assert_eq!(who(&[MPIRUN]), r#"3/6 openmpi-prterun-a-1-77@1 From("a-1")"#);
    assert_eq!(who(&[MPIRUN, ("sh", "PMIX_NAMESPACE=1234")]), "3/6 openmpi-1234 Unnamed");
    assert_eq!(who(&[HYDRA]), r#"2/3 mpich-b:38-0 From("b")"#);
    assert_eq!(who(&[TORCHRUN]), r#"5/8 torchrun-29 From("m")"#);
}

#[test]
fn the_inner_launcher_wins_in_any_nesting() {
    let launchers = [STEP, RUN, MPIRUN, HYDRA, TORCHRUN];
    for inner in launchers {
        let alone = under(&[inner]).unwrap();
        for outer in launchers.into_iter().chain([BATCH, LEFTOVER]) {
            let nested = under(&[outer, inner, ("sh", "")]).unwrap();
            assert_eq!((nested.rank, nested.size, &nested.job), (alone.rank, alone.size, &alone.job), "{outer:?}");
        }
    }
}

#[test]
fn mpi_ranks_agree_whether_or_not_a_step_started_them() {
    for launcher in [MPIRUN, HYDRA] {
        assert!(who(&[BATCH, ("sh", ""), launcher]).ends_with(r#"From("n1")"#));
        assert_eq!(who(&[BATCH, launcher]), who(&[STEP, launcher]));
    }
}

#[test]
fn a_step_may_speak_pmi_or_pmix_too() {
    for more in ["PMI_RANK=1 PMI_SIZE=2", "PMIX_RANK=1 PMIX_NAMESPACE=slurm.pmix.9.0", "WORLD_SIZE=2"] {
        assert_eq!(at_once(&[STEP.1, more]).unwrap().job.unwrap(), "slurm-9-0");
    }
}

#[test]
fn starting_mpi_without_mpirun_changes_nothing() {
    let singleton = ("python", "PMIX_RANK=0 PMIX_NAMESPACE=5 OMPI_MCA_ess=singleton");
    assert_eq!(who(&[singleton]), who(&[]));
    assert_eq!(who(&[TORCHRUN, singleton]), who(&[TORCHRUN]));
}

#[test]
fn what_sbatch_copied_from_a_launched_caller_is_ignored() {
    for caller in [STEP, MPIRUN, HYDRA, TORCHRUN] {
        assert_eq!(who(&[caller, BATCH]), "0/1 alone One");
        assert_eq!(who(&[caller, BATCH, ("bash", "")]), "0/1 alone One");
    }
    assert_eq!(who(&[STEP, BATCH, MPIRUN]), who(&[BATCH, MPIRUN]));
}

#[test]
fn torchruns_agents_agree_and_its_launches_differ() {
    let name = |more| under(&[TORCHRUN, ("sh", more)]).unwrap().job;
    assert_eq!(name("TORCHELASTIC_RESTART_COUNT=1 MASTER_ADDR=localhost"), name("TORCHELASTIC_RESTART_COUNT=0"));
    assert_ne!(name("MASTER_PORT=30"), name(""));
    assert_ne!(name("TORCHELASTIC_RUN_ID=x"), name(""));
    assert_ne!(name("MUSTER_RENDEZVOUS=r MASTER_ADDR=other"), name("MUSTER_RENDEZVOUS=r"));
}

#[test]
fn ranks_numbered_by_hand_are_named_only_by_a_launch_that_they_span() {
    for numbers in ["RANK=3 WORLD_SIZE=4", "MUSTER_RANK=3 MUSTER_SIZE=4"] {
        assert_eq!(who(&[STEP, ("sh", numbers)]), r#"3/4 slurm-9-0 From("n2")"#);
        assert_eq!(at_once(&[STEP.1, numbers]).unwrap(), under(&[STEP, ("sh", numbers)]).unwrap());
        assert_eq!(who(&[("sh", numbers)]), "3/4 unnamed One");
        assert_eq!(under(&[MPIRUN, ("sh", numbers)]).unwrap().job, None);
        assert_eq!(under(&[STEP, ("sh", "SLURM_STEP_NUM_TASKS=1"), ("sh", numbers)]).unwrap().job, None);
    }
    assert_eq!(who(&[("sh", "PMIX_NAMESPACE=p PMIX_RANK=1 MUSTER_RANK=1 MUSTER_SIZE=2")]), "1/2 pmix-p One");
    assert_eq!(who(&[RUN, ("python", "RANK=1 WORLD_SIZE=2")]), "1/2 run-7 One");
    assert_eq!(who(&[("muster", "MUSTER_JOB=j MUSTER_RANK=1 MUSTER_SIZE=2"), LEFTOVER]), "1/2 j One");
}

#[test]
fn conflicting_evidence_is_quoted() {
    for (outcome, ours, theirs) in [
        (at_once(&[LEFTOVER.1, STEP.1]), "RANK=0 WORLD_SIZE=1", "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2"),
        (at_once(&[RUN.1, HYDRA.1]), "MUSTER_RANK=0 MUSTER_SIZE=1", "PMI_RANK=2 PMI_SIZE=3"),
        (at_once(&["RANK=0 WORLD_SIZE=8", HYDRA.1]), "RANK=0 WORLD_SIZE=8", "PMI_RANK=2 PMI_SIZE=3"),
        (under(&[HYDRA, LEFTOVER]), "RANK=0 WORLD_SIZE=1", "PMI_RANK=2 PMI_SIZE=3"),
        (under(&[RUN, ("prterun", "PMIX_RANK=1")]), "MUSTER_RANK=0 MUSTER_SIZE=1", "PMIX_RANK=1"),
    ] {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(&format!("{ours} conflicts with {theirs}")), "{message}");
    }
}

#[test]
fn a_missing_or_malformed_variable_is_named() {
    for (variables, named) in [
        ("MUSTER_RANK=0", "MUSTER_SIZE"),
        ("MUSTER_SIZE=1", "MUSTER_RANK"),
        ("MUSTER_RANK=-1 MUSTER_SIZE=2", "MUSTER_RANK"),
        ("RANK=0", "WORLD_SIZE"),
        ("WORLD_SIZE=2", "RANK"),
        ("PMIX_RANK=0", "MUSTER_SIZE"),
        ("PMI_ID=1", "MUSTER_SIZE"),
        ("SLURM_PROCID=1", "SLURM_STEP_NUM_TASKS"),
    ] {
        assert_eq!(at_once(&[variables]).unwrap_err().argument(), Some(named), "{variables}");
    }
    assert_eq!(who(&[("sh", "WORLD_SIZE=1")]), "0/1 alone One");
}
