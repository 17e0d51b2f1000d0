"""The process in which Apprise runs. It reads a request as JSON, and prints one word.

Most services' hosts are not in their URLs, and some URLs name files to read. So an audit hook
judges each connection and each file as Python opens it, and ends the process at the first that is
not allowed. A service that needs a further library, which may connect by itself, is refused.
"""

import ipaddress
import json
import logging
import mimetypes
import os
import socket
import ssl
import sys
import sysconfig
import zoneinfo
from collections.abc import Sequence
from typing import Any, NoReturn

from flotil.errors import InputError
from flotil.sources.model import SourceAccess
from flotil.sources.remote.hosts import check_host

_LOCAL_EVENTS = ("subprocess.", "os.exec", "os.fork", "os.posix_spawn", "os.system", "syslog.")
_ADDRESSED_EVENTS = ("socket.connect", "socket.sendto", "socket.sendmsg")
_HARMLESS_LIBRARIES: tuple[object, ...] = ([], None, "cryptography")


class _Guard:
    def __init__(self, hosts: Sequence[str] | None, readable: Sequence[str]) -> None:
        self._access = SourceAccess(hosts=None if hosts is None else tuple(hosts))
        self._readable = tuple(os.path.realpath(each) + os.sep for each in readable)
        self._resolved: set[tuple[Any, ...]] = set()
        self._getaddrinfo = socket.getaddrinfo

    def install(self) -> None:
        socket.getaddrinfo = self._resolve
        sys.addaudithook(self._audit)

    def _resolve(self, host: Any, port: Any, *args: Any, **options: Any) -> Any:
        self._check_host(host, port)
        found = self._getaddrinfo(host, port, *args, **options)
        self._resolved.update(each[4][:2] for each in found)
        return found

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event.startswith(_LOCAL_EVENTS):
            _finish("local")
        elif event == "open" and not isinstance(args[0], int):
            path = os.path.realpath(os.fsdecode(args[0])) + os.sep
            if not path.startswith(self._readable):
                _finish("local")
        elif event in _ADDRESSED_EVENTS and (address := args[1]) is not None:
            if not isinstance(address, tuple):
                _finish("local")
            if address[:2] not in self._resolved:
                self._check_host(*address[:2])

    def _check_host(self, host: object, port: object) -> None:
        name = str(host)
        try:
            name = f"[{ipaddress.IPv6Address(name)}]"
        except ValueError:
            if self._access.hosts is not None and any(mark in name for mark in "/?#@:"):
                _finish("host")
        try:
            check_host(f"//{name}:{port or 0}", self._access, "")
        except InputError:
            _finish("host")


def _finish(outcome: str) -> NoReturn:
    """Exit at once, since a service could catch an exception and go on."""
    os.write(1, outcome.encode())
    os._exit(0)


def _readable(*modules: Any) -> list[str]:
    """List the installed code, and the system's files that making a request needs."""
    paths, trust = sysconfig.get_paths(), ssl.get_default_verify_paths()
    code = [paths[each] for each in ("stdlib", "platstdlib", "purelib", "platlib")]
    code += [os.path.dirname(each.__path__[0]) for each in modules]  # noqa: PTH120
    system = [trust.cafile, trust.capath, os.environ.get("REQUESTS_CA_BUNDLE"), *zoneinfo.TZPATH]
    return [*code, *filter(None, system), os.devnull]


def main() -> NoReturn:
    request = json.load(sys.stdin)
    logging.disable()
    sys.dont_write_bytecode, sys.pycache_prefix = True, None
    os.environ["NETRC"] = os.devnull
    import apprise

    mimetypes.init()
    asset = apprise.AppriseAsset(
        async_mode=False, pgp_autogen=False, pem_autogen=False, app_id="flotil", app_desc="flotil"
    )
    services = apprise.Apprise(asset=asset)
    _Guard(request["hosts"], _readable(apprise)).install()
    # `add` would split the text into several URLs.
    service = apprise.Apprise.instantiate(request["url"], asset=asset)
    if service is None:
        _finish("invalid")
    if not service.enabled or service.requirements["packages_required"] not in _HARMLESS_LIBRARIES:
        _finish("unchecked")
    services.add(service)
    message, reached = request["message"], list[object]()

    def mark_delivered(key: Any, per_message: bool = False) -> None:
        """A service calls this for each recipient, and with `per_message` for an icon."""
        reached.extend([] if per_message else [key])
        mark(key, per_message)

    mark, vars(service)["mark_delivered"] = service.mark_delivered, mark_delivered
    if not message or services.notify(**message, body_format="text"):
        _finish("ok")
    _finish("partial" if reached else "failed")


if __name__ == "__main__":
    main()
