"""The routes that tell of a session, and that begin and end one."""

import logging
import math
from typing import TYPE_CHECKING

import msgspec
from aiohttp import web
from yarl import URL

from flotil._version import __version__
from flotil.errors import FlotilError
from flotil.ui import documents as d
from flotil.ui.access.sessions import Access, Sessions
from flotil.ui.access.viewer import Viewer
from flotil.ui.errors import BadTokenError, SignedOutError
from flotil.ui.routes import body_of, respond
from flotil.ui.sources.states import time_of

if TYPE_CHECKING:
    from flotil.ui.access.oidc import OidcClient

_log = logging.getLogger(__name__)


class _Token(msgspec.Struct, forbid_unknown_fields=True):
    token: str


def session_routes(
    access: Access, source: d.SourceInfo, oidc: "OidcClient | None"
) -> list[web.RouteDef]:
    def describe(viewer: Viewer | None, token: str | None = None) -> d.Session:
        if viewer is None:
            return d.Session(signed_in=False, methods=access.methods)
        return d.Session(
            signed_in=True,
            methods=access.methods,
            user=viewer.user,
            expires=time_of(viewer.expires) if viewer.expires < math.inf else None,
            source=source,
            version=__version__,
            token=token,
        )

    async def show(request: web.Request) -> web.Response:
        try:
            return respond(request, describe(access.viewer(request)))
        except SignedOutError:
            return respond(request, describe(None))

    routes = [web.get("/api/session", show)]
    if not isinstance(access, Sessions):
        return routes

    async def sign_in(request: web.Request) -> web.Response:
        key, viewer = await access.begin(request, (await body_of(request, _Token)).token)
        response = respond(request, describe(viewer, access.proof(key)))
        access.remember(request, response, key)
        return response

    async def sign_out(request: web.Request) -> web.Response:
        await access.end(request)
        response = respond(request, describe(None))
        access.remember(request, response, "")
        return response

    routes += [web.post("/api/session", sign_in), web.delete("/api/session", sign_out)]
    return routes + (_oidc_routes(access, oidc) if oidc else [])


def _oidc_routes(sessions: Sessions, oidc: "OidcClient") -> list[web.RouteDef]:
    def failed(error: FlotilError, code: str = "oidc-failed") -> web.Response:
        _log.warning("a sign-in by OIDC failed: %s", error.message)
        return web.Response(status=303, headers={"Location": f"/?error={code}"})

    async def login(request: web.Request) -> web.Response:
        try:
            return await oidc.begin(request)
        except FlotilError as error:
            return failed(error)

    async def callback(request: web.Request) -> web.Response:
        try:
            token, page = await oidc.finish(request)
            key, _ = await sessions.begin(request, token)
        except BadTokenError as error:
            response = failed(error, "oidc-untrusted")
        except FlotilError as error:
            response = failed(error, "oidc-denied" if "error" in request.query else "oidc-failed")
        else:
            back = URL(page, encoded=True).update_query(token=sessions.proof(key))
            response = web.Response(status=303, headers={"Location": str(back)})
            sessions.remember(request, response, key)
        oidc.forget(request, response)
        return response

    return [web.get("/auth/login", login), web.get("/auth/callback", callback)]
