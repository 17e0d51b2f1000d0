"""`flotil release`."""

from typing import Annotated

import typer

from flotil.cli import options


def release(
    ctx: typer.Context,
    objects: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KIND/NAME]...", help="The objects to release. Default: the whole bundle."
        ),
    ] = None,
    name: options.Name = None,
    bundle_file: options.BundleFile = None,
    namespace: options.HomeNamespace = None,
    yes: options.Yes = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be released, and stop.")
    ] = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Contexts = None,
    as_user: options.AsUser = None,
    as_group: options.AsGroups = None,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    output: options.Output = "text",
) -> None:
    """Stop managing objects, and leave them running.

    It takes flotil's marks off them and keeps every field. It needs no manifests. It shows
    what it would release and asks first.
    """
    from flotil.cli import arguments, prompt, removing
    from flotil.cli.durations import parse_timeout
    from flotil.engine import api

    report = arguments.begin(ctx, output)
    seconds = parse_timeout(timeout)
    bundle = arguments.named_bundle(bundle_file, name, namespace)
    only = objects or None
    if not (yes or dry_run):
        prompt.require_terminal(report)
    cluster = arguments.cluster_from(kubeconfig, context, as_user, as_group)
    removing.remove(
        report,
        cluster,
        preview=lambda: api.plan_release(bundle, cluster, objects=only, timeout=seconds),
        act=lambda confirmed, on_event: api.release(
            bundle, cluster, objects=only, confirmed=confirmed, timeout=seconds, on_event=on_event
        ),
        question="Release the above from" if only else "Release all of",
        yes=yes,
        dry_run=dry_run,
        timeout=seconds,
    )
