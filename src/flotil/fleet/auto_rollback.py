"""Roll clusters back when the rollout that is under way fails.

Each cluster goes back at most once, under a deadline of its own, and a rollback that fails starts
no other. Only a release that has not yet proved itself is undone, so an outage that meets an
unchanged bundle does not bring back last month's revision.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from flotil.engine import (
    BundleError,
    Inventory,
    LastChange,
    Plan,
    Rollback,
    RollbackError,
    Run,
    calls_for_rollback,
    last_change,
    records_of,
    rollback_target,
)
from flotil.errors import FlotilError
from flotil.fleet.dispatch import Dispatcher
from flotil.fleet.model import Outcome
from flotil.fleet.policy.rollback import fails_release, newest_change, took
from flotil.fleet.policy.stage_gates import RolloutStage
from flotil.fleet.registry.member import Member
from flotil.fleet.rollback_run import roll_back
from flotil.util.text import join_first


@dataclass(frozen=True)
class _Taken:
    """A cluster that has the manifests of this run."""

    change: LastChange
    is_new: bool
    """Whether they are on trial: this run first wrote them, or they have yet to succeed or soak."""
    to: int | RollbackError


class AutoRollback:
    """Follows one rollout, and says which of its clusters go back."""

    def __init__(self, dispatcher: Dispatcher, stages: Sequence[RolloutStage]) -> None:
        self._dispatcher, self._runner, self._stages = dispatcher, dispatcher.runner, stages
        self._taken: dict[str, _Taken] = {}
        self._failed: list[str] = []
        self._waiting: list[str] = []
        """The finished clusters that have this run's manifests, and have not gone back."""
        self._bad: LastChange | None = None
        """The release's change, once its failure has ended the rollout."""
        self._started: set[str] = set()

    @property
    def ends_rollout(self) -> bool:
        return self._bad is not None

    def applied(self, name: str, run: Run, outcome: Outcome) -> None:
        """Take note of what an apply left on the cluster."""
        history, wrote = records_of(run.inventory), run.locked_entries is not None
        change, revision = last_change(history), outcome.result and outcome.result.revision
        if not change or change.undone_to or not (outcome.ok or change.revision == revision):
            return
        is_first_try = wrote and change.first.number == history[0].number
        is_new = is_first_try or not change.succeeded or run.inventory.is_soak_due
        to: int | RollbackError
        try:
            to = rollback_target(name, history).number
        except RollbackError as error:
            to = error
        self._taken[name] = _Taken(change, is_new, to)

    def finished(self, outcome: Outcome) -> Outcome:
        """Count a cluster's apply or soak. If it is not going back, the outcome then says why."""
        name, taken = outcome.cluster, self._taken.get(outcome.cluster)
        if taken and name not in (*self._waiting, *self._started):
            self._waiting.append(name)
        # A cluster that hung before it was planned says nothing of the release.
        if not (calls_for_rollback(outcome.errors) and outcome.result and outcome.result.objects):
            return outcome
        if taken and not taken.is_new:
            reason = "these manifests had succeeded before, so this run did not cause the failure"
            return _noting(outcome, Rollback(automatic=True, reason=reason))
        self._failed.append(name)
        if taken is None:
            return _noting(outcome, Rollback(automatic=True, reason="the run changed nothing"))
        if isinstance(taken.to, RollbackError):
            return _noting(outcome, _refused(name, taken.to))
        return outcome

    def take_due(self) -> list[str]:
        """Return the clusters that are to go back now, each only once."""
        if self._failed and self._bad is None and fails_release(self._stages, self._failed):
            changes = (t.change for t in self._taken.values() if t.is_new and t.change.previous)
            self._bad = newest_change(changes)
        if not self._failed:
            return []
        due = [name for name in self._waiting if self._is_due(name)]
        self._started.update(due)
        self._waiting = [name for name in self._waiting if name not in self._started]
        return due

    def _is_due(self, name: str) -> bool:
        taken = self._taken[name]
        if self._bad is None:
            return name in self._failed and isinstance(taken.to, int)
        return taken.is_new or took(taken.change, self._bad)

    async def roll_back(self, member: Member, outcome: Outcome) -> Outcome:
        """Return the member's outcome with what was restored."""
        taken = self._taken[member.name]
        if isinstance(taken.to, RollbackError):
            return _noting(outcome, _refused(member.name, taken.to))

        def review(plan: Plan, inventory: Inventory) -> BundleError | None:
            change = last_change(records_of(inventory))
            if change and change.first.number == taken.change.first.number:
                return None
            return RollbackError(plan.cluster, "another run has changed the bundle since")

        request = self._runner.request_for(member)
        message = f"Automatic rollback, after a failure on {join_first(self._failed)}"
        options = replace(request.options, message=message)
        request = replace(request, options=options, project=None, review=review)
        step = functools.partial(roll_back, self._dispatcher, taken.to)
        back = await self._dispatcher.run_in_slot(
            member, lambda each: self._runner.run(each, step, request)
        )
        rollback = back.rollback or Rollback(reason=back.reason)
        return replace(
            _noting(outcome, replace(rollback, automatic=True)),
            phase=outcome.phase if outcome.errors else back.phase,
            reason=outcome.reason if outcome.errors else back.reason,
            errors=(*outcome.errors, *back.errors),
            revision=back.revision or outcome.revision,
        )


def _refused(name: str, error: FlotilError) -> Rollback:
    return Rollback(automatic=True, reason=error.message.removeprefix(f"{name}: "))


def _noting(outcome: Outcome, rollback: Rollback) -> Outcome:
    result = outcome.result and replace(outcome.result, rollback=rollback)
    return replace(outcome, rollback=rollback, result=result)
