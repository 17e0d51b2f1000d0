"""Run flotil processes against each other, with their writes made to collide.

Each process reaches the sandbox through a relay of its own. The first write to each contested
object is held until every process has sent one, so all of them have planned from the same state.
"""

import asyncio
import json
from collections import defaultdict
from typing import NamedTuple

from tests.cli import processes
from tests.support.relay import is_write, relayed


def kubeconfig_for(relay, path):
    """Write a kubeconfig that leads to the relay."""
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "relayed",
        "clusters": [{"name": "relayed", "cluster": {"server": relay.cluster._config.server}}],
        "contexts": [{"name": "relayed", "context": {"cluster": "relayed"}}],
    }
    path.write_text(json.dumps(config))
    return path


class Outcome(NamedTuple):
    status: int
    output: str


class StartingGate:
    """`first` maps each contested name to the runner whose write lands first, or None for a tie."""

    def __init__(self, first, runners):
        self._first = first
        self._arrived = defaultdict(set)
        self._barriers = defaultdict(lambda: asyncio.Barrier(runners))
        self._landed = defaultdict(asyncio.Event)
        self.collided = set()

    def intercept_for(self, runner):
        async def intercept(request, forward):
            name = request.path.rpartition("/")[2]
            if not is_write(request) or name not in self._first or runner in self._arrived[name]:
                return await forward()
            self._arrived[name].add(runner)
            await self._barriers[name].wait()
            self.collided.add(name)
            if self._first[name] not in (runner, None):
                await self._landed[name].wait()
            response = await forward()
            self._landed[name].set()
            return response

        return intercept


async def race(kube, folder, first, **commands):
    """Run one process for each bundle, given as name=(arguments, manifests). Gives each Outcome."""
    gate = StartingGate(first, len(commands))

    async def run(bundle, arguments, manifests):
        async with relayed(kube.sandbox) as relay:
            relay.intercept = gate.intercept_for(bundle)
            kubeconfig = kubeconfig_for(relay, folder / f"{bundle}.kubeconfig")
            where = ("-n", kube.namespace, "--kubeconfig", kubeconfig, "--timeout", "45s")
            text = "\n---\n".join(map(json.dumps, manifests))
            command = (*arguments, "--name", bundle, *where)
            done = await asyncio.to_thread(processes.run, *command, stdin=text)
            return Outcome(done.returncode, done.stderr + done.stdout)

    async with asyncio.TaskGroup() as tasks:
        running = {name: tasks.create_task(run(name, *what)) for name, what in commands.items()}
    outcomes = {name: task.result() for name, task in running.items()}
    assert gate.collided == set(first), outcomes
    return outcomes
