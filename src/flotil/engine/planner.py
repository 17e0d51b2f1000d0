"""Work out everything that a run will do, without writing."""

from dataclasses import dataclass

from msgspec.structs import replace

from flotil.engine import kinds
from flotil.engine.changes import Action, Plan
from flotil.engine.compare import Comparer, apply_error, creation_fields
from flotil.engine.entries import Entries, Entry
from flotil.engine.errors import (
    ApplyError,
    BundleError,
    DeleteError,
    InventoryError,
    MassDeleteError,
    ObjectError,
    OwnershipError,
    PruneError,
)
from flotil.engine.judge import Judge, over_budget, removal_waves
from flotil.engine.observe import Observed, observe
from flotil.engine.ownership import describe_owner
from flotil.engine.retention import Autoscalers
from flotil.engine.run import Run
from flotil.engine.scene import Scene
from flotil.engine.steps import (
    Removal,
    Standing,
    Step,
    entry_for,
    has_expired,
    is_untouched,
    standing,
)
from flotil.engine.targets import Target, fit
from flotil.engine.tasks import each
from flotil.kube import ApiError, Resource
from flotil.manifests import Manifest, ObjectRef

_ORDER = {action: index for index, action in enumerate(Action)}


@dataclass(slots=True)
class Work:
    """A plan with all that is needed to execute it. Any refusal stops it before a write."""

    scene: Scene
    steps: dict[ObjectRef, Step]
    removals: list[Removal]
    in_use: dict[ObjectRef, str]
    refusals: list[BundleError]

    @property
    def writes(self) -> bool:
        return any(step.writes for step in self.steps.values()) or any(
            removal.action in (Action.DELETE, Action.RELEASE) for removal in self.removals
        )

    def intent(self, run: Run) -> Entries:
        """The inventory to store before the first write: all that was, and all that may be."""
        entries = dict(self.scene.entries)
        for ref, step in self.steps.items():
            old = entries.get(ref)
            if step.writes:
                entries[ref] = entry_for(step, old, run.me, None)
            elif step.live is not None and not step.blocked:
                entries[ref] = entry_for(step, old, run.me, step.live)
            elif old is not None:
                entries[ref] = replace(old, undeclared=False)
        for removal in self.removals:
            if removal.action is Action.FORGET:
                del entries[removal.ref]
            else:
                entries[removal.ref] = replace(removal.entry, undeclared=True)
        return entries

    def plan(self, run: Run) -> Plan:
        items: list[Removal | Step] = [*self.removals, *self.steps.values()]
        errors = [item.error for item in items if item.error and item.error not in self.refusals]
        changes = sorted((item.change() for item in items), key=lambda c: _ORDER[c.action])
        return Plan(
            cluster=run.cluster,
            bundle=run.me.name,
            namespace=run.me.namespace,
            changes=tuple(changes),
            errors=(*self.refusals, *errors),
            warnings=tuple(run.report.warnings),
        )


async def make_work(
    run: Run, scene: Scene, manifests: list[Manifest], *, check_creations: bool
) -> Work:
    """`check_creations` dry-runs new objects too, which only a preview gains by."""
    targets = fit(manifests, run.me, scene.discovery, scene.entries)
    return await _Planner(run, scene, targets).work(check_creations)


def ownership_error(run: Run, step: Step) -> OwnershipError:
    assert step.live is not None
    return OwnershipError(
        run.cluster,
        step.ref,
        describe_owner(step.live, run.me),
        remedy="Remove it from these manifests, rename it, or delete it through its owner.",
    )


def removal_error(run: Run, ref: ObjectRef, detail: str, *, retryable: bool) -> ObjectError:
    kind = DeleteError if run.options.destroy else PruneError
    remedy = "It stays in the inventory, and the next run tries again."
    return kind(run.cluster, ref, detail, remedy=remedy, retryable=retryable)


class _Planner:
    def __init__(self, run: Run, scene: Scene, targets: dict[ObjectRef, Target]) -> None:
        self._run = run
        self._scene = scene
        self._targets = targets
        self._served: dict[ObjectRef, Resource] = {}
        self._observed: Observed = {}
        self._steps: dict[ObjectRef, Step] = {}

    async def work(self, check_creations: bool) -> Work:
        run = self._run
        for target in self._targets.values():
            if target.is_secret:
                run.redactor.learn(target.body)
        self._served, self._observed = await observe(run, self._scene, self._targets)
        # An object's fate depends on its Namespace's and its CRD's.
        for target in sorted(self._targets.values(), key=lambda t: bool(t.needs.holders)):
            self._steps[target.ref] = self._first_look(target)
        in_use = self._in_use()
        await self._compare(Judge(run, in_use), check_creations)
        removals = await self._removals(Judge(run, in_use))
        steps = {ref: self._steps[ref] for ref in self._targets}
        return Work(self._scene, steps, removals, in_use, self._refusals(removals))

    def _first_look(self, target: Target) -> Step:
        """Settle what metadata can. What is left as an update is still to be compared."""
        run, ref = self._run, target.ref
        entry, live = self._scene.entries.get(ref), self._observed.get(ref)
        step = Step(target, Action.UPDATE if entry else Action.CREATE)
        if target.resource is None:
            detail = f"the API {target.body['apiVersion']} is unavailable ({target.origin})"
            step.block(ApplyError(run.cluster, ref, detail, retryable=True))
        elif isinstance(live, ApiError):
            step.block(apply_error(run, step, live))
        elif live is None and has_expired(target, entry):
            step.action, step.reason = Action.UNCHANGED, "it has run, and expired"
        elif live is None:
            step.action, step.fields = Action.CREATE, creation_fields(step)
        else:
            step.live = live
            self._look_at_existing(step, entry)
        return step

    def _look_at_existing(self, step: Step, entry: Entry | None) -> None:
        run, target, live = self._run, step.target, step.live
        assert live is not None
        found = standing(
            step.ref, live, entry, run.me, own_namespace=owns_namespace(self._steps, step.ref)
        )
        step.action, step.borrowed = Action.UPDATE, found is Standing.BORROWED
        doomed = "deletionTimestamp" in live or any(
            self._steps[holder].action is Action.CREATE and self._steps[holder].live
            for holder in target.needs.holders
        )
        if found is Standing.FOREIGN:
            step.action = Action.CREATE
            step.block(ownership_error(run, step))
        elif doomed and has_expired(target, entry):
            step.action = Action.UNCHANGED
        elif doomed:
            step.action, step.fields, step.borrowed = Action.CREATE, creation_fields(step), False
            step.reason = "the one there now is being deleted"
        elif not target.is_secret and is_untouched(target, live, entry, run.me):
            step.action = Action.UNCHANGED

    async def _compare(self, judge: Judge, check_creations: bool) -> None:
        run, entries = self._run, self._scene.entries
        autoscalers = Autoscalers(run.client, self._targets, entries)
        comparer = Comparer(run, self._steps, autoscalers, judge)

        async def settle(step: Step) -> None:
            if step.action is Action.UPDATE:
                await comparer.compare(step, entries.get(step.ref), self._served[step.ref])
            elif check_creations and step.ref in self._served:
                await comparer.check_creation(step)

        open_steps = [step for step in self._steps.values() if step.writes]
        for definitions in (True, False):
            batch = [s for s in open_steps if (s.ref.group_kind == kinds.CRD) == definitions]
            await each(batch, settle, run.concurrency)

    def _in_use(self) -> dict[ObjectRef, str]:
        """The Namespaces and CRDs that nothing may delete while the bundle stands."""
        in_use: dict[ObjectRef, str] = {}
        for ref, target in self._targets.items():
            plural = target.resource.plural if target.resource else ""
            for holder in (kinds.namespace_ref(ref.namespace), kinds.crd_ref(ref.group, plural)):
                if holder not in in_use:
                    in_use[holder] = f"it holds {ref}, which is still declared"
        if not self._run.options.destroy:
            in_use.setdefault(kinds.namespace_ref(self._run.me.namespace), "it holds the inventory")
        return in_use

    async def _removals(self, judge: Judge) -> list[Removal]:
        run = self._run
        # One stored object can be served under two names, such as an Event.
        declared = {step.live["uid"] for step in self._steps.values() if step.live}

        async def settle(removal: Removal) -> None:
            live = self._observed.get(removal.ref)
            if isinstance(live, ApiError):
                unknown: str | None = run.redactor.error(removal.ref, live)
            else:
                removal.live = live
                unknown = await self._scene.why_unserved(run, removal.entry)
            if unknown:
                removal.error = removal_error(run, removal.ref, unknown, retryable=True)
            elif removal.live and removal.live["uid"] in declared:
                removal.action, removal.reason = Action.FORGET, "it is declared in another group"
            else:
                await judge.judge(removal)
            judge.note(removal)

        removals = [
            Removal(entry, self._served.get(ref))
            for ref, entry in self._scene.entries.items()
            if ref not in self._targets
        ]
        ordered = removal_waves(run, removals)
        for wave in ordered:
            await each(wave, settle, run.concurrency)
        return [removal for wave in ordered for removal in wave]

    def _refusals(self, removals: list[Removal]) -> list[BundleError]:
        run, options = self._run, self._run.options
        refusals: list[BundleError] = [
            step.error for step in self._steps.values() if isinstance(step.error, OwnershipError)
        ]
        if options.destroy:
            return refusals
        home = kinds.namespace_ref(run.me.namespace)
        if self._scene.homeless and home not in self._targets and not options.create_namespace:
            refusals.append(
                InventoryError(
                    run.cluster,
                    f"the namespace {home.name}, which is to hold the inventory, does not exist",
                    remedy="Declare it in the manifests, or pass --create-namespace.",
                )
            )
        deletions = sum(removal.action is Action.DELETE for removal in removals)
        existing = sum(ref in self._observed for ref in self._scene.entries)
        if over_budget(deletions, existing) and not options.allow_mass_delete:
            refusals.append(
                MassDeleteError(
                    run.cluster,
                    f"refusing to delete {deletions} of the {existing} objects of bundle {run.me}",
                    remedy="Check that the manifests are complete. If this is meant, "
                    "pass --allow-mass-delete.",
                )
            )
        return refusals


def owns_namespace(steps: dict[ObjectRef, Step], ref: ObjectRef) -> bool:
    namespace = steps.get(kinds.namespace_ref(ref.namespace))
    return namespace is not None and not (namespace.borrowed or namespace.blocked)
