"""Download over HTTP, with retries while the host is away. A partial download is an error.

Redirects are followed here, so that each host is checked and none but the first sees a credential.
aiohttp's errors quote URLs, proxies and response bytes, so none of their text is passed on and
none is chained.
"""

import asyncio
import gzip
import io
import tempfile
import zlib
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO
from urllib.parse import urljoin, urlsplit

import aiohttp
from yarl import URL

from flotil.errors import InputError, Suggestion
from flotil.manifests import limits
from flotil.sources.concurrency import run_in_thread
from flotil.sources.inputs import read_bounded
from flotil.sources.model import SourceAccess
from flotil.sources.remote.credentials import SourceCredentials
from flotil.sources.remote.hosts import check_host, require_https
from flotil.sources.remote.retries import (
    AccessRefusedError,
    HostUnavailableError,
    is_unavailable,
    with_retries,
)
from flotil.util.http import describe_failure, retry_after, url_as_written

CONNECT_SECONDS = 30.0
SILENCE_SECONDS = 30.0
TOTAL_SECONDS = 300.0
MAX_REDIRECTS = 10

_REDIRECTS = (301, 302, 303, 307, 308)
_NONE = SourceCredentials()


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str] = field(repr=False)
    body: bytes = field(repr=False)
    """Empty unless the status is 200."""
    url: str = field(repr=False)
    """The URL after the last redirect."""


def same_origin(one: str, other: str) -> bool:
    try:
        a, b = URL(one), URL(other)
        return (a.scheme, a.host, a.port) == (b.scheme, b.host, b.port)
    except ValueError:
        return False


def resolve_url(base: str, reference: str, name: str) -> str:
    """Resolve a link in a server's response."""
    with suppress(ValueError):  # The error may quote the URL.
        return urljoin(base, reference)
    raise InputError(f"{name}: the server gave a link that is not a valid URL")


async def get(
    url: str,
    *,
    name: str,
    access: SourceAccess,
    credentials: SourceCredentials = _NONE,
    headers: Mapping[str, str] | None = None,
    tolerate: Collection[int] = (),
    form: Mapping[str, str] | None = None,
    archive: bool = False,
    into: IO[bytes] | None = None,
) -> Response:
    """A status that is neither 200 nor tolerated is an error. A `form` makes this a POST.

    With `archive` the file is itself a .gz, and is returned as one whatever its Content-Encoding.
    With `into` the body replaces that file's content, and is not held in memory.
    """
    read = partial(_save, name=name, into=into) if into else partial(_body, name=name, gz=archive)
    sent = {"Accept-Encoding": "identity" if archive else "gzip", **(headers or {})}

    async def attempt() -> Response:
        try:
            async with asyncio.timeout(TOTAL_SECONDS):
                response = await _follow(url, name, access, credentials, sent, form, read)
        except (aiohttp.ClientError, OSError, ValueError, EOFError, zlib.error) as error:
            failure = describe_failure(error)
        else:
            if response.status == 200 or response.status in tolerate:
                return response
            raise _status_error(response, name)
        kind = HostUnavailableError if failure.retryable else InputError
        raise kind(f"{name}: {failure.problem}", remedy=failure.remedy)

    return await with_retries(attempt)


def _status_error(response: Response, name: str) -> InputError:
    problem = f"{name}: the server answered with HTTP status {response.status}"
    if not is_unavailable(response.status):
        remedy = "Check the URL, and the credentials if it needs a login."
        return AccessRefusedError(problem, remedy=remedy)
    wait = retry_after(response.headers)
    remedy = f"Try again in {wait:.0f} s, as it asks." if wait >= 1 else "Try again later."
    return HostUnavailableError(problem, remedy=remedy, retry_after=wait)


async def _follow(
    url: str,
    name: str,
    access: SourceAccess,
    credentials: SourceCredentials,
    headers: Mapping[str, str],
    form: Mapping[str, str] | None,
    read: Callable[[aiohttp.ClientResponse], Awaitable[bytes]],
) -> Response:
    first = target = url_as_written(url)
    if credentials.authorization or form:
        require_https(str(first), name)

    async def authorize(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        # The header is set last, since aiohttp refuses it beside a login from the URL or .netrc.
        if credentials.authorization and same_origin(str(request.url), str(first)):
            request.headers["Authorization"] = credentials.authorization
        return await send(request)

    async with aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
        trust_env=access.local,
        middlewares=[authorize],
        headers=headers,
        # `read` decompresses, so that the size is limited and truncation is detected.
        auto_decompress=False,
    ) as session:
        for _ in range(MAX_REDIRECTS + 1):
            check_host(str(target), access, name)
            if (home := same_origin(str(target), str(first))) and first.user and not target.user:
                target = target.with_user(first.user).with_password(first.password)
            async with session.request(
                "POST" if form else "GET",
                target,
                data=form,
                allow_redirects=False,
                ssl=await run_in_thread(partial(credentials.tls, name, identify=home)),
            ) as reply:
                location = reply.headers.get("Location")
                if form or reply.status not in _REDIRECTS or not location:
                    body = await read(reply) if reply.status == 200 else b""
                    return Response(reply.status, reply.headers, body, str(target))
            target = _redirected(target, location, name)
    raise InputError(f"{name}: more than {MAX_REDIRECTS} redirects")


def _redirected(origin: URL, location: str, name: str) -> URL:
    url = urljoin(str(origin), location)
    scheme = urlsplit(url).scheme
    if scheme not in ("http", "https"):
        raise InputError(f"{name}: redirected to something that is not an http or https URL")
    if (origin.scheme, scheme) == ("https", "http"):
        raise InputError(f"{name}: refused a redirect from https to http")
    return url_as_written(url)


async def _body(response: aiohttp.ClientResponse, name: str, gz: bool) -> bytes:
    limits.check_size(response.content_length or 0, name)
    data = bytearray()
    async for chunk in response.content.iter_any():
        data += chunk
        limits.check_size(len(data), name)
        limits.reserve(name, 2 * len(data))
    if _is_compressed(response):
        # Many servers put this label on a .tgz that they send as it is.
        if gz and gzip.GzipFile(fileobj=io.BytesIO(data)).read(2) != b"\x1f\x8b":
            return bytes(data)
        read = gzip.GzipFile(fileobj=io.BytesIO(data)).read
        return await run_in_thread(lambda: read_bounded(read, name))
    _check_length(response, name)
    return bytes(data)


async def _save(response: aiohttp.ClientResponse, name: str, into: IO[bytes]) -> bytes:
    limits.check_size(response.content_length or 0, name)
    into.truncate(into.seek(0))
    with ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile()) if _is_compressed(response) else into
        async for chunk in response.content.iter_any():
            file.write(chunk)
            limits.check_size(file.tell(), name)
        if file is into:
            _check_length(response, name)
        else:
            file.seek(0)
            plain = gzip.GzipFile(fileobj=file, mode="rb")
            while chunk := await run_in_thread(lambda: plain.read(limits.MIB)):
                into.write(chunk)
                limits.check_size(into.tell(), name)
    into.flush()
    return b""


def _is_compressed(response: aiohttp.ClientResponse) -> bool:
    return response.headers.get("Content-Encoding", "").lower() in ("gzip", "x-gzip")


def _check_length(response: aiohttp.ClientResponse, name: str) -> None:
    chunked = "chunked" in response.headers.get("Transfer-Encoding", "").lower()
    if response.content_length is None and not chunked:
        raise InputError(
            f"{name}: the server gave no length, so the download may be incomplete",
            remedy=Suggestion(
                "Download the file, check it, and name it with -f.", hub="Serve it with a length."
            ),
        )
