"""The planner's result, which the executor carries out."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

from msgspec.structs import replace

from flotil.engine.apply.steps import ApplyStep
from flotil.engine.context import RunContext
from flotil.engine.hooks.planner import HookPlan
from flotil.engine.inventory.entries import InventoryEntry
from flotil.engine.model.errors import BundleError
from flotil.engine.model.plan import Action, Plan
from flotil.engine.prune.removals import RemovalStep
from flotil.engine.snapshot import ClusterSnapshot
from flotil.manifests import ObjectRef


@dataclass(slots=True)
class ChangeSet:
    """Every step of a run, with the state that it was planned from. `Plan` is its public form."""

    run: RunContext
    snapshot: ClusterSnapshot
    steps: dict[ObjectRef, ApplyStep]
    removals: list[RemovalStep]
    in_use: dict[ObjectRef, str]
    """The Namespaces and CRDs that must not be deleted, each with the reason."""
    ignored: Collection[ObjectRef]
    refusals: list[BundleError]
    """Errors that stop the whole run before its first write."""
    hooks: HookPlan
    hands_over: bool = False
    """Whether this is a destroy that leaves running objects to another bundle of the project."""
    reviewed: Plan | None = None
    """The plan that the request's `review` accepted, which saves masking it a second time."""

    @property
    def writes(self) -> bool:
        """Whether the run creates, changes, deletes or releases any object."""
        steps = itertools.chain(self.steps.values(), self.hooks.all_steps)
        return any(step.writes for step in steps) or any(
            removal.action in (Action.DELETE, Action.RELEASE) for removal in self.removals
        )

    @property
    def awaits_handover(self) -> bool:
        """Whether another bundle has yet to take an object, and may need its stored state."""
        return any(removal.moving for removal in self.removals)

    @property
    def deletion_policy(self) -> str | None:
        """The policy to store for `destroy --name`. A controller reads its Bundle's instead."""
        orphans = self.run.spec.deletion_policy == "orphan"
        orphans |= bool(self.run.rendered.rollback) and self.snapshot.inventory.orphans
        return "orphan" if orphans and not self.run.request.driver.is_controller else None

    def idle_hook_entry(self, ref: ObjectRef) -> InventoryEntry | None:
        """Return the entry that a declared hook's object has until this run touches it."""
        entry = self.snapshot.entries.get(ref)
        # An object that is only claimed in a handover has no manifest.
        desired = next((each for each in self.hooks.declared if each.ref == ref), None)
        if entry is None or desired is None or self.run.verb.removes:
            return entry
        outcome = "" if self.hooks.pending_hooks.operation_due else entry.outcome
        policy = desired.settings.recorded_policy
        return replace(entry, hook=True, undeclared=False, outcome=outcome, policy=policy)
