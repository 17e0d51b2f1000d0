"""Run `rollback`: show the plan, ask, and then change no more than was shown."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from flotil import api
from flotil.cli import arguments, prompt, running
from flotil.cli.errors import UsageError
from flotil.cli.flags import ClusterFlags, RemovalFlags
from flotil.cli.report import CommandReport
from flotil.engine import Bundle, Options
from flotil.output.plan import plan_lines
from flotil.output.rollback import target_lines
from flotil.output.text import describe_clusters


def roll_back(
    report: CommandReport,
    flags: RemovalFlags,
    clusters: ClusterFlags,
    options: Options,
    to: int | None,
    expect: str | None,
) -> None:
    project = arguments.project_from(flags, by_default=bool(flags.only))
    if project and not flags.only:
        raise UsageError(
            "each bundle of a project has its own history, and not all of them changed last",
            remedy="Name those to roll back with --only BUNDLE. `flotil history` shows them.",
        )
    arguments.refuse_together({"--expect": expect, "--dry-run": flags.dry_run})
    bundle = project or arguments.named_bundle(flags)
    if not (flags.yes or flags.dry_run):
        prompt.require_terminal(report)
    act = arguments.keywords(options) | {"to": to, "expect": expect}
    preview = arguments.keywords(replace(options, wait=True, wait_timeout=None, message=""))
    preview["to"] = to
    if not isinstance(bundle, Bundle):
        from flotil.cli.project.running import ProjectCommand

        command = ProjectCommand(report, bundle, clusters, flags.only, flags.max_parallel)
        command.roll_back(flags, preview, act)
    elif clusters.is_fleet:
        limit = {"max_parallel": flags.max_parallel}
        _on_fleet(report, bundle, flags, clusters, preview | limit, act | limit)
    else:
        _on_cluster(report, bundle, flags, clusters, preview, act)


def _on_cluster(
    report: CommandReport,
    bundle: Bundle,
    flags: RemovalFlags,
    clusters: ClusterFlags,
    preview: Mapping[str, Any],
    act: Mapping[str, Any],
) -> None:
    cluster, plan = arguments.cluster_from(clusters), None
    if flags.dry_run or not flags.yes:
        plan = running.on_cluster(
            report, cluster, lambda: api.plan_rollback(bundle, cluster, **preview)
        )
        if plan is None:
            return
        if flags.dry_run or plan.errors:
            report.print(target_lines([plan]))
            running.show_plan(report, plan)
            if not plan.errors:
                running.show_digest(report, plan.digest, has_changes=plan.has_changes)
            return
        report.err.print([*target_lines([plan]), *plan_lines(plan)])
        report.record(cluster.name, warnings=plan.warnings)
        name = f"{plan.namespace}/{plan.bundle}"
        prompt.confirm(report, f"Roll back bundle {name} on {cluster.name}?")
    result = running.execute(
        report,
        cluster,
        lambda emit: api.rollback(bundle, cluster, confirmed=plan, on_event=emit, **act),
    )
    running.show_result(report, result)


def _on_fleet(
    report: CommandReport,
    bundle: Bundle,
    flags: RemovalFlags,
    clusters: ClusterFlags,
    preview: Mapping[str, Any],
    act: Mapping[str, Any],
) -> None:
    """A cluster that cannot be planned does not keep the user from confirming the others."""
    from flotil.cli.fleet import running as on_many
    from flotil.fleet import api as fleets
    from flotil.fleet.model import Phase
    from flotil.output.fleet.plan import fleet_plan_lines

    fleet, plan = arguments.fleet_from(clusters), None
    if flags.dry_run or not flags.yes:
        plan = on_many.on_fleet(
            report, fleet, lambda: fleets.plan_rollback(bundle, fleet, **preview)
        )
        targets = target_lines(each.plan for each in plan.clusters if each.plan)
        planned = [each.cluster for each in plan.select(Phase.READ)]
        if flags.dry_run or not planned:
            report.print(targets)
            on_many.show_plan(report, plan)
            running.show_digest(report, plan.digest, has_changes=plan.has_changes)
            return
        report.err.print([*targets, *fleet_plan_lines(plan)])
        on_many.warn(report, on_many.warnings_of(plan))
        prompt.confirm(report, f"Roll back bundle {plan.bundle} on {describe_clusters(planned)}?")
    on_many.execute(
        report,
        fleet,
        lambda emit: fleets.rollback(bundle, fleet, confirmed=plan, on_event=emit, **act),
    )
