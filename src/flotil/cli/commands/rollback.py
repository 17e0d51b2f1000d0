"""The `flotil rollback` command."""

from typing import Annotated

import typer

from flotil.cli import flags
from flotil.cli.flags import option
from flotil.cli.report import open_report


def rollback(
    ctx: typer.Context,
    *,
    removal: flags.RemovalFlags,
    to: flags.To = None,
    message: flags.Message = None,
    expect: Annotated[
        str | None,
        option("--expect DIGEST", "Refuse unless the plan is the one that --dry-run showed."),
    ] = None,
    no_wait: flags.NoWait = False,
    allow_mass_delete: Annotated[
        bool, option("--allow-mass-delete", "Allow a prune of over 10 objects and half the bundle.")
    ] = False,
    no_hooks: flags.NoHooks = None,
    clusters: flags.ClusterFlags,
    timeout: flags.BundleTimeout = None,
    wait_timeout: flags.WaitTimeout = None,
    output: flags.Output = "text",
) -> None:
    """Return to the last good revision.

    It applies the manifests that the cluster has stored, so it needs no source, key or network. It
    shows the plan and asks first. On a fleet, each cluster that took the last release goes back at
    once, with no soak or approval. Data always stays.
    """
    from flotil.cli import arguments
    from flotil.cli.rollback import roll_back
    from flotil.engine import Options

    report = open_report(ctx, output)
    options = Options(
        timeout=arguments.optional_timeout(timeout),
        wait=not no_wait,
        wait_timeout=arguments.optional_timeout(wait_timeout, "--wait-timeout"),
        allow_mass_delete=allow_mass_delete,
        no_hooks=no_hooks,
        take_over=removal.take_over,
        message=message or "",
    )
    digest = None if expect is None else arguments.parse_digest(expect)
    if clusters.hub:
        from flotil.cli.operate import rollback_on_hub

        refused = {
            "--allow-mass-delete": allow_mass_delete,
            "--no-hooks" if no_hooks else "--hooks": no_hooks is not None,
            "--wait-timeout": wait_timeout,
        }
        if rollback_on_hub(
            report,
            removal,
            clusters,
            to=to,
            message=message,
            timeout=timeout,
            no_wait=no_wait,
            expect=digest,
            refused=refused,
        ):
            return
    roll_back(report, removal, clusters, options, to, digest)
