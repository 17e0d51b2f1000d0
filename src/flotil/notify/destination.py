"""Read a destination from its Secret, and refuse what could not be honoured."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from flotil.errors import InputError
from flotil.notify import signatures
from flotil.notify.apprise_service import AppriseService
from flotil.notify.commit_status import GitServer
from flotil.notify.http import Endpoint
from flotil.notify.messages import cloud_event
from flotil.notify.subscriptions import Subscription
from flotil.sources.config_objects import read_config_object
from flotil.sources.model import ConfigReader, SourceAccess
from flotil.sources.remote.credentials import SourceCredentials, credentials_from
from flotil.spec.errors import suggest
from flotil.spec.notify_status import CommitStatus, Message

_TLS = ("ca.crt", "tls.crt", "tls.key")
_LOGIN = ("bearerToken", "username", "password")


class MissingSecretError(InputError):
    """The Secret that an entry of `notify` names does not exist."""


@dataclass(frozen=True)
class CloudEventSink:
    endpoint: Endpoint
    key: bytes = field(repr=False)

    async def check(self) -> None:
        """Nothing more can be known without sending."""

    async def send(self, message: Message) -> None:
        body = cloud_event(message)
        headers = {"Content-Type": "application/cloudevents+json; charset=utf-8"}
        if self.key:
            headers[signatures.HEADER] = signatures.sign(self.key, body)
        await self.endpoint.post(body, headers)


Destination: TypeAlias = CloudEventSink | AppriseService | GitServer


async def read_destination(
    reader: ConfigReader, subscription: Subscription, access: SourceAccess
) -> Destination:
    name = f"notify: Secret/{reader.namespace}/{subscription.secret}"
    secret = await read_config_object(reader, "Secret", subscription.secret)
    if secret is None:
        raise MissingSecretError(f"{name}: not found", remedy="Create it, with the key url.")
    return destination_from(secret.data, name, subscription, access)


def destination_from(
    data: Mapping[str, bytes], name: str, subscription: Subscription, access: SourceAccess
) -> Destination:
    url = _text(data, "url", name)
    if not re.fullmatch(r"[A-Za-z0-9]+://.+", url):
        remedy = "Write one URL, like https://HOST/PATH or slack://TOKEN."
        raise InputError(f"{name}: url is not a URL", remedy=remedy)
    if subscription.provider:
        _check_keys(data, name, "token", *_TLS)
        login = replace(_credentials(data, name), bearer_token=_text(data, "token", name))
        return GitServer(subscription.provider, url.rstrip("/"), name, access, login)
    if not url.lower().startswith(("http://", "https://")):
        _check_keys(data, name)
        return AppriseService(url, name, access)
    _check_keys(data, name, signatures.KEY, *_LOGIN, *_TLS)
    key = signatures.key_from(data.get(signatures.KEY, b""))
    if signatures.KEY in data and not key:
        raise InputError(f"{name}: key is empty", remedy="Give it a value, or remove it.")
    return CloudEventSink(Endpoint(url, name, access, _credentials(data, name)), key)


async def send(destination: Destination, item: Message | CommitStatus) -> None:
    """Make one attempt. Raises InputError, which is a RejectedError if no other can succeed."""
    if isinstance(destination, GitServer):
        if isinstance(item, CommitStatus):
            await destination.set(item)
    elif isinstance(item, Message):
        await destination.send(item)


def _text(data: Mapping[str, bytes], key: str, name: str) -> str:
    text = data.get(key, b"").decode("utf-8-sig", errors="surrogateescape").strip()
    if not text:
        raise InputError(f"{name}: has no {key}", remedy=f"Add the key {key}.")
    if not text.isprintable():
        raise InputError(f"{name}: {key} is not one line of UTF-8 text")
    return text


def _check_keys(data: Mapping[str, bytes], name: str, *known: str) -> None:
    """Refuse any other key, since a misspelt `key` would leave every message unsigned."""
    for key in sorted(data.keys() - {"url", *known}):
        raise InputError(
            f"{name}: the key {key} has no use for this kind of destination",
            remedy=suggest(key, ("url", *known)),
        )


def _credentials(data: Mapping[str, bytes], name: str) -> SourceCredentials:
    given = {key: value for key, value in data.items() if key in (*_TLS, *_LOGIN)}
    return credentials_from(given, name) if given else SourceCredentials()
