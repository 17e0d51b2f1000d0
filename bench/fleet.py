"""One flotil process against a kubectl process for each target, all at once.

The targets are contexts for different namespaces of one API server, each with connections of its
own through one relay. Ten control planes would leave a small machine no CPU for either tool.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import yaml

from bench import contest, report, timing, workloads
from bench.cluster import Cluster
from bench.contest import Measurement
from bench.options import parser_for
from bench.scenarios import Scenario
from bench.workloads import Workload
from flotil.sandbox import running

TARGETS, OBJECTS = 10, 200
SCENARIO = Scenario("fleet, 40ms", 0.040, {"first": 1.8, "unchanged": 7})


def main(arguments: Sequence[str]) -> bool:
    parser = parser_for("fleet", __doc__, objects=OBJECTS, targets=TARGETS)
    options = parser.parse_args(arguments)
    load = os.getloadavg()[0]
    with (
        tempfile.TemporaryDirectory(prefix="flotil-bench-") as temporary,
        running(1, progress=True) as sandbox,
    ):
        folder = Path(temporary)
        cluster = Cluster(sandbox, folder)
        workload = workloads.small_objects(options.objects, folder)
        warm_up = workloads.small_objects(workloads.ONE_OF_EACH, folder)
        tools = contest.contenders(sandbox.kubectl, folder)
        with _targets(cluster, options.targets, folder) as targets:
            measurements = _measure(targets, tools, workload, warm_up, options.repeats)
        versions = cluster.versions()
    judged = (options.targets, options.objects) == (TARGETS, OBJECTS)
    print(report.table(measurements, judged=judged), end="\n\n")
    print(f"- Targets: {options.targets} namespaces of one API server, each with these objects")
    print(report.conditions(workload, options.repeats, versions, load))
    return not judged or all(measured.meets_floor for measured in measurements)


@dataclass
class _Targets:
    """A kubeconfig with a context for each target. `renew` points them at empty namespaces."""

    cluster: Cluster
    kubeconfig: Path
    servers: list[dict[str, str]]
    user: dict[str, object]
    namespaces: Sequence[str] = ()

    def renew(self) -> None:
        self.namespaces = names = [self.cluster.fresh_namespace() for _ in self.servers]
        user = self.user["name"]
        config = {
            "users": [self.user],
            "clusters": [
                {"name": name, "cluster": server}
                for name, server in zip(names, self.servers, strict=True)
            ],
            "contexts": [
                {"name": name, "context": {"cluster": name, "user": user, "namespace": name}}
                for name in names
            ],
        }
        self.kubeconfig.write_text(yaml.safe_dump(config))

    def time(self, tool: contest.Tool, workload: Workload) -> float:
        """From the start of the first process to the end of the last."""
        command = [*tool.command, "-f", workload.file, "--kubeconfig", self.kubeconfig]
        flags = [f"--context={name}" for name in self.namespaces]
        commands = [[*command, f] for f in flags] if tool.name == "kubectl" else [command + flags]
        with ThreadPoolExecutor(len(commands)) as threads:
            started = perf_counter()
            list(threads.map(timing.run, commands))
            return perf_counter() - started

    def verify(self, workload: Workload) -> list[list[str]]:
        return [self.cluster.verify(workload, namespace) for namespace in self.namespaces]


@contextlib.contextmanager
def _targets(cluster: Cluster, count: int, folder: Path) -> Iterator[_Targets]:
    with cluster.at_distance(SCENARIO.round_trip) as relayed:
        config = yaml.safe_load(relayed.read_text())
        servers = [dict(config["clusters"][0]["cluster"]) for _ in range(count)]
        yield _Targets(cluster, folder / "fleet.kubeconfig", servers, config["users"][0])


def _measure(
    targets: _Targets,
    tools: list[contest.Tool],
    workload: Workload,
    warm_up: Workload,
    repeats: int,
) -> list[Measurement]:
    first, unchanged = Measurement(SCENARIO, "first"), Measurement(SCENARIO, "unchanged")
    for tool in tools:
        targets.renew()
        targets.time(tool, warm_up)
    for repeat in range(repeats):
        for tool in contest.in_turn(tools, repeat):
            targets.renew()
            contest.first_then_unchanged(
                (first, unchanged),
                tool,
                f"{repeat + 1}/{repeats}",
                lambda tool: targets.time(tool, workload),
                lambda: targets.verify(workload),
            )
    return [first, unchanged]
