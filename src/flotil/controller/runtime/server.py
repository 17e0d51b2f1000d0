"""Serve the controller's probes and metrics, over plain HTTP and with no authentication.

It runs on the controller's own event loop, so a loop that is stuck fails `/healthz`.
"""

import contextlib
import re
from collections.abc import AsyncIterator, Callable
from typing import Any

from aiohttp import web
from prometheus_client import generate_latest

from flotil.controller.runtime.metrics import Metrics
from flotil.errors import InputError

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([-.A-Za-z0-9]*)):([0-9]{1,5})")
_METRICS_HEADERS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


def serve(
    listen: str, why_not_ready: Callable[[], str | None], metrics: Metrics
) -> contextlib.AbstractAsyncContextManager[str]:
    """Serve while the context is open, and yield the HOST:PORT that was bound."""

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        reason = why_not_ready()
        return web.Response(status=503 if reason else 200, text=f"{reason or 'ok'}\n")

    async def page(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(metrics.registry), headers=_METRICS_HEADERS)

    app = web.Application()
    for path, handler in {"/healthz": healthz, "/readyz": readyz, "/metrics": page}.items():
        app.router.add_get(path, handler)
    return listening(app, listen, "--listen")


@contextlib.asynccontextmanager
async def listening(
    app: web.Application, listen: str, flag: str, **options: Any
) -> AsyncIterator[str]:
    """Serve an application at the address that `flag` gave, and yield the one that was bound."""
    host, port = parse_address(listen, flag)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, **options)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host or None, port).start()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"cannot listen on {listen}: {getattr(error, 'strerror', None) or 'bad host name'}",
                remedy=f"Give {flag} another address. Port 0 takes any that is free.",
            ) from None
        host, port = runner.addresses[0][:2]
        yield f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    finally:
        await runner.cleanup()


def parse_address(listen: str, flag: str = "--listen") -> tuple[str, int]:
    """Split HOST:PORT. An empty host stands for every interface."""
    match = _ADDRESS.fullmatch(listen)
    if not match or int(match[3]) > 65535:
        raise InputError(
            f"{flag} {listen!r} is not an address",
            remedy="Write HOST:PORT, as in 127.0.0.1:8080, or :8080 for every interface.",
        )
    return match[1] or match[2], int(match[3])
