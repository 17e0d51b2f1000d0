"""The JSON API, and the stream that tells pages when to ask it again."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from aiohttp import web

from flotil.errors import InputError
from flotil.ui import documents as d
from flotil.ui.access.sessions import Access
from flotil.ui.access.viewer import Viewer
from flotil.ui.errors import NotFoundError
from flotil.ui.sources.base import Source, check_action

_T = TypeVar("_T")
_BETWEEN_EVENTS = 1.0
_HEARTBEAT = 4.0
_COMPRESS_FROM = 16_384


class Api:
    def __init__(self, source: Source, access: Access) -> None:
        self._source, self._access = source, access
        self._actions: set[asyncio.Task[d.Outcome]] = set()
        self._is_stopping = False

    def routes(self) -> list[web.RouteDef]:
        source = self._source
        return [
            self._view("overview", source.overview),
            self._view("clusters", source.clusters),
            self._view("bundle", source.bundle, "bundle"),
            self._view("pending", source.pending, "bundle"),
            self._view("target", source.target, "bundle", "cluster"),
            self._view("object", source.live_object, "bundle", "cluster", "object"),
            self._view("history", source.history, "bundle", "cluster?"),
            self._view("diff", self._diff, "bundle", "cluster", "from?", "to?"),
            web.get("/api/events", self._events, allow_head=False),
            web.post("/api/actions/preview", self._preview),
            web.post("/api/actions/confirm", self._confirm),
            web.route("*", "/api/{rest:.*}", self._unknown),
        ]

    async def aclose(self) -> None:
        """End the streams, and let any action that is under way clean up."""
        self._is_stopping = True
        self._source.changes.send()
        for task in self._actions:
            task.cancel()
        await asyncio.gather(*self._actions, return_exceptions=True)

    def _view(
        self, name: str, read: Callable[..., Awaitable[d.Document]], *parameters: str
    ) -> web.RouteDef:
        """`read` gets the viewer and these query parameters, of which `?` marks an optional one."""

        async def handle(request: web.Request) -> web.Response:
            viewer = self._access.viewer(request)
            values = [request.query.get(each.removesuffix("?")) or None for each in parameters]
            for parameter, value in zip(parameters, values, strict=True):
                if value is None and not parameter.endswith("?"):
                    raise InputError(f"the parameter {parameter} is missing")
            return respond(request, await read(viewer, *values))

        return web.get(f"/api/{name}", handle)

    async def _diff(
        self, viewer: Viewer, bundle: str, cluster: str, before: str | None, after: str | None
    ) -> d.Diff:
        records = (before, after or "latest") if before else after or "latest"
        return await self._source.diff(viewer, bundle, cluster, records)

    async def _preview(self, request: web.Request) -> web.Response:
        viewer, asked = self._access.viewer(request), await body_of(request, d.ActionRequest)
        check_action(asked)
        return respond(request, await self._source.preview(viewer, asked))

    async def _confirm(self, request: web.Request) -> web.Response:
        viewer, asked = self._access.viewer(request), await body_of(request, d.ActionRequest)
        check_action(asked)
        if not asked.digest:
            raise InputError("an action needs the digest of its preview")
        # A rollback must not stop halfway because its page was closed.
        self._actions.add(task := asyncio.create_task(self._source.confirm(viewer, asked)))
        task.add_done_callback(self._actions.discard)
        return respond(request, await asyncio.shield(task))

    async def _events(self, request: web.Request) -> web.StreamResponse:
        """The events hold no data, so each page asks again with its own rights."""
        viewer, changes = self._access.viewer(request, for_data=False), self._source.changes
        headers = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}
        response = web.StreamResponse(headers=headers)
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            while not (viewer.has_expired or self._is_stopping):
                seen = changes.count
                await response.write(b"event: change\ndata: {}\n\n")
                await asyncio.sleep(_BETWEEN_EVENTS)
                await changes.wait(seen, _HEARTBEAT)
            if viewer.has_expired:
                await response.write(b"event: expired\ndata: {}\n\n")
        return response

    async def _unknown(self, request: web.Request) -> web.Response:
        self._access.viewer(request)
        raise NotFoundError("such route")


def respond(request: web.Request, document: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(document)
    headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()[:32]}"'} if status == 200 else {}
    known = request.headers.get("If-None-Match", "").removeprefix("W/")
    if request.method == "GET" and known == headers.get("ETag"):
        return web.Response(status=304, headers=headers)
    response = web.Response(
        status=status, body=body, headers=headers, content_type="application/json"
    )
    if len(body) >= _COMPRESS_FROM:
        response.enable_compression()
    return response


async def body_of(request: web.Request, type_: type[_T]) -> _T:
    try:
        return msgspec.json.decode(await request.read(), type=type_)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        detail = f": {error}" if isinstance(error, msgspec.ValidationError) else ""
        raise InputError(f"the request's body is not valid{detail[:200]}") from None
