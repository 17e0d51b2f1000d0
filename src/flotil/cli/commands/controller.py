"""The `flotil controller` command."""

from typing import Annotated

import typer

from flotil.cli import flags
from flotil.cli.flags import Values, option

VALIDATE_ONLY = "flotil.validate-only"
"""`install` sets this key of `ctx.meta` to check a Pod's flags, and start or read nothing."""


def controller(
    *,
    ctx: typer.Context,
    kubeconfig: flags.Kubeconfig = None,
    context: Annotated[str | None, option("--context NAME", "Use this context as the hub.")] = None,
    namespace: Annotated[
        str | None, flags.namespace_option("Keep the replicas' Leases here, not in flotil-system.")
    ] = None,
    listen: Annotated[
        str | None, option("--listen ADDR", "Serve /healthz, /readyz and /metrics here.")
    ] = None,
    webhook_listen: Annotated[
        str | None, option("--webhook-listen ADDR", "Take Git push webhooks here.")
    ] = None,
    dashboard_url: Annotated[
        str | None,
        option("--dashboard-url URL", "Link notifications to the dashboard at this URL."),
    ] = None,
    shared_namespace: Annotated[
        Values,
        option("--shared-namespace NAME", "Let every Bundle use the clusters here (repeatable)."),
    ] = None,
    allow_host: Annotated[
        Values,
        option(
            "--allow-host HOST",
            "Allow sources, brokers and notifications at HOST, HOST:PORT or *.DOMAIN (repeatable).",
        ),
    ] = None,
    default_service_account: Annotated[
        str | None,
        option("--default-service-account NAME", "Impersonate this for Bundles that name none."),
    ] = None,
    separate_approvers: Annotated[
        bool, option("--separate-approvers", "Do not let the right to edit imply that to approve.")
    ] = False,
    allow_exec: flags.AllowExec = False,
    allow_files: flags.AllowFiles = False,
    access_providers: flags.AccessProviders = None,
    conventions: flags.ConventionFlags,
    resync: Annotated[str, option("--resync DURATION", "Reapply ClusterDefs this often.")] = "5m",
    workers: Annotated[int, option("--workers N", "Start this many runs at once.", min=1)] = 16,
    log_format: Annotated[str, option("--log-format FORMAT", "Log as json or text.")] = "json",
    log_level: Annotated[
        str, option("--log-level LEVEL", "Log at debug, info, warning or error.")
    ] = "info",
    lease_seconds: Annotated[int, typer.Option("--lease-seconds", min=2, hidden=True)] = 15,
) -> None:
    """Run the controller, which reconciles a hub's Bundles and ClusterDefs.

    On SIGTERM or Ctrl-C it hands its work over and exits with 0. Give every replica the same flags.
    """
    from flotil.cli import arguments
    from flotil.controller.install import NAMESPACE
    from flotil.controller.manager import run_until_stopped
    from flotil.controller.runtime import logs, sharding
    from flotil.controller.settings import Settings, Timing
    from flotil.fleet.registry.access import read_providers
    from flotil.kube import load_config

    starting = not ctx.meta.get(VALIDATE_ONLY)
    logs.check(log_format, log_level)
    settings = Settings(
        namespace=NAMESPACE if namespace is None else namespace,
        listen=listen,
        webhook_listen=webhook_listen,
        dashboard_url=dashboard_url,
        shared_namespaces=frozenset(shared_namespace or ()),
        hosts=tuple(allow_host or ()),
        default_service_account=default_service_account,
        separate_approvers=separate_approvers,
        allow_exec=allow_exec,
        allow_files=allow_files,
        providers=read_providers(access_providers) if access_providers and starting else {},
        workers=workers,
        definitions=arguments.conventions_from(conventions),
        resync=arguments.parse_timeout(resync, "--resync"),
        timing=Timing(leases=sharding.LeaseTiming(lease=lease_seconds)),
    )
    if starting:
        logs.configure(log_format, log_level)
        run_until_stopped(load_config(kubeconfig, context), settings)
