"""`flotil destroy`."""

from typing import Annotated

import typer

from flotil.cli import options


def destroy(
    ctx: typer.Context,
    name: options.Name = None,
    bundle_file: options.BundleFile = None,
    namespace: options.HomeNamespace = None,
    yes: options.Yes = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be deleted, and stop.")
    ] = False,
    no_wait: options.NoWait = False,
    allow_mass_delete: Annotated[
        bool,
        typer.Option(
            "--allow-mass-delete",
            help="Allow deletion groups to delete many objects that are not the bundle's.",
        ),
    ] = False,
    delete_data: options.DeleteData = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Contexts = None,
    as_user: options.AsUser = None,
    as_group: options.AsGroups = None,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    output: options.Output = "text",
) -> None:
    """Delete what a bundle owns.

    It goes by the bundle's inventory on the cluster, so it needs no manifests. It shows what
    it would delete and asks first. Data stays unless you add --delete-data.
    """
    from flotil.cli import arguments, prompt, removing
    from flotil.cli.durations import parse_timeout
    from flotil.engine import api

    report = arguments.begin(ctx, output)
    seconds = parse_timeout(timeout)
    bundle = arguments.named_bundle(bundle_file, name, namespace)
    if not (yes or dry_run):
        prompt.require_terminal(report)
    cluster = arguments.cluster_from(kubeconfig, context, as_user, as_group)
    removing.remove(
        report,
        cluster,
        preview=lambda: api.plan_destroy(
            bundle,
            cluster,
            allow_mass_delete=allow_mass_delete,
            delete_data=delete_data,
            timeout=seconds,
        ),
        act=lambda confirmed, on_event: api.destroy(
            bundle,
            cluster,
            wait=not no_wait,
            allow_mass_delete=allow_mass_delete,
            delete_data=delete_data,
            confirmed=confirmed,
            timeout=seconds,
            on_event=on_event,
        ),
        question="Destroy",
        yes=yes,
        dry_run=dry_run,
        timeout=seconds,
    )
