"""The wheel and its command, and installing from a git URL. Everything here runs outside the checkout."""

import importlib.resources
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import muster
import pytest
from harness import MUSTER, PATIENCE, ROOT, python, until

# With no compiled dependency to reuse, a build takes this long on a small machine.
BUILD_PATIENCE = 1800
# Muster's own crates are compiled again from each clone, which is several times quicker with no optimisation.
CRATES = ["muster", *(f"muster-{part}" for part in "api cli engine reduce schedule server shm wire".split())]
QUICKLY = [f"--config=profile.dev.package.{crate}.opt-level=0" for crate in CRATES]
SUM = python("import muster; world = muster.init(); print(sum(world.allgather_object(world.rank + 20)))")


def test_the_installed_package_is_typed_and_light(machine):
    files = importlib.resources.files(muster)
    assert Path(muster.__file__).is_relative_to(sys.prefix)
    assert (files / "py.typed").is_file() and (files / "_native.pyi").is_file()
    imported = "import muster, sys; print({'numpy', 'torch', 'asyncio'} & sys.modules.keys())"
    assert machine.start(python(imported)).finish() == "set()\n"


def test_the_command_reports_its_version_and_its_mistakes(machine):
    assert machine.start([MUSTER, "--version"]).finish() == f"muster {muster.__version__}\n"
    assert "Traceback" not in machine.start([MUSTER, "nonsense"]).finish(2)
    machine.start([MUSTER, "run", "-n", 1, "--", "sh", "-c", "exit 7"]).finish(7)


def test_the_command_can_start_itself_beside_a_file_of_its_name(machine):
    (machine.folder / "muster.py").write_text("raise SystemExit('the wrong muster')")
    assert "allreduce" in machine.start([MUSTER, "bench", "-n", 2, "--ops", "allreduce", "--sizes", 8]).finish()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_signals_act_as_on_the_native_command(machine, how):
    def outcomes(command):
        socket = machine.folder / "own.sock"
        daemon = machine.start([command, "daemon", "--socket", socket])
        launcher = machine.start([command, "run", "-n", 1, "--", "sh", "-c", "echo up; exec sleep 600"])
        launcher.expect("up")
        until(socket.exists)
        for process in (daemon, launcher):
            process.send_signal(how)
        return daemon.wait(PATIENCE), launcher.wait(PATIENCE), socket.exists(), "Traceback" in launcher.output

    assert outcomes(MUSTER) == outcomes(Path(os.environ["target"], "muster"))


@pytest.fixture(scope="module")
def url():
    """A repository of the checkout as it stands. The same files give the same commit, which cargo has cached."""
    repository = Path(os.environ["CARGO_TARGET_DIR"], "test-tools/snapshot.git")
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env |= {"GIT_DIR": str(repository), "GIT_WORK_TREE": str(ROOT)}
    for role in ("AUTHOR", "COMMITTER"):
        env |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@localhost", f"GIT_{role}_DATE": "@0 +0000"}

    def git(*words):
        return subprocess.check_output(["git", *words], cwd=ROOT, env=env, text=True).strip()

    shutil.rmtree(repository, ignore_errors=True)
    subprocess.run(["git", "init", "-q", "--bare", repository], check=True)
    git("add", "--", ".")
    git("update-ref", "HEAD", git("commit-tree", "--no-gpg-sign", "-m", "Snapshot", git("write-tree")))
    return f"file://{repository}"


def test_pip_installs_from_a_git_url(machine, url):
    prefix = machine.folder / "venv"
    machine.start([sys.executable, "-m", "venv", "--without-pip", prefix]).finish()
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", "--no-deps", "--no-cache-dir"]
    pip += ["--config-settings", f"build-args=--profile dev {' '.join(QUICKLY)}"]
    pip += [f"git+{url}#subdirectory=client/python"]
    machine.start(pip, CARGO_INCREMENTAL=0).finish(patience=BUILD_PATIENCE)
    job = [prefix / "bin/muster", "run", "-n", 2, "--", prefix / "bin/python", *SUM[1:]]
    assert machine.start(job).finish().count("41") == 2


def test_cargo_installs_from_a_git_url(machine, url):
    cargo = ["cargo", "install", "--debug", "--locked", "--root", machine.folder, "--git", url, "muster-cli"]
    # cargo never looks for changes in its own checkouts, so in a shared target folder it would reuse the crates of
    # an earlier commit. A harmless setting that follows the commit gives each its own.
    commit = subprocess.check_output(["git", "ls-remote", url, "HEAD"], text=True)
    apart = [f"--config=profile.dev.package.{crate}.codegen-units={256 + int(commit[:4], 16)}" for crate in CRATES]
    machine.start([*cargo, *QUICKLY, *apart], CARGO_INCREMENTAL=0).finish(patience=BUILD_PATIENCE)
    assert machine.start([machine.folder / "bin/muster", "run", "-n", 2, "--", *SUM]).finish().count("41") == 2
