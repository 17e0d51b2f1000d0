"""Decide the fate of objects that left the manifests.

Planning and pruning walk the same waves through the same judge, so what a preview keeps, a run
keeps. The run asks again because the cluster may have changed since.
"""

from collections.abc import Collection, Mapping

from flotil.engine import kinds
from flotil.engine.changes import Action
from flotil.engine.contents import Inspector, UnknownError, is_data
from flotil.engine.entries import Entry
from flotil.engine.marks import BundleId
from flotil.engine.order import Tier, waves
from flotil.engine.ownership import why_not_deletable
from flotil.engine.policy import protection
from flotil.engine.run import Run
from flotil.engine.steps import Removal
from flotil.kube import Resource
from flotil.manifests import Json, ObjectRef

CONTAINERS = (kinds.NAMESPACE, kinds.CRD)
_OVERRIDE = "--delete-data deletes it"
_BUDGET_FLOOR = 10


def decide(entry: Entry, live: Json | None, me: BundleId) -> tuple[Action, str]:
    """What follows from the entry and the object's metadata alone."""
    if live is None:
        return Action.FORGET, "it is already gone"
    if reason := why_not_deletable(live, entry, me):
        return Action.FORGET, reason
    if protected := protection(live):
        return Action.RELEASE, f"it is marked {protected}"
    if entry.policy != "manage":  # A policy from a later release protects too.
        return Action.RELEASE, f"its policy is {entry.policy}"
    return Action.DELETE, ""


def over_budget(deletions: int, existing: int) -> bool:
    return deletions > _BUDGET_FLOOR and deletions * 2 > existing


def removal_waves(run: Run, removals: Collection[Removal]) -> list[list[Removal]]:
    """The order of applying, backwards. The inventory's Namespace is a last wave of its own."""
    by_ref = {removal.ref: removal for removal in removals}
    home = by_ref.pop(kinds.namespace_ref(run.me.namespace), None)
    needs = {
        ref: (*removal.entry.needs, *holders_of(removal.entry)) for ref, removal in by_ref.items()
    }
    # Others' objects may go with a CRD now, and their operator must be there to finalize them.
    early = {ref: Tier.ADMISSION for ref in by_ref if ref.group_kind == kinds.CRD}
    ordered = waves(needs, early if run.options.delete_data else None)
    last = [[home]] if home else []
    return [[by_ref[ref] for ref in wave] for wave in reversed(ordered)] + last


def holders_of(entry: Entry) -> tuple[ObjectRef, ObjectRef]:
    return kinds.namespace_ref(entry.ref.namespace), kinds.crd_ref(entry.ref.group, entry.plural)


class Judge:
    """Remembers, from wave to wave, what is going and what the objects that stay still need."""

    def __init__(self, run: Run, in_use: Mapping[ObjectRef, str]) -> None:
        self._run = run
        self._held = dict(in_use)
        self._going: set[str] = set()
        self._leaving: set[str] = set()
        self.look_again()

    @property
    def any_going(self) -> bool:
        return bool(self._going)

    def look_again(self) -> None:
        self._inspector = Inspector(self._run, self._going, self._leaving)

    async def judge(self, removal: Removal) -> None:
        removal.action, removal.reason = decide(removal.entry, removal.live, self._run.me)
        if removal.action is Action.DELETE and (reason := await self._why_kept(removal)):
            removal.action, removal.reason = Action.KEEP, reason

    def note(self, removal: Removal) -> None:
        """Take a verdict into account for later waves."""
        ref = removal.ref
        if removal.action is Action.DELETE and removal.live is not None:
            self._going.add(removal.live["uid"])
            if ref.group_kind == kinds.API_SERVICE:
                self._leaving.add(ref.name)
        elif removal.action in (Action.KEEP, Action.RELEASE) or removal.error:
            for holder in holders_of(removal.entry):
                self._held.setdefault(holder, f"it holds {ref}, which stays")
            if removal.action is not Action.RELEASE:
                for need in removal.entry.needs:
                    self._held.setdefault(need, f"{ref} stays, and needs it")
                home = kinds.namespace_ref(self._run.me.namespace)
                self._held.setdefault(home, f"it holds the inventory, which still lists {ref}")

    async def data_in(self, ref: ObjectRef, resource: Resource, live: Json) -> str | None:
        """Why deleting the object would lose data, unless the user allows that."""
        if self._run.options.delete_data:
            return None
        if is_data(ref, live):
            return f"it holds data ({_OVERRIDE})"
        try:
            claim = await self._inspector.claim_under(ref, resource, live)
        except UnknownError as error:
            return f"it may own volume claims, and {error} ({_OVERRIDE})"
        return claim and f"{claim} would go with it ({_OVERRIDE})"

    async def _why_kept(self, removal: Removal) -> str | None:
        ref, live = removal.ref, removal.live
        assert live is not None
        assert removal.resource is not None
        if "deletionTimestamp" in live:
            return None  # Too late to keep; all that is left is to see it go.
        if ref in self._held:
            return self._held[ref]
        if reason := await self.data_in(ref, removal.resource, live):
            return reason
        if ref.group_kind not in CONTAINERS:
            return None
        allowed = self._run.options.delete_data
        try:
            occupant = await self._inspector.occupant(ref, protected_only=allowed)
        except UnknownError as error:
            return None if allowed else f"its contents are unknown, as {error} ({_OVERRIDE})"
        return occupant and f"it holds {occupant}" + ("" if allowed else f" ({_OVERRIDE})")
