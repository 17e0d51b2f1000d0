"""Tell who sent a request: the holder of the printed link, or someone who has signed in."""

import asyncio
import base64
import contextlib
import hmac
import math
import re
import secrets
import time
from abc import ABC, abstractmethod

import msgspec
from aiohttp import web

from flotil.engine import Cluster
from flotil.kube import Config, CredentialError, current_user
from flotil.ui.access.guards import Origins
from flotil.ui.access.settings import SignIn
from flotil.ui.access.viewer import CONCURRENCY, Viewer
from flotil.ui.errors import BadTokenError, SessionExpiredError, SignedOutError

_TOKEN = re.compile(r"[!-~]{1,16384}")
_MAX_PER_USER = 20


class Access(ABC):
    methods: list[str]

    @abstractmethod
    def viewer(self, request: web.Request, *, for_data: bool = True) -> Viewer:
        """Return who sent it, or raise SignedOutError. A page and its events hold no data."""


class LinkAccess(Access):
    """Admits only those who have the token.

    A browser sends its cookies to every port of a host, where other programs may listen. So the
    cookie is a second secret that gives no data, and the page sends the token itself for that.
    """

    def __init__(self, owner: Viewer) -> None:
        self.methods = ["link"]
        self.token, self._pass = secrets.token_urlsafe(32), secrets.token_urlsafe(32)
        self._owner = owner

    def viewer(self, request: web.Request, *, for_data: bool = True) -> Viewer:
        if _matches(request.headers.get("Authorization"), f"Bearer {self.token}"):
            return self._owner
        if not for_data and (
            _matches(request.query.get("token"), self.token)
            or _matches(request.cookies.get(_link_cookie(request)), self._pass)
        ):
            return self._owner
        raise SignedOutError(
            "this dashboard answers only to its link",
            remedy="Open the link that `flotil ui` printed.",
        )

    def remember(self, request: web.Request, response: web.StreamResponse) -> None:
        response.set_cookie(_link_cookie(request), self._pass, httponly=True, samesite="Lax")


class Sessions(Access):
    """Keeps each person's token in memory. Their browser has a random ID in a cookie.

    That cookie reaches every port of the host, so for data the page must also send the ID's proof.
    """

    def __init__(self, hub: Config, settings: SignIn, origins: Origins) -> None:
        self.methods = ["token", *["oidc"] * bool(settings.oidc)]
        self._hub, self._lifetime, self._origins = hub, settings.lifetime, origins
        self._viewers: dict[str, Viewer] = {}
        self._secret = secrets.token_bytes(32)
        # Anyone may try a token, and each try costs the hub a connection.
        self._signing_in = asyncio.Semaphore(4)

    def viewer(self, request: web.Request, *, for_data: bool = True) -> Viewer:
        key = self._origins.cookie(request, "flotil-session")
        if key and ((found := self._viewers.get(key)) is None or found.has_expired):
            raise SessionExpiredError
        given = request.headers.get("Authorization")
        if not key or (for_data and not _matches(given, f"Bearer {self.proof(key)}")):
            raise SignedOutError("you are not signed in", remedy="Sign in.")
        return self._viewers[key]

    def proof(self, key: str) -> str:
        """Return the token for the page's storage. Only the answer to a sign-in may hold it."""
        return hmac.digest(self._secret, key.encode(), "sha256").hex()

    async def begin(self, request: web.Request, token: str) -> tuple[str, Viewer]:
        """Ask the hub whose token it is, and return a new session with its ID."""
        if not _TOKEN.fullmatch(token := token.strip()):
            raise BadTokenError("that is not a token")
        # Only the hub's address is copied, and none of the dashboard's own credentials.
        config = Config(
            name=self._hub.name,
            server=self._hub.server,
            ca_data=self._hub.ca_data,
            insecure_skip_tls_verify=self._hub.insecure_skip_tls_verify,
            tls_server_name=self._hub.tls_server_name,
            proxy_url=self._hub.proxy_url,
            token=token,
        )
        async with contextlib.AsyncExitStack() as stack:
            cluster = await stack.enter_async_context(Cluster(lambda _: config, None, CONCURRENCY))
            try:
                async with self._signing_in:
                    user = await current_user(cluster._client)
            except CredentialError:
                user = ""
            if user in ("", "system:anonymous"):
                raise BadTokenError("the hub does not accept that token")
            stack.pop_all()
        await self.end(request)
        expires = min(time.time() + self._lifetime, _expiry_of(token))
        key = secrets.token_urlsafe(32)
        self._viewers[key] = viewer = Viewer(cluster, user=user, expires=expires)
        own = [each for each, other in self._viewers.items() if other.user == user]
        expired = [each for each, other in self._viewers.items() if other.has_expired]
        for each in (*own[:-_MAX_PER_USER], *expired):
            await self._close(each)
        return key, viewer

    def remember(self, request: web.Request, response: web.StreamResponse, key: str) -> None:
        """Give the browser a session's ID or, with an empty one, take it away."""
        self._origins.set_cookie(request, response, "flotil-session", key)

    async def end(self, request: web.Request) -> None:
        await self._close(self._origins.cookie(request, "flotil-session"))

    async def aclose(self) -> None:
        for key in list(self._viewers):
            await self._close(key)

    async def _close(self, key: str) -> None:
        if (viewer := self._viewers.pop(key, None)) and viewer.hub:
            viewer.expires = 0
            await viewer.hub._client.close()


def _expiry_of(token: str) -> float:
    """Read a JWT's expiry. The hub has checked the token, so this only tells the time earlier."""
    try:
        payload = base64.urlsafe_b64decode(token.split(".")[1] + "==")
        return float(msgspec.json.decode(payload)["exp"])
    except (LookupError, TypeError, ValueError, msgspec.DecodeError):
        return math.inf


def _link_cookie(request: web.Request) -> str:
    return f"flotil-link-{request.url.port}"


def _matches(given: str | None, secret: str) -> bool:
    return hmac.compare_digest((given or "").encode(errors="replace"), secret.encode())
