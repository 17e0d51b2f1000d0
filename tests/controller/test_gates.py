"""With separate approvers, nothing that an editor can write gets a change past an approval."""

from dataclasses import replace

import pytest
from msgspec import structs

from flotil.controller.bundle import gates, revisions
from flotil.spec.status import Hold
from tests.controller.test_decisions import hub_bundle, member, target

GATED = {"stages": [{"clusters": {"names": ["a"]}}, {"approval": True}]}
DELETED = {"deletionTimestamp": "2026-01-01T00:00:00Z"}
LINK = {
    "name": "platform",
    "project": "platform",
    "source": {"git": {"url": "https://git.example.com/platform"}},
    "commit": {"source": "git", "revision": "c"},
}


def decided(bundle, *given, separate=True):
    status = gates.with_accepted(bundle, [target("a")], given, separate=separate)
    return replace(bundle, status=status)


def asked(bundle):
    return gates.awaited(bundle, [member("a"), member("b")])


def edited(before, meta=None, **spec):
    """The Bundle after an edit, with a rollout that fits its new spec."""
    spec = {key: value for key, value in ({"rollout": GATED} | spec).items() if value}
    after = replace(hub_bundle(meta, **spec), status=before.status)
    rollout_id = revisions.next_revision(after, ())
    return decided(replace(after, status=structs.replace(after.status, rollout_id=rollout_id)))


@pytest.fixture
def running():
    """It is from before the hub had separate approvers."""
    return decided(hub_bundle(rollout=GATED))


@pytest.mark.parametrize(
    "change",
    [
        {"rollout": None},
        {"rollout": {"stages": [{"clusters": {"names": ["a", "b"]}}, {"approval": True}]}},
        {"clusters": {"names": ["b"]}},
        {"serviceAccountName": "admin"},
        {"project": LINK | {"clusters": {"b": {"name": "b", "labels": {"ring": "canary"}}}}},
    ],
)
def test_new_gates_count_once_they_are_accepted(running, change):
    bundle = edited(running, **change)
    assert not revisions.is_published(bundle)
    assert asked(decided(bundle, asked(bundle).token)) is None
    assert asked(decided(bundle, asked(edited(running, clusters={"names": ["a"]})).token))
    assert asked(decided(bundle, separate=False)) is None


def test_other_edits_and_a_rollback_need_no_approver(running):
    bundle = edited(running, interval="1m", rollout=GATED | {"onFailure": "rollback"})
    assert (asked(bundle), revisions.is_published(bundle)) == (None, True)
    held = structs.replace(running.status, hold=Hold(id="h", rollout_id="1-x"))
    assert asked(edited(replace(running, status=held), rollout=None)) is None


def test_a_new_bundle_waits():
    assert "reach a, b without" in asked(decided(hub_bundle(status={"ready": ""}))).action


@pytest.mark.parametrize(
    "change", [{}, {"rollout": None}, {"project": LINK | {"state": "Removing"}}]
)
def test_deleting_a_gated_bundle_needs_an_approval(running, change):
    bundle = edited(running, DELETED, **change)
    assert asked(decided(decided(bundle, asked(bundle).token))) is None


def test_a_removal_is_not_asked_for_twice_or_without_a_gate(running):
    departed = edited(running, DELETED, project=LINK | {"state": "Removing", "departure": "d"})
    assert asked(decided(departed, "remove-shop-d")) is None
    assert asked(edited(decided(hub_bundle()), DELETED, rollout=None)) is None
