"""How soon the dashboard shows a large hub, and what more viewers cost its members.

The hub's Bundles and BundleTargets are written here as a controller would leave them, with one in
a hundred failed. The members are registrations of one API server, which holds the first Bundle.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import aiohttp
from yarl import URL

import flotil
from bench import hub, report
from bench.options import parser_for
from bench.timing import BenchError
from flotil.controller.bundle.resources import BUNDLES, TARGETS, BundleResource, new_target
from flotil.controller.install import NAMESPACE, hub_bundle
from flotil.kube import SECRETS, Client, Resource, load_config
from flotil.manifests import Json
from flotil.sandbox import Sandbox, running
from flotil.spec.status import ClusterRef, TargetSpec
from flotil.util.tasks import for_each, gather

BUNDLE_COUNT, CLUSTER_COUNT, FIRST_VIEW_SECONDS = 50, 200, 2.0
_VIEWERS = (1, 20)
_REFRESH, _WATCH_SECONDS = 5, 20


def main(arguments: Sequence[str]) -> bool:
    parser = parser_for("ui", __doc__, bundles=BUNDLE_COUNT, clusters=CLUSTER_COUNT)
    options, load = parser.parse_args(arguments), os.getloadavg()[0]
    with running(2, progress=True) as sandbox:
        asyncio.run(_set_up(sandbox, options.bundles, options.clusters))
        first, loads = asyncio.run(
            _measure(sandbox, options.repeats, options.bundles * options.clusters)
        )
    is_full_size = (options.bundles, options.clusters) == (BUNDLE_COUNT, CLUSTER_COUNT)
    print(f"- {options.bundles} Bundles on {options.clusters} clusters\n{report.machine({}, load)}")
    # The two windows need not hold the same number of refreshes.
    is_flat = loads[-1] <= loads[0] * (1 + _REFRESH / _WATCH_SECONDS)
    return is_flat and (first <= FIRST_VIEW_SECONDS or not is_full_size)


async def _set_up(sandbox: Sandbox, bundles: int, clusters: int) -> None:
    member = load_config(sandbox.kubeconfig, sandbox.contexts[1])
    names = [f"cluster-{number}" for number in range(clusters)]
    settings = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}}
    async with flotil.connect(kubeconfig=sandbox.kubeconfig, context=member.name) as cluster:
        await flotil.apply(flotil.Bundle.from_objects([settings], name="app-0"), cluster)
    async with flotil.connect(kubeconfig=sandbox.kubeconfig) as cluster:
        await flotil.apply(hub_bundle(NAMESPACE), cluster)
        client = cluster._client
        for name in names:
            await client.create(SECRETS, hub.HOME, hub._registration(name, member))
        for number in range(bundles):
            await _write_bundle(client, number, names)


async def _write_bundle(client: Client, number: int, clusters: Sequence[str]) -> None:
    name, revision = f"app-{number}", {"rolloutId": "1-0a1b2c3d", "revision": f"{number:012x}"}

    async def write(resource: Resource, body: Json, status: Json) -> Json:
        made = await client.create(resource, hub.HOME, body)
        path = f"{resource.object_path(hub.HOME, made['metadata']['name'])}/status"
        status = {"observedGeneration": 1, **revision, **status}
        return await client.request("PUT", path, body=made | {"status": status})

    async def write_target(index: int) -> None:
        cluster = ClusterRef(type="argocd", namespace=hub.HOME, name=clusters[index])
        spec = TargetSpec(bundle=name, cluster=cluster, action="Deploy", rollout_id="1-0a1b2c3d")
        status = {"phase": "Ready", "content": "0" * 16, "namespace": "default"}
        if (index + number) % 100 == 99:
            status |= {"phase": "Failed", "message": f"Pod web-{index} is in CrashLoopBackOff"}
        await write(TARGETS, new_target(bundle, spec), status)

    spec = {"sources": [{"configMap": {"name": name}}], "clusters": {"selector": {}}}
    body = {"apiVersion": BUNDLES.api_version, "kind": BUNDLES.kind, "metadata": {"name": name}}
    ready = {"conditions": [{"type": "Ready", "status": "True", "reason": "Ready"}]}
    bundle = BundleResource.of(await write(BUNDLES, body | {"spec": spec}, ready))
    await for_each(range(len(clusters)), write_target, 16)


async def _measure(sandbox: Sandbox, repeats: int, targets: int) -> tuple[float, list[int]]:
    rows = [["The overview", "Wall (s)", "The server's CPU (s)", "Sent (kB)"]]
    with _dashboard(sandbox) as (url, pid):
        headers = {"Authorization": f"Bearer {url.query['token']}"}
        async with aiohttp.ClientSession(url.origin(), headers=headers) as session:

            async def overview() -> tuple[bool, int]:
                async with session.get("/api/overview") as response:
                    found = await response.json()
                shown = sum(len(c["clusters"]) for each in found["bundles"] for c in each["cells"])
                is_whole = not found["loading"] and shown == targets
                return is_whole, response.content_length or 0

            started = time.perf_counter()
            async with asyncio.timeout(600):
                while not (await overview())[0]:
                    await asyncio.sleep(0.5)
            seconds = f"{time.perf_counter() - started:.2f}"
            rows.append(["Whole, after its start", seconds, f"{_cpu_seconds(pid):.2f}", ""])
            times, before = [], _cpu_seconds(pid)
            for _ in range(repeats):
                started, size = time.perf_counter(), (await overview())[1]
                times.append(time.perf_counter() - started)
            cpu = f"{(_cpu_seconds(pid) - before) / repeats:.2f}"
            rows.append(["For a new viewer", report.spread(times), cpu, f"{size / 1000:.0f}"])
            print(report.grid(rows), end="\n\n", flush=True)

            loads = [await _load_of(session, sandbox, count) for count in _VIEWERS]
    heading = ["Viewers of the overview and of one bundle", f"Requests in {_WATCH_SECONDS} s"]
    counts = ([str(count), str(load)] for count, load in zip(_VIEWERS, loads, strict=True))
    print(report.grid([heading, *counts]), end="\n\n")
    return max(times), loads


async def _load_of(session: aiohttp.ClientSession, sandbox: Sandbox, viewers: int) -> int:
    """Count the requests that members get while the viewers ask each second."""
    log, end = sandbox.audit_log(sandbox.contexts[1]), time.monotonic() + _WATCH_SECONDS
    target = {"bundle": f"{hub.HOME}/app-0", "cluster": f"argocd/{hub.HOME}/cluster-0"}

    async def view() -> None:
        while time.monotonic() < end:
            for path in ("/api/overview", "/api/target"):
                async with session.get(path, params=target) as response:
                    found = await response.json()
            if not found.get("objects"):
                raise BenchError(f"the dashboard shows no objects: {found.get('error')}")
            await asyncio.sleep(1)

    start = log.stat().st_size
    await gather(view() for _ in range(viewers))
    lines = log.read_bytes()[start:].split(b"\n")[1:-1]
    return sum(json.loads(line).get("userAgent", "").startswith("flotil/") for line in lines)


@contextlib.contextmanager
def _dashboard(sandbox: Sandbox) -> Iterator[tuple[URL, int]]:
    command = [sys.executable, "-m", "flotil", "ui", f"--kubeconfig={sandbox.kubeconfig}"]
    command += [f"--hub={sandbox.contexts[0]}", f"--refresh={_REFRESH}s"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (process.stdout and (line := process.stdout.readline().strip())):
                raise BenchError("the dashboard did not start")
            yield URL(line), process.pid
        finally:
            process.terminate()


def _cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
