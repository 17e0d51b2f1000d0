"""Call the library on a fleet, and add each cluster's outcome to the command's report."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import TypeVar

from flotil.cli.errors import ExitStatus
from flotil.cli.fleet.progress import FleetProgressPrinter
from flotil.cli.progress import ProgressPrinter
from flotil.cli.report import CommandReport
from flotil.cli.running import OnEvent, run_connected
from flotil.engine import Cluster
from flotil.errors import FlotilError, InputError
from flotil.fleet.member_runner import wrap_unexpected_errors
from flotil.fleet.model import FleetError, FleetPlan, FleetReport, FleetResult, Outcome
from flotil.fleet.registry.fleet import Fleet
from flotil.fleet.registry.member import Member
from flotil.kube import UnreachableError
from flotil.output.errors import warning_lines
from flotil.output.fleet.documents import fleet_plan_data, outcome_data, stages_data
from flotil.output.fleet.plan import fleet_plan_blocks, fleet_plan_lines, fleet_plan_summary
from flotil.output.fleet.result import fleet_result_lines
from flotil.output.rollback import rollback_lines
from flotil.util.tasks import gather

_T = TypeVar("_T")
# Each query of `poll` takes a socket, and a process may usually open 1,024 files.
_MAX_PARALLEL = 500


def on_fleet(
    report: CommandReport,
    fleet: Fleet,
    work: Callable[[], Awaitable[_T]],
    progress: ProgressPrinter | None = None,
) -> _T:
    report.is_fleet = True
    return run_connected(report, fleet, work, progress, "Still reading the clusters...")


def execute(
    report: CommandReport, fleet: Fleet, verb: Callable[[OnEvent], Awaitable[FleetResult]]
) -> FleetResult:
    """Run a verb that writes, and show its progress and then its result."""
    progress = FleetProgressPrinter(report)

    async def work() -> FleetResult:
        try:
            return await verb(progress.on_event)
        except FleetError as error:
            return error.result
        finally:
            progress.close()

    result = on_fleet(report, fleet, work, progress)
    report.top_level |= stages_data(result.stages)
    report.print([*fleet_result_lines(result), *rollback_lines(result.rollbacks)])
    # As on one cluster, the warnings are repeated if objects were adopted.
    adopted = any(each.result and each.result.stats.adopted for each in result.clusters)
    record(report, result, seen=() if adopted else progress.warnings)
    if result.halted:
        report.fail(result.halted)
    return result


def poll(
    report: CommandReport,
    fleet: Fleet,
    query: Callable[[Cluster], Awaitable[_T]],
    max_parallel: int | None,
    timeout: float,
) -> list[tuple[Member, _T | FlotilError]]:
    """Run a short query on every cluster, and return each answer or error. Errors are reported."""
    return on_fleet(report, fleet, lambda: ask_each(report, fleet, query, max_parallel, timeout))


async def ask_each(
    report: CommandReport,
    fleet: Fleet,
    query: Callable[[Cluster], Awaitable[_T]],
    max_parallel: int | None,
    timeout: float,
) -> list[tuple[Member, _T | FlotilError]]:
    """Do what `poll` does, on a fleet that is open."""
    slots = asyncio.Semaphore(max_parallel or _MAX_PARALLEL)

    async def answer(member: Member) -> tuple[Member, _T | FlotilError]:
        try:
            async with (
                slots,
                asyncio.timeout(timeout),
                fleet.connect(member, concurrency=8) as cluster,
            ):
                with wrap_unexpected_errors(member):
                    return member, await query(cluster)
        except TimeoutError:
            return member, UnreachableError(f"no answer in {timeout:g} s", retryable=True)
        except FlotilError as error:
            return member, error

    answers = await gather(map(answer, fleet._narrowed))
    for member, found in answers:
        report.add(member.name)
        if isinstance(found, FlotilError):
            report.fail(found, member.name)
            report.raise_status(ExitStatus.FAILED)
    return answers


def show_plan(report: CommandReport, plan: FleetPlan, *, full: bool = False) -> None:
    if report.json:
        report.top_level |= fleet_plan_data(plan)
    elif report.markdown:
        report.diff = fleet_plan_summary(plan), list(fleet_plan_blocks(plan, full=full))
    else:
        report.out.print(fleet_plan_lines(plan, full=full))
    record(report, plan)


def record(report: CommandReport, outcomes: FleetReport, seen: Collection[str] = ()) -> None:
    """Add every cluster's data, errors and warnings, and print the warnings not in `seen`."""
    for each in outcomes.clusters:
        report.add(each.cluster, functools.partial(outcome_data, each))
        report.record(each.cluster, each.errors)
    warn(report, warnings_of(outcomes), seen)
    raise_status(report, outcomes.clusters)


def raise_status(report: CommandReport, outcomes: Sequence[Outcome]) -> None:
    """Status 2 promises that nothing was written, so every cluster must have been refused."""
    refused = all(each.errors and isinstance(each.errors[0], InputError) for each in outcomes)
    if not refused and any(each.errors for each in outcomes):
        report.raise_status(ExitStatus.FAILED)


def warnings_of(outcomes: FleetReport) -> list[tuple[str, str | None]]:
    warnings: list[tuple[str, str | None]] = [(message, None) for message in outcomes.warnings]
    for each in outcomes.clusters:
        if outcome := each.result or each.plan:
            warnings += [(message, each.cluster) for message in outcome.warnings]
    return warnings


def warn(
    report: CommandReport, warnings: Iterable[tuple[str, str | None]], seen: Collection[str] = ()
) -> None:
    new = [warning for warning in warnings if report.record_warning(*warning)]
    report.err.print(warning_lines(warning for warning in new if warning[0] not in seen))
