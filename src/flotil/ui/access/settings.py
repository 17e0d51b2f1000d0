"""The settings of a shared dashboard, and the rules for its addresses."""

import ipaddress
from dataclasses import dataclass, field

from yarl import URL

from flotil.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Oidc:
    """An OpenID Connect client, whose ID tokens the hub's API server must accept."""

    issuer: str
    client_id: str
    client_secret: str | None = field(default=None, repr=False)
    scopes: tuple[str, ...] = ("openid", "email", "profile")

    def __post_init__(self) -> None:
        secure_url(self.issuer, "the OIDC issuer")
        if not self.client_id:
            raise InputError("the OIDC client ID is empty")


@dataclass(frozen=True, kw_only=True)
class SignIn:
    """Has people sign in as themselves, for at most `lifetime` seconds."""

    lifetime: float = 8 * 3600
    oidc: Oidc | None = None

    def __post_init__(self) -> None:
        if not self.lifetime > 0:
            raise InputError(f"a sign-in's lifetime must be above 0, not {self.lifetime}")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def secure_url(text: str, what: str) -> URL:
    """Parse a URL that tokens are sent to, so that it needs TLS unless it is on this machine."""
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if not url.host or url.scheme not in ("http", "https") or url.user or url.password:
        raise InputError(f"{what} is not a URL", remedy="Write it as https://HOST, with no login.")
    if url.scheme == "http" and not is_loopback(url.host):
        raise InputError(f"{what} must use https, since tokens are sent to it")
    return url


def public_url(text: str) -> URL:
    url = secure_url(text, "the dashboard's URL")
    if url.path_qs not in ("", "/") or url.fragment:
        raise InputError("the dashboard's URL has a path", remedy="Give it a host name of its own.")
    return url.origin()
