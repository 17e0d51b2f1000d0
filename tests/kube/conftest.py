import asyncio
import contextlib
import os
import socket

import pytest

from flotil.kube import kubeconfig
from tests.kube.certificates import server_context
from tests.kube.mocks import Mock


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test sees this machine's kubeconfig, service account, proxies or DNS."""
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(("KUBECONFIG", "KUBERNETES", "POD_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", tmp_path / "serviceaccount")
    resolve = socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        if host != "127.0.0.1":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)


@pytest.fixture
async def serve(tmp_path):
    """Start a `Mock`. `tls` is True or a server's context."""
    mocks = []

    async def start(*script, default=lambda _: {}, tls=None):
        mocks.append(Mock(script, default, bool(tls)))
        await mocks[-1].start(server_context(tmp_path) if tls is True else tls)
        return mocks[-1]

    yield start
    for mock in mocks:
        await mock.stop()


@pytest.fixture
async def listen():
    """Start a TCP server from a coroutine of (reader, writer), and give its port."""
    servers, tasks = [], []

    async def start(handler, tls=None):
        async def handle(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
                await handler(reader, writer)

        def accept(reader, writer):
            tasks.append(asyncio.create_task(handle(reader, writer)))

        servers.append(await asyncio.start_server(accept, "127.0.0.1", 0, ssl=tls))
        return servers[-1].sockets[0].getsockname()[1]

    yield start
    for server in servers:
        server.close()
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.fixture
def closed_port():
    """A port of our own that refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]
