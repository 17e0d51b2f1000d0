"""`flotil list`."""

from typing import Annotated

import typer

from flotil.cli import options


def list_bundles(
    ctx: typer.Context,
    namespace: Annotated[
        list[str] | None,
        typer.Option(
            "--namespace", "-n", metavar="NAME", help="Only this namespace. Default: all of them."
        ),
    ] = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Contexts = None,
    as_user: options.AsUser = None,
    as_group: options.AsGroups = None,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    output: options.Output = "text",
) -> None:
    """List the bundles on a cluster."""
    from flotil.cli import arguments, running
    from flotil.cli.durations import parse_timeout
    from flotil.cli.views.documents import bundles_data
    from flotil.cli.views.overview import bundle_lines
    from flotil.engine import api
    from flotil.engine.model.overview import BundleSummary
    from flotil.kube import ApiError

    report = arguments.begin(ctx, output)
    seconds = parse_timeout(timeout)
    where = arguments.namespace_from(namespace)
    cluster = arguments.cluster_from(kubeconfig, context, as_user, as_group)

    async def search() -> list[BundleSummary]:
        nonlocal where
        try:
            return await api.list_bundles(cluster, namespace=where, timeout=seconds)
        except ApiError as error:
            if where is not None or error.status != 403:
                raise
        where = cluster.namespace
        report.warn(
            f"you may not list all namespaces, so this is only {where}; choose another with -n",
            cluster.name,
        )
        return await api.list_bundles(cluster, namespace=where, timeout=seconds)

    found = running.on_cluster(report, cluster, search)
    if found is None:
        return
    report.add(
        cluster.name, text=lambda: bundle_lines(found), data=lambda: bundles_data(found, where)
    )
    if not found:
        scope = f"namespace {where}" if where else "any namespace"
        report.err.say(f"{cluster.name} has no bundles in {scope}.")
