"""Play seeded fault schedules against real API servers, and print what broke."""

import argparse
import asyncio
import contextlib
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from flotil import ClusterError
from flotil.kube import load_config
from flotil.sandbox import running
from tests.chaos.arena import Arena
from tests.chaos.hub_arena import HubArena
from tests.chaos.move_schedule import MoveArena
from tests.chaos.sabotage import NOTICED_BY, SABOTAGE
from tests.support.harness import DATA


class Kind(NamedTuple):
    arena: type
    schedules: int
    at_once: int


KINDS = {
    "apply": Kind(Arena, 1000, 24),
    "hub": Kind(HubArena, 300, 12),
    "move": Kind(MoveArena, 100, 8),
}

# The sandbox starts an API server again five times at most.
_RESTARTS = 6


async def restart_servers(arena, sandbox, schedules):
    """SIGKILL each API server in turn, at even steps through the run."""
    count = min(_RESTARTS, schedules // 50)
    for number in range(count):
        while arena.tally["schedule"] < schedules * (number + 1) // (count + 1):
            await asyncio.sleep(0.2)
        index = number % 2
        port = urlsplit(load_config(sandbox.kubeconfig, sandbox.contexts[index]).server).port
        arena.restarts += 1
        os.kill(_descendant_with(f"--secure-port={port}"), signal.SIGKILL)
        async with asyncio.timeout(180):
            while not await _is_ready(arena.clients[index]):
                await asyncio.sleep(0.5)
        arena.restarts += 1
        arena.tally["API server restart"] += 1


async def _is_ready(client):
    await asyncio.sleep(1)
    try:
        await client.request("GET", "/api/v1/namespaces/default")
        await client.discover()
    except ClusterError:
        return False
    return True


def _descendant_with(argument):
    """Among the processes that this one started, on Linux."""
    found = [os.getpid()]
    for pid in found:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if argument in Path(f"/proc/{pid}/cmdline").read_text().split("\0"):
                return pid
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                found += map(int, children.read_text().split())
    raise LookupError(f"no process of ours has {argument}")


async def play(options, sandbox, folder):
    seeds = range(options.first, options.first + options.schedules)
    arena = KINDS[options.kind].arena(sandbox, folder)
    arena.without, arena.lease = options.without, options.lease
    async with arena.opened(), asyncio.TaskGroup() as tasks:
        # Only the schedules of `apply` allow for a server that does not answer their own reads.
        count = len(seeds) if options.kind == "apply" else 0
        restarting = tasks.create_task(restart_servers(arena, sandbox, count))
        async with asyncio.timeout(900 + 20 * len(seeds)):
            await arena.play(seeds, options.at_once, until_found=bool(options.without))
        restarting.cancel()
    return arena


def play_kind(options):
    """Print the findings and the tally. Gives whether all schedules were clean."""
    kind, started, before = KINDS[options.kind], time.monotonic(), _cpu_seconds()
    options.schedules = options.schedules or kind.schedules
    options.at_once = options.at_once or kind.at_once
    with (
        SABOTAGE[options.without]() if options.without else contextlib.nullcontext(),
        tempfile.TemporaryDirectory(prefix="flotil-chaos-") as folder,
        running(kind.arena.SERVERS, progress=True) as sandbox,
    ):
        arena = asyncio.run(play(options, sandbox, Path(folder)))
        used = _cpu_seconds() - before
    for seed, finding in sorted(arena.findings.items()):
        print(f"{options.kind} seed {seed}: {finding}\n")
    for what, count in sorted(arena.tally.items()):
        print(f"{count:8} {what}")
    print(
        f"{len(arena.findings)} of {arena.tally['schedule']} {options.kind} schedules broke a "
        f"promise, in {time.monotonic() - started:.0f} s and {used:.0f} CPU s besides the servers'"
    )
    return not arena.findings


def _cpu_seconds():
    return sum(os.times()[:4])


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--kind", choices=KINDS, help="the default is each in turn")
    parser.add_argument("--schedules", type=int, help="of each kind")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--at-once", type=int, help="schedules side by side")
    parser.add_argument("--without", choices=SABOTAGE, help="take out a safeguard")
    parser.add_argument("--lease", type=int, default=HubArena.lease, help="a replica's, in seconds")
    options = parser.parse_args()
    kinds = [options.kind] if options.kind else list(KINDS)
    if options.without:
        kinds = [kind for kind in kinds if options.without in NOTICED_BY[kind]][:1]
        if not kinds:
            parser.error(f"--kind {options.kind} does not depend on {options.without}")
    if "move" in kinds and not DATA.is_dir():
        parser.error(f"moves need the CRDs in {DATA}; choose another --kind")
    clean = [play_kind(argparse.Namespace(**vars(options) | {"kind": kind})) for kind in kinds]
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
