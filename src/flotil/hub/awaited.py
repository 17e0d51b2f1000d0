"""List the approvals that a subject waits for, each with the plans that its targets publish."""

from collections.abc import Callable, Iterable, Iterator

from flotil.controller.bundle import gates, holds, revisions
from flotil.controller.bundle.resources import HANDED_OVER, BundleResource, TargetResource
from flotil.controller.bundle.status import MASS_DELETE
from flotil.controller.project.resources import ProjectResource
from flotil.controller.project.status import pending_approvals
from flotil.hub.model import AwaitedApproval, ClusterPlan
from flotil.hub.view import View
from flotil.spec.plan_summary import PlanSummary
from flotil.spec.status import PendingApproval


def awaited_approvals(view: View) -> list[AwaitedApproval]:
    found = []
    for name, bundle in view.bundles.items():
        targets = view.targets[name]
        asked = (
            pending_approvals(bundle, targets) if bundle.has_departed else bundle.status.awaiting
        )
        found += [_of_bundle(bundle, targets, each) for each in asked]
    if isinstance(view.own, ProjectResource):
        for each in view.own.status.awaiting:
            found += _of_inventories(view, each)
    return found


def _of_bundle(
    bundle: BundleResource, targets: list[TargetResource], asked: PendingApproval
) -> AwaitedApproval:
    kind, stage, status = asked.token.partition("/")[2], "", bundle.status
    refused = [each for each in targets if each.status.reason == MASS_DELETE]
    if asked.token.startswith(gates.ACCEPT):
        plans = []
    elif holds.is_restore_token(asked.token) and (hold := status.hold):
        plans = [
            _plan(each, lambda plan: plan.verb == "apply" and plan.stage is None)
            for each in targets
            if holds.awaits_restore(hold, each)
        ]
    elif kind.startswith("stage-"):
        stage = kind.removeprefix("stage-").rpartition("-")[0]
        plans = list(_of_stage(targets, stage))
    elif kind.startswith(revisions.MASS_DELETE):
        plans = [
            _plan(each, lambda plan: plan.verb == "apply" and plan.stage is None)
            for each in refused
            if _mass_delete_token(each) == asked.token
        ]
    else:
        if bundle.has_departed:
            leaving = [each for each in targets if each.status.reason != HANDED_OVER]
        elif asked.token.startswith(gates.DELETE):
            leaving = [each for each in targets if each.spec.action != "Remove"]
        elif kind == revisions.DESTROY_BEYOND:
            leaving = [each for each in refused if each.spec.action == "Remove"]
        else:
            leaving = [each for each in targets if each.spec.action == "Leave"]
        plans = [_plan(each, lambda p: p.verb != "apply" and not p.subject) for each in leaving]
    is_rollout = not status.hold and kind.startswith(("stage-", revisions.MASS_DELETE))
    return AwaitedApproval(
        token=asked.token,
        action=asked.action,
        bundle=bundle.key.name,
        stage=stage,
        revision=status.revision if is_rollout else "",
        commit=status.commit if is_rollout else "",
        plans=tuple(plans),
    )


def _of_stage(targets: Iterable[TargetResource], stage: str) -> Iterator[ClusterPlan]:
    """Include a cluster that has yet to say which stage it is in."""
    for target in targets:
        proposal = target.status.proposal
        is_active = target.spec.action == "Deploy" and target.status.phase != "Paused"
        if proposal and is_active and target.has_change and not target.is_admitted:
            own = (p for p in target.status.plans if p.subject == proposal.content)
            if (plan := next(own, None)) is None or plan.stage == stage:
                yield ClusterPlan(target.cluster.name, plan)


def _of_inventories(view: View, asked: PendingApproval) -> list[AwaitedApproval]:
    """Return the approval if it is for departed inventories, which no Bundle waits for."""
    plans, name = [], ""
    for _, target in view.pairs():
        for each in target.status.departed:
            if each.needs_approval and f" {each.namespace}/{each.bundle} " in asked.action:
                own = (plan for plan in target.status.plans if plan.subject == each.uid)
                plans.append(ClusterPlan(target.cluster.name, next(own, None)))
                name = each.bundle
    found = AwaitedApproval(token=asked.token, action=asked.action, bundle=name, plans=tuple(plans))
    return [found] if plans else []


def _mass_delete_token(target: TargetResource) -> str:
    proposal = target.status.proposal
    if holds.is_under_way(target.status):
        return holds.mass_delete_token(target.status)
    return revisions.mass_delete_token(target.meta.uid, proposal) if proposal else ""


def _plan(target: TargetResource, fits: Callable[[PlanSummary], bool]) -> ClusterPlan:
    return ClusterPlan(target.cluster.name, next(filter(fits, target.status.plans), None))
