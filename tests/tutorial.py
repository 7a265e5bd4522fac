"""tests/tutorial.py python|torch|mpi: runs that layer's commands in the README and the tutorial, as they are written.

The programs come from the PATH. The hosts `a` and `b` are those of a tests/lab, each with its own /run and home folder.

- A `python` block is saved under the name in its first line's comment.
- Each line of an `sh` block runs on `a`, unless its comment names `b` or both. The hosts run their lines side by side.
- A line that ends in `&` goes on until the end of its block, where it gets SIGINT.
- Each line of a `text` block must be in the output of the `sh` block before it.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LAB = ROOT / "tests/lab"
# A watchdog, not a speed target.
PATIENCE = 120
# The first pattern that a command matches gives its layer. "all" sets the hosts up, and tests/release installs.
LAYERS = {
    r"^(pip install|cargo |tests/run)": "release",
    r"\bmpi(cc|run)\b|^scp pi ": "mpi",
    r"^torchrun ": "torch",
    r"cluster\.key": "all",
    r"": "python",
}
# Names of jobs and measured figures.
VARYING = r'"[^"]*"|\d+%|(?<=loss )\S+'
# Like the real ones, this ssh passes on no variables, and scp takes one file.
SSH = 'while [[ $1 == -* ]]; do shift; done\nexec nsenter -t {pid} -n -m -u env -i {env} bash -c "cd; ${{*:2}}"'
SCP = 'file=${@: -2:1} to=${@: -1}\ntar -c "$file" | ssh "${to%%:*}" tar -xC "${to#*:}"'


def lab(*words):
    return subprocess.check_output([LAB, *map(str, words)], text=True).strip()


class Hosts:
    def __init__(self, name, folder):
        self.folder, self.home, self.outputs = folder, folder / "home", {}
        for part in ["home", "bin", "a", "b"]:
            (folder / part).mkdir()
        names = "".join(f"{lab('address', name, number)} {host}\n" for number, host in enumerate("ab"))
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        self.env = {
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
            "HOME": str(self.home),
            "TMPDIR": "/run",
            "XDG_RUNTIME_DIR": "/run",
            "XDG_CACHE_HOME": f"{folder}/cache",
            "MUSTER_CONFIG": "/dev/null",
            # On a loaded machine the preload could find MPI's network the faster.
            "MUSTER_MPI_STRICT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "^ofi,openib,smcuda,uct,usnic",
            "OMP_NUM_THREADS": "1",
        }
        self.holders = {host: self.boot(name, number, host) for number, host in enumerate("ab")}
        env = shlex.join(f"{key}={value}" for key, value in self.env.items())
        for program, text in [("ssh", SSH.format(pid=self.holders["b"].pid, env=env)), ("scp", SCP)]:
            (folder / "bin" / program).write_text(f"#!/usr/bin/env bash\n{text}\n")
            (folder / "bin" / program).chmod(0o755)

    def boot(self, name, number, host):
        """A process that holds the host's namespaces."""
        (self.folder / host / "client").symlink_to(ROOT / "client")
        mounts = f"mount -t tmpfs run /run; mount --bind hosts /etc/hosts; mount --bind {host} home"
        script = f"hostname {host}; {mounts}; echo up; exec cat"
        command = [LAB, "run", name, str(number), "unshare", "--mount", "--uts", "sh", "-ec", script]
        holder = subprocess.Popen(command, cwd=self.folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert holder.stdout.readline() == b"up\n"
        return holder

    def start(self, host, line):
        # A file and no pipe, since a detached daemon keeps its stderr.
        log = tempfile.TemporaryFile("a+", dir=self.folder)
        command = ["nsenter", "-t", str(self.holders[host].pid), "-n", "-m", "-u", "bash", "-c", f"cd; {line}"]
        options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
        return subprocess.Popen(command, env=self.env, **options), log

    def run(self, host, line):
        process, log = self.start(host, line)
        try:
            code = process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            code = "no end"
        log.seek(0)
        return code, log.read()

    def run_lines(self, host, lines, expected):
        output, background = "", []
        for line in lines:
            if line.endswith("&"):
                background.append(self.start(host, line[:-1])[0])
                continue
            # The tutorial repeats some of the README's commands.
            code, said = self.outputs.get((host, line)) or self.run(host, line)
            # A reader gives a job in the background some seconds.
            deadline = time.monotonic() + PATIENCE
            while background and (code or missing(expected, said)) and time.monotonic() < deadline:
                time.sleep(0.25)
                code, said = self.run(host, line)
            assert code == 0, f"`{line}` on {host} gave {code}:\n{said}"
            self.outputs[host, line] = code, said
            output += said
        for process in background:
            os.killpg(process.pid, signal.SIGINT)
            process.wait(PATIENCE)
        return output


def missing(expected, output):
    patterns = {line: ".+".join(map(re.escape, re.split(VARYING, line))) for line in expected.splitlines()}
    return [line for line, pattern in patterns.items() if not re.search(pattern, output)]


def follow(page, layer, hosts):
    """Returns how many of the layer's own commands the page has."""
    blocks, count = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE), 0
    for (language, text), after in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        if language == "python":
            (hosts.folder / "a" / re.match(r"# (\S+\.py)\n", text)[1]).write_text(text)
        if language != "sh":
            continue
        lines = {"a": [], "b": []}
        for line in text.splitlines():
            command, _, comment = (part.strip() for part in line.partition(" # "))
            owner = next(name for pattern, name in LAYERS.items() if re.search(pattern, command))
            count += owner == layer
            for host in {"on b": "b", "on both": "ab"}.get(comment, "a") if owner in (layer, "all") else "":
                lines[host].append(command)
        expected = after[1] if after[0] == "text" and lines["a"] else ""
        with ThreadPoolExecutor() as pool:
            output = "".join(pool.map(hosts.run_lines, lines, lines.values(), [expected] * 2))
        assert not missing(expected, output), f"{page} shows {missing(expected, output)}, but this came:\n{output}"
    return count


def main(layer):
    check = subprocess.run([LAB, "check"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if check.returncode:
        print(f"SKIPPED: the manual's commands: {check.stdout.strip()}", file=sys.stderr)
        sys.exit(os.environ.get("CI") == "true")
    # A shell's background jobs start with SIGINT ignored, which their children would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="muster-tutorial-", dir="/tmp") as folder:
        name = lab("up", 2)
        try:
            hosts = Hosts(name, Path(folder))
            counts = [follow(page, layer, hosts) for page in ["README.md", "docs/tutorial.md"]]
        finally:
            lab("down", name)
    assert all(counts), f"a page has no command for the layer {layer}"
    print(f"{sum(counts)} commands of the README and the tutorial work")


if __name__ == "__main__":
    main(*sys.argv[1:])
