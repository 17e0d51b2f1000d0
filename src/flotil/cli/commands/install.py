"""The `flotil install` command."""

from typing import Annotated, Any

import typer

from flotil.cli import flags
from flotil.cli.commands.controller import VALIDATE_ONLY, controller
from flotil.cli.commands.ui import OidcClientId, OidcIssuer, OidcScope, oidc_from
from flotil.cli.errors import UsageError
from flotil.cli.flags import Values, option, with_groups
from flotil.cli.report import open_report

# The Deployment sets the first two, and a Pod has no kubeconfig.
_RESERVED_FLAGS = ("listen", "namespace", "kubeconfig", "context")
_SHARED_FLAGS = ("allow_exec", "allow_files")


def install(
    ctx: typer.Context,
    *,
    settings: Annotated[
        Values,
        typer.Argument(
            metavar="[-- CONTROLLER FLAGS]",
            help="Pass these flags to `flotil controller`.",
            show_default=False,
        ),
    ] = None,
    crds_only: Annotated[
        bool, option("--crds-only", "Install only the API, for a controller that you run.")
    ] = False,
    no_policies: Annotated[
        bool,
        option("--no-policies", "Leave out the admission policies, as when printing for 1.29."),
    ] = False,
    image: Annotated[
        str | None, option("--image IMAGE", "Run this image, not flotil:VERSION, which you build.")
    ] = None,
    replicas: Annotated[
        int | None, option("--replicas N", "Run this many replicas, not 2.", min=0)
    ] = None,
    webhooks: Annotated[
        bool, option("--webhooks", "Take Git push webhooks, at the Service flotil-webhooks.")
    ] = False,
    ui: Annotated[
        bool, option("--ui", "Run a shared dashboard, at the Service flotil-ui.")
    ] = False,
    ui_url: Annotated[
        str | None, option("--ui-url URL", "Give the address at which your proxy serves it.")
    ] = None,
    oidc_issuer: OidcIssuer = None,
    oidc_client_id: OidcClientId = None,
    oidc_scope: OidcScope = None,
    namespace: Annotated[
        Values, flags.namespace_option("Install in this namespace, not flotil-system.")
    ] = None,
    print_only: Annotated[
        bool, option("--print", "Only print the manifests, which needs no cluster.")
    ] = False,
    adopt: flags.Adopt = False,
    no_wait: flags.NoWait = False,
    connection: flags.ConnectionFlags,
    timeout: flags.TotalTimeout = "5m",
    output: flags.Output = "text",
) -> None:
    """Install the CRDs and the controller, which makes a cluster a hub.

    Run it again to upgrade or to change a setting, with all the flags that should still hold.
    """
    from flotil import api
    from flotil.cli import arguments, running, signals
    from flotil.controller import install as hub
    from flotil.controller.install.admission import policies, served_bindings
    from flotil.controller.install.dashboard import dashboard
    from flotil.controller.install.deployment import IMAGE, PORT, WEBHOOK_PORT, workload
    from flotil.controller.install.rbac import registrar
    from flotil.engine import Bundle, Result, render_bundle

    report = open_report(ctx, output)
    seconds = arguments.parse_timeout(timeout)
    home = hub.NAMESPACE if (given := arguments.namespace_from(namespace)) is None else given
    if crds_only and (settings or webhooks or ui or image is not None or replicas is not None):
        raise UsageError("--crds-only installs no controller, so it takes no settings for one")
    if image is not None and image.split() != [image]:
        raise UsageError("--image is empty, or has a space in it")
    parsed = _parse_controller_flags(ctx, settings) if settings else {}
    argocd, separate = parsed.get("argocd_namespace"), parsed.get("separate_approvers", False)
    count = 2 if replicas is None else replicas
    for_ui = _dashboard_flags(ui_url, oidc_issuer, oidc_client_id, oidc_scope)
    if for_ui and not ui:
        raise UsageError("--ui-url and the OIDC flags are settings of --ui, which is not given")
    links = [f"--dashboard-url={ui_url}"] if ui_url and not parsed.get("dashboard_url") else []
    own = [*[f"--webhook-listen=:{WEBHOOK_PORT}"] * webhooks, *links, *(settings or ())]
    objects = workload(home, image=image or IMAGE, replicas=count, settings=own, webhooks=webhooks)
    if ui:
        # It reaches the members as the controller does, and the hub only under impersonation.
        for_ui = ["ui", "--shared", f"--listen=:{PORT}", "--allow-hub-identity", *for_ui]
        for_ui += [f"--{name.replace('_', '-')}" for name in _SHARED_FLAGS if parsed.get(name)]
        if providers := parsed.get("access_providers"):
            for_ui.append(f"--access-providers={providers}")
        objects += dashboard(home, image=image or IMAGE, arguments=for_ui)
    objects += registrar(argocd) if argocd else []
    objects = [] if crds_only else [*hub.access(home, separate_approvers=separate), *objects]

    def bundle_for(version: str | None) -> Bundle:
        wanted = version and not no_policies and policies(version, separate_approvers=separate)
        return hub.hub_bundle(home, *objects, *wanted or ())

    printed = bundle_for("v1")
    if print_only:
        report.print_objects(signals.run(lambda: render_bundle(printed)))
        return

    cluster = arguments.cluster_from(connection)
    if not (crds_only or image):
        report.warn(f"{IMAGE} is not published: build it from the Dockerfile, or give --image")

    async def apply(on_event: running.OnEvent) -> Result:
        if crds_only:
            await hub.refuse_to_remove_controller(cluster, home)
        served = await served_bindings(cluster._client)
        if not (served or no_policies):
            report.warn(
                "this cluster does not serve ValidatingAdmissionPolicy, so the controller cannot "
                "name approvers, and editors can remove a stage's approval. Install again on 1.30."
            )
        bundle = bundle_for(served.version if served else None)
        return await api.apply(
            bundle, cluster, wait=not no_wait, adopt=adopt, timeout=seconds, on_event=on_event
        )

    running.show_result(report, running.execute(report, cluster, apply))


def _dashboard_flags(
    url: str | None, issuer: str | None, client_id: str | None, scopes: Values
) -> list[str]:
    found = []
    if url is not None:
        from flotil.ui.access.settings import public_url

        found.append(f"--url={public_url(url)}")
    if issuer is not None or client_id is not None or scopes:
        oidc_from(issuer, client_id, scopes)
        found += [f"--oidc-issuer={issuer}", f"--oidc-client-id={client_id}"]
    return [*found, *(f"--oidc-scope={each}" for each in scopes or ())]


def _parse_controller_flags(ctx: typer.Context, settings: list[str]) -> dict[str, Any]:
    """Validate the flags here, since a mistake would show only as a Pod that keeps restarting."""
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(with_groups(controller))
    command = typer.main.get_command(app)
    parsed: Any = command.make_context("controller", list(settings), parent=ctx.find_root())
    for name in _RESERVED_FLAGS:
        if name in parsed.params and parsed.get_parameter_source(name).name == "COMMANDLINE":
            raise UsageError(
                f"--{name} is not a setting of an installed controller",
                remedy="It listens on port 8080, and uses the cluster and namespace that it is in.",
            )
    if parsed.params.get("webhook_listen") is not None:
        remedy = "Give --webhooks before the `--`, which also adds their Service."
        raise UsageError(
            "--webhook-listen is not a setting of an installed controller", remedy=remedy
        )
    parsed.meta[VALIDATE_ONLY] = True
    command.invoke(parsed)
    return dict(parsed.params)
