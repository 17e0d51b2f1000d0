"""Serve the files of `static/`, which hold no data. Any path that has no route is the one page."""

from pathlib import Path

from aiohttp import web

from flotil.ui.access.sessions import Access, LinkAccess
from flotil.ui.errors import SignedOutError

_STATIC = Path(__file__).with_name("static")
# The system's own table may lack a type, and a browser runs no module of the wrong one.
_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".json": "application/json",
    ".png": "image/png",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}


def page_routes(access: Access) -> list[web.RouteDef]:
    files = {
        path.relative_to(_STATIC).as_posix(): path
        for path in _STATIC.rglob("*")
        if path.suffix in _TYPES
    }

    async def static(request: web.Request) -> web.StreamResponse:
        if (path := files.get(request.match_info["name"])) is None:
            raise web.HTTPNotFound
        headers = {"Content-Type": _TYPES[path.suffix], "Cache-Control": "no-cache"}
        return web.FileResponse(path, headers=headers)

    async def page(request: web.Request) -> web.Response:
        body = (_STATIC / "index.html").read_bytes()
        response = web.Response(body=body, content_type="text/html", charset="utf-8")
        try:
            access.viewer(request, for_data=False)
        except SignedOutError:
            response.set_status(401)
        else:
            if isinstance(access, LinkAccess):
                access.remember(request, response)
        return response

    return [web.get("/static/{name:.*}", static), web.get("/{rest:.*}", page)]
