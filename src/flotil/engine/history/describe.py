"""Fill in a history record from a run. All text is masked and shortened here."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime

from msgspec.structs import replace

from flotil.engine.changeset import ChangeSet
from flotil.engine.context import RunContext
from flotil.engine.history.records import HistoryAction, HistoryRecord, RecordedError
from flotil.engine.history.storing import why_unstored
from flotil.engine.inventory.lookup import summarize
from flotil.engine.inventory.record import Inventory
from flotil.engine.model.errors import ObjectError, SkipError
from flotil.engine.ownership.managed_fields import digest
from flotil.engine.request import Verb
from flotil.errors import ClusterError, FlotilError
from flotil.kube import current_user
from flotil.manifests import ObjectRef

_MAX_ERRORS = 5
_MAX_APPROVALS = 10
_USER_SECONDS = 10.0


def new_record(run: RunContext, number: int) -> HistoryRecord:
    rendered, request, brief = run.rendered, run.request, run.masker.brief
    action: HistoryAction = "rollback" if rendered.rollback else "apply"
    if run.verb.removes:
        action = "release" if run.verb is Verb.RELEASE else "destroy"
    return HistoryRecord(
        number=number,
        time=datetime.now(UTC),
        outcome="running",
        action=action,
        user=run.client.identity.user or "",
        requested_by=brief(request.requested_by),
        message=brief(run.options.message),
        revision=rendered.revision,
        commit=rendered.commit,
        dirty=rendered.dirty,
        sources=rendered.sources,
        approvals=tuple(map(brief, request.approvals[:_MAX_APPROVALS])),
        rollback_to=rendered.rollback.to if rendered.rollback else None,
        rollout=request.rollout,
        stage=request.stage,
        waited=run.options.wait,
    )


def baseline_record(inventory: Inventory, number: int) -> HistoryRecord:
    """Describe what the inventory says of the last apply, which left no record."""
    time = datetime.now(UTC)
    with contextlib.suppress(ValueError):
        time = datetime.fromisoformat(summarize("", inventory.meta or {}).updated).astimezone(UTC)
    digests = sorted(entry.digest for entry in inventory.entries.values())
    return HistoryRecord(
        number=number,
        time=time,
        outcome="succeeded",
        action="baseline",
        revision=inventory.revision or digest(digests)[:12],
        sources=inventory.sources,
        waited=False,
        good=True,
        content=number,
    )


def with_result(
    run: RunContext, record: HistoryRecord, errors: Sequence[FlotilError]
) -> HistoryRecord:
    counts = {name: count for name, count in asdict(run.report.result().stats).items() if count}
    return replace(with_errors(run, record, errors), counts=counts)


def with_errors(
    run: RunContext, record: HistoryRecord, errors: Sequence[FlotilError]
) -> HistoryRecord:
    def recorded(error: FlotilError) -> RecordedError:
        message = run.masker.brief(error.message.removeprefix(f"{run.cluster}: "))
        return RecordedError(error.code, message, _object(error))

    def _object(error: FlotilError) -> ObjectRef | None:
        return error.ref if isinstance(error, ObjectError) else None

    # Skipped objects come last, because another's failure is their cause. The order is otherwise
    # fixed, so that two attempts that fail alike list the same errors.
    ordered = sorted(errors, key=lambda e: (isinstance(e, SkipError), _object(e) or ()))
    return replace(
        record,
        outcome="failed" if errors else "succeeded",
        errors=tuple(map(recorded, ordered[:_MAX_ERRORS])),
        more_errors=max(len(errors) - _MAX_ERRORS, 0),
    )


def unstored(run: RunContext, error: BaseException) -> str:
    return run.masker.brief(why_unstored(error))


def fingerprint_of(change_set: ChangeSet) -> str:
    desired = (*(step.desired for step in change_set.steps.values()), *change_set.hooks.declared)
    return digest(sorted(each.digest for each in desired))[:16] if desired else ""


async def ask_user(run: RunContext) -> str:
    """Return the user's name. A record does without it if the server does not answer soon."""
    with contextlib.suppress(ClusterError, TimeoutError):
        async with asyncio.timeout(_USER_SECONDS):
            return await current_user(run.client)
    return ""
