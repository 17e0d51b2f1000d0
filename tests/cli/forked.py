"""Run the command in a fork of a process that has its imports done, which are most of a run."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from flotil.cli import main

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        __name__,
        "flotil.cli.app",
        "flotil.cli.arguments",
        "flotil.cli.fleet.running",
        "flotil.fleet.api",
        "flotil.kube.transport",
        "flotil.lifecycle.pivot.api",
    ]
)


def run_forked(arguments, stdin, timeout):
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("in", "out", "err")]
        streams[0].write_text(stdin, "utf-8")
        child = _FORKS.Process(target=_child, args=(arguments, dict(os.environ), streams))
        child.start()
        child.join(timeout)
        if child.is_alive():
            child.kill()
            raise subprocess.TimeoutExpired(arguments, timeout)
        said = (stream.read_text("utf-8") for stream in streams[1:])
        return subprocess.CompletedProcess(arguments, child.exitcode, *said)


def _child(arguments, environment, streams):
    os.environ.clear()
    os.environ.update(environment)
    for number, stream in enumerate(streams):
        os.dup2(os.open(stream, os.O_RDWR | os.O_CREAT), number)
    sys.stdin, sys.argv = os.fdopen(0, encoding="utf-8"), ["flotil", *arguments]
    sys.exit(int(main()))
