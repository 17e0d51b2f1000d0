"""`flotil destroy`."""

from typing import Annotated

import typer

from flotil.cli import options
from flotil.cli.report import Report


def destroy(
    ctx: typer.Context,
    name: options.Name,
    namespace: Annotated[
        list[str] | None,
        typer.Option(
            "--namespace",
            "-n",
            metavar="NAME",
            help="The bundle's namespace. Default: the context's.",
        ),
    ] = None,
    yes: options.Yes = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be deleted, and stop.")
    ] = False,
    no_wait: options.NoWait = False,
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
    from flotil.cli import arguments, prompt, running
    from flotil.cli.durations import parse_timeout
    from flotil.cli.views.documents import plan_data, result_data
    from flotil.cli.views.plans import plan_lines
    from flotil.engine import api
    from flotil.engine.changes import Plan
    from flotil.engine.errors import BundleNotFoundError

    report = arguments.begin(ctx, output)
    seconds = parse_timeout(timeout)
    chosen, where = arguments.name_from(name), arguments.namespace_from(namespace)
    if not (yes or dry_run):
        prompt.require_terminal(report)
    cluster = arguments.cluster_from(kubeconfig, context, as_user, as_group)

    async def preview() -> tuple[Plan, bool]:
        plan = await api.plan_destroy(
            chosen, cluster, namespace=where, delete_data=delete_data, timeout=seconds
        )
        if not (plan.changes or plan.errors):
            # An inventory that lists nothing is still there to be removed.
            try:
                await api.status(chosen, cluster, namespace=where, timeout=seconds)
            except BundleNotFoundError:
                return plan, False
        return plan, True

    if dry_run or not yes:
        previewed = running.on_cluster(report, cluster, preview)
        if previewed is None:
            return
        plan, exists = previewed
        if not exists:
            report.add(cluster.name, text=list, data=lambda: plan_data(plan))
            _say_absent(report, cluster.name, chosen, plan.namespace)
            return
        if dry_run or plan.errors:
            running.show_plan(report, plan)
            return
        running.record(report, cluster.name, (), plan.warnings)
        report.err.print(plan_lines(plan))
        prompt.confirm(report, f"Destroy bundle {plan.namespace}/{chosen} on {cluster.name}?")

    result = running.converge(
        report,
        cluster,
        lambda on_event: api.destroy(
            chosen,
            cluster,
            namespace=where,
            wait=not no_wait,
            delete_data=delete_data,
            timeout=seconds,
            on_event=on_event,
        ),
    )
    if result is None:
        return
    if yes and result.ok and not result.objects:
        report.add(cluster.name, text=list, data=lambda: result_data(result))
        _say_absent(report, cluster.name, chosen, result.namespace)
    else:
        running.show_result(report, result)


def _say_absent(report: Report, cluster: str, name: str, namespace: str) -> None:
    report.warn(
        f"nothing to destroy: {cluster} has no bundle {name} in namespace {namespace}. "
        "`flotil list` shows each bundle's namespace, to give with -n.",
        cluster,
    )
