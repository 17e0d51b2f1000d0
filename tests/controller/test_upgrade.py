"""A hub that the last release's controller ran carries on under this one.

That release's source is taken from the repository's history, and runs as a process.
"""

import asyncio
import json

import pytest

from flotil.controller.manager import Manager
from flotil.controller.settings import Settings
from flotil.errors import ClusterError
from tests.controller.world import settings, until_version, version_on
from tests.support import objects
from tests.support.hub import install_hub

CANARY = {"selector": {"matchLabels": {"ring": "canary"}}}
GATED = {"stages": [{"clusters": CANARY, "soak": "1s"}, {"approval": True}]}
STAGED = {
    "rollout": GATED,
    "deletionPolicy": "orphan",
    "exports": [
        {
            "key": "version",
            "fromResource": {"apiVersion": "v1", "kind": "ConfigMap", "name": "staged"},
            "jsonPath": ".data.version",
        }
    ],
}
EDIT = {"data": {"version": "edited"}}


async def versions(world):
    """The resourceVersion of each of the bundles' objects on each member."""
    found = {}
    for member in (world.one, world.two):
        for name in ("plain", "staged", "held", "reported", "shared"):
            live = await member.get(settings("", name))
            found[member.client.name, name] = live and live["metadata"]["resourceVersion"]
    return found


@pytest.mark.long
async def test_a_hub_of_the_last_release_carries_on(world, old_flotil, tmp_path):
    with old_flotil("install", "--crds-only", "--print", "-o", "json") as printing:
        definitions = json.loads(printing.stdout.read())["items"][1:]
    for definition in definitions:
        await world.put(definition)
    tenant = await world.tenant()
    await world.register_both()
    flags = "--kubeconfig", world.kubeconfig, "--shared-namespace", world.namespace
    try:
        with old_flotil("controller", *flags):
            plain = await world.bundle("plain", settings("1", "plain"))
            reported = await world.bundle("reported", settings("1", "reported"), drift="report")
            shared = await world.bundle("shared", settings("1", "shared"), tenant=tenant)
            staged = await world.bundle("staged", settings("1", "staged"), **STAGED)
            held = await world.bundle("held", settings("1", "held"), rollout=GATED)
            for app in (staged, held):
                await app.annotate("approve", await app.asked())
            for app in (plain, reported, shared, staged, held):
                await app.until(number=1)
            await held.publish(settings("2", "held"))
            await held.until("AwaitingApproval", number=2)
        await world.one.patch(settings("", "reported"), EDIT)
        before = await versions(world)

        too_early = Manager(world.config_of(world.hub), Settings(namespace="flotil-system"))
        with pytest.raises(ClusterError, match="older release") as refusal:
            await too_early.run()
        assert "flotil install" in refusal.value.remedy
    finally:
        await asyncio.to_thread(install_hub, world.sandbox, tmp_path)

    async with world.controller(shared_namespaces=frozenset({world.namespace})):
        await shared.until("Failed", saying="Set spec.serviceAccountName")
        await reported.until("Drifted", number=1)
        for app in (plain, staged):
            for cluster in ("one", "two"):
                await app.until_on(cluster, "Ready", contentReady=True)
            await app.until(number=1)
        await held.until("AwaitingApproval", number=2, saying="/stage-2-")
        assert await versions(world) == before

        await world.two.delete(objects.config_map("staged"))
        await until_version(world.two, "1", "staged")
        assert await version_on(world.two, "held") == "1"
        await held.annotate("approve", await held.asked())
        await held.until(number=2)
        assert await version_on(world.two, "held") == "2"

        await held.annotate("rollback", (await held.status())["rolloutId"])
        # The canary had this change before the upgrade, so nothing is known of what it had earlier.
        await held.until("RollbackFailed", saying="return two to manifests")
        await held.annotate("approve", await held.asked())
        await held.until("RolledBack", saying="two returned")
    assert await version_on(world.two, "held") == "1"
