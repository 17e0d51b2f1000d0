"""Table tests of when a hold begins and ends, and of which clusters go back."""

import random
from datetime import UTC, datetime

import pytest
from msgspec import structs

from flotil.controller.bundle import held_rollout, holds
from flotil.engine import HistoryRecord, last_change
from flotil.fleet.policy.rollback import clusters_to_roll_back
from flotil.fleet.policy.selection import assign_stages
from flotil.spec.rollback_request import RESUME, ROLLBACK, RollbackRequest, last_changed
from flotil.spec.status import BundleResourceStatus, ContentChange
from tests.controller.test_decisions import hub_bundle, member, target

NOW = "2026-01-01T00:00:00Z"
GOOD = [{"content": "good", "rolloutId": "4-x", "record": 1, "stored": "s"}]


def at(name, change, /, number=6, *, pending=False, phase="Ready", **status):
    """`change` is (previous, revision) of its last change, and `number` the Bundle's revision."""
    previous, revision = (f"{n}-x" if n else "" for n in change[:2])
    proposal = {"rolloutId": f"{number}-x", "number": 1, "content": "next" if pending else "own"}
    usual = {
        "content": "own",
        "contentReady": True,
        "appliedRolloutId": revision if pending else f"{number}-x",
        "change": {"previous": previous, "rolloutId": revision, **dict(change[2:])},
        "proposal": proposal,
        "pinned": GOOD,
    }
    return target(name, phase, order=f"{number}-x", **usual | status)


def bundle(number=6, annotations=None, status=None, **spec):
    meta = {"annotations": annotations or {}}
    return hub_bundle(meta, {"rolloutId": f"{number}-x"} | (status or {}), **spec)


def asked(subject, targets, text=None, **fields):
    request = RollbackRequest(**{"bundles": {"shop": subject.status.rollout_id}} | fields)
    subject.meta.annotations[ROLLBACK] = request.as_annotation() if text is None else text
    return holds.with_requests(subject, [subject.meta], targets, NOW)


def then(subject, status):
    return type(subject)(subject.meta, subject.spec, None, subject.content, status)


UNDONE = {"change": None, "undone": {"previous": "4-x", "rolloutId": "5-x"}}
UNRENDERED = {"proposal": {"rolloutId": "6-x"}, "appliedRolloutId": "5-x"}


@pytest.mark.parametrize(
    ("targets", "back"),
    [
        pytest.param([at("a", (5, 6)), at("b", (5, 6))], "ab", id="everywhere"),
        pytest.param([at("a", (5, 6)), at("b", (4, 5), pending=True)], "a", id="canary-only"),
        pytest.param([at("a", (5, 6)), at("b", (1, 2))], "a", id="changed-one-cluster"),
        pytest.param([at("a", (4, 5)), at("b", (4, 5))], "ab", id="readme-since"),
        pytest.param([at("a", (4, 5)), at("b", (4, 6))], "ab", id="readme-between-stages"),
        pytest.param([at("a", (4, 5)), at("b", (1, 6)), at("c", (1, 2))], "ab", id="came-late"),
        pytest.param([at("a", (4, 5)), at("b", (0, 6))], "ab", id="joined-since"),
        pytest.param([at("a", (4, 5), pending=True), at("b", (4, 5))], "", id="nobody-took-it"),
        pytest.param([at("a", (4, 5), **UNRENDERED)], "", id="not-rendered-yet"),
        pytest.param([at("a", (4, 5), **UNDONE), at("b", (3, 4))], "", id="undone-and-reverted"),
        pytest.param([at("a", (6, 6, ("cluster", "a"))), at("b", (5, 6))], "a", id="a-variable"),
        pytest.param([at("a", (6, 6)), at("b", (6, 6)), at("c", (5, 6))], "ab", id="an-export"),
    ],
)
def test_only_the_clusters_that_took_the_last_change_go_back(targets, back):
    hold = asked(bundle(), targets).hold
    assert "".join(t.cluster.name for t in targets if holds.is_due(hold, t.status)) == back


@pytest.mark.parametrize("seed", range(20))
def test_a_hub_and_the_command_line_choose_the_same_clusters(seed):
    """Each release stops after some stage, and may have a revision of its own for each cluster."""
    rng, changes, histories = random.Random(seed), {}, {name: [] for name in "abcd"}
    for number in range(1, 6):
        is_shared = rng.random() < 0.5
        for name in "abcd"[: 4 if number == 1 else rng.randint(1, 4)]:
            own, before = histories[name], changes.get(name)
            record = HistoryRecord(
                number=len(own) + 1,
                content=len(own) + 1,
                time=datetime.fromtimestamp(number, UTC),
                outcome="succeeded",
                good=True,
                revision=f"{number}{'' if is_shared else name}",
                commit=f"c{number}",
            )
            own.insert(0, record)
            previous = before.rollout_id if before else ""
            changes[name] = ContentChange(previous=previous, rollout_id=f"{number}-x")
        if number == 1:
            continue  # A first install has nothing to return to.
        local = clusters_to_roll_back({name: last_change(each) for name, each in histories.items()})
        assert clusters_to_roll_back(changes) == local
        assert local == [name for name, own in histories.items() if own[0].commit == f"c{number}"]


@pytest.mark.parametrize(
    ("newest", "is_over"),
    [
        (("Same", "Same", "Changed"), True),
        (("Same", "Same", "Reconfigured"), False),
        (("Reconfigured", "Same", "Same"), False),
        (("Reconfigured", None, "Same"), False),
        (("Reconfigured", "Reconfigured", "Same"), True),
    ],
)
def test_one_clusters_variables_do_not_bring_a_bad_revision_back_to_another(newest, is_over):
    held, statuses = asked(bundle(), [at("a", (5, 6))]), []
    for found, state in zip(newest, ("RolledBack", "RolledBack", "Kept"), strict=True):
        part = {"id": held.hold.id, "state": state, "compared": "6-x", "newest": found}
        statuses.append(at("a", (1, 2) if found else (5, 6), hold=found and part).status)
    assert holds.has_changed(held, "", statuses) is is_over


def test_an_approval_covers_only_the_unpinned_manifests_that_were_shown():
    status, members = asked(bundle(), [at("a", (5, 6))]), {member("a").id: member("a")}

    def granted(digest, token=""):
        own = at(
            "a", (5, 6), hold={"id": status.hold.id, "state": "Impossible", "unpinned": digest}
        )
        shop = bundle(annotations={"flotil.dev/approve": token})
        desired = held_rollout.desired_targets(shop, status, members, {own.cluster: own})
        awaiting = held_rollout.summarize(desired, status, "")[0].awaiting
        return [each.restore for each in desired.changes.values()], awaiting

    [], [shown] = granted("aa")
    assert granted("aa", shown.token) == (["aa"], ())
    assert granted("bb", shown.token)[0] == []


def test_a_cluster_that_takes_the_change_after_the_request_still_goes_back():
    hold = asked(bundle(), [at("a", (4, 5), pending=True)]).hold
    assert holds.is_due(hold, at("a", (5, 6)).status)


def test_a_request_is_answered_once_and_counts_for_one_revision():
    shop, targets = bundle(status={"approved": ["t"], "soaked": ["s"]}), [at("a", (5, 6))]
    held = asked(shop, targets, time="1")
    assert (held.approved, held.soaked, held.rollbacks[0].refused) == ((), (), "")
    assert asked(then(shop, held), targets, time="1") == held
    again = asked(then(shop, held), targets, time="2")
    assert (again.hold, again.rollbacks[0].refused) == (held.hold, "")
    further = asked(then(shop, again), targets, to=1)
    assert (further.hold.to, further.hold.id != held.hold.id) == (1, True)

    shop.meta.annotations[RESUME] = held.hold.id
    assert asked(then(shop, further), targets, to=1).hold == further.hold
    shop.meta.annotations[RESUME] = f"other,{further.hold.id}"
    resumed = asked(then(shop, further), targets, to=1)
    assert (resumed.hold, resumed.rollout_id) == (None, "7-x")
    replayed = asked(then(shop, resumed), targets, time="1", bundles={"shop": "6-x"})
    assert replayed.hold is None
    assert "stale" in replayed.rollbacks[0].refused


@pytest.mark.parametrize(
    "text",
    ["5-x", "yes", "{", '{"bundles": {}}', '{"bundles": {"shop": "6-x"}, "to": -1}', '{"a": 1}'],
)
def test_a_bad_request_is_refused_and_holds_nothing(text):
    status = asked(bundle(), [at("a", (5, 6))], text)
    assert (status.hold, bool(status.rollbacks[0].refused)) == (None, True)
    assert asked(bundle(), [at("a", (5, 6))], "6-x").hold


@pytest.mark.parametrize(
    ("theirs", "to", "refusal"),
    [
        ({}, 1, ""),
        ({}, 2, "no cluster has"),
        ({"rolloutId": "3-x", "name": "other"}, 1, "not the same release"),
    ],
)
def test_a_number_must_mean_one_release(theirs, to, refusal):
    status = asked(bundle(), [at("a", (5, 6)), at("b", (5, 6), pinned=[GOOD[0] | theirs])], to=to)
    assert refusal in status.rollbacks[0].refused
    assert bool(status.hold) is not bool(refusal)


FAILED = {"phase": "Failed", "contentFailed": True, "contentReady": False}
RELAPSED = FAILED | {"contentReady": True}
UNPINNED = {"pinned": [], "undo": {"verb": "apply"}}
SOAKING = {"stages": [{"name": "s", "soak": "1h"}]}


@pytest.mark.parametrize(
    ("failing", "rollout", "status", "held"),
    [
        pytest.param(FAILED, {}, {}, True, id="failed-apply"),
        pytest.param(FAILED | {"contentFailed": False}, {}, {}, False, id="refused-or-away"),
        pytest.param(FAILED | {"pinned": []}, {}, {}, False, id="first-install"),
        pytest.param(FAILED | UNPINNED, {}, {}, True, id="first-change-after-an-upgrade"),
        pytest.param(FAILED | {"change": None}, {}, {}, False, id="failed-rollback"),
        pytest.param(FAILED | {"revision": "5-x"}, {}, {}, False, id="of-an-earlier-revision"),
        pytest.param(FAILED, {"stages": [{"maxFailures": 1}]}, {}, False, id="tolerated"),
        pytest.param(RELAPSED, SOAKING, {}, True, id="failed-soak"),
        pytest.param(RELAPSED, SOAKING, {"soaked": ["s"]}, False, id="after-the-soak"),
        pytest.param(RELAPSED, {}, {}, False, id="broke-later"),
    ],
)
def test_only_a_new_changes_own_failure_begins_a_hold(failing, rollout, status, held):
    shop = bundle(status=status, rollout=rollout | {"onFailure": "rollback"})
    targets = {"a": at("a", (5, 6), **failing), "b": at("b", (5, 6))}
    stages = assign_stages(shop.spec.rollout, [member("a"), member("b")])
    assert bool(holds.with_failure(shop.status, stages, targets, NOW).hold) is held


def test_a_cluster_that_missed_the_whole_hold_goes_back_unless_it_has_moved_on():
    held = asked(bundle(), [at("a", (5, 6))])
    fixed = structs.replace(held, rollout_id="7-y")
    missed, moved_on = at("a", (5, 6)).status, at("a", (6, 8)).status
    assert holds.due_after_end(holds.ended(fixed, by_change=True), missed)
    assert not holds.due_after_end(holds.ended(fixed, by_change=True), moved_on)
    assert not holds.due_after_end(holds.ended(fixed, by_change=False), missed)


def test_a_hold_admits_nothing_and_offers_no_removal():
    shop = bundle(clusters={"names": ["a", "new"]})
    targets = {each.cluster: each for each in (at("a", (5, 6)), at("gone", (5, 6)))}
    members = {each.id: each for each in map(member, ("a", "new", "gone"))}
    status = asked(shop, list(targets.values()))
    desired = held_rollout.desired_targets(shop, status, members, targets)
    changes = {key.name: (spec.action, spec.rollout_id) for key, spec in desired.changes.items()}
    assert changes == {"new": ("Deploy", ""), "gone": ("Leave", "6-x")}
    assert not desired.removal_token


def test_a_projects_rollback_concerns_the_bundles_of_its_last_change():
    def changed(time, commit):
        return BundleResourceStatus(
            change=ContentChange(rollout_id="2-x", time=time, commit=commit)
        )

    statuses = {"old": changed("1", "c1"), "a": changed("2", "c2"), "b": changed("3", "c2")}
    assert last_changed(statuses | {"upgraded": BundleResourceStatus()}) == ["a", "b"]
    assert last_changed(statuses | {"chart": changed("4", "")}) == ["chart"]
