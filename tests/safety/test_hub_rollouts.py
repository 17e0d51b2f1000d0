"""On a hub, no change reaches a cluster except through its stage."""

import os

import pytest

from flotil.sandbox import find_program
from tests.controller.world import settings, until_version, version_on, writes
from tests.support import objects, servers
from tests.support.harness import eventually

CANARY = {"selector": {"matchLabels": {"ring": "canary"}}}
GATED = {"stages": [{"name": "canary", "clusters": CANARY}, {"name": "rest", "approval": True}]}
EDIT = {"data": {"version": "edited"}}


async def register_two(world, image, **labels):
    annotations = {"vars.flotil.dev/IMAGE": image}
    await world.register("two", world.two, labels=labels, annotations=annotations)


async def rolled_out(world, *manifests, **spec):
    """A Bundle that is ready on both clusters, with the variable IMAGE at its default."""
    await world.register_both()
    usual = {"rollout": GATED, "substitute": "values", "vars": {"IMAGE": "first"}}
    shop = await world.bundle("shop", *manifests, **usual | spec)
    await shop.annotate("approve", await shop.asked())
    await shop.until(ready="2/2")
    return shop


async def test_s5_a_clusters_variable_waits_for_an_approval_of_that_value(world):
    async with world.controller():
        shop = await rolled_out(world, settings("${IMAGE}"))
        await register_two(world, "hunter2-second")
        status = await shop.until("AwaitingApproval", seconds=15)
        await world.two.patch(settings(""), EDIT)
        await until_version(world.two, "first")

    # Neither a restart, nor drift, nor the approval of the last value lets the next one through.
    await register_two(world, "hunter2-third")
    await shop.annotate("approve", status["awaiting"][0]["token"])
    await world.two.patch(settings(""), EDIT)
    async with world.controller():
        await until_version(world.two, "first")  # The stored manifests have the old value.
        token = await shop.asked(other_than=status["awaiting"][0]["token"])
        assert await version_on(world.two) == "first"
        await shop.annotate("approve", token)
        await shop.until(number=1)
    assert await version_on(world.two) == "hunter2-third"
    assert "hunter2" not in await world.all_that_is_said()


@pytest.mark.long
async def test_s5_a_label_that_selects_an_override_waits_for_approval(world):
    large = {"selector": {"matchLabels": {"size": "large"}}}
    override = {"clusters": large, "target": {"kind": "ConfigMap"}, "patch": EDIT}
    await world.register("three", world.hub, labels={"size": "large"})
    clusters = {"names": ["one", "two"]}
    async with world.controller():
        shop = await rolled_out(world, settings("1"), overrides=[override], clusters=clusters)
        await world.register("two", world.two, labels={"size": "large"})
        await shop.until("AwaitingApproval", seconds=15)
        assert await version_on(world.two) == "1"
        await shop.annotate("approve", await shop.asked())
        await until_version(world.two, "edited")


@pytest.mark.long
async def test_s5_a_dependencys_new_export_waits_for_approval(world):
    resource = {"apiVersion": "v1", "kind": "ConfigMap", "name": "db"}
    exports = [{"key": "host", "fromResource": resource, "jsonPath": ".data.version"}]
    async with world.controller():
        db = await world.bundle("db", settings("old-host", "db"), exports=exports)
        needs = [{"name": "db", "vars": {"HOST": "host"}}]
        shop = await rolled_out(world, settings("${HOST}"), dependsOn=needs)
        await db.publish(settings("new-host", "db"))
        await shop.until("AwaitingApproval", seconds=15)
        await until_version(world.one, "new-host")
        assert await version_on(world.two) == "old-host"
        await shop.annotate("approve", await shop.asked())
        await until_version(world.two, "new-host")


async def test_s5_a_revision_that_changes_nothing_needs_no_approval_or_soak(world):
    soaked = {"stages": [{**GATED["stages"][0], "soak": "1h"}, GATED["stages"][1]]}

    async def comment(text):
        await world.put(objects.config_map("notes", **{"all.yaml": f"# {text}\n{manifest}"}))

    manifest = "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {version: a}}"
    await comment("first")
    async with world.controller():
        shop = await rolled_out(world, sources=[{"configMap": {"name": "notes"}}])
        async with world.requests(world.one) as one, world.requests(world.two) as two:
            await comment("second")
            await register_two(world, "unused", team="blue")
            await shop.until(number=2, seconds=15)
            await shop.change(rollout=soaked)
            await comment("third")
            await shop.until(number=3, seconds=15)
            assert writes(one()) == writes(two()) == []


def ring(name):
    return {"selector": {"matchLabels": {"ring": name}}}


async def check_it_is_refused(world, saying, **spec):
    await world.register_both()
    async with world.controller():
        shop = await world.bundle("shop", settings("1"), **spec)
        await shop.until("InvalidSelection", saying=saying, seconds=15)
    assert await version_on(world.one) is await version_on(world.two) is None


async def test_s2_an_empty_stage_stops_the_rollout_on_a_hub(world):
    stages = [{"clusters": ring("canery")}, {}]
    await check_it_is_refused(world, "ring: canery", rollout={"stages": stages})


async def test_s3_a_misspelt_last_stage_is_refused_on_a_hub(world):
    stages = [{"clusters": CANARY}, {"clusters": ring("mian"), "approval": True}]
    await check_it_is_refused(world, "ring: mian", rollout={"stages": stages})


async def test_s7_an_override_for_an_unknown_cluster_is_refused_on_a_hub(world):
    override = {"clusters": {"names": ["twoo"]}, "target": {"kind": "ConfigMap"}, "patch": EDIT}
    await check_it_is_refused(world, "twoo", overrides=[override])


async def test_s7_a_cluster_that_loses_an_overrides_label_keeps_its_values_on_a_hub(world):
    override = {"clusters": CANARY, "target": {"kind": "ConfigMap"}, "patch": EDIT}
    await world.register("one", world.one, labels={"ring": "canary"})
    async with world.controller():
        shop = await world.bundle("shop", settings("1"), overrides=[override])
        await shop.until()
        await world.register("one", world.one, labels={"ring": "canery"})
        await shop.until("InvalidSelection", seconds=15)
        await world.one.delete(settings(""))
        await eventually(lambda: version_on(world.one))
    assert await version_on(world.one) == "edited"


CHART = {
    "chart/Chart.yaml": "{apiVersion: v2, name: shop, version: 1.0.0}",
    "chart/templates/all.yaml": """
{{- $old := lookup "v1" "Secret" .Release.Namespace "login" }}
apiVersion: v1
kind: Secret
metadata: {name: login}
data: {password: {{ dig "data" "password" (randAlphaNum 16 | b64enc) $old }} }
---
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {version: "v{{ randAlphaNum 16 }}"}
""",
}


@pytest.mark.long
async def test_s5_a_commit_to_a_readme_changes_nothing_even_in_a_random_chart(
    world, tmp_path, monkeypatch
):
    (tmp_path / "helm").symlink_to(find_program("kubernetes-helm", "helm"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    repository = servers.Repository(tmp_path / "git" / "app")
    repository.commit(CHART)
    await world.put(objects.secret("git", **servers.login()))
    with servers.https_server(tmp_path / "tls", servers.repositories_in(tmp_path / "git")) as git:
        where = {"url": f"{git.url}/app", "secretRef": {"name": "git"}}
        async with world.controller(hosts=(git.host,)):
            shop = await rolled_out(world, sources=[{"helm": {"chart": "chart"}, "git": where}])
            async with world.requests(world.one) as one, world.requests(world.two) as two:
                commit = repository.commit({"README.md": "A shop."})
                await shop.annotate("reconcile", "now")
                await shop.until(number=1, commit=commit)
                # Each cluster now renders the new commit, with new random values.
                await shop.annotate("reconcile-id", "again")
                await shop.until(number=1, reconciled="again")
                assert writes(one()) == writes(two()) == []
