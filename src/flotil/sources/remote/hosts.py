"""Enforce which remote hosts a source may reach, and where credentials may be sent."""

import re
from urllib.parse import urlsplit

from flotil.errors import InputError
from flotil.sources.content import printable
from flotil.sources.model import SourceAccess

_PORTS = {"http": 80, "https": 443, "oci": 443, "ssh": 22}

_ADDRESS = re.compile(r"(?:[a-z+]+://)?(?:[^/]*@)?(\[[^\]]*\]|[^/:]*)(?::\d+(?=/|$))?:?([^?#]*)")


def repository_of(url: str) -> str:
    """Reduce an address to its host and path, which a forge's SSH and HTTPS addresses share."""
    found = _ADDRESS.match(url.strip().lower())
    assert found
    return f"{found[1]}/{found[2].strip('/').removesuffix('.git')}"


def check_host(url: str, access: SourceAccess, name: str) -> None:
    """Refuse a URL whose host is not on the list. An entry with no port allows every port."""
    if access.hosts is None:
        return
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port or _PORTS.get(parts.scheme)
    except ValueError:
        raise InputError(f"{name}: not a valid URL") from None
    # Programs disagree on where the host ends in such a URL.
    plain = not any(mark in parts.netloc for mark in "\\ ") and "%" not in host
    if not (host and plain and any(_matches(entry, host, port) for entry in access.hosts)):
        raise InputError(
            f"{name}: the host {printable(host)} is not allowed",
            remedy=f"The allowed hosts are: {', '.join(access.hosts) or 'none'}.",
        )


def _matches(entry: str, host: str, port: int | None) -> bool:
    try:
        parts = urlsplit(f"//{entry.strip()}")
        allowed, allowed_port = (parts.hostname or "").rstrip("."), parts.port
    except ValueError:
        return False
    host = host.rstrip(".")
    if allowed_port not in (None, port):
        return False
    return host.endswith(allowed[1:]) if allowed.startswith("*.") else host == allowed


def require_https(url: str, name: str) -> None:
    """Refuse to send a credential where it could be overheard."""
    parts = urlsplit(url)
    if parts.scheme == "http" and parts.hostname not in ("localhost", "127.0.0.1", "::1"):
        raise InputError(f"{name}: credentials are not sent over plain http", remedy="Use https.")
