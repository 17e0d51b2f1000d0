"""Play schedules side by side on a sandbox, each in namespaces of its own."""

import asyncio
import contextlib
import itertools
import json
import ssl
from collections import Counter
from unittest import mock

import aiohttp
from aiohttp import web

from flotil.kube import NAMESPACES, Client, Timeouts, load_config, lock
from tests.chaos import runners
from tests.chaos.member import Member, Violation
from tests.chaos.schedule import Schedule
from tests.support import objects
from tests.support.harness import unique
from tests.support.relay import forwarding, hang_up

_NO_TIMEOUT = aiohttp.ClientTimeout()


class Arena:
    """One relay serves every run. A run's server is http://RELAY/LANE/MEMBER."""

    SERVERS = 2

    def __init__(self, sandbox, folder):
        contexts = sandbox.contexts[: self.SERVERS]
        self.sandbox, self.folder = sandbox, folder
        self._configs = [load_config(sandbox.kubeconfig, name) for name in contexts]
        self._relayed = list(self._configs)
        """The credentials that the relay adds to a request for each server."""
        self._numbers = itertools.count()
        self._weather = {}
        self.tally = Counter()
        self.findings = {}
        self.without = None
        """The safeguard that replicas of the controller are to leave out."""
        self.restarts = 0
        """Odd while an API server is being restarted."""

    @contextlib.asynccontextmanager
    async def opened(self):
        async with contextlib.AsyncExitStack() as stack:
            # Only a dead or frozen run's lock is ever waited for.
            stack.enter_context(mock.patch.multiple(lock, EXPIRY=runners.EXPIRY, POLL=0.2))
            self.clients, self._sessions = [], []
            for config in self._configs:
                client = Client(config, timeouts=Timeouts(outage=120))
                self.clients.append(await stack.enter_async_context(client))
                trust = ssl.create_default_context(cadata=config.ca_data.decode())
                connector = aiohttp.TCPConnector(ssl=trust, limit=0)
                session = aiohttp.ClientSession(connector=connector, timeout=_NO_TIMEOUT)
                self._sessions.append(await stack.enter_async_context(session))
            server = web.Server(self._handle, handler_cancellation=True)
            runner = web.ServerRunner(server, shutdown_timeout=0.1)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            self.address = f"http://127.0.0.1:{runner.addresses[0][1]}"
            yield self

    async def _handle(self, request):
        _, lane, member, path = request.raw_path.split("/", 3)
        index = int(member)
        forward = await forwarding(request, self._relayed[index], self._sessions[index], f"/{path}")
        if lane not in self._weather:
            return hang_up(request)
        try:
            return await self._weather[lane].intercept(index, request, forward)
        except (aiohttp.ClientError, ConnectionError):
            return hang_up(request)

    async def play(self, seeds, at_once, *, until_found=False):
        """Fills `findings` with each failing seed's violation and history."""
        seeds = iter(seeds)

        async def player():
            for seed in seeds:
                await self._play(seed)
                if until_found and self.findings:
                    return

        async with asyncio.TaskGroup() as tasks:
            for _ in range(at_once):
                tasks.create_task(player())

    async def _play(self, seed):
        await self.servers_are_up()
        schedule = await self.schedule(seed)
        try:
            await schedule.play()
        except Violation as violation:
            self.findings[seed] = "\n  ".join([str(violation), *schedule.history])
        self.tally["schedule"] += 1
        if not self.tally["schedule"] % 50:
            print(f"{self.tally['schedule']} played, {len(self.findings)} failed", flush=True)

    async def schedule(self, seed):
        members = [
            Member(name, client, unique("chaos"))
            for name, client in zip(("canary", "rest"), self.clients, strict=True)
        ]
        for member in members:
            manifest = objects.namespace(member.namespace)
            await member.client.apply(NAMESPACES, "", member.namespace, manifest, manager="chaos")
        folder = self.folder / members[0].namespace
        folder.mkdir()
        return Schedule(seed, members, _Lanes(self, members, folder), folder, self.tally)

    async def servers_are_up(self):
        while self.restarts % 2:
            await asyncio.sleep(0.2)

    @contextlib.contextmanager
    def lane(self, weather):
        """Gives an address whose requests pass through the weather. Add /INDEX for a server."""
        lane = str(next(self._numbers))
        self._weather[lane] = weather
        try:
            yield f"{self.address}/{lane}"
        finally:
            del self._weather[lane]


def kubeconfig(address, namespaces):
    """A context for each of a lane's servers in turn, given its namespace by its name."""
    config = {"apiVersion": "v1", "kind": "Config", "clusters": [], "contexts": []}
    for index, (name, namespace) in enumerate(namespaces.items()):
        context = {"cluster": name, "namespace": namespace}
        config["clusters"].append({"name": name, "cluster": {"server": f"{address}/{index}"}})
        config["contexts"].append({"name": name, "context": context})
    return config | {"current-context": next(iter(namespaces))}


class _Lanes:
    def __init__(self, arena, members, folder):
        self._arena, self._members, self._folder = arena, members, folder
        self.servers_are_up = arena.servers_are_up

    @property
    def restarts(self):
        return self._arena.restarts

    @contextlib.contextmanager
    def open(self, weather):
        with self._arena.lane(weather) as address:
            lane = address.rpartition("/")[2]
            names = [member.name for member in self._members]
            config = kubeconfig(address, {each.name: each.namespace for each in self._members})
            (self._folder / f"{lane}.kubeconfig").write_text(json.dumps(config))
            clusters = [{"name": name, "kubeconfig": f"{lane}.kubeconfig"} for name in names]
            fleet = {"apiVersion": "flotil.dev/v1alpha1", "kind": "Fleet"}
            fleet |= {"metadata": {"name": "chaos"}, "spec": {"clusters": clusters}}
            file = self._folder / f"fleet-{lane}.yaml"
            file.write_text(json.dumps(fleet))
            yield file
