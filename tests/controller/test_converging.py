"""From a Bundle on the hub to ready members, and staying there."""

import asyncio
import functools

import pytest
import yaml

from tests.controller.world import CONTROLLER, metric, settings, until_version, version_on, writes
from tests.fleet.registry import builders
from tests.support import objects, servers
from tests.support.harness import DATA, eventually, needs_data, unique

EVERYTHING = ("*", "*", "*")


async def test_bundles_from_a_config_map_and_from_git_reach_every_cluster(world, tmp_path):
    repository = servers.Repository(tmp_path / "git" / "app")
    first = repository.commit({"app.yaml": yaml.safe_dump(settings("1", "from-git"))})
    await world.put(objects.secret("login", **servers.login()))
    await world.register("one", world.one, labels={"tier": "edge"})
    edge = {"selector": {"matchLabels": {"tier": "edge"}}}
    with servers.https_server(tmp_path / "tls", servers.repositories_in(tmp_path / "git")) as git:
        async with world.controller(hosts=(git.host,)):
            shop = await world.bundle(
                "shop",
                objects.deployment("web"),
                settings("${REGION}"),
                clusters=edge,
                substitute="values",
                vars={"REGION": "eu"},
            )
            source = {"git": {"url": f"{git.url}/app", "secretRef": {"name": "login"}}}
            app = await world.bundle("app", sources=[source], clusters=edge, interval="1s")
            wait = ("wait", "--for=condition=Ready", "--timeout=170s", "bundle/shop", "bundle/app")
            await asyncio.to_thread(world.hub.kubectl, *wait)
            assert (await world.one.get(objects.deployment("web")))["status"]["readyReplicas"] == 1
            assert await version_on(world.one, "from-git") == "1"
            status = await app.status()
            assert first in status["sources"][0]["revision"]
            conditions = {each["type"]: each["status"] for each in status["conditions"]}
            assert conditions == {"Ready": "True", "Reconciling": "False", "Stalled": "False"}

            region = {"vars.flotil.dev/REGION": "fr"}
            await world.register("two", world.two, labels={"tier": "edge"}, annotations=region)
            await shop.until(ready="2/2", number=1)
            assert [await version_on(each) for each in (world.one, world.two)] == ["eu", "fr"]

            repository.commit({"app.yaml": yaml.safe_dump(settings("2", "from-git"))})
            await app.until(ready="2/2", number=2)
            assert await version_on(world.two, "from-git") == "2"

            await shop.publish(settings("new"))
            await shop.until(number=2)
            assert await world.two.is_gone(objects.deployment("web"))
            assert (await shop.events()).count("NewRevision") == 2


@pytest.mark.long
@needs_data
async def test_a_kind_of_registration_installed_later_and_its_rotated_credential(world):
    crd = yaml.safe_load((DATA / "crds/cluster-api/cluster.x-k8s.io_clusters.yaml").read_bytes())
    real = world.config_of(world.one)

    async def issue(account):
        await world.account(world.one, account, EVERYTHING)
        trust = {"certificate-authority-data": builders.b64(real.ca_data)}
        token = await world.token(world.one, account)
        config = builders.kubeconfig(real.server, cluster=trust, token=token)
        await world.put(builders.secret("paris-kubeconfig", world.namespace, value=config))

    async with world.controller():
        shop = await world.bundle("shop", settings("1"))
        await shop.until("NoClusters")
        if await world.hub.is_gone(crd):  # An earlier test may have left it.
            await world.hub.create(crd)
        cluster = builders.capi("paris", world.namespace)
        try:
            await world.put(cluster)
            await shop.until("Failed", saying="the hub has no Secret")
            await issue("old")
            await shop.until()

            async with world.requests(
                world.one, f"system:serviceaccount:{world.namespace}:new"
            ) as new:
                await world.one.delete(objects.binding("old", {}))
                await issue("new")
                await eventually(new)
                await world.one.patch(settings("1"), {"data": {"version": "edited"}})
                await until_version(world.one, "1")
                await eventually(lambda: ("patch", "configmaps") in new())
        finally:
            await world.hub.delete(cluster)
            await world.hub.clean_up()
            for each in world.hub._cluster_wide:
                await eventually(functools.partial(world.hub.is_gone, each))
        await shop.until("NoClusters")
        assert await version_on(world.one) == "1"


@pytest.mark.long
async def test_nothing_is_written_at_rest_or_across_a_restart(world):
    await world.register_both()
    manifests = (
        objects.deployment("web"),
        objects.service("web"),
        objects.secret("s", key="hunter2"),
    )
    async with world.controller() as manager:
        shop = await world.bundle("shop", *manifests, settings("1"), interval="1s")
        await shop.until()
        await _passes(manager, 2)
    async with (
        world.requests(world.hub, CONTROLLER) as hub,
        world.requests(world.one) as one,
        world.requests(world.two) as two,
    ):
        async with world.controller() as manager:
            await _passes(manager, 3)
        assert one()
        assert writes(one()) == writes(two()) == []
        assert {resource for _, resource in writes(hub())} == {"leases"}


async def _passes(manager, count):
    runs = functools.partial(metric, manager, "flotil_operation_seconds_count", operation="apply")
    before = runs()
    await eventually(lambda: runs() >= before + 2 * count)


@pytest.mark.long
async def test_a_secret_source_makes_revisions_that_say_nothing_of_its_values(world, caplog):
    async def publish(password):
        text = yaml.safe_dump(objects.secret("login", password=password))
        await world.put(objects.secret("manifests", **{"all.yaml": text}))

    await world.register("one", world.one)
    async with world.controller():
        shop = await world.bundle("shop", sources=[{"secret": {"name": "manifests"}}])
        await shop.until("SourceFailed", saying="manifests")
        revisions = []
        for number, password in enumerate(("hunter2-a", "hunter2-b", "hunter2-a"), 1):
            await publish(password)
            status = await shop.until(number=number)
            revisions.append(
                (status["rolloutId"].partition("-")[2], status["sources"][0]["revision"])
            )
            live = await world.one.get(objects.secret("login"))
            assert live["data"]["password"] == builders.b64(password)
    assert all(first != third for first, third in zip(revisions[0], revisions[2], strict=True))
    assert "hunter2" not in await world.all_that_is_said() + caplog.text


@pytest.mark.long
async def test_one_clusters_failed_render_does_not_render_the_others_anew(world):
    await world.register("one", world.one, annotations={"vars.flotil.dev/REGION": "fr"})
    async with world.controller() as manager:
        shop = await world.bundle("shop", settings("${REGION}"), substitute="values")
        await shop.until()
        artifacts = manager._hub.artifacts
        [slot] = artifacts._slots[world.namespace, "shop"].values()
        shared = slot.artifact
        await world.register("two", world.two)
        await shop.until("Failed", saying="REGION")
        await world.register("two", world.two, annotations={"vars.flotil.dev/REGION": "de"})
        await shop.until(ready="2/2")
        assert slot.artifact is shared
        # Its own is kept, or a chart with random values would be written at every run.
        slots = artifacts._slots[world.namespace, "shop"].values()
        [own] = {each.artifact for each in slots} - {shared}
        assert own.has_served
    assert await version_on(world.two) == "de"


@pytest.mark.long
async def test_exports_become_a_dependents_variables_per_cluster_and_are_never_shown(world, caplog):
    await world.register("one", world.one, annotations={"vars.flotil.dev/HOST": "hunter2-one"})
    await world.register("two", world.two, annotations={"vars.flotil.dev/HOST": "hunter2-two"})
    resource = {"apiVersion": "v1", "kind": "ConfigMap", "name": "db"}
    export = {"key": "db.host", "fromResource": resource, "jsonPath": ".data.version"}
    needs = {"substitute": "values", "dependsOn": [{"name": "db", "vars": {"DB": "db.host"}}]}
    held = objects.with_meta(settings("${DB}"), finalizers=["test.example/hold"])
    async with world.controller():
        shop = await world.bundle("shop", held, **needs)
        await shop.until("Progressing", saying="waiting for bundle db")
        assert await version_on(world.one) is None
        db = await world.bundle(
            "db", settings("${HOST}", "db"), substitute="values", exports=[export]
        )
        await shop.until()
        assert [await version_on(each) for each in (world.one, world.two)] == [
            "hunter2-one",
            "hunter2-two",
        ]

        await world.register("one", world.one, annotations={"vars.flotil.dev/HOST": "hunter2-new"})
        await until_version(world.one, "hunter2-new")

        # The server quotes the value that it refuses.
        bad = await world.bundle("bad", objects.service("bad", type="${DB}"), **needs)
        await bad.until("Failed", saying="***")
        assert "hunter2" not in await world.all_that_is_said() + caplog.text
        await bad.delete()

        await db.change(dependsOn=[{"name": "shop"}])
        await db.until("DependencyCycle", saying="db -> shop -> db")
        await db.change(dependsOn=None)
        await shop.until()

        await world.hub.delete(shop.manifest)
        await world.hub.delete(db.manifest)
        await db.until_on("one", "Waiting", reason="Dependent")
        assert await version_on(world.one, "db") == "hunter2-new"
        for member in (world.one, world.two):
            await member.patch(held, {"metadata": {"finalizers": None}})
        await db.until_gone()
        assert await version_on(world.one, "db") is None


@pytest.mark.long
async def test_a_hub_counts_the_objects_whose_health_could_not_be_judged(world):
    group = f"{unique()}.example.com"
    world.one.clean_up_later(objects.crd(group))
    await world.register("one", world.one)
    async with world.controller():
        silent = objects.widget(group, "silent")
        shop = await world.bundle("shop", objects.crd(group), silent, drift="report")
        await shop.until(unjudged=1, saying="1 of their objects could not be judged")
        await shop.until_on("one", "Ready", unjudged=1)
        await world.one.patch(silent, {"status": {"phase": "Running"}})

        async def is_judged():
            return "unjudged" not in await shop.until()

        await eventually(is_judged)
