"""A job of rank.c's ranks in the lab, and what they print."""

import os
import select
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import lab

PATIENCE_S = 40
POLL_S = 0.02


def program() -> Path:
    return lab.c_program("rank")


class Job:
    """Its ranks share one stdin and one stdout. They run for the length of a `with` block."""

    def __init__(
        self, sockets: str, hosts: int, ranks_each: int, *words: object, executable: Path | None = None
    ) -> None:
        self.size = hosts * ranks_each
        self.ranks: list[subprocess.Popen] = []
        self.heard: dict[str, dict[int, list[float]]] = defaultdict(dict)
        self.unfinished_line = b""
        command, name = [str(word) for word in (executable or program(), *words)], f"job{time.monotonic_ns()}"
        stdin, self.input = os.pipe()
        self.output, stdout = os.pipe()
        for rank in range(self.size):
            host = rank // ranks_each + 1
            env = os.environ | lab.identity(name, rank, self.size, host, sockets)
            self.ranks.append(subprocess.Popen(lab.in_network(host) + command, env=env, stdin=stdin, stdout=stdout))
        os.close(stdin)
        os.close(stdout)

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.input)
        deadline = time.monotonic() + 2
        for rank in self.ranks:
            try:
                rank.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                rank.kill()
                rank.wait()
        os.close(self.output)

    def release(self) -> None:
        """Let ranks that wait for a byte go on."""
        os.write(self.input, bytes(self.size))

    def hear(
        self, word: str, ranks: Iterable[int] | None = None, meanwhile: Callable[[], None] = lambda: None
    ) -> list[list[float]]:
        """The numbers that each of `ranks` (default: all) prints after `word`."""
        wanted = list(range(self.size) if ranks is None else ranks)
        deadline = time.monotonic() + PATIENCE_S
        while missing := [rank for rank in wanted if rank not in self.heard[word]]:
            if time.monotonic() > deadline or self.ranks[missing[0]].poll() is not None:
                sys.exit(f"ranks {missing} ended, or did not say `{word}` within {PATIENCE_S} s")
            if select.select([self.output], [], [], POLL_S)[0]:
                *lines, self.unfinished_line = (self.unfinished_line + os.read(self.output, 1 << 16)).split(b"\n")
                for said, rank, *numbers in (line.decode().split() for line in lines):
                    self.heard[said][int(rank)] = [float(number) for number in numbers]
            meanwhile()
        return [self.heard[word][rank] for rank in wanted]
