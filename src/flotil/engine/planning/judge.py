"""Decide the fate of objects that are to go.

Planning and pruning walk the same waves through the same judge, so what a preview keeps, a run
keeps. The run asks again because the cluster may have changed since.
"""

from collections.abc import Container, Iterable, Mapping

from flotil.engine.model.changes import Action
from flotil.engine.planning.contents import CONTAINERS, Inspector, Occupant, UnknownError, is_data
from flotil.engine.planning.removals import Removal, holders_of
from flotil.engine.rules import kinds
from flotil.engine.rules.entries import Entry
from flotil.engine.rules.marks import BundleId, owners_of
from flotil.engine.rules.ownership import why_not_deletable
from flotil.engine.rules.policy import DELETABLE, protection
from flotil.engine.runtime.run import Run
from flotil.kube import Resource
from flotil.manifests import Json, ObjectRef

_OVERRIDE = "--delete-data deletes it"
_BUDGET_FLOOR = 10


def decide(entry: Entry, live: Json | None, me: BundleId, let_go: str = "") -> tuple[Action, str]:
    """What follows from a listed object's entry and metadata alone."""
    if live is None:
        return Action.FORGET, "it is already gone"
    others = owners_of(live)
    mine = others.pop(me.key, None)
    if mine and mine.wants and others:
        return Action.RELEASE, f"it stays with {' and '.join(map(str, others.values()))}"
    if mine and let_go:
        return Action.RELEASE, let_go
    if reason := why_not_deletable(live, entry, me):
        return Action.FORGET, reason
    if protected := protection(live):
        return Action.RELEASE, f"it is marked {protected}"
    if let_go or entry.policy not in DELETABLE:
        return Action.RELEASE, let_go or f"its policy is {entry.policy}"
    return Action.DELETE, ""


def decide_beyond(entry: Entry, live: Json | None) -> tuple[Action, str]:
    """The same for an object that a deletion group found."""
    if live is None or live["uid"] != entry.uid:
        return Action.FORGET, "it is already gone"
    # Only its own bundle knows its hooks, and what else depends on it.
    if owners := owners_of(live):
        return Action.KEEP, f"it belongs to {' and '.join(map(str, owners.values()))}"
    if protected := protection(live):
        return Action.KEEP, f"it is marked {protected}"
    return Action.DELETE, ""


def over_budget(deletions: int, existing: int) -> bool:
    return deletions > _BUDGET_FLOOR and deletions * 2 > existing


class Judge:
    """Remembers, from wave to wave, what is going and what the objects that stay still need."""

    def __init__(
        self, run: Run, in_use: Mapping[ObjectRef, str], ignored: Container[ObjectRef] = ()
    ) -> None:
        self._run = run
        self._ignored = ignored
        self._held = {(run.cluster, ref): reason for ref, reason in in_use.items()}
        self._going: set[str] = set()
        self._leaving: set[tuple[str, str]] = set()
        self._inspectors: dict[Run, Inspector] = {}

    def look_again(self) -> None:
        self._inspectors.clear()

    def foresee(self, removals: Iterable[Removal]) -> None:
        """A deletion group may put a Namespace or CRD ahead of an object that is to outlive us."""
        for removal in removals:
            if removal.beyond:
                continue
            if (
                decide(removal.entry, removal.live, self._run.me, removal.let_go)[0]
                is Action.RELEASE
            ):
                self._hold_holders(removal)

    def _hold_holders(self, removal: Removal) -> None:
        for holder in holders_of(removal.entry):
            reason = f"it holds {removal.ref}, which stays"
            self._held.setdefault((removal.site.cluster, holder), reason)

    async def judge(self, removal: Removal) -> None:
        entry, live, me = removal.entry, removal.live, self._run.me
        if removal.beyond:
            removal.action, removal.reason = decide_beyond(entry, live)
        else:
            removal.action, removal.reason = decide(entry, live, me, removal.let_go)
        reason = None
        if removal.action is Action.DELETE:
            reason = await self._why_kept(removal)
        elif removal.action is Action.RELEASE and self.is_shared(removal) and not removal.let_go:
            # If we left while we still need it, the last owner would be free to delete it.
            reason = self._held.get((removal.site.cluster, removal.ref))
        if reason:
            removal.action, removal.reason = Action.KEEP, reason

    def is_shared(self, removal: Removal) -> bool:
        return len(owners_of(removal.live or {})) > 1

    def note(self, removal: Removal) -> None:
        """Take a verdict into account for later waves."""
        ref, cluster = removal.ref, removal.site.cluster

        def hold(other: ObjectRef, reason: str) -> None:
            self._held.setdefault((cluster, other), reason)

        if removal.action is Action.DELETE and removal.live is not None and not removal.error:
            self._going.add(removal.live["uid"])
            if ref.group_kind == kinds.API_SERVICE:
                self._leaving.add((cluster, ref.name))
        elif removal.action in (Action.KEEP, Action.RELEASE) or removal.error:
            self._hold_holders(removal)
            if removal.action is not Action.RELEASE and not removal.beyond:
                for need in removal.entry.needs:
                    hold(need, f"{ref} stays, and needs it")
                home = kinds.namespace_ref(self._run.me.namespace)
                hold(home, f"it holds the inventory, which still lists {ref}")

    async def data_in(
        self, ref: ObjectRef, resource: Resource, live: Json, site: Run | None = None
    ) -> str | None:
        """Why deleting the object would lose data, unless the user allows that."""
        if self._run.options.delete_data:
            return None
        if is_data(ref, live):
            return f"it holds data ({_OVERRIDE})"
        try:
            claim = await self._inspector(site or self._run).data_under(ref, resource, live)
        except UnknownError as error:
            return f"it may own data, and {error} ({_OVERRIDE})"
        return claim and f"{claim} would go with it ({_OVERRIDE})"

    def _inspector(self, site: Run) -> Inspector:
        if site not in self._inspectors:
            self._inspectors[site] = Inspector(site, self._going, self._leaving)
        return self._inspectors[site]

    async def _why_kept(self, removal: Removal) -> str | None:
        ref, live, site = removal.ref, removal.live, removal.site
        assert live is not None
        assert removal.resource is not None
        # It is too late to keep it, but clearing its finalizers could still lose data.
        if "deletionTimestamp" in live and not removal.force:
            return None
        if reason := self._held.get((site.cluster, ref)):
            return reason
        if reason := await self.data_in(ref, removal.resource, live, site):
            return reason
        if ref.group_kind not in CONTAINERS:
            return None
        allowed = self._run.options.delete_data
        unknown = ""
        try:
            found = await self._inspector(site).occupants(ref)
        except UnknownError as error:
            unknown = f"its contents are unknown, as {error}"
            if not allowed:
                return f"{unknown} ({_OVERRIDE})"
            # What can be read is still protected, and still counts toward the budget.
            found = await self._inspector(site).occupants(ref, partly=True)
        for item in found:
            if protected := protection(item.meta):
                return f"it holds {item.ref}, which is marked {protected}"
            if site is self._run and item.ref in self._ignored:
                return f"it holds {item.ref}, whose policy is ignore"
        if found and not allowed:
            return f"it holds {_summary(found)} ({_OVERRIDE})"
        removal.reason = f"{_summary(found)} will go with it" if found else unknown
        removal.takes_along = sum(not is_data(*item) for item in found)
        return None


def _summary(found: list[Occupant]) -> str:
    text = str(found[0].ref) + (f" and {len(found) - 1} more" if len(found) > 1 else "")
    bundles = sorted({str(mark) for item in found for mark in owners_of(item.meta).values()})
    return f"{text} (of {' and '.join(bundles)})" if bundles else text
