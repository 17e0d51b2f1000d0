"""Check, without writing, whether a cluster that a run leaves out has passed its stage.

A run that is narrowed to a later stage may make changes only if the clusters of the earlier stages
have this same revision, are healthy and have soaked.
"""

from collections.abc import Sequence

from flotil.engine import Run, has_same_sources
from flotil.fleet.dispatch import Dispatcher
from flotil.fleet.member_runner import outcome_for, paused_outcome
from flotil.fleet.model import Outcome, Phase
from flotil.fleet.registry.member import Member
from flotil.readiness import Health


async def check_stage_passed(
    dispatcher: Dispatcher, members: Sequence[Member], soak: float
) -> list[Outcome]:
    """Return READY for each member that has passed, and PENDING for one that is only behind."""
    quiet = dispatcher.without_events()

    async def check(member: Member, run: Run) -> Outcome:
        plan = await run.preview(await quiet.runner.render(member, run))
        inventory, attempt = run.inventory, run.inventory.unfinished
        if attempt and attempt.errors and has_same_sources(attempt.revision, plan.revision):
            return outcome_for(member, Phase.FAILED, "the last apply of this revision failed there")
        # Objects that were edited by hand to match show no changes, but they have not soaked.
        is_behind = not has_same_sources(inventory.revision, plan.revision)
        if plan.has_changes or plan.errors or attempt or is_behind:
            return outcome_for(member, Phase.PENDING, "it does not have this revision")
        if (health := (await run.with_new_deadline().status()).health) is not Health.CURRENT:
            return outcome_for(member, Phase.FAILED, f"its health is {health}")
        async with run.with_new_deadline() as checker, checker.deadline():
            if await checker.failing_check():
                reason = "one of its readiness checks does not hold"
                return outcome_for(member, Phase.FAILED, reason)
        if soak and not inventory.has_soaked(soak):
            return outcome_for(member, Phase.PENDING, "it has not finished its soak")
        return outcome_for(member, Phase.READY)

    active = [member for member in members if not member.paused]
    outcomes = await quiet.run_all(active, lambda member: quiet.runner.run(member, check))
    return outcomes + [paused_outcome(member) for member in members if member.paused]
