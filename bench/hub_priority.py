"""Whether a busy hub repairs at once, restarts cheaply, keeps its Lease and outlasts a freeze.

Each row runs a controller process on a hub of its own, with Bundles of ten objects on two members.
"""

import argparse
import asyncio
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from bench import report
from bench.busy_hub import MEMBERS, BusyHub, stopped, until
from bench.options import count
from bench.timing import BenchError
from flotil.kube import CONFIG_MAPS
from flotil.kube.record_store import LOCK_ANNOTATION
from flotil.manifests import dig
from flotil.sandbox import running

BUNDLES = 200
REPAIR_SECONDS, RESTART_SECONDS, RETURN_SECONDS = 2, 10, 5
_FROZEN_SECONDS, _STARVED_SECONDS = 40, 45
# Like a CPU limit of 50m, which lets a container run for 5 ms in each 100 ms.
_QUOTA, _PERIOD = 0.005, 0.1
_WATCHED = 10


class Figure(NamedTuple):
    name: str
    value: float
    limit: float | None = None


def main(arguments: Sequence[str]) -> bool:
    parser = argparse.ArgumentParser(prog="python -m bench hub_priority", description=__doc__)
    parser.add_argument("--row", choices=_ROWS, help="run only this one")
    parser.add_argument(
        "--bundles", type=count, default=BUNDLES, help="limits are judged only at %(default)s"
    )
    options = parser.parse_args(arguments)
    load, judged, met = os.getloadavg()[0], options.bundles == BUNDLES, True
    rows = [["Row", "Figure", "Value", "Limit"]]
    for row in [options.row] if options.row else _ROWS:
        with (
            tempfile.TemporaryDirectory(prefix="flotil-bench-") as folder,
            running(3, progress=True) as sandbox,
        ):
            figures = asyncio.run(_measure(row, BusyHub(sandbox, Path(folder)), options.bundles))
        for name, value, limit in figures:
            is_within = limit is None or value <= limit
            verdict = ("met" if is_within else "MISSED") if judged else "not judged"
            shown = "" if limit is None else f"{limit:g}, {verdict}"
            rows.append([row, name, f"{round(value, 2):g}", shown])
            met &= is_within
    print(f"{report.grid(rows)}\n\n- Each figure is from one run\n{report.machine({}, load)}")
    return met or not judged


async def _measure(row: str, hub: BusyHub, size: int) -> list[Figure]:
    async with hub.opened():
        return await _ROWS[row](hub, size)


async def _rollout(hub: BusyHub, size: int) -> list[Figure]:
    """Edit objects of settled Bundles for as long as the others are rolling out."""
    with hub.controller():
        await hub.until_ready(watched := await hub.create("watched", _WATCHED))
        before, started = hub.cpu_seconds(), perf_counter()
        others = await hub.create("app", size)
        seconds = await _repairs(hub, watched, MEMBERS, lambda: hub.ready.issuperset(others))
        await hub.until_ready(others)
        return [
            Figure(f"Slowest of {len(seconds)} repairs (s)", max(seconds), REPAIR_SECONDS),
            Figure("Rollout (s)", perf_counter() - started),
            Figure("Rollout (CPU s)", hub.cpu_seconds() - before),
            Figure("Peak (MB)", hub.peak_megabytes()),
        ]


async def _frozen(hub: BusyHub, size: int) -> list[Figure]:
    """Edit objects on one member, while the runs of many Bundles pile up on the other."""
    with hub.controller():
        await hub.until_ready(watched := await hub.create("watched", _WATCHED))
        with hub.frozen():
            await hub.create("app", size, "two")
            end = perf_counter() + _FROZEN_SECONDS / 2
            seconds = await _repairs(hub, watched, ["one"], lambda: perf_counter() > end)
    return [Figure(f"Slowest of {len(seconds)} repairs (s)", max(seconds), REPAIR_SECONDS)]


async def _restart(hub: BusyHub, size: int) -> list[Figure]:
    """Edit objects while no controller runs. The clock starts before its process does."""
    with hub.controller():
        await hub.until_ready(names := await hub.create("app", size))
    edited = [(member, name) for member in MEMBERS for name in {names[size // 2], names[-1]}]
    for member, name in edited:
        await hub.edit(member, name, hub.config_maps[0])
    requests, started = hub.requests(), perf_counter()
    with hub.controller():
        for member, name in edited:
            await hub.until_repaired(member, name, hub.config_maps[0])
        seconds = perf_counter() - started
        while hub.metric("flotil_operation_seconds_count") < size * len(MEMBERS):
            await hub.until_idle()
        cpu = hub.cpu_seconds()
    # A check of one bundle also reads that bundle's own objects, in their namespace.
    lists = Counter(
        (member, event["objectRef"]["resource"])
        for member, event in requests()
        if event["verb"] == "list" and not event["objectRef"].get("namespace")
    )
    return [
        Figure("Most cluster-wide lists of a kind on a member", max(lists.values(), default=0), 1),
        Figure("Cluster-wide lists", lists.total()),
        Figure("Until the drift is repaired (s)", seconds, RESTART_SECONDS),
        Figure("Until every target is checked (CPU s)", cpu),
    ]


async def _starved(hub: BusyHub, size: int) -> list[Figure]:
    """Let the controller run for only a twentieth of the time, with far more work than that."""
    with hub.controller():
        await hub.until_ready(await hub.create("first", 1))
        await hub.create("app", size)
        runs, end = hub.metric("flotil_operation_seconds_count"), perf_counter() + _STARVED_SECONDS
        while perf_counter() < end:
            with stopped(hub.pid):
                await asyncio.sleep(_PERIOD - _QUOTA)
            await asyncio.sleep(_QUOTA)
        runs = hub.metric("flotil_operation_seconds_count") - runs
        return [
            Figure("Leases lost", hub.metric("flotil_lease_losses_total"), 0),
            Figure("Runs finished meanwhile", runs),
            Figure("1 if it finished none", int(not runs), 0),
            Figure("Runs that failed", hub.metric("flotil_operation_errors_total"), 0),
        ]


async def _thaw(hub: BusyHub, size: int) -> list[Figure]:
    """Freeze a member while runs hold their locks on it, in a rollout of a twentieth the size."""
    with hub.controller():
        await hub.until_ready(await hub.create("first", 1))
        news = hub.members["two"].watch(CONFIG_MAPS, labels="flotil.dev/inventory=parent")
        await anext(news)
        names = await hub.create("app", max(size // 20, 1))
        async for item in news:
            if dig(item[1], "metadata", "annotations", LOCK_ANNOTATION):
                break
        with hub.frozen():
            await news.aclose()
            await asyncio.sleep(_FROZEN_SECONDS)
            if hub.ready.issuperset(names):
                raise BenchError("the rollout ended before the member was frozen")
        returned = perf_counter()
        await until(lambda: hub.ready.issuperset(names), "the rollout did not resume")
        return [Figure("Ready after its return (s)", perf_counter() - returned, RETURN_SECONDS)]


async def _repairs(
    hub: BusyHub, bundles: list[str], members: Sequence[str], is_over: Callable[[], bool]
) -> list[float]:
    """Time a repair every half second. No object is edited twice, which would slow its repairs."""
    seconds = []
    for manifest in hub.config_maps:
        for number, bundle in enumerate(bundles):
            member, started = members[number % len(members)], perf_counter()
            await hub.edit(member, bundle, manifest)
            await hub.until_repaired(member, bundle, manifest)
            seconds.append(perf_counter() - started)
            await asyncio.sleep(0.5)
            if is_over():
                return seconds
    return seconds


_ROWS = {
    "rollout": _rollout,
    "frozen": _frozen,
    "restart": _restart,
    "starved": _starved,
    "thaw": _thaw,
}
