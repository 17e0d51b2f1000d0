"""Judge what a hub's Bundles share, and whether a large or bad one is felt by any other.

Each part has a new hub, member and controller, and judges itself. Memory is the controller's
together with the programs that it has started, unless a row says otherwise. It needs Linux.
"""

import asyncio
import contextlib
import http.client
import json
import os
import random
import socket
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias
from unittest import mock

import yaml

import flotil
from bench import hub, report
from bench.options import parser_for
from bench.relay import HOST
from bench.source_host import SourceHost, package
from bench.timing import BenchError
from flotil.controller.bundle.resources import BUNDLES, TARGETS
from flotil.controller.install import NAMESPACE, access, hub_bundle
from flotil.controller.project.resources import PROJECTS
from flotil.kube import CONFIG_MAPS, SECRETS, Client, Resource, load_config
from flotil.manifests import Json, dig
from flotil.sandbox import Sandbox, find_program, running
from flotil.sources.process_usage import usage_of
from flotil.util.tasks import task_group

SHARERS, APPS, INTERVAL = 30, 100, 8
_BYSTANDER_OBJECTS = 40
_MB = 1 << 20
_PATIENCE = 900
_WRITES = {"create", "update", "patch", "delete", "deletecollection"}


class Row(NamedTuple):
    what: str
    found: float
    most: float | None = None
    """A row without a limit is only reported."""


class Rig:
    """A hub, its one member, a source host and the controller."""

    def __init__(self, sandbox: Sandbox, folder: Path) -> None:
        self.sandbox, self.folder, self.host = sandbox, folder, SourceHost(folder / "git")
        self._configs = [load_config(sandbox.kubeconfig, name) for name in sandbox.contexts]
        self.hub, self.member = map(Client, self._configs)
        self.pid = self._port = 0
        self.peak = 0.0

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator["Rig"]:
        async with contextlib.AsyncExitStack() as stack:
            for client in (self.hub, self.member):
                await stack.enter_async_context(client)
            async with flotil.connect(kubeconfig=self.sandbox.kubeconfig) as cluster:
                await flotil.apply(hub_bundle(NAMESPACE, *access(NAMESPACE)), cluster)
            await self.hub.create(SECRETS, hub.HOME, hub._registration("one", self._configs[1]))
            stack.enter_context(self.host.serving())
            with socket.create_server((HOST, 0)) as listener:
                self._port = listener.getsockname()[1]
            flags = f"--listen={HOST}:{self._port}", f"--allow-host={self.host.address}"
            self.pid = stack.enter_context(hub.controller(self.sandbox, self.folder, *flags))
            await _until(lambda: self.get("/readyz"), "the controller did not start")
            stack.callback(asyncio.create_task(self._sample_memory()).cancel)
            yield self

    async def create(self, resource: Resource, name: str, **spec: object) -> None:
        if resource is BUNDLES:
            spec = {"clusters": {"selector": {}}, "namespace": "default", **spec}
        await self.hub.create(resource, hub.HOME, _document(resource.kind, name, **spec))

    async def statuses(self, resource: Resource = BUNDLES) -> dict[str, Json]:
        """Return each status with its first condition's fields, if it is of the latest spec."""
        found = {}
        for item in (await self.hub.list(resource, hub.HOME)).items:
            status, meta = item.get("status", {}), item["metadata"]
            is_observed = status.get("observedGeneration") == meta["generation"]
            found[meta["name"]] = status | status.get("conditions", [{}])[0] if is_observed else {}
        return found

    async def until_ready(self, count: int, commit: str = "") -> None:
        async def are_ready() -> bool:
            statuses = (await self.statuses()).values()
            ready = [s for s in statuses if s.get("reason") == "Ready"]
            return sum(commit in ("", each.get("commit")) for each in ready) >= count

        await _until(are_ready, "the Bundles did not become ready")

    async def until_idle(self) -> None:
        before = -1.0
        while (now := self.cpu()) - before > 0.1:
            before = now
            await asyncio.sleep(1)

    def requests(self, cluster: int) -> Callable[[], tuple[int, int]]:
        """Return a function that counts the controller's reads and writes there from now on."""
        log = self.sandbox.audit_log(self.sandbox.contexts[cluster])
        start = log.stat().st_size

        def count() -> tuple[int, int]:
            verbs = [
                event["verb"]
                for event in map(json.loads, log.read_bytes()[start:].split(b"\n")[:-1])
                if event.get("userAgent", "").startswith("flotil/")
                and dig(event, "objectRef", "resource") not in (None, "leases")
                and (cluster or NAMESPACE in event["user"]["username"])
            ]
            return sum(each in ("get", "list") for each in verbs), sum(v in _WRITES for v in verbs)

        return count

    async def get(self, path: str) -> str:
        """Return a page of the controller, or "" if it does not answer with 200."""

        def get() -> str:
            connection = http.client.HTTPConnection(HOST, self._port, timeout=_PATIENCE)
            with contextlib.closing(connection), contextlib.suppress(ConnectionError):
                connection.request("GET", path)
                reply = connection.getresponse()
                return (reply.read().decode() or " ") if reply.status == 200 else ""
            return ""

        return await asyncio.to_thread(get)

    def cpu(self) -> float:
        return usage_of(self.pid)[1]

    def megabytes(self, field: str = "VmRSS") -> float:
        """Return a figure of the controller's own process."""
        return (
            int(Path(f"/proc/{self.pid}/status").read_text().split(f"{field}:")[1].split()[0])
            / 1024
        )

    async def _sample_memory(self) -> None:
        while True:
            together = usage_of(self.pid)[0] / _MB + self.megabytes("RssFile")
            self.peak = max(self.peak, together, self.megabytes("VmHWM"))
            await asyncio.sleep(0.05)

    @contextlib.asynccontextmanager
    async def bystander(self) -> AsyncIterator[list[Row]]:
        """Keep editing a small Bundle's object and asking /healthz. The rows come at the end."""
        self.host.commit({"small/all.yaml": _config_maps("small", _BYSTANDER_OBJECTS)})
        await self.create(BUNDLES, "small", sources=[self.source("small")])
        await self.until_ready(1)
        await self.until_idle()
        rows, health, repairs, followers = list[Row](), [0.0], [0.0], [0]

        async def probe() -> None:
            while True:
                started = time.monotonic()
                if not await self.get("/healthz"):
                    raise BenchError("/healthz failed")
                health.append(time.monotonic() - started)
                if len(health) % 5 == 0:
                    followers[0] += "flotil_leader 1" not in await self.get("/metrics")
                await asyncio.sleep(0.1)

        async def edit(address: tuple[Resource, str, str]) -> None:
            async def is_repaired() -> bool:
                return bool(dig(await self.member.get(*address), "data", "value") == "1")

            started = time.monotonic()
            await self.member.patch(*address, {"data": {"value": "2"}}, manager="kubectl-edit")
            await _until(is_repaired, "the drift was not repaired", 0.05)
            repairs.append(time.monotonic() - started)

        async def keep_editing() -> None:
            for number in range(_BYSTANDER_OBJECTS):  # Repairs of one object are slowed down.
                await asyncio.sleep(1.5)
                await edit((CONFIG_MAPS, "default", f"small-{number}"))

        async with task_group() as tasks:
            running = tasks.create_task(probe()), tasks.create_task(keep_editing())
            yield rows
            await _until(lambda: asyncio.sleep(0, len(repairs) > 1), "nothing was repaired")
            for task in running:
                task.cancel()
        rows += [
            Row(f"Slowest of {len(health) - 1} answers of /healthz (s)", max(health), 1),
            Row(f"Slowest of {len(repairs) - 1} repairs of another Bundle (s)", max(repairs), 2),
            Row("Times seen without the leader's Lease", followers[0], 0),
        ]

    def source(self, path: str, **more: object) -> Json:
        return {"git": {"url": self.host.git_url, "branch": "main", "path": path}, **more}


Part: TypeAlias = Callable[[Rig], Awaitable[list[Row]]]


async def repository(rig: Rig) -> list[Row]:
    """30 Bundles in one 50 MB repository, and a commit to its README"""
    files = {f"{name}/all.yaml": _config_maps(name, 3) for name in _names(SHARERS)}
    rig.host.commit({**files, **_ballast()})
    for name in _names(SHARERS):
        await rig.create(BUNDLES, name, sources=[rig.source(name)], interval=f"{INTERVAL}s")
    # The interval also checks each member, so its reads are not the commit's doing.
    return await _after_commit(rig, SHARERS, {"README.md": "New"}, hub_writes=SHARERS)


async def project(rig: Rig) -> list[Row]:
    """A Project of 30 charts in one 50 MB repository, and a commit to its README"""
    chart = {f"chart/{path}": text for path, text in _chart("app").items()}
    rig.host.commit({**_project(SHARERS, {"helm": {"chart": "chart"}}), **chart, **_ballast()})
    await rig.create(
        PROJECTS, "platform", source={"git": {"url": rig.host.git_url}}, interval=f"{INTERVAL}s"
    )
    files = {"README.md": "New"}
    return await _after_commit(rig, SHARERS, files, hub_writes=2 * SHARERS + 15, member_reads=0)


async def app(rig: Rig) -> list[Row]:
    """A Project of 100 apps with 10 objects each, and a commit to one of them"""
    files = {f"{name}/all.yaml": _config_maps(name, 10) for name in _names(APPS)}
    rig.host.commit({**_project(APPS), **files})
    await rig.create(
        PROJECTS, "platform", source={"git": {"url": rig.host.git_url}}, interval=f"{INTERVAL}s"
    )
    changed = {"app-0/all.yaml": _config_maps("app-0", 10).replace('"1"', '"2"', 1)}
    limits = {"hub_writes": 2 * APPS + 40, "member_reads": 30, "member_writes": 10}
    return await _after_commit(rig, APPS, changed, deployed=1, **limits)


async def _after_commit(
    rig: Rig,
    count: int,
    files: dict[str, str],
    *,
    hub_writes: int,
    member_reads: int | None = None,
    member_writes: int = 0,
    deployed: int = 0,
) -> list[Row]:
    await rig.until_ready(count)
    await rig.until_idle()
    first, before, cpu = rig.host.asked["fetch"], await rig.statuses(TARGETS), rig.cpu()
    on_hub, on_member = rig.requests(0), rig.requests(1)
    await rig.until_ready(count, commit := rig.host.commit(files))
    await rig.until_idle()
    cpu, (reads, writes), after = rig.cpu() - cpu, on_member(), await rig.statuses(TARGETS)
    async with flotil.connect(kubeconfig=rig.sandbox.kubeconfig) as cluster:
        await flotil.hub.wait("app-1", cluster, commit=commit, timeout=60)
    return [
        Row("Fetches for the first commit", first, 1),
        Row("Fetches for the new commit", rig.host.asked["fetch"] - first, 1),
        Row("Peak memory (MB)", rig.peak, 300),
        Row("Targets whose status changed", sum(after[k] != before[k] for k in after), deployed),
        Row("Writes to the member", writes, member_writes),
        Row("Reads of the member", reads, member_reads),
        Row("Writes to the hub", on_hub()[1], hub_writes),
        Row("CPU (s)", cpu),
    ]


async def index(rig: Rig) -> list[Row]:
    """30 Bundles from one chart repository with a 27 MB index"""
    names, sections, padding = _names(300), [], "A chart that only fills the index. " * 22
    for name in sorted(names):
        data, digest = package(name, _chart(name))
        rig.host.files[f"{name}.tgz"] = data
        entry = (
            f"  - apiVersion: v2\n    description: {padding}\n    digest: {digest}\n"
            f"    name: {name}\n    urls:\n    - {name}.tgz\n    version: VERSION\n"
        )
        versions = ["1.0.0", *(f"0.{minor}.0" for minor in range(96))]
        sections += [f"  {name}:\n", *(entry.replace("VERSION", each) for each in versions)]
    text = f"apiVersion: v1\nentries:\n{''.join(sections)}generated: now\n"
    # This one needs no index. It loads the code, whose memory is not the index's.
    helm = {"chart": f"http://{rig.host.address}/{names[-1]}.tgz"}
    await rig.create(BUNDLES, names[-1], sources=[{"helm": helm}])
    await rig.until_ready(1)
    rig.host.files["index.yaml"], asked, before = text.encode(), rig.host.asked, rig.megabytes()
    for name in names[:SHARERS]:
        helm = {"repo": f"http://{rig.host.address}", "chart": name, "version": "^1"}
        await rig.create(BUNDLES, name, sources=[{"helm": helm}], interval=f"{INTERVAL}s")
    await rig.until_ready(SHARERS + 1)
    await asyncio.sleep(2 * INTERVAL)  # The first polls end at different times, and must align.
    earlier, cpu = asked["index 304"], rig.cpu()
    await asyncio.sleep(2 * INTERVAL)
    return [
        Row("Size of the index (MB)", len(text) / 1e6),
        Row("Downloads", asked["index 200"], 1),
        # Jitter shortens an interval by up to a fifth, so two may hold three polls.
        Row("Conditional requests in two intervals", asked["index 304"] - earlier, 3),
        Row("Peak memory (MB)", rig.peak, 250),
        Row("Memory kept, with the 30 Bundles (MB)", rig.megabytes() - before, 50),
        Row("CPU in two intervals (s)", rig.cpu() - cpu),
    ]


async def large(rig: Rig) -> list[Row]:
    """One Bundle with 1,000 overrides and 5,000 objects"""
    overrides = [
        {"target": {"kind": "ConfigMap", "name": f"large-{n}"}, "patch": {"data": {"more": "x"}}}
        for n in range(1000)
    ]
    async with rig.bystander() as rows:
        rig.host.commit({"large/all.yaml": _config_maps("large", 5000)})
        cpu = rig.cpu()
        await rig.create(BUNDLES, "large", sources=[rig.source("large")], overrides=overrides)
        await rig.until_ready(2)
    return [*rows, Row("CPU (s)", rig.cpu() - cpu), Row("Peak memory (MB)", rig.peak)]


async def limits(rig: Rig) -> list[Row]:
    """A CEL rule, a source and a chart that would each take gigabytes"""
    rule = "['aaaaaaaaaa']" + ".map(x, x + x + x + x + x + x)" * 12 + "[0].contains('b')"
    check = {"name": "a", "apiVersion": "v1", "kind": "ConfigMap", "names": ["rule-0"]}
    doubling = '{{ $s := "a" }}{{ range until 34 }}{{ $s = print $s $s }}{{ end }}'
    files = {f"chart/{path}": text for path, text in _chart("chart").items()}
    files |= {"chart/templates/big.yaml": doubling, "rule/all.yaml": _config_maps("rule", 1)}
    files["source/all.yaml"] = f"{_config_maps('source', 1)}\n---\nitems: [{'[],' * 10**7}[]]"
    specs: dict[str, Json] = {
        "rule": {"readinessChecks": [check | {"cel": {"current": rule}}]},
        "source": {},
        "chart": {"sources": [rig.source("chart", helm={"chart": "."})]},
    }

    async def failures() -> list[str]:
        found = (await rig.statuses(TARGETS)).values()
        failed = [each["message"] for each in found if each.get("phase") == "Failed"]
        return failed if len(failed) == len(specs) else []

    async with rig.bystander() as rows:
        rig.host.commit(files)
        for name, spec in specs.items():
            await rig.create(BUNDLES, name, **{"sources": [rig.source(name)]} | spec)
        await _until(failures, "the Bundles did not fail")
        unnamed = sum("the limit of" not in each for each in await failures())
    return [
        Row("Failures that name no limit", unnamed, 0),
        Row("Peak memory of the controller alone (MB)", rig.megabytes("VmHWM"), 300),
        Row("Peak memory (MB)", rig.peak, 1200),
        *rows,
    ]


PARTS: Sequence[Part] = (repository, project, app, index, large, limits)


def main(arguments: Sequence[str]) -> bool:
    parser = parser_for("hub_sharing", __doc__)
    parser.add_argument("--part", choices=[each.__name__ for each in PARTS], help="run only this")
    options, load, met = parser.parse_args(arguments), os.getloadavg()[0], True
    for part in (each for each in PARTS if options.part in (None, each.__name__)):
        with _setting() as (sandbox, folder):
            rows = asyncio.run(_play(part, Rig(sandbox, folder)))
        table = [[part.__doc__ or "", "Found", "At most"]]
        for what, found, most in rows:
            verdict = "" if most is None else f"{most:g}, {'met' if found <= most else 'MISSED'}"
            table.append([what, f"{round(found, 2):g}", verdict])
            met &= most is None or found <= most
        print(report.grid(table), end="\n\n", flush=True)
    print(report.machine({}, load))
    return met


async def _play(part: Part, rig: Rig) -> list[Row]:
    async with rig.opened():
        return await part(rig)


@contextlib.contextmanager
def _setting() -> Iterator[tuple[Sandbox, Path]]:
    path = f"{find_program('kubernetes-helm', 'helm').parent}{os.pathsep}{os.environ['PATH']}"
    with (
        tempfile.TemporaryDirectory(prefix="flotil-bench-") as temporary,
        running(2, progress=True) as sandbox,
        mock.patch.dict(os.environ, PATH=path, FLOTIL_CACHE_DIR=f"{temporary}/flotil"),
    ):
        yield sandbox, Path(temporary)


async def _until(holds: Callable[[], Awaitable[object]], failure: str, step: float = 0.5) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not await holds():
        if time.monotonic() > deadline:
            raise BenchError(failure)
        await asyncio.sleep(step)


def _names(count: int) -> list[str]:
    return [f"app-{number}" for number in range(count)]


def _document(kind: str, name: str, **spec: object) -> Json:
    head = {"apiVersion": BUNDLES.api_version, "kind": kind}
    return {**head, "metadata": {"name": name}, "spec": spec}


def _config_maps(prefix: str, count: int) -> str:
    return "\n---\n".join(
        f'apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {prefix}-{n}\ndata:\n  value: "1"'
        for n in range(count)
    )


def _chart(name: str) -> dict[str, str]:
    return {
        "Chart.yaml": f"apiVersion: v2\nname: {name}\nversion: 1.0.0\n",
        "templates/all.yaml": _config_maps("{{ .Release.Name }}", 3),
    }


def _project(count: int, source: Json | None = None) -> dict[str, str]:
    bundles = [
        _document("Bundle", name, namespace="default", sources=[source or {"path": name}])
        for name in _names(count)
    ]
    own = _document("Project", "platform", bundles=["bundles.yaml"])
    return {"flotil.yaml": yaml.safe_dump(own), "bundles.yaml": yaml.safe_dump_all(bundles)}


def _ballast() -> dict[str, bytes]:
    """Return 50 MB in 2,000 files that do not compress."""
    noise = random.Random(0)
    return {f"assets/{n // 100}/{n}.bin": noise.randbytes(25_000) for n in range(2000)}
