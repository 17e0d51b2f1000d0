"""Return each member that took a fleet's last release to its own last good revision.

It reads no source, and passes no stage, soak or approval. The members' histories are read first,
because only together do they show which release is the last.
"""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from flotil.engine import (
    BundleError,
    BundleNotFoundError,
    DriverError,
    HistoryRecord,
    LastChange,
    Rollback,
    RollbackError,
    Run,
    RunError,
    last_change,
    records_of,
    rollback_target,
)
from flotil.errors import FlotilError, Suggestion
from flotil.fleet.alias_guard import AliasGuard
from flotil.fleet.change_groups import group_changes
from flotil.fleet.digest import pinned_to, rollback_digest
from flotil.fleet.dispatch import Dispatcher
from flotil.fleet.member_runner import failed_outcome, outcome_for, paused_outcome
from flotil.fleet.model import FleetPlan, FleetResult, Outcome, Phase, UnexpectedPlanError
from flotil.fleet.policy.rollback import is_one_release, may_hide_newer_change, newest_change, took
from flotil.fleet.policy.selection import MemberSelection
from flotil.fleet.registry.member import Member
from flotil.util.tasks import gather, task_group
from flotil.util.text import join_first

# Once no member has answered for this long, those that have go on without the rest.
_QUIET_SECONDS = 5.0
# This is enough once they show a release whose apply failed, as that is to be undone in any case.
_QUIET_AFTER_FAILURE_SECONDS = 1.0
# A preview waits for every member, so among several each gets only this long to answer.
_ANSWER_SECONDS = 20.0
_NARROW = Suggestion("Name the clusters to roll back with --context.")


@dataclass(frozen=True)
class _Answer:
    """A member's history, or else the `outcome` that says why it has no say."""

    history: Sequence[HistoryRecord] = ()
    outcome: Outcome | None = None

    @functools.cached_property
    def change(self) -> LastChange | None:
        return last_change(self.history)

    @property
    def is_silent(self) -> bool:
        errors = self.outcome.errors if self.outcome else ()
        return any(not isinstance(each, BundleNotFoundError | DriverError) for each in errors)


class FleetRollback:
    """One rollback. `to` is a record's number, which must name one release on all the members."""

    def __init__(self, dispatcher: Dispatcher, selection: MemberSelection, to: int | None) -> None:
        self._dispatcher, self._runner, self._to = dispatcher, dispatcher.runner, to
        self._members, self._warnings = selection.selected, selection.warnings
        self._name = self._runner.request.name
        self._aliases = AliasGuard(dispatcher, [m for m in dispatcher.fleet.members if m.paused])

    async def plan(self) -> FleetPlan:
        async def step(to: int, member: Member, run: Run) -> Outcome:
            plan = await run.preview(await run.render_rollback(to))
            outcome = failed_outcome(member, plan.errors) if plan.errors else None
            return replace(outcome or outcome_for(member, Phase.READ), plan=plan)

        async def preview(member: Member, target: int | Outcome) -> Outcome:
            if isinstance(target, Outcome):
                return target
            request = replace(self._runner.request_for(member), project=None, on_event=None)
            action = functools.partial(step, target)
            return await self._dispatcher.run_in_slot(
                member, lambda each: self._aliases.run(each, action, request)
            )

        clusters = await self._for_each_target(preview)
        plans = {each.cluster: each.plan for each in clusters if each.plan}
        return FleetPlan(
            bundle=self._name,
            clusters=clusters,
            warnings=self._warnings,
            groups=group_changes(plans),
            digest=rollback_digest(plans.values()),
        )

    async def execute(self, confirmed: FleetPlan | None = None) -> FleetResult:
        """Roll back. Given a `confirmed` plan, change nothing that it does not show."""
        dispatcher = self._dispatcher
        if (expect := self._runner.request.expect) is not None:
            confirmed = confirmed or await self.plan()
            if confirmed.digest != expect.strip().lower():
                raise UnexpectedPlanError(confirmed, expect)
        shown = {each.cluster: each for each in confirmed.clusters} if confirmed else {}

        async def go_back(member: Member, target: int | Outcome) -> Outcome:
            if isinstance(target, int):
                await dispatcher.coordinator.before_removal(member)
                review = pinned_to(shown[member.name].plan) if confirmed else None
                request = replace(self._runner.request_for(member), project=None, review=review)
                step = functools.partial(roll_back, dispatcher, target)
                target = await dispatcher.run_in_slot(
                    member, lambda each: self._aliases.run(each, step, request)
                )
            dispatcher.coordinator.finished(target)
            return dispatcher.announce(target)

        def as_shown(member: Member) -> int | Outcome:
            if member.paused:
                return paused_outcome(member)
            unseen = outcome_for(member, Phase.SKIPPED, "it is not in the confirmed plan")
            outcome = shown.get(member.name, unseen)
            return outcome.plan.rollback.to if outcome.plan and outcome.plan.rollback else outcome

        for member in self._members:
            dispatcher.announce(outcome_for(member, Phase.PENDING))
        if confirmed:
            clusters = tuple(await gather(go_back(m, as_shown(m)) for m in self._members))
        else:
            clusters = await self._for_each_target(go_back)
        return FleetResult(
            bundle=self._name,
            clusters=clusters,
            warnings=self._warnings,
            seconds=dispatcher.elapsed,
        )

    async def _for_each_target(
        self, act: Callable[[Member, int | Outcome], Awaitable[Outcome]]
    ) -> tuple[Outcome, ...]:
        """Give `act` each member's target, or the outcome that it has instead."""
        answers: dict[str, _Answer] = {}
        answered, decided = asyncio.Event(), asyncio.Event()

        async def handle(member: Member) -> Outcome:
            answer = answers[member.name] = await self._ask(member)
            answered.set()
            await decided.wait()
            if member.paused:
                return await act(member, paused_outcome(member))
            try:
                target = choice.target(member, answer)
            except FlotilError as error:
                target = failed_outcome(member, [error])
            return await act(member, target)

        async with task_group() as tasks:
            running = [tasks.create_task(handle(member)) for member in self._members]
            while len(answers) < len(self._members):
                answered.clear()
                quiet = min(_QUIET_SECONDS, _QUIET_AFTER_FAILURE_SECONDS)
                if await _stays_clear(answered, quiet):
                    choice = self._choose(answers)
                    rest = 0 if choice.has_failed else _QUIET_SECONDS - quiet
                    if await _stays_clear(answered, rest) and choice.can_go_on:
                        break
            choice = self._choose(answers)
            decided.set()
        return tuple(task.result() for task in running)

    def _choose(self, answers: Mapping[str, _Answer]) -> "_Choice":
        silent = [
            m.name for m in self._members if m.name not in answers or answers[m.name].is_silent
        ]
        fleet = self._dispatcher.fleet
        is_named = fleet._registry.identity is None or fleet._only is not None
        return _Choice(dict(answers), silent, self._to, is_named=is_named)

    async def _ask(self, member: Member) -> _Answer:
        """Read a member's history. A paused one is read too, since it may have the last release."""
        dispatcher, request = self._dispatcher, self._runner.request_for(member)
        seconds = min(self._runner.timeout, _ANSWER_SECONDS) if len(self._members) > 1 else None
        try:
            inventory = await dispatcher.probe(member, timeout=seconds)
        except FlotilError as error:
            return _Answer(outcome=failed_outcome(member, [error]))
        refusal: BundleError
        if inventory.meta is None:
            remedy = Suggestion("`flotil list` shows each bundle's namespace, to give with -n.")
            message = f"there is no bundle {self._name} in that namespace"
            refusal = BundleNotFoundError(member.name, message, remedy=remedy)
        elif inventory.driver != request.driver and not request.options.take_over:
            message = f"bundle {inventory.namespace}/{self._name} is driven by {inventory.driver}"
            remedy = Suggestion(
                "Roll it back through that, with --fleet or --hub. To drive it this way from now "
                "on, pass --take-over."
            )
            refusal = DriverError(member.name, message, remedy=remedy)
        else:
            return _Answer(records_of(inventory))
        return _Answer(outcome=failed_outcome(member, [refusal]))


async def _stays_clear(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return not event.is_set()


class _Choice:
    """What the members that answered in time show. Those that answer later are held to it."""

    def __init__(
        self, answers: Mapping[str, _Answer], silent: list[str], to: int | None, *, is_named: bool
    ) -> None:
        self._to, self._is_named, self._silent = to, is_named, silent
        self._holders = {name: each for name, each in answers.items() if not each.outcome}
        changes = [each.change for each in self._holders.values() if each.change]
        self._bad = newest_change(changes)
        self._is_doubtful = bool(silent) and to is None and may_hide_newer_change(changes)
        refused = (_refused_since(each.history, self._bad) for each in self._holders.values())
        self._refused = next(filter(None, refused), None)
        self._records = {name: self._record_in(each) for name, each in self._holders.items()}
        self._sample = next(filter(None, self._records.values()), None)
        self._differing = [name for name, each in self._records.items() if not self._fits(each)]

    @property
    def can_go_on(self) -> bool:
        return bool(self._holders) and not self._is_doubtful

    @property
    def has_failed(self) -> bool:
        bad = self._bad
        return bad is not None and self._to is None and not (bad.succeeded or bad.undone_to)

    def target(self, member: Member, answer: _Answer) -> int | Outcome:
        """Return the number that the member goes back to, or its outcome. Raises RollbackError."""
        name, change, bad = member.name, answer.change, self._bad
        if outcome := answer.outcome:
            if answer.is_silent or not self._holders:
                return outcome
            if isinstance(outcome.errors[0], BundleNotFoundError):
                return outcome_for(member, Phase.ABSENT)
            return outcome if self._is_named else outcome_for(member, Phase.SKIPPED, outcome.reason)
        if self._to is not None:
            if self._sample and (self._differing or not self._fits(self._record_in(answer))):
                raise RollbackError(
                    name,
                    f"each cluster numbers its own history, and {self._to} is not the same release "
                    f"on all of them: it differs on {join_first(self._differing or [name])}",
                    remedy=_NARROW,
                )
        elif self._is_doubtful:
            raise RollbackError(
                name,
                f"only clusters of later stages answered, and {join_first(self._silent)} may have "
                "a newer release that never reached them",
                remedy=_NARROW,
            )
        elif bad and not (change and took(change, bad)):
            if change and newest_change([bad, change]) is not bad:
                message = "it answered late, and has a newer change than the one that was undone"
                raise RollbackError(name, message, remedy=_NARROW, retryable=True)
            return outcome_for(member, Phase.SKIPPED, f"it did not take revision {bad.revision}")
        record = rollback_target(name, answer.history, self._to)
        if self._to is None and self._refused and change:
            raise RollbackError(
                name,
                f"the last apply, of revision {self._refused.revision}, was rejected before it "
                f"changed anything, so the cluster has its last good revision, {change.revision}",
                remedy=Suggestion(f"To undo that one too, pass --to {record.number}."),
            )
        return record.number

    def _record_in(self, answer: _Answer) -> HistoryRecord | None:
        return next((each for each in answer.history if each.number == self._to), None)

    def _fits(self, record: HistoryRecord | None) -> bool:
        return bool(record and self._sample and is_one_release(record, self._sample))


def _refused_since(
    history: Sequence[HistoryRecord], bad: LastChange | None
) -> HistoryRecord | None:
    """Return a later release that the server rejected whole, if the one before it is good.

    Whoever rolls back after that failure does not mean the good one. A source that could not be
    read gave no release, and is no such failure.
    """
    current = next((each for each in history if each.wrote), None)
    if not (bad and bad.succeeded and not bad.undone_to and current and current.good):
        return None
    attempts = (
        each
        for each in history
        if each.number > current.number and each.time > bad.first.time
        if each.fingerprint not in ("", current.fingerprint)
    )
    return next((each for each in attempts if not is_one_release(each, bad.first)), None)


async def roll_back(dispatcher: Dispatcher, to: int, member: Member, run: Run) -> Outcome:
    """Return one member to a record of its history."""
    rendered = await run.render_rollback(to)
    rollback = rendered.rollback or Rollback()
    dispatcher.announce(outcome_for(member, Phase.ROLLING_BACK, f"to {rollback.target}"))
    try:
        result = await run.execute(rendered)
        outcome = outcome_for(member, Phase.ROLLED_BACK, str(result.stats))
    except RunError as error:
        result, outcome = error.result, failed_outcome(member, error.result.errors)
    rollback = replace(rollback, errors=result.errors)
    return replace(outcome, result=replace(result, rollback=rollback), rollback=rollback)
