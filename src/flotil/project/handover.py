"""Finish the handovers of an apply, once the bundles that receive objects have run.

A giver that ran first still lists what it gave, and has kept whatever only those objects needed.
"""

from dataclasses import replace

from flotil.engine import (
    Action,
    BundleError,
    Deleted,
    Event,
    Inventory,
    Plan,
    PlanChangedError,
    Released,
    Result,
    Verb,
    awaits_handover,
)
from flotil.fleet.digest import pinned_to
from flotil.fleet.dispatch import Dispatcher
from flotil.fleet.model import FleetPlan, FleetResult, Outcome
from flotil.util.tasks import gather


async def finish(
    result: FleetResult, dispatcher: Dispatcher, reviewed: FleetPlan | None = None
) -> FleetResult:
    """Run a bundle again where it kept objects for others, and return the combined result.

    Call this for one bundle at a time, since a giver waits for a receiver that is running.
    """
    shown = {outcome.cluster: outcome.plan for outcome in reviewed.clusters} if reviewed else None

    async def again(outcome: Outcome) -> Outcome:
        is_current = outcome.ok and not outcome.rollback
        if not (is_current and outcome.result and awaits_handover(outcome.result)):
            return outcome
        return await _run_again(dispatcher, outcome, outcome.result, shown)

    return replace(result, clusters=tuple(await gather(map(again, result.clusters))))


async def _run_again(
    dispatcher: Dispatcher, outcome: Outcome, first: Result, shown: dict[str, Plan | None] | None
) -> Outcome:
    runner, member = dispatcher.runner, dispatcher.fleet._named(outcome.cluster)
    kept = {status.ref for status in first.objects if status.action is Action.KEEP}
    refusals: list[BundleError] = []

    def review(plan: Plan, inventory: Inventory) -> BundleError | None:
        # The stage's gates are behind this run, so it may do nothing but prune what was kept.
        if replace(plan, changes=tuple(c for c in plan.changes if c.ref not in kept)).has_changes:
            refusals.append(PlanChangedError(plan.cluster, "the bundle has changed since its run"))
        elif shown is not None and (error := pinned_to(shown.get(member.name))(plan, inventory)):
            refusals.append(error)
        return next(iter(refusals), None)

    def on_event(event: Event) -> None:
        if isinstance(event, Deleted | Released):
            dispatcher.emit(event)

    request = replace(runner.request_for(member), review=review, on_event=on_event)
    if not outcome.selected:  # Its removal from this cluster was allowed, and has begun.
        options = replace(request.options, take_over=False, allow_mass_delete=True)
        request = replace(request, verb=Verb.DESTROY, options=options)
    second = await dispatcher.run_in_slot(member, lambda m: runner.run(m, runner.execute, request))
    if refusals:
        return outcome  # The next run shows and does what is left.
    later = {status.ref: status for status in second.result.objects} if second.result else {}
    objects = tuple(later.get(s.ref, s) if s.ref in kept else s for s in first.objects)
    combined = replace(first, objects=objects, errors=second.errors)
    if second.errors:
        outcome = replace(outcome, phase=second.phase, reason=second.reason, errors=second.errors)
        return dispatcher.announce(replace(outcome, result=combined))
    reason = outcome.reason.replace(str(first.stats), str(combined.stats))
    return dispatcher.announce(replace(outcome, reason=reason, result=combined))
