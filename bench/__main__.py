"""Time `flotil apply` against `kubectl apply --server-side` on a local control plane."""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

from bench import contest, report, workloads
from bench.cluster import Cluster
from bench.scenarios import FULL_SIZE, SCENARIOS
from bench.timing import BenchError
from flotil.errors import FlotilError
from flotil.sandbox import running


def main() -> int:
    options = _options()
    # Unwind as for Ctrl-C, which ends the timed process, the relay and the sandbox.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        return 0 if _benchmark(options.scenario, options.objects, options.repeats) else 1
    except (BenchError, FlotilError) as error:
        print(f"error: {error}", file=sys.stderr)
        if isinstance(error, FlotilError) and error.remedy:
            print(error.remedy, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _benchmark(only: str | None, objects: int, repeats: int) -> bool:
    """Print the report, and say whether every floor that applies was met."""
    load = os.getloadavg()[0]
    measurements = []
    with (
        tempfile.TemporaryDirectory(prefix="flotil-bench-") as temporary,
        running(1, progress=True) as sandbox,
    ):
        folder = Path(temporary)
        cluster = Cluster(sandbox, folder)
        versions = cluster.versions()
        tools = contest.contenders(sandbox.kubectl, folder)
        workload = workloads.small_objects(objects, folder)
        warm_up = workloads.small_objects(workloads.ONE_OF_EACH, folder)
        for scenario in SCENARIOS:
            if only in (None, scenario.name):
                measurements += contest.measure(
                    cluster, scenario, tools, workload, warm_up=warm_up, repeats=repeats
                )
    judged = objects == FULL_SIZE
    print(report.table(measurements, judged=judged), end="\n\n")
    print(report.conditions(workload, repeats, versions, load))
    return not judged or all(measured.meets_floor for measured in measurements)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "--repeats", type=_count, default=3, help="runs of each kind (default: %(default)s)"
    )
    parser.add_argument(
        "--objects",
        type=_count,
        default=FULL_SIZE,
        help="objects in the file; floors are judged only at the default, %(default)s",
    )
    parser.add_argument(
        "--scenario", choices=[each.name for each in SCENARIOS], help="run only this one"
    )
    return parser.parse_args()


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
