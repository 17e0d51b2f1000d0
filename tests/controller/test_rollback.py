"""A rollback on a hub needs no source, goes back one step only, and sticks."""

import contextlib
import threading

import pytest

import flotil
from flotil import ObjectRef
from flotil.controller.runtime import sharding
from flotil.engine import records_of
from flotil.spec.rollback_request import RollbackRequest
from tests.controller.projects import app, project_files, text
from tests.controller.test_faults import CANARY, cuttable, name_owned_by
from tests.controller.test_operate import cli
from tests.controller.world import metric, settings, until_version, version_on, writes
from tests.sources.helm.support import Programs, chart, config_map
from tests.support import objects, servers
from tests.support.harness import eventually

pytestmark = pytest.mark.long

EDIT = {"data": {"version": "edited"}}
GATED = {"stages": [{"clusters": CANARY}, {"name": "rest", "approval": True}]}
# It fails where the bundle's settings, or a ConfigMap of the cluster's own, say "bad".
HEALTH = {
    "name": "health",
    "apiVersion": "v1",
    "kind": "ConfigMap",
    "names": ["settings", "health"],
    "cel": {"current": "data.version != 'bad'", "failed": "data.version == 'bad'"},
}


async def roll_back(subject, *bundles, **fields):
    """Write the request as the command does, and return it."""
    seen = {each.name: (await each.status())["rolloutId"] for each in bundles or [subject]}
    request = RollbackRequest(bundles=seen, **fields).as_annotation()
    await subject.annotate("rollback", request)
    return request


async def answered(subject, request):
    """Make a request, and return why it was refused, if it was."""
    before = (await subject.status()).get("rollbacks")
    await subject.annotate("rollback", request)

    async def answer():
        return (found := (await subject.status()).get("rollbacks")) != before and found

    return (await eventually(answer))[0].get("refused", "")


async def is_held_on(subject, cluster):
    return (await subject.targets()).get(cluster, {}).get("status", {}).get("reason") == "Held"


async def is_unasked(subject):
    return "rollbacks" not in await subject.status()


async def reconciled(subject):
    """Wait until the sources have been polled, and each cluster has been reconciled since."""
    request = str((await subject.world.hub.get(subject.manifest))["metadata"]["resourceVersion"])
    await subject.annotate("reconcile", request)
    await subject.annotate("reconcile-id", request)

    async def answer():
        return (status := await subject.status()).get("reconciled") == request and status

    return await eventually(answer)


async def versions(*members, name="settings"):
    return [await version_on(each, name) for each in members]


async def history(subject, member):
    return records_of(await subject.inventory(member))


@contextlib.contextmanager
def stoppable(folder, answer):
    """A server that fails each request while it is `stopped`, or answers none while it `hangs`."""
    resumed = threading.Event()

    def guarded(request):
        if server.state == "hangs":
            resumed.wait()
        return answer(request) if server.state == "up" else (503, {}, b"")

    with servers.https_server(folder, guarded) as server:
        server.state = "up"
        try:
            yield server
        finally:
            resumed.set()


async def test_one_command_restores_three_clusters_without_git_or_the_charts_host(
    world, tmp_path, monkeypatch
):
    programs, members = Programs(tmp_path / "bin"), (world.hub, world.one, world.two)
    monkeypatch.setenv("PATH", programs.path)
    repository = servers.Repository(tmp_path / "git" / "app")

    def release(version, *more):
        # Neither a random value nor the release's number, which a rollback raises, is a change.
        shown = config_map(
            "chart", version=".Chart.Version", key="randAlphaNum 20", number=".Release.Revision"
        )
        folder = chart(tmp_path / "web", {"templates/a.yaml": shown}, version=f"{version}.0.0")
        programs.run("helm", "package", folder, "-d", tmp_path / "www")
        programs.run("helm", "repo", "index", tmp_path / "www")
        return repository.commit({"app.yaml": text(settings(version), *more)})

    await world.put(objects.secret("login", **servers.login()))
    for name, member in zip(("hub", "one", "two"), members, strict=True):
        await world.account(member, "deployer", ("", "configmaps", "*"), ("", "secrets", "*"))
        await world.register(name, member)
    good = release("1")
    with (
        stoppable(tmp_path / "tls", servers.repositories_in(tmp_path / "git")) as git,
        stoppable(tmp_path / "tls", servers.files_in(tmp_path / "www")) as charts,
    ):
        login, hosts = {"secretRef": {"name": "login"}}, (git.host, charts.host)
        sources = [
            {"git": {"url": f"{git.url}/app", **login}},
            {"helm": {"repo": charts.url, "chart": "web", **login}},
        ]
        spec = {"sources": sources, "serviceAccountName": "deployer"}
        async with world.controller(hosts=hosts):
            shop = await world.bundle("shop", **spec)
            first = await shop.until(ready="3/3")
            release("2", settings("2", "added"))
            await shop.annotate("reconcile", "2")
            await shop.until(number=2)

        git.state, charts.state = "hangs", "stopped"
        monkeypatch.setenv("FLOTIL_CACHE_DIR", str(tmp_path / "empty"))
        async with world.controller(hosts=hosts, timing={"source_wait": 0.5}) as manager:
            await cli(world, "rollback", "--name", "shop", "--yes", "--message", "checkout is down")
            assert await versions(*members) == ["1"] * 3
            held = await shop.until("RolledBack", saying="checkout is down")
            annotations = (await world.hub.get(shop.manifest))["metadata"]["annotations"]
            request = annotations["flotil.dev/rollback"]
            assert await versions(*members, name="chart") == ["1.0.0"] * 3
            assert await versions(*members, name="added") == [None] * 3
            assert (held["revision"], held["commit"]) == (first["revision"], good)
            assert held["clusters"]["rolledBack"] == 3
            last = (await history(shop, world.one))[0]
            assert (last.action, last.message) == ("rollback", "checkout is down")
            # This hub has no admission policy to vouch for the name in a request.
            assert last.requested_by == held["hold"]["user"]
            assert last.requested_by.startswith('unverified user "')
            assert metric(manager, "flotil_rollbacks_total", trigger="request") == 1
            assert metric(manager, "flotil_rollout_held") == 1

        git.state = "stopped"
        async with world.controller(hosts=hosts):
            await world.one.patch(settings("1"), EDIT)
            await until_version(world.one, "1")
            # Another tool applies the Bundle again, and a commit changes no content.
            await world.bundle("shop", **spec)
            manifests = (repository.path / "app.yaml").read_text()
            repository.commit({"app.yaml": f"# Words\n{manifests}"})
            git.state = charts.state = "up"
            assert (await reconciled(shop))["rolloutId"].startswith("3-")
            async with world.requests(world.two) as requests:
                status = await reconciled(shop)
                assert (status["hold"], writes(requests())) == (held["hold"], [])
            assert await versions(*members) == ["1"] * 3

            release("3")
            await shop.annotate("reconcile", "3")
            await shop.until(ready="3/3")
            await shop.annotate("rollback", None)
            await eventually(lambda: is_unasked(shop))
            assert "stale" in await answered(shop, request)
            assert await versions(*members) == ["3"] * 3


async def test_only_the_canary_goes_back_and_the_gates_apply_after_a_resume(world):
    await world.register_both()
    async with world.controller():
        shop = await world.bundle("shop", settings("1"), rollout=GATED)
        await shop.annotate("approve", token := await shop.asked())
        await shop.until()
        [record] = await history(shop, world.two)
        assert (record.approvals, record.commit) == ((f"stage rest: {token}",), "")
        await shop.publish(settings("2"))
        await shop.annotate("approve", token := await shop.asked())
        await shop.until(number=2)
        await shop.publish(settings("3"))
        token = await shop.asked(other_than=token)

        await shop.change(suspend=True)
        await shop.until("Suspended")
        await roll_back(shop)
        await shop.until("Suspended", saying="its rollback waits")
        await shop.annotate("approve", token)
        assert await version_on(world.one) == "3"
        await shop.change(suspend=False)
        held = await shop.until("RolledBack", saying="one returned")
        assert not await answered(shop, held["rolloutId"])
        await reconciled(shop)
        assert await versions(world.one, world.two) == ["2", "2"]

        await shop.annotate("resume", held["hold"]["id"])
        assert await shop.asked() != token
        assert await versions(world.one, world.two) == ["3", "2"]

        await roll_back(shop, to=1)
        await shop.until("RolledBack")
        assert await versions(world.one, world.two) == ["1", "1"]


async def test_a_cluster_that_was_away_goes_back_under_another_leader(world):
    steady = {"leases": sharding.LeaseTiming(lease=15)}
    async with cuttable(world.sandbox.kubeconfig) as line, contextlib.AsyncExitStack() as stack:
        leading = await stack.enter_async_context(contextlib.AsyncExitStack())
        first = await leading.enter_async_context(world.controller(timing=steady))
        await eventually(lambda: metric(first, "flotil_leader"))
        second = await stack.enter_async_context(world.controller(timing=steady))
        replicas = second._hub.sharding
        await world.account(world.hub, "deployer", ("", "configmaps", "*"), ("", "secrets", "*"))
        await world.account(world.one, "deployer", ("", "configmaps", "*"), ("", "secrets", "*"))
        await world.register("away", server=line.server)
        await world.register(name_owned_by(world, replicas.identity, replicas.replicas), world.one)
        source = {"sources": [{"configMap": {"name": "shop"}}], "serviceAccountName": "deployer"}
        shop = await world.bundle("shop", settings("1"), **source)
        await shop.until(ready="2/2")
        await shop.publish(settings("2"))
        await shop.until(number=2)

        line.cut()
        await roll_back(shop)
        await shop.until("RollingBack", saying="away will go back")
        await until_version(world.one, "1")
        await leading.aclose()
        await world.register("new", world.two)
        await world.account(world.two, "deployer", ("", "configmaps", "*"), ("", "secrets", "*"))
        await eventually(lambda: is_held_on(shop, "new"))
        assert await version_on(world.hub) == "2"
        line.mend()
        await shop.until("RolledBack")
        assert await versions(world.hub, world.one, world.two) == ["1", "1", None]


async def test_a_hub_returns_to_what_it_has_not_pinned_only_with_an_approval(world):
    await world.register("one", world.one)
    theirs = settings("theirs")
    async with world.connect(world.one) as cluster:
        bundle = flotil.Bundle.from_objects([theirs], name="shop", namespace=world.namespace)
        await flotil.apply(bundle, cluster)
    async with world.controller():
        shop = await world.bundle("shop", settings("1"), annotations={"flotil.dev/take-over": "1"})
        await shop.until()
        failed = await cli(world, "rollback", "--name", "shop", "--yes", status=3)
        assert "once `flotil approve` has shown" in failed["effects"][0]
        assert "not one that this Bundle has made ready" in failed["errors"][0]["message"]
        token = await shop.asked()
        assert await version_on(world.one) == "1"
        [shown] = (await cli(world, "approve", "--name", "shop", "--yes"))["approvals"]
        assert shown["plans"][0]["plan"]["changes"][0]["details"] == [
            '~ data.version: "1" -> "theirs"'
        ]
        await shop.until("RolledBack")
        assert token in (await history(shop, world.one))[0].approvals[0]
    async with world.controller():
        await world.one.patch(theirs, EDIT)
        await until_version(world.one, "theirs")
        await shop.publish(settings("2"))
        await shop.until()


async def test_a_failed_check_or_soak_is_rolled_back_once(world):
    await world.register_both()
    for member in (world.one, world.two):
        await member.create(settings("good", "health"))
    stages = [{"clusters": CANARY}, {"name": "rest"}]
    rollout = {"onFailure": "rollback", "stages": stages}
    async with world.controller() as manager:
        shop = await world.bundle("shop", settings("1"), rollout=rollout, readinessChecks=[HEALTH])
        await shop.until()
        await shop.publish(settings("bad"))
        held = await shop.until("RolledBack", saying="one returned to")
        assert "health" in held["message"]
        records = await history(shop, world.one)
        await reconciled(shop)
        assert await history(shop, world.one) == records
        assert await versions(world.one, world.two) == ["1", "1"]
        assert {"Held", "Restored"} <= set(await shop.events())
        assert "automatic" in records[0].message

        await shop.change(rollout={"stages": [stages[0] | {"soak": "1h"}, stages[1]]})
        await shop.publish(settings("2"))
        await shop.until("Soaking")
        await world.one.patch(settings("", "health"), {"data": {"version": "bad"}})
        await shop.annotate("reconcile", "now")
        # The old revision fails the check too, and that starts no further rollback.
        await shop.until("RollbackFailed", saying="did not stay ready")
        await world.one.patch(settings("", "health"), {"data": {"version": "good"}})
        await shop.until("RolledBack")
        assert await versions(world.one, world.two) == ["1", "1"]
        assert metric(manager, "flotil_rollbacks_total", trigger="failure") == 2


async def test_a_tolerated_failure_goes_back_alone(world):
    await world.register("one", world.one, annotations={"vars.flotil.dev/NEXT": "bad"})
    await world.register("two", world.two, annotations={"vars.flotil.dev/NEXT": "2"})
    rollout = {"onFailure": "rollback", "stages": [{"maxFailures": 1}]}
    spec = {"readinessChecks": [HEALTH | {"names": ["settings"]}], "substitute": "values"}
    async with world.controller():
        shop = await world.bundle("shop", settings("1"), rollout=rollout, **spec)
        await shop.until()
        await shop.publish(settings("${NEXT}"))
        await shop.until_on("one", "Failed", reason="RolledBack")
        await until_version(world.two, "2")
        records = await history(shop, world.one)
        assert "hold" not in await reconciled(shop)
        assert (await version_on(world.one), await history(shop, world.one)) == ("1", records)
        await world.register("one", world.one, annotations={"vars.flotil.dev/NEXT": "fixed"})
        await shop.until(ready="2/2")
        assert await versions(world.one, world.two) == ["fixed", "2"]


async def test_a_project_goes_back_whole_without_git_and_loses_no_moved_object(world, git):
    await world.register("one", world.one)
    moved, left, right = settings("1", "moved"), world.app("left"), world.app("right")
    files = app("left", settings("1"), moved) | app("right", settings("1", "right"))
    git.commit(project_files(world.namespace) | files | app("still", settings("1", "still")))
    async with git.controller():
        project = await git.project()
        await project.until()
        uid = await world.one.uid(moved)
        added, many = settings("2", "added"), objects.config_maps(12)
        await project.push(
            app("left", settings("2")) | app("right", settings("2", "right"), moved, added, *many)
        )
    away = git.repository.path.rename(git.repository.path.with_name("away"))
    async with git.controller():
        shown = await cli(world, "rollback", "-p", "platform", "--dry-run")
        assert {each["bundle"]: each["plan"]["summary"] for each in shown["plans"]} == {
            "left": "1 to update, 1 to create",
            "right": "14 to prune, 1 to update",
        }
        confirmed = "--yes", "--expect", shown["digest"]
        failed = await cli(world, "rollback", "-p", "platform", *confirmed, status=3)
        assert "flotil approve" in failed["errors"][0]["message"]
        assert await world.one.is_there(many[0])
        await project.asked()
        [approval] = (await cli(world, "approve", "-p", "platform", "--yes"))["approvals"]
        assert approval["plans"][0]["plan"]["summary"].startswith("13 to delete")
        await project.until_bundles(left="RolledBack", right="RolledBack", still="SourceFailed")
        await eventually(lambda: world.one.is_gone(added))
        await eventually(lambda: owns(left, world.one, moved))
        assert await world.one.uid(moved) == uid
        assert [await version_on(world.one, name) for name in ("settings", "right")] == ["1", "1"]

        away.rename(git.repository.path)
        await project.push({"README.md": "words"}, until="RolledBack")
        await project.push(app("left", settings("3"), moved), until="InvalidCommit")
        assert [(await reconciled(each))["reason"] for each in (left, right)] == ["RolledBack"] * 2
        ids = [(await each.status())["hold"]["id"] for each in (left, right)]
        await project.annotate("resume", ",".join(ids))
        await until_version(world.one, "2")
        await until_version(world.one, "2", "added")


async def owns(subject, member, manifest):
    return ObjectRef.of(manifest).name in {
        r.name for r in (await subject.inventory(member)).entries
    }
