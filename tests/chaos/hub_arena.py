"""A hub whose replicas are killed, frozen, stopped and added while many schedules share them."""

import asyncio
import contextlib
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

from flotil.controller.install import NAMESPACE
from flotil.controller.runtime.sharding import LABEL, LEASES
from flotil.kube import load_config
from tests.chaos import runners
from tests.chaos.arena import Arena
from tests.chaos.hub_schedule import PLANTED, HubSchedule
from tests.chaos.member import Violation, check_for_secrets
from tests.chaos.weather import Weather
from tests.controller.world import World
from tests.support import objects, servers
from tests.support.harness import Kube, unique
from tests.support.hub import install_hub

UPSETS = {"SIGKILL": 3, "frozen": 3, "SIGTERM": 1, "joins": 1, "loses its watches": 2}
_RATE = 0.03
_MAX_REPLICAS = 3


class HubArena(Arena):
    """The first server is the hub, which the replicas reach under the shipped RBAC."""

    SERVERS = 3
    lease = 6
    """In seconds. On a busy machine, several replicas need longer ones."""

    @contextlib.asynccontextmanager
    async def opened(self):
        self._account = install_hub(self.sandbox, self.folder)
        self._relayed[0] = load_config(self._account)
        self._replicas, self._writes, self._wrote = [], 0, asyncio.Event()
        self.complaints = []
        """What the replicas did wrong. The next schedule to be checked reports it."""
        repositories = servers.repositories_in(self.folder / "git")
        async with super().opened():
            self._kubes = [Kube(client, self.sandbox, "default") for client in self.clients]
            for kube in self._kubes:
                await kube.address(objects.namespace("any"))
            with servers.https_server(self.folder / "tls", repositories) as self.git:
                yield self

    async def play(self, seeds, at_once, *, until_found=False):
        try:
            await self._add_replica()
            async with asyncio.TaskGroup() as tasks:
                upsetting = tasks.create_task(self._upset(random.Random(seeds[0]), at_once))
                await super().play(seeds, at_once, until_found=until_found)
                upsetting.cancel()
        finally:
            for replica in self._replicas:
                await replica.end(signal.SIGKILL)
            leases = f"/apis/{LEASES.api_version}/namespaces/{NAMESPACE}/leases"
            await self.clients[0].request("DELETE", leases, query={"labelSelector": LABEL})
        if self.complaints:
            self.findings.setdefault(seeds[-1], self.complaints[0])

    async def schedule(self, seed):
        namespace, admins = unique("chaos"), []
        for kube in self._kubes:
            admins.append(Kube(kube.client, self.sandbox, namespace))
            admins[-1]._discovery = kube._discovery
            await admins[-1].create(objects.namespace(namespace))
        return HubSchedule(seed, World(self.sandbox, self._account, *admins), self)

    def count_write(self):
        self._writes += 1
        self._wrote.set()

    def listen(self, said):
        try:
            check_for_secrets(said, [PLANTED])
        except Violation as violation:
            self.complaints.append(str(violation))

    async def _upset(self, chance, at_once):
        """Writes to members set the pace, so each upset comes in the middle of some run."""
        while True:
            due = self._writes + chance.randint(4, 16) * at_once
            while self._writes < due:
                self._wrote.clear()
                await self._wrote.wait()
            (upset,) = chance.choices(list(UPSETS), list(UPSETS.values()))
            replica = self._replicas[int(chance.random() * len(self._replicas))]
            if upset == "joins" and len(self._replicas) == _MAX_REPLICAS:
                upset = "SIGTERM"
            self.tally[f"replica {upset}"] += 1
            if upset == "loses its watches":
                replica.weather.break_watches()
            elif upset == "frozen":
                # Some wake within their Lease, and some after another has taken their locks.
                await replica.freeze(chance.uniform(0.3, 3) * self.lease)
            elif upset != "joins":
                await replica.end(getattr(signal, upset))
                self._replicas.remove(replica)
            if upset == "joins" or len(self._replicas) < chance.choice((1, 2, 2)):
                await self._add_replica()

    async def _add_replica(self):
        async def before_write(request, _):
            self.listen(await request.text())  # So a status that lasts a moment is seen too.

        seed = f"replica {self.tally['replica started']}"
        self.tally["replica started"] += 1
        self._replicas.append(_Replica(self, Weather(seed, _RATE, self.tally, before_write)))
        await self._replicas[-1].start()


class _Replica:
    def __init__(self, arena, weather):
        self._arena, self.weather = arena, weather
        self._lane = contextlib.ExitStack()
        self._started, self._is_ending = asyncio.Event(), False
        self._process = None

    async def start(self):
        arena = self._arena
        address = self._lane.enter_context(arena.lane(self.weather))
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tests.chaos.replica", f"{address}/0", arena.git.host),
            *filter(None, [str(arena.lease), arena.without]),
            cwd=Path(__file__).parents[2],
            env=os.environ | {"FLOTIL_CACHE_DIR": str(arena.folder / unique("cache"))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            limit=2**24,
        )
        self._reading = asyncio.create_task(self._read())
        await self._started.wait()
        assert self._process.returncode is None, arena.complaints

    async def _read(self):
        line = ""
        with (self._arena.folder / f"replica-{self._process.pid}.log").open("w", 1) as log:
            async for data in self._process.stdout:
                log.write(line := data.decode())
                self._arena.listen(line)
                if '"level": "error"' in line:
                    self._arena.complaints.append(f"crashed: {line}")
                if '"started, with' in line:
                    self._started.set()
        status = await self._process.wait()
        if not self._is_ending or status not in (0, -signal.SIGKILL):
            self._arena.complaints.append(f"crashed: a replica ended with {status}: {line}")
        self._started.set()

    async def freeze(self, seconds):
        runners.send(self._process, signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            runners.send(self._process, signal.SIGCONT)

    async def end(self, number):
        self._is_ending = True
        if self._process:
            runners.send(self._process, number)
            await asyncio.shield(self._reading)
        self._lane.close()
