"""The `flotil status` command."""

from typing import Annotated, Any

import typer

from flotil.cli import flags
from flotil.cli.errors import ExitStatus, UsageError
from flotil.cli.report import CommandReport, open_report
from flotil.errors import ClusterError


def status(
    ctx: typer.Context,
    *,
    manifests: flags.ManifestFlags,
    every: Annotated[
        bool, flags.option("--all -A", "Show every bundle found, even beside a flotil.yaml.")
    ] = False,
    full: Annotated[
        bool, flags.option("--full", "Show a row for each cluster, even in a large fleet.")
    ] = False,
    check: flags.Check = False,
    clusters: flags.ClusterFlags,
    max_parallel: flags.MaxParallel = None,
    timeout: flags.BundleTimeout = None,
    output: flags.Output = "text",
) -> None:
    """Show what is deployed where, with its health and drift.

    It shows one bundle's objects, or the bundles of a project. With neither, it shows every bundle
    that it finds. Without manifests, it judges drift from what the last apply recorded. Without
    --check, the exit status is 0 whenever every cluster reports.
    """
    report = open_report(ctx, output)
    try:
        problems = _show(report, manifests, clusters, max_parallel, timeout, every=every, full=full)
    except ClusterError as error:
        if not check:
            raise
        report.fail(error)
        problems = (error.message,)
    if check:
        from flotil.output.fleet.status import check_lines

        report.top_level["check"] = {"ok": not problems, "problems": list(problems)}
        report.print(check_lines(problems, full=full))
        # A cluster that cannot be read is one more reason to fail the check.
        if problems and report.status is not ExitStatus.BAD_INPUT:
            report.status = ExitStatus.CHANGES


def _show(
    report: CommandReport,
    manifests: flags.ManifestFlags,
    clusters: flags.ClusterFlags,
    max_parallel: int | None,
    timeout: str | None,
    *,
    every: bool,
    full: bool,
) -> tuple[str, ...]:
    """Report the status, and return the problems that would fail a check."""
    from flotil import api
    from flotil.cli import arguments, running
    from flotil.output.documents import status_data
    from flotil.output.status import status_lines

    keywords: dict[str, Any] = {"timeout": arguments.optional_timeout(timeout)}
    has_manifests = manifests.files or manifests.bundle_file
    if every:
        if has_manifests or manifests.name or manifests.project or manifests.only:
            raise UsageError("--all cannot be combined with --name, -b, -f, -p or --only")
    elif project := arguments.project_from(manifests):
        from flotil.cli.project.running import ProjectCommand

        command = ProjectCommand(report, project, clusters, manifests.only, max_parallel)
        return command.status(keywords | {"vars": arguments.parse_vars(manifests.var)}, full=full)
    if (manifests.label or manifests.var) and not has_manifests:
        use = "--label is added to" if manifests.label else "--var is used in"
        raise UsageError(f"{use} manifests, so it needs -f or -b")
    if not (has_manifests or manifests.name):
        from flotil.cli.fleet.overview import show_every_bundle

        fleet, chosen = (
            arguments.fleet_from(clusters),
            arguments.namespace_from(manifests.namespace),
        )
        return show_every_bundle(
            report, fleet, chosen, max_parallel, keywords["timeout"], full=full
        )
    bundle = (arguments.bundle_from if has_manifests else arguments.named_bundle)(manifests)
    subject = bundle if has_manifests else bundle.name
    keywords |= {"namespace": bundle.namespace, "vars": arguments.parse_vars(manifests.var)}
    if clusters.is_fleet:
        from flotil.cli.fleet.overview import report_hub
        from flotil.cli.fleet.running import on_fleet, record
        from flotil.fleet.status_check import check
        from flotil.output.fleet.status import fleet_status_lines

        fleet, keywords["max_parallel"] = arguments.fleet_from(clusters), max_parallel
        judged = on_fleet(report, fleet, lambda: check(subject, fleet, **keywords))
        notes = report_hub(report, fleet, judged.hub)
        report.print(fleet_status_lines(judged.status, notes, full=full))
        record(report, judged.status)
        return judged.problems
    cluster = arguments.cluster_from(clusters)
    found = running.on_cluster(report, cluster, lambda: api.status(subject, cluster, **keywords))
    if found is None:
        return (f"{cluster.name}: the bundle could not be read",)
    report.add(cluster.name, lambda: status_data(found), status_lines(found))
    return tuple(f"{cluster.name}: {problem}" for problem in found.problems())
