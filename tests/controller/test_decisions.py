"""Table tests of the controller's pure rules."""

from dataclasses import replace

import pytest
from msgspec import structs

from flotil.controller.bundle import revisions
from flotil.controller.bundle.resources import (
    BundleResource,
    TargetResource,
    new_target,
    target_name,
)
from flotil.controller.bundle.rollout import desired_targets, desired_targets_on_deletion
from flotil.controller.connections import has_hubs_address
from flotil.controller.drift.changes import (
    MetadataChange,
    MetadataDigest,
    classify_change,
    classify_first_observation,
    digest_metadata,
)
from flotil.controller.drift.detector import RateLimiter
from flotil.controller.drift.watcher import WatchScope, scopes_for
from flotil.controller.runtime.client import FINALIZER, to_json
from flotil.controller.runtime.conditions import (
    ReconcileState,
    StatusSummary,
    conditions_for,
    timestamp,
)
from flotil.controller.target.actions import TargetAction, action_for
from flotil.controller.target.claims import ClaimChecker, InventoryClaim
from flotil.engine import Driver, Inventory, InventoryEntry
from flotil.fleet.policy.tenancy import impersonate_service_account
from flotil.fleet.registry.member import ClusterId, Member
from flotil.kube import Config
from flotil.manifests import ObjectRef
from flotil.spec.status import (
    BundleResourceStatus,
    ClusterRef,
    SourceStatus,
    TakeOverStatus,
    TargetSpec,
)

NEW, OLD, NOW = "2-new", "1-old", 10_000.0
META = {"namespace": "team", "resourceVersion": "1", "generation": 1}
STAGES = {"stages": [{"clusters": {"names": ["a"]}, "soak": "10m"}, {"maxParallel": 1}]}


def hub_bundle(meta=None, status=None, **spec):
    spec = {"sources": [{"configMap": {"name": "x"}}], "clusters": {"selector": {}}} | spec
    meta = META | {"name": "shop", "uid": "u", "finalizers": [FINALIZER]} | (meta or {})
    return BundleResource.of(
        {"metadata": meta, "spec": spec, "status": status or {"revision": NEW}}
    )


def member(name, **fields):
    return Member(id=ClusterId("capi", "team", name), name=name, _load=None, **fields)


def target(name, phase="Ready", *, action="Deploy", order=NEW, confirm="", number=1, **status):
    cluster = ClusterRef(type="capi", namespace="team", name=name)
    spec = TargetSpec(
        bundle="shop", cluster=cluster, action=action, rollout_id=order, confirm=confirm, proposal=1
    )
    body = new_target(hub_bundle(), spec)
    body["metadata"] |= META | {"uid": name}
    usual = {"observedGeneration": 1, "phase": phase, "revision": order, "namespace": "shop"}
    usual |= {"content": order, "proposal": {"revision": NEW, "number": number, "content": NEW}}
    return TargetResource.of(body | {"status": usual | {"inventory": name} | status})


def decided(bundle, targets, names="abc", outdated=""):
    members = {each.id: each for each in map(member, names)}
    stale = {member(name).id for name in outdated}
    return desired_targets(
        bundle, bundle.status, members, {t.cluster: t for t in targets}, NOW, stale
    )


LONG_AGO, JUST_NOW = timestamp(NOW - 601), timestamp(NOW - 599)


@pytest.mark.parametrize(
    ("canary", "expected"),
    [
        pytest.param(target("a", order=OLD), {"a": (NEW, "")}, id="ready-at-the-old-revision"),
        pytest.param(target("a", revision=OLD, readySince=LONG_AGO), {}, id="old-result"),
        pytest.param(target("a", "Failed"), {}, id="failed"),
        pytest.param(target("a", readySince=JUST_NOW), {}, id="soaking"),
        pytest.param(target("a", readySince=LONG_AGO), {"a": (NEW, LONG_AGO)}, id="asked-again"),
        pytest.param(
            target("a", readySince=LONG_AGO, confirm=LONG_AGO, observedGeneration=0),
            {},
            id="asked-and-silent",
        ),
        pytest.param(target("a", readySince=JUST_NOW, confirm=LONG_AGO), {}, id="relapsed"),
        pytest.param(target("a", readySince="soon"), {}, id="unreadable-time"),
        pytest.param(target("a"), {}, id="no-time"),
        pytest.param(
            target("a", readySince=LONG_AGO, confirm=LONG_AGO), {"b": (NEW, "")}, id="confirmed"
        ),
    ],
)
def test_a_stage_opens_only_on_a_confirmed_soak_at_this_revision(canary, expected):
    rest = [target(name, order=OLD) for name in "bc"]
    changes = decided(hub_bundle(rollout=STAGES), [canary, *rest]).changes
    assert {key.name: (spec.rollout_id, spec.confirm) for key, spec in changes.items()} == expected


APPROVED = {"stages": [{"clusters": {"names": ["a"]}}, {"approval": True, "maxParallel": 1}]}


def test_an_approval_covers_its_stages_changes_until_one_of_them_is_another():
    def admitted(token, *rest):
        bundle = hub_bundle({"annotations": {"flotil.dev/approve": token}}, rollout=APPROVED)
        desired = decided(bundle, [target("a"), *rest])
        return {key.name: spec.proposal for key, spec in desired.changes.items()}

    b, c = target("b", order=OLD), target("c", order=OLD)
    token = decided(hub_bundle(rollout=APPROVED), [target("a"), b, c]).stage_token
    assert admitted("", b, c) == {}
    assert admitted(token, b, c) == {"b": 1}
    assert admitted(token, target("b"), c) == {"c": 1}
    assert admitted(token, target("b"), target("c", order=OLD, number=2)) == {}
    assert admitted(token, target("b", number=2, content="earlier"), target("c")) == {}


@pytest.mark.parametrize(
    ("rest", "outdated", "started", "asks"),
    [
        pytest.param({}, "", False, True, id="changed"),
        pytest.param({"content": NEW}, "", True, False, id="unchanged"),
        pytest.param({"proposal": {"revision": NEW}}, "", True, False, id="cannot-be-rendered"),
        pytest.param({"proposal": {"revision": OLD}}, "", False, False, id="has-not-answered"),
        pytest.param({}, "b", False, False, id="its-variables-have-changed-again"),
        pytest.param({}, "a", False, False, id="the-canary-has-yet-to-notice-its-variables"),
    ],
)
def test_a_stage_asks_only_about_changes_that_it_knows(rest, outdated, started, asks):
    targets = [target("a"), target("b", order=OLD, **rest)]
    desired = decided(hub_bundle(rollout=APPROVED), targets, "ab", outdated)
    assert [spec.proposal for spec in desired.changes.values()] == [0] * started
    assert bool(desired.stage_token) is asks


def test_a_change_to_a_canary_voids_its_soak():
    bundle = hub_bundle(rollout=STAGES, status={"revision": NEW, "soaked": ["1"]})
    desired = decided(bundle, [target("a", number=2, content="earlier"), target("b")], "ab")
    assert [spec.proposal for spec in desired.changes.values()] == [2]
    assert desired.soaked == ()


def test_a_soak_is_served_once_but_a_broken_canary_still_stops_the_rest():
    bundle = hub_bundle(rollout=STAGES, status={"revision": NEW, "soaked": ["1"]})
    rest = [target("b"), target("c", order=OLD)]
    assert decided(bundle, [target("a", readySince=JUST_NOW), *rest]).changes
    assert not decided(bundle, [target("a", "Failed"), *rest]).changes


def test_removal_waits_for_the_rollout_and_for_an_approval_of_just_those_clusters():
    def actions(token, *targets):
        bundle = hub_bundle(
            {"annotations": {"flotil.dev/approve": token}}, clusters={"names": ["a"]}
        )
        return {key.name: spec.action for key, spec in decided(bundle, targets).changes.items()}

    token = revisions.removal_token(NEW, ["b"])
    assert actions(token, target("a"), target("b")) == {"b": "Remove"}
    assert actions("", target("a"), target("b")) == {"b": "Leave"}
    assert actions(token, target("a", "Applying"), target("b")) == {"b": "Leave"}
    assert actions(token, target("a", "Unreachable"), target("b")) == {"b": "Remove"}
    assert actions(token, target("a", "Unreachable", inventory=""), target("b")) == {"b": "Leave"}
    assert actions(token, target("a"), target("b"), target("c")) == {"b": "Leave", "c": "Leave"}
    assert actions(revisions.removal_token(OLD, ["b"]), target("a"), target("b")) == {"b": "Leave"}
    assert actions("", target("a"), target("b", action="Remove", order=OLD)) == {"b": "Leave"}


def test_a_deleted_bundle_loses_only_targets_that_are_removed_or_unregistered():
    targets = [
        target("a"),
        target("b", "Removed", action="Remove"),
        target("c", "Removed", action="Remove", observedGeneration=0),
        target("gone"),
    ]
    desired = desired_targets_on_deletion(
        {m.id: m for m in map(member, "abc")}, {t.cluster: t for t in targets}
    )
    assert [each.cluster.name for each in desired.deletions] == ["b", "gone"]
    assert [key.name for key in desired.changes] == ["a"]


DELETING, OTHERS = {"deletionTimestamp": "now"}, {"names": ["z"]}


@pytest.mark.parametrize(
    ("bundle", "order", "expected"),
    [
        pytest.param(hub_bundle(), target("a"), TargetAction.DEPLOY, id="ordered"),
        pytest.param(hub_bundle(), target("a", order=""), TargetAction.NONE, id="not-its-turn"),
        pytest.param(hub_bundle(clusters=OTHERS), target("a"), TargetAction.NONE, id="unselected"),
        pytest.param(
            hub_bundle(), target("a", action="Remove"), TargetAction.NONE, id="still-selected"
        ),
        pytest.param(
            hub_bundle(clusters={}),
            target("a", action="Remove"),
            TargetAction.NONE,
            id="bad-selector",
        ),
        pytest.param(
            hub_bundle(clusters=OTHERS),
            target("a", action="Remove"),
            TargetAction.REMOVE,
            id="approved",
        ),
        pytest.param(hub_bundle(DELETING), target("a"), TargetAction.NONE, id="deleting"),
        pytest.param(
            hub_bundle(DELETING, sources=[]),
            target("a", action="Remove"),
            TargetAction.REMOVE,
            id="invalid",
        ),
        pytest.param(
            hub_bundle(DELETING, suspend=True),
            target("a", action="Remove"),
            TargetAction.SUSPEND,
            id="suspended",
        ),
        pytest.param(
            hub_bundle(DELETING, serviceAccountName=None),
            target("a", action="Remove"),
            TargetAction.SUSPEND,
            id="lost-account",
        ),
        pytest.param(
            hub_bundle({"uid": "other"}), target("a"), TargetAction.NONE, id="recreated-bundle"
        ),
        pytest.param(
            hub_bundle({"finalizers": []}), target("a"), TargetAction.NONE, id="no-finalizer"
        ),
    ],
)
def test_a_target_is_acted_on_only_if_its_bundle_agrees(bundle, order, expected):
    assert action_for(bundle, order, member("a")) is expected


def test_a_paused_cluster_is_not_written_to():
    paused = member("a", paused=True)
    assert action_for(hub_bundle(), target("a"), paused) is TargetAction.PAUSE
    assert (
        action_for(hub_bundle(DELETING), target("a", action="Remove"), paused) is TargetAction.PAUSE
    )


@pytest.mark.parametrize(
    ("change", "is_new"),
    [
        ({"suspend": True}, False),
        ({"interval": "1m"}, False),
        ({"clusters": OTHERS}, False),
        ({"rollout": STAGES}, False),
        ({"vars": {"A": "b"}}, True),
        ({"deleteData": True}, True),
    ],
)
def test_only_what_clusters_get_makes_a_revision(change, is_new):
    sources = (SourceStatus(source="s", revision="r"),)
    first = revisions.next_revision(hub_bundle(), sources)
    status = to_json(BundleResourceStatus(rollout_id=first, sources=sources))
    assert revisions.is_published(hub_bundle(status=status, **change)) is not is_new


OURS, OTHER_TENANT = (Driver.controller("hub", each, "shop") for each in ("team", "rival"))


@pytest.mark.parametrize(
    ("header", "grant", "expected"),
    [
        pytest.param({"driver": OURS.record}, None, InventoryClaim.OURS, id="ours"),
        pytest.param(
            {"driver": OURS.record, "member": "alias"}, None, InventoryClaim.ALIAS, id="alias"
        ),
        pytest.param({}, None, InventoryClaim.FOREIGN, id="cli"),
        pytest.param({}, "u/5", InventoryClaim.OURS, id="granted"),
        pytest.param({}, "u/4", InventoryClaim.FOREIGN, id="written-since"),
        pytest.param({}, "", InventoryClaim.FOREIGN, id="granted-when-there-was-none"),
        pytest.param(
            {"driver": OTHER_TENANT.record},
            "u/5",
            InventoryClaim.OTHER_TENANT,
            id="another-tenants",
        ),
    ],
)
def test_an_inventory_is_ours_only_if_we_drive_it_or_were_granted_it(header, grant, expected):
    checker = ClaimChecker(
        driver=OURS,
        grant=None if grant is None else TakeOverStatus(request="r", inventory=grant),
        is_other_tenant=lambda driver: driver == OTHER_TENANT,
        is_alias=lambda inventory: inventory.member == "alias",
    )
    assert checker.claim(Inventory({"uid": "u", "resourceVersion": "5"}, header)) is expected


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        ("https://hub.test:6443/", True),
        ("https://kubernetes", True),
        ("https://kubernetes.default:443", True),
        ("https://KUBERNETES.default.svc.", True),
        ("https://kubernetes.default.svc.cluster.local", True),
        ("https://kubernetes.member.test", False),
        ("https://hub.test:7443", False),
    ],
)
def test_the_hub_is_recognized_by_its_address(server, expected):
    hub = Config(name="hub", server="https://hub.test:6443")
    assert has_hubs_address(replace(hub, server=server), hub) is expected


def test_an_account_replaces_whoever_a_registration_would_act_as():
    config = Config(name="c", server="", as_user="admin", as_groups=("system:masters",))
    acting = impersonate_service_account(config, "team", "deployer")
    assert (acting.as_user, acting.as_groups) == ("system:serviceaccount:team:deployer", ())


def test_target_names_are_valid_and_distinct():
    clusters = [ClusterId(kind, "n", name) for kind in "ab" for name in ("A b", "a-b", "é" * 300)]
    names = {target_name("x." * 126 + "x", cluster) for cluster in clusters}
    assert len(names) == 6
    assert all(
        len(name) <= 253 and name.replace("-", "").isalnum() and name.isascii() for name in names
    )


MINE = {"manager": "flotil-shop", "fieldsV1": {"f:a": {}, "f:b": {}}}
STATUS = {"manager": "kubelet", "subresource": "status"}
LIVE = {"uid": "u", "resourceVersion": "1", "managedFields": [MINE]}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        pytest.param({"managedFields": [MINE, STATUS]}, MetadataChange.STATUS, id="status"),
        pytest.param({}, MetadataChange.TOUCHED, id="no-trace"),
        pytest.param(
            {"managedFields": [MINE, STATUS], "labels": {"a": "b"}},
            MetadataChange.TOUCHED,
            id="label",
        ),
        pytest.param(
            {"managedFields": [MINE | {"fieldsV1": {"f:a": {}}}]}, MetadataChange.EDITED, id="taken"
        ),
        pytest.param({"uid": "new"}, MetadataChange.EDITED, id="recreated"),
        pytest.param({"deletionTimestamp": "now"}, MetadataChange.EDITED, id="terminating"),
    ],
)
def test_a_change_is_classified_from_metadata_alone(change, expected):
    after = LIVE | {"resourceVersion": "2"} | change
    assert classify_change(digest_metadata(LIVE), digest_metadata(after), after) is expected


def test_watches_are_few_and_as_narrow_as_is_allowed():
    def scopes(*places, forbidden=()):
        namespaces = {}
        for place in places:
            namespaces.setdefault(place[0], []).append(ObjectRef("", "Pod", *place))
        return sorted(scopes_for(namespaces, forbidden))

    assert scopes("ax", "ay", "bx") == [("a", ""), ("b", "x")]
    assert scopes("ax", "bx", "cx") == [("", "")]
    assert len(scopes("ax", "bx", "cx", forbidden={WatchScope()})) == 3


@pytest.mark.parametrize(
    ("recorded", "live", "expected"),
    [
        ({}, {"version": 5}, None),
        ({}, None, MetadataChange.EDITED),
        ({"outcome": "started"}, None, None),
        ({}, {"edited": 5}, MetadataChange.STATUS),
        ({}, {}, MetadataChange.UNVERIFIED),
        ({"resource_version": "", "generation": 0}, {}, MetadataChange.UNVERIFIED),
        ({}, {"generation": 2}, MetadataChange.TOUCHED),
        ({}, {"has_other_writers": True}, MetadataChange.TOUCHED),
        ({"generation": 0}, {"generation": 0}, MetadataChange.TOUCHED),
    ],
)
def test_what_happened_before_a_watch_is_judged_from_the_inventory(recorded, live, expected):
    fields = {"resource_version": "5", "generation": 1} | recorded
    entry = InventoryEntry(
        ref=ObjectRef("", "Pod", "a", "x"), version="v1", plural="pods", **fields
    )
    digest = MetadataDigest(9, ours=0, rest=0, generation=1, has_other_writers=False, edited=9)
    assert (
        classify_first_observation(entry, live if live is None else digest._replace(**live))
        is expected
    )


def test_the_rate_limiter_slows_down_and_resets_after_a_quiet_period():
    limiter, now, gaps = RateLimiter(free=2, first=1, longest=4, quiet=10), 0.0, []
    for _ in range(6):
        limiter.record(now)
        gaps.append(max(limiter.next_at - now, 0))
        now += gaps[-1]
    assert gaps == [0, 0, 1, 2, 4, 4]
    limiter.record(now + 10)
    assert not limiter.is_limited


def test_a_condition_keeps_its_time_until_its_status_changes():
    waiting = StatusSummary(ReconcileState.RECONCILING, "Progressing", "1 of 2")
    first = conditions_for(waiting, (), 1, 0)
    assert conditions_for(waiting, first, 1, 60) == first
    ready, reconciling, stalled = conditions_for(
        StatusSummary(ReconcileState.READY, "Ready", ""), first, 1, 60
    )
    assert ready.last_transition_time == reconciling.last_transition_time == timestamp(60)
    assert structs.replace(stalled, reason="Progressing") == first[2]


def test_a_bug_in_checking_a_spec_stops_that_bundle_alone(monkeypatch):
    def fail(_):
        raise KeyError("hunter2")

    monkeypatch.setattr("flotil.controller.bundle.resources.spec_from_mapping", fail)
    bundle = hub_bundle(vars={"ONLY": "here"})
    assert "KeyError" in bundle.problem.message
    assert "hunter2" not in bundle.problem.message
    assert action_for(bundle, target("a", action="Remove"), member("a")) is TargetAction.SUSPEND
