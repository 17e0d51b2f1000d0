"""`flotil status`."""

from typing import Annotated

import typer

from flotil.cli import options
from flotil.cli.errors import UsageError


def status(
    ctx: typer.Context,
    name: options.Name = None,
    files: Annotated[
        list[str] | None,
        typer.Option(
            "--filename",
            "-f",
            metavar="PATH",
            help="The bundle's manifests, as for apply, to judge drift exactly. Repeatable.",
        ),
    ] = None,
    bundle_file: options.BundleFile = None,
    namespace: options.Namespace = None,
    label: options.Labels = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Contexts = None,
    as_user: options.AsUser = None,
    as_group: options.AsGroups = None,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    output: options.Output = "text",
) -> None:
    """Show the health and drift of a bundle's objects.

    Without -f or -b, drift is judged from what the last apply recorded. The exit status is 0
    whenever there is a report, however bad; to fail on drift, use `flotil diff`.
    """
    from flotil.cli import arguments, running
    from flotil.cli.durations import parse_timeout
    from flotil.cli.views.documents import status_data
    from flotil.cli.views.overview import status_lines
    from flotil.engine import api

    report = arguments.begin(ctx, output)
    seconds = parse_timeout(timeout)
    if label and not (files or bundle_file):
        raise UsageError("--label is added to manifests, so it needs -f or -b")
    cluster = arguments.cluster_from(kubeconfig, context, as_user, as_group)
    if files or bundle_file:
        bundle = arguments.bundle_from(bundle_file, name, files, namespace, label)
    else:
        bundle = arguments.named_bundle(None, name, namespace)
    subject = bundle if files or bundle_file else bundle.name
    found = running.on_cluster(
        report,
        cluster,
        lambda: api.status(subject, cluster, namespace=bundle.namespace, timeout=seconds),
    )
    if found is not None:
        report.add(cluster.name, text=lambda: status_lines(found), data=lambda: status_data(found))
