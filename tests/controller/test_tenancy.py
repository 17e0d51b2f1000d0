"""Each rule of tenancy, refused by a controller that runs under the shipped RBAC."""

import sys
from dataclasses import replace

import pytest
import yaml

from flotil.controller.bundle.resources import BUNDLES, TARGETS, BundleResource, new_target
from flotil.controller.install import NAMESPACE
from flotil.fleet.registry.hub_info import read_hub_info
from flotil.kube import ApiError, Client
from flotil.spec.status import ClusterRef, TargetSpec
from tests.controller.world import settings, version_on, writes
from tests.fleet.registry import builders
from tests.support import objects, servers
from tests.support.harness import eventually

CONFIG_MAPS = ("", "configmaps", "*")
IN_CLUSTER = "https://kubernetes.default.svc"


async def test_a_bundle_sees_only_its_own_namespace_and_shared_clusters(world):
    other, shared = await world.tenant(), await world.tenant()
    await world.register("theirs", world.two, tenant=other)
    await world.register("common", world.one, tenant=shared)
    await world.account(world.one, "deployer", CONFIG_MAPS)
    async with world.controller(shared_namespaces=frozenset({shared})):
        info = await read_hub_info(world.hub.client)
        assert (info.shared_namespaces, info.controller_namespace) == ({shared}, NAMESPACE)
        db = await world.bundle("db", settings("1", "db"), tenant=other)
        await db.until_on("theirs", "Ready")
        shop = await world.bundle("shop", settings("1"), serviceAccountName="deployer")
        named = await world.bundle("named", settings("1"), clusters={"names": [f"{other}/theirs"]})
        reader = await world.bundle("reader", sources=[{"configMap": {"name": "db"}}])
        # A dependency's namespace is its spec.namespace on a member, and never a tenant.
        needs = {"dependsOn": [{"name": "db", "namespace": other}]}
        needs |= {"serviceAccountName": "deployer"}
        dependent = await world.bundle("dependent", settings("1", "d"), **needs)
        await shop.until(ready="1/1")
        await named.until("NoClusters")
        await reader.until("SourceFailed", saying=f"{world.namespace}/db")
        await dependent.until("Progressing", saying="there is none of that name")
        for spec in (
            {"dependsOn": [{"name": f"{other}/db"}]},
            {"sources": [{"configMap": {"name": "db", "namespace": other}}]},
            {"serviceAccountName": "kube-system:default"},
        ):
            with pytest.raises(ApiError):
                await world.bundle("refused", **spec)
    assert await version_on(world.two) is None
    assert await version_on(world.one, "d") is None


async def test_same_named_bundles_conflict_and_never_merge(world):
    other = await world.tenant()
    await world.register("one", world.one)
    await world.register("one", world.one, tenant=other)
    async with world.controller():
        first = await world.bundle("shop", settings("first"))
        await first.until()
        grab = {"annotations": {"flotil.dev/take-over": "now"}, "adopt": True}
        second = await world.bundle(
            "shop", settings("second"), settings("1", "more"), tenant=other, **grab
        )
        await second.until_on("one", "Failed", reason="Conflict")
        await second.delete()
    assert [await version_on(world.one, name) for name in ("settings", "more")] == ["first", None]


async def test_members_are_reached_as_the_bundles_account(world):
    await world.register("one", world.one)
    await world.account(world.one, "deployer", CONFIG_MAPS)
    async with world.controller(default_service_account="nobody"):
        shop = await world.bundle("shop", settings("1"))
        await shop.until("Failed", saying=f"system:serviceaccount:{world.namespace}:nobody")
        await shop.change(serviceAccountName="deployer")
        await shop.until()
        await shop.publish(settings("1"), objects.service("beyond"))
        await shop.until("Failed", saying=f"system:serviceaccount:{world.namespace}:deployer")
        await shop.delete()
    assert await world.one.is_gone(objects.service("beyond"))
    assert await version_on(world.one) is None


async def test_the_hub_is_a_target_only_under_impersonation(world):
    hub = world.config_of(world.hub)
    await world.account(world.hub, "deployer", CONFIG_MAPS)
    weak = {"bearerToken": await world.token(world.hub, "deployer")}
    alias = f"{hub.server}/."  # The same server, by another address.
    await world.register("in-cluster", server=IN_CLUSTER)
    await world.register("by-address", world.hub)
    await world.register("by-alias", world.hub, server=alias)
    await world.register("by-authority", world.hub, server=alias, config=weak)
    async with world.controller():
        shop = await world.bundle("shop", settings("1"))
        await shop.until("Failed", clusters={"selected": 4, "failed": 4})
        for target in (await shop.targets()).values():
            assert "is the hub itself" in target["status"]["message"]
        assert await version_on(world.hub) is None
        await shop.delete()

        there = {"clusters": {"names": ["in-cluster"]}, "serviceAccountName": "deployer"}
        shop = await world.bundle("shop", settings("1"), **there)
        await shop.until()
        # The controller itself may read every Secret.
        secret = {"apiVersion": "v1", "kind": "Secret", "name": "by-address"}
        await shop.change(exports=[{"key": "k", "fromResource": secret, "jsonPath": ".data"}])
        await shop.until("Failed", saying=":deployer")


@pytest.mark.long
async def test_a_target_name_reaches_only_what_the_bundle_could_select(world):
    other = await world.tenant()
    await world.register_both()
    await world.register("hub", server=IN_CLUSTER)
    await world.register("theirs", world.two, tenant=other)
    await world.two.create(settings("1", "victim"))
    await world.hub.create(settings("1", "victim"))
    kind = {"apiVersion": "v1", "kind": "ConfigMap"}

    def uses(name):
        there = {"targetName": name}
        check = {"name": "c", **kind, "names": ["victim"], **there}
        check["requirements"] = [{"jsonPath": ".data", "operator": "exists"}]
        export = {"key": "k", "fromResource": kind | {"name": "victim"}, "jsonPath": ".data"}
        group = {"resources": [kind | {"names": ["victim"]}], "deleteAllResources": True, **there}
        return {
            "check": {"readinessChecks": [check]},
            "export": {"exports": [export | there]},
            "group": {"deletionGroups": [{"customResourceGroup": group}]},
        }

    async def bundle(name, spec):
        return await world.bundle(name, settings("1", name), clusters={"names": ["one"]}, **spec)

    async with world.controller():
        for number, (name, said) in enumerate(
            (
                (f"{other}/theirs", "no clusters of that name"),
                (world.sandbox.contexts[0], "no clusters of that name"),
                ("hub", "is the hub itself"),
            )
        ):
            apps = {use: await bundle(f"{use}-{number}", spec) for use, spec in uses(name).items()}
            await apps["check"].until("Failed", saying=said)
            await apps["export"].until("Failed", saying=said)
            await apps["group"].until()
            await world.hub.delete(apps["group"].manifest)
            await apps["group"].until("RemovalFailed", saying=said)
            for app in apps.values():
                await app.change(suspend=True)
        assert await version_on(world.two, "victim") == await version_on(world.hub, "victim") == "1"

        allowed = await bundle("allowed", uses("two")["check"] | uses("two")["group"])
        await allowed.until()
        await allowed.delete()
        assert await version_on(world.two, "victim") is None


async def test_the_controllers_files_and_programs_are_out_of_reach(world, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", "hunter2")
    (tmp_path / "local").mkdir()
    (tmp_path / "local" / "a.yaml").write_text(yaml.safe_dump(settings("hunter2")))
    (tmp_path / "local" / "kustomization.yaml").write_text("resources: [a.yaml]")
    local_git = servers.Repository(tmp_path / "local-git")
    local_git.commit({"a.yaml": yaml.safe_dump(settings("hunter2"))})
    ran, local = tmp_path / "ran", str(tmp_path / "local")
    program = {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable}
    program["args"] = ["-c", f"open({str(ran)!r}, 'w')"]
    await world.register("one", world.one)
    await world.register("exec", world.two, config={"execProviderConfig": program})
    files = builders.kubeconfig(world.config_of(world.two).server, tokenFile=f"{local}/a.yaml")
    await world.put(builders.secret("files-config", world.namespace, value=files))
    await world.register("files", annotations={"flotil.dev/kubeconfig-secret": "files-config"})
    sources = {
        "path": {"path": f"{local}/a.yaml"},
        "kustomize": {"kustomize": local},
        "chart": {"helm": {"chart": local}},
        "git": {"git": {"url": str(local_git.path)}},
    }
    async with world.controller():
        one = {"clusters": {"names": ["one"]}}
        apps = [await world.bundle(name, sources=[each], **one) for name, each in sources.items()]
        env = await world.bundle("env", settings("${PLANTED}"), substitute="values", **one)
        shop = await world.bundle("shop", settings("1"), clusters={"names": ["exec", "files"]})
        for app in apps:
            status = await eventually(lambda app=app: _stalled(app))
            assert "local" in status["message"]
        await env.until("Failed", saying="PLANTED")
        assert "--allow-exec" in (await shop.until_on("exec", "Failed"))["message"]
        assert "--allow-files" in (await shop.until_on("files", "Failed"))["message"]
    assert not ran.exists()
    assert await version_on(world.one) is await version_on(world.two) is None
    assert "hunter2" not in await world.all_that_is_said()


async def _stalled(app):
    status = await app.status()
    return status and status["conditions"][2]["status"] == "True" and status


async def test_sources_come_only_from_allowed_hosts_redirects_included(world, tmp_path):
    manifest = yaml.safe_dump(settings("1")).encode()
    await world.register("one", world.one)
    await world.put(objects.secret("login", **servers.login()))
    with (
        servers.https_server(
            tmp_path / "a", lambda _: (200, {}, manifest), private=False
        ) as barred,
        servers.https_server(
            tmp_path / "b", lambda _: (302, {"Location": barred.url}, b"")
        ) as allowed,
    ):
        login = {"secretRef": {"name": "login"}}
        sources = {
            "direct": {"url": barred.url, **login},
            "redirected": {"url": allowed.url, **login},
            "git": {"git": {"url": f"{barred.url}/app", **login}},
            "oci": {"oci": {"url": f"oci://{barred.host}/app", **login}},
            "chart": {"helm": {"repo": barred.url, "chart": "app", **login}},
        }
        async with world.controller(hosts=(allowed.host,)):
            for name, source in sources.items():
                app = await world.bundle(name, sources=[source])
                await app.until("SourceFailed", saying="is not allowed")
        assert allowed.requests
        assert barred.requests == []


@pytest.mark.long
async def test_a_tenant_gains_nothing_by_editing_targets_or_status(world):
    other = await world.tenant()
    await world.register("one", world.one)
    await world.register("theirs", world.two, tenant=other)
    subject = {"kind": "User", "name": "tenant", "apiGroup": objects.RBAC}
    binding = objects.binding("tenant", subject)
    binding["roleRef"] |= {"kind": "ClusterRole", "name": "flotil-edit"}
    await world.hub.create(binding)
    async with world.controller():
        shop = await world.bundle("shop", settings("1"))
        revision = (await shop.until())["rolloutId"]
        own = (await shop.targets())["one"]["metadata"]["name"]
        theirs = ClusterRef(type="argocd", namespace=other, name="theirs")
        order = TargetSpec(bundle="shop", cluster=theirs, action="Deploy", rollout_id=revision)
        forged = new_target(BundleResource.of(await world.hub.get(shop.manifest)), order)
        remove, ready = {"spec": {"action": "Remove"}}, {"status": {"phase": "Removed"}}

        async with Client(replace(world.config_of(world.hub), as_user="tenant")) as tenant:
            assert await tenant.get(TARGETS, world.namespace, own)
            for write in (
                lambda: tenant.create(TARGETS, world.namespace, forged),
                lambda: tenant.patch(TARGETS, world.namespace, own, remove),
                lambda: tenant.patch(TARGETS, world.namespace, own, ready, subresource="status"),
                lambda: tenant.patch(BUNDLES, world.namespace, "shop", {}, subresource="status"),
                lambda: tenant.delete(TARGETS, world.namespace, own),
            ):
                with pytest.raises(ApiError, match="forbidden"):
                    await write()

        # One who has been given more rights than that.
        admin = world.hub.client
        async with world.requests(world.one) as one, world.requests(world.two) as two:
            await admin.create(TARGETS, world.namespace, forged)
            await admin.patch(TARGETS, world.namespace, own, remove)

            async def mended():
                targets = await shop.targets()
                return targets.keys() == {"one"} and targets["one"]["spec"]["action"] == "Deploy"

            await eventually(mended)
            await shop.until()
            await admin.patch(TARGETS, world.namespace, own, ready, subresource="status")
            await shop.until_on("one", "Ready")
            assert two() == writes(one()) == []
