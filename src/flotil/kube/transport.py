"""Send HTTP requests to one API server, with credentials, a concurrency limit and retries.

Only flotil's own errors leave this module, and redirects are never followed.
"""

import asyncio
import contextlib
import copy
import math
import os
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar, cast
from urllib.parse import urlencode

import aiohttp
from yarl import URL

from flotil.errors import ClusterError, InputError
from flotil.kube import tls, wire
from flotil.kube.config import Config
from flotil.kube.credentials import Credential, CredentialProvider
from flotil.kube.errors import CredentialError, UnreachableError
from flotil.kube.network_errors import NETWORK_ERRORS, diagnose
from flotil.kube.proxy import check_proxy, proxy_from_environment
from flotil.kube.retry import Fault, Retries, Timeouts
from flotil.manifests import Json

MAX_EVENT_BYTES = 64 * 2**20

_T = TypeVar("_T")
_NO_LIMIT = contextlib.nullcontext()
_LONGEST_TURN_WAIT = 1.0


@dataclass(frozen=True, slots=True, repr=False)
class _HttpRequest:
    method: str
    path: str
    query: Mapping[str, str] | None = None
    accept: str = wire.JSON
    body: bytes | None = None
    content_type: str = wire.JSON
    warn: Callable[[str], None] | None = None
    retry_5xx: bool = True
    stream: bool = False
    etag: str = ""


_PROBE = _HttpRequest("GET", "/version")


class Transport:
    def __init__(
        self, config: Config, concurrency: int, timeouts: Timeouts, max_depth: int | None = None
    ) -> None:
        self._config, self._timeouts, self._max_depth = config, timeouts, max_depth
        self._base = _base_url(config)
        self._secure = self._base.startswith("https:")
        self._proxy = config.proxy_url or proxy_from_environment(self._base, os.environ)
        if config.proxy_url:
            check_proxy(config.proxy_url, f"{config.name}: proxy-url")
        self._socks = bool(self._proxy and self._proxy.lower().startswith("socks"))
        self._headers = wire.common_headers(config)
        self._credentials = CredentialProvider(config)
        self._slots = asyncio.Semaphore(concurrency)
        self._session: aiohttp.ClientSession | None = None
        self._tls: tuple[tuple[bytes, bytes] | None, ssl.SSLContext] | None = None
        self._answered = False
        self.written_at = -math.inf
        self._fatal_error: ClusterError | None = None
        self._closed = False
        self._shared: Transport | None = None
        self._reads: asyncio.Semaphore | None = None
        self._validated: dict[str, tuple[str, Any]] = {}

    def limited(self, concurrency: int) -> "Transport":
        """Return a transport that sends through this one, with a limit of its own."""
        other = copy.copy(self)
        other._shared, other._slots, other._fatal_error = self, asyncio.Semaphore(concurrency), None
        return other

    def with_few_reads(self, count: int) -> "Transport":
        """Return a transport that shares this one's limit, and sends only `count` reads at once."""
        other = copy.copy(self)
        other._shared, other._reads = self._shared or self, asyncio.Semaphore(count)
        return other

    async def close(self) -> None:
        self._closed = True
        await self._credentials.close()
        if self._session is not None:
            await self._session.close()

    async def call(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, str] | None = None,
        accept: str = wire.JSON,
        body: bytes | None = None,
        content_type: str = wire.JSON,
        warn: Callable[[str], None] | None = None,
        retry_5xx: bool = True,
    ) -> Json:
        request = _HttpRequest(method, path, query, accept, body, content_type, warn, retry_5xx)
        return self.decode((await self._call(request))[1])

    async def get_parsed(self, path: str, accept: str, parse: Callable[[bytes], _T]) -> _T:
        """Get a document and parse it, unless its ETag shows that the last result still holds."""
        etag, parsed = self._validated.get(path, ("", None))
        response, data = await self._call(_HttpRequest("GET", path, accept=accept, etag=etag))
        if response.status != 304:
            parsed, etag = parse(data), response.headers.get("ETag", "")
            self._validated[path] = etag if etag.isascii() and etag.isprintable() else "", parsed
        return cast(_T, parsed)

    def decode(self, data: bytes) -> Json:
        reply = wire.decode(data or b"{}", self._max_depth)
        if reply is None:
            raise self.not_kubernetes()
        return reply

    async def _call(self, request: _HttpRequest) -> tuple[aiohttp.ClientResponse, bytes]:
        earlier, sender = self._fatal_error, self._shared or self
        turn = _turn(self._reads) if self._reads and request.method == "GET" else _NO_LIMIT
        # A request keeps its slot while it backs off, so that an overloaded server gets less load.
        async with turn, self._slots:
            # If the cluster went down while this request queued, fail without another timeout.
            if self._fatal_error is not None and self._fatal_error is not earlier:
                raise copy.copy(self._fatal_error)
            try:
                return await sender._send_with_retries(request)
            except (CredentialError, UnreachableError) as error:
                if self._slots.locked() and await sender._cluster_is_down():
                    self._fatal_error = error
                raise

    async def stream(
        self, path: str, query: Mapping[str, str], accept: str
    ) -> AsyncGenerator[Json, None]:
        """Yield the JSON lines of a watch. They end without error if the connection is lost."""
        response, _ = await (self._shared or self)._send_with_retries(
            _HttpRequest("GET", path, query, accept, stream=True)
        )
        pending = bytearray()
        try:
            async for chunk in response.content.iter_any():
                *ends, rest = chunk.split(b"\n")
                for end in ends:
                    line, pending = pending + end, bytearray()
                    if (event := wire.decode(line, self._max_depth)) is not None:
                        yield event
                    elif line.strip():
                        raise self.not_kubernetes()
                pending += rest
                if len(pending) > MAX_EVENT_BYTES:
                    raise self.not_kubernetes()
        except NETWORK_ERRORS:
            return
        finally:
            response.close()

    async def _send_with_retries(
        self, request: _HttpRequest
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        retries = Retries(self._timeouts)
        refreshed = False
        while True:
            credential = await self._credentials.get()
            retry_after = 0.0
            error: ClusterError
            try:
                if request.method != "GET" and not self._answered:
                    # A write may wait on a slow webhook, so only a read detects a dead server soon.
                    await self._send(_PROBE, credential)
                response, data = await self._send(request, credential)
            except NETWORK_ERRORS as cause:
                fault, error = diagnose(cause, self._config, self._proxy)
            else:
                if response.status == 401:
                    if refreshed or await self._credentials.refresh(credential) == credential:
                        raise self._unauthorized(credential)
                    refreshed = True
                    continue
                if response.status == 406 and request.accept != wire.JSON:
                    request = replace(request, accept=wire.JSON)
                    continue
                if response.status == 304 and request.etag:
                    return response, data
                api_error = (
                    wire.api_error(response.status, data) if response.status >= 300 else None
                )
                if api_error is None or not api_error.retryable:
                    if request.warn is not None:
                        for text in wire.warnings(response.headers.getall("Warning", ())):
                            request.warn(text)
                    if api_error is None:
                        return response, data
                    raise api_error
                error = api_error
                fault = Fault.THROTTLED if response.status == 429 else Fault.SERVER
                retry_after = wire.retry_after(response.headers.get("Retry-After", ""))
            if not request.retry_5xx and fault is Fault.SERVER:
                raise error
            delay = retries.delay(
                fault, now=time.monotonic(), has_answered=self._answered, retry_after=retry_after
            )
            if delay is None:
                raise error
            refreshed = False
            await asyncio.sleep(delay)

    async def probe(self) -> None:
        sender = self._shared or self
        credential = await sender._credentials.get()
        try:
            async with asyncio.timeout(self._timeouts.first_answer):
                response, _ = await sender._send(_PROBE, credential)
        except NETWORK_ERRORS as cause:
            raise diagnose(cause, self._config, self._proxy)[1] from None
        if response.status >= 500:  # A load balancer may answer for a server that is down.
            raise self.not_kubernetes()

    async def _cluster_is_down(self) -> bool:
        """Tell a failing cluster from one failing path, such as that of an aggregated API."""
        credential = self._credentials.current
        if credential is None or not self._answered:
            return True
        try:
            async with asyncio.timeout(self._timeouts.first_answer):
                response, _ = await self._send(_PROBE, credential)
        except (*NETWORK_ERRORS, CredentialError):
            return True
        return response.status == 401

    async def _send(
        self, request: _HttpRequest, credential: Credential
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        """Make one attempt, and read the body unless the request is a watch."""
        headers = [*self._headers, ("Accept", request.accept)]
        if credential.authorization:
            headers.append(("Authorization", credential.authorization))
        if request.etag:
            headers.append(("If-None-Match", request.etag))
        if request.body is not None:
            headers.append(("Content-Type", request.content_type))
        query = f"?{urlencode(request.query)}" if request.query else ""
        timeouts = self._timeouts
        wait = timeouts.answer if self._answered else timeouts.first_answer
        read_timeout = timeouts.watch + timeouts.connect if request.stream else timeouts.answer
        session = self._get_session()
        # aiohttp's read timeout starts only once the request is sent, which may itself stall.
        async with asyncio.timeout(wait):
            response = await session.request(
                request.method,
                URL(f"{self._base}{request.path}{query}", encoded=True),
                headers=headers,
                data=request.body,
                allow_redirects=False,
                ssl=self._tls_context(credential),
                server_hostname=self._config.tls_server_name if self._secure else None,
                proxy=None if self._socks else self._proxy,
                timeout=aiohttp.ClientTimeout(connect=timeouts.connect, sock_read=read_timeout),
            )
        if request.stream and response.status < 300:
            data = b""
        else:
            data = await response.read()
        self._answered = True
        if request.method != "GET" and response.status < 300:
            self.written_at = time.monotonic()
        return response, data

    def _get_session(self) -> aiohttp.ClientSession:
        if self._closed:
            raise ClusterError(f"{self._config.name}: the connection is closed")
        if self._session is None:
            idle = self._timeouts.idle
            connector: aiohttp.BaseConnector
            if self._proxy and self._socks:
                from flotil.kube.socks import SocksConnector  # python-socks is slow to import.

                connector = SocksConnector(self._proxy, idle)
            else:
                connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=idle)
            self._session = aiohttp.ClientSession(
                connector=connector,
                cookie_jar=aiohttp.DummyCookieJar(),
                max_field_size=2**16,  # For long warnings.
            )
        return self._session

    @cached_property
    def _proxy_context(self) -> ssl.SSLContext | bool:
        """The TLS context for a plain HTTP server, which may be behind an HTTPS proxy."""
        secure = (self._proxy or "").lower().startswith("https:")
        return tls.create_context(self._config.name, None) if secure else True

    def _tls_context(self, credential: Credential) -> ssl.SSLContext | bool:
        if not self._secure:
            return self._proxy_context
        # aiohttp pools connections by context, so a new certificate gets new connections.
        if self._tls is None or self._tls[0] != credential.certificate:
            config = self._config
            context = tls.create_context(
                config.name, config.ca_data, insecure=config.insecure_skip_tls_verify
            )
            if credential.certificate:
                tls.load_client_certificate(context, config.name, *credential.certificate)
            self._tls = credential.certificate, context
        return self._tls[1]

    def _unauthorized(self, credential: Credential) -> CredentialError:
        name = self._config.name
        if credential == Credential():
            plain = "" if self._secure else " Credentials in a kubeconfig are sent over https only."
            return CredentialError(
                f"{name}: the server wants credentials (401), and this context has none",
                remedy=f"Check the context's user in the kubeconfig.{plain}",
            )
        return CredentialError(
            f"{name}: the server rejected the credentials (401)",
            remedy="They may have expired. Log in again, or get a new kubeconfig.",
        )

    def not_kubernetes(self) -> UnreachableError:
        return UnreachableError(
            f"{self._config.name}: {self._config.server} does not answer like a Kubernetes API",
            remedy="Check the kubeconfig's server, and any login page or proxy in front of it.",
        )


@contextlib.asynccontextmanager
async def _turn(reads: asyncio.Semaphore) -> AsyncIterator[None]:
    """Wait for other reads, but not for long, since one that hangs must not hold up the rest."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_TURN_WAIT):
                await reads.acquire()
                stack.callback(reads.release)
        yield


def _base_url(config: Config) -> str:
    try:
        url = URL(config.server)
        if url.scheme in ("http", "https") and url.host and url.user is None:
            return str(url.with_query(None).with_fragment(None)).rstrip("/")
    except ValueError:
        pass
    raise InputError(f"{config.name}: the server is not a URL such as https://host:6443")
