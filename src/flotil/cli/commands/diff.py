"""`flotil diff`."""

from typing import Annotated

import typer

from flotil.cli import options


def diff(
    ctx: typer.Context,
    name: options.Name = None,
    files: options.Files = None,
    bundle_file: options.BundleFile = None,
    namespace: options.Namespace = None,
    label: options.Labels = None,
    scope: options.Scope = None,
    adopt: options.Adopt = False,
    adopt_from: options.AdoptFrom = None,
    prune_first: options.PruneFirst = None,
    full: Annotated[bool, typer.Option("--full", help="Show all of each new object.")] = False,
    create_namespace: options.CreateNamespace = False,
    allow_mass_delete: options.AllowMassDelete = False,
    delete_data: options.DeleteData = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Contexts = None,
    as_user: options.AsUser = None,
    as_group: options.AsGroups = None,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    output: options.Output = "text",
) -> None:
    """Show what apply would change, and write nothing.

    The exit status is 0 for no changes, 1 for changes, and 3 if apply would fail or be refused.
    """
    from flotil.cli import arguments, running
    from flotil.cli.durations import parse_timeout
    from flotil.cli.errors import Exit
    from flotil.engine import api

    report = arguments.begin(ctx, output)
    seconds = parse_timeout(timeout)
    cluster = arguments.cluster_from(kubeconfig, context, as_user, as_group)
    bundle = arguments.bundle_from(bundle_file, name, files, namespace, label, scope)
    plan = running.on_cluster(
        report,
        cluster,
        lambda: api.plan(
            bundle,
            cluster,
            adopt=adopt,
            adopt_from=adopt_from or (),
            prune_first=prune_first or (),
            allow_mass_delete=allow_mass_delete,
            delete_data=delete_data,
            create_namespace=create_namespace,
            timeout=seconds,
        ),
    )
    if plan is not None:
        running.show_plan(report, plan, full=full)
        if plan.has_changes:
            report.status = max(report.status, Exit.CHANGES)
