"""Projects on a hub."""

import asyncio

import pytest

from flotil import project
from flotil.controller.install.crds import CRDS
from flotil.controller.runtime import sharding
from flotil.sources.helm import renderer
from tests.controller.projects import HostedProject, app, document, project_files, text
from tests.controller.test_faults import name_owned_by
from tests.controller.world import metric, settings, until_version, version_on, writes
from tests.sources.conftest import on_path, registry, tools  # noqa: F401
from tests.sources.helpers import archive
from tests.support import objects
from tests.support.harness import eventually, unique
from tests.support.hub import install_hub

pytestmark = pytest.mark.long

GATED = {"rollout": {"stages": [{"name": "all", "approval": True}]}}
A, B, C = (settings("1", name) for name in "abc")


async def test_a_commit_touches_only_what_it_changes(world, git):
    await world.register_both()
    one = {"name": "one", "labels": {"env": "prod"}, "vars": {"V": "fleet"}}
    prod = {"clusters": {"selector": {"matchLabels": {"env": "prod"}}}, "substitute": "values"}
    files = project_files(world.namespace, one, {"name": "two"})
    files |= app("infra", A) | app(
        "shop", settings("${V}", "b"), **prod, dependsOn=[{"name": "infra"}]
    )
    first = git.commit(files)
    async with git.controller():
        platform = await git.project()
        assert (await platform.until(ready="2/2"))["source"]["revision"] == first
        assert [await version_on(each, "b") for each in (world.one, world.two)] == ["fleet", None]
        assert git.fetches() == 1
        table = await asyncio.to_thread(world.hub.kubectl, "get", "projects")
        assert table.split()[6:10] == ["platform", "True", "2/2", first]

        # The Fleet file's label does not exist for a Bundle outside the project.
        await (await world.bundle("other", C, **prod)).until("NoClusters")

        before = (await world.app("infra").status())["rolloutId"]
        async with world.requests(world.two) as requests:
            await platform.push(
                app("shop", settings("2", "b"), **prod, dependsOn=[{"name": "infra"}])
            )
            assert await version_on(world.one, "b") == "2"
            assert writes(requests()) == []
        assert (await world.app("infra").status())["rolloutId"] == before
        assert git.fetches() == 2


async def test_objects_are_handed_over_and_a_departed_bundle_needs_approval(world, git):
    await world.register("one", world.one)
    git.commit(project_files(world.namespace) | app("left", A, B) | app("right", C))
    async with git.controller():
        platform = await git.project()
        await platform.until()
        uids = [await world.one.uid(each) for each in (A, B, C)]

        # The receiver is held back, so the giver is done long before it.
        await platform.push(app("left", A) | app("right", B, C, **GATED), until="AwaitingApproval")
        await platform.until_bundles(left="Ready", right="AwaitingApproval")
        await platform.annotate("approve", await platform.asked())
        await platform.until()

        await platform.push(app("renamed", A), ["bundles/left.yaml"])
        await platform.until_bundles(renamed="Ready", right="Ready")
        assert (await world.app("left").inventory(world.one)).meta is None

        await platform.push(app("renamed", A, B), ["bundles/right.yaml"])
        token = await platform.asked()
        await platform.until_bundles(renamed="Ready", right="Departed")
        assert [await world.one.uid(each) for each in (A, B, C)] == uids
        await platform.annotate("approve", token)
        await platform.until_bundles(renamed="Ready")
        assert await world.one.is_gone(C)
        assert [await world.one.uid(each) for each in (A, B)] == uids[:2]


async def test_bad_input_changes_nothing_and_drift_is_still_repaired(world, git):
    await world.register("one", world.one)
    await world.register("theirs", world.two, tenant=await world.tenant())
    good = project_files(world.namespace, {"name": "one"}) | app("left", A) | app("right", B)
    first = git.commit(good)
    right = document("Bundle", "right", sources=[{"path": "../manifests/right"}])
    mistakes = {
        "bundles/right.yaml:9: spec.dependsOn[0]: the bundles depend": app(
            "right", dependsOn=[{"name": "right"}]
        ),
        "right/all.yaml:1: bundle right declares": app("right", A),
        "manifests/right/all.yaml:": {"manifests/right/all.yaml": "a: [\n"},
        "leaves the source": app("right", sources=[{"path": "../../outside"}]),
        "fleet.yaml:7: spec.clusters[0].name": project_files(world.namespace, {"name": "theirs"}),
        "is not the Project's account": app("right", serviceAccountName="admin"),
        "can have Bundles only there": {
            "bundles/right.yaml": text(objects.with_meta(right, namespace="kube-system"))
        },
        "cannot be set by a commit": {
            "bundles/right.yaml": text(objects.annotated(right, {"flotil.dev/take-over": "1"}))
        },
        "the hub has a Bundle of that name": app("other", C),
    }
    async with git.controller():
        platform = await git.project()
        await world.bundle("other", C)
        await platform.until()
        for saying, files in mistakes.items():
            changed = good | app("left", settings("2", "a")) | files
            status = await platform.push(changed, until="InvalidCommit", saying=saying)
            assert status["source"]["revision"] == first
    assert await version_on(world.one, "a") == "1"

    await world.one.delete(A)
    async with git.controller():
        await until_version(world.one, "1", "a")
        await platform.push(app("left", settings("3", "a")), ["bundles/other.yaml"])
        assert await version_on(world.one, "a") == "3"


async def test_a_held_bundle_keeps_its_approval_across_commits_replicas_and_a_restart(world, git):
    steady = {"leases": sharding.LeaseTiming(lease=15)}
    git.commit(project_files(world.namespace) | app("held", A, B, **GATED) | app("free", C))
    async with git.controller(timing=steady) as first:
        await eventually(lambda: metric(first, "flotil_leader"))
        async with git.controller(timing=steady) as second:
            others = second._hub.sharding
            await world.register(name_owned_by(world, others.identity, others.replicas), world.one)
            platform = await git.project()
            await platform.annotate("approve", done := await platform.asked())
            await platform.until()
            moved = await world.one.uid(B)
            await platform.push(
                app("held", settings("2", "a"), **GATED) | app("free", B, C),
                until="AwaitingApproval",
            )
            token = await platform.asked(other_than=done)
            await platform.push(app("free", B, settings("2", "c")), until="AwaitingApproval")
            await until_version(world.one, "2", "c")

    # The old commit is fetched again, and its object that has moved is not taken back.
    await world.one.delete(A)
    async with git.controller():
        await until_version(world.one, "1", "a")
        await platform.until_bundles(held="AwaitingApproval", free="Ready")
        assert len((await world.app("free").inventory(world.one)).entries) == 2
        await platform.annotate("approve", token)
        await platform.until()
    assert (await version_on(world.one, "a"), await world.one.uid(B)) == ("2", moved)


@pytest.mark.parametrize("cascade", ["background", "foreground"])
async def test_deleting_a_project_goes_in_reverse_order_and_suspend_holds_it(world, git, cascade):
    await world.register("one", world.one)
    slow = objects.with_meta(B, finalizers=["example.test/hold"])
    files = app("infra", A) | app("shop", slow, dependsOn=[{"name": "infra"}])
    git.commit(project_files(world.namespace) | files)
    async with git.controller():
        platform = await git.project()
        await platform.until()
        await platform.change(suspend=True)
        command = "delete", "project/platform", "--wait=false", f"--cascade={cascade}"
        await asyncio.to_thread(world.hub.kubectl, *command)
        await platform.until("Suspended", saying="its deletion waits")
        assert await world.one.is_there(B)
        await platform.change(suspend=False)
        await world.app("infra").until_on("one", "Waiting", reason="Dependent")
        assert await world.one.is_there(A)
        await world.one.patch(B, {"metadata": {"finalizers": None}})
        await platform.until_gone()
    assert await world.one.is_gone(A)


@pytest.mark.parametrize("how", ["policy", "cascade", "bundle", "namespace", "crd"])
async def test_what_does_not_ask_for_a_removal_destroys_nothing(world, git, how, tmp_path):
    await world.register("one", world.one)
    git.commit(project_files(world.namespace) | app("shop", A))
    shop = world.app("shop")
    async with git.controller():
        platform = await git.project(**{"deletionPolicy": "orphan"} if how == "policy" else {})
        await platform.until()
        uid, made = await world.one.uid(A), await world.hub.uid(shop.manifest)
        if how == "bundle":
            await world.hub.delete(shop.manifest)

            async def is_made_again():
                live = await world.hub.get(shop.manifest)
                return live and live["metadata"]["uid"] != made

            await eventually(is_made_again)
            await shop.until()
        elif how == "crd":
            try:
                await world.hub.client.delete(CRDS, "", "projects.flotil.dev")
                await shop.until_gone()
            finally:

                async def is_gone():
                    return not await world.hub.client.get(CRDS, "", "projects.flotil.dev")

                await eventually(is_gone, 120)
                await asyncio.to_thread(install_hub, world.sandbox, tmp_path)
        else:
            target = f"namespace/{world.namespace}" if how == "namespace" else "project/platform"
            cascade = "orphan" if how == "cascade" else "background"
            command = "delete", target, "--wait=false", f"--cascade={cascade}"
            await asyncio.to_thread(world.hub.kubectl, *command)
            await platform.until_gone()
            await shop.until_gone()
    assert await world.one.uid(A) == uid
    assert ((await shop.inventory(world.one)).meta is None) == (how in ("policy", "cascade"))


@pytest.mark.usefixtures("on_path")
async def test_overlays_charts_and_values_resolve_in_the_commit(world, git):
    await world.register("one", world.one)
    resource = {"apiVersion": "v1", "kind": "ConfigMap", "name": "a-prod"}
    exports = [{"key": "version", "fromResource": resource, "jsonPath": ".data.version"}]
    chart = {"chart": "../chart", "valuesFiles": ["../values.yaml"], "values": {"from": "v${V}"}}
    needs = {"dependsOn": [{"name": "infra", "vars": {"V": "version"}}], "substitute": "values"}
    # The template refuses whatever stands in for the export, which must not refuse the commit.
    strict = '{{ if ne .Values.from "v1" }}{{ fail "no" }}{{ end }}\n'
    files = {
        **project_files(world.namespace),
        **app("infra", sources=[{"kustomize": "../overlay"}], exports=exports),
        **app("shop", sources=[{"helm": chart}], **needs),
        "base/kustomization.yaml": "resources: [a.yaml]\n",
        "base/a.yaml": text(A),
        "overlay/kustomization.yaml": "resources: [../base]\nnameSuffix: -prod\n",
        "chart/Chart.yaml": "apiVersion: v2\nname: shop\nversion: 1.0.0\n",
        "chart/templates/b.yaml": strict + text(settings("{{ .Values.greeting }}", "b")),
        "values.yaml": "greeting: hello\n",
    }
    git.commit(files)
    async with git.controller():
        platform = await git.project()
        await platform.until(seconds=120)
        assert await version_on(world.one, "b") == "hello"
        broken = {"chart/templates/b.yaml": "{{ .Capabilities.KubeVersion \n"}
        await platform.push(broken, until="InvalidCommit", saying="templates/b.yaml:")


async def test_an_artifact_is_followed_as_the_projects_account(world, registry):  # noqa: F811
    await world.register("one", world.one)
    await world.account(world.one, "deployer", ("", "configmaps", "*"))
    files = project_files(world.namespace) | app("shop", A) | app("web", objects.service("web"))
    pushed = registry.push(
        "latest", archive(*((f"deploy/{k}", v.encode()) for k, v in files.items()))
    )
    platform = HostedProject(world, None)
    source = {"oci": {"url": registry.url, "path": "deploy"}}
    async with world.controller(hosts=("127.0.0.1",)):
        await world.put(
            platform.manifest | {"spec": {"source": source, "serviceAccountName": "deployer"}}
        )
        status = await platform.until("Failed", saying=f"{world.namespace}:deployer", ready="1/2")
    assert status["source"]["revision"] == pushed["digest"]
    assert await version_on(world.one, "a") == "1"


async def test_a_commit_can_use_only_what_the_project_lists(world, git):
    registration = (await world.register("one", world.one))["metadata"]["name"]
    await world.put(objects.secret("private", **{"all.yaml": text(settings("hidden", "b"))}))
    await world.put(objects.config_map("plain", **{"all.yaml": text(C)}))
    for name in ("keys", "more-keys"):
        await world.put(objects.secret(name, **{"team.agekey": "unused"}))
    git.commit(project_files(world.namespace) | app("shop", A))

    def reading(*sources, **spec):
        return app("shop", sources=[{"path": "../manifests/shop"}, *sources], **spec)

    private, plain = {"secret": {"name": "private"}}, {"configMap": {"name": "plain"}}
    refused = {
        "private: the Project does not allow": private,
        "absent: the Project does not allow": {"secret": {"name": "absent"}},
        "spec.allowedConfigMaps": plain,
        "login: the Project does not allow": {"git": git.source},
        "/keys: it holds SOPS keys": {"secret": {"name": "keys"}},
        "more-keys: it holds SOPS keys": {"secret": {"name": "more-keys"}},
        "a cluster's credentials": {"secret": {"name": registration}},
    }
    async with git.controller():
        listed = ["keys", "more-keys", registration]
        keys = {"secretRef": {"name": "keys"}}
        platform = await git.project(decryption=keys, allowedSecrets=listed)
        await platform.until()
        for saying, source in refused.items():
            await platform.push(reading(source), until="InvalidCommit", saying=saying)
        await platform.push(reading(private, plain), until="InvalidCommit")
        assert await world.one.is_gone(B)

        await platform.change(allowedSecrets=["private"], allowedConfigMaps=["plain"])
        await platform.until()
        assert [await version_on(world.one, each) for each in "bc"] == ["hidden", "1"]

        # The list is enforced at each read, and not only when a commit arrives.
        await platform.change(allowedSecrets=[])
        await platform.until("Failed", saying="spec.allowedSecrets")
        assert await world.one.is_there(B)


@pytest.mark.usefixtures("on_path")
async def test_an_approval_outlasts_a_commit_that_cannot_be_rendered_offline(world, git):
    await world.register("one", world.one)
    await world.register("two", world.two, annotations={"flotil.dev/paused": "true"})
    lookup = '{{ if not (lookup "v1" "Namespace" "" "default") }}{{ fail "offline" }}{{ end }}\n'
    password = objects.obj("v1", "Secret", "p", stringData={"p": "{{ randAlphaNum 20 }}"})

    def template(version):
        return {"chart/templates/all.yaml": lookup + text(settings(version, "a"), password)}

    files = app("held", sources=[{"helm": {"chart": "../chart"}}], **GATED) | app("free", B)
    files |= {"chart/Chart.yaml": "apiVersion: v2\nname: held\nversion: 1.0.0\n"}
    git.commit(project_files(world.namespace) | files | template("1"))

    async def push(files):
        commit = (await platform.push(files, until="AwaitingApproval"))["source"]["revision"]
        held = world.app("held")

        async def is_proposed():
            return (await held.targets())["one"]["status"]["proposal"]["commit"] == commit

        await eventually(is_proposed, 120)

    async with git.controller():
        platform = await git.project()
        first = await platform.asked()
        assert (await world.hub.get(world.app("held").manifest))["spec"]["project"]["unrendered"]
        await push({"README.md": "one"})
        assert await platform.asked() == first
        assert (await world.app("free").status())["rolloutId"].startswith("1-")

        await push(template("2"))
        token = await platform.asked(other_than=first)
        await platform.annotate("approve", f"{first},{token}")
        await until_version(world.one, "2", "a")


async def test_a_new_namespace_hands_over_and_the_rest_needs_approval(world, git):
    await world.register("one", world.one)
    await world.one.create(objects.namespace(new := unique()))
    fixed = [objects.with_meta(each, namespace=world.namespace) for each in (A, C)]
    git.commit(project_files(world.namespace) | app("shop", fixed[0], B) | app("web", fixed[1]))
    old = f"{world.namespace}/shop"
    async with git.controller():
        platform = await git.project()
        await platform.until()
        uids = [await world.one.uid(each) for each in (A, B, C)]

        moved = app("shop", namespace=new, **GATED) | app("web", namespace=new)
        await platform.push(moved, until="AwaitingApproval")
        await platform.until_bundles(shop="AwaitingApproval", web="Ready", **{old: "HandingOver"})
        await platform.annotate("approve", stage := await platform.asked())
        token = await platform.asked(other_than=stage)
        await platform.until_bundles(shop="Ready", web="Ready", **{old: "Departed"})
        assert [await world.one.uid(each) for each in (A, B, C)] == uids
        assert await world.one.is_there(objects.with_meta(B, namespace=new))

        await platform.annotate("approve", token)
        await platform.until_bundles(shop="Ready", web="Ready")
        assert await world.one.is_gone(B)
        assert [await world.one.uid(each) for each in (A, C)] == uids[::2]
        for name in ("shop", "web"):
            assert (await world.app(name).inventory(world.one)).meta is None


async def test_a_bundle_that_left_before_the_take_over_is_reported(world, git):
    await world.register("one", world.one)
    git.commit(project_files(world.namespace) | app("shop", A) | app("old", B))
    async with world.connect(world.one) as cluster:
        await project.apply(project.Project.from_file(git.repository.path), cluster)
    git.commit(without=["bundles/old.yaml"])
    async with git.controller():
        platform = await git.project({"flotil.dev/take-over": "1"})
        status = await platform.until(saying=f"departed: {world.namespace}/old")
    assert "flotil destroy --take-over --name old" in status["bundles"][-1]["message"]
    assert "awaiting" not in status
    assert await world.one.is_there(B)


@pytest.mark.usefixtures("on_path")
async def test_a_commit_of_other_files_runs_no_helm_and_writes_nothing(world, git, monkeypatch):
    await world.register_both()
    files = project_files(world.namespace) | {
        "chart/Chart.yaml": "apiVersion: v2\nname: app\nversion: 1.0.0\n",
        "chart/templates/all.yaml": text(settings("1", "{{ .Release.Name }}")),
    }
    for number in range(2):
        files |= app(f"app-{number}", sources=[{"helm": {"chart": "../chart"}}])
    git.commit(files)
    real, renders = renderer.template, []

    def counted(*arguments):
        renders.append(arguments)
        return real(*arguments)

    monkeypatch.setattr(renderer, "template", counted)
    async with git.controller():
        platform = await git.project()
        await platform.until(seconds=120)
        before = len(renders)
        async with world.requests(world.one) as requests:
            await platform.push({"README.md": "text"})
            assert writes(requests()) == []
    assert len(renders) == before > 0
    assert git.fetches() == 2


async def test_edits_a_force_push_and_another_source_delete_nothing(world, git):
    await world.register("one", world.one)
    first = git.commit(project_files(world.namespace) | app("left", A) | app("right", B))
    left = world.app("left")
    async with git.controller():
        platform = await git.project()
        await platform.until()
        uids = [await world.one.uid(each) for each in (A, B)]

        await left.change(clusters={"selector": {"matchLabels": {"no": "such"}}})

        async def is_undone():
            return (await world.hub.get(left.manifest))["spec"]["clusters"] == {"selector": {}}

        await eventually(is_undone)

        twin = HostedProject(world, git, "twin")
        await world.put(twin.manifest | {"spec": {"source": {"git": git.source}}})
        await twin.until("InvalidCommit", saying="follows a project named")
        await twin.delete()

        await platform.push(without=["bundles/right.yaml"])
        stale = await platform.asked()
        git.repository.git("reset", "--hard", first)
        await platform.annotate("reconcile", "after the reset")
        await platform.until_bundles(left="Ready", right="Ready")

        # The approval of the first departure does not cover a second.
        await platform.annotate("approve", stale)
        elsewhere = {
            f"other/{k}": v for k, v in (project_files(world.namespace) | app("new", A)).items()
        }
        await platform.push(elsewhere)
        await platform.change(source={"git": git.source | {"path": "other"}})
        await platform.until_bundles(new="Ready", right="Departed")
        assert await platform.asked() != stale
    assert [await world.one.uid(each) for each in (A, B)] == uids
