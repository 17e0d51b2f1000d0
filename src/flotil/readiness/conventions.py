"""Judge an object by the conditions that controllers commonly agree on.

A condition written for an earlier generation proves neither success nor failure.
"""

from flotil.manifests.objects import Json
from flotil.readiness.fields import condition, conditions, text
from flotil.readiness.verdict import Verdict, current, failed, in_progress

_STALE = in_progress("StaleCondition", "its conditions describe an earlier generation")


def announced(obj: Json) -> Verdict | None:
    """What the controller says outright with `Reconciling` or `Stalled`, whichever is first."""
    for found in conditions(obj):
        if not found.status or found.stale:
            continue
        if found.type == "Reconciling":
            return in_progress(found.reason or found.type, found.message or "it is reconciling")
        if found.type == "Stalled":
            return failed(found.reason or found.type, found.message or "it has stalled")
    return None


def by_conditions(obj: Json) -> Verdict:
    """The rule for a kind that we know nothing else about."""
    if not obj.get("status"):
        return current("NoStatus", "it has no status")
    listed = conditions(obj)
    ready = next((c for c in listed if c.type == "Ready"), None)
    if ready is None:
        unsettled = any(
            c.stale and c.status for c in listed if c.type in ("Reconciling", "Stalled")
        )
        return _STALE if unsettled else current()
    if ready.stale:
        return _STALE
    if ready.status:
        return current(ready.reason, ready.message)
    reason, message = ready.reason or "NotReady", ready.message or "it is not ready"
    if ready.status is False:
        # Reasons such as "Failed" or "Error" prove nothing: most controllers go on retrying.
        gave_up = condition(obj, "Failed")
        if gave_up.status and not gave_up.stale:
            return failed(gave_up.reason or reason, gave_up.message or message)
        if terminal := text(obj, "status", "failureReason"):  # Cluster API's convention.
            return failed(terminal, text(obj, "status", "failureMessage") or message)
    return in_progress(reason, message)
