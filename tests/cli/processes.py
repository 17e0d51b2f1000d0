"""Run the real `flotil` process, on pipes or on a pseudo-terminal."""

import contextlib
import json
import os
import pty
import select
import subprocess
import sys
import termios

from tests.cli.forked import run_forked

FLOTIL = [sys.executable, "-m", "flotil"]
PROCESS_TIMEOUT = 90


def run(*args, stdin="", env=None):
    if env is None:
        return run_forked(list(map(str, args)), stdin, PROCESS_TIMEOUT)
    return run_unforked(*args, stdin=stdin, env=env)


def run_unforked(*args, stdin="", env=None):
    return subprocess.run(
        [*FLOTIL, *map(str, args)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        env=os.environ | (env or {}),
        timeout=PROCESS_TIMEOUT,
    )


def document(*args, status=0, **options):
    done = run(*args, "-o", "json", **options)
    found = json.loads(done.stdout)
    assert done.returncode == found["exitStatus"] == status, done.stderr
    return found


def apply(shop, *names, **data):
    done = run("apply", *shop, "-f", "-", stdin=config_maps(*names, **data))
    assert done.returncode == 0, done.stderr
    return done


@contextlib.contextmanager
def started(*args, **options):
    options = {"stdin": subprocess.DEVNULL, "stdout": -1, "stderr": -1, "bufsize": 0} | options
    with subprocess.Popen([*FLOTIL, *map(str, args)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def on_terminal(*args):
    """The process, and the keyboard and screen side of its 80-column terminal."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    with (
        os.fdopen(ours, "r+b", buffering=0) as screen,
        started(*args, stdin=theirs, stdout=theirs, stderr=theirs) as process,
    ):
        os.close(theirs)
        yield process, screen


def read_until(stream, wanted=None, timeout=PROCESS_TIMEOUT):
    """Read until the text appears or, without one, to the end."""
    seen = b""
    while wanted is None or wanted.encode() not in seen:
        assert select.select([stream], [], [], timeout)[0], f"no more output after {seen!r}"
        try:
            chunk = os.read(stream.fileno(), 65536)
        except OSError:  # how a terminal ends on Linux
            chunk = b""
        if not chunk:
            assert wanted is None, f"{wanted!r} is not in {seen!r}"
            break
        seen += chunk
    return seen.decode()


def config_maps(*names, **data):
    objects = (
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}
        for name in names
    )
    return "\n---\n".join(map(json.dumps, objects))
