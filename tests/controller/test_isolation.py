"""What is wrong with one tenant's objects or clusters holds up no other."""

import asyncio
import json
import math
import time
from dataclasses import replace

import pytest

from flotil.controller.bundle.resources import BUNDLES
from flotil.controller.runtime import controller
from flotil.controller.runtime.queue import PriorityQueue
from flotil.controller.settings import Timing
from flotil.kube import CONFIG_MAPS, Client
from tests.controller.world import BRISK, HostedApp, settings
from tests.support.harness import eventually


def nested(body, key, depth):
    """As JSON, with maps that deep in place of "?"."""
    return json.dumps(body).replace('"?"', f'{{"{key}":' * depth + "{}" + "}" * depth).encode()


async def test_objects_nested_deeper_than_python_reads_fail_alone(world):
    other = await world.tenant()
    spec = {"sources": [{"helm": {"chart": "c", "values": "?"}}], "clusters": {"selector": {}}}
    fields = {"manager": "m", "operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1"}
    managed = {"metadata": {"managedFields": [fields | {"fieldsV1": "?"}]}}
    await world.register("one", world.one)
    async with Client(world.config_of(world.hub), max_depth=50) as admin:

        async def create(name):
            body = HostedApp(world, name, other).manifest | {"spec": spec}
            await admin.create(BUNDLES, other, nested(body, "a", 1100))

        async def refused(name):
            conditions = (await admin.get(BUNDLES, other, name))["status"].get("conditions")
            return conditions and "nested more than" in conditions[0]["message"]

        try:
            await create("listed")
            await admin.create(CONFIG_MAPS, other, {"metadata": {"name": "deep"}})
            await admin.request(
                "PATCH",
                CONFIG_MAPS.path(other, "deep"),
                body=nested(managed, "f:a", 1100),
                content_type="application/merge-patch+json",
            )
            async with world.controller():
                await create("watched")
                await (await world.bundle("shop", settings("1"))).until()
                await eventually(lambda: refused("listed"))
                await eventually(lambda: refused("watched"))
        finally:
            await admin.delete(CONFIG_MAPS, other, "deep")
            for item in (await admin.list(BUNDLES, other)).items:
                address = BUNDLES, other, item["metadata"]["name"]
                await admin.patch(*address, {"metadata": {"finalizers": None}})
                await admin.delete(*address)


@pytest.mark.parametrize("ending", ["it falls silent", "it has had its time"])
async def test_a_slow_run_keeps_its_worker_while_it_writes(monkeypatch, ending):
    monkeypatch.setattr(controller, "_MIN_HOLD", 0)
    monkeypatch.setattr(controller, "_IDLE_AFTER", 0.01)
    monkeypatch.setattr(controller, "_MAX_HOLD", 600 if ending == "it falls silent" else 0.05)
    started, asked = [], []

    async def reconcile(key):
        started.append((key, len(asked)))
        await asyncio.Event().wait()

    def written_at(key):
        asked.append(key)
        return -math.inf if ending == "it falls silent" and len(asked) > 3 else time.monotonic()

    async with PriorityQueue(1) as queue:
        runs = controller.Controller(
            queue, "test", reconcile, Timing().retry_delay, written_at=written_at
        )
        runs.enqueue("first")
        await eventually(lambda: started)
        runs.enqueue("second")
        await eventually(lambda: len(started) == 2)
    assert started[1][1] >= (4 if ending == "it falls silent" else 1)


async def test_retries_on_silent_clusters_take_no_worker(world, monkeypatch):
    monkeypatch.setattr(controller, "_MIN_HOLD", 600)
    held, silent = [], False

    def accept(_, writer):
        held.append(writer) if silent else writer.close()

    patient = {"members": replace(BRISK, first_answer=600, answer=600)}
    async with await asyncio.start_server(accept, "127.0.0.1", 0) as server:
        await world.register(
            "dead", server=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        )
        await world.register("one", world.one)
        try:
            async with world.controller(workers=1, timing=patient):
                far = await world.bundle("far", settings("1"), clusters={"names": ["dead"]})
                await far.until_on("dead", "Unreachable")
                silent = True
                await eventually(lambda: held)
                near = await world.bundle("near", settings("1"), clusters={"names": ["one"]})
                await near.until()
        finally:
            for writer in held:
                writer.close()
