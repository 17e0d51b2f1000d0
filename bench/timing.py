"""Run a whole process and time it. A process that fails gives no time."""

import os
import resource
import shlex
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

Command = Sequence[str | Path]

_DEADLINE = 900


class BenchError(Exception):
    """A run did not do its work, so no figure can be trusted."""


class Cpu(NamedTuple):
    """Seconds used by the processes that were run and have ended, and by all else."""

    tool: float
    rest: float

    @classmethod
    def so_far(cls) -> "Cpu":
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        user, nice, system, _, _, irq, soft = map(int, Path("/proc/stat").read_text().split()[1:8])
        busy = (user + nice + system + irq + soft) / os.sysconf("SC_CLK_TCK")
        return cls(tool := children.ru_utime + children.ru_stime, busy - tool)

    def until_now(self) -> "Cpu":
        now = self.so_far()
        return Cpu(now.tool - self.tool, now.rest - self.rest)


def run(command: Command, status: int = 0) -> bytes:
    """Return the output of a command that must end with that status."""
    # The user's proxies and kubectl preferences are meant for other clusters.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy") and not name.startswith("KUBE")
    }
    shown = shlex.join(map(str, command))
    try:
        done = subprocess.run(
            command,
            env=environment | {"KUBERC": "off"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_DEADLINE,
        )
    except subprocess.TimeoutExpired:
        raise BenchError(f"{shown} was still running after {_DEADLINE} s") from None
    if done.returncode != status:
        said = done.stderr.decode(errors="replace")[-2000:]
        raise BenchError(f"{shown} ended with status {done.returncode}:\n{said}")
    return done.stdout


def seconds(command: Command, status: int = 0) -> float:
    """Wall-clock time from before the process starts until it has ended."""
    started = time.perf_counter()
    run(command, status)
    return time.perf_counter() - started
