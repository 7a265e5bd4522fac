//! Finds other programs, and asks them about themselves.

use std::{
    env,
    path::{self, Path, PathBuf},
    process::{Command, Stdio},
};

use rustix::fs::{Access, access};

/// Where a shell would find it. Links are kept, since MPI's programs act by the name that they are called by.
pub(super) fn find(name: impl AsRef<Path>) -> Option<PathBuf> {
    let name = name.as_ref();
    let folders = match name.as_os_str().as_encoded_bytes().contains(&b'/') {
        true => vec![PathBuf::new()],
        false => env::split_paths(&env::var_os("PATH")?).collect(),
    };
    let mut paths = folders.iter().map(|folder| folder.join(name));
    path::absolute(paths.find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())?).ok()
}

/// What it prints, if it succeeds with this one option.
pub(super) fn ask(program: &Path, option: &str) -> Option<String> {
    let output = Command::new(program).arg(option).stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}
