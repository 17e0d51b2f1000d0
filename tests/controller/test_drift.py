"""Hand edits, status churn and rival controllers on real members."""

import asyncio
import functools

import pytest

from tests.controller.world import metric, settings, until_version, version_on, writes
from tests.support import objects
from tests.support.harness import eventually

EDIT = {"data": {"version": "edited"}}
GATED = {"stages": [{"clusters": {"names": ["one"]}}, {"name": "rest", "approval": True}]}


def runs(manager):
    return metric(manager, "flotil_operation_seconds_count")


async def test_each_sort_of_edit_is_repaired_through_watches_that_bundles_share(world):
    web, service = objects.deployment("web", 2), objects.service("web")
    role = objects.role(world.namespace, ("", "pods", "get"), kind="ClusterRole")
    shared = objects.annotated(settings("1", "common"), {"flotil.dev/shared": "true"})
    await world.register("one", world.one)
    async with world.controller() as manager:
        shop = await world.bundle("shop", web, service, role, shared, settings("1"))
        blog = await world.bundle("blog", settings("1", "blog"))
        await shop.until()
        await blog.until()

        async def has(manifest, check):
            live = await world.one.get(manifest)
            return live and check(live)

        [connection] = manager._hub.connections._open
        assert sorted(resource.kind for resource, _ in connection.drift_watcher.watches) == [
            "ClusterRole", "ConfigMap", "Deployment", "Service",
        ]  # fmt: skip
        for name in ("settings", "common", "blog"):
            await world.one.patch(settings("1", name), EDIT)
            await until_version(world.one, "1", name)
        await world.one.delete(service)
        await eventually(lambda: world.one.is_there(service))
        await world.one.patch(web, {"spec": {"replicas": 5}}, subresource="scale")
        await eventually(lambda: has(web, lambda live: live["spec"]["replicas"] == 2))
        await world.one.patch(role, {"rules": []})
        await eventually(lambda: has(role, lambda live: live["rules"]))
        await world.one.patch(settings("1"), {"metadata": {"labels": None}, **EDIT})
        await until_version(world.one, "1")

        repairs = functools.partial(metric, manager, "flotil_drift_repairs_total", bundle="shop")
        await eventually(lambda: repairs() >= 6)
        await shop.until(number=1)
        assert "Repaired" in await shop.events()
        await shop.delete()


@pytest.mark.long
async def test_churn_makes_no_storm_and_lost_health_is_noticed(world):
    group = f"{world.namespace}.test"
    await world.one.create(objects.crd(group, status=True))
    widget = objects.widget(group, "w", size=1)
    await world.one.address(widget)
    await world.register("one", world.one)

    async def report(ready, beat=0):
        status = {"conditions": [{"type": "Ready", "status": ready}], "beat": beat}
        await world.one.patch(widget, {"status": status}, subresource="status")

    async with world.controller() as manager:
        shop = await world.bundle("shop", widget, settings("1"), settings("1", "other"))
        await eventually(lambda: world.one.is_there(widget))
        await report("True")
        await shop.until()
        before = runs(manager)
        for beat in range(60):
            await report("True", beat)
            await world.one.patch(settings("1"), {"metadata": {"annotations": {"beat": str(beat)}}})
        # An edit is not made to wait for the churn's slow looks.
        await world.one.patch(settings("1", "other"), EDIT)
        await until_version(world.one, "1", "other")
        assert runs(manager) - before < 15

        await report("False")
        await shop.until("Progressing")
        # The run is waiting for the widget, and still this is repaired. The second time, it is an
        # object that the waiting run has written itself.
        for _ in range(2):
            await world.one.patch(settings("1", "other"), EDIT)
            await until_version(world.one, "1", "other")
        await report("True")
        await shop.until()
    await world.one.clean_up()


@pytest.mark.long
async def test_an_object_that_a_rival_keeps_changing_is_reported_and_backed_off(world):
    await world.register("one", world.one)
    rounds = 0

    async def rival():
        nonlocal rounds
        while True:
            await world.one.patch(settings("1"), EDIT)
            await until_version(world.one, "1")
            rounds += 1

    async with world.controller(timing={"quiet": 3}):
        shop = await world.bundle("shop", settings("1"))
        await shop.until()
        fighting = asyncio.create_task(rival())
        await shop.until("Drifted", saying="keeps changing ConfigMap/")
        fighting.cancel()
        assert rounds < 10
        await shop.until()
        assert await version_on(world.one) == "1"


@pytest.mark.long
async def test_report_only_applies_revisions_and_leaves_drift(world):
    await world.register("one", world.one)
    async with world.controller():
        shop = await world.bundle("shop", settings("1"), drift="report")
        await shop.until()
        await world.one.patch(settings("1"), EDIT)
        await shop.until("Drifted", saying="data.version")
    async with world.requests(world.one) as requests, world.controller() as manager:
        await eventually(lambda: runs(manager))
        assert writes(requests()) == []
        assert (await shop.status())["clusters"] == {"selected": 1, "drifted": 1}
        await shop.publish(settings("2"))
        await shop.until(number=2)
        await world.one.patch(settings("1"), EDIT)
        await shop.until("Drifted")
        await shop.change(drift="repair")
        await shop.until(number=2)
        assert await version_on(world.one) == "2"


@pytest.mark.long
async def test_repair_does_not_roll_a_held_revision_out(world):
    await world.register_both()
    async with world.controller():
        shop = await world.bundle("shop", settings("1"), rollout=GATED)
        await shop.annotate("approve", await shop.asked())
        await shop.until()
        await shop.publish(settings("2"))
        await shop.until("AwaitingApproval", number=2)  # The old approval is of no use.
        await world.two.patch(settings("1"), EDIT)
        await until_version(world.two, "1")
    async with world.controller():
        # The ConfigMap no longer has revision 1, and nor has this process, but the cluster has.
        await world.two.patch(settings("1"), EDIT)
        await until_version(world.two, "1")
    await world.two.client.request("DELETE", f"/api/v1/namespaces/{world.namespace}/secrets")
    async with world.controller():
        await world.two.patch(settings("1"), EDIT)
        await shop.until_on("two", "Drifted")
        assert await version_on(world.two) == "edited"
        await shop.annotate("approve", await shop.asked())
        await shop.until(number=2)
        assert await version_on(world.two) == "2"
