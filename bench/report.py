"""Put the figures, and the machine that gave them, as Markdown."""

import os
import platform
import re
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median

from bench.contest import Measurement
from bench.workloads import Workload


def table(measurements: Sequence[Measurement], *, judged: bool) -> str:
    rows = [["Scenario", "Apply", "kubectl (s)", "flotil (s)", "Ratio", "Floor", "Bare ratio"]]
    for measured in measurements:
        verdict = "met" if measured.meets_floor else "MISSED"
        rows.append(
            [
                measured.scenario.name,
                measured.phase,
                spread(measured.seconds["kubectl"]),
                spread(measured.seconds["flotil"]),
                f"{measured.ratio():.2f}",
                f"{measured.floor:g}, {verdict if judged else 'not judged'}",
                f"{measured.ratio('bare loop'):.2f}",
            ]
        )
    return f"{grid(rows)}\n\n{_profile(measurements)}"


def _profile(measurements: Sequence[Measurement]) -> str:
    """Where the cores were during flotil's runs, and the bare loop's."""
    rows = [["Scenario", "Apply", "Tool", "Wall (s)", "Its CPU (s)", "Other CPU (s)"]]
    for measured in measurements:
        for tool in ("flotil", "bare loop"):
            columns = measured.seconds[tool], *zip(*measured.cpu[tool], strict=True)
            medians = (f"{median(column):.2f}" for column in columns)
            rows.append([measured.scenario.name, measured.phase, tool, *medians])
    return grid(rows)


def grid(rows: list[list[str]]) -> str:
    """A table whose first row is its heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def conditions(workload: Workload, repeats: int, versions: dict[str, str], load: float) -> str:
    kinds = Counter(each["kind"] for each in workload.objects).most_common()
    return (
        f"- Objects: {', '.join(f'{count} {kind}' for kind, count in kinds)}\n"
        f"- Times: median (least to most) of {repeats}; ratio: kubectl's median over the tool's\n"
        f"{machine(versions, load)}"
    )


def machine(versions: dict[str, str], load: float) -> str:
    versions = {"flotil": version("flotil"), "Python": platform.python_version(), **versions}
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"- Machine: {_processor()}, {memory:.1f} GiB, {platform.system()} {platform.machine()}; "
        f"load average {load:.1f} at the start\n"
        f"- Versions: {', '.join(f'{name} {number}' for name, number in versions.items())}"
    )


def spread(seconds: Sequence[float]) -> str:
    return f"{median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"


def _processor() -> str:
    if platform.system() != "Linux":
        return f"{os.cpu_count()} CPUs ({platform.processor()})"
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{len(os.sched_getaffinity(0))} CPUs ({model[1] if model else 'unnamed'})"
