"""Run the manager as the one job of a process."""

import asyncio
import asyncio.sslproto
import contextlib
import gc
import logging
import resource
import signal

from flotil.controller.manager import Manager
from flotil.controller.settings import Settings
from flotil.kube import Config

_log = logging.getLogger(__name__)

_MOST_FILES = 65536
_READ_BYTES = 4096


def run_until_stopped(config: Config, settings: Settings) -> None:
    """Returns once a signal has come and the work is handed over."""
    _make_room_for_watches()
    asyncio.run(_run(Manager(config, settings)))


async def _run(manager: Manager) -> None:
    task = asyncio.create_task(manager.run())

    def stop() -> None:
        if not task.cancelling():  # A second cancellation would cut the hand-over short.
            _log.info("stopping")
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    with contextlib.suppress(asyncio.CancelledError):
        await task


def _make_room_for_watches() -> None:
    """Each watch is a TLS connection, and a large fleet has thousands."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    with contextlib.suppress(ValueError):  # macOS has a lower limit than it admits to.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    # asyncio gives each a read buffer of 256 KiB, and has no other way to say otherwise. OpenSSL's
    # buffer grows to the largest read too, and never shrinks.
    asyncio.sslproto.SSLProtocol.max_size = _READ_BYTES
    gc.set_threshold(10_000)
