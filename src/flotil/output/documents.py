"""Build the `-o json` document. Scripts rely on it, so keys may be added but never changed.

Each key is spelled out here, so that renaming a field in the library cannot change the output.
`--help` loads this module, so it must not import the engine at the top.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flotil import engine
    from flotil.errors import FlotilError
    from flotil.manifests import Json, ObjectRef
    from flotil.output.errors import Failure
    from flotil.sources.model import SourceRevision

FORMAT_VERSION = 1


def dump_json(document: Any) -> str:
    """Return JSON in ASCII, which is safe on any terminal and in any locale."""
    return json.dumps(document, indent=2) + "\n"


def command_data(
    command: str | None,
    exit_status: int,
    top_level: Json,
    clusters: Mapping[str, Json],
    errors: Sequence[Failure],
    warnings: Iterable[tuple[str, str | None]],
) -> Json:
    """Build the whole document. An error that names no cluster counts against all of them."""
    failed = {each.cluster for each in errors}
    return {
        "formatVersion": FORMAT_VERSION,
        "command": command,
        "ok": not errors,
        "exitStatus": int(exit_status),
        **top_level,
        "clusters": [
            {"name": name, "ok": failed.isdisjoint((name, None)), **data}
            for name, data in clusters.items()
        ],
        "errors": [_error(*each) for each in errors],
        "warnings": [{"cluster": cluster, "message": message} for message, cluster in warnings],
    }


def _error(error: FlotilError, cluster: str | None, bundle: str | None) -> Json:
    ref = getattr(error, "ref", None)
    return {
        "code": error.code,
        "message": error.message,
        "remedy": error.remedy,
        "retryable": error.retryable,
        "cluster": getattr(error, "cluster", None) or cluster,
        "object": None if ref is None else ref_data(ref),
        **({"bundle": bundle} if bundle else {}),
    }


def plan_data(plan: engine.Plan) -> Json:
    from flotil.engine import Action

    return {
        "bundle": {"name": plan.bundle, "namespace": plan.namespace},
        "plan": {
            **revision_data(plan.revision, plan.sources),
            **commit_data(plan.commit, plan.dirty),
            **rollback_data(plan.rollback),
            "hasChanges": plan.has_changes,
            "clientSide": plan.client_side,
            "counts": {action.value: len(plan.select(action)) for action in Action},
            "changes": [change_data(change) for change in plan.changes],
        },
    }


def result_data(result: engine.Result) -> Json:
    stats = result.stats
    return {
        "bundle": {"name": result.bundle, "namespace": result.namespace},
        "result": {
            "revision": result.revision or None,
            **commit_data(result.commit, result.dirty),
            **rollback_data(result.rollback),
            "seconds": round(result.seconds, 3),
            "counts": {
                "created": stats.created,
                "updated": stats.updated,
                "replaced": stats.replaced,
                "adopted": stats.adopted,
                "joined": stats.joined,
                "proposed": stats.proposed,
                "unchanged": stats.unchanged,
                "deleted": stats.deleted,
                "released": stats.released,
                "kept": stats.kept,
                "skipped": stats.skipped,
                "failed": stats.failed,
                "pending": stats.pending,
                "ready": stats.ready,
                "unjudged": stats.unjudged,
                "unhealthy": stats.unhealthy,
                "timedOut": stats.timed_out,
            },
            "objects": [
                {
                    "object": ref_data(status.ref),
                    "cluster": status.cluster or None,
                    "action": status.action,
                    "strategy": status.strategy,
                    "actuation": status.actuation,
                    "reconcile": status.reconcile,
                    "judged": status.judged,
                    "message": status.message,
                    "uid": status.uid or None,
                    "resourceVersion": status.resource_version or None,
                    "generation": status.generation or None,
                }
                for status in result.objects
            ],
            "exports": dict(result.exports),
        },
    }


def status_data(status: engine.BundleStatus) -> Json:
    from flotil.output.revisions import version_of

    return {
        "bundle": _summary(status.summary),
        "status": {
            **revision_data(status.revision, status.sources),
            **commit_data(status.commit, status.dirty),
            "pendingRevision": status.pending_revision or None,
            "lastFailure": _past_run(status.last_failure),
            "rolledBack": _past_run(status.rolled_back),
            "suspended": status.suspended,
            "unfinished": _unfinished(status.unfinished),
            "version": version_of(status.sources) or None,
            "driver": status.driver or None,
            "health": status.health,
            "drifted": status.drifted,
            "unjudged": status.unjudged,
            "objects": [
                {
                    "object": ref_data(item.ref),
                    "health": item.health,
                    "judged": item.judged,
                    "drift": item.drift,
                    "message": item.message,
                    "source": item.source,
                }
                for item in status.objects
            ],
        },
    }


def bundles_data(bundles: Sequence[engine.BundleSummary], namespace: str | None) -> Json:
    return {"searchedNamespace": namespace, "bundles": [_summary(item) for item in bundles]}


def provenance_data(found: engine.Provenance) -> Json:
    return {
        "provenance": {
            "object": ref_data(found.ref),
            "uid": found.uid,
            "owners": [
                {
                    "bundle": {"name": owner.bundle, "namespace": owner.namespace},
                    "listed": owner.listed,
                    "source": owner.source,
                    "policy": owner.policy or None,
                    "adopted": owner.adopted,
                    "digest": owner.digest or None,
                    **revision_data(owner.revision, owner.sources),
                    "unfinished": _unfinished(owner.unfinished),
                }
                for owner in found.owners
            ],
            "shared": found.shared,
            "optedOut": found.opted_out,
            "digest": found.digest or None,
            "otherOwners": list(found.other_owners),
            "fieldManagers": list(found.managers),
            "parent": found.parent and provenance_data(found.parent)["provenance"],
        }
    }


def revision_data(revision: str, sources: Sequence[SourceRevision]) -> Json:
    return {
        "revision": revision or None,
        "sources": [{"source": each.source, "revision": each.revision} for each in sources],
    }


def commit_data(commit: str, dirty: bool) -> Json:
    return {"commit": commit or None, "dirty": dirty}


def rollback_data(rollback: engine.Rollback | None) -> Json:
    if rollback is None:
        return {}
    return {
        "rollback": {
            "to": rollback.to or None,
            "revision": rollback.revision or None,
            "commit": rollback.commit or None,
            "undone": rollback.undone or None,
            "automatic": rollback.automatic,
            "ok": rollback.ok,
            "reason": rollback.reason or None,
            "errors": [_error(error, None, None) for error in rollback.errors],
        }
    }


def time_text(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def _past_run(run: engine.PastRun | None) -> Json | None:
    if run is None:
        return None
    return {
        "number": run.number,
        "time": time_text(run.time),
        "user": run.user or None,
        "message": run.message or None,
        "revision": run.revision or None,
        **commit_data(run.commit, run.dirty),
        "errors": list(run.errors),
        "rollbackTo": run.rollback_to,
    }


def _unfinished(apply: engine.UnfinishedApply | None) -> Json | None:
    if apply is None:
        return None
    revisions = revision_data(apply.revision, apply.sources) | commit_data(
        apply.commit, apply.dirty
    )
    return {"state": apply.state, **revisions, "applied": apply.applied, "errors": [*apply.errors]}


def ref_data(ref: ObjectRef) -> Json:
    return {"group": ref.group, "kind": ref.kind, "namespace": ref.namespace, "name": ref.name}


def change_data(change: engine.Change) -> Json:
    return {
        "object": ref_data(change.ref),
        "cluster": change.cluster or None,
        "action": change.action,
        "reason": change.reason,
        "source": change.source,
        "handover": change.handover or None,
        "fields": [field_data(item) for item in change.fields],
    }


def field_data(change: engine.FieldChange) -> Json:
    return {"op": change.op, "path": change.path, "before": change.before, "after": change.after}


def _summary(summary: engine.BundleSummary) -> Json:
    return {
        "name": summary.name,
        "namespace": summary.namespace,
        "objectCount": summary.objects,
        "revision": summary.revision or None,
        **commit_data(summary.commit, summary.dirty),
        "updated": summary.updated,
        "lockedBy": summary.locked_by or None,
    }
