"""Serve /hooks/NAMESPACE/SECRET on every replica, and pass each signed push to the leader.

Only Secrets with the label are keys, and they are cached, so a stranger's request costs the hub
nothing. A hook that does not exist answers as one with another key does. Each tenant has its own
limits, and unsigned requests do not count against signed ones.
"""

import asyncio
import base64
import contextlib
import logging
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import Counter

from flotil.controller.bundle.pushes import poll_now
from flotil.controller.bundle.resources import BundleResource
from flotil.controller.hub import HubContext
from flotil.controller.project.resources import ProjectResource
from flotil.controller.runtime.informer import Informer, ObjectKey
from flotil.controller.runtime.server import listening
from flotil.controller.webhooks import senders
from flotil.controller.webhooks.limits import TokenBucket
from flotil.controller.webhooks.senders import Push
from flotil.errors import ClusterError
from flotil.kube import SECRETS
from flotil.manifests import Json, dig
from flotil.notify import signatures

LABEL = "flotil.dev/webhook"
PUSHED = "flotil.dev/pushed"
"""The annotation by which another replica passes a push to the leader."""
MAX_BYTES = 3 << 20
BURST, PER_SECOND = 60, 2.0

_MIN_KEY = 16
_READ_SECONDS = 10.0
_MAX_READING = 4 * MAX_BYTES
"""The bytes of one tenant's bodies that may be in memory at once."""
_SMALL = 64 << 10
"""A body of the usual size is read even while large ones take that room."""

_log = logging.getLogger(__name__)


@dataclass
class _TenantLimits:
    signed: TokenBucket = field(default_factory=lambda: TokenBucket(BURST, PER_SECOND))
    unsigned: TokenBucket = field(default_factory=lambda: TokenBucket(BURST, PER_SECOND))
    reading: int = 0


class WebhookReceiver:
    def __init__(self, hub: HubContext) -> None:
        self._hub = hub
        self._keys = Informer(hub.client, SECRETS, _key_of, labels=f"{LABEL}=true")
        self.informers: list[Informer[Any]] = [self._keys] if hub.settings.webhook_listen else []
        self._limits = defaultdict[str, _TenantLimits](_TenantLimits)
        self._answers = Counter(
            "flotil_webhooks",
            "Push webhooks, by answer.",
            ["status"],
            registry=hub.metrics.registry,
        )
        self._keys.on_change.append(lambda key, *_: self._limits.pop(key.namespace, None))
        hub.cache.bundles.on_change.append(self._annotated)
        hub.projects.on_change.append(self._annotated)

    def serve(self, listen: str) -> contextlib.AbstractAsyncContextManager[str]:
        """Serve while the context is open, and yield the HOST:PORT that was bound."""
        app = web.Application()
        app.router.add_post("/hooks/{namespace}/{name}", self._handle)
        # aiohttp would log a stranger's malformed request as an error, with its bytes.
        silent = logging.Logger(__name__, logging.CRITICAL)
        options = {"logger": silent, "auto_decompress": False, "keepalive_timeout": 30}
        return listening(app, listen, "--webhook-listen", **options)

    async def _handle(self, request: web.Request) -> web.Response:
        try:
            text = await self._receive(request)
        except web.HTTPException as refusal:
            self._answers.labels(refusal.status).inc()
            refusal.force_close()
            raise
        except Exception as error:
            _log.error("unexpected error in a webhook", exc_info=error)
            raise
        self._answers.labels(202).inc()
        return web.Response(status=202, text=f"{text}\n")

    async def _receive(self, request: web.Request) -> str:
        if not self._hub.started:
            raise web.HTTPServiceUnavailable(text="the controller is starting or stopping\n")
        hook = ObjectKey(request.match_info["namespace"], request.match_info["name"])
        key = self._keys.items.get(hook)
        limits = self._limits[hook.namespace if key else ""]
        body = await _read(request, limits)
        is_signed = senders.is_signed(request.headers, body, key or secrets.token_bytes())
        if not (limits.signed if is_signed else limits.unsigned).take():
            raise _too_many()
        if not is_signed:
            raise web.HTTPUnauthorized(text="there is no such hook, or the signature is wrong\n")
        try:
            push = senders.read_push(request.headers, body)
        except ValueError:
            raise web.HTTPBadRequest(
                text='the body is not JSON like {"repository": URL}\n'
            ) from None
        if push is None:
            return "this event is not a push, so nothing is polled"
        return f"polling for {await self._poll(hook.namespace, push)} Bundles and Projects"

    async def _poll(self, namespace: str, push: Push) -> int:
        hub = self._hub
        found = poll_now(hub, push.urls, push.refs, namespace)
        if found and not hub.sharding.is_leader:
            project = hub.projects.items.get(found[0].key)
            cache = hub.projects if project and project.meta is found[0] else hub.cache.bundles
            value = msgspec.json.encode([secrets.token_hex(4), *push]).decode()
            patch = {"metadata": {"annotations": {PUSHED: value}}}
            try:
                await hub.client.patch(cache.resource, *found[0].key, patch)
            except ClusterError as error:
                _log.warning("cannot pass a push to the leader: %s", error)
                raise web.HTTPServiceUnavailable(text="the hub cannot be reached\n") from None
        return len(found)

    def _annotated(
        self,
        key: ObjectKey,
        old: BundleResource | ProjectResource | None,
        new: BundleResource | ProjectResource | None,
    ) -> None:
        value = new and new.meta.annotations.get(PUSHED)
        if value and old and value != old.meta.annotations.get(PUSHED):
            with contextlib.suppress(msgspec.DecodeError):  # A tenant may have written it.
                _, urls, refs = msgspec.json.decode(value, type=tuple[str, list[str], list[str]])
                poll_now(self._hub, urls[:10], refs[:10], key.namespace)


async def _read(request: web.Request, limits: _TenantLimits) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_READ_SECONDS):
            while max(len(body), request.content_length or 0) <= MAX_BYTES:
                if not (chunk := await request.content.readany()):
                    return bytes(body)
                body += chunk
                limits.reading += len(chunk)
                if limits.reading > _MAX_READING and len(body) > _SMALL:
                    raise _too_many()
    except TimeoutError:
        raise web.HTTPRequestTimeout from None
    except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
        raise web.HTTPBadRequest from None
    finally:
        limits.reading -= len(body)
    raise web.HTTPRequestEntityTooLarge(MAX_BYTES, request.content_length or len(body))


def _too_many() -> web.HTTPException:
    return web.HTTPTooManyRequests(headers={"Retry-After": "1"})


def _key_of(secret: Json) -> bytes:
    """Return no key in place of one that could be guessed."""
    key = signatures.key_from(base64.b64decode(dig(secret, "data", signatures.KEY) or ""))
    if len(key) < _MIN_KEY:
        problem = "the Secret %s takes no webhooks, as its `key` is shorter than %d characters"
        _log.warning(problem, ObjectKey.of(secret), _MIN_KEY)
        return b""
    return key
