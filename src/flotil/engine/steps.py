"""The plan as the executor sees it, and the pure decisions that start it."""

from dataclasses import dataclass, field
from enum import Enum, auto

from flotil.engine import kinds
from flotil.engine.changes import Action, Change, FieldChange
from flotil.engine.entries import Entry
from flotil.engine.errors import ObjectError
from flotil.engine.managed import fingerprint, holds
from flotil.engine.marks import BundleId, annotations_of, labels_of
from flotil.engine.ownership import may_update, rival
from flotil.engine.targets import Target
from flotil.kube import Resource
from flotil.manifests import Json, ObjectRef, maps


@dataclass(slots=True)
class Step:
    """What to do for one declared object. `live` is its metadata, if it exists."""

    target: Target
    action: Action
    live: Json | None = field(default=None, repr=False)
    fields: tuple[FieldChange, ...] = ()
    reason: str = ""
    borrowed: bool = False
    """It is not ours: write it without our marks, and never delete it."""
    refresh: bool = False
    """Nothing that a user sees changes, but our marks or field ownership need the write."""
    autoscaled: bool = False
    error: ObjectError | None = None
    blocked: bool = False
    """The error is final. Without this, the write is tried, since earlier waves may mend it."""

    @property
    def ref(self) -> ObjectRef:
        return self.target.ref

    @property
    def writes(self) -> bool:
        return not self.blocked and (self.refresh or self.action is not Action.UNCHANGED)

    def block(self, error: ObjectError) -> None:
        self.error, self.blocked = error, True

    def change(self) -> Change:
        return Change(
            ref=self.ref,
            action=self.action,
            fields=self.fields,
            reason=self.reason,
            source=str(self.target.origin),
        )


@dataclass(slots=True)
class Removal:
    """What to do for one listed object that is no longer declared."""

    entry: Entry
    resource: Resource | None
    live: Json | None = field(default=None, repr=False)
    action: Action = Action.DELETE
    reason: str = ""
    error: ObjectError | None = None

    @property
    def ref(self) -> ObjectRef:
        return self.entry.ref

    def change(self) -> Change:
        return Change(
            ref=self.ref, action=self.action, reason=self.reason, source=self.entry.source
        )


class Standing(Enum):
    OURS = auto()
    BORROWED = auto()
    FOREIGN = auto()


def standing(
    ref: ObjectRef, live: Json, entry: Entry | None, me: BundleId, *, own_namespace: bool
) -> Standing:
    """Whether a declared object that exists may be written."""
    if may_update(live, entry, me):
        return Standing.OURS
    if rival(live, me) or maps(live, "ownerReferences"):
        return Standing.FOREIGN
    if ref.group_kind == kinds.NAMESPACE:
        return Standing.BORROWED
    # Kubernetes makes this account in a new namespace faster than we can.
    if own_namespace and (ref.group_kind, ref.name) == (kinds.SERVICE_ACCOUNT, "default"):
        return Standing.OURS
    return Standing.FOREIGN


def has_expired(target: Target, entry: Entry | None) -> bool:
    """Whether an absent object is a Job that has run, and must not run again."""
    return (
        target.expires
        and entry is not None
        and bool(entry.uid)
        and entry.digest == target.digest
        and entry.outcome != "failed"
    )


def is_untouched(target: Target, live: Json, entry: Entry | None, me: BundleId) -> bool:
    """Whether metadata alone proves that neither the manifest nor the object has changed."""
    if entry is None or (entry.uid, entry.digest) != (live["uid"], target.digest):
        return False
    if entry.resource_version == live["resourceVersion"]:
        return True
    # Status updates move the resourceVersion all day. The generation misses metadata, and
    # some kinds never raise it, so the fields that we hold must be the same too.
    declared = target.body["metadata"]
    return (
        0 < entry.generation == live.get("generation")
        and "" != entry.fields == fingerprint(live, me.manager)
        and labels_of(declared).items() <= labels_of(live).items()
        and annotations_of(declared).items() <= annotations_of(live).items()
    )


def entry_for(step: Step, old: Entry | None, me: BundleId, applied: Json | None) -> Entry:
    """The inventory's record of a step. `applied` is metadata known to match the manifest.

    Without it the entry is intent: it vouches for no content, and has a UID only if the object
    will keep the one that it has.
    """
    target = step.target
    assert target.resource is not None
    surviving = step.live if step.action in (Action.UPDATE, Action.UNCHANGED) else None
    uid = (applied or surviving or {}).get("uid", "")
    same = old is not None and old.uid == uid
    # While an autoscaler is at work the object is compared each time, to notice when it goes.
    version = {} if applied is None or step.autoscaled else applied
    return Entry(
        ref=target.ref,
        version=target.resource.version,
        plural=target.resource.plural,
        source=str(target.origin),
        policy=target.settings.policy,
        needs=(*target.needs.explicit, *target.needs.inferred),
        adopted=old.adopted if old and same else False,
        borrowed=step.borrowed,
        uid=uid,
        digest=target.digest if applied else "",
        resource_version=version.get("resourceVersion", ""),
        generation=version.get("generation", 0),
        fields=fingerprint(applied, me.manager)
        if applied and not target.settings.ignore_paths
        else "",
        replicas=holds(applied or {}, me.manager, "spec", "replicas"),
        outcome=(old.outcome if old and same else "")
        or ("started" if applied and target.expires else ""),
        unknown=old.unknown if old else {},
    )
