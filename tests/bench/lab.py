"""The peers, the hosts and Muster's daemons, started and stopped for a measurement."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
RELEASE = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
HOME = Path(os.environ.get("MUSTER_BENCH_HOME", Path.home() / ".cache/muster-bench")).resolve()
# Each run has a lab of its own, so that taking it down ends nobody else's processes.
NAME = secrets.token_hex(4)
NETLAB = str(HERE / "netlab")
PORT = 7411
PACKAGES = {
    "openmpi": ["openmpi=5"],
    "mpich": ["mpich=5"],
    "lammps": ["lammps=*=cpu*openmpi*", "openmpi=5"],
    "torch": ["python=3.12", "pytorch-cpu", "numpy", "pip"],
}
# Of the bytes on a link: an Ethernet frame's TCP payload, with timestamps.
TCP_PAYLOAD_SHARE = 1448 / 1514
COMPILER = {"OMPI_CC": "gcc", "MPICH_CC": "gcc"}


def prepare() -> None:
    """Call once, before anything else here."""
    if os.geteuid():
        sys.exit("the hosts are network namespaces, which need root")
    HOME.mkdir(parents=True, exist_ok=True)
    os.environ["MUSTER_BENCH_LAB"] = NAME
    # Unwind, so that the lab is taken down.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))


def step(*command, **env) -> str:
    """Run a set-up command in the project's root and return its output, which is shown only if it fails."""
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout[-2000:]}{done.stderr[-2000:]}\nfailed: {' '.join(map(str, command))}")
    return done.stdout


def peer(name: str) -> Path:
    """The prefix of a peer, installed from conda-forge on first use."""
    prefix = HOME / name
    if not (prefix / "bin").exists():
        channel = ["--override-channels", "-c", "conda-forge"]
        step("micromamba", "create", "-q", "-y", "-p", prefix, *channel, *PACKAGES[name])
    return prefix


@cache
def mpi_program(source: Path, mpi: str, *flags: str) -> Path:
    prefix, binary = peer(mpi), HOME / f"{source.stem}-{mpi}"
    step(prefix / "bin/mpicc", "-O2", *flags, source, f"-Wl,-rpath,{prefix}/lib", "-o", binary, "-lm", **COMPILER)
    return binary


@cache
def muster() -> Path:
    """This checkout's release binary."""
    step("cargo", "build", "--release", "--workspace")
    return RELEASE / "muster"


@cache
def c_program(name: str, *flags: str, compiler: str = "cc") -> Path:
    """Build NAME.c of this folder against this checkout's C library."""
    muster()
    binary, link = HOME / f"{name}-{compiler}", [f"-L{RELEASE}", "-lmuster", f"-Wl,-rpath,{RELEASE}", "-pthread"]
    strict = ["-O2", "-Wall", "-Wextra", "-Werror", "-Iclient/c/include"]
    step(compiler, *strict, HERE / f"{name}.c", *flags, *link, "-o", binary)
    return binary


@cache
def install_wheel() -> None:
    """Put this checkout's Python package beside the peer PyTorch."""
    step(peer("torch") / "bin/python", "-m", "pip", "install", "--force-reinstall", "--no-deps", "./client/python")


@cache
def preload(mpi: str) -> Path:
    muster()
    library = HOME / f"libmuster_mpi-{mpi}.so"
    step("make", "-B", "-C", "client/mpi", f"MPICC={peer(mpi)}/bin/mpicc", f"OUT={library}", **COMPILER)
    return library


@contextmanager
def hosts(count: int, rate: str = "", queue: str = "1mb", delay: str = "", **shape: str):
    """`shape` has netlab's variables."""
    try:
        step(NETLAB, "up", count, rate, queue, delay, **shape)
        yield
    finally:
        step(NETLAB, "down")


@contextmanager
def daemons(count: int, *flags: str):
    """One daemon a host. Yields the folder of their sockets (host1.sock, ...) and the processes.

    In a flag, {host} stands for the host's number, and {rack} for its rack's in a lab of two.
    """
    binary = muster()
    with tempfile.TemporaryDirectory() as folder:
        key, started = f"{folder}/key", []
        step(binary, "keygen", key)
        try:
            for i in range(1, count + 1):
                command = [NETLAB, "on", str(i), str(binary), "daemon", "--socket", f"{folder}/host{i}.sock"]
                command += ["--listen", f"198.18.0.{i}:{PORT}", "--key-file", key]
                command += [flag.format(host=i, rack=(i - 1) % 2) for flag in flags]
                with open(f"{folder}/host{i}.log", "w") as log:
                    started.append(subprocess.Popen(command, stdout=log, stderr=log))
            deadline = time.monotonic() + 10
            for i in range(1, count + 1):
                while not Path(f"{folder}/host{i}.sock").exists():
                    if time.monotonic() > deadline:
                        sys.exit(Path(f"{folder}/host{i}.log").read_text() + f"\nno daemon came up on host{i}")
                    time.sleep(0.02)
            yield folder, started
        finally:
            for process in started:
                process.kill()
                process.wait()


def mpirun(mpi: str, host_count: int, ranks_each: int, settings: dict[str, str]) -> list[str]:
    """The launcher's words, with what each MPI needs to work well on this lab."""
    prefix, ranks = peer(mpi), host_count * ranks_each
    crowded = ranks > len(os.sched_getaffinity(0))
    slots = ",".join(f"host{i}:{ranks_each}" for i in range(1, host_count + 1))
    if mpi == "openmpi":
        env = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm,tcp", "OMPI_MCA_btl_tcp_if_include": "eth0"}
        env |= {"OMPI_MCA_mpi_yield_when_idle": str(int(crowded)), "UCX_NET_DEVICES": "eth0"}
        # Only System V memory stops at a host's edge; UCX's other kinds would go around the links.
        env |= {"UCX_TLS": "self,sm" if host_count == 1 else "self,sysv,tcp"} | settings
        words = [f"{prefix}/bin/mpirun", "--allow-run-as-root", "--oversubscribe", "--prefix", str(prefix)]
        words += ["--prtemca", "plm_ssh_agent", f"{NETLAB}-ssh", "--prtemca", "plm_ssh_no_tree_spawn", "1"]
        words += ["--host", slots, "--bind-to", "none" if crowded or host_count > 1 else "core"]
        words += [word for name in env for word in ("-x", name)]
    else:
        env = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "eth0"}
        if crowded:
            env |= {"MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1", "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "8"}
        env |= settings
        words = [f"{prefix}/bin/mpiexec", "-launcher", "ssh", "-launcher-exec", f"{NETLAB}-ssh"]
        words += ["-hosts", slots, "-iface", "eth0"]
    return [NETLAB, "on", "1", "env", *(f"{name}={value}" for name, value in env.items()), *words, "-n", str(ranks)]


def preloaded(mpi: str, sockets: str) -> list[str]:
    """Words to put before an MPI program so that its collectives go to its host's daemon."""
    script = f'MUSTER_SOCKET={sockets}/$(hostname).sock LD_PRELOAD={preload(mpi)} exec "$@"'
    return ["sh", "-c", script, "sh"]


def identity(job: str, rank: int, size: int, host: int, sockets: str) -> dict[str, str]:
    """The variables that tell a rank who it is, and where its daemon is."""
    where = {"MUSTER_SOCKET": f"{sockets}/host{host}.sock", "MUSTER_RENDEZVOUS": f"198.18.0.1:{PORT}"}
    return where | {"MUSTER_JOB": job, "MUSTER_RANK": str(rank), "MUSTER_SIZE": str(size)}


def in_network(host: int) -> list[str]:
    """Words that run a command in a host's network: far quicker than `netlab on`, but with no host name."""
    return ["nsenter", f"--net=/run/netns/muster-bench-{NAME}-{host}"]


def start_ranks(command: list, host_count: int, ranks_each: int, sockets: str, **env: str) -> list[subprocess.Popen]:
    """Start a job by hand, with both Muster's and torchrun's variables."""
    size, job, ranks = host_count * ranks_each, f"job{time.monotonic_ns()}", []
    for rank in range(size):
        host = rank // ranks_each + 1
        mine = identity(job, rank, size, host, sockets)
        mine |= {"RANK": str(rank), "WORLD_SIZE": str(size), "MASTER_ADDR": "198.18.0.1", "MASTER_PORT": "29500"}
        mine |= {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
        words = [NETLAB, "on", str(host), *map(str, command)]
        pipe = subprocess.PIPE
        ranks.append(subprocess.Popen(words, env=os.environ | mine | env, stdout=pipe, stderr=pipe, text=True))
    return ranks


def run_job(command: list, host_count: int, sockets: str, ranks_each: int = 1, **env: str) -> str:
    """Run a job to its end, and return what rank 0 prints. Exits if any rank fails."""
    ranks = start_ranks(command, host_count, ranks_each, sockets, MUSTER_TIMEOUT="60s", **env)
    with suppress(subprocess.TimeoutExpired):
        said = ranks[0].communicate(timeout=300)
        if not any(rank.wait(60) for rank in ranks):
            return said[0]
    for rank in ranks:
        rank.kill()
    sys.exit("".join(rank.communicate()[1] for rank in ranks) + f"failed: {' '.join(map(str, command))}")
