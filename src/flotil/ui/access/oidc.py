"""Get a person's ID token by the authorization code flow with PKCE. This needs `flotil[oidc]`.

Authlib speaks the protocol and checks the token. An unfinished sign-in is kept only in its
browser's cookie, so anonymous requests fill no memory here.
"""

import contextlib
import hmac
import re
import secrets
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

import httpx2
from aiohttp import web
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import FrameworkIntegration
from authlib.integrations.base_client.async_app import AsyncOAuth2Mixin
from authlib.integrations.base_client.async_openid import AsyncOpenIDMixin
from authlib.integrations.httpx_client import AsyncOAuth2Client
from joserfc.errors import JoseError

from flotil.errors import FlotilError
from flotil.ui.access.guards import Origins
from flotil.ui.access.settings import Oidc

_COOKIE = "flotil-oidc"
_OWN_PAGE = re.compile(r"(?:/(?![/\\])|#)[!-~]{0,1000}")


class _App(AsyncOAuth2Mixin[Any], AsyncOpenIDMixin):
    client_cls = AsyncOAuth2Client


class OidcClient:
    def __init__(self, settings: Oidc, origins: Origins) -> None:
        self._origins, self._key = origins, secrets.token_bytes(32)
        self._app = _App(
            FrameworkIntegration("flotil"),
            client_id=settings.client_id,
            client_secret=settings.client_secret,
            issuer=settings.issuer,
            server_metadata_url=f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={
                "scope": " ".join(dict.fromkeys(("openid", *settings.scopes))),
                "code_challenge_method": "S256",
                "timeout": 30,
            },
        )

    async def begin(self, request: web.Request) -> web.Response:
        seed = secrets.token_urlsafe(32)
        with _reporting():
            found = await self._app.create_authorization_url(
                self._callback(request),
                **{name: self._derive(seed, name) for name in ("state", "nonce", "code_verifier")},
            )
        response = web.Response(status=303, headers={"Location": found["url"]})
        page = quote(_own_page(request.query.get("next", "")), safe="")
        self._origins.set_cookie(request, response, _COOKIE, f"{seed}.{page}")
        return response

    async def finish(self, request: web.Request) -> tuple[str, str]:
        """Return the checked ID token, and the page to go back to."""
        seed, _, page = self._origins.cookie(request, _COOKIE).partition(".")
        state = request.query.get("state", "").encode(errors="replace")
        if not (seed and hmac.compare_digest(state, self._derive(seed, "state").encode())):
            raise FlotilError("this browser did not begin it")
        if not (code := request.query.get("code")):
            raise FlotilError("the provider refused it")
        with _reporting():
            verifier = self._derive(seed, "code_verifier")
            token = await self._app.fetch_access_token(
                self._callback(request), code=code, code_verifier=verifier
            )
            if await self._app.parse_id_token(token, self._derive(seed, "nonce")) is None:
                raise FlotilError("the provider gave no ID token")
        return token["id_token"], _own_page(unquote(page))

    def forget(self, request: web.Request, response: web.StreamResponse) -> None:
        self._origins.set_cookie(request, response, _COOKIE, "")

    def _callback(self, request: web.Request) -> str:
        return f"{self._origins.own(request)}/auth/callback"

    def _derive(self, seed: str, purpose: str) -> str:
        return hmac.digest(self._key, f"{purpose} {seed}".encode(errors="replace"), "sha256").hex()


def _own_page(page: str) -> str:
    """Return to nothing but a page of the dashboard."""
    return f"/{page.removeprefix('/')}" if _OWN_PAGE.fullmatch(page) else "/"


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    """Report only the kind of a failure, since its text may quote a code or a token."""
    try:
        yield
    except (AuthlibBaseError, JoseError) as error:
        raise FlotilError(f"the provider's answer is refused as {error.error!r:.60}") from None
    except (httpx2.HTTPError, LookupError, RuntimeError, ValueError) as error:
        raise FlotilError(f"the provider cannot be used: {type(error).__name__}") from None
