"""Run one benchmark, as `python -m bench NAME [FLAGS]`, or with no name all of them in turn.

A benchmark is a module of this package with `main(arguments) -> bool`. It prints its report, and
says whether every floor that applies was met.
"""

import importlib
import signal
import sys

from bench.timing import BenchError
from flotil.errors import FlotilError

BENCHMARKS = (
    "apply",
    "history",
    "peers",
    "fleet",
    "project",
    "charts",
    "drift",
    "move",
    "scale",
    "hub_sharing",
    "hub_priority",
    "hub_scale",
    "argocd",
    "push",
    "ui",
)


def main(arguments: list[str]) -> int:
    names, flags = arguments[:1] or list(BENCHMARKS), arguments[1:]
    if names[0] not in BENCHMARKS:
        print(f"usage: python -m bench [{'|'.join(BENCHMARKS)} [--help] [FLAGS]]", file=sys.stderr)
        return 0 if names[0] in ("-h", "--help") else 2
    # Unwind as for Ctrl-C, which ends the timed process, the relay and the sandbox.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        met = []
        for name in names:
            print(f"\n## {name}\n", flush=True)
            met.append(importlib.import_module(f"bench.{name}").main(flags))
    except (BenchError, FlotilError) as error:
        print(f"error: {error}", file=sys.stderr)
        if isinstance(error, FlotilError) and error.remedy:
            print(error.remedy, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
