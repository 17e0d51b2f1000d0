"""Find the candidates for pruning, order them, and have `decision.py` decide each one."""

from collections.abc import Container, Mapping

from msgspec.structs import replace

from flotil.engine.apply.desired import DesiredObject
from flotil.engine.apply.steps import ApplyStep
from flotil.engine.context import RunContext
from flotil.engine.hooks.annotations import runs_only_on_rollback
from flotil.engine.hooks.planner import HookPlan
from flotil.engine.model import references
from flotil.engine.model.plan import Action
from flotil.engine.observe import Observed
from flotil.engine.ownership.object_policy import DELETABLE, policy_by_rule
from flotil.engine.ownership.siblings import other_bundles_of
from flotil.engine.prune import deletion_groups, omissions
from flotil.engine.prune.decision import DeletePolicy
from flotil.engine.prune.outgoing import Outgoing
from flotil.engine.prune.removals import AFTER_HOOKS, BEFORE_APPLYING, RemovalStep, removal_waves
from flotil.engine.request import Verb
from flotil.engine.snapshot import ClusterSnapshot
from flotil.errors import InputError
from flotil.kube import ApiError, Resource
from flotil.manifests import Json, ObjectRef, kinds
from flotil.readiness import is_builtin
from flotil.util.tasks import for_each


async def plan_removals(
    run: RunContext,
    snapshot: ClusterSnapshot,
    desired: Mapping[ObjectRef, DesiredObject],
    steps: Mapping[ObjectRef, ApplyStep],
    served: Mapping[ObjectRef, Resource],
    observed: Observed,
    policy: DeletePolicy,
    hooks: HookPlan,
    outgoing: Outgoing,
) -> list[RemovalStep]:
    """Return the undeclared inventory entries, and what deletion groups add, in removal order."""
    groups = deletion_groups.groups_for(run, snapshot.inventory)
    listed = {}
    # A hook's object stays while the hook is declared. A destroy removes those of its hooks later.
    hook_refs = {item.ref for item in (hooks.steps if run.verb.removes else hooks.declared)}
    if not run.verb.removes:
        for ref in _kept_until_destroy(run, snapshot, observed) - desired.keys():
            hook_refs.add(ref)
            if isinstance(live := observed[ref], dict) and "ownerReferences" in live:
                policy.gate().spare(ref, live, "which stays")
    for ref in _candidates(run, snapshot, steps.keys() | hook_refs):
        patch = snapshot.hooks.patches.get(ref, {})
        removal = listed[ref] = RemovalStep(
            snapshot.entries[ref], served.get(ref), run, delete_patch=patch
        )
        if ref in desired:
            removal.entry = replace(removal.entry, policy="ignore")
            removal.release_reason = "its policy is ignore"
        elif run.releases(removal.entry):
            released = run.verb is Verb.RELEASE
            removal.release_reason = "it is no longer managed" if released else "it was adopted"
        deletion_groups.assign(groups, removal)
    for text in run.options.prune_first:
        if first := references.find(text, listed, snapshot.discovery):
            listed[first].group = BEFORE_APPLYING
        elif references.find(text, desired, snapshot.discovery):
            raise InputError(f"{text} cannot be pruned first, because it is still declared")
        else:  # This is not an error, so that the same command can run twice.
            run.report.warn(f"{text} is not in the inventory, so it is not pruned first")
    known = desired.keys() | snapshot.entries.keys() | hook_refs
    if run.verb.removes:
        known |= snapshot.inventory.ignored
        _defer_until_after_hooks(hooks, listed)
    # A bundle with no inventory deletes nothing unlisted, so destroying it twice is harmless.
    # Nor does one that hands objects over, whose groups may cover what those objects made.
    is_done = outgoing.hands_over or (run.verb.removes and not snapshot.inventory.meta)
    active = () if is_done else groups
    unlisted = await deletion_groups.find_unlisted_objects(run, active, snapshot.discovery, known)
    # One stored object can be served under two names, such as an Event.
    declared = {step.live["uid"] for step in steps.values() if step.live}

    for removal in listed.values():
        await _load_live(removal, snapshot, observed)
    await outgoing.hold(listed.values())
    # A rollback goes by both the stored Bundle and the one that was given.
    if not (run.verb.removes or (run.spec.prune and run.request.spec.prune)):
        for removal in (*listed.values(), *unlisted):
            if removal.group != BEFORE_APPLYING and not removal.entry.hook:
                removal.needed = removal.needed or "the Bundle has prune: false"
    for removal in listed.values() if run.rendered.rollback else ():
        # The revision that is undone did not create it, and no other bundle would do so again.
        if removal.entry.adopted or removal.entry.received:
            removal.needed = removal.needed or "it existed before this bundle took it over"
    policy.spare_retained(listed.values())

    async def decide(removal: RemovalStep) -> None:
        if removal.live and removal.live["uid"] in declared:
            removal.action, removal.reason = Action.FORGET, "it is declared under another API group"
        elif not removal.error:
            await policy.decide(removal)
            # The patch may be all that prevents a loss of data, so it is never skipped.
            if (
                removal.action is Action.DELETE
                and removal.entry.has_delete_patch
                and not removal.delete_patch
            ):
                detail = "its patchBeforeDelete is missing from the inventory's Secret"
                remedy = "Apply its manifest once more, or release it."
                removal.fail(detail, remedy=remedy, retryable=False)
        policy.record(removal)

    ordered = removal_waves(run, [*listed.values(), *unlisted])
    for step in hooks.all_steps if run.verb.removes else ():
        # A delete hook's own object is removed too, so it must not keep its Namespace.
        if step.live and (entry := snapshot.entries.get(step.ref)):
            await decide(RemovalStep(entry, step.desired.resource, run, step.live))
    removals = [removal for wave in ordered for removal in wave]
    for wave in ordered:
        await for_each(wave, decide, run.concurrency)
    # An owner may have been decided before it was known that its dependent is kept.
    known_kept = 0
    while (kept := sum(map(_is_kept_dependent, removals))) > known_kept:
        known_kept = kept
        for wave in ordered:
            await for_each([r for r in wave if r.action is Action.DELETE], decide, run.concurrency)
    if not run.verb.removes:
        deleted = [r.entry for r in listed.values() if r.action is Action.DELETE]
        origins = (each.origin for each in (*desired.values(), *hooks.declared))
        omissions.check_empty_inputs(run.rendered.omissions, deleted, origins)
    return removals


def _is_kept_dependent(removal: RemovalStep) -> bool:
    return removal.action is Action.KEEP and "ownerReferences" in (removal.live or {})


async def _load_live(removal: RemovalStep, snapshot: ClusterSnapshot, observed: Observed) -> None:
    run, live = removal.cluster_run, observed.get(removal.ref)
    if isinstance(live, ApiError):
        removal.fail(live.message)
    elif unknown := await snapshot.why_unserved(run, removal.entry):
        removal.fail(unknown)
    elif live is not None:
        removal.live = live
        if policy := _protecting_policy(run, removal.ref, live):
            removal.entry = replace(removal.entry, policy=policy)


def _protecting_policy(run: RunContext, ref: ObjectRef, live: Json | ApiError) -> str | None:
    """A rule can add protection to an object that has left the manifests, but never remove it."""
    # In a rollback, the rules of the Bundle that was given count beside the stored ones.
    for spec in (run.spec, run.request.spec) if run.rendered.rollback else (run.spec,):
        policy = policy_by_rule(ref, live, spec.objects) if isinstance(live, dict) else None
        if policy and policy not in DELETABLE:
            return policy
    return None


def _kept_until_destroy(
    run: RunContext, snapshot: ClusterSnapshot, observed: Observed
) -> set[ObjectRef]:
    """Return the objects that left the manifests, but must stay until the bundle is destroyed.

    A chart may render a password, as a hook or an ordinary object, only while it does not exist.
    """
    withheld = omissions.withheld(run.rendered.omissions, snapshot.entries)
    kept = {
        ref
        for ref, entry in snapshot.entries.items()
        if ref in withheld
        or (entry.hook and ref.group_kind not in kinds.RUN_ONCE and entry.outcome != "failed")
        or (entry.hook and _is_left_by_rollback(observed.get(ref)))
        if ref in observed and not _protecting_policy(run, ref, observed[ref])
    }
    for ref in kept - withheld:
        if isinstance(live := observed[ref], dict) and other_bundles_of(live, run.bundle_id):
            kept.remove(ref)  # Another bundle has taken it.
    first = {references.find(text, kept, snapshot.discovery) for text in run.options.prune_first}
    return kept - first


def _is_left_by_rollback(live: Json | ApiError | None) -> bool:
    """No apply declares a rollback hook, and pruning its object would count as a change."""
    return isinstance(live, dict) and runs_only_on_rollback(live)


def _candidates(
    run: RunContext, snapshot: ClusterSnapshot, staying: Container[ObjectRef]
) -> list[ObjectRef]:
    if run.options.only is None:
        return [ref for ref in snapshot.entries if ref not in staying]
    named: dict[ObjectRef, None] = {}
    for text in run.options.only:
        if (ref := references.find(text, snapshot.entries, snapshot.discovery)) is None:
            message = f"bundle {run.bundle_id} has no object {text}"
            raise InputError(message, remedy="`flotil status` lists its objects.")
        named[ref] = None
    return list(named)


def _defer_until_after_hooks(hooks: HookPlan, listed: Mapping[ObjectRef, RemovalStep]) -> None:
    """Delete hooks need their Namespaces and CRDs, and may use the objects of earlier hooks."""
    if not hooks.steps:
        return
    # A custom resource cannot be deferred, because its operator is about to be deleted.
    left = {ref for ref, item in listed.items() if item.entry.hook and is_builtin(ref.group)}
    late = left | {kinds.namespace_ref(ref.namespace) for ref in left}
    for item in hooks.steps:
        plural = item.step.desired.resource.plural if item.step.desired.resource else ""
        late |= {kinds.namespace_ref(item.ref.namespace), kinds.crd_ref(item.ref.group, plural)}
    for ref in late & listed.keys():
        listed[ref].group = AFTER_HOOKS
