"""Have the tools do the same work in turn. A time counts only once the work is seen done."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

from bench import bare, timing
from bench.cluster import Cluster
from bench.scenarios import Phase, Scenario
from bench.workloads import Workload


@dataclass(frozen=True)
class Tool:
    """An apply command, short of the file, namespace and kubeconfig that all take alike."""

    name: str
    command: timing.Command

    def time(self, workload: Workload, namespace: str, kubeconfig: Path) -> float:
        return timing.seconds(
            [*self.command, "-f", workload.file, "-n", namespace, "--kubeconfig", kubeconfig]
        )


@dataclass(frozen=True)
class Measurement:
    """The seconds and the CPU of each repeat, by the tool's name."""

    scenario: Scenario
    phase: Phase
    seconds: dict[str, list[float]] = field(default_factory=dict)
    cpu: dict[str, list[timing.Cpu]] = field(default_factory=dict)

    def ratio(self, tool: str = "flotil") -> float:
        return median(self.seconds["kubectl"]) / median(self.seconds[tool])

    @property
    def floor(self) -> float:
        return self.scenario.floors[self.phase]

    @property
    def meets_floor(self) -> bool:
        return self.ratio() >= self.floor


def contenders(kubectl: Path, folder: Path) -> list[Tool]:
    return [
        Tool("flotil", [Path(sys.executable).with_name("flotil"), "apply", "--name", "bench"]),
        Tool("kubectl", [kubectl, "apply", "--server-side", "--cache-dir", folder / "cache"]),
        Tool("bare loop", [sys.executable, "-P", bare.__file__]),
    ]


def in_turn(tools: list[Tool], repeat: int) -> list[Tool]:
    return tools[repeat % len(tools) :] + tools[: repeat % len(tools)]


def measure(
    cluster: Cluster,
    scenario: Scenario,
    tools: list[Tool],
    workload: Workload,
    *,
    warm_up: Workload,
    repeats: int,
) -> list[Measurement]:
    first, unchanged = Measurement(scenario, "first"), Measurement(scenario, "unchanged")
    with cluster.at_distance(scenario.round_trip) as kubeconfig:
        # kubectl caches discovery by the server's address, so each scenario warms it anew.
        for tool in tools:
            tool.time(warm_up, cluster.fresh_namespace(), kubeconfig)
        for repeat in range(repeats):
            for tool in in_turn(tools, repeat):
                namespace = cluster.fresh_namespace()
                first_then_unchanged(
                    (first, unchanged),
                    tool,
                    f"{repeat + 1}/{repeats}",
                    partial(
                        Tool.time, workload=workload, namespace=namespace, kubeconfig=kubeconfig
                    ),
                    partial(cluster.verify, workload, namespace),
                )
    return [first, unchanged]


def first_then_unchanged(
    measurements: tuple[Measurement, Measurement],
    tool: Tool,
    turn: str,
    time: Callable[[Tool], float],
    verify: Callable[[], object],
) -> None:
    """`verify` raises unless the work is done, and gives the objects' versions."""
    versions = []
    for measurement in measurements:
        before = timing.Cpu.so_far()
        seconds = time(tool)
        measurement.cpu.setdefault(tool.name, []).append(before.until_now())
        versions.append(verify())
        measurement.seconds.setdefault(tool.name, []).append(seconds)
        step = f"{measurement.scenario.name} {turn} {tool.name} {measurement.phase}"
        print(f"{step}: {seconds:.2f} s", file=sys.stderr)
    if versions[0] != versions[1]:
        raise timing.BenchError(f"{tool.name} changed objects in an unchanged apply")
