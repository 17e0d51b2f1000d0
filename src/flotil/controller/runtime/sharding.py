"""Divide clusters among the controller's replicas, and elect one leader, through Leases.

Each replica renews its own Lease. Keys are assigned by rendezvous hashing, so a replica that joins
or leaves moves only its own share. Clocks are never compared: a Lease has expired once an observer
has seen it unchanged for its whole duration. Its holder stops acting well before that, counting
from just before it sent its last renewal.

A lone replica whose renewals are slow, as when it is short of CPU, states a longer duration in its
Leases. Observers go by the stated duration, so it may then act for longer too.

While a replica joins, it and a key's previous owner may both claim the key for a moment. The
inventory's lock keeps their writes apart.
"""

import asyncio
import contextlib
import hashlib
import logging
import math
import re
import secrets
import socket
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Self

from flotil.errors import ClusterError, FlotilError
from flotil.kube import ApiError, Client, Reflector, Resource, delete_record, retry_on_conflict
from flotil.manifests import Json, dig

LEASES = Resource("coordination.k8s.io", "v1", "Lease", "leases", namespaced=True)
LEADER = "flotil-leader"
LABEL = "flotil.dev/lease"

_MANAGER = "flotil-controller"
_SHUTDOWN_STEP = 3.0
"""The seconds for each of the two steps of leaving. A Lease that is left behind expires."""
_OVERDUE = 0.8  # Of the time between renewals, since two listings are a little less far apart.
_MAX_STRETCH = 4
"""How many times the usual duration a lone replica may state."""
_SLOWNESS_HALF_LIFE = 60.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LeaseTiming:
    """A dead replica is replaced within `lease` seconds and two renewals."""

    lease: float = 15

    @property
    def renew(self) -> float:
        return self.lease / 5

    @property
    def renew_deadline(self) -> float:
        """How long a replica may act after a renewal. The rest is for stopping its work."""
        return self.lease * 2 / 3


def owner_of(key: str, replicas: Collection[str]) -> str:
    if len(replicas) == 1:
        return next(iter(replicas))
    return max(replicas, key=lambda replica: hashlib.sha256(f"{replica} {key}".encode()).digest())


class LeaseObserver:
    """Records when each version of a Lease was first seen, by this process's clock."""

    def __init__(self) -> None:
        self._since: dict[tuple[str, str], float] = {}

    def expired(self, leases: list[Json], asked: float, answered: float) -> list[Json]:
        """Return the expired Leases of a listing, given the times of its request and reply."""
        versions = [(m["name"], m["resourceVersion"]) for m in (x["metadata"] for x in leases)]
        self._since = {version: self._since.get(version, answered) for version in versions}
        return [
            lease
            for lease, version in zip(leases, versions, strict=True)
            if asked - self._since[version] >= (dig(lease, "spec", "leaseDurationSeconds") or 0)
        ]

    def unchanged_since(self, moment: float) -> set[str]:
        """Return the names of the listed Leases that have not changed since that moment."""
        return {name for (name, _), since in self._since.items() if since <= moment}


class Sharding:
    """Use it with `async with`. Stop all work before leaving, which hands over at once."""

    def __init__(
        self,
        client: Client,
        namespace: str,
        timing: LeaseTiming,
        identity: str | None = None,
        is_alive: Callable[[], bool] = lambda: True,
    ) -> None:
        """No Lease is renewed while `is_alive` returns False."""
        self.identity = identity or new_identity()
        self.on_change: list[Callable[[], object]] = []
        """These handlers are called whenever `owns` or `is_leader` may have changed."""
        self.on_overdue: list[Callable[[], object]] = []
        """These handlers are called when another replica has missed a renewal."""
        self._client, self._namespace, self._timing = client, namespace, timing
        self._name = f"flotil-replica-{self.identity}"
        self._observer = LeaseObserver()
        self._replicas: frozenset[str] = frozenset()
        self._overdue: frozenset[str] = frozenset()
        self._member_until = self._leader_until = -math.inf
        self._notified: tuple[frozenset[str], bool] = (frozenset(), False)
        self._timers: list[asyncio.TimerHandle] = []
        self._renew_now = asyncio.Event()
        self._leaving = False
        self._is_alive = is_alive
        self._stated = timing
        self._slowest = 0.0, time.monotonic()
        """The longest recent delay of a renewal, and when it was measured."""

    @property
    def replicas(self) -> frozenset[str]:
        """The live replicas. The set is empty once this replica's Lease may have expired."""
        return self._replicas if time.monotonic() < self._member_until else frozenset()

    @property
    def is_leader(self) -> bool:
        return time.monotonic() < self._leader_until

    def owns(self, key: str) -> bool:
        replicas = self.replicas
        return bool(replicas) and owner_of(key, replicas) == self.identity

    def would_inherit(self, key: str) -> bool:
        """Whether the key passes to this replica if the overdue replicas are dead."""
        rest = self.replicas - self._overdue
        return bool(rest) and owner_of(key, rest) == self.identity and not self.owns(key)

    async def __aenter__(self) -> Self:
        """Join the replicas. A refused Lease is an error, but an outage is waited out."""
        try:
            await self._renew()
        except (FlotilError, TimeoutError) as error:
            if isinstance(error, ApiError) and not error.retryable:
                await self._release()
                raise ClusterError(
                    f"cannot hold a Lease in namespace {self._namespace}: {error.message}",
                    remedy="Run `flotil install`, and give the controller that namespace with -n.",
                ) from error
            _warn(error)
        self._renewing = asyncio.create_task(self._keep_renewing())
        self._watching = asyncio.create_task(self._keep_watching())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._leaving = True
        self._set_deadlines(member=-math.inf, leader=-math.inf)
        self._watching.cancel()
        self._renew_now.set()
        try:
            # A cancelled renewal could arrive after the release, and undo it.
            await asyncio.wait([self._renewing], timeout=_SHUTDOWN_STEP)
        finally:
            self._renewing.cancel()
        await asyncio.wait([self._renewing, self._watching])
        await self._release()

    async def _keep_renewing(self) -> None:
        loop = asyncio.get_running_loop()
        due = loop.time() + self._timing.renew
        while not self._leaving:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(due):
                    await self._renew_now.wait()
            self._renew_now.clear()
            started = loop.time()
            wanted, due = min(due, started), started + self._timing.renew
            try:
                if not self._leaving and self._is_alive():
                    self._choose_duration(started - wanted)
                    await self._renew()
                    self._choose_duration(loop.time() - wanted)
            except (FlotilError, TimeoutError) as error:
                _warn(error)
                if isinstance(error, TimeoutError):
                    self._choose_duration(loop.time() - wanted)
                due = loop.time() + self._timing.renew / 3
            except Exception:
                _log.exception("unexpected error while renewing the Leases")
            due = max(due, loop.time())

    def _choose_duration(self, delay: float) -> None:
        """Choose the duration to state next, given how late a renewal began or ended."""
        (slowest, then), now = self._slowest, time.monotonic()
        slowest = max(slowest * 0.5 ** ((now - then) / _SLOWNESS_HALF_LIFE), delay)
        self._slowest = slowest, now
        stretch = min(1 + int(2 * slowest / self._timing.renew), _MAX_STRETCH)
        is_alone = self._replicas <= {self.identity}
        self._stated = LeaseTiming(self._timing.lease * (stretch if is_alone else 1))

    async def _keep_watching(self) -> None:
        """Renew early when a Lease is created or deleted. Only a renewal changes ownership."""
        reflector = Reflector(
            self._client,
            LEASES,
            self._namespace,
            on_list=lambda _: self._renew_now.set(),
            on_event=lambda event: None if event.type == "MODIFIED" else self._renew_now.set(),
            labels=LABEL,
            metadata_only=True,
        )
        # Whatever breaks the watch also breaks the renewal, which logs it.
        await reflector.run_forever(FlotilError, lambda *_: self._timing.renew)

    async def _renew(self) -> None:
        client, namespace = self._client, self._namespace
        until = time.monotonic() + self._stated.renew_deadline
        # A shorter duration counts as soon as it is written, even if the reply is lost.
        member, leader_until = min(self._member_until, until), min(self._leader_until, until)
        self._set_deadlines(member=member, leader=leader_until)
        # The timeout leaves time for another attempt after one stalled connection.
        async with asyncio.timeout(max(self._stated.lease / 4, 2)):
            own = self._lease(self._name, "replica")
            await client.apply(LEASES, namespace, self._name, own, manager=_MANAGER)
            asked = time.monotonic()
            listed = (await client.list(LEASES, namespace, labels=LABEL)).items
            leases = {lease["metadata"]["name"]: lease for lease in listed}
            for lease in self._observer.expired(listed, asked, time.monotonic()):
                if await self._remove(lease):
                    del leases[lease["metadata"]["name"]]
            leader = leases.pop(LEADER, None)
            self._notify()  # Our own Lease may have expired before its timer could fire.
            self._replicas = frozenset(filter(None, map(_holder, leases.values())))
            self._set_deadlines(member=until, leader=self._leader_until)
            leads = await self._acquire_or_renew_leader(leader)
            self._set_deadlines(member=until, leader=until if leads else -math.inf)
        stale = self._observer.unchanged_since(asked - _OVERDUE * self._timing.renew)
        before = self._overdue
        self._overdue = frozenset(_holder(leases[name]) for name in stale & leases.keys())
        if self._overdue - before:
            for callback in self.on_overdue:
                callback()

    async def _acquire_or_renew_leader(self, current: Json | None) -> bool:
        """Renew the leader's Lease if it is ours, or take it if there is none."""
        lease = self._lease(LEADER, "leader")
        try:
            if current is None:
                await self._client.create(LEASES, self._namespace, lease, manager=_MANAGER)
            elif _holder(current) == self.identity:
                for guard in ("uid", "resourceVersion"):
                    lease["metadata"][guard] = current["metadata"][guard]
                await self._client.replace(LEASES, self._namespace, LEADER, lease, manager=_MANAGER)
            else:
                return False
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            return False
        return True

    async def _remove(self, lease: Json) -> bool:
        """Delete a Lease unless it was renewed since it was read. Return whether it is gone."""
        try:
            await delete_record(self._client, LEASES, lease["metadata"])
        except ApiError as error:
            if error.status != 409:
                raise
            return False
        return True

    async def _release(self) -> None:
        async def delete_if_held(name: str) -> None:
            lease = await self._client.get(LEASES, self._namespace, name)
            if lease and _holder(lease) == self.identity:
                await delete_record(self._client, LEASES, lease["metadata"])

        try:
            async with asyncio.timeout(_SHUTDOWN_STEP):
                for name in (self._name, LEADER):
                    # A renewal that was cancelled may still arrive, and cause a conflict.
                    await retry_on_conflict(partial(delete_if_held, name))
        except (FlotilError, TimeoutError):
            _log.info("the Leases could not be released, and will expire")

    def _lease(self, name: str, role: str) -> Json:
        return {
            "apiVersion": LEASES.api_version,
            "kind": LEASES.kind,
            "metadata": {"name": name, "labels": {LABEL: role}},
            "spec": {
                "holderIdentity": self.identity,
                "leaseDurationSeconds": math.ceil(self._stated.lease),
                # This only makes each renewal a change. No replica reads it as a time.
                "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            },
        }

    def _set_deadlines(self, *, member: float, leader: float) -> None:
        """Set until when this replica may act, with a timer for each deadline."""
        if self._leaving:
            member = leader = -math.inf
        self._member_until, self._leader_until = member, leader
        for timer in self._timers:
            timer.cancel()
        loop, now = asyncio.get_running_loop(), time.monotonic()
        # A timer may fire a clock tick early.
        waits = {until - now + 0.02 for until in (member, leader) if until > now}
        self._timers = [loop.call_later(wait, self._notify) for wait in waits]
        self._notify()

    def _notify(self) -> None:
        replicas, leads = state = self.replicas, self.is_leader
        if state != self._notified:
            self._notified = state
            _log.info("the replicas changed", extra={"replicas": len(replicas), "leader": leads})
            for callback in self.on_change:
                callback()


def _holder(lease: Json) -> str:
    return dig(lease, "spec", "holderIdentity") or ""


def _warn(error: Exception) -> None:
    why = error.message if isinstance(error, FlotilError) else "the hub did not answer in time"
    _log.warning("cannot renew the Leases: %s", why)


def new_identity() -> str:
    """Make the Pod's name unique, so that a restarted container is a new replica."""
    host = "-".join(re.findall("[a-z0-9]+", socket.gethostname().lower()[:63]))
    return f"{host or 'host'}-{secrets.token_hex(4)}"
