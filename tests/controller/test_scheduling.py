"""What a busy or disturbed controller asks of real members, and in which order."""

import contextlib
import json
from collections import Counter

import pytest

from flotil.controller.drift.detector import DriftDetector
from flotil.controller.drift.watcher import DriftWatcher
from flotil.controller.runtime.queue import Priority, PriorityQueue
from flotil.controller.runtime.sharding import LeaseTiming
from flotil.controller.settings import Timing
from flotil.controller.target.reconciler import TargetReconciler
from flotil.engine import BundleId, InventoryEntry, InventoryStore
from flotil.kube import CONFIG_MAPS, lock
from flotil.manifests import ObjectRef
from tests.controller.test_faults import cuttable
from tests.controller.world import metric, settings, until_version
from tests.fleet.registry import builders
from tests.support import objects
from tests.support.harness import eventually

pytestmark = pytest.mark.long

EDIT = {"data": {"version": "edited"}}


@contextlib.contextmanager
def watch_listings(world):
    """Gives a function that counts the listings of the world's namespace on `one`, by kind."""
    log = world.sandbox.audit_log(world.one.client.name)
    start = log.stat().st_size

    def count():
        events = map(json.loads, log.read_bytes()[start:].split(b"\n")[:-1])
        return Counter(
            event["objectRef"]["resource"]
            for event in events
            if event["verb"] == "list"
            and event["objectRef"].get("namespace") == world.namespace
            and "labelSelector" not in event["requestURI"]
        )

    yield count


async def test_a_restart_lists_each_kind_once_and_repairs_before_it_checks(world, monkeypatch):
    await world.register("one", world.one)
    names = [f"app-{number}" for number in range(4)]
    async with world.controller():
        apps = [await world.bundle(n, settings("1", n), objects.secret(n, a="b")) for n in names]
        for app in apps:
            await app.until()
    await world.one.patch(settings("1", names[-1]), EDIT)
    await world.one.delete(settings("1", names[-2]))

    submit, reconcile, checks, reconciled = PriorityQueue.submit, TargetReconciler._act, [], set()

    def hold_routine_checks(queue, item):
        checks.append((queue, item)) if item.priority is Priority.ROUTINE else submit(queue, item)

    async def act(self, action, ctx):
        reconciled.add(ctx.bundle.key.name)
        return await reconcile(self, action, ctx)

    monkeypatch.setattr(PriorityQueue, "submit", hold_routine_checks)
    monkeypatch.setattr(TargetReconciler, "_act", act)
    with watch_listings(world) as listings:
        async with world.controller(timing={"leases": LeaseTiming(lease=60)}):
            for name in names[-2:]:
                await until_version(world.one, "1", name)
            assert reconciled == set(names[-2:])
            for check in checks:
                submit(*check)
            await eventually(lambda: reconciled == set(names))
            await eventually(lambda: len(listings()) == 2)
        assert listings() == {"configmaps": 1, "secrets": 1}


async def test_a_bundle_joins_a_watch_without_a_listing_and_misses_no_change(world):
    client, asked = world.one.client, {}
    watcher = DriftWatcher(client, Timing())

    async def written(name):
        address = CONFIG_MAPS, world.namespace, name
        live = await client.apply(*address, settings("1", name), manager="flotil/test")
        ref, version = ObjectRef.of(live), live["metadata"]["resourceVersion"]
        return {
            ref: InventoryEntry(
                ref=ref, version="v1", plural="configmaps", resource_version=version
            )
        }

    def subscribe(name, entries):
        detector = DriftDetector(lambda _, priority: asked.update({name: priority}), None, 60)
        detector.entries = entries
        watcher.subscribe(detector)

    try:
        with watch_listings(world) as listings:
            subscribe("first", await written("a") | await written("b"))
            await world.one.delete(settings("1", "a"))
            await eventually(lambda: "first" in asked)
            names = "same", "edited", "deleted", "replaced", "later"
            entries = {name: await written(name) for name in names}
            await world.one.patch(settings("1", "edited"), EDIT)
            await world.one.delete(settings("1", "deleted"))
            await world.one.delete(settings("1", "replaced"))
            await world.one.create(settings("2", "replaced"))
            del asked["first"]
            await world.one.delete(settings("1", "b"))
            await eventually(lambda: "first" in asked)  # The watch has passed all of that.
            for name in names:
                subscribe(name, entries[name])
            await world.one.patch(settings("1", "later"), EDIT)
            await eventually(lambda: asked.keys() >= set(names[1:]))
            assert asked == dict.fromkeys(("first", *names[1:]), Priority.REPAIR)
            assert await eventually(listings) == {"configmaps": 1}
    finally:
        await watcher.aclose()


async def test_a_member_that_returns_is_retried_without_waiting_for_the_back_off(world, tmp_path):
    real = world.config_of(world.one)
    trust = {"certificate-authority-data": builders.b64(real.ca_data)}
    (tmp_path / "one").write_text(builders.kubeconfig(real.server, cluster=trust, token=real.token))
    async with cuttable(tmp_path / "one") as line, world.controller() as manager:
        [targets] = (each for each in manager._reconcilers if isinstance(each, TargetReconciler))
        usual = targets._controller._retry_delay
        targets._controller._retry_delay = lambda *args: 3600 if line.down else usual(*args)
        line.cut()
        await world.register("one", server=line.server)
        shop = await world.bundle("shop", settings("1"))
        await shop.until_on("one", "Unreachable")
        await eventually(lambda: metric(manager, "flotil_cluster_unreachable"))
        await eventually(lambda: metric(manager, "flotil_rollout_stalled"))
        await eventually(lambda: not manager._hub.member_queue.running)
        refused = line.refused
        await eventually(lambda: line.refused > refused + 1)
        line.mend()
        await shop.until()
        await eventually(lambda: not metric(manager, "flotil_cluster_unreachable"))


async def test_a_lock_that_this_process_left_behind_is_not_observed_again(world, monkeypatch):
    class HeldError(Exception):
        pass

    def on_held(_):
        raise HeldError

    store = InventoryStore(world.one.client, BundleId("shop", world.namespace))
    own = lock.RecordLock(store, await store.read(), AssertionError)
    await own.take(lambda base, value: store.write(base, {}, {}, value))
    monkeypatch.setattr(lock, "EXPIRY", 3600)
    with pytest.raises(HeldError):
        await lock.read_when_unlocked(store, on_held)
    monkeypatch.setattr(lock, "EXPIRY", 0)
    assert (await lock.read_when_unlocked(store, on_held)).lock == own.stored.lock
    await store.set_lock(own.stored, '{"id": "of another process"}')
    with pytest.raises(HeldError):
        await lock.read_when_unlocked(store, on_held)
