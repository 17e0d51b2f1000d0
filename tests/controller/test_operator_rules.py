"""Tables of what the operator's commands decide from a hub's state, and of paused clusters."""

import json

import pytest

from flotil import hub
from flotil.controller.target.plan_summary import summarize_plan
from flotil.engine import Action, Change, FieldChange, Plan
from flotil.errors import InputError
from flotil.fleet import Fleet
from flotil.fleet.model import StageState
from flotil.fleet.policy.stage_gates import (
    ClusterState,
    RolloutStage,
    RolloutStep,
    decide_open_stage,
)
from flotil.hub import action, approval, rolling_back, suspension, waiting
from flotil.hub.view import View
from flotil.manifests import ObjectRef
from flotil.spec import spec_from_mapping
from tests.controller.test_decisions import NEW, hub_bundle, target
from tests.support import objects

OURS, LATER = "a1" * 20, "b2" * 20
CALLER = action.Caller("alice", "2026-01-01T00:00:00.000000Z")
STALLED = ("Failed", "Blocked", "RolledBack")


def view(reason="Ready", *targets, commit=OURS, meta=None, spec=None, **status):
    conditions = [
        {"type": "Ready", "status": str(reason == "Ready"), "reason": reason, "message": reason},
        {"type": "Stalled", "status": str(reason in STALLED), "reason": reason},
    ]
    usual = {"observedGeneration": 1, "conditions": conditions, "rolloutId": NEW}
    usual |= {"sources": [{"source": "git", "revision": commit}]}
    usual |= {"clusters": {"failed": sum(each.status.phase == "Failed" for each in targets)}}
    bundle = hub_bundle(meta, usual | status, **spec or {})
    subject = hub.Subject.bundle("shop", "team")
    return View("hub", subject, bundle, {"shop": bundle}, {"shop": list(targets)})


async def verdict(waiter, seen):
    try:
        return "waits" if await waiter.awaited(seen) else "done"
    except hub.NotReadyError:
        return "fails"


FAILED, MASS_DELETE = target("a", "Failed"), target("a", "Failed", reason="MassDelete")
ASKED = {"annotations": {"flotil.dev/reconcile-id": "x"}}


@pytest.mark.parametrize(
    ("seen", "commit", "expected"),
    [
        (view(), None, "done"),
        (view(), OURS[:7], "done"),
        (view(), LATER[:7], "waits"),
        (view(meta={"generation": 2}), None, "waits"),
        (view(meta=ASKED), None, "waits"),
        (view(meta=ASKED, reconciled="x"), None, "done"),
        (view(meta={"annotations": {"flotil.dev/rollback": NEW}}), None, "waits"),
        (view("Soaking"), OURS, "waits"),
        (view("AwaitingApproval"), OURS, "waits"),
        (view("Failed", MASS_DELETE), OURS, "waits"),
        (view("Failed", FAILED), OURS, "fails"),
        (view("Failed", FAILED), LATER, "waits"),
        (view("Blocked"), None, "fails"),
        (view("RolledBack"), OURS, "fails"),
        (view("RolledBack"), LATER, "waits"),
        (view(spec={"suspension": {}}), LATER, "fails"),
        (view(commit="12@uid"), OURS, "fails"),
    ],
)
async def test_what_a_wait_makes_of_a_bundle(seen, commit, expected):
    assert await verdict(waiting._Waiter(commit, None, False), seen) == expected
    patient = await verdict(waiting._Waiter(commit, None, True), seen)
    assert patient == expected.replace("fails", "waits")


async def test_a_commit_that_is_overtaken_fails_unless_the_later_one_is_known_to_contain_it():
    waiter = waiting._Waiter(OURS, None, False)
    assert await verdict(waiter, view("Progressing")) == "waits"
    assert await verdict(waiter, view(commit=LATER)) == "fails"


def test_an_unseen_deletion_is_not_approved_along_with_a_stage():
    tokens = f"{NEW}/stage-rest-1", f"{NEW}/mass-delete"
    seen = view("Failed", awaiting=[{"token": each, "action": "x"} for each in tokens])
    with pytest.raises(hub.RefusedError):
        approval._approve(None, None, False, seen, CALLER)
    for chosen, stage, expected in ((None, "rest", tokens[:1]), (tokens[1:], None, tokens[1:])):
        bodies = approval._approve(chosen, stage, False, seen, CALLER).approvals
        assert tuple(each["spec"]["token"] for each in bodies) == expected


@pytest.mark.parametrize("clusters", [[], [""], ["b"], "a"])
def test_a_mistake_in_the_clusters_suspends_or_resumes_nothing(clusters):
    seen = view("Ready", target("a"))
    with pytest.raises(InputError):
        suspension._suspend(clusters, "", seen, CALLER)
    with pytest.raises(InputError):
        suspension._resume(clusters, seen, CALLER)


def test_a_cluster_that_went_back_alone_is_resumed_only_with_consent():
    part = {"id": "h", "state": "RolledBack", "record": 1, "cause": "it failed"}
    planned = suspension._resume(None, view("Ready", target("a", hold=part)), CALLER)
    assert planned.preview.needs_consent
    assert planned.patch == {"metadata": {"annotations": {"flotil.dev/resume": "h"}}}


@pytest.mark.parametrize(("phase", "waits"), [("Paused", False), ("Unreachable", True)])
def test_a_rollback_does_not_wait_for_a_paused_cluster(phase, waits):
    change = {"previous": "1-old", "rolloutId": NEW}
    hold = {"id": "h", "rolloutId": NEW, "change": change}
    seen = view("RollingBack", target("a", phase, change=change), hold=hold)
    assert bool(rolling_back._until_back(["shop"], "request", seen)) is waits


def test_a_confirmed_rollback_is_refused_once_another_change_is_the_last():
    def basis(previous):
        pins = [{"content": "good", "rolloutId": "1-old", "record": 1, "stored": "s"}]
        own = target("a", change={"previous": previous, "rolloutId": NEW}, pinned=pins)
        return rolling_back._rollback(None, None, "", view("Ready", own), CALLER).basis

    assert basis("1-old") != basis(NEW)


def test_a_large_plan_is_cut_to_size_and_keeps_its_deletions():
    def change(number, verb):
        field = FieldChange("change", "data.a", "old\n" * 500, "é" * 900 + "\nnew" * 500)
        return Change(
            ref=ObjectRef("", "ConfigMap", "n", f"c{number}"), action=verb, fields=(field,)
        )

    changes = *(change(n, Action.UPDATE) for n in range(150)), change("last", Action.DELETE)
    summary = summarize_plan(
        Plan(cluster="", bundle="", namespace="", changes=changes), "apply", ""
    )
    assert (summary.changes[0].action, len(summary.changes), summary.omitted) == ("delete", 100, 51)
    assert len(repr(summary).encode()) < 40_000


@pytest.mark.parametrize(
    ("other", "state"),
    [
        (RolloutStep.PAUSED, StageState.BLOCKED),
        (RolloutStep.FAILED, StageState.BLOCKED),
        (RolloutStep.READY, StageState.DONE),
    ],
)
def test_a_paused_canary_is_no_evidence(other, state):
    canary = RolloutStage(name="canary", clusters=("a", "b"), max_failures=1)
    stages = canary, RolloutStage(name="rest", clusters=("c",))
    states = {"a": ClusterState(RolloutStep.PAUSED), "b": ClusterState(other)}
    assert decide_open_stage(stages, states).stages[0].state is state


async def test_a_fleet_file_pauses_a_cluster_for_every_way_to_reach_it(tmp_path):
    def fleet(**entry):
        clusters = [{"name": "a"}, {"name": "b", "context": "ctx", **entry}]
        file = objects.obj("flotil.dev/v1alpha1", "Fleet", "prod", spec={"clusters": clusters})
        (tmp_path / "fleet.yaml").write_text(json.dumps(file))
        return Fleet.from_file(tmp_path / "fleet.yaml")

    async with fleet(paused=True, pauseReason="upgrade") as opened:
        a, b = opened.members
        assert (a.paused, b.paused, "upgrade" in b.pause_reason) == (False, True, True)
        for name in ("b", "ctx"):
            with pytest.raises(InputError, match="is paused"):
                a._load(name)
    with pytest.raises(InputError, match="is not paused"):
        fleet(pauseReason="upgrade")
    with pytest.raises(InputError, match="paused"):
        fleet(paused=None)


@pytest.mark.parametrize("rollout", [{}, {"stages": None, "onFailure": "rollback"}, {"stages": []}])
def test_blank_stages_are_refused(rollout):
    assert spec_from_mapping({"rollout": {"onFailure": "rollback"}}).rollback_on_failure
    with pytest.raises(InputError, match="stages"):
        spec_from_mapping({"rollout": rollout})
