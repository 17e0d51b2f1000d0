"""The `flotil ui` command."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flotil.cli import flags, signals
from flotil.cli.errors import UsageError
from flotil.cli.flags import Values, option
from flotil.cli.report import open_report

if TYPE_CHECKING:
    from flotil.fleet.registry.fleet import Fleet
    from flotil.project import Project
    from flotil.ui import Oidc

OidcIssuer = Annotated[
    str | None, option("--oidc-issuer URL", "Offer sign-in at this issuer, which the hub trusts.")
]
OidcClientId = Annotated[str | None, option("--oidc-client-id ID", "Sign in as this OIDC client.")]
OidcScope = Annotated[
    Values, option("--oidc-scope SCOPE", "Ask for this, not for email and profile (repeatable).")
]


def ui(
    ctx: typer.Context,
    *,
    project: Annotated[
        Values,
        option(
            "--project -p FILE",
            "Show this project, which with --hub may be a name. Without --hub, the default is "
            "./flotil.yaml.",
        ),
    ] = None,
    every: Annotated[
        bool, option("--all -A", "Show every bundle found, even beside a flotil.yaml.")
    ] = False,
    clusters: flags.ClusterFlags,
    direct: Annotated[
        bool, option("--direct", "With --hub, show the clusters' bundles and not the controller's.")
    ] = False,
    listen: Annotated[
        str, option("--listen ADDR", "Listen here. Port 0 takes any that is free.")
    ] = "127.0.0.1:0",
    url: Annotated[
        str | None, option("--url URL", "Also answer at this address of a proxy with TLS.")
    ] = None,
    refresh: Annotated[str, option("--refresh DURATION", "Ask each cluster this often.")] = "15s",
    shared: Annotated[
        bool, option("--shared", "Have people sign in, and act with their own rights on the hub.")
    ] = False,
    session: Annotated[
        str | None, option("--session DURATION", "End a sign-in after this long, not after 8h.")
    ] = None,
    oidc_issuer: OidcIssuer = None,
    oidc_client_id: OidcClientId = None,
    oidc_scope: OidcScope = None,
) -> None:
    """Serve the dashboard until Ctrl-C, and print its URL on the first line.

    It acts with your kubeconfig, and answers only to the token in that URL. With --shared, the hub
    is the current context unless --hub names one, and an OIDC client's secret is read from
    FLOTIL_OIDC_CLIENT_SECRET.
    """
    import asyncio
    import gc

    from flotil.cli import arguments
    from flotil.ui import SignIn, serve

    report = open_report(ctx, "text")
    oidc, sign_in = oidc_from(oidc_issuer, oidc_client_id, oidc_scope), None
    if shared:
        lifetime = arguments.parse_timeout("8h" if session is None else session, "--session")
        sign_in = SignIn(lifetime=lifetime, oidc=oidc)
    elif oidc or session is not None:
        raise UsageError(f"{'--oidc-issuer' if oidc else '--session'} needs --shared")
    if direct and not clusters.hub:
        raise UsageError("--direct can be used only with --hub")
    arguments.refuse_together({"--all": every, "-p": project})
    on_hub = shared or bool(clusters.hub)
    chosen = _project_from(project, by_default=not (every or on_hub), may_be_a_name=on_hub)
    if shared and not clusters.hub:
        fleet = _current_hub(clusters)
    else:
        fleet = arguments.fleet_from(clusters, project=None if isinstance(chosen, str) else chosen)
    seconds = arguments.parse_timeout(refresh, "--refresh")

    async def work() -> None:
        async with serve(
            fleet,
            project=chosen,
            listen=listen,
            url=url,
            sign_in=sign_in,
            direct=direct,
            refresh=seconds,
        ) as server:
            report.out.write(f"{server.url}\n")
            if not shared:
                report.err.say("Whoever has this link acts as you. Press Ctrl-C to stop.", "dim")
            await asyncio.Event().wait()

    gc.set_threshold(20_000)  # Unlike other commands, it runs for long enough to gather garbage.
    signals.run(work)


def oidc_from(issuer: str | None, client_id: str | None, scopes: Values) -> "Oidc | None":
    from flotil.controller.install.dashboard import OIDC_SECRET_VARIABLE
    from flotil.ui import Oidc

    if issuer is None and client_id is None and not scopes:
        return None
    if issuer is None or client_id is None:
        raise UsageError("OIDC needs both --oidc-issuer and --oidc-client-id")
    secret = os.environ.get(OIDC_SECRET_VARIABLE) or None
    wanted = tuple(scopes or Oidc.scopes)
    return Oidc(issuer=issuer, client_id=client_id, client_secret=secret, scopes=wanted)


def _project_from(
    given: Values, *, by_default: bool, may_be_a_name: bool
) -> "Project | str | None":
    from flotil.cli import arguments

    named = arguments.single_nonempty("-p", given, "project")
    is_path = named and (os.sep in named or named.endswith((".yaml", ".yml")))
    if named and may_be_a_name and not (is_path or Path(named, "flotil.yaml").exists()):
        return named
    return arguments.project_from(flags.BundleFlags(project=given)) if given or by_default else None


def _current_hub(given: flags.ClusterFlags) -> "Fleet":
    """Return the fleet of the current context or, in a Pod, of its own cluster."""
    from flotil.fleet.registry.fleet import Fleet

    others = {"--context": given.context, "--fleet": given.fleet, "--as": given.as_user}
    others |= {"--as-group": given.as_group, "--hub-namespace": given.hub_namespace}
    if flag := next((flag for flag, value in others.items() if value is not None), None):
        raise UsageError(f"with --shared, {flag} needs --hub")
    return Fleet.from_hub(
        kubeconfig=given.kubeconfig,
        allow_exec=given.allow_exec,
        allow_files=given.allow_files,
        allow_hub_identity=given.allow_hub_identity,
        access_providers=given.access_providers,
    )
