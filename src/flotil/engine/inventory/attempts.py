"""The inventory's record of an apply that has not finished.

The record is written together with the lock, and only an apply that succeeds removes it, so it
outlasts a failure, a time-out and a kill alike. It holds the codes of errors and never their text,
in which a server may have quoted a secret.
"""

import msgspec

from flotil.engine.model.status import UnfinishedApply
from flotil.manifests import ObjectRef
from flotil.sources.model import SourceRevision

UNFINISHED = "unfinished"
MAX_ERRORS = 10
_PHRASES = {
    "apply": "could not be applied",
    "immutable-field": "could not be applied, because a field is immutable",
    "prune": "could not be pruned",
    "skip": "was skipped",
    "wait": "failed",
    "wait-timeout": "timed out",
}


class AttemptError(msgspec.Struct, frozen=True, omit_defaults=True):
    """One error of an apply. If the object is a hook, `hook` is its event, as `pre-upgrade`."""

    code: str
    object: ObjectRef | None = None
    hook: str = ""


class ApplyAttempt(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An apply that has not succeeded. It has no `errors` while it runs, or if it was killed."""

    revision: str = ""
    sources: tuple[SourceRevision, ...] = ()
    commit: str = ""
    dirty: bool = False
    applied: bool = False
    """Whether every declared object was written before it stopped."""
    errors: tuple[AttemptError, ...] = ()


def describe_unfinished(attempt: ApplyAttempt | None, lock: str | None) -> UnfinishedApply | None:
    """Describe an unfinished apply as `status` and `explain` show it."""
    if attempt is None:
        return None
    return UnfinishedApply(
        state="failed" if attempt.errors else "running" if lock else "interrupted",
        revision=attempt.revision,
        sources=attempt.sources,
        commit=attempt.commit,
        dirty=attempt.dirty,
        applied=attempt.applied,
        errors=tuple(map(_describe_error, attempt.errors)),
    )


def _describe_error(error: AttemptError) -> str:
    if error.object is None:
        return "it timed out" if error.code == "deadline" else f"it met the error {error.code}"
    subject = f"the {error.hook} hook {error.object}" if error.hook else str(error.object)
    return f"{subject} {_PHRASES.get(error.code, f'met the error {error.code}')}"
