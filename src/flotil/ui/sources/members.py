"""Keep the list of a fleet's members, and ask each of them at intervals whether it answers.

Each member has a task of its own, so a slow or dead one delays no other.
"""

import asyncio
import contextlib
import copy
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NoReturn

from flotil.errors import FlotilError, InputError
from flotil.fleet.member_runner import wrap_unexpected_errors
from flotil.fleet.registry.fleet import Fleet
from flotil.fleet.registry.hub_info import HubInfo
from flotil.fleet.registry.member import ClusterId, Member
from flotil.kube import ApiError, Client, CredentialError, Timeouts, UnreachableError
from flotil.ui.documents import Cluster, Severity
from flotil.ui.sources.cache import Signal
from flotil.ui.sources.states import time_of
from flotil.util.tasks import task_group

_PROBE_SECONDS = 20.0


@dataclass(frozen=True)
class Probe:
    """A member's last answer. `last_seen` is set only while it does not answer."""

    state: Literal["Reachable", "Unreachable", "Unknown"] = "Unknown"
    version: str | None = None
    message: str = ""
    last_seen: str | None = None
    error: FlotilError | None = field(default=None, compare=False)


@contextlib.asynccontextmanager
async def reopened(fleet: Fleet) -> AsyncIterator[Fleet]:
    """Open a copy of the fleet, which has the registrations and credentials of this moment."""
    async with Fleet(copy.copy(fleet._registry), fleet._wanted) as opened:
        yield opened


def short_names(clusters: Iterable[ClusterId]) -> dict[ClusterId, str]:
    """Name each cluster by the shortest form that no other of these has."""
    ids = set(clusters)
    taken = Counter(form for each in ids for form in each._forms())
    return {each: next((f for f in each._forms() if taken[f] == 1), str(each)) for each in ids}


class Members:
    def __init__(
        self,
        open_fleet: Callable[[], contextlib.AbstractAsyncContextManager[Fleet]],
        refresh: float,
        on_change: Callable[[], object],
        on_answer: Callable[[Member], Awaitable[object]] | None = None,
    ) -> None:
        self.all: dict[ClusterId, Member] = {}
        self.chosen: dict[ClusterId, Member] = {}
        """Those that the fleet is narrowed to."""
        self.probes: dict[ClusterId, Probe] = {}
        self.info = HubInfo()
        self.error: FlotilError | None = None
        """Why the list is missing or out of date."""
        self.is_read = False
        self._open_fleet, self._refresh = open_fleet, refresh
        self._on_change, self._on_answer = on_change, on_answer
        self._asked = Signal()

    def is_awaited(self, cluster: ClusterId) -> bool:
        return not self.is_read or (cluster in self.chosen and cluster not in self.probes)

    def why_down(self, cluster: ClusterId) -> FlotilError | None:
        probe = self.probes.get(cluster)
        return probe.error if probe and probe.state == "Unreachable" else None

    def ask_now(self) -> None:
        """End every pause, since the clusters are known to have changed."""
        self._asked.send()

    @contextlib.asynccontextmanager
    async def then_pause(self, seconds: float) -> AsyncIterator[None]:
        """Pause after the block, but not if `ask_now` is called, even during the block."""
        seen = self._asked.count
        yield
        await self._asked.wait(seen, seconds)

    def document(self, cluster: ClusterId, name: str, *, in_full: bool = True) -> Cluster:
        """Unless `in_full`, leave out all that comes from its registration."""
        member, probe = self.all.get(cluster), self.probes.get(cluster, Probe())
        member = member if in_full else None
        is_paused = bool(member and member.paused)
        severity: Severity = "ok" if probe.state == "Reachable" else "unknown"
        return Cluster(
            id=str(cluster),
            name=name,
            type=cluster.type,
            namespace=cluster.namespace,
            labels=dict(member.labels) if member else None,
            version=probe.version,
            state=probe.state,
            severity="warning" if is_paused and severity == "ok" else severity,
            message=probe.message if member else "",
            last_seen=probe.last_seen,
            paused=is_paused,
            pause_reason=member.pause_reason if member else "",
        )

    async def run(self) -> NoReturn:
        running: dict[ClusterId, asyncio.Task[None]] = {}
        async with task_group() as tasks:
            while True:
                await self._read()
                for cluster in running.keys() - self.chosen.keys():
                    running.pop(cluster).cancel()
                    self.probes.pop(cluster, None)
                for cluster in self.chosen.keys() - running.keys():
                    running[cluster] = tasks.create_task(self._follow(cluster))
                    await asyncio.sleep(0)  # Requests are answered while the first probes start.
                await asyncio.sleep(self._refresh)

    async def _read(self) -> None:
        before = self.all, self.info, str(self.error), self.is_read
        try:
            async with self._open_fleet() as fleet:
                every, chosen, info = fleet.members, fleet._narrowed, fleet._registry.info
            # Nothing may be awaited between this and the end of a removed member's task.
            self.all = {each.id: each for each in every}
            self.chosen = {each.id: each for each in chosen}
            self.info, self.error = info, None
        except FlotilError as error:
            self.error = error
        self.is_read = True
        if before != (self.all, self.info, str(self.error), self.is_read):
            self._on_change()

    async def _follow(self, cluster: ClusterId) -> None:
        seen = None
        while True:
            async with self.then_pause(self._refresh):
                member, old = self.chosen[cluster], self.probes.get(cluster)
                probe = await _probe(member)
                if probe.state == "Reachable":
                    seen = time.time()
                else:
                    version = old.version if old else None
                    probe = replace(probe, version=version, last_seen=time_of(seen))
                if probe != old:
                    self.probes[cluster] = probe
                    self._on_change()
                if self._on_answer and probe.state == "Reachable":
                    await self._on_answer(member)


async def _probe(member: Member) -> Probe:
    try:
        with wrap_unexpected_errors(member):
            client = Client(member._load(None), concurrency=1, timeouts=Timeouts(outage=2))
            async with client, asyncio.timeout(_PROBE_SECONDS):
                found = await client.request("GET", "/version")
            return Probe("Reachable", str(found["gitVersion"])[:64])
    except TimeoutError:
        message = f"no answer in {_PROBE_SECONDS:g} s"
        return Probe("Unreachable", message=message, error=UnreachableError(message))
    except FlotilError as error:
        if isinstance(error, ApiError) and error.status == 403:
            return Probe("Reachable")
        is_local = isinstance(error, InputError | CredentialError)
        message = error.message.removeprefix(f"{member.name}: ")
        return Probe("Unknown" if is_local else "Unreachable", message=message, error=error)
