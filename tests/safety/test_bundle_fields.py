"""Every field of a Bundle means on the command line what it means on a hub."""

import asyncio
import json

import msgspec
import pytest

import flotil
from flotil import fleet as fleets
from flotil.spec.run_settings import RunSettings
from tests.cli.builders import bundle_file
from tests.cli.processes import config_maps, document, run
from tests.fleet.test_hub_rollout import Hub
from tests.fleet.testbed import phases
from tests.support import objects
from tests.support.harness import codes, failure, unique
from tests.support.objects import config_map

SETTINGS = config_map("settings")


def test_each_field_that_began_on_the_hub_has_its_test_here():
    between_runs = {"interval", "drift"}
    for field in msgspec.structs.fields(RunSettings):
        tested = any(name.startswith(f"test_s31_{field.name}") for name in globals())
        assert tested != (field.name in between_runs), field.name


async def test_s31_suspend_stops_every_write(testbed):
    bundle = testbed.bundle(SETTINGS, suspend=True)
    async with flotil.connect(kubeconfig=testbed.kubeconfig) as cluster, testbed.writes() as writes:
        for verb in ("apply", "destroy", "release", "rollback"):
            with pytest.raises(flotil.InputError, match="suspend"):
                await getattr(flotil, verb)(bundle, cluster)
            with pytest.raises(flotil.InputError, match="suspend"):
                await testbed.call(getattr(fleets, verb), bundle)
        assert "spec.suspend" in (await flotil.plan(bundle, cluster)).warnings[0]
    assert writes == {}


@pytest.mark.long
async def test_s31_revision_history_limit_bounds_the_stored_revisions(app):
    for version, (limit, stored) in enumerate([(2, 1), (2, 2), (2, 2), (0, 0)]):
        changed = config_map("settings", version=str(version))
        await app.apply(changed, spec={"revisionHistoryLimit": limit})
        assert sum(each.stored for each in await app.history()) == stored


async def test_s31_deletion_policy_orphan_releases_even_without_the_file(app):
    spec = {"deletionPolicy": "orphan"}
    await app.apply(SETTINGS, spec=spec)
    assert (await app.destroy()).stats.released == 1
    await app.apply(SETTINGS, adopt=True)
    await flotil.destroy(app.bundle(SETTINGS, spec=spec), app.cluster)
    assert await app.kube.is_there(SETTINGS)
    await app.apply(SETTINGS, spec=spec, adopt=True)
    await app.destroy(deletion_policy="destroy")
    assert await app.kube.is_gone(SETTINGS)


async def test_s31_deletion_policy_orphan_spares_a_deselected_cluster(testbed):
    await testbed.apply(testbed.bundle(SETTINGS, deletionPolicy="orphan"))
    narrower = testbed.bundle(SETTINGS, deletionPolicy="orphan", clusters={"names": ["a", "b"]})
    assert phases(await testbed.apply(narrower, allow_mass_delete=True))["c"] == "Released"
    assert await testbed.clusters_with(SETTINGS) == "abc"


async def test_s31_service_account_name_limits_the_run(testbed):
    kube, secret = testbed.a, objects.secret("key", password="long-enough")
    testbed.register(a={})
    subject = {"kind": "ServiceAccount", "name": "deployer", "namespace": testbed.namespace}
    await kube.create(objects.role("deployer", ("", "configmaps", "get list create patch delete")))
    await kube.create(objects.binding("deployer", subject))
    spec = {"serviceAccountName": "deployer"}
    refused = await testbed.apply_failing(testbed.bundle(SETTINGS, secret, **spec))
    assert f"system:serviceaccount:{testbed.namespace}:deployer" in refused["a"].reason

    alone = testbed.bundle(secret, name="alone", **spec)
    async with flotil.connect(kubeconfig=testbed.kubeconfig) as cluster:
        assert "deployer" in str((await failure(flotil.apply(alone, cluster))).errors[0])
    assert await kube.is_gone(secret)
    admin = {"as_user": "admin", "as_groups": ["system:masters"]}
    async with flotil.connect(kubeconfig=testbed.kubeconfig, **admin) as cluster:
        await flotil.apply(alone, cluster)
    assert await kube.is_there(secret)


async def test_s31_notify_is_refused_before_any_write_if_it_cannot_be_honoured(app):
    with pytest.raises(flotil.InputError, match=r"notify: Secret/.*/chat: not found"):
        await app.apply(SETTINGS, spec={"notify": [{"secretRef": {"name": "chat"}}]})
    assert await app.kube.is_gone(SETTINGS)


async def test_s31_no_hooks(app):
    hook = objects.annotated(config_map("hook"), {"helm.sh/hook": "pre-install"})
    await app.apply(SETTINGS, hook, spec={"noHooks": True})
    assert await app.kube.is_gone(hook)


async def test_s31_adopt_and_a_flag_wins_over_the_file(kube, shop, tmp_path):
    await kube.create(config_map("a", v="0"))
    flags = "-b", bundle_file(tmp_path, config_maps("a", v="1"), adopt=True), *shop[2:]
    assert document("apply", *flags)["clusters"][0]["result"]["counts"]["adopted"] == 1
    document("release", *flags, "--yes")
    refused = document("apply", *flags, "--no-adopt", status=3)
    assert [error["code"] for error in refused["errors"]] == ["ownership-conflict"]


async def test_s31_create_namespace(testbed):
    spec = {"createNamespace": True}
    bundle = flotil.Bundle.from_objects([SETTINGS], name="shop", namespace=unique(), spec=spec)
    testbed.register(a={})
    assert codes(await testbed.apply_failing(bundle, create_namespace=False)) == ["inventory"]
    await testbed.apply(bundle)


async def test_s31_delete_data(app):
    claim, spec = objects.claim("data"), {"deleteData": True}
    await app.apply(SETTINGS, claim, spec=spec)
    assert not (await app.plan(SETTINGS, spec=spec, delete_data=False)).has_changes
    await app.apply(SETTINGS, spec=spec)
    assert await app.kube.is_gone(claim)


async def test_s31_timeout(app):
    bundle = app.bundle(objects.deployment("web", simulate="ignore"), spec={"timeout": "1s"})
    async with asyncio.timeout(60):
        result = await failure(flotil.apply(bundle, app.cluster))
    assert set(codes(result)) <= {"wait-timeout", "deadline"}


async def test_s31_wait_timeout(app):
    bundle = app.bundle(objects.deployment("web", simulate="ignore"), spec={"waitTimeout": "1s"})
    [error] = (await failure(flotil.apply(bundle, app.cluster))).errors
    assert (error.code, error.remedy) == (
        "wait-timeout",
        "If it needs over 1s, raise --wait-timeout.",
    )


async def test_s31_depends_on_checks_readiness_and_reads_exports(app):
    name, home, password = unique("db"), unique(), "correct-horse-battery"
    database = app.another(name, home)
    spec = {"substitute": "values", "dependsOn": [{"name": name, "vars": {"HOST": "db.host"}}]}
    dependent = config_map("settings", host="${HOST}")
    assert codes(await failure(app.apply(SETTINGS, spec={"dependsOn": [{"name": name}]}))) == [
        "dependency"
    ]

    source = {"apiVersion": "v1", "kind": "ConfigMap", "name": "db"}
    exporting = {"exports": [{"key": "db.host", "fromResource": source, "jsonPath": ".data.host"}]}
    parts = objects.namespace(home), config_map("db", host=password)
    await failure(database.apply(*parts, objects.job("init", simulate="fail"), spec=exporting))
    assert "Job" in str((await failure(app.apply(dependent, spec=spec))).errors[0])
    assert await app.kube.is_gone(dependent)

    await database.apply(*parts, spec=exporting)
    assert password not in repr(await app.plan(dependent, spec=spec))
    await app.apply(dependent, spec=spec)
    assert (await app.kube.get(dependent))["data"] == {"host": password}
    assert password not in json.dumps((await database.stored()).header)
    await app.apply(dependent, spec=spec, vars={"HOST": "given"})
    assert (await app.kube.get(dependent))["data"] == {"host": "given"}


async def test_s31_depends_on_is_judged_on_each_cluster_of_a_fleet(testbed):
    source = {"apiVersion": "v1", "kind": "ConfigMap", "name": "db"}
    exports = [{"key": "host", "fromResource": source, "jsonPath": ".data.host"}]
    exporting = {"substitute": "values", "createNamespace": True, "exports": exports}
    name, homes = unique("db"), (unique(), unique())
    testbed.register(a={"vars": {"HOST": "host-of-a"}}, b={"vars": {"HOST": "host-of-b"}}, c={})
    for home, only in zip(homes, ("ab", "a"), strict=True):
        parts = [config_map("db", host=f"${{HOST}}.{home}")]
        database = flotil.Bundle.from_objects(parts, name=name, namespace=home, spec=exporting)
        await testbed.apply(database, fleet=testbed.fleet(only=list(only)))

    def dependent(**where):
        needs = [{"name": name, "vars": {"HOST": "host"}, **where}]
        settings = config_map("settings", host="${HOST}")
        return testbed.bundle(settings, substitute="values", dependsOn=needs)

    assert "each have a bundle" in (await testbed.plan(dependent()))["a"].reason
    result = await testbed.apply_failing(dependent(namespace=homes[0]))
    assert (codes(result), await testbed.clusters_with(SETTINGS)) == (["dependency"], "ab")
    for cluster in "ab":
        live = await testbed.kubes[cluster].get(SETTINGS)
        assert live["data"] == {"host": f"host-of-{cluster}.{homes[0]}"}


def hosted_file(folder, hub_namespace, name="shop", **spec):
    file = bundle_file(folder, config_maps("settings", v="1"), **spec)
    metadata = {"name": name} | ({"namespace": hub_namespace} if hub_namespace else {})
    file.write_text(json.dumps(json.loads(file.read_text()) | {"metadata": metadata}))
    return file


async def test_s32_metadata_namespace_is_not_passed_over(testbed, tmp_path):
    file = hosted_file(tmp_path, testbed.namespace, unique())
    for verb in (["apply"], ["diff"], ["destroy", "--yes"]):
        done = run(*verb, "-b", file, "--kubeconfig", testbed.kubeconfig)
        assert done.returncode == 2
        assert "set spec.namespace: default to keep it there" in " ".join(done.stderr.split())
    testbed.register(a={"namespace": testbed.namespace}, b={})
    bundle = flotil.Bundle.from_file(file)
    with pytest.raises(flotil.InputError, match="on b it would go"):
        await testbed.apply(bundle)
    assert await testbed.clusters_with(SETTINGS) == ""
    await testbed.apply(bundle, fleet=testbed.fleet(only=["a"]))
    assert await testbed.clusters_with(SETTINGS) == "a"


def test_s33_a_changed_namespace_names_the_old_copy(shop, tmp_path):
    name, old, new = unique(), shop[3], unique()
    assert (
        document("apply", "-b", hosted_file(tmp_path, None, name, namespace=old))["warnings"] == []
    )
    file = hosted_file(tmp_path, None, name, namespace=new)
    for verb, status in (("diff", 1), ("apply", 0)):
        [warning] = document(verb, "-b", file, "--create-namespace", status=status)["warnings"]
        assert f"flotil destroy --name {name} -n {old}" in warning["message"]


async def test_s37_a_bundle_sees_only_the_clusters_of_its_tenant(testbed, tmp_path):
    hub, rival, tier = Hub(testbed), unique(), {"tier": unique()}
    await hub.kube.create(objects.namespace(rival))
    await hub.kube.create(hub.entry("edge", at="b", labels=tier))
    theirs = objects.with_meta(hub.entry("edge", at="c", labels=tier), namespace=rival)
    await hub.kube.create(theirs)

    async def apply(hub_namespace, clusters):
        file = hosted_file(tmp_path, hub_namespace, namespace=testbed.namespace, clusters=clusters)
        fleet = fleets.Fleet.from_hub(hub.context, kubeconfig=testbed.kubeconfig)
        return await testbed.apply(flotil.Bundle.from_file(file), fleet=fleet)

    try:
        for clusters in ({"names": ["edge"]}, {"selector": {"matchLabels": tier}}):
            await apply(testbed.namespace, clusters)
            assert await testbed.clusters_with(SETTINGS) == "b"
        with pytest.raises(flotil.InputError, match="fits clusters of the namespaces"):
            await apply(None, {"names": ["edge"]})
        with pytest.raises(flotil.InputError, match="sees only that namespace's clusters"):
            await apply(unique(), {"names": ["edge"]})
    finally:
        await hub.kube.delete(theirs)
        await hub.kube.delete(hub.entry("edge", at="b"))


async def test_s37_the_command_line_has_the_controllers_clusters_and_accounts(world, tmp_path):
    shared, rival = await world.tenant(), await world.tenant()
    own, common, theirs = (unique() for _ in range(3))
    await world.register(own, world.one)
    await world.register(common, world.two, tenant=shared)
    await world.register(theirs, world.two, tenant=rival)
    await world.two.create(config_map("far", v="1"))

    async def refusals(target=None):
        far = {"apiVersion": "v1", "kind": "ConfigMap", "name": "far"}
        export = {"key": "k", "fromResource": far, "jsonPath": ".data.v", "targetName": target}
        spec = {"exports": [export], "clusters": {"names": [own]}} if target else {}
        file = hosted_file(tmp_path, world.namespace, namespace=world.namespace, **spec)
        hub = fleets.Fleet.from_hub(world.hub.client.name, kubeconfig=world.sandbox.kubeconfig)
        async with hub:
            try:
                result = await fleets.apply(flotil.Bundle.from_file(file), hub, timeout=20)
            except fleets.FleetError as error:
                result = error.result
        return {each.cluster: each.reason if each.errors else "" for each in result.clusters}

    async def publish(**settings):
        async with world.controller(shared_namespaces=frozenset({shared}), **settings):
            pass

    await publish()
    found = await refusals()
    assert (found.keys(), found[own]) == ({own, common}, "")
    assert f"system:serviceaccount:{world.namespace}:default" in found[common]
    assert f"{world.namespace}:default" in (await refusals(common))[own]
    assert "no clusters of that name" in (await refusals(theirs))[own]

    await publish(default_service_account="deployer")
    await world.account(world.two, "deployer", ("", "configmaps", "*"))
    found = await refusals()
    assert f"{world.namespace}:deployer" in found[own]
    assert found[common] == ""
