"""Fetch a chart from a repository or a registry, with the user's own Helm logins if allowed.

Helm itself fetches nothing, because it would need passwords as arguments, and would follow an index
or a redirect to any host.
"""

import re
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

import msgspec

from flotil.errors import InputError
from flotil.sources.concurrency import run_in_thread
from flotil.sources.content import printable
from flotil.sources.helm.addresses import ChartAddress, choose_version
from flotil.sources.helm.chart import Chart, unpack
from flotil.sources.helm.index import fetch_index
from flotil.sources.helm.oci_charts import from_registry
from flotil.sources.helm.provenance import verify_provenance
from flotil.sources.helm.semver import (
    VersionRange,
    exact_version,
)
from flotil.sources.helm.user_settings import (
    RepositoryEntry,
    configured_repository,
)
from flotil.sources.inputs import UrlSource
from flotil.sources.remote import http
from flotil.sources.remote.cached_files import cached_file
from flotil.sources.remote.credentials import SourceCredentials
from flotil.sources.remote.digests import digest_of
from flotil.sources.remote.retries import HostUnavailableError
from flotil.sources.session import SourceContext


class _Package(msgspec.Struct, frozen=True):
    """What a repository said about a version. The URL has no login or query."""

    version: str
    url: str
    digest: str = ""
    provenance: bytes = b""


async def fetch(address: ChartAddress, context: SourceContext) -> Chart:
    async def make() -> Chart:
        if address.url.startswith("oci://"):
            return await from_registry(address, context)
        if not address.url.startswith(("https://", "http://")):
            raise InputError(
                f"{address.label}: only https://, http:// and oci:// repositories are supported",
                remedy="Fetch the chart with `helm pull`, and name the package.",
            )
        if address.name:
            return await _from_repository(address, context)
        data = await _get(address.url, address.label, address.credentials, context)
        provenance = await _provenance(address.url, address, address.credentials, context)
        return await _unpack(data, provenance, address, context)

    return await context.once(("helm fetch", address), make)


async def _get(
    url: str,
    name: str,
    credentials: SourceCredentials,
    context: SourceContext,
) -> bytes:
    async def get() -> bytes:
        access = context.access
        reply = await http.get(url, name=name, access=access, credentials=credentials, archive=True)
        return reply.body

    key = "helm get", url, credentials
    return await context.once(key, lambda: context.shared(name, key, get, len))


async def _provenance(
    url: str, address: ChartAddress, credentials: SourceCredentials, context: SourceContext
) -> bytes:
    if not address.keys:
        return b""
    path, mark, query = url.partition("?")
    reply = await http.get(
        f"{path}.prov{mark}{query}",
        name=address.label,
        access=context.access,
        credentials=credentials,
        tolerate=(403, 404),  # Object stores answer 403 for a file that they do not have.
    )
    return reply.body


async def _unpack(
    data: bytes, provenance: bytes, address: ChartAddress, context: SourceContext
) -> Chart:
    chart = await run_in_thread(lambda: unpack(data, address.label))
    if address.keys:
        await verify_provenance(chart, data, provenance, address.keys, context)
    return chart


async def _from_repository(address: ChartAddress, context: SourceContext) -> Chart:
    label, wanted = address.label, VersionRange(address.version, address.label)
    repository = RepositoryEntry(address.url, address.credentials)
    if address.credentials == SourceCredentials():
        repository = configured_repository(context, url=address.url) or repository
    path, mark, query = address.url.partition("?")
    index_url = f"{path.rstrip('/')}/index.yaml{mark}{query}"
    index_name = UrlSource(index_url).name

    def credentials_for(url: str) -> SourceCredentials:
        own = http.same_origin(url.replace("oci:", "https:", 1), index_url)
        given = repository.credentials
        return given if own or repository.pass_credentials else given.for_other_hosts()

    async def ask() -> bytes:
        index = await fetch_index(index_url, index_name, repository.credentials, context)
        entries = await index.versions(address.name, context.tenant)
        version = choose_version(wanted, list(entries), label)
        url = _package_url(entries[version].url, index_url, label)
        if url.startswith("oci://"):
            return msgspec.json.encode(_Package(version, UrlSource(url).name))
        download = partial(_get, url, label, credentials_for(url), context)
        digest = entries[version].digest or digest_of(await download())
        digest = digest if ":" in digest else f"sha256:{digest}"
        await cached_file(context, UrlSource(url).name, digest, download, credentials_for(url))
        provenance = await _provenance(url, address, credentials_for(url), context)
        return msgspec.json.encode(_Package(version, UrlSource(url).name, digest, provenance))

    async def evicted() -> bytes:
        raise HostUnavailableError(f"{label}: the repository is away, and the chart is not cached")

    decode, pin = msgspec.json.Decoder(_Package).decode, exact_version(wanted.text)
    # A query may select a repository, so it is part of the key.
    key = "helm", index_name + mark + query, address.name, "signed" if address.keys else "", pin
    resolves_to = None if pin else lambda answer: exact_version(decode(answer).version)
    package = decode(await context.ask_host(key, ask, resolves_to=resolves_to))
    if package.url.startswith("oci://"):
        linked = ChartAddress(
            package.url, credentials=credentials_for(package.url), keys=address.keys
        )
        chart = replace(await fetch(linked, context), label=label)
    else:
        data = await cached_file(context, package.url, package.digest, evicted)
        chart = await _unpack(data, package.provenance, address, context)
    if address.keys and chart.name != address.name:
        raise InputError(f"{label}: the index leads to the chart {printable(chart.name)}")
    return chart


def _package_url(link: str, index_url: str, label: str) -> str:
    """As in Helm, a relative link gets the repository's query, which may be its signature."""
    if not link:
        raise InputError(f"{label}: the index gives no URL for the chart")
    url, query = http.resolve_url(index_url, link, label), index_url.partition("?")[2]
    if query and not urlsplit(link).netloc:
        return f"{re.split('[?#]', url)[0]}?{query}"
    return url
