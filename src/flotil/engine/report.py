"""Send a run's events, and collect its result."""

import copy
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from flotil.engine.model import events
from flotil.engine.model.errors import ObjectError, SkipError, WaitError, WaitTimeoutError
from flotil.engine.model.plan import Action, Plan
from flotil.engine.model.result import DONE, Actuation, ObjectStatus, Reconcile, Result, Strategy
from flotil.engine.ownership.owner_labels import BundleId
from flotil.errors import FlotilError, RunOption
from flotil.manifests import Json, ObjectRef
from flotil.util.masking import Masker

_REMOVING = (Action.DELETE, Action.RELEASE, Action.KEEP, Action.FORGET)


class RunReporter:
    """Takes unmasked text, and masks it as it leaves in an event or the result."""

    def __init__(
        self, cluster: str, bundle_id: BundleId, on_event: Callable[[events.Event], object] | None
    ) -> None:
        self._cluster = cluster
        self._bundle_id = bundle_id
        self._emit = on_event or (lambda _: None)
        self._started = time.monotonic()
        self.masker = Masker()
        self.masker.allow((cluster, bundle_id))
        self.statuses: dict[ObjectRef, ObjectStatus] = {}
        self.errors: list[FlotilError] = []
        self.warnings: dict[str, None] = {}
        self.exports: dict[str, Any] = {}
        self._hooks: set[ObjectRef] = set()
        self._other_clusters: list[RunReporter] = []
        self._progress: set[str] = set()
        self._revision, self._commit, self._dirty = "", "", False

    def for_cluster(self, cluster: str) -> "RunReporter":
        """Return a reporter for another cluster, which shares this one's errors and result."""
        other = copy.copy(self)
        other._cluster, other.statuses, other._other_clusters = cluster, {}, []
        self._other_clusters.append(other)
        return other

    def progress(self, message: str) -> None:
        if message not in self._progress:
            self._progress.add(message)
            self._emit(events.Progress(cluster=self._cluster, message=self.masker.brief(message)))

    def queued(self, holder: str) -> None:
        self._emit(events.Queued(cluster=self._cluster, holder=holder))

    def planned(self, plan: Plan, seen: Mapping[tuple[str, ObjectRef], Json | None]) -> None:
        """Start tracking a plan's objects. `seen` has their metadata, by cluster and reference."""
        self._revision, self._commit, self._dirty = plan.revision, plan.commit, plan.dirty
        for report in (self, *self._other_clusters):
            here = "" if report is self else report._cluster
            report.statuses = {
                change.ref: ObjectStatus(
                    ref=change.ref,
                    action=change.action,
                    strategy=Strategy.DELETE if change.action in _REMOVING else Strategy.APPLY,
                    cluster=here,
                    **_version(seen.get((here, change.ref))),
                )
                for change in plan.changes
                if change.cluster == here and change.action is not Action.STORE
            }
        self._emit(events.Planned(cluster=self._cluster, plan=plan))

    def saw(self, ref: ObjectRef, meta: Json) -> None:
        if self.statuses[ref].resource_version != meta["resourceVersion"]:
            self._set(ref, **_version(meta))

    def applied(self, ref: ObjectRef, action: Action, meta: Json | None = None) -> None:
        self._set(ref, action=action, actuation=Actuation.SUCCEEDED, message="", **_version(meta))
        outcome: Any = DONE[action]
        self._emit(events.Applied(cluster=self._cluster, ref=ref, outcome=outcome))

    def left_alone(self, ref: ObjectRef, reason: str) -> None:
        self._set(ref, action=Action.SKIP)
        self.skipped(ref, reason)
        self._emit_reason(events.Skipped, ref, reason)

    def waiting(self, ref: ObjectRef, reason: str) -> None:
        if self.statuses[ref].message != reason:
            self._set(ref, reconcile=Reconcile.PENDING, message=reason)
            self._emit_reason(events.Waiting, ref, reason)

    def assessed(self, ref: ObjectRef, *, judged: bool) -> None:
        self._set(ref, judged=judged)

    def ready(self, ref: ObjectRef, message: str = "") -> None:
        if self.statuses[ref].reconcile is Reconcile.FAILED:  # It has recovered.
            self.errors[:] = [e for e in self.errors if getattr(e, "ref", None) != ref]
        self._set(ref, reconcile=Reconcile.SUCCEEDED, message=message)
        self._emit(events.Ready(cluster=self._cluster, ref=ref, judged=self.statuses[ref].judged))

    def not_awaited(self, ref: ObjectRef) -> None:
        self._set(ref, reconcile=Reconcile.SKIPPED)

    def hook_started(self, ref: ObjectRef) -> None:
        """Reset a hook's status, since it may run in several phases. An earlier error remains."""
        self._hooks.add(ref)
        self._set(ref, actuation=Actuation.PENDING, reconcile=Reconcile.PENDING, message="")

    def hook_deleted(self, status: ObjectStatus) -> None:
        """Report that a hook's object is gone, and keep the status that its run ended with."""
        self.statuses[status.ref] = status
        self._emit(events.Deleted(cluster=self._cluster, ref=status.ref))

    def deleting(self, ref: ObjectRef) -> None:
        sent = {"strategy": Strategy.DELETE, "actuation": Actuation.SUCCEEDED}
        self._set(ref, action=Action.DELETE, message="", **sent)

    def is_deleting(self, ref: ObjectRef) -> bool:
        status = self.statuses[ref]
        return (status.action, status.actuation) == (Action.DELETE, Actuation.SUCCEEDED)

    def deleted(self, ref: ObjectRef, *, gone: bool) -> None:
        self._set(ref, reconcile=Reconcile.SUCCEEDED if gone else Reconcile.SKIPPED, message="")
        self._emit(events.Deleted(cluster=self._cluster, ref=ref))

    def kept(self, ref: ObjectRef, reason: str) -> None:
        self._set(ref, action=Action.KEEP)
        self.skipped(ref, reason)
        self._emit_reason(events.Kept, ref, reason)

    def released(self, ref: ObjectRef, action: Action, reason: str) -> None:
        done = {"actuation": Actuation.SUCCEEDED, "reconcile": Reconcile.SKIPPED}
        self._set(ref, action=action, message=reason, **done)
        self._emit_reason(events.Released, ref, reason)

    def skipped(self, ref: ObjectRef, reason: str) -> None:
        self._set(ref, actuation=Actuation.SKIPPED, reconcile=Reconcile.SKIPPED, message=reason)

    def failed(self, error: FlotilError) -> None:
        self.masker.mask_error(error)
        self.errors.append(error)
        if isinstance(error, ObjectError) and error.ref in self._hooks:
            skip = RunOption.NO_HOOKS.suggest("To go without it, {use}.")
            if not error.remedy or isinstance(error, WaitTimeoutError):
                error.remedy = *error.suggestions, "The next run tries the hook again.", skip
        if isinstance(error, WaitError):
            timeout = isinstance(error, WaitTimeoutError)
            reconcile = Reconcile.TIMEOUT if timeout else Reconcile.FAILED
            self._set(error.ref, reconcile=reconcile, message=error.detail)
        elif isinstance(error, ObjectError) and error.ref in self.statuses:
            self.skipped(error.ref, error.detail)
            if not isinstance(error, SkipError):
                self._set(error.ref, actuation=Actuation.FAILED)
        self._emit(events.Failed(cluster=self._cluster, error=error))

    def warn(self, message: str) -> None:
        message = self.masker.brief(message)
        if message not in self.warnings:
            self.warnings[message] = None
            self._emit(events.Warned(cluster=self._cluster, message=message))

    def result(self) -> Result:
        masker = self.masker
        statuses = (
            each for report in (self, *self._other_clusters) for each in report.statuses.values()
        )
        return Result(
            cluster=self._cluster,
            bundle=self._bundle_id.name,
            namespace=self._bundle_id.namespace,
            objects=tuple(
                replace(s, message=masker.brief(s.message)) if s.message else s for s in statuses
            ),
            errors=tuple(self.errors),
            warnings=tuple(map(masker.mask, self.warnings)),
            exports=self.exports,
            masked_exports=masker.mask_data(self.exports),
            seconds=time.monotonic() - self._started,
            revision=self._revision,
            commit=self._commit,
            dirty=self._dirty,
        )

    def _emit_reason(self, event: Callable[..., events.Event], ref: ObjectRef, reason: str) -> None:
        self._emit(event(cluster=self._cluster, ref=ref, reason=self.masker.brief(reason)))

    def _set(self, ref: ObjectRef, **changes: Any) -> None:
        self.statuses[ref] = replace(self.statuses[ref], **changes)


def _version(meta: Json | None) -> Json:
    if not meta:
        return {}
    return {
        "uid": meta["uid"],
        "resource_version": meta["resourceVersion"],
        "generation": meta.get("generation", 0),
    }
