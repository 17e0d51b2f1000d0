"""Run a benchmark where the only network is loopback. It needs Linux, but not root.

Argo CD listens on every address, so it runs nowhere else. Unlike its tests, a benchmark gets no PID
namespace, since it reads /proc by process ID.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from bench.timing import BenchError, run

_ROOT = Path(__file__).parents[1]
_UNSHARE = ("unshare", "--map-root-user", "--net")
_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 1  # SIOCGIFFLAGS, SIOCSIFFLAGS and IFF_UP
_REQUEST = struct.Struct("16sH22x")


def run_isolated(arguments: Sequence[str]) -> int:
    """Return the status of `python -m bench ARGUMENTS`, which must call `open_loopback`."""
    try:
        run([*_UNSHARE, "true"])
    except (BenchError, FileNotFoundError) as error:
        raise BenchError(f"this benchmark needs unshare and user namespaces: {error}") from None
    command = [*_UNSHARE, sys.executable, "-m", "bench", *arguments]
    env = {name: text for name, text in os.environ.items() if not name.lower().endswith("_proxy")}
    # In a session of its own, it gets one signal for a Ctrl-C, and so can finish cleaning up.
    with subprocess.Popen(
        command, env=env, cwd=_ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            # The heading has been printed here already.
            print(process.communicate()[0].removeprefix(f"\n## {arguments[0]}\n\n"), end="")
            return process.returncode
        finally:
            process.terminate()
            process.wait()


def open_loopback() -> None:
    """Bring loopback up. Refuse unless this is a new namespace, in which no interface is up."""
    with socket.socket() as any_socket:
        for _, name in socket.if_nameindex():
            reply = fcntl.ioctl(any_socket, _GET_FLAGS, _REQUEST.pack(name.encode(), 0))
            if _REQUEST.unpack(reply)[1] & _UP:
                raise BenchError(f"this is not a new network namespace, because {name} is up")
        fcntl.ioctl(any_socket, _SET_FLAGS, _REQUEST.pack(b"lo", _UP))
