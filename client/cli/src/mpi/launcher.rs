//! Gets the preload and Muster's variables to the ranks, by each launcher's own means. Their options are never parsed.

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    fs::Permissions,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io::Write,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use super::{preload, programs};

/// Open MPI 4 and 5 start each rank through the command in one of these.
const AGENTS: [&str; 2] = ["OMPI_MCA_orte_fork_agent", "PRTE_MCA_odls_base_exec_agent"];
/// Open MPI passes on to other hosts only the variables that begin so.
const PASSED_ON: &str = "OMPI_";

pub(super) enum Launcher {
    OpenMpi(PathBuf),
    /// MPICH's, and which word of the command it is.
    Hydra(PathBuf, usize),
    /// One that passes its environment on, as `srun` does, or a script, or the program itself.
    Other,
}

impl Launcher {
    /// It need not be the first word, which may be `env` or `timeout`.
    pub(super) fn among(command: &[OsString]) -> Launcher {
        let identify = |(place, word): (usize, &OsString)| {
            let name = Path::new(word).file_name()?.to_str()?.split('.').next()?;
            let path = ["mpirun", "mpiexec", "orterun"].contains(&name).then(|| programs::find(word))??;
            Some(match programs::ask(&path, "--version").unwrap_or_default() {
                version if version.contains("HYDRA") => Launcher::Hydra(path, place),
                version if version.contains("Open MPI") || version.contains("OpenRTE") => Launcher::OpenMpi(path),
                _ => Launcher::Other,
            })
        };
        command.iter().enumerate().find_map(identify).unwrap_or(Launcher::Other)
    }

    /// Debian keeps both MPIs in one folder, where plain `mpicc` may belong to either.
    pub(super) fn mpicc(&self) -> Result<PathBuf> {
        let (path, own_name, package) = match self {
            Launcher::OpenMpi(path) => (path.canonicalize().ok(), "mpicc.openmpi", "libopenmpi-dev"),
            Launcher::Hydra(path, _) => (path.canonicalize().ok(), "mpicc.mpich", "libmpich-dev"),
            Launcher::Other => (None, "mpicc", "libopenmpi-dev or libmpich-dev"),
        };
        let beside = path.iter().flat_map(|path| [own_name, "mpicc"].map(|name| path.with_file_name(name)));
        let found = beside.chain(["mpicc".into()]).find_map(programs::find);
        found
            .with_context(|| format!("there is no mpicc to build the preload with: install {package}, or pass --mpicc"))
    }

    /// The user's command, such that its ranks have the preload, and remove the file `unused`.
    pub(super) fn command(
        &self,
        words: &[OsString],
        itself: &[OsString],
        mpicc: &Path,
        preload: &Path,
        unused: Option<&Path>,
    ) -> Result<Command> {
        let itself = itself.iter().map(|word| word.to_str()).collect::<Option<Vec<_>>>();
        let itself = itself.context("the path of this command is not UTF-8")?;
        let quoted =
            itself.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect::<Vec<_>>().join(" ");
        let mut variables = variables_after("");
        variables.insert("MUSTER_MPI_DAEMON".into(), format!("{quoted} mpi --as-daemon").into());
        variables.insert("MUSTER_MPI_PRELOAD".into(), preload.into());
        variables.insert("MUSTER_MPI_UNUSED".into(), unused.unwrap_or(Path::new("/")).into());
        variables.insert("MUSTER_MPICC".into(), mpicc.into());

        let (mut command, preloads) = (Command::new(&words[0]), after_other_preloads(preload));
        // The launcher, and the ssh that it runs, are spared MPI's libraries where that can be.
        match self {
            Launcher::OpenMpi(_) => command.args(&words[1..]),
            Launcher::Hydra(_, place) => {
                command.args(&words[1..=*place]).args(["-genv", "LD_PRELOAD"]).arg(preloads);
                // With -genvlist or -genvnone it passes on no others.
                for (name, value) in variables.iter().filter(|(name, _)| name.starts_with("MUSTER_MPI_")) {
                    if !words.iter().any(|word| word.as_encoded_bytes().starts_with(name.as_bytes())) {
                        command.args(["-genv", name]).arg(value);
                    }
                }
                command.args(&words[place + 1..])
            }
            Launcher::Other => command.args(&words[1..]).env("LD_PRELOAD", preloads),
        };
        // After `sbatch --export=NONE`, srun would pass on nothing.
        if env::var_os("SLURM_EXPORT_ENV").is_some() {
            command.env("SLURM_EXPORT_ENV", "ALL");
        }

        // A script may run Open MPI's launcher too. Version 4 would exit with 0 if a host lacked the agent's first word.
        let agent = format!("/usr/bin/env {}", agent(&itself, &quoted, preload)?);
        for name in AGENTS {
            command.env(name, format!("{agent} mpi --as-rank -- {}", env::var(name).unwrap_or_default()).trim_end());
        }
        command.envs(variables.iter().map(|(name, value)| (format!("{PASSED_ON}{name}"), value))).envs(variables);
        Ok(command)
    }
}

/// This command, in a form that Open MPI can take apart at its spaces and put in quotes for a remote shell.
fn agent(itself: &[&str], quoted: &str, preload: &Path) -> Result<String> {
    if !itself.concat().contains(|letter: char| letter.is_whitespace() || r#""'`$=\"#.contains(letter)) {
        return Ok(itself.join(" "));
    }
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(quoted);
    let path = preload.with_file_name(format!("muster-{hash:016x}"));
    if !path.exists() {
        let mut script = tempfile::NamedTempFile::new_in(preload.with_file_name(""))?;
        writeln!(script, "#!/bin/sh\nexec {quoted} \"$@\"")?;
        script.as_file().set_permissions(Permissions::from_mode(0o755))?;
        script.into_temp_path().persist(&path)?;
    }
    Ok(path.display().to_string())
}

/// Muster's variables, of those whose names have this prefix before their own.
fn variables_after(prefix: &str) -> BTreeMap<String, OsString> {
    let named =
        env::vars_os().filter_map(|(name, value)| Some((name.to_str()?.strip_prefix(prefix)?.to_owned(), value)));
    named.filter(|(name, _)| name.starts_with("MUSTER_")).collect()
}

/// Sanitisers and some profilers have to come first.
fn after_other_preloads(preload: &Path) -> OsString {
    match env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
        Some(others) => [&others, preload.as_os_str()].join(OsStr::new(":")),
        None => preload.into(),
    }
}

/// The command of a rank that Open MPI starts, on a host that may not share the launcher's cache.
pub(super) fn rank(words: &[OsString]) -> Result<Command> {
    let variables = variables_after(PASSED_ON);
    let path =
        |name: &str| variables.get(name).map(PathBuf::from).with_context(|| format!("{PASSED_ON}{name} is not set"));
    let preload = match path("MUSTER_MPI_PRELOAD")? {
        shared if shared.exists() => shared,
        _ => {
            let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
            let mpicc = path("MUSTER_MPICC")?;
            let mpicc = programs::find(&mpicc).with_context(|| format!("there is no {}", mpicc.display()));
            mpicc.and_then(|mpicc| preload::build(&mpicc)).with_context(|| format!("{host} lacks the preload"))?
        }
    };
    // Open MPI looks in the current folder too.
    let program = programs::find(&words[0]).or_else(|| programs::find(Path::new(".").join(&words[0])));
    let mut command = Command::new(program.unwrap_or_else(|| words[0].clone().into()));
    command.arg0(&words[0]).args(&words[1..]).env("LD_PRELOAD", after_other_preloads(&preload));
    // What -x has set holds.
    command.envs(variables.iter().filter(|(name, _)| env::var_os(name).is_none()));
    Ok(command)
}
