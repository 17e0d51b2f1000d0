"""A hub with many small Bundles on two members, and the means to disturb and observe it.

Each Bundle has ten objects of four kinds, in a namespace of its own. It needs Linux.
"""

import asyncio
import base64
import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

import flotil
from bench import hub, relay, workloads
from bench.relay import HOST
from bench.timing import BenchError
from flotil.controller.bundle.resources import BUNDLES
from flotil.controller.install import NAMESPACE, access, hub_bundle
from flotil.kube import CONFIG_MAPS, SECRETS, Client, Listing, Reflector, load_config
from flotil.manifests import Json, dig
from flotil.sandbox import Sandbox
from flotil.util.tasks import for_each

MEMBERS = ("one", "two")
OBJECTS = 10

_PATIENCE = 900


class BusyHub:
    """Open it with `opened`. The controller reaches the member `two` through a relay."""

    def __init__(self, sandbox: Sandbox, folder: Path) -> None:
        self.sandbox, self.folder = sandbox, folder
        self.objects = workloads.small_objects(OBJECTS, folder).objects
        self.config_maps = [each for each in self.objects if each["kind"] == CONFIG_MAPS.kind]
        self.ready: set[str] = set()
        """The Bundles that are ready at their latest spec."""
        self.pid = self._port = self._relay = 0
        self._configs = [load_config(sandbox.kubeconfig, name) for name in sandbox.contexts]
        self._hub, *members = map(Client, self._configs)
        self.members = dict(zip(MEMBERS, members, strict=True))

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator["BusyHub"]:
        async with contextlib.AsyncExitStack() as stack:
            for client in (self._hub, *self.members.values()):
                await stack.enter_async_context(client)
            async with flotil.connect(kubeconfig=self.sandbox.kubeconfig) as cluster:
                await flotil.apply(hub_bundle(NAMESPACE, *access(NAMESPACE)), cluster)
            far = urlsplit(self._configs[2].server).port or 0
            self._relay, port = stack.enter_context(_stoppable_relay(far))
            await self._register(1, self._configs[1].server)
            await self._register(2, f"https://{HOST}:{port}")
            text = "\n---\n".join(map(json.dumps, self.objects))
            source = {"metadata": {"name": "app"}, "data": {"all.yaml": text}}
            await self._hub.create(CONFIG_MAPS, hub.HOME, source)
            reflector = Reflector(
                self._hub, BUNDLES, on_list=self._listed, on_event=lambda e: self._saw(e.object)
            )
            stack.callback(asyncio.create_task(reflector.run()).cancel)
            yield self

    @contextlib.contextmanager
    def controller(self) -> Iterator[None]:
        with socket.create_server((HOST, 0)) as listener:
            self._port = listener.getsockname()[1]
        with hub.controller(self.sandbox, self.folder, f"--listen={HOST}:{self._port}") as self.pid:
            yield

    async def create(self, prefix: str, count: int, *clusters: str) -> list[str]:
        """Create Bundles for these members, or for both."""
        names = [f"{prefix}-{number:04}" for number in range(count)]

        async def create(name: str) -> None:
            spec = {
                "sources": [{"configMap": {"name": "app"}}],
                "clusters": {"names": clusters or MEMBERS},
                "namespace": name,
                "createNamespace": True,
            }
            kind = {"apiVersion": BUNDLES.api_version, "kind": BUNDLES.kind}
            body = kind | {"metadata": {"name": name}, "spec": spec}
            await self._hub.create(BUNDLES, hub.HOME, body, metadata_only=True)

        await for_each(names, create, 8)
        return names

    async def until_ready(self, names: list[str]) -> None:
        await until(lambda: self.ready.issuperset(names), "the Bundles did not become ready")

    async def until_idle(self) -> None:
        """Wait until the controller has used almost no CPU for a second."""
        before = -1.0
        while (now := self.cpu_seconds()) - before > 0.03:
            before = now
            await asyncio.sleep(1)

    async def edit(self, member: str, bundle: str, manifest: Json) -> None:
        edit = {"data": dict.fromkeys(manifest["data"], "edited")}
        address = CONFIG_MAPS, bundle, manifest["metadata"]["name"]
        await self.members[member].patch(*address, edit, manager="kubectl-edit")

    async def until_repaired(self, member: str, bundle: str, manifest: Json) -> None:
        selector = f"metadata.name={manifest['metadata']['name']}"
        news = self.members[member].watch(CONFIG_MAPS, bundle, fields=selector)
        try:
            async with asyncio.timeout(_PATIENCE), contextlib.aclosing(news):
                async for item in news:
                    found = item.items if isinstance(item, Listing) else [item.object]
                    if any(each.get("data") == manifest["data"] for each in found):
                        return
        except TimeoutError:
            raise BenchError(f"the drift in {bundle} was not repaired") from None

    def frozen(self) -> contextlib.AbstractContextManager[None]:
        """Make `two` accept connections and answer nothing, as a stopped server does."""
        return stopped(self._relay)

    def requests(self) -> Callable[[], list[tuple[str, Json]]]:
        """Return a function for the members' audit events from now on, with each one's member."""
        logs = dict(
            zip(MEMBERS, map(self.sandbox.audit_log, self.sandbox.contexts[1:]), strict=True)
        )
        starts = {member: log.stat().st_size for member, log in logs.items()}
        return lambda: [
            (member, json.loads(line))
            for member, log in logs.items()
            for line in log.read_bytes()[starts[member] :].split(b"\n")[:-1]
        ]

    def metric(self, name: str) -> float:
        connection = http.client.HTTPConnection(HOST, self._port, timeout=_PATIENCE)
        with contextlib.closing(connection):
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        page = "".join(f"{line}\n" for line in lines if line.startswith(name))
        families = text_string_to_metric_families(page)
        return sum(sample.value for family in families for sample in family.samples)

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    async def _register(self, index: int, server: str) -> None:
        config, name = self._configs[index], MEMBERS[index - 1]
        authority = {"caData": base64.b64encode(config.ca_data or b"").decode()}
        login = json.dumps({"bearerToken": config.token, "tlsClientConfig": authority})
        meta = {"name": name, "labels": {"argocd.argoproj.io/secret-type": "cluster"}}
        secret = {"metadata": meta, "stringData": {"name": name, "server": server, "config": login}}
        await self._hub.create(SECRETS, hub.HOME, secret)

    def _listed(self, listing: Listing) -> None:
        for bundle in listing.items:
            self._saw(bundle)

    def _saw(self, bundle: Json) -> None:
        meta, conditions = bundle["metadata"], dig(bundle, "status", "conditions") or [{}]
        state = conditions[0].get("status"), conditions[0].get("observedGeneration")
        if state == ("True", meta["generation"]):
            self.ready.add(meta["name"])
        else:
            self.ready.discard(meta["name"])


@contextlib.contextmanager
def _stoppable_relay(server_port: int) -> Iterator[tuple[int, int]]:
    """Yield the process ID and the port of a relay that adds no delay."""
    command = [sys.executable, "-I", relay.__file__, str(server_port), "0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        try:
            yield process.pid, int(process.stdout.readline())
        finally:
            process.kill()


@contextlib.contextmanager
def stopped(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


async def until(holds: Callable[[], object], failure: str) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not holds():
        if time.monotonic() > deadline:
            raise BenchError(failure)
        await asyncio.sleep(0.05)
