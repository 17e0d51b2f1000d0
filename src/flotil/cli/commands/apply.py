"""The `flotil apply` command."""

from dataclasses import replace
from typing import Annotated

import typer

from flotil.cli import flags
from flotil.cli.flags import Values, option
from flotil.cli.report import open_report


def apply(
    ctx: typer.Context,
    *,
    manifests: flags.ManifestFlags,
    safety: flags.SafetyFlags,
    no_wait: flags.NoWait = False,
    expect: Annotated[
        str | None, option("--expect DIGEST", "Refuse unless the plan is the one that diff showed.")
    ] = None,
    approve: Annotated[
        Values,
        option("--approve STAGE", "Approve this stage, or a project's BUNDLE/STAGE (repeatable)."),
    ] = None,
    skip_earlier_stages: Annotated[
        bool,
        option("--skip-earlier-stages", "With --context, do not require earlier stages to pass."),
    ] = False,
    fail_fast: Annotated[
        bool, option("--fail-fast", "Give up on a Pod that keeps crashing or cannot be pulled.")
    ] = False,
    rollback_on_failure: flags.RollbackOnFailure = None,
    message: flags.Message = None,
    yes: Annotated[
        bool,
        option(
            "--yes -y",
            "Do not ask. An apply never does, so scripts may pass this to every command.",
            hidden=True,
        ),
    ] = False,
    clusters: flags.ClusterFlags,
    max_parallel: flags.MaxParallel = None,
    timeout: flags.BundleTimeout = None,
    wait_timeout: flags.WaitTimeout = None,
    output: flags.Output = "text",
) -> None:
    """Make each cluster match the manifests.

    It creates and updates the objects, waits until they are ready, and then deletes those that the
    bundle no longer declares. It never asks, so preview it with `flotil diff`.
    """
    from flotil import api
    from flotil.cli import arguments, running

    report = open_report(ctx, output)
    options = arguments.apply_options(safety, timeout)
    seconds = arguments.optional_timeout(wait_timeout, "--wait-timeout")
    options = replace(options, wait=not no_wait, wait_timeout=seconds, fail_fast=fail_fast)
    options = replace(options, message=message or "", rollback_on_failure=rollback_on_failure)
    keywords = arguments.keywords(options)
    keywords |= {
        "vars": arguments.parse_vars(manifests.var),
        "expect": None if expect is None else arguments.parse_digest(expect),
        "approve": approve or (),
        "skip_earlier_stages": skip_earlier_stages,
    }
    if project := arguments.project_from(manifests, {"--scope": safety.scope}):
        from flotil.cli.project.running import ProjectCommand

        ProjectCommand(report, project, clusters, manifests.only, max_parallel).apply(keywords)
        return
    if clusters.is_fleet:
        from flotil.cli.fleet.running import execute
        from flotil.fleet import api as fleets

        fleet = arguments.fleet_from(clusters)
        bundle = arguments.bundle_from(manifests, safety.scope, approving=bool(approve))
        keywords["max_parallel"] = max_parallel
        execute(report, fleet, lambda emit: fleets.apply(bundle, fleet, on_event=emit, **keywords))
        return
    cluster = arguments.cluster_from(clusters)
    bundle = arguments.bundle_from(manifests, safety.scope, approving=bool(approve))
    result = running.execute(
        report, cluster, lambda emit: api.apply(bundle, cluster, on_event=emit, **keywords)
    )
    running.show_result(report, result)
