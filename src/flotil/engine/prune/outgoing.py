"""Keep from pruning the objects that are moving to other bundles of the project.

The giver never writes such an object. It keeps the entry until the receiver has taken the object
(see `ownership/incoming.py`), and then forgets it. Neither is a change, so the giver's plan has
the same digest before and after the receiver's run.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Self

from flotil.engine.context import RunContext
from flotil.engine.hooks.store import PENDING_HOOKS_KEY
from flotil.engine.inventory.record import HANDED_OVER_KEY
from flotil.engine.model.errors import BundleError
from flotil.engine.model.plan import Action
from flotil.engine.model.project import Declaration
from flotil.engine.observe import observe
from flotil.engine.ownership.object_policy import ObjectSettings, has_opted_out
from flotil.engine.ownership.owner_labels import BundleId
from flotil.engine.ownership.siblings import (
    SiblingReader,
    other_bundles_of,
    read_declaration,
    stays_in_project,
)
from flotil.engine.prune.decision import decide_removal
from flotil.engine.prune.handover import MAY_BE_MOVING, MOVING
from flotil.engine.prune.removals import BEFORE_APPLYING, RemovalStep
from flotil.engine.request import Verb
from flotil.engine.snapshot import ClusterSnapshot
from flotil.errors import FlotilError, InputError, Suggestion
from flotil.manifests import Json, ObjectRef, kinds
from flotil.util.tasks import gather
from flotil.util.text import join_first


@dataclass
class _Receivers:
    """What the project's other bundles declare here. `unknown` could not be rendered."""

    declared: dict[BundleId, Declaration] = field(default_factory=dict)
    unknown: dict[str, FlotilError] = field(default_factory=dict)

    @classmethod
    async def read(cls, run: RunContext, siblings: SiblingReader) -> Self:
        found, project = cls(), run.request.project
        if project is None:
            return found
        own = run.bundle_id.name if siblings.is_current(run.bundle_id) else ""
        names = sorted(project.bundles.keys() - {own})
        answers = await gather(read_declaration(project, name) for name in names)
        for name, answer in zip(names, answers, strict=True):
            if isinstance(answer, FlotilError):
                found.unknown[name] = answer
            elif answer:
                found.declared[BundleId(name, answer.namespace)] = answer
        return found

    def of(self, ref: ObjectRef) -> dict[BundleId, ObjectSettings]:
        return {
            id_: each.objects[ref] for id_, each in self.declared.items() if ref in each.objects
        }

    def user_of(self, container: ObjectRef, snapshot: ClusterSnapshot) -> BundleId | None:
        """Return a bundle that declares objects in this Namespace, or of this CRD."""
        if container.group_kind not in kinds.CONTAINERS:
            return None
        served = snapshot.discovery.resources()
        defined = {
            (r.group, r.kind) for r in served if kinds.crd_ref(r.group, r.plural) == container
        }
        name = container.name if container.group_kind == kinds.NAMESPACE else None
        for bundle, each in self.declared.items():
            is_used = any(
                ref.namespace == name or ref.group_kind in defined for ref in each.objects
            )
            if is_used or bundle.namespace == name:
                return bundle
        return None


class Outgoing:
    """Finds what one run leaves to other bundles. It asks about them only if something may move."""

    def __init__(self, run: RunContext, snapshot: ClusterSnapshot, *, preview: bool) -> None:
        self._run, self._snapshot = run, snapshot
        self._siblings = SiblingReader(run, snapshot.inventory, preview=preview)
        self._receivers: _Receivers | None = None
        # A release is asked for by name, and what it releases may be adopted by anyone.
        self._is_active = bool(self._siblings.project) and run.request.verb is not Verb.RELEASE
        self.hands_over = False
        """Whether this is a destroy that leaves running objects to another bundle."""
        self.refusals: list[BundleError] = []

    async def check_destroy(self) -> ClusterSnapshot:
        """Set `hands_over`, and return the snapshot to plan hooks from, which then has none."""
        run, snapshot = self._run, self._snapshot
        if not (self._is_active and run.verb.removes and snapshot.inventory.meta):
            return snapshot
        receivers = await self._read_receivers()
        if receivers.unknown:
            name, error = next(iter(receivers.unknown.items()))
            message = (
                f"bundle {run.bundle_id} is not removed, because bundle {name} cannot be rendered "
                f"and may declare its objects: {_first_line(error)}"
            )
            self.refusals.append(BundleError(run.cluster, message, retryable=True))
        # Many bundles may declare one Namespace, or one shared object, without any of it moving.
        refs = [ref for ref in snapshot.entries if ref.group_kind not in kinds.CONTAINERS]
        header = snapshot.inventory.header
        self.hands_over = (
            HANDED_OVER_KEY in header
            or any(
                not each.shared and each.policy not in ("fallback", "ignore")
                for ref in refs
                for each in receivers.of(ref).values()
            )
            or await self._has_given_any(refs)
        )
        if not (self.hands_over and PENDING_HOOKS_KEY in header):
            return snapshot
        header = header | {PENDING_HOOKS_KEY: header[PENDING_HOOKS_KEY] | {"destroyed": "all"}}
        return replace(snapshot, inventory=replace(snapshot.inventory, header=header))

    async def _has_given_any(self, refs: list[ObjectRef]) -> bool:
        run, snapshot = self._run, self._snapshot
        if not (snapshot.hooks.manifests or snapshot.inventory.has_deletion_groups):
            return False  # Nothing depends on the answer.
        _, observed = await observe(run, snapshot, {})
        for live in map(observed.get, refs):
            if isinstance(live, dict) and await self._new_owner(live):
                return True
        return False

    async def hold(self, removals: Collection[RemovalStep]) -> None:
        """Mark each removal whose object is moving, may be, or has moved. They must be loaded."""
        for removal in removals if self._is_active else ():
            if removal.error:
                continue
            if removal.live is None:
                await self._hold_expired(removal)
            elif receiver := await self._new_owner(removal.live):
                removal.receiver = receiver.name
                # Pods that the receiver has yet to replace may still use what the object needed.
                inventory = await self._siblings.read(receiver)
                needs_any = any(other.ref in removal.entry.needs for other in removals)
                if needs_any and inventory and inventory.unfinished:
                    removal.moving = f"{MOVING}bundle {receiver.name}"
            elif not (has_opted_out(removal.live) or "deletionTimestamp" in removal.live):
                await self._hold_owned(removal, removal.live)

    async def _hold_owned(self, removal: RemovalStep, live: Json) -> None:
        run, ref, is_named = self._run, removal.ref, removal.group == BEFORE_APPLYING
        action, _ = decide_removal(removal.entry, live, run.bundle_id, removal.release_reason)
        if action is Action.FORGET:
            return
        receivers = await self._read_receivers()
        declaring = receivers.of(ref)
        # An owner that shares the object already has nothing to take.
        waiting = (id_ for id_, each in declaring.items() if each.policy != "ignore")
        if receiver := next((id_ for id_ in waiting if not id_.has_owner_label(live)), None):
            if is_named:
                problem = f"cannot be pruned first, because bundle {receiver.name} declares it"
                raise InputError(f"{ref} {problem}")
            removal.receiver, removal.moving = receiver.name, f"{MOVING}bundle {receiver.name}"
        elif removal.is_shared or removal.entry.policy == "ignore":
            return
        elif declaring:
            removal.release_reason = f"bundle {next(iter(declaring)).name} declares it as ignored"
        elif action is Action.DELETE and (user := receivers.user_of(ref, self._snapshot)):
            removal.needed = f"it holds objects of bundle {user.name}"
        elif not (is_named or self._is_undone(removal)):
            removal.moving = self._why_unknown(receivers)

    def _is_undone(self, removal: RemovalStep) -> bool:
        """Whether a rollback undoes a revision that declared it, so that it is not moving."""
        rollback, entry = self._run.rendered.rollback, removal.entry
        revision = entry.revision or self._snapshot.inventory.revision
        return rollback is not None and (not entry.undeclared or revision == rollback.undone)

    def _why_unknown(self, receivers: _Receivers) -> str:
        """Say why any object may be moving, if this run cannot tell which ones are."""
        run, project = self._run, self._siblings.project
        if not run.verb.removes and stays_in_project(run.request, self._snapshot.inventory):
            name = run.bundle_id.name
            advice = Suggestion(
                f"To prune, apply the project with --only {name}. To leave it, pass --take-over"
            )
            run.report.warn(
                f"bundle {name} belongs to project {project}, whose other bundles may declare what "
                f"it no longer does, so nothing is pruned. {advice.cli}"
            )
            return f"{MAY_BE_MOVING}another bundle of project {project}"
        for name, error in receivers.unknown.items():
            cause = _first_line(error)
            run.report.warn(f"nothing is pruned, because bundle {name} cannot be rendered: {cause}")
        names = join_first(list(receivers.unknown)) if receivers.unknown else ""
        return names and f"{MAY_BE_MOVING}bundle {names}, which cannot be rendered"

    async def _hold_expired(self, removal: RemovalStep) -> None:
        """Only its entry shows that a Job has run and expired, so it waits for the receiver."""
        if removal.entry.hook or not removal.entry.outcome:
            return
        receivers = await self._read_receivers()
        if receiver := next(iter(receivers.of(removal.ref)), None):
            inventory, removal.receiver = await self._siblings.read(receiver), receiver.name
            if not (inventory and removal.ref in inventory.entries):
                removal.moving = f"{MOVING}bundle {receiver.name}"
        elif not self._is_undone(removal):
            removal.moving = self._why_unknown(receivers)

    async def _new_owner(self, live: Json) -> BundleId | None:
        for owner in other_bundles_of(live, self._run.bundle_id):
            if await self._siblings.read(owner):
                return owner
        return None

    async def _read_receivers(self) -> _Receivers:
        self._receivers = self._receivers or await _Receivers.read(self._run, self._siblings)
        return self._receivers


def _first_line(error: FlotilError) -> str:
    return error.message.partition("\n")[0]
