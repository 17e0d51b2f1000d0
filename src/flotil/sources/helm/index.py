"""Download a chart repository's index once for a tenant, and read single charts from it.

A public index can be tens of MiB, so it is kept in an unnamed file, and asked for again only if it
has changed. If it has Helm's layout, only the charts that are wanted are parsed.
"""

import asyncio
import os
import re
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeAlias

import msgspec

from flotil.errors import InputError
from flotil.manifests import Json, dig, limits, maps, parse_documents
from flotil.sources.concurrency import run_in_thread
from flotil.sources.remote import http
from flotil.sources.remote.credentials import SourceCredentials
from flotil.sources.session import SourceContext
from flotil.sources.sharing import is_change_expected
from flotil.util import workers

_WHOLE_INDEX = workers.Limits(mebibytes=768, seconds=60)
_SMALL = limits.MIB // 4
_BLOCK = limits.MIB
_LONGEST_NAME = 256
_MAX_CHARTS = 20_000
# A line that begins a chart, or else any other that ends one.
_BOUNDARY = re.compile(rb"\n(?:  (\w[-.\w]{0,249}):\r?(?=\n)|(?!  [- ]|\r?\n))")
_ALIAS = re.compile(rb"[-:] \*\w+\r?\n")
_VALIDATORS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}


class IndexEntry(NamedTuple):
    url: str
    """The first link to the package, as it is written. It is empty if there is none."""
    digest: str


Versions: TypeAlias = dict[str, IndexEntry]


class Index:
    def __init__(self, name: str) -> None:
        self._name = name
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.conditions: dict[str, str] = {}
        """The headers of a request for it that succeeds only if it has changed."""
        self._lock = asyncio.Lock()
        self._sections: dict[str, range] | None = None
        self._parsed = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._parsed.close)
        self._charts: dict[str, range] = {}
        """Where `_parsed` has each chart's versions, which memory would hold for too long."""
        self._is_parsed = False

    @property
    def size(self) -> int:
        return os.fstat(self.file.fileno()).st_size

    async def versions(self, chart: str, tenant: str) -> Versions:
        async with self._lock:
            if not (chart in self._charts or self._is_parsed):
                found = await run_in_thread(lambda: self._read_section(chart))
                charts = found or await self._read_whole(tenant)
                if is_too_many := len(charts) > _MAX_CHARTS:
                    charts = {chart: charts.get(chart, {})}
                self._charts |= await run_in_thread(lambda: self._store(charts))
                self._is_parsed = not (found or is_too_many)
        if (place := self._charts.get(chart)) is None:
            return {}
        data = os.pread(self._parsed.fileno(), len(place), place.start)
        return msgspec.json.decode(data, type=Versions)

    def _store(self, charts: dict[str, Versions]) -> dict[str, range]:
        places = {}
        try:
            for chart, versions in charts.items():
                size = self._parsed.write(msgspec.json.encode(versions))
                places[chart] = range(self._parsed.tell() - size, self._parsed.tell())
            self._parsed.flush()
        except OSError as error:
            problem = f"cannot write a temporary file: {error.strerror}"
            raise InputError(problem, remedy="Set TMPDIR.") from None
        return places

    def _read(self, part: range) -> bytes:
        with limits.separate_quota():  # It is copied twice on its way to a worker.
            limits.reserve(self._name, 3 * len(part))
        return os.pread(self.file.fileno(), len(part), part.start)

    def _read_section(self, chart: str) -> dict[str, Versions] | None:
        """Return None if the chart cannot be read apart from the rest."""
        if self._sections is None:
            self._sections = self._find_sections()
        if section := self._sections.get(chart):
            text = self._read(section)
            if not _ALIAS.search(text):
                with suppress(InputError), limits.separate_quota():
                    return read_index(b"entries:\n" + text, self._name)
        return None

    def _find_sections(self) -> dict[str, range]:
        sections: dict[str, range] = {}
        chart, start, size = "", 0, self.size
        for offset in range(0, size, _BLOCK):
            block = os.pread(self.file.fileno(), _BLOCK + _LONGEST_NAME, offset)
            for found in _BOUNDARY.finditer(block):
                if found.start() >= _BLOCK:
                    break
                end = offset + found.start() + 1
                if chart and re.match(rb"  \w|\w", block[found.start() + 1 : found.start() + 4]):
                    sections.setdefault(chart, range(start, end))
                    if len(sections) > _MAX_CHARTS:
                        return {}
                chart, start = (found[1] or b"").decode(), end
        return sections

    async def _read_whole(self, tenant: str) -> dict[str, Versions]:
        data = await run_in_thread(lambda: self._read(range(self.size)))
        read = partial(read_index, data, self._name)
        if len(data) <= _SMALL or not limits.current_quota():
            with limits.separate_quota():
                return await run_in_thread(read)
        try:
            return await workers.call(read, _WHOLE_INDEX, tenant, reuse=False)
        except workers.LimitError as error:
            raise InputError(
                f"{self._name}: reading all of it {error.message}",
                remedy="Check the chart's name, or give the address of its package as `chart`.",
            ) from None


async def fetch_index(
    url: str, name: str, credentials: SourceCredentials, context: SourceContext
) -> Index:
    async def download(last: Index | None) -> Index:
        try:
            index, conditions = Index(name), last.conditions if last else {}
        except OSError as error:
            problem = f"cannot make a temporary file: {error.strerror}"
            raise InputError(problem, remedy="Set TMPDIR.") from None
        if is_change_expected() and "If-None-Match" not in conditions:
            conditions = {}
        reply = await http.get(
            url,
            name=name,
            access=context.access,
            credentials=credentials,
            headers=conditions,
            tolerate=(304,) if conditions else (),
            into=index.file,
        )
        if last and reply.status == 304:
            return last
        index.conditions = _conditions(reply.headers)
        return index

    key, indexes = (context.tenant, url, credentials), context.access.shared.on_disk
    return await context.once(
        ("helm index", key), lambda: indexes.get(key, download, lambda index: index.size)
    )


def _conditions(headers: Mapping[str, str]) -> dict[str, str]:
    """Prefer the ETag. A date proves nothing if the file could change again within its second."""
    for header, condition in _VALIDATORS.items():
        value = headers.get(header, "")
        if value and value.isascii() and value.isprintable() and value != headers.get("Date"):
            return {condition: value}
    return {}


def read_index(data: bytes, name: str) -> dict[str, Versions]:
    documents = [value for value, _ in parse_documents(data, name)]
    if len(documents) != 1 or not isinstance(charts := dig(documents[0], "entries"), dict):
        raise InputError(
            f"{name}: not the index of a chart repository",
            remedy="Check that repo is the address that `helm repo add` takes.",
        )
    return {chart: _versions(maps(charts, chart)) for chart in charts}


def _versions(entries: list[Json]) -> Versions:
    found: Versions = {}
    for entry in entries:
        urls = entry.get("urls")
        url = urls[0] if isinstance(urls, list) and urls and isinstance(urls[0], str) else ""
        found.setdefault(str(entry.get("version")), IndexEntry(url, str(entry.get("digest") or "")))
    return found
