"""What storing manifests adds to an apply, and how long a very large bundle takes to roll back."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median

from bench import contest, report, timing, workloads
from bench.cluster import Cluster
from bench.contest import Measurement, Tool
from bench.options import parser_for
from bench.scenarios import FULL_SIZE, SCENARIOS, Scenario
from bench.workloads import Workload
from flotil.sandbox import Sandbox, running

MOST_ADDED = 0.10
LARGE = 50_000
_FLOTIL = Path(sys.executable).with_name("flotil")
_LIMITS = {"stored": 10, "not stored": 0}


def main(arguments: Sequence[str]) -> bool:
    parser = parser_for("history", __doc__, objects=FULL_SIZE, large=LARGE)
    parser.set_defaults(repeats=7)
    options = parser.parse_args(arguments)
    load, met = os.getloadavg()[0], True
    rows = [["Scenario", "Apply", "Not stored (s)", "Stored (s)", "Added"]]
    with (
        tempfile.TemporaryDirectory(prefix="flotil-bench-") as temporary,
        running(1, progress=True) as sandbox,
    ):
        folder = Path(temporary)
        cluster = Cluster(sandbox, folder)
        workload = workloads.small_objects(options.objects, folder)
        for scenario in SCENARIOS:
            for measured in _compare(cluster, scenario, workload, options.repeats):
                without, stored = measured.seconds["not stored"], measured.seconds["stored"]
                added = median(stored) / median(without) - 1
                met &= added <= MOST_ADDED or measured.phase != "first"
                spreads = report.spread(without), report.spread(stored)
                rows.append([scenario.name, measured.phase, *spreads, f"{added:+.1%}"])
        print(report.grid(rows), end="\n\n", flush=True)
        seconds = _roll_back(sandbox, cluster, workloads.small_objects(options.large, folder))
        print(f"- A first apply may take {MOST_ADDED:.0%} longer")
        print(f"- Rolling back one change to a bundle of {options.large:,} took {seconds:.1f} s")
        print(report.machine(cluster.versions(), load))
    return met or options.objects != FULL_SIZE


def _compare(
    cluster: Cluster, scenario: Scenario, workload: Workload, repeats: int
) -> tuple[Measurement, Measurement]:
    phases = Measurement(scenario, "first"), Measurement(scenario, "unchanged")
    tools = [Tool(name, _apply(limit, workload.file)) for name, limit in _LIMITS.items()]
    with cluster.at_distance(scenario.round_trip) as kubeconfig:
        for repeat in range(repeats):
            for tool in contest.in_turn(tools, repeat):
                namespace = cluster.fresh_namespace()
                time = partial(_time, place=("-n", namespace, "--kubeconfig", kubeconfig))
                verify = partial(_versions, cluster, workload, namespace, tool.name == "stored")
                contest.first_then_unchanged(phases, tool, f"{repeat + 1}/{repeats}", time, verify)
    return phases


def _time(tool: Tool, place: timing.Command) -> float:
    return timing.seconds([*tool.command, *place])


def _versions(cluster: Cluster, workload: Workload, namespace: str, is_stored: bool) -> object:
    """The objects' versions, with those of the inventory and the history."""
    path = "jsonpath={range .items[*]}{.metadata.name}@{.metadata.resourceVersion} {end}"
    everything = cluster.kubectl("get", "configmaps,secrets", "-n", namespace, "-o", path).split()
    own = [each for each in everything if each.startswith(b"flotil-")]
    if any(b"-history-" in each for each in own) != is_stored:
        raise timing.BenchError(f"{namespace} should have stored manifests only with a limit")
    return cluster.verify(workload, namespace), own


def _apply(limit: int, *files: Path) -> timing.Command:
    bundle = files[-1].with_suffix(f".bundle-{limit}.json")
    spec = {"revisionHistoryLimit": limit, "sources": [{"path": each.name} for each in files]}
    head = {"apiVersion": "flotil.dev/v1alpha1", "kind": "Bundle", "metadata": {"name": "bench"}}
    bundle.write_text(json.dumps({**head, "spec": spec}))
    return [_FLOTIL, "apply", "-b", bundle]


def _roll_back(sandbox: Sandbox, cluster: Cluster, workload: Workload) -> float:
    namespace, extra = cluster.fresh_namespace(), workload.file.with_name("extra.json")
    place = ("-n", namespace, "--kubeconfig", sandbox.kubeconfig)
    for release in ("good", "bad"):
        head = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "extra"}}
        extra.write_text(json.dumps({**head, "data": {"release": release}}))
        timing.run([*_apply(_LIMITS["stored"], workload.file, extra), *place])
    seconds = timing.seconds([_FLOTIL, "rollback", "--name", "bench", "--yes", *place])
    cluster.verify(workload, namespace)
    path = "jsonpath={.data.release}"
    if cluster.kubectl("get", "configmap/extra", "-n", namespace, "-o", path) != b"good":
        raise timing.BenchError("the rollback did not restore the changed object")
    return seconds
