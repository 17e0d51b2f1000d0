"""Check the signature of a push from GitHub, GitLab, Gitea or a generic sender, and read its body.

Only the repository's addresses and the ref are read. They choose which of the tenant's own sources
are polled, and nothing is fetched from them.
"""

import hmac
from collections.abc import Mapping
from typing import Annotated, NamedTuple
from urllib.parse import parse_qs

import msgspec

from flotil.notify import signatures
from flotil.sources.remote.hosts import repository_of

_Text = Annotated[str, msgspec.Meta(max_length=1000)]
_EVENT_HEADERS = ("X-Gitea-Event", "X-GitHub-Event", "X-Gitlab-Event")
_PUSHES = ("push", "Push Hook", "Tag Push Hook")


class _Addresses(msgspec.Struct):
    clone_url: _Text | None = None
    ssh_url: _Text | None = None
    git_http_url: _Text | None = None
    git_ssh_url: _Text | None = None


class _Body(msgspec.Struct):
    repository: _Addresses | _Text | None = None
    project: _Addresses | _Text | None = None
    ref: _Text | None = None


class Push(NamedTuple):
    urls: tuple[str, ...]
    """They hold no login."""
    refs: tuple[str, ...]


def is_signed(headers: Mapping[str, str], body: bytes, key: bytes) -> bool:
    """GitLab sends the key itself, and the others an HMAC of the body."""
    signature = signatures.sign(key, body).encode()
    expected = {
        signatures.HEADER: signature,
        "X-Hub-Signature-256": signature,
        "X-Gitea-Signature": signature.removeprefix(b"sha256="),
        "X-Gitlab-Token": key,
    }
    return any(
        hmac.compare_digest(headers.get(name, "").encode(errors="surrogateescape"), value)
        for name, value in expected.items()
    )


def read_push(headers: Mapping[str, str], body: bytes) -> Push | None:
    """Return None for another event, such as a ping. Raises ValueError for a bad body."""
    if next(filter(None, map(headers.get, _EVENT_HEADERS)), "push") not in _PUSHES:
        return None
    if body.startswith(b"payload="):  # This is GitHub's default content type.
        body = parse_qs(body.decode(), max_num_fields=10).get("payload", [""])[0].encode()
    try:
        found = msgspec.json.decode(body, type=_Body)
    except (msgspec.DecodeError, RecursionError):
        raise ValueError from None
    given: list[str | None] = []
    for each in filter(None, (found.repository, found.project)):
        given += [each] if isinstance(each, str) else msgspec.structs.astuple(each)
    if not (urls := {f"https://{repository_of(url)}" for url in given if url}):
        raise ValueError
    ref = found.ref or ""
    return Push(tuple(sorted(urls)), (ref,) if ref.startswith("refs/") else ())
