"""The plan of a run, as callers see it. Its secret values are already masked."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from flotil.engine.model.errors import BundleError
from flotil.engine.model.rollback import Rollback
from flotil.manifests import ObjectRef
from flotil.sources.model import SourceRevision
from flotil.util.fingerprint import Fingerprint


class Action(StrEnum):
    """What a run does with one object. Later releases may add members."""

    DELETE = "delete"
    REPLACE = "replace"
    """Delete the object and create it again."""
    RELEASE = "release"
    """Remove the bundle's owner labels, and leave the object running."""
    KEEP = "keep"
    """It is no longer declared but is unsafe to delete, so it stays in the inventory."""
    FORGET = "forget"
    """Drop it from the inventory, because it is gone or no longer ours."""
    ADOPT = "adopt"
    """Take over an object that exists, and update it."""
    JOIN = "join"
    """Become one more owner of a shared object."""
    PROPOSE = "propose"
    """Record the content that we want on a shared object, for its other owners to agree to."""
    CREATE = "create"
    UPDATE = "update"
    STORE = "store"
    """Change what is stored for a later `destroy`, such as a delete hook. No object is written."""
    SKIP = "skip"
    """It is declared but not written, because of its policy, an opt-out or another owner."""
    UNCHANGED = "unchanged"


_CHANGING = frozenset(Action) - {Action.KEEP, Action.FORGET, Action.SKIP, Action.UNCHANGED}


@dataclass(frozen=True, slots=True)
class FieldChange:
    """One difference, at a path such as `spec.containers[name=web].image`."""

    op: Literal["add", "remove", "change"]
    path: str
    before: Any = None
    after: Any = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """What a run would do with one object. `source` is where it is declared, or last was.

    `cluster` is set only if a deletion group reaches another cluster.
    """

    ref: ObjectRef
    action: Action
    fields: tuple[FieldChange, ...] = ()
    reason: str = ""
    source: str = ""
    cluster: str = ""
    handover: str = ""
    """The other bundle of the project, if the object moves: with ADOPT from it, else to it."""
    _hidden: Fingerprint | None = field(default=None, repr=False, compare=False)
    """A fingerprint of the secret values to be written, so that the digest covers them."""
    _has_random_name: bool = field(default=False, repr=False, compare=False)
    """A chart generated the object's name. `_hidden` then covers the chart and its values."""

    @property
    def _steady_ref(self) -> ObjectRef:
        """The reference for a plan's digest, which must be the same in every render."""
        return self.ref._replace(name="*") if self._has_random_name else self.ref


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """The change to every object, with deletions first, and the errors that a run would meet."""

    cluster: str
    bundle: str
    namespace: str
    changes: tuple[Change, ...]
    errors: tuple[BundleError, ...] = ()
    warnings: tuple[str, ...] = ()
    revision: str = ""
    commit: str = ""
    """The Git commit of the sources. That of local paths is looked up only if there are changes."""
    dirty: bool = False
    sources: tuple[SourceRevision, ...] = ()
    rollback: Rollback | None = None
    """What a rollback would return to."""
    digest: str = field(default="", compare=False)
    """Give it to `apply` as `expect`, to apply this plan and no other."""
    approval: str = ""
    """The rollout stage for which `apply` would need an approval, if any."""
    client_side: bool = False
    """Whether the account is read-only, so that the server has not checked the plan."""
    _key: Fingerprint | None = field(default=None, repr=False, compare=False)
    """The key for the digest of hidden values. Only the cluster's users can read its source."""

    @property
    def has_changes(self) -> bool:
        """Whether a run would write any object, or change what a later `destroy` does."""
        return any(change.action in _CHANGING for change in self.changes)

    def select(self, *actions: Action) -> list[Change]:
        """Return the changes that have one of these actions."""
        return [change for change in self.changes if change.action in actions]

    def __str__(self) -> str:
        counts = ((len(self.select(action)), action) for action in Action)
        parts = [
            f"{count} unchanged" if action is Action.UNCHANGED else f"{count} to {action}"
            for count, action in counts
            if count
        ]
        return ", ".join(parts) or "nothing to do"
