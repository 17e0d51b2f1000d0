"""The `flotil history` command."""

from typing import Annotated, Any

import typer

from flotil.cli import flags
from flotil.cli.report import open_report


def history(
    ctx: typer.Context,
    *,
    bundle: flags.BundleFlags,
    diff: Annotated[
        flags.Values,
        flags.option(
            "--diff [FROM..]TO",
            "Show what a record changed, or how two differ. Name each by its number, revision or "
            "commit, or as latest.",
        ),
    ] = None,
    full: Annotated[
        bool, flags.option("--full", "Show each cluster apart, with sources and every error.")
    ] = False,
    clusters: flags.ClusterFlags,
    max_parallel: flags.MaxParallel = None,
    timeout: flags.BundleTimeout = None,
    output: flags.Output = "text",
) -> None:
    """Show past runs, newest first: who changed what, and how it went.

    It reads the records that each cluster keeps, and needs none of the bundle's sources. With no
    other input, it uses ./flotil.yaml. Secret values are masked in a diff.
    """
    from flotil import history_api
    from flotil.cli import arguments, running
    from flotil.output.history import history_data, history_lines

    report = open_report(ctx, output)
    keywords: dict[str, Any] = {"timeout": arguments.optional_timeout(timeout)}
    if (names := arguments.single_nonempty("--diff", diff, "diff")) is not None:
        keywords["diff"] = tuple(names.split("..")) if ".." in names else names
    if project := arguments.project_from(bundle):
        from flotil.cli.fleet.history import show_project_history

        keywords |= {"only": bundle.only or None, "max_parallel": max_parallel}
        fleet = arguments.fleet_from(clusters, project=project)
        show_project_history(report, project, fleet, keywords, full=full)
        return
    named = arguments.named_bundle(bundle)
    subject, keywords["namespace"] = named if bundle.bundle_file else named.name, named.namespace
    if clusters.is_fleet:
        from flotil.cli.fleet.history import show_fleet_history

        keywords["max_parallel"] = max_parallel
        show_fleet_history(report, subject, arguments.fleet_from(clusters), keywords, full=full)
        return
    cluster = arguments.cluster_from(clusters)
    found = running.on_cluster(
        report, cluster, lambda: history_api.history(subject, cluster, **keywords)
    )
    if found is not None:
        lines = history_lines([found], name_clusters=False, full=full)
        report.add(cluster.name, lambda: history_data(found), lines)
