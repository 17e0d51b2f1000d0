"""Fetch a `url` source, which is one file of manifests."""

import re
from functools import partial

from flotil.errors import InputError
from flotil.sources.content import DataSource, FetchedSource, SourceFiles
from flotil.sources.inputs import UrlSource
from flotil.sources.model import SourceRevision
from flotil.sources.remote import http
from flotil.sources.remote.cached_files import cached_file
from flotil.sources.remote.digests import digest_of, may_declare_secret, verify
from flotil.sources.session import SourceContext
from flotil.spec.base import SecretRef

_HTML = re.compile(rb"(?:\xef\xbb\xbf)?\s*<[!?A-Za-z]")


async def fetch(
    source: UrlSource, context: SourceContext, digest: str | None, secret: SecretRef | None
) -> FetchedSource:
    name, credentials = source.name, await context.credentials(secret)

    async def download() -> tuple[bytes, str]:
        get = partial(
            http.get, source.url, name=name, access=context.access, credentials=credentials
        )
        key = "url", source.url, credentials
        reply = await context.shared(name, key, get, lambda x: len(x.body))
        if _HTML.match(reply.body):
            raise InputError(
                f"{name}: this is a web page, not a manifest",
                remedy="Use the address of the raw file, and check that it needs no login.",
            )
        if not reply.body or reply.body.isspace():
            raise InputError(f"{name}: the server sent an empty file")
        if digest:
            verify(reply.body, digest, name)
        return reply.body, digest or _revision(reply)

    async def pinned(digest: str) -> bytes:
        async def body() -> bytes:
            return (await context.once(("url body", source, digest, credentials), download))[0]

        async def ask() -> bytes:
            await body()
            return b""

        await context.ask_host(("url", name, digest), ask)
        return await cached_file(context, name, digest, body)

    async def obtain() -> FetchedSource:
        data, revision = (await pinned(digest), digest) if digest else await download()
        files = SourceFiles((DataSource(data, name),))
        return FetchedSource(files, (SourceRevision(name, revision),))

    found = await context.once(("url", source, digest, credentials), obtain)
    return await context.pin(("url", source, digest), found)


def _revision(reply: http.Response) -> str:
    """Digest the file. Its Secrets are replaced with Last-Modified, so they cannot be guessed."""
    if not may_declare_secret(reply.body):
        return digest_of(reply.body)
    others = [part for part in re.split(rb"(?m)^---", reply.body) if not may_declare_secret(part)]
    changed = reply.headers.get("Last-Modified", "").encode(errors="replace")
    return "partial-" + digest_of(b"---".join([*others, changed]))
