"""Send a message to Slack, Teams, mail or another service through Apprise.

Apprise runs in a process of its own, which `apprise_process` confines. So its connections are
checked as they are made, its log stays out of ours, and it can be ended at a deadline.
"""

import importlib.util
import os
import re
import sys
from dataclasses import dataclass, field
from urllib.parse import unquote_plus

import msgspec
from msgspec.structs import replace

from flotil.errors import InputError
from flotil.notify.errors import DeliveryError, RejectedError
from flotil.notify.http import host_refusal
from flotil.notify.messages import text_of, title_of
from flotil.sources import programs
from flotil.sources.model import SourceAccess
from flotil.spec.notify_status import Message

_SECONDS = 60.0
_LOCAL = {"blink1", "dbus", "gio", "glib", "gnome", "kde", "macosx", "qt", "syslog", "windows"}
# These need a key in a file.
_WITH_FILES = {"vapid"}
_FILE_OPTIONS = {"keyfile", "subfile", "pgpkey", "pgppub", "pgpprv"}
_TYPES = {"failure": "failure", "recovery": "success", "success": "success"}
# Chat services make mentions and links of these. The @ of an image's digest is left as it is.
_MARKUP = re.compile(r"@(?!sha256:)|<|(?<=\])\(")
_LOOK_ALIKES = {"@": "\uff20", "<": "\uff1c", "(": "\uff08"}
_INHERITED = ("PYTHONPATH", "PYTHONHOME", "SSL_CERT_FILE", "SSL_CERT_DIR", "LD_LIBRARY_PATH")
_PROBLEMS = {
    "invalid": ("url is not one that Apprise knows", "Check it against Apprise's documentation."),
    "unchecked": (
        "that service connects in a way that cannot be checked",
        "Use a service that is reached by HTTP or SMTP.",
    ),
    "local": (
        "url would use this machine's files, programs or sockets",
        "Remove options that name a file, such as template.",
    ),
}


@dataclass(frozen=True)
class AppriseService:
    """Creating one makes the checks that need no process."""

    url: str = field(repr=False)
    name: str
    access: SourceAccess

    def __post_init__(self) -> None:
        scheme, query = self.url.partition("://")[0].lower(), self.url.partition("?")[2]
        pairs = query.replace(";", "&").split("&")
        options = [unquote_plus(pair).lower().partition("=") for pair in pairs]
        # For some services a template is an ID, and for others a file.
        has_files = any(
            key.strip() in _FILE_OPTIONS or (key.strip() == "template" and "/" in value)
            for key, _, value in options
        )
        if scheme in _LOCAL:
            raise InputError(
                f"{self.name}: {scheme}:// acts on the machine that flotil runs on",
                remedy="Use a service that is reached over the network.",
            )
        if scheme in _WITH_FILES or has_files:
            raise self._refusal("local")
        if importlib.util.find_spec("apprise") is None:
            raise InputError(
                f"{self.name}: a url that is not http or https needs Apprise",
                remedy="Install flotil[notify].",
            )

    async def check(self) -> None:
        """Have Apprise read the URL. Which hosts it reaches is known only once it sends."""
        await self._run({})

    async def send(self, message: Message) -> None:
        kind = _TYPES.get(message.event, "warning")
        results = tuple(replace(each, cause=_as_text(each.cause)) for each in message.results)
        body = text_of(replace(message, results=results))
        await self._run({"title": title_of(message), "body": body, "notify_type": kind})

    async def _run(self, message: dict[str, str]) -> None:
        request = {"url": self.url, "hosts": self.access.hosts, "message": message}
        env = {k: v for k, v in os.environ.items() if self.access.local or k in _INHERITED}
        if trusted := env.get("SSL_CERT_FILE"):
            env.setdefault("REQUESTS_CA_BUNDLE", trusted)
        done = await programs.run(
            [sys.executable, "-P", "-m", "flotil.notify.apprise_process"],
            name=self.name,
            env=env,
            stdin=msgspec.json.encode(request),
            seconds=_SECONDS,
        )
        outcome = done.stdout.decode(errors="replace").strip()
        if outcome == "host":
            raise host_refusal(self.name, self.access)
        if outcome in _PROBLEMS:
            raise self._refusal(outcome)
        if outcome == "partial":  # Another attempt would tell the others again.
            raise RejectedError(f"{self.name}: only some of the recipients took the message")
        if outcome != "ok":
            raise DeliveryError(
                f"{self.name}: Apprise could not deliver the message",
                remedy="Try the URL with `apprise -vv -b test URL`.",
                retryable=True,
            )

    def _refusal(self, outcome: str) -> InputError:
        problem, remedy = _PROBLEMS[outcome]
        return InputError(f"{self.name}: {problem}", remedy=remedy)


def _as_text(cause: str) -> str:
    """Keep a cluster's text from mentioning anyone, and from giving a link another label."""
    return _MARKUP.sub(lambda found: _LOOK_ALIKES[found[0]], cause)
