"""The planned action for one declared object, and the pure decisions that set and record it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from flotil.engine.apply.desired import DesiredObject
from flotil.engine.context import RunContext
from flotil.engine.inventory.entries import InventoryEntry
from flotil.engine.masking.secret_fields import OldValues, SecretPath, merge_paths
from flotil.engine.model.errors import ObjectError, OwnershipError
from flotil.engine.model.plan import Action, Change, FieldChange
from flotil.engine.ownership import adoption, rules
from flotil.engine.ownership.managed_fields import fields_digest, holds
from flotil.engine.ownership.object_policy import has_opted_out, opt_out
from flotil.engine.ownership.owner_labels import LAST_APPLIED, SHARED_MANAGER, BundleId
from flotil.engine.ownership.rules import Ownership
from flotil.errors import Remedy, RunOption, Suggestion
from flotil.kube import Resource
from flotil.manifests import Json, ObjectRef, annotations_of, kinds, labels_of
from flotil.util.text import join_first

_ACTIONS = {
    Ownership.ADOPTABLE: Action.ADOPT,
    Ownership.JOINABLE: Action.JOIN,
    Ownership.AWAITING_OTHER_OWNERS: Action.PROPOSE,
    Ownership.LEFT_ALONE: Action.SKIP,
    Ownership.FOREIGN: Action.CREATE,
}


@dataclass(frozen=True, slots=True)
class Repair:
    """What a write must do that a server-side apply cannot. See `repair.py`."""

    removes: frozenset[tuple[str, ...]] = frozenset()
    """The paths of the undeclared fields that stand in the manifest's way."""
    moves_versions: bool = False
    """Every managedFields entry moves to the manifest's API version."""
    is_final: bool = False
    """No apply follows, because none can take this manifest or the strategy is another."""


@dataclass(slots=True)
class ApplyStep:
    """What a run does with one declared object. `live` is the object's metadata, if it exists."""

    desired: DesiredObject
    action: Action
    live: Json | None = field(default=None, repr=False)
    ownership: Ownership = Ownership.OURS
    givers: tuple[BundleId, ...] = ()
    """The bundles of the project that hand the object over to this one."""
    fields: tuple[FieldChange, ...] = ()
    reason: str = ""
    refresh: bool = False
    """The content is unchanged, but our owner labels or managedFields need a write."""
    autoscaled: bool = False
    same_manifest: bool = False
    """The inventory shows that this manifest was the last to be applied."""
    may_have_drifted: bool = True
    """Nothing shows that we still hold every field that we last applied."""
    repair: Repair | None = None
    refused_fields: set[str] = field(default_factory=set, repr=False)
    """The fields that the server named when it last refused an apply."""
    is_invalid: bool = False
    """The server found the update invalid, so no right or retry would let it through."""
    awaits_deletion: bool = False
    """The object in `live` must be gone before this one is created."""
    previewed: list[Json] = field(default_factory=list, repr=False)
    """The managedFields that the dry run returned."""
    hide_old: OldValues = OldValues.NONE
    previous: Json | None = field(default=None, repr=False)
    """The manifest that an earlier release applied, if its digest proves that it had no secret."""
    error: ObjectError | None = None
    blocked: bool = False
    """The error is final. Otherwise the write is still tried, as earlier writes may cure it."""

    @property
    def ref(self) -> ObjectRef:
        return self.desired.ref

    @property
    def resource(self) -> Resource:
        assert self.desired.resource is not None, "a step whose API is unavailable is blocked"
        return self.desired.resource

    @property
    def address(self) -> tuple[Resource, str, str]:
        return self.resource, self.ref.namespace, self.ref.name

    @property
    def borrowed(self) -> bool:
        return self.ownership is Ownership.BORROWED

    @property
    def is_adopting(self) -> bool:
        return self.ownership is Ownership.ADOPTABLE

    @property
    def writes(self) -> bool:
        idle = self.action in (Action.UNCHANGED, Action.SKIP)
        return not self.blocked and (self.refresh or not idle)

    @property
    def may_be_unchanged(self) -> bool:
        """Whether it differs from the live object only in fields that are known after apply."""
        unknown = self.desired.unknown
        return self.action is Action.UPDATE and bool(unknown) and len(self.fields) <= len(unknown)

    @property
    def is_read_only(self) -> bool:
        """Whether the object exists and we may write only its owner labels, not its content."""
        immutable = self.desired.settings.policy == "immutable"
        exists = self.live is not None and self.action is not Action.CREATE
        return exists and (immutable or self.ownership is Ownership.AWAITING_OTHER_OWNERS)

    @property
    def is_provided_by_other(self) -> bool:
        """Whether its policy is `fallback` and someone else has already created the object."""
        return self.ownership is Ownership.LEFT_ALONE and not has_opted_out(self.live or {})

    def manager(self, bundle_id: BundleId) -> str:
        """Return the field manager that writes the object."""
        is_shared = self.desired.settings.shared and not self.borrowed
        return SHARED_MANAGER if is_shared else bundle_id.manager

    def superseded_entries(self, meta: Json, bundle_id: BundleId) -> list[Json]:
        """Return the managedFields entries that our field manager takes over before it writes."""
        manager = self.manager(bundle_id)
        return adoption.superseded_entries(
            meta, bundle_id, manager, adopting=self.is_adopting, givers=self.givers
        )

    def owns_alone(self, meta: Json, bundle_id: BundleId) -> bool:
        """Whether the bundle is the object's only owner, or will be once it is handed over."""
        others = {owner.key for owner in rules.other_owners(meta, bundle_id)}
        if self.is_adopting and self.givers:
            return others <= {giver.key for giver in self.givers}
        return self.ownership is Ownership.OURS and not others

    def block(self, error: ObjectError) -> None:
        self.error, self.blocked = error, True

    def change(self) -> Change:
        desired, notes = self.desired, [self.reason]
        if desired.mutation and desired.unknown and self.writes:
            sources = {str(each.source) for each in desired.mutation.unknown(desired.values)}
            notes.append(f"what it takes from {join_first(sorted(sources))} is known after apply")
            if desired.settings.replace and self.action is Action.UPDATE:
                notes.append("it is replaced if that changes an immutable field")
        reason, source = "; ".join(filter(None, notes)), str(desired.origin)
        return Change(
            ref=self.ref, action=self.action, fields=self.fields, reason=reason, source=source
        )


def assess_ownership(
    run: RunContext,
    step: ApplyStep,
    live: Json,
    entry: InventoryEntry | None,
    steps: Mapping[ObjectRef, ApplyStep],
) -> None:
    """Set the step's ownership from the live metadata, with the action and reason that follow."""
    bundle_id, namespace = run.bundle_id, steps.get(kinds.namespace_ref(step.ref.namespace))
    givers = tuple(each for each in run.givers.get(step.ref, ()) if each.has_owner_label(live))
    step.givers = givers or step.givers
    is_returning = run.released.get(step.ref) == live["uid"] and not (
        rules.name_owner(live, bundle_id) or LAST_APPLIED in annotations_of(live)
    )
    request = rules.OwnershipRequest(
        ref=step.ref,
        declared_digest=step.desired.shared_digest,
        fallback=step.desired.settings.policy == "fallback" and not givers,
        adopt=bool(run.options.adopt) or is_returning,
        previous_owners=run.previous_owners_of(step.ref),
        own_namespace=bool(namespace and namespace.ownership is Ownership.OURS)
        or (bool(run.options.create_namespace) and step.ref.namespace == bundle_id.namespace),
    )
    step.live, step.ownership = live, rules.classify_ownership(request, live, entry, bundle_id)
    step.action, step.reason = _ACTIONS.get(step.ownership, Action.UPDATE), ""
    if annotation := opt_out(live):
        step.reason = f"it is marked {annotation}"
    elif givers and step.ownership in (Ownership.ADOPTABLE, Ownership.JOINABLE):
        step.reason = f"it is handed over from bundle {' and '.join(map(str, givers))}"
    elif step.ownership is Ownership.LEFT_ALONE:
        step.reason = f"its policy is fallback, and it {rules.describe_owner(live, bundle_id)}"
    elif step.ownership is Ownership.ADOPTABLE and is_returning:
        step.reason = "this bundle released it when it left the manifests"
    elif step.ownership is Ownership.ADOPTABLE:
        step.reason = f"from {rules.name_owner(live, bundle_id) or 'no owner'}"
    elif step.ownership is Ownership.JOINABLE:
        others = rules.other_owners(live, bundle_id)
        step.reason = f"it is shared with {' and '.join(map(str, others))}"
    elif step.ownership is Ownership.AWAITING_OTHER_OWNERS:
        awaited = rules.awaited_owners(
            live, rules.other_owners(live, bundle_id), request.declared_digest
        )
        step.reason = f"the new content awaits {' and '.join(map(str, awaited))}"


def ownership_error(run: RunContext, step: ApplyStep) -> OwnershipError:
    """Explain who owns an object that this bundle may not write, and how to get it."""
    assert step.live is not None
    others = rules.other_owners(step.live, run.bundle_id)
    detail = rules.describe_owner(step.live, run.bundle_id)
    remedy: Remedy
    if not others:
        remedy = RunOption.ADOPT.suggest("{Use} to take it over, or remove it from the manifests.")
    elif step.desired.settings.shared and all(owner.declared_digest for owner in others):
        owners = " and ".join(f"{owner} ({owner.source})" for owner in others)
        paths = f": {join_first([change.path for change in step.fields], 5)}" if step.fields else ""
        detail = f"is shared by {owners}, and declared differently here{paths}"
        remedy = "To join, declare the same content. Its owners can then change it one at a time."
    else:
        remedy = (
            Suggestion(f"To take it, pass --adopt-from {others[0].namespace}/{others[0].bundle}."),
            'To share it, annotate it flotil.dev/shared: "true" in each bundle.',
        )
    return OwnershipError(run.cluster, step.ref, detail, remedy=remedy)


def has_expired(desired: DesiredObject, entry: InventoryEntry | None) -> bool:
    """Whether an absent object is a Job that ran and reached its TTL, and must not run again."""
    if not (desired.expires and entry and entry.uid) or entry.outcome == "failed":
        return False
    return desired.has_digest(entry.digest) and not desired.has_new_secrets


def is_unchanged(
    desired: DesiredObject, live: Json, entry: InventoryEntry | None, bundle_id: BundleId
) -> bool:
    """Whether metadata alone proves that neither the manifest nor the object has changed."""
    if entry is None or (entry.uid, entry.digest) != (live["uid"], desired.digest):
        return False
    if desired.mutation:
        return False  # Its sources may have changed.
    if entry.resource_version == live["resourceVersion"]:
        return True
    # Every status update changes the resourceVersion. The generation ignores metadata, and some
    # kinds never raise it, so the fields that we manage must be the same too.
    declared = desired.body["metadata"]
    return (
        0 < entry.generation == live.get("generation")
        and "" != entry.fields == fields_digest(live, bundle_id.manager_on(live))
        and bundle_id.key in labels_of(live).keys() & annotations_of(live).keys()
        and labels_of(declared).items() <= labels_of(live).items()
        and annotations_of(declared).items() <= annotations_of(live).items()
    )


def entry_for(
    step: ApplyStep, old: InventoryEntry | None, bundle_id: BundleId, applied: Json | None
) -> InventoryEntry:
    """Build a step's inventory entry. `applied` is the metadata of an object that is up to date.

    Without it the entry records only the intent to write. It then has no digest, and has a UID only
    if the object is already ours and will not be recreated.
    """
    desired = step.desired
    is_handed_over = step.action is Action.ADOPT and bool(step.givers)
    keeps_uid = is_handed_over or step.action in (Action.UPDATE, Action.UNCHANGED, Action.PROPOSE)
    uid = (applied or (keeps_uid and step.live) or {}).get("uid", "")
    # The old entry still holds only if it describes the same object.
    known = old if old and (old.uid == uid or (keeps_uid and not old.uid)) else None
    entry = InventoryEntry(
        ref=desired.ref,
        version=step.resource.version,
        plural=step.resource.plural,
        source=str(desired.origin),
        policy=desired.settings.recorded_policy,
        needs=(*desired.needs.explicit, *desired.needs.inferred),
        wave=desired.wave,
        hook=desired.hook is not None,
        has_delete_patch=bool(desired.settings.before_delete),
        from_crds=desired.origin.from_crds if desired.ref.group_kind == kinds.CRD else None,
        adopted=(step.action is Action.ADOPT and not step.givers) or bool(known and known.adopted),
        received=is_handed_over or bool(known and known.received),
        borrowed=step.borrowed,
        uid=uid,
        outcome=known.outcome if known else "",
        secret_paths=_secret_paths_to_record(step, old, written=applied is not None),
        unknown=old.unknown if old else {},
    )
    if step.is_read_only:  # Its content is still what we last wrote.
        return replace(entry, digest=known.digest) if known else entry
    if applied is None:
        return entry
    # An autoscaled object records no version, so each run notices if the autoscaler is removed.
    version = {} if step.autoscaled else applied
    manager, fields = step.manager(bundle_id), ""
    if desired.settings.is_plain:
        same_version = known and known.resource_version == applied["resourceVersion"]
        fields = (known and same_version and known.fields) or fields_digest(applied, manager)
    manages_replicas = holds(applied, manager, "spec", "replicas")
    return replace(
        entry,
        digest=desired.digest,
        resource_version=version.get("resourceVersion", ""),
        generation=version.get("generation", 0),
        fields=fields,
        replicas=manages_replicas and not desired.settings.retain_replicas,
        outcome=entry.outcome or ("started" if desired.expires else ""),
    )


def _secret_paths_to_record(
    step: ApplyStep, old: InventoryEntry | None, *, written: bool
) -> tuple[SecretPath, ...] | None:
    """Keep each old path until a write has certainly replaced the value there."""
    desired, recorded = step.desired, step.desired.recorded_secret_paths(old)
    is_exact = desired.settings.is_plain and not (step.is_read_only or desired.unknown)
    if step.live is None or (written and is_exact):
        return desired.secret_paths
    if recorded is None:
        return desired.secret_paths if written and (old is None or not step.is_read_only) else None
    return merge_paths((*recorded, *desired.secret_paths))
