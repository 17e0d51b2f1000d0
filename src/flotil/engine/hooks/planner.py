"""Decide which Helm and Argo CD hooks a run must execute, and what would block them.

Hooks run when the manifests have changed, never for drift alone. The write that takes the lock
records them as pending in the inventory's header, and only a successful run clears that. Until then
the header also lists the hooks that have run, so that the next apply can resume.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from msgspec import structs

from flotil.engine.apply.dependencies import DEPENDS_ON
from flotil.engine.apply.desired import DesiredObject
from flotil.engine.apply.dry_run import apply_error, make_creation
from flotil.engine.apply.steps import ApplyStep, assess_ownership, ownership_error
from flotil.engine.context import RunContext
from flotil.engine.hooks import resume
from flotil.engine.hooks.annotations import (
    DELETE,
    INSTALL,
    ROLLBACK,
    UPGRADE,
    Hook,
    HookDeletePolicy,
    HookPhase,
    HookRun,
    has_hook_annotation,
    without_invalid_annotations,
)
from flotil.engine.hooks.changes import has_changed, is_installed, upgrade_hooks
from flotil.engine.hooks.releases import releases_after_rollback, releases_to_store
from flotil.engine.hooks.store import HookStore, PendingHooks, generated_to_store
from flotil.engine.inventory.record import ReleaseRecord
from flotil.engine.model.errors import ApplyError, InventoryError, ObjectError, OwnershipError
from flotil.engine.model.plan import Action, Change
from flotil.engine.observe import Observed, observe_desired
from flotil.engine.ownership.managed_fields import digest
from flotil.engine.ownership.object_policy import POLICY, REPLACE, RETAIN, protection
from flotil.engine.ownership.rules import Ownership, describe_owner
from flotil.engine.prune.decision import DeletePolicy
from flotil.engine.request import Verb
from flotil.engine.snapshot import ClusterSnapshot
from flotil.errors import InputError, RunOption
from flotil.kube import ApiError
from flotil.manifests import Json, Manifest, ObjectRef, Origin, annotations_of, kinds
from flotil.spec.annotations import DECRYPT, PREFIX


@dataclass(frozen=True, slots=True)
class HookStep:
    """One hook in one phase. `event` is Helm's or Argo CD's name for that phase."""

    phase: HookPhase
    event: str
    hook: Hook
    step: ApplyStep
    finished: bool = False
    """Set if it succeeded in the unfinished apply that this one resumes, so it does not run."""

    @property
    def ref(self) -> ObjectRef:
        return self.step.ref


@dataclass(slots=True, kw_only=True)
class HookPlan:
    """The hooks of one run. `pending_hooks` and `hook_store` are stored before the first write."""

    pending_hooks: PendingHooks
    hook_store: HookStore
    releases: dict[str, ReleaseRecord] = field(default_factory=dict)
    owed: dict[str, str] = field(default_factory=dict)
    """The operation that this run carries out for each Helm release, if any."""
    declared: Sequence[DesiredObject] = ()
    steps: list[HookStep] = field(default_factory=list)
    claims: list[ApplyStep] = field(default_factory=list)
    """The objects to adopt, which were left by earlier runs of hooks that are not due now."""

    @property
    def all_steps(self) -> list[ApplyStep]:
        return [*self.claims, *(item.step for item in self.steps)]

    def during(self, phase: HookPhase) -> list[HookStep]:
        return [item for item in self.steps if item.phase is phase]

    def forget(self) -> None:
        """Drop the stored delete hooks, so that no later run executes them."""
        self.pending_hooks = replace(self.pending_hooks, destroyed="all")
        stored = self.hook_store
        self.hook_store = HookStore(
            generated=stored.generated, releases=stored.releases, inputs=stored.inputs
        )

    def operation_for(self, desired: DesiredObject) -> str:
        """Return the operation whose hooks an apply runs. A chart's hooks go by its release."""
        return self.owed.get(desired.origin.release, self.pending_hooks.operation_due)

    def owe_upgrade(self) -> None:
        """Make the next apply an upgrade at least, because a destroy is about to delete objects."""
        due = self.pending_hooks.operation_due or UPGRADE
        self.pending_hooks = replace(self.pending_hooks, operation_due=due)
        self.releases = {
            key: structs.replace(each, upgrade=each.owed != INSTALL, owed=each.owed or UPGRADE)
            for key, each in self.releases.items()
        }

    def record(self, item: HookStep, pending_uid: str) -> None:
        """Record that a hook has started with this UID or, if that is empty, has succeeded."""
        if item.phase is HookPhase.FAIL:
            # A SyncFail hook may undo the other Argo CD hooks, as by ending a maintenance mode.
            undone = {each.ref for each in self.steps if each.hook.argo}
            undone = {ref for ref in undone if ref.group_kind in kinds.RUN_ONCE}
            ran = [each for each in self.pending_hooks.ran if each.ref not in undone]
        else:
            new = HookRun(item.phase.name, item.ref, item.step.desired.digest, pending_uid)
            ran = [each for each in self.pending_hooks.ran if each[:2] != new[:2]] + [new]
        self.pending_hooks = replace(self.pending_hooks, ran=tuple(ran))

    def clear_pending(self) -> None:
        """Record that the apply has succeeded, so that no hook is pending."""
        self.pending_hooks = replace(self.pending_hooks, operation_due="", attempt="", ran=())
        self.hook_store = replace(self.hook_store, attempt=[])
        self.releases = {
            key: structs.replace(each, owed="")
            for key, each in self.releases.items()
            if key in self.owed
        }

    def changes(self) -> list[Change]:
        """Return one change for each object, even if it runs in several phases."""
        by_ref: dict[ObjectRef, list[HookStep]] = {}
        for item in sorted(self.steps, key=lambda item: item.finished):
            by_ref.setdefault(item.ref, []).append(item)
        changes = [step.change() for step in self.claims]
        for first, *rest in by_ref.values():
            change = first.step.change()
            notes = [f"{' and '.join(item.event for item in (first, *rest))} hook", change.reason]
            if first.phase is HookPhase.FAIL:
                notes[1] = "it runs only if the apply fails"
                change = replace(change, action=Action.SKIP, fields=())
            changes.append(replace(change, reason="; ".join(filter(None, notes))))
        return changes


def stored_delete_hooks(run: RunContext, snapshot: ClusterSnapshot) -> list[Manifest]:
    """Return the manifests of the delete hooks that a destroy must run."""
    pending = PendingHooks.of(snapshot.inventory)
    skips_hooks = run.verb is Verb.RELEASE or run.options.no_hooks
    if skips_hooks or not pending.is_recorded or pending.destroyed == "all":
        return []
    if pending.delete_hooks and not snapshot.hooks.manifests:
        raise InventoryError(
            run.cluster,
            f"the delete hooks of bundle {run.bundle_id} are missing from the inventory's Secret",
            remedy=RunOption.NO_HOOKS.suggest("Apply the manifests once more, or {use}."),
        )
    if snapshot.hooks.manifests and _releases_any(run, snapshot):
        run.report.warn("delete hooks are not run, since they could harm the objects that stay")
        return []
    return [
        Manifest(without_invalid_annotations(body), Origin(source))
        for source, body in snapshot.hooks.manifests
    ]


def _releases_any(run: RunContext, snapshot: ClusterSnapshot) -> bool:
    return any(run.releases(entry) for entry in snapshot.entries.values() if not entry.hook)


async def plan_hooks(
    run: RunContext,
    snapshot: ClusterSnapshot,
    declared: list[DesiredObject],
    steps: Mapping[ObjectRef, ApplyStep],
    policy: DeletePolicy,
) -> HookPlan:
    """Plan the `declared` hooks. `steps` are the finished plans of the ordinary objects."""
    options, pending = run.options, PendingHooks.of(snapshot.inventory)
    if run.verb.removes:
        is_whole = options.only is None
        pending = replace(pending, attempt="", ran=()) if is_whole else pending
        plan = HookPlan(pending_hooks=pending, hook_store=snapshot.hooks, declared=declared)
        plan.releases = snapshot.inventory.releases
        # If this run is interrupted, a later one must not run hooks on the objects it released.
        releases = run.verb is Verb.RELEASE or _releases_any(run, snapshot)
        if not pending.is_recorded or (is_whole and releases):
            plan.forget()
    else:
        for desired in () if run.rendered.rollback else declared:
            _check_annotations(desired)
        writes = any(step.writes for step in steps.values())
        is_first = not (pending.is_recorded or is_installed(run, snapshot, steps))
        records, private = releases_to_store(
            run.rendered.releases, snapshot, writes=writes, is_first=is_first
        )
        if run.rendered.rollback:
            records = releases_after_rollback(run.rendered.releases, snapshot, records)
        plan = await _plan_pending_hooks(run, snapshot, declared, steps, pending, records)
        generated = generated_to_store(run, snapshot.hooks, writes=writes)
        plan.hook_store = replace(
            plan.hook_store, generated=generated, releases=private.releases, inputs=private.inputs
        )
    is_due = run.verb.removes or plan.pending_hooks.operation_due
    if declared and (is_due or options.adopt or run.previous_owners or run.givers):
        await _add_steps(run, snapshot, plan, steps, policy)
    return plan


def _check_annotations(desired: DesiredObject) -> None:
    """Reject the annotations that would be silently ignored on a hook."""
    assert desired.hook is not None
    annotations = annotations_of(desired.body["metadata"])
    early = product((INSTALL, UPGRADE), (HookPhase.PRE, HookPhase.SYNC))
    if annotations.get(DEPENDS_ON) and any(event in desired.hook.events for event in early):
        raise InputError(
            f"{desired.origin}: the hook {desired.ref} would not wait for what {DEPENDS_ON} names",
            remedy="Remove the annotation, and order the hook by its weight or its sync wave.",
        )
    honoured = {POLICY, RETAIN, DECRYPT, *([REPLACE] if _is_recreated(desired) else [])}
    for key in annotations:
        if key.startswith(PREFIX) and key not in honoured:
            message = f"{desired.origin}: {desired.ref} is a hook, on which {key} has no effect"
            raise InputError(message, remedy="Remove the annotation.")


def _is_recreated(desired: DesiredObject) -> bool:
    """Whether the hook's object is replaced each time that the hook runs."""
    cleanup = desired.hook.cleanup if desired.hook else ()
    return desired.ref.group_kind in kinds.RUN_ONCE or HookDeletePolicy.BEFORE_CREATION in cleanup


async def _plan_pending_hooks(
    run: RunContext,
    snapshot: ClusterSnapshot,
    declared: list[DesiredObject],
    steps: Mapping[ObjectRef, ApplyStep],
    pending: PendingHooks,
    releases: dict[str, ReleaseRecord],
) -> HookPlan:
    """Decide which operation an apply is, if any, and what it must store."""
    everything = [*declared, *(step.desired for step in steps.values())]
    on_delete = [(str(d.origin), _to_store(d, snapshot.hooks)) for d in everything if _on_delete(d)]
    keys = (each.id.key for each in run.rendered.releases)
    owed = {key: releases[key].owed if key in releases else "" for key in keys}
    plan = HookPlan(
        pending_hooks=PendingHooks(), hook_store=HookStore(), releases=releases, owed=owed
    )
    if not (declared or on_delete):
        return plan
    upgrades, secret = upgrade_hooks(declared)
    hook_store = HookStore(manifests=on_delete, digests=sorted(map(resume.private_digest, secret)))

    operation_due = pending.operation_due
    attempt = digest(sorted(each.digest for each in everything))
    if run.rendered.rollback:
        if (operation_due, pending.attempt) != (ROLLBACK, attempt):
            pending = replace(pending, ran=())
        if operation_due or any(owed.values()) or await has_changed(run, snapshot, declared, steps):
            operation_due = ROLLBACK
    elif operation_due == ROLLBACK:  # An apply takes the place of an unfinished rollback.
        operation_due, pending = UPGRADE, replace(pending, ran=())
    elif not operation_due and not pending.is_recorded and not is_installed(run, snapshot, steps):
        operation_due = INSTALL
    elif not operation_due and (
        any(owed.values()) or await has_changed(run, snapshot, declared, steps)
    ):
        operation_due = UPGRADE
    elif operation_due == INSTALL and not pending.attempt:
        pending = replace(pending, ran=resume.inferred_runs(declared, snapshot.entries))
    digests = tuple(sorted(desired.digest for desired in upgrades))
    pending = replace(
        pending, operation_due=operation_due, digests=digests, destroyed="", is_recorded=True
    )
    plan = replace(plan, pending_hooks=pending, hook_store=hook_store, declared=declared)
    if operation_due:
        due = [d for d in declared if d.hook and d.hook.runs_on(plan.operation_for(d))]
        private = sorted(resume.private_digest(each) for each in due if each.has_secrets)
        plan.pending_hooks = replace(pending, attempt=attempt)
        plan.hook_store = replace(hook_store, attempt=private)
    return plan


def _on_delete(desired: DesiredObject) -> bool:
    """A demoted hook still runs on destroy, unless it is shared or has a `patchBeforeDelete`."""
    hook, settings = desired.hook or desired.demoted_hook, desired.settings
    return bool(hook and hook.runs_on(DELETE)) and not (settings.shared or settings.before_delete)


def _to_store(desired: DesiredObject, stored: HookStore) -> Json:
    """Keep the stored delete hook if it differs only in the values that its chart generates."""
    if desired.origin.generated:
        wanted = resume.without_generated(desired, desired.body)
        for _, body in stored.manifests:
            if resume.without_generated(desired, body) == wanted:
                return body
    return desired.body


def _makes_way(hook: DesiredObject, phase: HookPhase, ordinary: ApplyStep) -> bool:
    """Whether a hook runs although an ordinary object has its name, which is then applied over it.

    A later hook would find that object, and so would an earlier one that has the same content.
    """
    if phase is not HookPhase.PRE or ordinary.blocked or ordinary.ownership is not Ownership.OURS:
        return False
    is_alike = {**hook.body, "metadata": 0} == {**ordinary.desired.body, "metadata": 0}
    if hook.ref.group_kind in kinds.RUN_ONCE:
        ordinary.live = None
        make_creation(ordinary, None)
    elif not (ordinary.writes or is_alike):
        ordinary.action, ordinary.reason = Action.UPDATE, "a hook of its name is written first"
    return ordinary.writes


async def _add_steps(
    run: RunContext,
    snapshot: ClusterSnapshot,
    plan: HookPlan,
    steps: Mapping[ObjectRef, ApplyStep],
    policy: DeletePolicy,
) -> None:
    def event_of(desired: DesiredObject, phase: HookPhase) -> str:
        assert desired.hook is not None
        operation = DELETE if run.verb.removes else plan.operation_for(desired)
        return "" if run.options.no_hooks else desired.hook.events.get((operation, phase), "")

    by_ref = {desired.ref: desired for desired in plan.declared}
    observed = await observe_desired(run, snapshot, by_ref)
    stored, ran = PendingHooks.of(snapshot.inventory), list[HookRun]()
    for phase in HookPhase:
        if phase is HookPhase.PRE and plan.pending_hooks.destroyed:
            continue  # An earlier destroy ran these hooks, and may have deleted what they need.
        due = [d for d in plan.declared if event_of(d, phase)]
        finished = await resume.finished_hooks(
            run,
            phase,
            due,
            plan.pending_hooks.ran,
            observed,
            revised=stored.attempt != plan.pending_hooks.attempt,
            secret_digests=snapshot.hooks.attempt,
        )
        ran += finished.values()
        found = []
        for desired in due:
            assert desired.hook is not None
            if desired.ref in finished:
                step = ApplyStep(desired, Action.SKIP, reason="it succeeded in the last apply")
            elif desired.ref in steps and not _makes_way(desired, phase, steps[desired.ref]):
                continue
            else:
                step = await _plan_step(run, snapshot, desired, observed, policy)
            # A stored hook may hold decrypted values that a destroy does not know to mask.
            if run.verb.removes or desired.has_digest(*stored.digests):
                step.fields = ()
            event = event_of(desired, phase)
            found.append(HookStep(phase, event, desired.hook, step, desired.ref in finished))
        plan.steps += sorted(found, key=lambda item: item.hook.order(item.ref))
    if plan.pending_hooks.operation_due and not (run.verb.removes or run.options.no_hooks):
        plan.pending_hooks = replace(plan.pending_hooks, ran=tuple(ran))
    running = {item.ref for item in plan.steps} | steps.keys()
    for ref, desired in by_ref.items():
        live = observed.get(ref)
        if isinstance(live, dict) and ref not in running and "deletionTimestamp" not in live:
            step, entry = ApplyStep(desired, Action.ADOPT), snapshot.entries.get(ref)
            assess_ownership(run, step, live, entry, {})
            lost = step.ownership is Ownership.OURS and entry is None
            if has_hook_annotation(live) and (step.action is Action.ADOPT or lost):
                step.action, step.reason = Action.ADOPT, "a hook's object from an earlier run"
                plan.claims.append(step)


async def _plan_step(
    run: RunContext,
    snapshot: ClusterSnapshot,
    desired: DesiredObject,
    observed: Observed,
    policy: DeletePolicy,
) -> ApplyStep:
    step, live = ApplyStep(desired, Action.CREATE), observed.get(desired.ref)
    make_creation(step, None)
    if desired.resource is None:
        detail = f"the API {desired.body['apiVersion']} is unavailable ({desired.origin})"
        step.block(ApplyError(run.cluster, step.ref, detail, retryable=True))
    elif isinstance(live, ApiError):
        step.block(apply_error(run, step, live))
    elif live is not None:
        try:
            assess_ownership(run, step, live, snapshot.entries.get(step.ref), {})
            await resolve_existing_object(run, step, policy)
        except ObjectError as error:
            step.block(error)
            step.action, step.reason, step.fields = Action.SKIP, "", ()
    return step


async def resolve_existing_object(run: RunContext, step: ApplyStep, policy: DeletePolicy) -> None:
    """Decide what happens to an existing object with the hook's name. Raises ObjectError."""
    desired, live = step.desired, step.live
    assert live is not None
    if step.ownership is Ownership.FOREIGN:
        error = ownership_error(run, step)
        if run.verb.removes:
            error.remedy = RunOption.NO_HOOKS.suggest("Delete it, or {use}.")
        raise error
    if step.action is Action.SKIP:
        return
    adopting, runs_once = step.action is Action.ADOPT, step.ref.group_kind in kinds.RUN_ONCE
    if "deletionTimestamp" in live:
        step.action, step.awaits_deletion = Action.CREATE, True
    elif adopting and not has_hook_annotation(live):
        # With the hook's annotations on it, a later run would take it for a hook's and delete it.
        owner = describe_owner(live, run.bundle_id)
        detail = f"{owner}, and is not a hook, so a hook may not replace it"
        remedy = "Delete it, or adopt it with a manifest that has no hook annotation."
        raise OwnershipError(run.cluster, step.ref, detail, remedy=remedy)
    elif step.is_read_only:
        step.reason, step.fields = "it is not recreated, because its policy is immutable", ()
    elif _is_recreated(desired):
        obstacle = await why_hook_is_kept(run, desired, live, policy)
        if obstacle is None:
            step.action = Action.REPLACE
            step.reason = f"the one there now is adopted {step.reason}" if adopting else ""
        elif runs_once:
            detail = f"the hook cannot run again, because {obstacle}"
            advice = RunOption.NO_HOOKS.suggest("Delete it by hand, or {use}.")
            raise ApplyError(run.cluster, step.ref, detail, remedy=advice)
        else:
            step.reason = f"it is not recreated, because {obstacle}"


async def why_hook_is_kept(
    run: RunContext, desired: DesiredObject, live: Json, policy: DeletePolicy
) -> str | None:
    """Say why a hook's object, which the bundle owns or is adopting, must not be deleted."""
    assert desired.resource is not None
    if protected := protection(live):
        return f"it is marked {protected}"
    if desired.settings.protected:
        return "its manifest or a rule protects it"
    if desired.settings.policy == "immutable":
        return "its policy is immutable"
    if not (run.bundle_id.has_owner_label(live) or has_hook_annotation(live)):
        return "the object of that name is not a hook"
    return (await policy.gate().judge(desired.ref, desired.resource, live)).refusal or None
