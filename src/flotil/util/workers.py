"""Call a function in a worker process, which ends if the call passes a limit on memory or CPU time.

Arguments and results are pickled, and pass through a private socket. Only Linux enforces the limit
on memory. A worker serves further calls until it has been idle for a while.
"""

import asyncio
import atexit
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from flotil.errors import FlotilError
from flotil.util.slots import slot

T = TypeVar("T")

_AT_ONCE = 2
_IDLE_SECONDS = 120.0
_HEADER = 8


class Limits(NamedTuple):
    mebibytes: int
    seconds: float
    """It is CPU time, so a busy machine makes no call fail."""


class LimitError(FlotilError):
    """A call was stopped. The message completes a sentence that begins with its subject."""


class _Worker:
    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(False)
        self.idle_since = 0.0
        # It needs no credential of this process, and what it prints may quote its input.
        kept = {k: v for k, v in os.environ.items() if k.startswith(("PYTHON", "LD_", "DYLD_"))}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                env={**kept, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    async def exchange(self, request: bytes) -> bytes | None:
        """Return the reply, or None if the worker has ended."""
        loop, data = asyncio.get_running_loop(), bytearray()
        with suppress(ConnectionError):
            await loop.sock_sendall(self.socket, _framed(request))
            while chunk := await loop.sock_recv(self.socket, 1 << 16):
                data += chunk
                if len(data) == _HEADER + int.from_bytes(data[:_HEADER]):
                    return bytes(data[_HEADER:])
        return None

    def end(self) -> int:
        self.socket.close()
        self.process.kill()
        return self.process.wait()


_idle: list[_Worker] = []


async def call(function: Callable[[], T], limits: Limits, tenant: str, *, reuse: bool = True) -> T:
    """Return what the function returns, or raise what it raises, or else LimitError.

    Without `reuse` the worker ends after the call, which gives its memory back.
    """
    async with slot("worker", tenant, _AT_ONCE):
        worker, reply = _take_worker(), None
        try:
            reply = await worker.exchange(pickle.dumps((function, limits)))
        finally:
            if reply is not None and reuse:
                worker.idle_since = time.monotonic()
                _idle.append(worker)
            else:
                status = worker.end()
    if reply is None:
        if status == -signal.SIGPROF:
            raise LimitError(f"takes more than the limit of {limits.seconds:g} s of CPU time")
        if status in (os.EX_OSERR, -signal.SIGABRT):  # C++ code aborts when it gets no memory.
            raise LimitError(f"needs more than the limit of {limits.mebibytes} MiB of memory")
        raise LimitError(f"ended its worker process, with status {status}", retryable=True)
    result: T
    result, error = pickle.loads(reply)
    if error:
        raise error
    return result


def _take_worker() -> _Worker:
    while _idle:
        worker = _idle.pop()
        # The margin keeps a worker from leaving just as it is given a call.
        is_fresh = time.monotonic() - worker.idle_since < _IDLE_SECONDS / 2
        if is_fresh and worker.process.poll() is None:
            return worker
        worker.end()
    return _Worker()


@atexit.register
def _end_idle_workers() -> None:
    while _idle:
        _idle.pop().end()


def _framed(data: bytes) -> bytes:
    return len(data).to_bytes(_HEADER) + data


def _answer(request: bytes) -> bytes:
    function, limits = pickle.loads(request)
    with suppress(ValueError):  # The process has a lower limit already.
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (limits.mebibytes << 20, hard))
    signal.setitimer(signal.ITIMER_PROF, limits.seconds)
    reply: tuple[Any, Exception | None]
    try:
        reply = function(), None
    except MemoryError:
        os._exit(os.EX_OSERR)
    except Exception as error:
        reply = None, error
    signal.setitimer(signal.ITIMER_PROF, 0)
    return pickle.dumps(reply)


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold its input.
    with socket.socket(fileno=0) as parent, parent.makefile("rb") as stream:
        parent.settimeout(_IDLE_SECONDS)
        while header := stream.read(_HEADER):
            parent.sendall(_framed(_answer(stream.read(int.from_bytes(header)))))


if __name__ == "__main__":
    _serve()
