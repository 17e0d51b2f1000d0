"""The real Argo CD beside flotil: apps of ten objects from one Git repository to one member.

Each run has new clusters and one tool, which is started and idle before the clock starts. It needs
Linux, and runs in a network namespace that has only loopback.
"""

import argparse
import asyncio
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple
from unittest import mock

import yaml

from bench import isolation, report, timing, workloads
from bench.argocd_tools import CRDS, ArgoCD, Flotil, GitHost, Site
from bench.observed import verify, watching
from bench.options import parser_for
from bench.timing import BenchError
from flotil.kube import NAMESPACES, Client, load_config
from flotil.sandbox import Sandbox, find_binaries, running
from flotil.util.tasks import for_each

APPS, OBJECTS = 100, 10


class Row(NamedTuple):
    what: str
    floor: float | None = None
    aim: float | None = None


ROWS = {
    "ready": Row("Time until all are ready (s)", 8, 12),
    "cpu": Row("CPU for that (s)", 16, 25),
    "peak": Row("Peak memory (MB)", 6, 7),
    "push": Row("CPU for a commit to one app, with every app refreshed by a push (s)", 2, 6),
    "request": Row("The same, with a request to each app in place of the push (s)"),
    "sum": Row("Peak of all resident sizes added up (MB)"),
}


def main(arguments: Sequence[str]) -> bool:
    parser = parser_for("argocd", __doc__, apps=APPS)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options, load = parser.parse_args(arguments), os.getloadavg()[0]
    if not CRDS.is_dir():
        print("Argo CD cannot be measured: its CRDs in ../shared/data are absent")
        return False
    find_binaries()  # Nothing can be downloaded from inside.
    argocd, _ = ArgoCD.programs()
    if not options.isolated:
        status = isolation.run_isolated(["argocd", "--isolated", *arguments])
        if status not in (0, 1):
            raise BenchError(f"the comparison with Argo CD ended with status {status}")
        return status == 0
    isolation.open_loopback()
    runs: dict[type[ArgoCD | Flotil], list[dict[str, float]]] = {ArgoCD: [], Flotil: []}
    for tool in list(runs) * options.repeats:
        with (
            tempfile.TemporaryDirectory(prefix="flotil-bench-") as folder,
            running(2, progress=True) as sandbox,
            mock.patch.dict(os.environ, FLOTIL_CACHE_DIR=f"{folder}/flotil"),
        ):
            runs[tool].append(asyncio.run(_measure(tool, sandbox, Path(folder), options.apps)))
    judged, met = options.apps == APPS, True
    rows = [[f"{options.apps} apps", ArgoCD.name, Flotil.name, "Ratio", "Floor", "Aim"]]
    for key, (what, floor, aim) in ROWS.items():
        theirs, ours = ([run[key] for run in each] for each in runs.values())
        ratio = median(theirs) / median(ours)
        verdicts = (_verdict(ratio, each, judged=judged) for each in (floor, aim))
        rows.append([what, report.spread(theirs), report.spread(ours), f"{ratio:.1f}", *verdicts])
        met &= floor is None or ratio >= floor
    version = timing.run([argocd, "version", "--client", "--short"]).decode().split()[-1]
    print(report.grid(rows), end="\n\n")
    print(f"- Figures: median (least to most) of {options.repeats}; ratio: Argo CD's over flotil's")
    print(report.machine({ArgoCD.name: version}, load))
    return met or not judged


def _verdict(ratio: float, wanted: float | None, *, judged: bool) -> str:
    if wanted is None:
        return ""
    return f"{wanted:g}, {('met' if ratio >= wanted else 'MISSED') if judged else 'not judged'}"


async def _measure(
    kind: type[ArgoCD | Flotil], sandbox: Sandbox, folder: Path, count: int
) -> dict[str, float]:
    home, far = (load_config(sandbox.kubeconfig, name) for name in sandbox.contexts)
    names, host = [f"app-{number}" for number in range(count)], GitHost(folder / "git")
    apps = dict.fromkeys(names, workloads.small_objects(OBJECTS, folder).objects)

    def commit() -> str:
        return host.commit({f"{name}/all.yaml": yaml.safe_dump_all(apps[name]) for name in names})

    async with Client(home) as client, Client(far) as member:
        for name in names:
            await member.create(NAMESPACES, "", {"metadata": {"name": name}})
        tool = kind(site := Site(sandbox, folder, host, home, far, client))
        await site.register_member()
        with host.serving():
            async with tool.running() as processes:
                with processes.sampling(), watching(client, tool.resource, tool.ready_at) as ready:

                    async def until_all_at(wanted: str) -> None:
                        await processes.until(
                            lambda: all(ready.get(name) == wanted for name in names),
                            f"{tool.name} did not make every app ready",
                        )

                    latest = commit()
                    await processes.until_idle()
                    before, started = processes.cpu(), perf_counter()
                    await for_each(names, tool.create, 8)
                    await until_all_at(latest)
                    found = {"ready": perf_counter() - started, "cpu": processes.cpu() - before}
                    await verify(member, apps)
                    for key, refresh in (
                        ("push", tool.announce_push),
                        ("request", tool.request_each),
                    ):
                        *same, last = apps[names[0]]
                        apps[names[0]] = [*same, last | {"data": last["data"] | {"level": key}}]
                        await processes.until_idle()
                        latest, before = commit(), processes.cpu()
                        await refresh(names)
                        await until_all_at(latest)
                        await processes.until_idle()
                        found[key] = processes.cpu() - before
                        await verify(member, apps)
    return found | {"peak": processes.peak, "sum": processes.peak_of_sum}
