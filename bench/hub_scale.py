"""What a hub of many Bundles costs, from one replica and from three.

The part `bundles` has 1,000 Bundles of ten objects on two members, each Bundle in a namespace of
its own. The part `targets` has 50 Bundles of four objects on 200 targets, which are namespaces of
two API servers with a registration each. Every run has new clusters. It needs Linux.
"""

import argparse
import asyncio
import contextlib
import http.client
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import flotil
from bench import hub, report, workloads
from bench.observed import bundle_ready_at, verify, watching
from bench.options import count
from bench.processes import Processes
from bench.relay import HOST
from bench.scale import _free_port, _targets
from bench.timing import BenchError
from bench.workloads import Object
from flotil.controller.bundle.resources import BUNDLES
from flotil.controller.install import NAMESPACE, access, hub_bundle
from flotil.kube import CONFIG_MAPS, SECRETS, Client, Config, load_config
from flotil.sandbox import Sandbox, running
from flotil.util.tasks import for_each


class Size(NamedTuple):
    bundles: int
    targets: int
    objects: int


class Figures(NamedTuple):
    seconds: float
    cpu: float
    peaks: list[float]
    idle_percent: float
    files: list[int]
    lease_losses: float


PARTS = {"bundles": Size(1000, 2, 10), "targets": Size(50, 200, workloads.ONE_OF_EACH)}
REPLICAS = (1, 3)
MB_FOR_ONE_REPLICA = 1024
_IDLE_SECONDS = 60
_PATIENCE = 3600


def main(arguments: Sequence[str]) -> bool:
    parser = argparse.ArgumentParser(prog="python -m bench hub_scale", description=__doc__)
    parser.add_argument("--part", choices=PARTS, help="run only this one")
    parser.add_argument("--replicas", type=count, nargs="+", default=REPLICAS, help="default: 1 3")
    for name in Size._fields:
        parser.add_argument(f"--{name}", type=count, help="the limit is judged only without this")
    parser.add_argument(
        "--idle", type=count, default=_IDLE_SECONDS, help="seconds (default: %(default)s)"
    )
    options = parser.parse_args(arguments)
    given = {name: number for name in Size._fields if (number := getattr(options, name))}
    if options.part != "targets" and given.get("targets", 0) > PARTS["bundles"].targets:
        parser.error("the part `bundles` has at most two members; add --part targets")
    load, met = os.getloadavg()[0], True
    for part in [options.part] if options.part else PARTS:
        size = PARTS[part]._replace(**given)
        for replicas in options.replicas:
            with (
                tempfile.TemporaryDirectory(prefix="flotil-bench-") as folder,
                running(3, progress=True) as sandbox,
            ):
                run = _measure(sandbox, Path(folder), part, size, replicas, options.idle)
                found = asyncio.run(run)
            limit = ""
            if replicas == 1:
                judged, is_within = size == PARTS[part], found.peaks[0] <= MB_FOR_ONE_REPLICA
                verdict = ("met" if is_within else "MISSED") if judged else "not judged"
                limit = f"{MB_FOR_ONE_REPLICA:,}, {verdict}"
                met &= is_within or not judged
            print(_table(size, found, limit), end="\n\n", flush=True)
    print(f"- Each figure is from one run\n{report.machine({}, load)}")
    return met


def _table(size: Size, found: Figures, limit: str) -> str:
    title = f"{size.bundles:,} Bundles of {size.objects} objects on {size.targets:,} targets"
    return report.grid(
        [
            [title, "Found", "At most"],
            ["Replicas", str(len(found.peaks)), ""],
            ["Until all are ready (s)", f"{found.seconds:.1f}", ""],
            ["CPU for that, together (s)", f"{found.cpu:.1f}", ""],
            ["Peak memory of each (MB)", ", ".join(f"{mb:.0f}" for mb in found.peaks), limit],
            ["Idle CPU, together (% of a core)", f"{found.idle_percent:.1f}", ""],
            ["Open files of each", ", ".join(map(str, found.files)), ""],
            ["Leases lost", f"{found.lease_losses:g}", ""],
        ]
    )


async def _measure(
    sandbox: Sandbox, folder: Path, part: str, size: Size, count: int, idle: int
) -> Figures:
    home, *servers = (load_config(sandbox.kubeconfig, name) for name in sandbox.contexts)
    members = await _targets(servers, size.targets)
    template = workloads.small_objects(size.objects, folder).objects
    bundles = {name: _named(name, template) for name in (f"app-{n}" for n in range(size.bundles))}
    has_namespaces = part == "bundles"
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(Client(home))
        await _set_up(sandbox, client, members, bundles)
        pids, ports = [], []
        for number in range(count):
            (own := folder / f"replica-{number}").mkdir()
            ports.append(_free_port())
            listen = f"--listen={HOST}:{ports[-1]}"
            pids.append(stack.enter_context(hub.controller(sandbox, own, listen)))
        together = Processes(*pids)
        replicas = [stack.enter_context(Processes(pid).sampling()) for pid in pids]
        await together.until(
            lambda: all(_metric(port, "flotil_replicas") == count for port in ports),
            "the replicas did not find each other",
        )
        await together.until_idle()

        async def create(name: str) -> None:
            spec: Object = {
                "sources": [{"configMap": {"name": name}}],
                "clusters": {"selector": {}},
            }
            if has_namespaces:
                spec |= {"namespace": name, "createNamespace": True}
            kind = {"apiVersion": BUNDLES.api_version, "kind": BUNDLES.kind}
            body = kind | {"metadata": {"name": name}, "spec": spec}
            await client.create(BUNDLES, hub.HOME, body, metadata_only=True)

        with watching(client, BUNDLES, bundle_ready_at) as ready:
            before, started = together.cpu(), perf_counter()
            await for_each(bundles, create, 8)
            await together.until(
                lambda: len(ready) == size.bundles, "the Bundles were not ready", _PATIENCE
            )
            seconds, cpu = perf_counter() - started, together.cpu() - before
        # A hub of this size may never be quite idle, so the pause has a fixed length.
        await asyncio.sleep(idle / 4)
        before, started = together.cpu(), perf_counter()
        await asyncio.sleep(idle)
        percent = (together.cpu() - before) / (perf_counter() - started) * 100
        files = [each.open_files() for each in replicas]
        losses = [_metric(port, "flotil_lease_losses_total") for port in ports]
        if None in losses:
            raise BenchError("a replica no longer answers")
    await _verify(members, bundles, has_namespaces=has_namespaces)
    peaks = [each.peak for each in replicas]
    return Figures(seconds, cpu, peaks, percent, files, sum(filter(None, losses)))


def _named(bundle: str, objects: Sequence[Object]) -> list[Object]:
    """Give the objects names of the Bundle's own, since Bundles may share a namespace."""
    return [
        each | {"metadata": each["metadata"] | {"name": f"{bundle}-{each['metadata']['name']}"}}
        for each in objects
    ]


async def _set_up(
    sandbox: Sandbox,
    client: Client,
    members: Mapping[str, Config],
    bundles: Mapping[str, list[Object]],
) -> None:
    async def register(name: str) -> None:
        await client.create(SECRETS, hub.HOME, hub._registration(name, members[name]))

    async def store(name: str) -> None:
        data = {"all.yaml": "\n---\n".join(map(json.dumps, bundles[name]))}
        await client.create(CONFIG_MAPS, hub.HOME, {"metadata": {"name": name}, "data": data})

    async with flotil.connect(kubeconfig=sandbox.kubeconfig) as cluster:
        await flotil.apply(hub_bundle(NAMESPACE, *access(NAMESPACE)), cluster)
    await for_each(members, register, 32)
    await for_each(bundles, store, 32)


async def _verify(
    members: Mapping[str, Config], bundles: Mapping[str, list[Object]], *, has_namespaces: bool
) -> None:
    everything = [each for objects in bundles.values() for each in objects]
    for server, config in {each.server: each for each in members.values()}.items():
        shared = {name: everything for name, each in members.items() if each.server == server}
        async with Client(config) as client:
            await verify(client, bundles if has_namespaces else shared)


def _metric(port: int, name: str) -> float | None:
    """Return a metric that has no labels, or None if the replica does not listen."""
    connection = http.client.HTTPConnection(HOST, port, timeout=_PATIENCE)
    with contextlib.closing(connection), contextlib.suppress(ConnectionError):
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
        return next((float(s.split()[1]) for s in lines if s.startswith(f"{name} ")), None)
    return None
