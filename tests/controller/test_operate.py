"""The operator's commands, against a real hub with its controller and the shipped roles."""

import asyncio
import contextlib
import functools
import json
import re
import time
from datetime import datetime

import pytest

import flotil
from flotil import hub
from flotil.controller import approval_reconciler
from flotil.controller.approvals import APPROVALS
from flotil.controller.clusterdef.resources import CLUSTER_DEFS
from flotil.controller.install import NAMESPACE, access, admission
from flotil.engine import DeadlineError, PlanChangedError
from flotil.hub import blocking
from flotil.kube import ApiError
from tests.cli import processes
from tests.controller.projects import app, project_files
from tests.controller.world import settings, until_version, version_on
from tests.support import objects
from tests.support.harness import eventually

pytestmark = pytest.mark.long

GATED = {"stages": [{"clusters": {"names": ["one"]}}, {"name": "rest", "approval": True}]}
PATIENT = {"timeout": 300}


@pytest.fixture
async def admin(world):
    async with world.connect(world.hub) as cluster:
        yield cluster


def where(world):
    return "--hub", world.hub.client.name, "--kubeconfig", world.sandbox.kubeconfig


async def cli(world, *args, status=0):
    """Return a command's JSON document. It runs in a thread, so that the controller goes on."""
    args = *args, *where(world), "-n", world.namespace, "--timeout", "80s"
    return await asyncio.to_thread(processes.document, *args, status=status)


async def on_terminal(world, *args, answer):
    def converse():
        flags = *where(world), "-n", world.namespace
        with processes.on_terminal(*args, *flags) as (process, screen):
            shown = processes.read_until(screen, "[y/N]")
            screen.write(f"{answer}\n".encode())
            processes.read_until(screen)
            return process.wait(), " ".join(re.sub(r"\x1b\[\d+m", "", shown).split())

    return await asyncio.to_thread(converse)


@contextlib.asynccontextmanager
async def user(world, name, role):
    """A user with one of the roles that a hub with separate approvers has."""
    shipped = access(NAMESPACE, separate_approvers=True)
    [rules] = (each["rules"] for each in shipped if each["metadata"]["name"] == role)
    await world.hub.create(objects.role(name) | {"rules": rules})
    await world.hub.create(objects.binding(name, {"kind": "User", "name": name}))
    context, kubeconfig = world.hub.client.name, world.sandbox.kubeconfig
    async with flotil.connect(kubeconfig=kubeconfig, context=context, as_user=name) as cluster:
        await eventually(lambda: succeeds(cluster._client.list(APPROVALS, world.namespace)))
        yield cluster


async def succeeds(request):
    try:
        await request
    except ApiError:
        return False
    return True


def approval(token, name):
    spec = {"subject": {"kind": "Bundle", "name": "shop"}, "token": token, "user": name}
    return objects.obj("flotil.dev/v1alpha1", "Approval", "by-hand", spec=spec)


@contextlib.asynccontextmanager
async def policies(world):
    """Install them for this namespace only. Yield whether the cluster has such an API."""
    client = world.hub.client
    if (served := await admission.served_bindings(client)) is None:
        yield False
        return
    made = admission.policies(served.version, separate_approvers=True)
    own = {"matchLabels": {"kubernetes.io/metadata.name": world.namespace}}
    try:
        for each in made:
            if "policyName" in each["spec"]:
                each["spec"]["matchResources"] = {"namespaceSelector": own}
            created = (await world.put(each))["metadata"]["creationTimestamp"]
        annotated = objects.annotated(world.app("probe").manifest, {"flotil.dev/approve": "x"})
        annotated["spec"] = {"sources": [{"path": "x"}], "clusters": {"selector": {}}}

        async def in_force():
            probes = approval("x", "forged"), annotated
            return not any([await succeeds(world.put(each, dry_run=True)) for each in probes])

        await eventually(in_force)
        await eventually(lambda: time.time() > datetime.fromisoformat(created).timestamp() + 4)
        yield True
    finally:
        for each in made:
            await world.hub.delete(each)


def changes(preview):
    [awaited] = preview.approvals
    return {
        e.cluster: {(c.action, c.object.rpartition("/")[2]) for c in e.plan.changes}
        for e in awaited.plans
    }


async def test_approvers_and_editors_have_separate_rights(world, monkeypatch):
    await world.register_both()
    subject, secret = hub.Subject.bundle("shop", world.namespace), "hunter2-of-the-shop"
    async with (
        policies(world) as has_policies,
        world.controller(separate_approvers=True),
        user(world, "alice", "flotil-approve") as alice,
        user(world, "eve", "flotil-edit") as eve,
    ):

        def named(name):
            return name if has_policies else f'unverified user "{name}"'

        login = objects.secret("login", password=secret)
        shop = await world.bundle("shop", settings("1"), login, rollout=GATED)
        gates = await shop.asked()
        assert await shop.targets() == {}
        [effect] = (await hub.approve(subject, alice, **PATIENT)).done.effects
        assert "reach one without an approval" in effect
        first = await shop.asked(other_than=gates)
        shown = await hub.plan_approve(subject, alice)
        assert changes(shown) == {"two": {("create", "settings"), ("create", "login")}}
        assert secret not in repr(shown) + await world.all_that_is_said()

        assert (await hub.plan_approve(subject, eve)).refusal.status == 403
        with pytest.raises(ApiError) as refused:
            await hub.approve(subject, eve)
        assert "flotil-approve" in refused.value.remedy
        with pytest.raises(ApiError):
            await hub.suspend(subject, alice)
        address = await world.hub.address(shop.manifest)
        annotation = {"metadata": {"annotations": {"flotil.dev/approve": first}}}
        assert await succeeds(eve._client.patch(*address, annotation)) is not has_policies
        if has_policies:
            forged = json.dumps({"bundles": {}, "user": "alice"})
            for patch in (
                {"spec": {"suspension": {"user": "alice"}}},
                {"spec": {"suspendedClusters": {"argocd/a/b": {"user": "alice"}}}},
                {"metadata": {"annotations": {"flotil.dev/rollback": forged}}},
            ):
                with pytest.raises(ApiError, match="ValidatingAdmissionPolicy"):
                    await eve._client.patch(*address, patch)
            with pytest.raises(ApiError, match="your own name"):
                await alice._client.create(APPROVALS, world.namespace, approval(first, "eve"))
            spec = {"sources": [{"configMap": {"name": "template"}}]}
            definition = objects.obj("flotil.dev/v1alpha1", "ClusterDef", "a", spec=spec)
            define = functools.partial(eve._client.create, CLUSTER_DEFS, world.namespace)
            await define(definition, dry_run=True)
            with pytest.raises(ApiError, match="separate approvers"):
                await define(objects.annotated(definition, {"flotil.dev/approve": "x"}))
        assert (await hub.reconcile(subject, eve, **PATIENT)).reason == "AwaitingApproval"
        # Neither taking the gate out nor making a Bundle without one gets an editor past it.
        await eve._client.patch(*address, {"spec": {"rollout": None}})
        await shop.until("AwaitingApproval", saying="reach one, two without an approval")
        other = await world.bundle("other", settings("1"))
        await other.until("AwaitingApproval", saying="reach one, two without an approval")
        await other.delete()
        await shop.change(rollout=GATED)
        await shop.until("AwaitingApproval", saying=first)
        assert await version_on(world.two) is None

        await shop.publish(settings("2"), login)
        second = await shop.asked(other_than=first)
        with pytest.raises(hub.StaleApprovalError) as stale:
            await hub.approve(subject, alice, tokens=[first])
        assert second in stale.value.remedy
        with pytest.raises(PlanChangedError):
            await hub.approve(subject, alice, expect=shown.digest)
        await hub.approve(subject, alice, stage="rest", **PATIENT)
        await hub.wait(subject, alice, **PATIENT)
        assert await version_on(world.two) == "2"
        assert (await hub.approve(subject, alice, tokens=[second])).done.effects == ()

        async def reported():
            return json.dumps(f"{second} by {named('alice')}") in await world.all_that_is_said()

        await eventually(reported)
        await hub.suspend(subject, eve, clusters=["one"], **PATIENT)
        await hub.resume(subject, eve, clusters=["one"], **PATIENT)
        await shop.publish(settings("3"), login)
        await shop.asked(other_than=second)
        await hub.rollback(subject, eve, **PATIENT)
        assert (await shop.status())["hold"]["user"] == named("eve")
        assert await version_on(world.one) == "2"

        await eve._client.delete(*address)
        await shop.until("AwaitingApproval", saying="deletion")
        removal = {("delete", "settings"), ("delete", "login")}
        assert changes(await hub.plan_approve(subject, alice)) == {"one": removal, "two": removal}
        assert await version_on(world.two) == "2"
        await hub.approve(subject, alice, **PATIENT)
        await shop.until_gone()
        assert await version_on(world.two) is None

    monkeypatch.setattr(approval_reconciler, "_KEPT_FOR", 0.2)
    async with world.controller():

        async def collected():
            return not (await world.hub.client.list(APPROVALS, world.namespace)).items

        await eventually(collected)


async def test_approve_shows_each_kind_of_deletion_and_asks(world, admin):
    await world.register_both()
    subject, many = hub.Subject.bundle("shop", world.namespace), objects.config_maps(12)
    async with world.controller():
        shop = await world.bundle("shop", settings("1"), *many)
        await hub.wait(subject, admin, **PATIENT)
        await shop.publish(settings("2"))
        await shop.until_on("one", "Failed")
        await shop.until_on("two", "Failed")
        await shop.asked()
        assert "no terminal" in json.dumps(await cli(world, "approve", "--name", "shop", status=2))
        waiting = asyncio.create_task(hub.wait(subject, admin, **PATIENT))
        status, shown = await on_terminal(world, "approve", "--name", "shop", answer="n")
        assert status == 2
        assert "2 clusters (one, two): 12 to delete, 1 to update" in shown
        assert '~ data.version: "1" -> "2"' in shown
        assert await world.one.is_there(many[0])
        await cli(world, "approve", "--name", "shop", "--yes")
        await waiting
        assert await world.one.is_gone(many[0])

        await shop.change(clusters={"selector": None, "names": ["one"]})
        await shop.asked()
        assert changes(await hub.plan_approve(subject, admin)) == {"two": {("delete", "settings")}}
        await hub.approve(subject, admin, **PATIENT)
        await until_version(world.two, None)

        nobody = await cli(world, "wait", "--name", "shop", "--as", "nobody", status=3)
        assert "flotil-view" in nobody["errors"][0]["remedy"]
        assert (await cli(world, "wait", "--name", "shp", status=3))["errors"][0][
            "code"
        ] == "not-on-hub"


async def test_a_suspension_outlasts_applies_and_a_hold_needs_its_own_resume(world, admin):
    await world.register_both()
    subject = hub.Subject.bundle("shop", world.namespace)
    async with world.controller():
        shop = await world.bundle("shop", settings("1"))
        await hub.wait(subject, admin, **PATIENT)
        await cli(world, "suspend", "--name", "shop", "--cluster", "two", "--reason", "audit")
        await world.bundle("shop", settings("2"))
        report = await hub.reconcile(subject, admin, **PATIENT)
        assert [(each.cluster, each.phase) for each in report.clusters] == [
            ("one", "Ready"),
            ("two", "Paused"),
        ]
        assert "(audit)" in report.clusters[1].message
        assert [await version_on(world.one), await version_on(world.two)] == ["2", "1"]
        await hub.resume(subject, admin, clusters=["two"], **PATIENT)
        await hub.wait(subject, admin, **PATIENT)
        assert await version_on(world.two) == "2"

        bad = (await shop.status())["revision"]
        status, shown = await on_terminal(world, "rollback", "--name", "shop", answer="y")
        assert (status, "on one, two returns from revision" in shown) == (0, True), shown
        assert "2 clusters (one, two): 1 to update ~ update ConfigMap/" in shown
        assert [await version_on(world.one), await version_on(world.two)] == ["1", "1"]
        with pytest.raises(hub.NotReadyError) as held:
            await hub.wait(subject, admin, **PATIENT)
        assert held.value.report.reason == "RolledBack"

        connection = world.connect(world.hub)
        suspend = functools.partial(blocking.suspend, subject, connection, reason="look", **PATIENT)
        assert "(look)" in (await asyncio.to_thread(suspend)).message
        await world.bundle("shop", interval="9m")
        await shop.until("Suspended")
        with pytest.raises(hub.RefusedError, match="suspended"):
            await hub.reconcile(subject, admin)
        assert "stays rolled back" in (await cli(world, "resume", "--name", "shop"))["notes"][0]
        await shop.until("RolledBack")
        status, shown = await on_terminal(world, "resume", "--name", "shop", answer="y")
        assert (status, f"{bad} that was rolled back WILL ROLL OUT" in shown) == (0, True)
        await hub.wait(subject, admin, **PATIENT)
        assert await version_on(world.one) == "2"
    with pytest.raises(DeadlineError, match="Bundle"):
        await hub.reconcile(subject, admin, timeout=0.5)


async def test_a_project_is_operated_as_a_whole(world, git, admin):
    await world.register_both()
    subject = hub.Subject.project("platform", world.namespace)
    shop = hub.Subject.bundle("shop", world.namespace)
    clusters = {"name": "one"}, {"name": "two"}
    files = project_files(world.namespace, *clusters) | app("blog", settings("1", "blog"))
    first = git.commit(files | app("shop", settings("1")))
    async with git.controller():
        project = await git.project()
        found = await cli(world, "wait", "-p", "platform", "--commit", first[:8])
        assert found["state"]["commit"] == first

        await hub.suspend(shop, admin, reason="incident", **PATIENT)
        paused = clusters[1] | {"paused": True, "pauseReason": "moving"}
        git.commit(
            app("shop", settings("2"), labels={"a": "b"}) | app("blog", settings("2", "blog"))
        )
        git.commit(project_files(world.namespace, clusters[0], paused))
        done = await cli(world, "reconcile", "-p", git.repository.path / "flotil.yaml")
        assert "the Fleet file has paused it (moving)" in json.dumps(done["state"])
        assert await version_on(world.one) == "1"
        assert [await version_on(each, "blog") for each in (world.one, world.two)] == ["2", "1"]
        later = await hub.wait(subject, admin, commit=first, repository=git.repository.path)
        assert len(later.warnings) == 2
        with pytest.raises(hub.RefusedError, match="Fleet file"):
            await hub.resume(subject, admin, clusters=["two"])

        await hub.suspend(subject, admin, clusters=["one"], **PATIENT)
        await hub.resume(shop, admin, **PATIENT)
        git.commit(project_files(world.namespace, *clusters))
        await hub.reconcile(subject, admin, wait=False)
        await until_version(world.two, "2")
        assert await version_on(world.one) == "1"
        await hub.resume(subject, admin, clusters=["one"], **PATIENT)
        await hub.wait(subject, admin, **PATIENT)
        assert await version_on(world.one) == "2"

        broken = git.commit({"bundles/broken.yaml": "kind: ["})
        await hub.reconcile(subject, admin, wait=False)
        with pytest.raises(hub.NotReadyError, match=r"broken\.yaml"):
            await hub.wait(subject, admin, commit=broken, **PATIENT)

        git.commit(without=["bundles/broken.yaml", "bundles/blog.yaml"])
        await hub.reconcile(subject, admin, **PATIENT)
        for name in ("one", "two"):
            await world.app("blog").until_on(name, "Deselected")
        await project.asked()
        shown = await hub.plan_approve(subject, admin)
        assert changes(shown) == {name: {("delete", "blog")} for name in ("one", "two")}
        await hub.approve(subject, admin, expect=shown.digest, **PATIENT)
        await until_version(world.two, None, "blog")

        # A new namespace replaces the Bundle, which would lose the suspension.
        await hub.suspend(shop, admin, clusters=["two"], **PATIENT)
        moved = {"namespace": f"{world.namespace}-new", "createNamespace": True}
        git.commit(app("shop", settings("3"), **moved))
        await hub.reconcile(subject, admin, wait=False)

        async def explained():
            return "until it is resumed" in json.dumps(await project.status())

        await eventually(explained)
        await hub.resume(shop, admin, clusters=["two"], **PATIENT)

        async def asks_for_both():
            return "from one, two" in json.dumps((await project.status()).get("awaiting"))

        await eventually(asks_for_both)
        shown = await hub.plan_approve(subject, admin)
        assert changes(shown) == {name: {("delete", "settings")} for name in ("one", "two")}
        await hub.approve(subject, admin, **PATIENT)
        await until_version(world.two, None)
