"""`flotil apply`."""

from typing import Annotated

import typer

from flotil.cli import options


def apply(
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
    no_wait: options.NoWait = False,
    create_namespace: options.CreateNamespace = False,
    allow_mass_delete: options.AllowMassDelete = False,
    delete_data: options.DeleteData = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Contexts = None,
    as_user: options.AsUser = None,
    as_group: options.AsGroups = None,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    output: options.Output = "text",
) -> None:
    """Make the cluster match the manifests.

    Creates and updates the objects, waits until they are ready, then deletes those that the
    bundle owns and no longer declares. It never asks; preview it with `flotil diff`.
    """
    from flotil.cli import arguments, running
    from flotil.cli.durations import parse_timeout
    from flotil.engine import api

    report = arguments.begin(ctx, output)
    seconds = parse_timeout(timeout)
    cluster = arguments.cluster_from(kubeconfig, context, as_user, as_group)
    bundle = arguments.bundle_from(bundle_file, name, files, namespace, label, scope)
    result = running.converge(
        report,
        cluster,
        lambda on_event: api.apply(
            bundle,
            cluster,
            wait=not no_wait,
            adopt=adopt,
            adopt_from=adopt_from or (),
            prune_first=prune_first or (),
            allow_mass_delete=allow_mass_delete,
            delete_data=delete_data,
            create_namespace=create_namespace,
            timeout=seconds,
            on_event=on_event,
        ),
    )
    if result is not None:
        running.show_result(report, result)
