//! Builds the preload from the files that the command carries, and keeps it in the user's cache.

use std::{
    env,
    fs::{self, DirBuilder, File},
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;

use super::programs;
use crate::output;

static SOURCES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/preload_files.rs"));
static CLIENT: &[u8] = muster_locate::include_library!();

const PRELOAD_NAME: &str = "libmuster_mpi.so";
const CLIENT_NAME: &str = "libmuster_client.so";

fn cache() -> Result<PathBuf> {
    const ADVICE: &str = "set XDG_CACHE_HOME to a folder of your own";
    let named = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let parent = named.or_else(|| Some(env::home_dir().filter(|home| home.is_absolute())?.join(".cache")));
    let cache = parent.with_context(|| format!("there is no home folder: {ADVICE}"))?.join("muster");
    let shown = cache.display();
    let is_separator = |byte: &u8| byte.is_ascii_whitespace() || b":$".contains(byte);
    let is_usable = !cache.as_os_str().as_encoded_bytes().iter().any(is_separator);
    ensure!(is_usable, "LD_PRELOAD cannot name a file in {shown}: {ADVICE}, whose path has no space, colon or $");
    let found = DirBuilder::new().recursive(true).mode(0o700).create(&cache).and_then(|()| cache.metadata());
    let found = found.with_context(|| format!("{ADVICE}, since {shown} cannot be made"))?;
    // Whoever can write there can run code in the ranks.
    let is_private = [0, geteuid().as_raw()].contains(&found.uid()) && found.mode() & 0o022 == 0;
    ensure!(is_private, "other users can change {shown}: {ADVICE}");
    Ok(cache)
}

/// Returns the preload for the MPI of this compiler. A file in the cache appears whole, and never changes.
pub(super) fn build(mpicc: &Path) -> Result<PathBuf> {
    let shown = programs::ask(mpicc, "-show").unwrap_or_default();
    let mut words = shown.split_whitespace().map(|word| word.trim_matches('"'));
    let (compiler, flags) = (words.next(), words.collect::<Vec<_>>());
    let folders_after = |option: &'static str| flags.iter().filter_map(move |flag| flag.strip_prefix(option));
    // It has the MPI's version. Nothing here differs between hosts with the same software.
    let includes = folders_after("-I").chain(["/usr/local/include", "/usr/include"]);
    let header = includes.flat_map(|folder| fs::read(Path::new(folder).join("mpi.h"))).next();
    let mut hasher = DefaultHasher::new();
    (SOURCES, CLIENT, mpicc.canonicalize()?, &flags, header).hash(&mut hasher);

    let cache = cache()?;
    let folder = cache.join(format!("mpi-{}-{:016x}", env!("CARGO_PKG_VERSION"), hasher.finish()));
    let preload = folder.join(PRELOAD_NAME);
    let is_built = || preload.exists() && folder.join(CLIENT_NAME).exists();
    if is_built() {
        return Ok(preload);
    }
    // It only saves work, since some network file systems have no locks.
    let _lock = File::create(cache.join("lock")).inspect(|lock| _ = lock.lock());
    if is_built() {
        return Ok(preload);
    }

    output::complain(format_args!("building the preload for {}, once", mpicc.display()));
    let failed = || format!("cannot write in {}", cache.display());
    let work = tempfile::Builder::new().prefix("building-").tempdir_in(&cache).with_context(failed)?;
    let built = work.path().join("built");
    fs::create_dir(&built).and_then(|()| fs::write(built.join(CLIENT_NAME), CLIENT)).with_context(failed)?;
    SOURCES.iter().try_for_each(|(name, text)| fs::write(work.path().join(name), text)).with_context(failed)?;

    let mut command = Command::new(mpicc);
    command.current_dir(work.path()).stdin(Stdio::null()).args(["@flags", "-I.", "-Lbuilt"]);
    command.args(SOURCES.iter().map(|(name, _)| name).filter(|name| name.ends_with(".c")));
    command.arg(format!("-l:{CLIENT_NAME}")).args(["-lpthread", "-ldl", "-lm", "-o"]).arg(built.join(PRELOAD_NAME));
    // Not every wrapper records where its MPI lies.
    for runpath in folders_after("-L").map(Path::new).chain([&*folder]) {
        command.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(runpath);
    }
    // Conda's wrappers name a compiler that is a package of its own.
    if compiler.is_some_and(|compiler| programs::find(compiler).is_none()) {
        let other = programs::find("cc").context("there is no C compiler to build the preload with: install gcc")?;
        command.env("OMPI_CC", &other).env("MPICH_CC", &other);
    }
    let outcome = command.output().with_context(|| format!("cannot run {}", mpicc.display()))?;
    if !outcome.status.success() {
        String::from_utf8_lossy(&outcome.stderr).lines().take(20).for_each(output::complain);
    }
    ensure!(
        outcome.status.success(),
        "{} cannot build the preload, which needs MPI's headers: install libopenmpi-dev or libmpich-dev, or pass --mpicc",
        mpicc.display()
    );

    // The folder exists if another host was quicker, or if something that cleans up has left a part of it.
    let _ = fs::create_dir(&folder);
    for name in [CLIENT_NAME, PRELOAD_NAME] {
        let (from, to) = (built.join(name), folder.join(name));
        File::open(&from).and_then(|file| file.sync_all()).with_context(failed)?;
        // A link never replaces a file, which ranks may be running. Not every file system has links.
        if fs::hard_link(&from, &to).is_err() && !to.exists() {
            fs::rename(&from, &to).with_context(failed)?;
        }
    }
    Ok(preload)
}
