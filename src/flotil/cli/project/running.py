"""Call the library on a project, and add each bundle's outcome to the command's report."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, TypeVar

from flotil import project as projects
from flotil.cli import arguments, prompt
from flotil.cli.flags import ClusterFlags, RemovalFlags, Values
from flotil.cli.fleet import running
from flotil.cli.fleet.overview import report_hub, show_matrix
from flotil.cli.project.progress import ProjectProgressPrinter
from flotil.cli.report import CommandReport
from flotil.cli.running import show_digest
from flotil.engine import ACCOUNT_WARNING, Verb
from flotil.fleet.model import FleetReport, Phase
from flotil.output.fleet.plan import block_lines
from flotil.output.project.documents import bundle_reports_data
from flotil.output.project.plan import project_plan_blocks, project_plan_summary
from flotil.output.project.result import project_result_lines
from flotil.output.rollback import rollback_lines, target_lines
from flotil.output.text import describe_bundles, describe_clusters
from flotil.project import Project, ProjectError, ProjectPlan, ProjectResult
from flotil.project.model import ProjectReport

_T = TypeVar("_T")
_Keywords = Mapping[str, Any]


class ProjectCommand:
    """One command on a project. Even one context is treated as a fleet."""

    def __init__(
        self,
        report: CommandReport,
        project: Project,
        clusters: ClusterFlags,
        only: Values,
        max_parallel: int | None,
    ) -> None:
        self._report, self._project = report, project
        self._fleet = arguments.fleet_from(clusters, project=project)
        self._keywords = {"only": only or None, "max_parallel": max_parallel}
        report.top_level["project"] = project.name

    def diff(self, keywords: _Keywords, *, full: bool) -> ProjectPlan:
        plan = self._preview(projects.plan, keywords)
        self._show_plan(plan, full=full)
        return plan

    def apply(self, keywords: _Keywords) -> None:
        self._execute(projects.apply, keywords)

    def status(self, keywords: _Keywords, *, full: bool) -> tuple[str, ...]:
        """Show the status, and return the problems that would fail a check."""
        judged = running.on_fleet(
            self._report, self._fleet, lambda: self._call(projects.check, keywords)
        )
        found, notes = judged.status, report_hub(self._report, self._fleet, judged.hub)
        title = f"project {found.project}"
        show_matrix(self._report, title, found.bundles, found.departed, notes, full=full)
        self._record(found)
        return judged.problems

    def remove(
        self, verb: Verb, flags: RemovalFlags, question: str, preview: _Keywords, act: _Keywords
    ) -> None:
        """Show the plan, ask once for all the bundles, and remove no more than was shown."""
        destroying, plan = verb is Verb.DESTROY, None
        if flags.dry_run or not flags.yes:
            plan_all = projects.plan_destroy if destroying else projects.plan_release
            plan = self._preview(plan_all, preview)
            if flags.dry_run or not _planned(plan):
                self._show_plan(plan, full=False)
                self._warn_if_absent(plan)
                return
            self._confirm(plan, question)
        run_all = projects.destroy if destroying else projects.release
        self._warn_if_absent(self._execute(run_all, {**act, "confirmed": plan}))

    def roll_back(self, flags: RemovalFlags, preview: _Keywords, act: _Keywords) -> None:
        report, plan = self._report, None
        if flags.dry_run or not flags.yes:
            plan = self._preview(projects.plan_rollback, preview)
            targets = target_lines(o.plan for r in plan.bundles for o in r.clusters if o.plan)
            if flags.dry_run or not _planned(plan):
                report.print(targets)
                self._show_plan(plan, full=False)
                show_digest(report, plan.digest, has_changes=plan.has_changes)
                return
            report.err.print(targets)
            self._confirm(plan, "Roll back")
        self._execute(projects.rollback, {**act, "confirmed": plan})

    def _confirm(self, plan: ProjectPlan, question: str) -> None:
        report = self._report
        report.err.print(block_lines(project_plan_blocks(plan), project_plan_summary(plan)))
        running.warn(report, _warnings_of(plan))
        bundles, clusters = ([*dict.fromkeys(names)] for names in zip(*_planned(plan), strict=True))
        subject = f"{describe_bundles(bundles)} of project {plan.project}"
        prompt.confirm(report, f"{question} {subject} on {describe_clusters(clusters)}?")

    def _call(self, verb: Callable[..., Awaitable[_T]], keywords: _Keywords) -> Awaitable[_T]:
        return verb(self._project, self._fleet, **self._keywords, **keywords)

    def _preview(
        self, verb: Callable[..., Awaitable[ProjectPlan]], keywords: _Keywords
    ) -> ProjectPlan:
        return running.on_fleet(self._report, self._fleet, lambda: self._call(verb, keywords))

    def _execute(
        self, verb: Callable[..., Awaitable[ProjectResult]], keywords: _Keywords
    ) -> ProjectResult:
        progress = ProjectProgressPrinter(self._report)

        async def work() -> ProjectResult:
            try:
                return await self._call(verb, {**keywords, "on_event": progress.on_event})
            except ProjectError as error:
                return error.result
            finally:
                progress.close()

        result = running.on_fleet(self._report, self._fleet, work, progress)
        self._report.print(project_result_lines(result))
        for each in result.bundles:
            self._report.print(rollback_lines(each.rollbacks, f"{each.bundle} on "))
        self._record(result, seen=progress.warnings)
        for each in (*result.bundles, *result.departed):
            if each.halted:
                self._report.fail(each.halted, bundle=each.bundle)
        return result

    def _show_plan(self, plan: ProjectPlan, *, full: bool) -> None:
        blocks, summary = project_plan_blocks(plan, full=full), project_plan_summary(plan)
        if self._report.markdown:
            self._report.diff = summary, list(blocks)
        else:
            self._report.print(block_lines(blocks, summary))
        self._record(plan)

    def _record(self, outcomes: ProjectReport[FleetReport], seen: Collection[str] = ()) -> None:
        """Add all data, errors and warnings, and print the warnings that are not in `seen`."""
        report = self._report
        if report.json:
            report.top_level["bundles"] = bundle_reports_data(outcomes.bundles, outcomes.departed)
        for bundle in _all(outcomes):
            for each in bundle.clusters:
                report.add(each.cluster)
                for error in each.errors:
                    report.fail(error, each.cluster, bundle.bundle)
        running.warn(report, _warnings_of(outcomes, but=seen))
        for warning in _warnings_of(outcomes):
            report.record_warning(*warning)
        running.raise_status(report, [o for each in _all(outcomes) for o in each.clusters])

    def _warn_if_absent(self, outcomes: ProjectReport[FleetReport]) -> None:
        if all(o.phase is Phase.ABSENT for each in _all(outcomes) for o in each.clusters):
            command = self._report.command
            self._report.warn(f"nothing to {command}: no cluster has any of these bundles")


def _all(outcomes: ProjectReport[FleetReport]) -> tuple[FleetReport, ...]:
    return *outcomes.bundles, *outcomes.departed


def _planned(plan: ProjectPlan) -> list[tuple[str, str]]:
    return [(each.bundle, o.cluster) for each in _all(plan) for o in each.select(Phase.READ)]


def _warnings_of(
    outcomes: ProjectReport[FleetReport], but: Collection[str] = ()
) -> list[tuple[str, str | None]]:
    """Give a warning that several bundles have on a cluster once, after their names."""
    bundles: dict[tuple[str, str | None], list[str]] = {}
    for each in _all(outcomes):
        for warning in dict.fromkeys(running.warnings_of(each)):
            bundles.setdefault(warning, []).append(each.bundle)
    return [
        *((text, None) for text in outcomes.warnings if text not in but),
        *(
            (
                text
                if text.startswith(ACCOUNT_WARNING)
                else f"{describe_bundles(names, 3)}: {text}",
                cluster,
            )
            for (text, cluster), names in bundles.items()
            if text not in but
        ),
    ]
