"""POST to a destination. No redirect is followed, and no error quotes the URL or the reply."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import aiohttp

from flotil._version import __version__
from flotil.errors import InputError
from flotil.notify.errors import DeliveryError, RejectedError
from flotil.sources.concurrency import run_in_thread
from flotil.sources.model import SourceAccess
from flotil.sources.remote.credentials import SourceCredentials
from flotil.sources.remote.hosts import check_host, require_https
from flotil.sources.remote.retries import is_unavailable
from flotil.util.http import describe_failure, retry_after, url_as_written

SECONDS = 10.0
_MAX_REPLY = 4096
_ABOUT_THE_BODY = (400, 413, 415, 422)


def host_refusal(name: str, access: SourceAccess) -> InputError:
    return InputError(
        f"{name}: the host that it leads to is not allowed",
        remedy=f"The allowed hosts are: {', '.join(access.hosts or ()) or 'none'}.",
    )


@dataclass(frozen=True)
class Endpoint:
    """`name` stands for the URL in messages. Creating one checks the URL."""

    url: str = field(repr=False)
    name: str
    access: SourceAccess
    credentials: SourceCredentials

    def __post_init__(self) -> None:
        try:
            target = url_as_written(self.url)
        except ValueError:
            target = None
        if not (target and target.host):
            raise InputError(f"{self.name}: url is not a valid URL")
        try:
            check_host(str(target), self.access, self.name)
        except InputError:  # Its message names the host, which may be a secret too.
            raise host_refusal(self.name, self.access) from None
        has_login = target.user is not None or target.password is not None
        if has_login and self.credentials.authorization:
            raise InputError(f"{self.name}: has a login in url and another beside it")
        if has_login or self.credentials.authorization:
            require_https(str(target), self.name)

    async def post(
        self, body: bytes, headers: Mapping[str, str], *, path: str = "", unless: bytes = b""
    ) -> None:
        """Raise if the reply is no success, `unless` it is a 400 that holds those bytes."""
        name, credentials = self.name, self.credentials
        headers = {"User-Agent": f"flotil/{__version__}", **headers}

        async def authorize(
            request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
        ) -> aiohttp.ClientResponse:
            # The header is set last, since aiohttp refuses it beside a login from .netrc.
            if credentials.authorization:
                request.headers["Authorization"] = credentials.authorization
            return await send(request)

        try:
            async with (
                aiohttp.ClientSession(
                    timeout=aiohttp.ClientTimeout(total=SECONDS),
                    trust_env=self.access.local,
                    middlewares=[authorize],
                    headers={"Accept-Encoding": "identity"},
                    auto_decompress=False,
                ) as session,
                session.post(
                    url_as_written(self.url + path),
                    data=body,
                    headers=headers,
                    allow_redirects=False,
                    ssl=await run_in_thread(partial(credentials.tls, name)),
                ) as reply,
            ):
                status, wait = reply.status, retry_after(reply.headers)
                if unless and status == 400 and unless in await reply.content.read(_MAX_REPLY):
                    return
        except (aiohttp.ClientError, OSError, ValueError) as error:
            failure = describe_failure(error, "reply")
        else:
            if 200 <= status < 300:
                return
            raise _status_error(
                f"{name}: the server answered with HTTP status {status}", status, wait
            )
        raise DeliveryError(
            f"{name}: {failure.problem}", remedy=failure.remedy, retryable=failure.retryable
        )


def _status_error(problem: str, status: int, wait: float) -> InputError:
    if status in _ABOUT_THE_BODY:
        return RejectedError(problem)
    if is_unavailable(status) or status == 409:  # GitLab answers 409 to concurrent updates.
        return DeliveryError(problem, retryable=True, retry_after=wait)
    remedy = "Give the final URL." if status < 400 else "Check the URL, and the login or token."
    return DeliveryError(problem, remedy=remedy, retry_after=wait)
