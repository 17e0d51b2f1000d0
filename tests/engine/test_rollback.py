"""Going back on one cluster, by command and after a failure."""

import asyncio
import itertools
import json
import os

import pytest

import flotil
import flotil.project
from flotil import events
from flotil.engine import records_of
from flotil.sandbox import find_program
from tests.engine.histories import history_secrets
from tests.engine.hooked import argo_hook, helm_hook, summarize_writes, told
from tests.engine.projects import Repository
from tests.support import objects as o
from tests.support.harness import actions, codes, eventually, failure, when
from tests.support.kills import killed
from tests.support.waits import user_with

pytestmark = pytest.mark.long

V1, V2, V3 = (o.config_map("settings", version=str(number)) for number in (1, 2, 3))
EXTRA, BROKEN = o.config_map("extra"), o.job("broken", simulate="fail")
KEEP = {"helm.sh/resource-policy": "keep"}


async def roll_back(app, cluster=None, **options):
    where = {"namespace": app.namespace, "timeout": 180}
    return await flotil.rollback(app.name, cluster or app.cluster, **where, **options)


async def preview(app, **options):
    return await flotil.plan_rollback(app.name, app.cluster, namespace=app.namespace, **options)


async def version(kube):
    return (await kube.get(V1))["data"]["version"]


async def test_a_rollback_restores_prunes_and_goes_no_further_when_repeated(app, kube):
    old, password = o.config_map("old"), o.secret("db", password="first-password")
    await app.apply(V1)
    with pytest.raises(flotil.RollbackError, match="first install"):
        await preview(app)
    await app.apply(V2, old, password)
    await app.apply(V3, EXTRA, o.secret("db", password="second-password"))
    plan = await preview(app)
    assert actions(plan) == {
        "settings": "update",
        "db": "update",
        "old": "create",
        "extra": "delete",
    }
    assert "-password" not in repr(plan)
    assert codes(await failure(roll_back(app, expect="0" * 24))) == ["plan-changed"]
    assert await version(kube) == "3"

    result = await roll_back(app, expect=plan.digest, message="it was slow")
    record = records_of(await app.stored())[0]
    assert (result.rollback.to, record.rollback_to, record.message) == (2, 2, "it was slow")
    await app.assert_settled(V2, old, password)
    async with kube.audit() as requests:
        await roll_back(app)
    assert requests.writes == []
    await roll_back(app, to=1)
    assert (await version(kube), await app.listed()) == ("1", {"settings"})


async def test_a_confirmed_rollback_does_no_more_than_was_shown(app, kube):
    await app.apply(V1)
    await app.apply(V2)
    plan = await preview(app)
    await app.apply(V2, EXTRA)
    assert codes(await failure(roll_back(app, confirmed=plan))) == ["plan-changed"]
    assert await kube.is_there(EXTRA)


async def test_data_protections_and_adopted_objects_stay(app, kube):
    claim, kept, found = o.claim("data"), o.annotated(EXTRA, KEEP), o.config_map("found")
    spec = {"deleteData": True, "adopt": True}
    await app.apply(V1, spec=spec)
    await kube.create(found)
    await app.apply(o.annotated(V2, KEEP), claim, kept, found, spec=spec)
    await roll_back(app)
    assert await version(kube) == "1"
    assert all([await kube.is_there(each) for each in (claim, kept, found)])
    assert not (await preview(app)).has_changes
    await app.destroy()
    assert await kube.is_there(V1)


async def test_a_later_orphan_policy_stays(app, kube):
    await app.apply(V1)
    await app.apply(V2, spec={"deletionPolicy": "orphan"})
    await roll_back(app)
    await app.destroy()
    assert await version(kube) == "1"


async def test_a_mass_delete_needs_consent(app, kube):
    await app.apply(V1)
    await app.apply(V2, *o.config_maps(11))
    assert codes(await failure(roll_back(app))) == ["mass-delete"]
    await roll_back(app, allow_mass_delete=True)
    assert await app.listed() == {"settings"}


@pytest.mark.parametrize("change", ["field", "version"])
async def test_a_crd_that_would_lose_something_stays_as_it_is(app, kube, group, change):
    fields = {"size": {"type": "integer"}}
    old = o.crd(group, properties=fields)
    new = o.crd(group, properties=fields | {"color": {"type": "string"}})
    if change == "version":
        [first] = old["spec"]["versions"]
        new["spec"]["versions"] = [first | {"storage": False}, first | {"name": "v2"}]
    await app.apply(V1, old)
    await app.apply(V2, new)
    theirs = o.widget(group, "theirs", color="red")

    async def is_stored():
        await kube.delete(theirs)
        return (await kube.create(theirs))["spec"]

    if change == "field":
        await eventually(is_stored)
    before = (await kube.get(new))["spec"]
    result = await roll_back(app)
    assert any("the newer CRD stays" in warning for warning in result.warnings)
    assert (await version(kube), (await kube.get(new))["spec"]) == ("1", before)


async def test_what_another_bundle_has_taken_is_not_taken_back(app, kube):
    await app.apply(V1, EXTRA, spec={"adopt": True})
    other = app.another("other")
    await other.apply(o.config_map("extra", key="theirs"), adopt_from=["shop"])
    await app.apply(V2)
    await roll_back(app)
    assert (await version(kube), (await kube.get(EXTRA))["data"]) == ("1", {"key": "theirs"})
    assert await app.listed() == {"settings"}


async def test_a_bundle_that_was_destroyed_but_for_its_data_is_not_installed_again(app, kube):
    await app.apply(V1, o.claim("data"))
    await app.apply(V2, o.claim("data"))
    await app.destroy()
    assert codes(await failure(roll_back(app))) == ["rollback"]
    assert await kube.is_gone(V1)
    assert not await history_secrets(app)
    assert [each.action for each in await app.history()] == ["destroy"]
    result = await failure(app.apply(V3, o.claim("data"), BROKEN, rollback_on_failure=True))
    assert "first install" in result.rollback.reason


async def test_a_protected_object_that_the_bad_revision_released_is_taken_back(app, kube):
    names = "same", "recreated", "applied", "released"
    same, recreated, applied, released = kept = [
        o.annotated(o.config_map(name, key="ours"), KEEP) for name in names
    ]
    await app.apply(V1, *kept)
    uid = await kube.uid(same)
    await app.release(objects=["configmap/released"])
    await app.apply(V2)
    await kube.delete(recreated)
    await kube.create(recreated)
    mark = {"kubectl.kubernetes.io/last-applied-configuration": "{}"}
    await kube.patch(applied, {"metadata": {"annotations": mark}})
    await kube.patch(same, {"data": {"key": "edited"}})
    result = await roll_back(app)
    assert (await app.listed(), len(result.warnings)) == ({"settings", "same"}, 3)
    assert (await kube.uid(same), (await kube.get(same))["data"]) == (uid, {"key": "ours"})
    await app.assert_settled(V1, same)
    await app.release(objects=["configmap/same"])
    await roll_back(app)
    assert (await app.listed(), await kube.is_there(released)) == ({"settings"}, True)


async def test_data_that_cannot_go_back_stays_and_stops_nothing(app, kube):
    hook, claim = helm_hook(o.config_map("before"), "pre-rollback"), o.claim("data")
    await app.apply(V1, claim, hook)
    await kube.delete(claim)
    await eventually(lambda: kube.is_gone(claim))
    await app.apply(V2, o.claim("data", resources={"requests": {"storage": "2Mi"}}), EXTRA, hook)
    [warning] = (await roll_back(app)).warnings
    assert "holds data and stays as it is" in warning
    assert (await version(kube), await kube.is_gone(EXTRA)) == ("1", True)
    assert (await kube.get(claim))["spec"]["resources"]["requests"] == {"storage": "2Mi"}


async def test_an_immutable_field_has_a_remedy_that_needs_no_other_manifest(app, kube):
    await app.apply(V1)
    await app.apply(V2 | {"immutable": True})
    [error] = (await preview(app)).errors
    assert "delete it yourself" in error.remedy
    await kube.delete(V1)
    await roll_back(app)
    assert await version(kube) == "1"


async def test_a_rejected_release_does_not_get_the_good_one_undone(app, kube):
    frozen = EXTRA | {"immutable": True}
    await app.apply(V1, frozen)
    await app.apply(V2, frozen)
    await failure(app.apply(V2, frozen | {"data": {"key": "other"}}))
    [error] = (await failure(roll_back(app))).errors
    assert ("--to 1" in error.remedy, await version(kube)) == (True, "2")
    await roll_back(app, to=1)
    await roll_back(app)
    assert await version(kube) == "1"


@pytest.mark.parametrize("cause", ["reordered", "no right", "lost"])
async def test_a_repair_is_never_taken_for_the_change_to_undo(app, kube, cause):
    await app.apply(V1, EXTRA)
    await app.apply(V2, EXTRA)
    await kube.delete(EXTRA)
    if cause == "no right":
        rights = "", "configmaps", "get list watch create patch delete"
        async with user_with(kube, rights) as cluster:
            await app.another(cluster=cluster).apply(V2, EXTRA)
    else:
        digest = (await app.history())[0].digest[:12]
        for each in await history_secrets(app) if cause == "lost" else ():
            if digest in (name := each["metadata"]["name"]):
                await kube.delete(o.secret(name))
        await app.apply(EXTRA, V2)
    newest = (await app.history())[0]
    assert (newest.action, newest.stored) == ("repair", True)
    await roll_back(app)
    assert await version(kube) == "1"


CHART = """\
{{- range list "install" "upgrade" "rollback" }}{{ $event := . }}{{ range list "pre" "post" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-{{ . }}-{{ $event }}-{{ $.Values.tag }}
  annotations: {helm.sh/hook: {{ . }}-{{ $event }}}
{{- end }}{{ end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ .Release.Name }}-main}
data: {tag: {{ .Values.tag }}, revision: "{{ .Release.Revision }}"}
---
apiVersion: v1
kind: Secret
metadata: {name: {{ .Release.Name }}-key}
stringData: {key: {{ randAlphaNum 24 | quote }}}
"""


async def test_hooks_and_revisions_are_those_of_helm_rollback(
    app, kube, helm, tmp_path, monkeypatch
):
    folder = find_program("kubernetes-helm", "helm").parent
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    chart = tmp_path / "chart"
    (chart / "templates").mkdir(parents=True)
    (chart / "Chart.yaml").write_text("{apiVersion: v2, name: chart, version: 1.0.0}")
    (chart / "templates" / "all.yaml").write_text(CHART)

    def bundle(tag):
        spec = {"sources": [{"helm": {"chart": "chart", "values": {"tag": tag}}}]}
        head = {"apiVersion": "flotil.dev/v1alpha1", "kind": "Bundle", "metadata": {"name": "shop"}}
        (tmp_path / "bundle.yaml").write_text(json.dumps(head | {"spec": spec}))
        return flotil.Bundle.from_file(tmp_path / "bundle.yaml", namespace=app.namespace)

    async def ours(tag):
        await (flotil.apply(bundle(tag), app.cluster, timeout=180) if tag else roll_back(app))

    async def helms(tag):
        upgrade = "upgrade", "--install", "real", str(chart), "--set", f"tag={tag}"
        await asyncio.to_thread(helm, *(upgrade if tag else ("rollback", "real")))

    async def step(name, act, tag):
        log = kube.sandbox.audit_log(kube.sandbox.contexts[0])
        start = await kube._mark(log)
        await act(tag)
        end = await kube._mark(log)
        writes = summarize_writes(map(json.loads, log.read_bytes()[start:end].splitlines()))
        hooks = [each.replace(name, "") for each in writes if "-pre-" in each or "-post-" in each]
        key = (await kube.get(o.secret(f"{name}-key")))["data"]
        return hooks, (await kube.get(o.config_map(f"{name}-main")))["data"], key

    seen = []
    for tag in ("one", "two", None, "three"):
        mine, theirs = await step("shop", ours, tag), await step("real", helms, tag)
        assert mine[:2] == theirs[:2], tag
        seen.append(mine)
        if tag is None:
            assert mine == (["+-pre-rollback-one", "+-post-rollback-one"], *seen[0][1:])
            assert await told(kube, roll_back(app)) == []
            assert not (await flotil.plan(bundle("one"), app.cluster)).has_changes
    assert seen[-1][1]["revision"] == "4"


async def test_a_kill_at_any_write_is_finished_by_running_again(app, kube, tmp_path):
    hooks = [
        helm_hook(o.config_map("before"), "pre-rollback"),
        helm_hook(o.config_map("after"), "post-rollback"),
        helm_hook(o.config_map("migrate"), "pre-upgrade"),
        argo_hook(o.config_map("sync"), "PreSync"),
    ]
    old, claim = o.config_map("old"), o.claim("data")
    await app.apply(V1)
    await app.apply(V2, old, *hooks)
    for write in itertools.count(1):
        await app.apply(V3, EXTRA, claim, *hooks)
        uids = [await kube.uid(each) for each in (V1, claim, *hooks[2:])]
        for hook in hooks[:2] if write > 1 else ():
            await kube.delete(hook)
        was_killed = await killed(
            kube.sandbox, tmp_path, lambda c: roll_back(app, c), write=write, lands=False
        )
        await kube.patch(app.inventory, {"metadata": {"annotations": {"flotil.dev/lock": None}}})
        await roll_back(app)
        assert await version(kube) == "2", write
        assert [await kube.is_there(m) for m in (old, *hooks[:2], EXTRA)] == [1, 1, 1, 0], write
        assert [await kube.uid(each) for each in (V1, claim, *hooks[2:])] == uids, write
        if not was_killed:
            break
    assert write > 6


async def test_a_failed_apply_is_rolled_back_and_still_fails(app, kube):
    spec = {"rollout": {"onFailure": "rollback"}}
    await app.apply(V1, spec=spec)
    with pytest.raises(
        flotil.RunError, match=r"broken failed.*; rolled back to revision"
    ) as caught:
        await app.apply(V2, BROKEN, spec=spec)
    result = caught.value.result
    assert (codes(result), result.rollback.to, result.rollback.ok) == (["wait"], 1, True)
    assert (await version(kube), await app.listed()) == ("1", {"settings"})

    result = await failure(app.apply(V2, BROKEN, spec=spec, rollback_on_failure=False))
    assert (result.rollback, await version(kube)) == (None, "2")
    # The same failure again writes nothing new, and is still this revision's.
    assert (await failure(app.apply(V2, BROKEN, spec=spec))).rollback.ok
    assert await version(kube) == "1"
    with pytest.raises(flotil.InputError, match="--no-wait"):
        await app.apply(V2, spec=spec, wait=False)
    with pytest.raises(flotil.InputError, match="revisionHistoryLimit"):
        await app.apply(V2, spec=spec | {"revisionHistoryLimit": 0})


async def test_only_the_first_success_after_a_failure_is_a_recovery(app):
    assert not (await app.apply(V1)).recovered
    assert not (await failure(app.apply(V2, BROKEN, rollback_on_failure=True))).recovered
    assert [(await app.apply(V3)).recovered for _ in range(2)] == [True, False]


async def test_the_rollback_has_a_deadline_of_its_own(app, kube, monkeypatch):
    real, limits = asyncio.timeout_at, []

    def timeout_at(deadline):
        limits.append(real(deadline))
        return limits[-1]

    await app.apply(V1)
    monkeypatch.setattr(asyncio, "timeout_at", timeout_at)

    def expire():
        # The run's deadline is the furthest one, and stays passed for whatever else goes by it.
        passed = max(limit.when() for limit in limits)
        monkeypatch.setattr(asyncio, "timeout_at", lambda at: real(0 if at == passed else at))
        next(each for each in reversed(limits) if each.when() == passed).reschedule(0)

    stuck, on_event = o.deployment("web", simulate="ignore"), when(events.Waiting, expire)
    result = await failure(app.apply(V2, stuck, rollback_on_failure=True, on_event=on_event))
    assert (codes(result), result.rollback.ok) == (["wait-timeout"], True)
    assert await version(kube) == "1"


async def test_a_failed_first_install_stays(app, kube):
    result = await failure(app.apply(V1, o.claim("data"), BROKEN, rollback_on_failure=True))
    assert "first install" in result.rollback.reason
    assert await app.listed() == {"settings", "data", "broken"}
    assert await kube.is_there(o.claim("data"))


async def test_a_rollback_that_fails_starts_no_other(app, kube):
    await app.apply(V1)
    await app.apply(V2, helm_hook(o.job("undo", simulate="fail"), "post-rollback"))
    result = await failure(app.apply(V3, BROKEN, rollback_on_failure=True))
    assert [error.ref.name for error in result.errors] == ["broken", "undo"]
    assert "failed: Job" in str(result.rollback)
    assert [each.rollback_to for each in records_of(await app.stored())] == [2, None, None, None]


async def test_a_failure_of_what_had_succeeded_is_not_rolled_back(app, kube):
    work = o.job("work")
    await app.apply(V1)
    await app.apply(V2, work)
    await kube.delete(work)
    await eventually(lambda: kube.is_gone(work))
    stop = o.obj("v1", "ResourceQuota", "none", spec={"hard": {"count/jobs.batch": "0"}})
    await kube.create(stop)
    await kube.until_refused(lambda: kube.create(o.job("trial"), dry_run=True))
    result = await failure(app.apply(V2, work, rollback_on_failure=True))
    assert "had succeeded before" in result.rollback.reason
    assert await version(kube) == "2"


async def test_an_interruption_does_not_roll_back(app, kube):
    await app.apply(V1)
    stuck, on_event = (
        o.deployment("web", simulate="ignore"),
        when(events.Waiting, lambda: run.cancel()),
    )
    run = asyncio.create_task(app.apply(stuck, rollback_on_failure=True, on_event=on_event))
    with pytest.raises(asyncio.CancelledError):
        await run
    assert await kube.is_there(stuck)


async def test_a_project_undoes_a_handover_without_deleting_the_object(cluster, kube, tmp_path):
    repo, other = Repository(tmp_path, cluster, kube), o.config_map("other")
    await repo.commit(a=[V1, EXTRA], b={"manifests": [other], "dependsOn": [{"name": "a"}]}).apply()
    uid = await kube.uid(EXTRA)
    repo.commit(a=[V2], b={"manifests": [other, EXTRA, BROKEN], "dependsOn": [{"name": "a"}]})
    with pytest.raises(flotil.project.ProjectError, match=r"; b on .*: rolled back to"):
        await repo.apply(rollback_on_failure=True)
    assert (await version(kube), await kube.uid(EXTRA)) == ("2", uid)
    assert await kube.is_gone(BROKEN)

    only = ["a", "b"]
    with pytest.raises(flotil.InputError, match="only one"):
        await flotil.project.rollback(repo.project, cluster, only=only, to=1)
    plan = await flotil.project.plan_rollback(repo.project, cluster, only=only)
    await flotil.project.rollback(repo.project, cluster, only=only, expect=plan.digest)
    assert (await version(kube), await repo.owner(EXTRA), await kube.uid(EXTRA)) == ("1", "a", uid)
