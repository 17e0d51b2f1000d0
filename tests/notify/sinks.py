"""A server on loopback that stands for a destination, and keeps what it is sent."""

import asyncio
import contextlib
import json
from typing import NamedTuple

import pytest
from aiohttp import web

from tests.support import objects
from tests.support.harness import eventually

PRIVATE = "/services/s3cr3t-path"
# This readiness check fails at once where the settings say "bad".
HEALTH = {
    "name": "health",
    "apiVersion": "v1",
    "kind": "ConfigMap",
    "names": ["settings"],
    "cel": {"current": "data.version != 'bad'", "failed": "data.version == 'bad'"},
}


class Received(NamedTuple):
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Sink:
    """`answer` is a status, or "hang". `attempts` has every request, and `taken` those with 2xx."""

    def __init__(self):
        self.answer, self.reply, self.host = 200, {}, ""
        self.attempts, self.taken = [], []
        self.released = asyncio.Event()

    @property
    def url(self):
        return f"http://{self.host}{PRIVATE}"

    def secret(self, name="chat", **more):
        return objects.secret(name, url=self.url, **more)

    @property
    def events(self):
        return [each.json["type"].removeprefix("dev.flotil.") for each in self.taken]

    async def until(self, *events):
        """Wait for that many messages, and return the data of the last."""
        await eventually(lambda: len(self.taken) >= len(events))
        assert self.events == list(events), [each.json["data"]["text"] for each in self.taken]
        return self.taken[-1].json["data"]

    async def handle(self, request):
        received = Received(request.raw_path, request.headers, await request.read())
        self.attempts.append(received)
        if (status := self.answer) == "hang":
            await self.released.wait()
            status = 503 if self.answer == "hang" else self.answer
        self.taken += [received] if status < 300 else []
        return web.Response(status=status, **self.reply)


@contextlib.asynccontextmanager
async def running_sink():
    sink, app = Sink(), web.Application()
    app.router.add_route("*", "/{path:.*}", sink.handle)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        sink.host = f"127.0.0.1:{runner.addresses[0][1]}"
        yield sink
    finally:
        sink.released.set()
        await runner.cleanup()


@pytest.fixture
async def sink():
    async with running_sink() as made:
        yield made


def to(secret="chat", *events, **more):
    """An entry of `notify`."""
    return {"secretRef": {"name": secret}, **({"events": list(events)} if events else {}), **more}


ALL = ("failure", "approval", "rollback", "drift", "recovery", "success")
