"""Run `status` for every bundle that is found on a fleet, and show many bundles at once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from flotil import api
from flotil.cli.errors import ExitStatus
from flotil.cli.fleet import running
from flotil.cli.report import CommandReport
from flotil.cli.running import find_bundles
from flotil.engine import BundleNotFoundError, BundleStatus, BundleSummary, Cluster, check_namespace
from flotil.errors import FlotilError
from flotil.fleet.hub_state import HubState, read_hub_states
from flotil.fleet.member_runner import failed_outcome, outcome_for, paused_outcome
from flotil.fleet.model import FleetStatus, Outcome, Phase
from flotil.fleet.registry.fleet import Fleet
from flotil.fleet.registry.member import Member
from flotil.fleet.status_check import find_problems
from flotil.output.fleet.documents import hub_data
from flotil.output.fleet.status import hub_lines
from flotil.output.project.documents import bundle_reports_data
from flotil.output.project.status import matrix_lines
from flotil.output.text import Line
from flotil.util.tasks import for_each

_Found = dict[tuple[str, str], BundleStatus | FlotilError]
"""One cluster's bundles, by name and namespace."""
_TIMEOUT = 300.0
# Each cluster takes up to 8 sockets.
_MAX_PARALLEL = 100
_BUNDLES_AT_ONCE = 8


def show_every_bundle(
    report: CommandReport,
    fleet: Fleet,
    namespace: str | None,
    max_parallel: int | None,
    timeout: float | None,
    *,
    full: bool,
) -> tuple[str, ...]:
    """Return the problems that would fail a check."""
    if namespace is not None:
        check_namespace(namespace)
    seconds = timeout or _TIMEOUT
    warnings: list[tuple[str, str | None]] = []

    async def read(cluster: Cluster) -> _Found:
        found: _Found = {}

        async def read_one(each: BundleSummary) -> None:
            key = each.name, each.namespace
            try:
                found[key] = await api.status(each.name, cluster, namespace=key[1], timeout=seconds)
            except BundleNotFoundError:
                pass  # It was removed after it was listed.
            except FlotilError as error:
                found[key] = error

        listed, _ = await find_bundles(cluster, namespace, seconds, warnings)
        await for_each(listed, read_one, _BUNDLES_AT_ONCE)
        return found

    async def work() -> tuple[list[tuple[Member, _Found | FlotilError]], Sequence[HubState]]:
        answers = await running.ask_each(
            report, fleet, read, max_parallel or _MAX_PARALLEL, seconds
        )
        return answers, await read_hub_states(fleet)

    answers, hub = running.on_fleet(report, fleet, work)
    notes = report_hub(report, fleet, hub)
    keys = sorted({key for _, found in answers if isinstance(found, dict) for key in found})
    repeats = Counter(name for name, _ in keys)
    bundles = []
    for key in keys:
        label = key[0] if repeats[key[0]] == 1 else f"{key[1]}/{key[0]}"
        outcomes = []
        for member, found in answers:
            # A cluster that did not answer may have any of the bundles.
            answer = found.get(key) if isinstance(found, dict) else found
            if isinstance(answer, FlotilError) and answer is not found:
                report.fail(answer, member.name, label)
                report.raise_status(ExitStatus.FAILED)
            if answer is not None:
                outcomes.append(_outcome(member, answer))
        bundles.append(FleetStatus(bundle=label, clusters=tuple(outcomes)))
    if report.json:
        report.top_level["bundles"] = bundle_reports_data(bundles)
    if bundles:
        show_matrix(report, "", bundles, (), notes, [m.name for m, _ in answers], full=full)
    else:
        report.print(notes)
        if any(isinstance(found, dict) for _, found in answers):
            report.err.say("No cluster that answered has a bundle.")
        elif not answers:
            report.err.say("No cluster is registered there.")
    running.warn(report, warnings)
    # A search that was limited to one namespace may have missed a bundle that is not in order.
    partial = (f"{cluster}: {message}" for message, cluster in warnings)
    return *find_problems(bundles, hub, has_manifests=False), *partial


def show_matrix(
    report: CommandReport,
    title: str,
    bundles: Sequence[FleetStatus],
    departed: Sequence[FleetStatus],
    notes: Sequence[Line],
    clusters: Sequence[str] = (),
    *,
    full: bool,
) -> None:
    width = report.out.width or 80
    report.print(
        matrix_lines(title, bundles, departed, notes, clusters=clusters, width=width, full=full)
    )


def report_hub(report: CommandReport, fleet: Fleet, states: Sequence[HubState]) -> list[Line]:
    """Report what the clusters cannot tell, such as a hold or a revision that awaits approval."""
    if fleet._registry.client:
        report.top_level |= hub_data(states)
    return hub_lines(states)


def _outcome(member: Member, answer: BundleStatus | FlotilError) -> Outcome:
    if isinstance(answer, FlotilError):
        return failed_outcome(member, [answer])
    base = paused_outcome(member) if member.paused else outcome_for(member, Phase.READ)
    return replace(base, status=answer, revision=answer.revision)
