"""Put the dashboard together, and run it."""

import contextlib
import logging
import traceback
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from flotil.controller.runtime.server import parse_address
from flotil.errors import FlotilError, InputError, Suggestion
from flotil.fleet.registry.fleet import Fleet
from flotil.project import Project
from flotil.ui.access.guards import HEADERS, Origins
from flotil.ui.access.routes import session_routes
from flotil.ui.access.sessions import Access, LinkAccess, Sessions
from flotil.ui.access.settings import Oidc, SignIn, is_loopback, public_url
from flotil.ui.access.viewer import Viewer
from flotil.ui.errors import error_data, status_of
from flotil.ui.pages import page_routes
from flotil.ui.routes import Api, respond
from flotil.ui.sources.choice import open_source
from flotil.util.tasks import task_group

if TYPE_CHECKING:
    from flotil.ui.access.oidc import OidcClient

_log = logging.getLogger(__name__)

_MAX_BODY = 64 * 1024
_EVERY_INTERFACE = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Server:
    """A running dashboard. Without a sign-in, its `url` holds the token that opens it."""

    url: str = field(repr=False)
    port: int


@contextlib.asynccontextmanager
async def serve(
    fleet: Fleet,
    *,
    project: Project | str | None = None,
    listen: str = "127.0.0.1:0",
    url: str | None = None,
    sign_in: SignIn | None = None,
    direct: bool = False,
    refresh: float = 15,
) -> AsyncIterator[Server]:
    """Serve the dashboard of a fleet, which need not be open, until the block ends.

    A hub shows its controller's resources, unless it has none or `direct` is set. `project` may
    also be the name of a hub's Project. `url` is where a proxy makes it reachable. Each cluster is
    asked every `refresh` seconds.
    """
    host, port = parse_address(listen)
    origins = Origins(public_url(url) if url is not None else None)
    if not (origins.public or host in _EVERY_INTERFACE or is_loopback(host)):
        remedy = Suggestion("Put a proxy with TLS before it, and give its address as --url.")
        raise InputError(f"at {listen}, tokens would cross the network in the clear", remedy=remedy)
    if not refresh > 0:
        raise InputError(f"refresh must be above 0, not {refresh}")
    if sign_in and fleet._registry.user_is_given:
        raise InputError(
            "a shared dashboard reads each member as the Bundle's own account, and no other",
            remedy=Suggestion("Leave out --as."),
        )
    oidc = _oidc_client(sign_in.oidc, origins) if sign_in and sign_in.oidc else None
    async with contextlib.AsyncExitStack() as stack:
        chosen = await stack.enter_async_context(
            open_source(fleet, project, direct=direct, refresh=refresh)
        )
        access: Access
        if sign_in is None:
            access = LinkAccess(Viewer(chosen.hub, is_owner=True))
        elif chosen.hub is None:
            raise InputError(
                "only a hub with flotil's CRDs can tell what each person may see",
                remedy=Suggestion("Use --hub, without --direct or the files of a project."),
            )
        else:
            access = Sessions(chosen.hub._config, sign_in, origins)
            stack.push_async_callback(access.aclose)
        api = Api(chosen.source, access)
        app = web.Application(middlewares=[_guard(origins)], client_max_size=_MAX_BODY)
        app.on_response_prepare.append(_add_headers)
        app.add_routes([web.get("/healthz", _healthz)])
        app.add_routes([*session_routes(access, chosen.source.info, oidc), *api.routes()])
        app.add_routes(page_routes(access))
        # An access log would hold the link's token.
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, handler_cancellation=True)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        stack.push_async_callback(api.aclose)
        try:
            await web.TCPSite(runner, host or None, port).start()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"cannot listen on {listen}: {getattr(error, 'strerror', None) or 'bad host name'}",
                remedy=Suggestion("Give --listen another address. Port 0 takes any that is free."),
            ) from None
        host, port = min(runner.addresses, key=len)[:2]
        host = _EVERY_INTERFACE.get(host, host)
        origin = origins.public or f"http://{f'[{host}]' if ':' in host else host}:{port}"
        query = f"?token={access.token}" if isinstance(access, LinkAccess) else ""
        async with task_group() as tasks:
            reading = tasks.create_task(chosen.source.run())
            yield Server(f"{origin}/{query}", port)
            reading.cancel()


def _oidc_client(settings: Oidc, origins: Origins) -> "OidcClient":
    if not all(map(find_spec, ("authlib", "httpx2"))):
        raise InputError("OIDC needs flotil's oidc extra", remedy="Install flotil[oidc].")
    from flotil.ui.access.oidc import OidcClient

    return OidcClient(settings, origins)


def _guard(origins: Origins) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if handler is not _healthz:  # The kubelet asks at the Pod's address.
                origins.check(request)
            return await handler(request)
        except FlotilError as error:
            return respond(request, {"error": error_data(error)}, status_of(error))
        except (web.HTTPException, ConnectionError):
            raise
        except Exception as error:
            # The exception's text may quote a Secret, so only its type and place are reported.
            place = traceback.extract_tb(error.__traceback__)[-1]
            text = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
            _log.error("unexpected %s", text)
            fault = FlotilError(f"unexpected {text}", remedy="Please report this fault in flotil.")
            return respond(request, {"error": error_data(fault)}, 500)

    return guard


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")


async def _healthz(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")
