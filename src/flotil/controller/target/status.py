"""Write one target's status when it changes. The engine has already masked its messages."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from msgspec.structs import replace

from flotil import events
from flotil.controller.bundle.resources import TargetResource
from flotil.controller.bundle.status import MASS_DELETE
from flotil.controller.runtime.client import CachedClient
from flotil.controller.runtime.conditions import describe_error, reason_for, timestamp
from flotil.controller.runtime.controller import RequeueError
from flotil.engine import Action, MassDeleteError
from flotil.errors import ClusterError, FlotilError
from flotil.kube import UnreachableError, retry_on_conflict
from flotil.manifests import ObjectRef
from flotil.spec.status import TargetPhase, TargetStatus

# A repair that ends before the first progress report changes no phase, and so no Bundle's status.
_FIRST_REPORT = 1.0
_NEXT_REPORT = 5.0
_IDLE = (Action.UNCHANGED, Action.SKIP, Action.KEEP, Action.FORGET, Action.STORE)


class TargetProgress:
    """Tracks a run's progress from its events."""

    def __init__(self) -> None:
        self.planned: set[ObjectRef] | None = None
        self.written: set[ObjectRef] = set()
        self.waited = False
        self.message = ""
        self._waiting: dict[ObjectRef, str] = {}

    @property
    def unsettled(self) -> bool:
        """Whether the run had anything to change or to wait for."""
        return bool(self.planned) or self.waited

    def on_event(self, event: events.Event) -> None:
        match event:
            case events.Planned(plan=plan):
                self.planned = {c.ref for c in plan.changes if c.action not in _IDLE}
                self.message = str(plan)
            case events.Applied(ref=ref, outcome=outcome) if outcome != "unchanged":
                self.written.add(ref)
            case events.Waiting(ref=ref):
                self.waited = True
                self._waiting[ref] = str(event)
            case events.Ready(ref=ref) | events.Deleted(ref=ref):
                self._waiting.pop(ref, None)
            case events.Progress() | events.Queued():
                self.waited |= isinstance(event, events.Progress)
                self.message = str(event)

    def __str__(self) -> str:
        return next(iter(self._waiting.values()), self.message)


class TargetStatusWriter:
    """Writes the status for the generation that the reconcile began with."""

    def __init__(self, cache: CachedClient[TargetResource], target: TargetResource) -> None:
        self.status: TargetStatus = target.status
        self._cache, self._target = cache, target
        self._ours: list[TargetStatus] = []

    async def set_phase(self, phase: TargetPhase, reason: str, message: str, **more: Any) -> None:
        target = self._target
        await self.update(
            **{"ready_since": "", "content_failed": False, **more},
            observed_generation=target.meta.generation,
            rollout_id=target.spec.rollout_id,
            phase=phase,
            reason=reason,
            message=message.removeprefix(f"{target.cluster.name}: "),
        )

    async def ready(self, *, disturbed: bool, **more: Any) -> None:
        """Report Ready. An unchanged cluster keeps `readySince`, so its soak does not restart."""
        steady = self.status.phase == "Ready" and not disturbed
        since = (steady and self.status.ready_since) or timestamp(time.time(), "milliseconds")
        await self.set_phase("Ready", "Ready", "", ready_since=since, **more)

    async def failed(self, errors: Sequence[FlotilError], **more: Any) -> None:
        """Report the first error, since the others usually follow from it."""
        mass = [error for error in errors if isinstance(error, MassDeleteError)]
        first = mass[0] if mass else errors[0]
        # A mass delete needs no remedy here, since the Bundle's status says how to approve it.
        message = first.message if mass else describe_error(first)
        message += f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
        reason = MASS_DELETE if mass else reason_for(first)
        phase: TargetPhase = "Unreachable" if isinstance(first, UnreachableError) else "Failed"
        await self.set_phase(phase, reason, message, **more)

    def prepare(self, **changes: Any) -> None:
        """Change the status with the next write."""
        # A write that was cancelled may or may not have gone through.
        self._ours.append(self.status)
        self.status = replace(self.status, **changes)

    async def update(self, **changes: Any) -> None:
        """Write the status, or raise RequeueError if another writer has changed it."""
        key, uid = self._target.meta.key, self._target.meta.uid
        self.prepare(**changes)

        async def write() -> None:
            latest = self._cache.items.get(key)
            if latest is None or latest.meta.uid != uid:
                raise RequeueError
            if latest.status != self.status:
                if latest.status not in self._ours:
                    raise RequeueError
                await self._cache.set_field(latest.meta, "/status", self.status)

        await retry_on_conflict(write, refresh=lambda: self._cache.refresh(key))

    @contextlib.asynccontextmanager
    async def reporting_progress(
        self, phase: TargetPhase, progress: TargetProgress
    ) -> AsyncIterator[None]:
        """Report what a long run waits for. A retry keeps showing its failure until it ends."""
        status = self.status
        again = status.rollout_id == self._target.spec.rollout_id and self._target.is_observed

        async def report() -> None:
            await asyncio.sleep(_FIRST_REPORT)
            while True:
                if reports := progress.unsettled or self.status.phase == phase:
                    with contextlib.suppress(ClusterError, RequeueError):
                        await self.set_phase(phase, phase, str(progress))
                await asyncio.sleep(_NEXT_REPORT if reports else _FIRST_REPORT)

        if again and status.phase in ("Failed", "Drifted"):
            yield
            return
        reporter = asyncio.create_task(report())
        try:
            yield
        finally:
            reporter.cancel()
            await asyncio.wait([reporter])
