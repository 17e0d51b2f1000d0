"""Work out everything that a run will do, without writing.

Objects to apply are planned here, with `apply/`. Hooks are planned in `hooks/planner.py`, what to
prune in `prune/planner.py`, and the reasons to refuse the whole plan in `refusals.py`.
"""

from collections import defaultdict
from dataclasses import replace

from flotil.engine.apply.autoscalers import Autoscalers
from flotil.engine.apply.crd_safety import data_loss_error
from flotil.engine.apply.desired import DesiredObject, resolve_manifests
from flotil.engine.apply.dry_run import DryRunner, apply_error, make_creation
from flotil.engine.apply.mutator import Mutator
from flotil.engine.apply.steps import (
    ApplyStep,
    assess_ownership,
    has_expired,
    is_unchanged,
    ownership_error,
)
from flotil.engine.changeset import ChangeSet
from flotil.engine.context import RunContext
from flotil.engine.history.records import History
from flotil.engine.hooks.planner import plan_hooks, stored_delete_hooks
from flotil.engine.inventory.stored_changes import stored_changes
from flotil.engine.masking.plans import mask_undeclared_secrets, masked_change, show_old_values
from flotil.engine.model.errors import (
    ApplyError,
    BundleError,
    ImmutableFieldError,
)
from flotil.engine.model.plan import Action, Plan
from flotil.engine.observe import Observed, observe, observe_desired, read_full_objects
from flotil.engine.ownership import other_tools
from flotil.engine.ownership.incoming import Incoming, find_incoming
from flotil.engine.ownership.membership import check_project_change
from flotil.engine.ownership.object_policy import tolerates_drift
from flotil.engine.ownership.owner_labels import owners_of
from flotil.engine.ownership.rule_matching import check_rules_match
from flotil.engine.ownership.rules import Ownership, describe_owner
from flotil.engine.ownership.scope import check_scope
from flotil.engine.ownership.siblings import SiblingReader
from flotil.engine.prune import omissions
from flotil.engine.prune.data import is_data
from flotil.engine.prune.decision import DeletePolicy
from flotil.engine.prune.deletion_groups import check_groups
from flotil.engine.prune.handover import HANDED_OVER
from flotil.engine.prune.outgoing import Outgoing
from flotil.engine.prune.planner import plan_removals
from flotil.engine.prune.removals import RemovalStep, containers_of
from flotil.engine.refusals import find_refusals
from flotil.engine.snapshot import ClusterSnapshot
from flotil.kube import ApiError, Resource
from flotil.manifests import Manifest, ObjectRef, kinds
from flotil.util.tasks import for_each

_ORDER = {action: index for index, action in enumerate(Action)}


async def plan_changes(
    run: RunContext, snapshot: ClusterSnapshot, *, check_creations: bool
) -> ChangeSet:
    """Plan a run. `check_creations` also dry-runs new objects, which only a preview needs."""
    if run.rendered.rollback:
        run.released = dict(History.of(snapshot.inventory).released)
    outgoing = Outgoing(run, snapshot, preview=check_creations)
    for_hooks = await outgoing.check_destroy()
    manifests = stored_delete_hooks(run, for_hooks) if run.verb.removes else run.rendered.manifests
    planner = _Planner(run, snapshot, manifests)
    await planner.observe()
    incoming = await planner.find_incoming(preview=check_creations)
    if incoming.entries:
        snapshot = replace(snapshot, entries=snapshot.entries | incoming.entries)
        for_hooks = await incoming.as_installed(run, snapshot)
        planner = _Planner(run, snapshot, manifests)
        await planner.observe()
    # Creations are checked before an early prune, so that nothing is deleted for an invalid object.
    check_creations = check_creations or bool(run.options.prune_first)
    return await planner.change_set(for_hooks, incoming, outgoing, check_creations)


class _Planner:
    def __init__(
        self, run: RunContext, snapshot: ClusterSnapshot, manifests: list[Manifest]
    ) -> None:
        self._run = run
        self._snapshot = snapshot
        self._manifests = manifests
        self._desired, self._hooks = resolve_manifests(
            run, manifests, snapshot.discovery, snapshot.entries, snapshot.hooks.digests
        )
        self._managed = {ref: each for ref, each in self._desired.items() if not each.is_ignored}
        withheld = omissions.withheld(run.rendered.omissions, snapshot.entries)
        self._withheld = withheld - self._desired.keys()
        self._served: dict[ObjectRef, Resource] = {}
        self._observed: Observed = {}
        self._steps: dict[ObjectRef, ApplyStep] = {}

    async def observe(self) -> None:
        run, snapshot = self._run, self._snapshot
        await mask_undeclared_secrets(run, snapshot.entries, self._desired)
        check_scope(run, [*self._desired.values(), *self._hooks], snapshot.entries)
        check_groups(run, snapshot.discovery, self._desired)
        self._served, self._observed = await observe(run, snapshot, self._managed)

    async def find_incoming(self, *, preview: bool) -> Incoming:
        run, snapshot = self._run, self._snapshot
        if run.verb.removes or not SiblingReader(run, snapshot.inventory).project:
            return Incoming()
        hooks = {each.ref: each for each in self._hooks}
        unseen = {ref: hooks[ref] for ref in hooks.keys() - self._served.keys()}
        observed = self._observed | await observe_desired(run, snapshot, unseen)
        return await find_incoming(run, snapshot, hooks | self._managed, observed, preview=preview)

    async def change_set(
        self,
        for_hooks: ClusterSnapshot,
        incoming: Incoming,
        outgoing: Outgoing,
        check_creations: bool,
    ) -> ChangeSet:
        """`for_hooks` is the snapshot as hooks must see it, given what is handed over."""
        run, snapshot, manifests, managed = (
            self._run,
            self._snapshot,
            self._manifests,
            self._managed,
        )
        declared = [*self._desired.values(), *self._hooks]
        await check_rules_match(run, snapshot, declared, manifests, self._observed, self._withheld)
        # Namespaces and CRDs are planned first, because the objects in them depend on the result.
        for desired in sorted(managed.values(), key=lambda t: bool(t.needs.containers)):
            step = self._steps[desired.ref] = self._plan_from_metadata(desired)
            if step.ownership is Ownership.FOREIGN and step.ref in incoming.lost:
                step.ownership, step.action = Ownership.LEFT_ALONE, Action.SKIP
                step.reason = f"{HANDED_OVER}bundle {incoming.lost[step.ref].name}"
        in_use = self._in_use()
        autoscalers = Autoscalers(run.client, self._desired, snapshot.entries)
        unmanaged = self._desired.keys() - managed.keys()
        ignored = snapshot.inventory.ignored if run.verb.removes else unmanaged
        policy = DeletePolicy(run, in_use, self._steps.values(), ignored)
        dry_runner = DryRunner(run, self._steps, autoscalers, policy)
        await self._compare(dry_runner, check_creations)
        for step in self._steps.values():
            self._settle_ownership(step)
            if run.rendered.rollback:
                self._settle_irreversible(step)
        adopted = [s for s in self._steps.values() if s.ownership is Ownership.ADOPTABLE]
        metas = [step.live or {} for step in adopted if not step.givers]
        for warning in await other_tools.adoption_warnings(run.client, metas, run.bundle_id):
            run.report.warn(warning)
        steps = {
            ref: self._steps.get(ref)
            or ApplyStep(desired, Action.SKIP, reason="its policy is ignore")
            for ref, desired in self._desired.items()
            # An ignored object that is listed is a removal instead: it is released.
            if ref in managed or ref not in snapshot.entries
        }
        hooks = await plan_hooks(run, for_hooks, self._hooks, self._steps, policy)
        claims = incoming.withheld_claims(run, self._served, self._observed)
        hooks.claims += [step for step in claims if step.ref not in {d.ref for d in declared}]
        if check_creations and not run.verb.removes:
            # A Pod is refused until its account exists, which an earlier hook may make.
            new = [s for s in hooks.all_steps if s.live is None and s.ref.group_kind != kinds.POD]
            await for_each([s for s in new if s.writes], dry_runner.check_creation, run.concurrency)
        removals = await plan_removals(
            run,
            snapshot,
            self._desired,
            steps,
            self._served,
            self._observed,
            policy,
            hooks,
            outgoing,
        )
        crd_errors = await self._check_crds(removals)
        change_set = ChangeSet(
            run, snapshot, steps, removals, in_use, ignored, [], hooks, outgoing.hands_over
        )
        refusals = find_refusals(change_set, self._steps, self._observed)
        change_set.refusals += dict.fromkeys([*outgoing.refusals, *crd_errors, *refusals])
        change_set.refusals += check_project_change(change_set)
        if review := run.request.review:
            plan = as_plan(change_set)
            if refusal := review(plan, snapshot.inventory):
                change_set.refusals.append(refusal)
            else:
                change_set.reviewed = plan
        return change_set

    def _plan_from_metadata(self, desired: DesiredObject) -> ApplyStep:
        """Plan an object from its metadata. A step that may still write is later dry-run."""
        run, ref = self._run, desired.ref
        entry, live = self._snapshot.entries.get(ref), self._observed.get(ref)
        step = ApplyStep(desired, Action.UPDATE if entry else Action.CREATE)
        if desired.resource is None:
            detail = f"the API {desired.body['apiVersion']} is unavailable ({desired.origin})"
            step.block(ApplyError(run.cluster, ref, detail, retryable=True))
        elif isinstance(live, ApiError):
            step.block(apply_error(run, step, live))
        elif live is None and has_expired(desired, entry):
            step.action, step.reason = Action.UNCHANGED, "it has run, and expired"
        elif live is None:
            make_creation(step, None)
        else:
            assess_ownership(run, step, live, entry, self._steps)
            self._plan_existing(step)
        return step

    def _plan_existing(self, step: ApplyStep) -> None:
        desired, live, entry = step.desired, step.live, self._snapshot.entries.get(step.ref)
        assert live is not None
        is_foreign = step.ownership is Ownership.FOREIGN and not desired.settings.shared
        if is_foreign and desired.origin.from_crds:
            step.ownership, step.action = Ownership.LEFT_ALONE, Action.SKIP
            step.reason = f"it is from crds/, and it {describe_owner(live, self._run.bundle_id)}"
        if step.ownership in (Ownership.FOREIGN, Ownership.LEFT_ALONE):
            return
        is_terminating = "deletionTimestamp" in live or any(
            self._steps[container].awaits_deletion for container in desired.needs.containers
        )
        if is_terminating and has_expired(desired, entry):
            step.action = Action.UNCHANGED
        elif is_terminating:
            make_creation(step, live)
        elif step.action is not Action.UPDATE:
            return
        elif step.is_read_only:
            step.action, step.reason = Action.UNCHANGED, "its policy is immutable"
        elif not desired.has_secrets and is_unchanged(desired, live, entry, self._run.bundle_id):
            step.action = Action.UNCHANGED
        elif (
            tolerates_drift(desired.body["metadata"])
            and entry is not None
            and (entry.uid, entry.digest) == (live["uid"], desired.digest)
            # An entry's digest omits secret values. The Secret beside the inventory covers them.
            and (not desired.has_secrets or desired.secret_digest in self._snapshot.hooks.digests)
        ):
            step.action, step.reason = Action.UNCHANGED, "its drift detection is disabled"

    async def _compare(self, dry_runner: DryRunner, check_creations: bool) -> None:
        """Dry-run each step that may write. CRDs go first, because their objects depend on them."""
        run, entries = self._run, self._snapshot.entries

        async def compare(step: ApplyStep) -> None:
            if step.ownership is Ownership.FOREIGN:
                # A user who wants to share the object is shown where the two manifests differ.
                compared = bool(step.desired.shared_digest and owners_of(step.live or {}))
            else:
                compared = step.action is not Action.CREATE
            if compared and step.desired.settings.policy != "immutable":
                await dry_runner.compare(
                    step,
                    entries.get(step.ref),
                    self._served[step.ref],
                    full_objects.pop(step.ref, None),
                )
            elif check_creations and step.live is None and step.ref in self._served:
                await dry_runner.check_creation(step)

        writing = [step for step in self._steps.values() if step.writes]
        updates = (step.ref for step in writing if step.action is Action.UPDATE)
        full_objects = await read_full_objects(run, {ref: self._served[ref] for ref in updates})
        plain = [step for step in writing if not step.desired.mutation]
        for definitions in (True, False):
            batch = [s for s in plain if (s.ref.group_kind == kinds.CRD) == definitions]
            await for_each(batch, compare, run.concurrency)
        await Mutator(run, self._steps, entries).plan(compare)

    def _settle_ownership(self, step: ApplyStep) -> None:
        """Block or warn about a step because of who owns its object, now that its diff is known."""
        run, live = self._run, step.live or {}
        # The default ServiceAccount is adopted without asking, unless that would overwrite a field.
        unasked = step.ownership is Ownership.OURS and step.ref not in self._snapshot.entries
        overwrites = step.action is Action.UPDATE and any(f.op != "add" for f in step.fields)
        if (
            unasked
            and overwrites
            and not (run.bundle_id.has_owner_label(live) or run.options.adopt)
        ):
            step.ownership = Ownership.FOREIGN
        if step.ownership is Ownership.FOREIGN and run.rendered.rollback:
            step.ownership, step.action, step.fields = Ownership.LEFT_ALONE, Action.SKIP, ()
            step.reason, step.error = f"it {describe_owner(live, run.bundle_id)}", None
            run.report.warn(f"{step.ref} is not rolled back, because {step.reason}")
        elif step.ownership is Ownership.FOREIGN:
            step.block(error := ownership_error(run, step))
            step.action, step.reason = Action.SKIP, f"it {error.detail}"
        elif step.ownership is Ownership.AWAITING_OTHER_OWNERS:
            run.report.warn(f"{step.ref} is shared, and {step.reason}")
            owners = owners_of(live)
            recorded = owners[run.bundle_id.key].declared_digest == step.desired.shared_digest
            if recorded and run.previous_owners_of(step.ref).isdisjoint(owners):
                step.action, step.fields = Action.UNCHANGED, ()

    def _settle_irreversible(self, step: ApplyStep) -> None:
        """Let a rollback go on past data that cannot go back, such as a claim that has grown."""
        error = step.error
        if not (error and step.live and step.action is Action.UPDATE):
            return
        if step.is_invalid and is_data(step.ref, step.live):
            self._leave_newer(step, f"it holds data and stays as it is, because {error.detail}")
        elif isinstance(error, ImmutableFieldError) and error.remedy:
            # Nobody can annotate a stored manifest.
            error.remedy = "To have it recreated, delete it yourself and roll back again."

    def _leave_newer(self, step: ApplyStep, reason: str) -> None:
        step.action, step.fields, step.error, step.blocked = Action.SKIP, (), None, False
        step.reason = reason
        self._run.report.warn(f"{step.ref}: {reason}")

    async def _check_crds(self, removals: list[RemovalStep]) -> list[BundleError]:
        """Find CRD changes that would lose data.

        These stop the whole run, or an old operator would be started on the newer CRD. A rollback
        is meant to do that, so it leaves such a CRD as it is.
        """
        pruned = {removal.ref for removal in removals if removal.action is Action.DELETE}
        refusals: list[BundleError] = []

        async def check(step: ApplyStep) -> None:
            error = await data_loss_error(self._run, step, self._steps, pruned)
            # The server itself refuses to drop a version in which objects were stored.
            cause = error or (step.error if step.is_invalid else None)
            if cause and step.live and self._run.rendered.rollback:
                self._leave_newer(step, f"the newer CRD stays, because {cause.detail}")
            elif error:
                step.block(error)
                refusals.append(error)

        crds = [step for step in self._steps.values() if step.ref.group_kind == kinds.CRD]
        await for_each(crds, check, self._run.concurrency)
        return sorted(refusals, key=str)

    def _in_use(self) -> dict[ObjectRef, str]:
        """Return the Namespaces and CRDs that the bundle still needs, each with the reason."""
        in_use: dict[ObjectRef, str] = {}
        hooks = () if self._run.verb.removes else self._hooks
        for desired in (*self._desired.values(), *hooks):
            ref = desired.ref
            plural = desired.resource.plural if desired.resource else ""
            for container in (kinds.namespace_ref(ref.namespace), kinds.crd_ref(ref.group, plural)):
                if container not in in_use:
                    in_use[container] = f"it holds {ref}, which is still declared"
        for ref in self._withheld:
            for container in containers_of(self._snapshot.entries[ref]):
                in_use.setdefault(container, f"it holds {ref}, which stays")
        if not self._run.verb.removes:
            in_use.setdefault(
                kinds.namespace_ref(self._run.bundle_id.namespace), "it holds the inventory"
            )
        return in_use


def as_plan(change_set: ChangeSet) -> Plan:
    """Return the change set as callers see it, with secrets masked."""
    if change_set.reviewed:
        return change_set.reviewed
    run, hooks, refusals = change_set.run, change_set.hooks, change_set.refusals
    items: list[RemovalStep | ApplyStep] = [*change_set.removals, *change_set.steps.values()]
    refused = set(map(id, refusals))
    hook_steps = {step.ref: step for step in hooks.all_steps}.values()
    errors = [i.error for i in (*items, *hook_steps) if i.error and id(i.error) not in refused]
    changes = [*(item.change() for item in items), *hooks.changes()]
    masker, steps = run.masker, defaultdict(list)
    for step in (*change_set.steps.values(), *hooks.all_steps):
        steps["", step.ref].append(step)
    inventory = replace(change_set.snapshot.inventory, entries=change_set.snapshot.entries)
    show_old_values(masker, change_set.steps.values(), inventory)
    for index, change in enumerate(changes):
        if givers := next((s.givers for s in steps[change.cluster, change.ref] if s.givers), ()):
            changes[index] = replace(change, handover=givers[0].name)
    changes = [masked_change(masker, each, steps[each.cluster, each.ref]) for each in changes]
    changes += stored_changes(change_set)
    for error in (*refusals, *errors):
        masker.mask_error(error)
    return Plan(
        cluster=run.cluster,
        bundle=run.bundle_id.name,
        namespace=run.bundle_id.namespace,
        changes=tuple(sorted(changes, key=lambda change: _ORDER[change.action])),
        errors=(*refusals, *errors),
        warnings=tuple(map(masker.mask, run.report.warnings)),
        revision=run.rendered.revision,
        sources=run.rendered.sources,
        commit=run.rendered.commit,
        dirty=run.rendered.dirty,
        rollback=run.rendered.rollback,
        client_side=run.account.is_read_only,
    )
