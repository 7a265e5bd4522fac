"""The wheel and its command. Everything here runs outside the checkout."""

import importlib.resources
import os
import signal
import sys
from pathlib import Path

import muster
import pytest
from harness import MUSTER, PATIENCE, python, until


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
