"""The hub shows the revision by the name that it has everywhere, and gates by the rollout's ID."""

from dataclasses import replace

import msgspec
import pytest

import flotil
from flotil.controller.bundle import revisions
from flotil.fleet import hub_state
from flotil.fleet.status_check import find_problems
from flotil.spec.status import BundleResourceStatus, Hold, TargetSpec, TargetStatus
from tests.controller.test_decisions import hub_bundle
from tests.controller.world import settings


def test_an_earlier_releases_rollout_keeps_its_id_and_so_its_approvals():
    old = revisions.next_revision(hub_bundle(), ())
    upgraded = replace(hub_bundle(status={"revision": old}), salt="from the key")
    assert (upgraded.status.rollout_id, upgraded.status.revision) == (old, "")
    assert revisions.next_revision(upgraded, ()) == old
    assert revisions.next_revision(replace(upgraded, status=BundleResourceStatus()), ()) != old

    stored = {"revision": old, "appliedRevision": old, "proposal": {"revision": old}}
    assert msgspec.to_builtins(msgspec.convert(stored, TargetStatus)) == {
        "rolloutId": old,
        "appliedRolloutId": old,
        "proposal": {"rolloutId": old},
    }
    cluster = {"type": "argocd", "namespace": "team", "name": "one"}
    spec = {"bundle": "shop", "cluster": cluster, "action": "Deploy", "revision": old}
    assert msgspec.convert(spec, TargetSpec).rollout_id == old


def test_a_held_bundle_says_why_and_fails_a_check():
    hold = Hold(id="a", rollout_id="2-b", user="alice", message="checkout is down")
    ready = {"type": "Ready", "status": "True", "reason": "Ready"}
    status = {"observedGeneration": 1, "conditions": [ready], "hold": msgspec.to_builtins(hold)}
    meta = {"namespace": "team", "name": "shop", "generation": 1}
    state = hub_state._state_of("Bundle", {"metadata": meta, "status": status})
    [problem] = find_problems([], [state], has_manifests=False)
    assert "team/shop is rolled back by alice (checkout is down), and held" in problem


@pytest.mark.long
async def test_a_release_has_the_same_name_on_a_hub_as_from_python(world):
    spec = {"substitute": "values", "vars": {"TAG": "v1"}}
    local = flotil.Bundle.from_objects(
        [settings("${TAG}")], name="local", namespace=world.namespace, spec=spec
    )
    async with world.connect(world.one) as cluster:
        name = (await flotil.plan(local, cluster)).revision
    await world.register_both()
    hub = flotil.fleet.Fleet.from_hub(
        world.hub.client.name, namespace=world.namespace, kubeconfig=world.sandbox.kubeconfig
    )
    async with world.controller(), hub:
        shop = await world.bundle("shop", settings("${TAG}"), **spec)
        await shop.until(ready="2/2", revision=name)
        for target in (await shop.targets()).values():
            assert target["status"]["revision"] == target["status"]["appliedRevision"] == name
        found = await flotil.fleet.history("shop", hub)
        assert [[r.revision for r in each.history] for each in found.clusters] == [[name]] * 2
        assert (await flotil.fleet.check("shop", hub)).problems == ()

        await shop.change(suspension={"reason": "the sale", "user": "alice"})
        await shop.until("Suspended")
        [state] = (await flotil.fleet.check("shop", hub)).hub
        assert state.notes[0].endswith("shop is suspended by alice (the sale)")

        await shop.change(suspension=None, sources=[{"configMap": {"name": "absent"}}])
        await shop.until("SourceFailed")
        [problem] = (await flotil.fleet.check("shop", hub)).problems
        assert "absent: not found" in problem
