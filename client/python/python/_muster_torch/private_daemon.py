"""A daemon for one job on one machine, which goes when the last rank does, however it ends.

Each rank holds a shared lock on a file beside the socket. The kernel releases it when the rank
dies, and a forked child does not inherit it. The daemon's own child waits for the lock to be free.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from pathlib import Path

from muster import NoDaemon
from muster.__main__ import main

# A socket's path holds 107 bytes, and ours adds up to 40 to the folder for temporary files.
_LONGEST_FOLDER = 64
# A rank's variables could give the daemon a configuration or a network port, or let it speak to systemd for the rank.
_DROPPED = ("MUSTER_", "NOTIFY_SOCKET", "WATCHDOG_", "LISTEN_", "CREDENTIALS_DIRECTORY")
_KEPT = ("MUSTER_LOG", "MUSTER_PROFILE")


class DaemonLease:
    """Keeps the private daemon at `socket` alive until dropped. A process may have one for each daemon."""

    def __init__(self, socket: str) -> None:
        self.socket = socket
        descriptor = os.open(Path(socket).with_name("ranks"), os.O_RDWR | os.O_CREAT, 0o600)
        # At exit the kernel closes it, which is after the rank has left its job.
        weakref.finalize(self, os.close, descriptor).atexit = False
        fcntl.lockf(descriptor, fcntl.LOCK_SH)


def parent_folder() -> Path:
    short_enough = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER
    return Path(tempfile.gettempdir() if short_enough else "/tmp")


def await_start(seconds: float, folder: Path) -> DaemonLease:
    """Waits for the daemon that another rank starts in `folder`."""
    socket, deadline = folder / "muster.sock", time.monotonic() + seconds
    while not socket.exists():
        if time.monotonic() > deadline:
            raise NoDaemon(f"rank 0 did not start a private daemon within {seconds:g} s")
        time.sleep(0.005)
    return DaemonLease(str(socket))


def start(seconds: float, folder: Path | None = None) -> DaemonLease:
    """Starts a daemon in a new folder, and waits until it is ready."""
    if folder is None:
        folder = Path(tempfile.mkdtemp(prefix="muster-", dir=parent_folder()))
    else:
        folder.mkdir(mode=0o700)
    socket, log = folder / "muster.sock", folder / "log"
    lease = DaemonLease(str(socket))
    with log.open("w") as output:
        # In a session of its own it outlives this rank, so that the others learn what happened.
        command = [sys.executable, "-P", "-m", __name__, str(socket)]
        env = {name: value for name, value in os.environ.items() if name in _KEPT or not name.startswith(_DROPPED)}
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env, start_new_session=True
        )
    deadline = time.monotonic() + seconds
    while not socket.exists():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            process.wait()
            reason = log.read_text(errors="replace").strip() or "it did not answer"
            shutil.rmtree(folder, ignore_errors=True)
            raise NoDaemon(f"cannot start a private daemon: {reason}")
        time.sleep(0.005)
    threading.Thread(target=process.wait, name="muster-reaper", daemon=True).start()
    return lease


def _stop_after_last_rank(socket: Path, daemon: int) -> None:
    # A scheduler that sends SIGTERM to all of a job's processes should not leave the folder behind.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.suppress(FileNotFoundError), socket.with_name("ranks").open("r+") as ranks:
        fcntl.lockf(ranks, fcntl.LOCK_EX)
    # Once the daemon has gone, its pid may be another process's. It has no ranks to say goodbye to.
    if os.getppid() == daemon:
        os.kill(daemon, signal.SIGKILL)
    shutil.rmtree(socket.parent, ignore_errors=True)


if __name__ == "__main__":
    itself = os.getpid()
    if os.fork() == 0:
        _stop_after_last_rank(Path(sys.argv[1]), itself)
    else:
        sys.exit(main(["daemon", "--socket", sys.argv[1]]))
