"""Refuse requests for other hosts and from other sites, and tell browsers to trust only us."""

from dataclasses import dataclass

from aiohttp import web
from yarl import URL

from flotil.ui.access.settings import is_loopback
from flotil.ui.errors import CrossSiteError, ForeignHostError

_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "font", "connect")),
    "form-action 'self'",
    "base-uri 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "strict-origin",
    "Server": "flotil",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


@dataclass(frozen=True)
class Origins:
    """The addresses that the dashboard answers at: loopback, and its `public` URL if it has one."""

    public: URL | None = None

    def own(self, request: web.Request) -> URL:
        """Return the origin that was asked for. Another site's name may resolve to our address."""
        host = request.headers.get("Host", "")
        try:
            asked = URL.build(scheme="http", authority=host)
            if self.public and str(URL.build(scheme=self.public.scheme, authority=host)) == str(
                self.public
            ):
                return self.public
            if is_loopback(asked.host or "") and "@" not in host:
                return asked
        except ValueError:
            pass
        remedy = "Use the address that it printed, or give this one to it as --url."
        raise ForeignHostError("the dashboard does not answer at this host name", remedy=remedy)

    def check(self, request: web.Request) -> None:
        """Another site may link to a page, but may neither call the API nor send a form."""
        own, headers = self.own(request), request.headers
        is_write = request.method not in ("GET", "HEAD")
        if not (is_write or request.path.startswith("/api/")):
            return
        site, origin = headers.get("Sec-Fetch-Site", "none"), headers.get("Origin", str(own))
        if site not in ("same-origin", "none") or origin != str(own):
            raise CrossSiteError("the request came from another site")
        if is_write and request.content_type != "application/json":
            raise CrossSiteError("the request's Content-Type is not application/json")

    def cookie(self, request: web.Request, name: str) -> str:
        return request.cookies.get(self._cookie_name(request, name), "")

    def set_cookie(
        self, request: web.Request, response: web.StreamResponse, name: str, value: str
    ) -> None:
        """Set a cookie that scripts cannot read. An empty value deletes it."""
        response.set_cookie(
            self._cookie_name(request, name),
            value,
            max_age=None if value else 0,
            httponly=True,
            samesite="Lax",
            secure=self.own(request).scheme == "https" or None,
        )

    def _cookie_name(self, request: web.Request, name: str) -> str:
        """With this prefix, a browser lets no neighbouring host set the cookie."""
        return f"__Host-{name}" if self.own(request).scheme == "https" else name
