"""Build the fleet's parts of the `-o json` document. Keys may be added but never changed."""

from collections.abc import Sequence

from flotil.fleet.hub_state import HubState
from flotil.fleet.model import FleetPlan, Outcome, StageStatus
from flotil.manifests import Json
from flotil.output.documents import change_data, plan_data, result_data, rollback_data, status_data


def outcome_data(outcome: Outcome) -> Json:
    kind, namespace, name = outcome.id
    return {
        "id": {"type": kind, "namespace": namespace, "name": name},
        "phase": outcome.phase,
        "reason": outcome.reason,
        "selected": outcome.selected,
        "deferred": outcome.deferred,
        "stage": outcome.stage or None,
        "revision": outcome.revision or None,
        **rollback_data(outcome.rollback),
        **(plan_data(outcome.plan) if outcome.plan else {}),
        **(result_data(outcome.result) if outcome.result else {}),
        **(status_data(outcome.status) if outcome.status else {}),
    }


def hub_data(states: Sequence[HubState]) -> Json:
    return {
        "hubNotes": [note for each in states for note in each.notes],
        "hub": [
            {
                "kind": each.kind,
                "namespace": each.namespace,
                "name": each.name,
                "ready": each.ready,
                "reason": each.reason or None,
                "revision": each.revision or None,
                "commit": each.commit or None,
                "suspended": each.suspended or None,
                "held": each.hold
                and {
                    "since": each.hold.since or None,
                    "user": each.hold.user or None,
                    "message": each.hold.message or None,
                    "cause": each.hold.cause or None,
                },
            }
            for each in states
            if each.name
        ],
    }


def fleet_plan_data(plan: FleetPlan) -> Json:
    return {
        "groups": [
            {
                "clusters": list(group.clusters),
                "also": group.also,
                "changes": [change_data(change) for change in group.changes],
            }
            for group in plan.groups
        ],
        **stages_data(plan.stages),
    }


def stages_data(stages: Sequence[StageStatus]) -> Json:
    return {
        "stages": [
            {
                "name": stage.name,
                "clusters": list(stage.clusters),
                "state": stage.state,
                "reason": stage.reason,
                "soakSeconds": stage.soak,
                "approval": stage.approval or None,
            }
            for stage in stages
        ]
    }
