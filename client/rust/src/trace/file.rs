//! The trace's file, which rank 0 opens and a small process of its own writes.
//!
//! The daemon makes the text, but may run as another user, and so never gets the file or its name. The process outlives
//! a rank that is killed, and ends the JSON even if the daemon is.

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    os::{fd::OwnedFd, unix::process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use parking_lot::Mutex;
use rustix::{
    fs::{FlockOperation, flock},
    io::Errno,
};

/// Perfetto opens an array even if its end is missing. Each of the daemon's events begins with a comma.
const START: &str = r#"[{"ph":"M","name":"process_sort_index","pid":0,"args":{"sort_index":0}}"#;

/// It goes to the background, so that the program has no child to wait for. Its complaints go back to the daemon.
const SCRIPT: &str =
    r#"command -v cat >/dev/null || exit; exec 3<&0; trap '' HUP INT TERM; (cat && printf '\n]\n') <&3 2>&3 &"#;

/// Starts a trace at `path`. If another job has that, as after a grow, it takes the first free name like `trace.2.json`.
pub(super) fn create(path: &Path) -> io::Result<(File, PathBuf)> {
    static USED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let numbered = |number: u32| {
        let mut extension = std::ffi::OsString::from(number.to_string());
        extension.extend(path.extension().into_iter().flat_map(|old| [".".as_ref(), old]));
        path.with_extension(extension)
    };
    let mut used = USED.lock();
    for name in [path.to_owned()].into_iter().chain((2..1000).map(numbered)) {
        let mut file = File::options().append(true).create(true).open(&name)?;
        if file.metadata()?.is_file() {
            if used.contains(&name) || flock(&file, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK)
            {
                continue;
            }
            file.set_len(0)?;
            used.push(name.clone());
        }
        file.write_all(START.as_bytes())?;
        return Ok((file, name));
    }
    Err(io::Error::other("too many jobs write to it"))
}

/// Has all that comes from the daemon's `stream` written to `file`.
pub(super) fn start_writer(stream: OwnedFd, file: File) -> io::Result<()> {
    let open = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> = open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", SCRIPT, "muster-trace"]).env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
    shell.stdin(stream).stdout(file).stderr(Stdio::null());
    // A launcher kills a rank's process group, and may take the end of its sockets for the rank's.
    let detach = move || {
        for &fd in open.iter().filter(|&&fd| fd > 2) {
            // SAFETY: it only sets a flag, and fails harmlessly if the descriptor has been closed.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
        rustix::process::setsid().map(drop).map_err(io::Error::from)
    };
    // SAFETY: `detach` makes only system calls, which is allowed after a fork.
    let mut child = unsafe { shell.pre_exec(detach) }.spawn()?;
    // The program may have reaped it.
    match child.wait() {
        Ok(status) if !status.success() => Err(io::ErrorKind::NotFound.into()),
        _ => Ok(()),
    }
}
