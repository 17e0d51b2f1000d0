import asyncio
import contextlib
import time
from collections import Counter

import pytest
from aiohttp import web

from flotil.controller.install import NAMESPACE
from flotil.controller.runtime import sharding_thread
from flotil.controller.runtime.sharding import (
    LEADER,
    LEASES,
    LeaseObserver,
    LeaseTiming,
    Sharding,
    owner_of,
)
from flotil.controller.runtime.sharding_thread import ShardingThread
from flotil.errors import ClusterError
from flotil.kube import Client, Timeouts, load_config
from tests.support.harness import eventually
from tests.support.relay import relayed

KEYS = [f"capi/fleet/c{n}" for n in range(300)]
NEVER = LeaseTiming(lease=3000)
"""No renewal and no lapse falls within a test, so whatever happens was not waited for."""


def divided(*replicas):
    """Whether each key has one owner among them, each has some, and one leads."""
    owners = [[each.identity for each in replicas if each.owns(key)] for key in KEYS]
    return (
        all(len(found) == 1 for found in owners)
        and len({found[0] for found in owners}) == len(replicas)
        and sum(each.is_leader for each in replicas) == 1
    )


def test_shares_are_even_and_a_replica_that_goes_moves_only_its_own():
    before = {key: owner_of(key, "abc") for key in KEYS}
    assert min(Counter(before.values()).values()) > 75
    assert all(owner_of(key, "ba") == owner for key, owner in before.items() if owner != "c")


def test_the_default_timing_replaces_a_dead_replica_within_30_seconds():
    timing = LeaseTiming()
    assert 2 * timing.renew < timing.renew_deadline < timing.lease < 30 - 2 * timing.renew


def test_a_lease_expires_by_the_observers_clock_alone():
    def lease(version):
        spec = {"leaseDurationSeconds": 15, "renewTime": "1999-01-01T00:00:00.000000Z"}
        return [{"metadata": {"name": "a", "resourceVersion": version}, "spec": spec}]

    observer = LeaseObserver()
    assert not observer.expired(lease("1"), asked=0, answered=5)
    assert not observer.expired(lease("1"), asked=19, answered=60)  # a slow answer proves nothing
    assert not observer.expired(lease("2"), asked=61, answered=62)
    assert observer.expired(lease("2"), asked=77, answered=77) == lease("2")


async def test_replicas_divide_the_keys_and_hand_over_on_leaving(admin, flotil_namespace):
    seen = []
    a, b, c = (Sharding(admin, flotil_namespace, NEVER, name) for name in "abc")
    b.on_change.append(lambda: seen.append(b.replicas))
    async with contextlib.AsyncExitStack() as stack:
        async with a:
            assert divided(a)
            await asyncio.gather(*map(stack.enter_async_context, (b, c)))
            await eventually(lambda: divided(a, b, c))
            assert a.is_leader
        assert not a.is_leader
        assert not any(map(a.owns, KEYS))
        await eventually(lambda: divided(b, c))
        assert seen[-1] == {"b", "c"}
    assert (await admin.list(LEASES, flotil_namespace)).items == []


@pytest.mark.long
async def test_a_replica_that_is_cut_off_stops_before_another_takes_over(
    admin, flotil_sandbox, flotil_namespace
):
    told, overlaps = [], []

    def compare():
        if standby.is_leader and cut.is_leader:
            overlaps.append("two leaders")
        if told and standby.replicas == {"standby"} and cut.replicas and is_cut:
            overlaps.append("two owners")

    async def unavailable(request, forward):
        return web.Response(status=503)

    async with relayed(flotil_sandbox) as relay:
        is_cut, working, timing = False, relay.intercept, LeaseTiming(lease=6)
        client = relay.cluster._client
        cut = Sharding(client, flotil_namespace, timing, "cut")
        standby = Sharding(admin, flotil_namespace, timing, "standby")
        cut.on_change.append(lambda: told.append(cut.replicas))
        standby.on_change.append(compare)
        async with cut:
            await eventually(lambda: cut.is_leader)
            async with standby:
                await eventually(lambda: divided(cut, standby))
                is_cut, relay.intercept = True, unavailable
                await eventually(lambda: divided(standby))
                assert (told[-1], cut.is_leader) == (frozenset(), False)

                is_cut, relay.intercept = False, working
                await eventually(lambda: divided(cut, standby))
                lease = await admin.get(LEASES, flotil_namespace, LEADER)
                assert lease["spec"]["holderIdentity"] == "standby"
    assert overlaps == []


async def test_the_shipped_rights_cover_leases_in_their_own_namespace_only(account):
    async with Sharding(account, NAMESPACE, timing=NEVER) as sharding:
        await eventually(lambda: sharding.identity in sharding.replicas)
    assert not await account.get(LEASES, NAMESPACE, f"flotil-replica-{sharding.identity}")
    with pytest.raises(ClusterError, match="cannot hold a Lease in namespace default"):
        await Sharding(account, "default", NEVER).__aenter__()


@pytest.mark.parametrize(("others", "durations"), [((), [15, 30, 60, 60]), (("b",), [15] * 4)])
def test_only_a_lone_replica_states_a_longer_duration_when_it_is_slow(others, durations):
    replica = Sharding(None, "flotil", LeaseTiming(), "a")
    replica._replicas, stated = frozenset(("a", *others)), []
    for delay in (0.1, 2, 100, 0.1):
        replica._choose_duration(delay)
        stated.append(replica._lease("a", "replica")["spec"]["leaseDurationSeconds"])
    assert stated == durations


def block_until(holds):
    """Wait without letting the event loop run."""
    deadline = time.monotonic() + 180
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.long
async def test_leases_are_renewed_beside_a_busy_loop_but_not_a_stuck_one(
    flotil_sandbox, flotil_namespace, monkeypatch
):
    config, timing, told = load_config(flotil_sandbox.kubeconfig), LeaseTiming(lease=2), []
    monkeypatch.setattr(sharding_thread, "_STUCK_AFTER", 1000)
    replica = ShardingThread(config, Timeouts(), flotil_namespace, timing)
    replica.on_change.append(lambda: told.append(replica.owns("key")))
    inner = replica._sharding
    async with replica:
        await eventually(lambda: replica.is_leader)
        beyond = inner._leader_until + timing.lease
        block_until(lambda: inner._leader_until > beyond)

        monkeypatch.setattr(sharding_thread, "_STUCK_AFTER", 0)
        block_until(lambda: not (inner._notified[0] or replica.is_leader or replica.owns("key")))
        monkeypatch.setattr(sharding_thread, "_STUCK_AFTER", 1000)
        block_until(lambda: inner.is_leader)
        # Another replica may have acted meanwhile, so the work that was running must be stopped.
        told.clear()
        await eventually(lambda: False in told and replica.is_leader and replica.losses)
    async with Client(config) as client:
        assert (await client.list(LEASES, flotil_namespace)).items == []
