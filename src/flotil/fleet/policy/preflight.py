"""Check a request against the stages before a rollout starts, and predict their gates in a plan."""

from collections.abc import Sequence
from dataclasses import replace

from flotil.errors import InputError, Suggestion
from flotil.fleet.model import Outcome, Phase, StageStatus
from flotil.fleet.policy.selection import REST_STAGE, MemberSelection
from flotil.fleet.policy.stage_gates import stage_status
from flotil.fleet.request import FleetRequest
from flotil.util.text import join_first


def check_rollout_request(request: FleetRequest, selection: MemberSelection) -> None:
    """Refuse an argument that names no stage, would do nothing, or would bypass a gate."""
    stages = selection.narrowed_stages
    declared = stages if request.spec.stages else ()
    names = [stage.name for stage in declared if stage.name != REST_STAGE]
    for name in request.approve:
        if name not in names:
            raise InputError(
                f"bundle {request.name} has no stage {name!r} to approve",
                remedy=f"Its stages are {', '.join(names)}." if names else "It has no rollout.",
            )
    first, *later = (stage for stage in stages if stage.clusters)
    if request.skip_earlier_stages and later and stages == list(selection.stages):
        raise InputError(
            "--skip-earlier-stages would skip nothing, since this run has every cluster",
            remedy=Suggestion("Narrow the run with --context to the clusters that go first."),
        )
    if request.rolls_back_on_failure and not request.spec.revision_history_limit:
        raise InputError(
            f"bundle {request.name} cannot be rolled back, since its revisionHistoryLimit is 0",
            remedy="Raise spec.revisionHistoryLimit, or do without the rollback on failure.",
        )
    if not request.options.wait and request.rolls_back_on_failure:
        raise InputError(
            f"--no-wait would not see the failure after which bundle {request.name} is rolled back",
            remedy=Suggestion("Leave out --no-wait, or pass --no-rollback-on-failure."),
        )
    if not request.options.wait and later:
        raise InputError(
            "--no-wait cannot roll out several stages: each opens once the last is ready",
            remedy=Suggestion("Leave out --no-wait, or narrow the run to one stage's clusters."),
        )
    if not request.options.wait and first.soak:
        raise InputError(
            f"--no-wait would skip the soak of stage {first.name}",
            remedy=Suggestion("Leave out --no-wait, or take the soak out of the Bundle."),
        )


def predict_stages(
    selection: MemberSelection, planned: Sequence[Outcome]
) -> tuple[StageStatus, ...]:
    """Say of each stage whether it will need approval, or has left-out clusters that go first."""
    # A cluster that could not be planned is assumed to have changes.
    changing = {
        each.cluster for each in planned if not each.plan or each.deferred or each.plan.has_changes
    }
    paused = {each.cluster for each in planned if not each.plan and each.phase is Phase.PAUSED}
    stages, predicted = selection.narrowed_stages, []
    for index, (stage, whole) in enumerate(zip(stages, selection.stages, strict=True)):
        own = set(stage.clusters)
        left_out = [name for name in whole.clusters if name not in own]
        guards_a_change = any(changing.intersection(each.clusters) for each in stages[index + 1 :])
        goes_first = left_out and guards_a_change
        reason = f"{join_first(left_out)} must pass it first" if goes_first else ""
        approval = stage.approval if (own & changing) - paused else None
        predicted.append(replace(stage_status(stage, reason=reason), approval=approval or ""))
    return tuple(predicted)
