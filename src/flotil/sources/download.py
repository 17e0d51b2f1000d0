"""Fetch one manifest file over HTTP, whole or not at all.

aiohttp's errors quote URLs, proxies and response bytes, so none of their text is passed on and
none is chained.
"""

import gzip
import io
import os
import re
import ssl
import zlib
from urllib.parse import quote, urlsplit

import aiohttp
from yarl import URL

from flotil.errors import InputError
from flotil.manifests import limits
from flotil.sources.kinds import DataSource, UrlSource, read_bounded

CONNECT_SECONDS = 30.0
SILENCE_SECONDS = 30.0
TOTAL_SECONDS = 300.0
MAX_REDIRECTS = 10

_HTML = re.compile(rb"(?:\xef\xbb\xbf)?\s*<[!?A-Za-z]")


async def download(source: UrlSource) -> DataSource:
    name = source.name
    try:
        return DataSource(await _fetch(source.url, name), name)
    except (aiohttp.ClientError, OSError, ValueError, EOFError, zlib.error) as error:
        failure = _failure(error, name)
    raise failure


async def _fetch(url: str, name: str) -> bytes:
    secure = False

    async def never_downgrade(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        nonlocal secure
        if secure and request.url.scheme != "https":
            raise InputError(f"{name}: refused a redirect from https to http")
        secure = request.url.scheme == "https"
        return await send(request)

    timeout = aiohttp.ClientTimeout(
        total=TOTAL_SECONDS, connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS
    )
    async with (
        aiohttp.ClientSession(
            timeout=timeout,
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context()),
            trust_env=True,
            requote_redirect_url=False,
            middlewares=[never_downgrade],
            # Unpacked below, where the size is bounded and a stream that stops short is noticed.
            headers={"Accept-Encoding": "gzip"},
            auto_decompress=False,
        ) as session,
        session.get(_as_written(url), max_redirects=MAX_REDIRECTS + 1) as response,
    ):
        data = await _body(response, name)
    if _HTML.match(data):
        raise InputError(
            f"{name}: this is a web page, not a manifest",
            remedy="Use the address of the raw file, and check that it needs no login.",
        )
    if not data or data.isspace():
        raise InputError(f"{name}: the server sent an empty file")
    return data


def _as_written(url: str) -> URL:
    """aiohttp would turn `%2F` in a query into `/`, which breaks some signed URLs."""
    parts = urlsplit(url)
    server = URL(f"{parts.scheme}://{parts.netloc}")
    target = f"{parts.path}?{parts.query}" if parts.query else parts.path
    return URL(str(server) + quote(target, safe="%/:?[]@!$&'()*+,;="), encoded=True)


async def _body(response: aiohttp.ClientResponse, name: str) -> bytes:
    if response.status != 200:
        raise InputError(
            f"{name}: the server answered with HTTP status {response.status}",
            remedy="Check the URL, and that it needs no login.",
            retryable=response.status == 429 or response.status >= 500,
        )
    limits.check_size(response.content_length or 0, name)
    data = bytearray()
    async for chunk in response.content.iter_any():
        data += chunk
        limits.check_size(len(data), name)
    if response.headers.get("Content-Encoding", "").lower() == "gzip":
        return read_bounded(gzip.GzipFile(fileobj=io.BytesIO(data)).read, name)
    chunked = "chunked" in response.headers.get("Transfer-Encoding", "").lower()
    if response.content_length is None and not chunked:
        raise InputError(
            f"{name}: the server gave no length, so the download may be incomplete",
            remedy="Download the file, check it, and name it with -f.",
        )
    return bytes(data)


def _failure(error: Exception, name: str) -> InputError:
    retryable, remedy = False, ""
    if isinstance(error, TimeoutError):
        problem, retryable = "timed out waiting for the server", True
    elif isinstance(error, aiohttp.ClientConnectorCertificateError):
        problem = "the server's certificate is not trusted for this host"
        remedy = "For a private certificate authority, set SSL_CERT_FILE."
    elif isinstance(error, ssl.SSLError):
        problem = "the TLS handshake failed"
    elif isinstance(error, aiohttp.ClientConnectorDNSError):
        problem, retryable = "the name of the host or the proxy was not found", True
    elif isinstance(error, aiohttp.ClientConnectorError):
        peer = "proxy" if isinstance(error, aiohttp.ClientProxyConnectionError) else "server"
        reason = f": {os.strerror(error.errno)}" if error.errno else ""
        problem, retryable = f"cannot connect to the {peer}{reason}", True
    elif isinstance(error, aiohttp.ClientHttpProxyError):
        problem = f"the proxy answered with HTTP status {error.status}"
    elif isinstance(error, aiohttp.TooManyRedirects):
        problem = f"more than {MAX_REDIRECTS} redirects"
    elif isinstance(error, aiohttp.RedirectClientError):
        problem = "redirected to something that is not an http or https URL"
    elif isinstance(error, ValueError | aiohttp.NonHttpUrlClientError):
        problem = "not a valid URL"
        remedy = "Percent-encode any punctuation in a user name or password."
    else:
        problem, retryable = "the download broke off or is damaged", True
    return InputError(f"{name}: {problem}", remedy=remedy, retryable=retryable)
