"""Carry out a rollout in this process. `policy.stage_gates.decide_open_stage` opens each stage.

No progress is stored apart from the inventories. A second run finds the finished clusters unchanged
and their soaks recorded, so it passes them without a write and continues where the first stopped.

Whether a cluster has changes is known only once it is planned. So each is first assumed to have
none, which no gate blocks. If its plan has some, the policy is asked again before any write.
"""

import asyncio
import functools
import secrets
from collections.abc import Coroutine, Mapping
from dataclasses import replace

from flotil.engine import BundleError, Inventory, Plan, Run, Soak
from flotil.errors import FlotilError, Suggestion
from flotil.fleet.alias_guard import AliasGuard
from flotil.fleet.auto_rollback import AutoRollback
from flotil.fleet.dispatch import MAX_PARALLEL, Dispatcher
from flotil.fleet.earlier_stages import check_stage_passed
from flotil.fleet.member_runner import outcome_for, paused_outcome
from flotil.fleet.model import ApprovalError, Outcome, Phase, RolloutError, StageChanged, StageState
from flotil.fleet.policy.selection import MemberSelection
from flotil.fleet.policy.stage_gates import (
    ClusterState,
    RolloutDecision,
    RolloutStage,
    RolloutStep,
    decide_open_stage,
)
from flotil.fleet.registry.member import Member
from flotil.util.tasks import task_group
from flotil.util.text import join_first

# If a stage has too many clusters to watch at once, each soaks in slices of this many seconds.
_SOAK_SLICE = 5.0
_LEFT_OUT_STEPS = {
    Phase.READY: RolloutStep.READY,
    Phase.PENDING: RolloutStep.BEHIND,
    Phase.PAUSED: RolloutStep.PAUSED,
    Phase.SKIPPED: RolloutStep.PAUSED,
}


class _GateClosedError(Exception):
    """Aborts a run before it writes, because it has changes that its stage may not make yet."""


class RolloutRunner:
    """Starts what the policy allows. No cluster may change more than its `reviewed` plan shows."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        aliases: AliasGuard,
        selection: MemberSelection,
        reviewed: Mapping[str, Outcome] | None,
    ) -> None:
        self._dispatcher, self._runner, self._aliases = dispatcher, dispatcher.runner, aliases
        self._approved, self._reviewed = self._runner.request.approve, reviewed
        self._coordinator = dispatcher.coordinator
        self._members = {member.name: member for member in selection.selected}
        self._stages = [
            replace(stage, max_parallel=min(stage.max_parallel or MAX_PARALLEL, dispatcher.slots))
            for stage in selection.narrowed_stages
        ]
        self._stage_index = {n: i for i, stage in enumerate(self._stages) for n in stage.clusters}
        left_out = {m.name: m for m in selection.matching if m.name not in self._members}
        self._unchecked = [
            [left_out[name] for name in stage.clusters if name in left_out]
            for stage in (() if self._runner.request.skip_earlier_stages else selection.stages)
        ]
        """For each stage, the members that the run leaves out and has not checked yet."""
        self._not_passed: dict[str, str] = {}
        """The reason why each left-out member that was checked has not passed its stage."""
        self._states = dict.fromkeys(self._members, ClusterState(has_changes=False))
        self._outcomes: dict[str, Outcome] = {}
        self._opened_stages: set[str] = set()
        self._soaks: dict[str, Soak] = {}
        self._soak_slots = asyncio.Semaphore(MAX_PARALLEL)
        self._task_finished = asyncio.Event()
        self._running: dict[asyncio.Task[None], bool] = {}
        """Maps each task to whether it may be cancelled when the rollout is blocked."""
        self._id = secrets.token_hex(6)
        filled = [stage for stage in selection.stages if stage.clusters]
        self._stages_before = {n: i for i, stage in enumerate(filled) for n in stage.clusters}
        rolls_back = self._runner.request.rolls_back_on_failure
        self._rollback = AutoRollback(dispatcher, tuple(self._stages)) if rolls_back else None
        self.decision = RolloutDecision(stages=())

    async def run(self) -> list[Outcome]:
        """Roll out as far as the gates allow, and return the outcome of each selected member."""
        for name, member in self._members.items():
            reviewed = (self._reviewed or {}).get(name)
            if member.paused:
                self._finish(paused_outcome(member))
            elif reviewed and reviewed.phase is Phase.UNREACHABLE:
                self._finish(reviewed)
            else:
                self._report(outcome_for(member, Phase.PENDING))
        async with task_group() as self._tasks:
            for name, state in self._states.items() if self._coordinator.has_waits else ():
                if state.step is RolloutStep.PENDING:
                    self._set_step(name, RolloutStep.CONNECTING)
                    self._spawn(self._await_turn(self._members[name]), cancellable=True)
            self._advance_open_stage()
            while self._running:
                await self._task_finished.wait()
                self._task_finished.clear()
                self._advance_open_stage()
        self._coordinator.rollout_ended(self.decision.stages)
        if self.decision.current is not None:
            stage = self.decision.stages[self.decision.current]
            why = "needs approval" if stage.state is StageState.AWAITING_APPROVAL else "is blocked"
            for outcome in list(self._outcomes.values()):
                if outcome.phase is Phase.PENDING and outcome.ok:
                    self._report(replace(outcome, reason=f"stage {stage.name} {why}"))
        return list(self._outcomes.values())

    @property
    def halted(self) -> FlotilError | None:
        """The reason why the rollout stopped early, unless a cluster's own error explains it."""
        if self.decision.current is None:
            return None
        stage = self.decision.stages[self.decision.current]
        if stage.state is StageState.AWAITING_APPROVAL:
            name = self._coordinator.approval_name(stage.approval)
            return ApprovalError(
                f"stage {stage.name} has changes, and needs approval",
                remedy=Suggestion(f"To go on, run it again with --approve {name}."),
            )
        if any(self._outcomes[name].errors for name in stage.clusters if name in self._outcomes):
            return None
        behind = [f"{n} ({self._not_passed[n]})" for n in stage.clusters if n in self._not_passed]
        if behind:
            return RolloutError(
                f"stage {stage.name} comes first, and has not been passed on {join_first(behind)}",
                remedy=Suggestion(
                    "Roll out that stage, or run without narrowing to later clusters. "
                    "To go without it on purpose, pass --skip-earlier-stages."
                ),
            )
        return RolloutError(f"stage {stage.name} is blocked: {stage.reason}")

    def _advance_open_stage(self) -> None:
        """Ask the policy which stage is open, and start its next probes, applies or soaks."""
        before = self.decision.stages
        self.decision = decide_open_stage(self._stages, self._states, approved=self._approved)
        for index, status in enumerate(self.decision.stages):
            # The clusters of an unapproved stage are only planned, to see if they have changes.
            is_approved = self._stages[index].is_approved(self._approved)
            only_plans = status.state is StageState.RUNNING and not is_approved
            if not only_plans and (not before or status.state is not before[index].state):
                self._dispatcher.emit(StageChanged(cluster="", stage=status))
        for name in self._rollback.take_due() if self._rollback else ():
            self._spawn(self._roll_back(self._members[name]), cancellable=False)
        if (current := self.decision.current) is None:
            return
        stage, state = self._stages[current], self.decision.stages[current].state
        is_undone = self._rollback and self._rollback.ends_rollout
        if is_undone or state in (StageState.BLOCKED, StageState.AWAITING_APPROVAL):
            for task in (task for task, cancellable in self._running.items() if cancellable):
                task.cancel()
        elif state is StageState.SOAKING:
            due = {name: self._soaks.pop(name) for name in stage.clusters if name in self._soaks}
            longest = _SOAK_SLICE if len(due) > MAX_PARALLEL else stage.soak
            for name, soak in due.items():
                self._spawn(self._soak(self._members[name], soak, longest), cancellable=True)
        elif not self._start_probes(stage):
            for name in self.decision.start:
                self._set_step(name, RolloutStep.RUNNING)
                self._spawn(self._apply(self._members[name]), cancellable=False)

    def _admit_changes(self, name: str) -> bool:
        """Record that a cluster has changes, and return whether its stage is open for them."""
        index = self._stage_index[name]
        self._check_left_out(before=index)
        self._states[name] = ClusterState(RolloutStep.PENDING)
        if self._rollback and self._rollback.ends_rollout:
            return False
        current = decide_open_stage(self._stages, self._states, approved=self._approved).current
        if current != index or not self._stages[index].is_approved(self._approved):
            return False
        self._set_step(name, RolloutStep.RUNNING)
        return True

    def _check_left_out(self, *, before: int) -> None:
        """Put the left-out clusters back into the earlier stages, and start checking them."""

        async def check(members: list[Member], stage: RolloutStage) -> None:
            for outcome in await check_stage_passed(self._dispatcher, members, stage.soak):
                step = _LEFT_OUT_STEPS.get(outcome.phase, RolloutStep.FAILED)
                self._states[outcome.cluster] = ClusterState(step, soaked=True, has_changes=False)
                if step is not RolloutStep.READY:
                    self._not_passed[outcome.cluster] = outcome.reason

        for index, members in enumerate(self._unchecked[:before]):
            if members:
                names, stage = [member.name for member in members], self._stages[index]
                self._stages[index] = replace(stage, clusters=(*stage.clusters, *names))
                for name in names:
                    self._states[name] = ClusterState(RolloutStep.RUNNING, has_changes=False)
                self._unchecked[index] = []
                self._spawn(check(members, stage), cancellable=True)

    def _start_probes(self, stage: RolloutStage) -> bool:
        """Probe a newly opened stage if it has too few slots, so that no dead cluster takes one."""
        if stage.name in self._opened_stages:
            return False
        self._opened_stages.add(stage.name)
        waiting = [n for n in stage.clusters if self._states[n].step is RolloutStep.PENDING]
        if len(waiting) <= (stage.max_parallel or MAX_PARALLEL):
            return False
        for name in waiting:
            self._set_step(name, RolloutStep.CONNECTING)
            self._spawn(self._probe(self._members[name]), cancellable=True)
        return True

    async def _await_turn(self, member: Member) -> None:
        if held_up := await self._coordinator.before_apply(member):
            self._finish(held_up)
        else:
            self._set_step(member.name, RolloutStep.PENDING)

    async def _probe(self, member: Member) -> None:
        if failure := await self._dispatcher.failure_if_dead(member):
            self._finish(failure)
        else:
            self._set_step(member.name, RolloutStep.PENDING)

    async def _apply(self, member: Member) -> None:
        stage = self._stage_of(member.name)
        soak, is_approved = stage.soak, stage.is_approved(self._approved)

        def review(plan: Plan, inventory: Inventory) -> BundleError | None:
            if plan.has_changes and not self._admit_changes(member.name):
                raise _GateClosedError
            if self._reviewed is None:
                return None
            return self._coordinator.pinned_to(self._reviewed[member.name])(plan, inventory)

        async def execute(member: Member, run: Run) -> Outcome:
            outcome = await self._runner.execute(member, run)
            if self._rollback:
                self._rollback.applied(member.name, run, outcome)
            is_ready = outcome.phase is Phase.READY
            if is_ready and outcome.result and soak and not run.inventory.has_soaked(soak):
                self._soaks[member.name] = Soak(run, outcome.result)
            return outcome

        request = self._runner.request_for(member, applying=True)
        request = replace(
            request,
            soak=bool(soak),
            review=review,
            rollout=self._id,
            stage=self._stages_before[member.name],
            approvals=(stage.approval,) if stage.approval and is_approved else (),
        )
        self._report(outcome_for(member, Phase.APPLYING))
        try:
            action = functools.partial(self._aliases.run, step=execute, request=request)
            self._finish(await self._dispatcher.run_in_slot(member, action))
        except _GateClosedError:
            self._report(outcome_for(member, Phase.PENDING))

    async def _soak(self, member: Member, soak: Soak, longest: float) -> None:
        """Watch a ready cluster for its stage's soak, in slices of at most `longest` seconds."""
        ready, seconds = self._outcomes[member.name], self._stage_of(member.name).soak
        until: float | None = None

        async def watch_one_slice(member: Member) -> Outcome:
            nonlocal until
            # The soak counts from the first slice, because nothing was observed before that.
            until = until or self._dispatcher.elapsed + seconds
            left = max(until - self._dispatcher.elapsed, 0)

            async def watch(member: Member, run: Run) -> Outcome:
                await soak.watch(run, min(left, longest), last=left <= longest)
                if left > longest:
                    return outcome_for(member, Phase.SOAKING)
                await soak.record(run, seconds)
                return ready

            request = self._runner.request_for(member)
            options = replace(request.options, timeout=min(left, longest) + self._runner.timeout)
            return await self._runner.run(member, watch, replace(request, options=options))

        outcome = replace(ready, phase=Phase.SOAKING, reason=f"for {seconds:g}s")
        self._dispatcher.announce(outcome)
        try:
            while outcome.phase is Phase.SOAKING:
                async with self._soak_slots:
                    outcome = await self._dispatcher.run_refreshing(member, watch_one_slice)
        except asyncio.CancelledError:
            if self._outcomes[member.name] is ready:
                self._report(replace(ready, reason=f"{ready.reason}; its soak was cut short"))
            raise
        self._finish(replace(outcome, result=ready.result, revision=ready.revision))

    async def _roll_back(self, member: Member) -> None:
        assert self._rollback is not None
        self._report(await self._rollback.roll_back(member, self._outcomes[member.name]))

    def _finish(self, outcome: Outcome) -> None:
        """Report an outcome, and translate it into the state that the policy reads."""
        if self._rollback:
            outcome = self._rollback.finished(outcome)
        if outcome.errors:
            state = ClusterState(RolloutStep.FAILED)
        elif outcome.phase in (Phase.READY, Phase.APPLIED):
            soak = self._soaks.get(outcome.cluster)
            is_due = bool(soak and soak.is_due)
            state = ClusterState(RolloutStep.READY, soaked=not soak, has_changes=is_due)
        else:
            state = ClusterState(RolloutStep.PAUSED)
        self._states[outcome.cluster] = state
        self._report(outcome)
        self._coordinator.finished(outcome)

    def _report(self, outcome: Outcome) -> None:
        staged = replace(outcome, stage=self._stage_of(outcome.cluster).name)
        self._outcomes[outcome.cluster] = self._dispatcher.announce(staged)

    def _set_step(self, name: str, step: RolloutStep) -> None:
        self._states[name] = replace(self._states[name], step=step)

    def _stage_of(self, name: str) -> RolloutStage:
        return self._stages[self._stage_index[name]]

    def _spawn(self, work: Coroutine[None, None, None], *, cancellable: bool) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            del self._running[task]
            self._task_finished.set()

        task = self._tasks.create_task(work)
        self._running[task] = cancellable
        task.add_done_callback(finished)
