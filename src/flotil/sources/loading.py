"""Read sources into manifests, in the order given."""

import asyncio
from collections.abc import Sequence

from flotil.manifests import Manifest, read_manifests
from flotil.sources.files import read_path
from flotil.sources.kinds import DataSource, ObjectSource, PathSource, Source, UrlSource


async def load(sources: Sequence[Source]) -> list[Manifest]:
    """Every object of every source, or an InputError. Callers must not change what they get."""
    manifests: list[Manifest] = []
    for source in sources:
        if isinstance(source, UrlSource):
            from flotil.sources.download import download  # aiohttp is slow to import

            source = await download(source)
        if isinstance(source, ObjectSource):
            manifests += source.manifests
        else:
            # A large bundle takes seconds, during which other clusters' locks need renewing.
            manifests += await asyncio.to_thread(_read, source)
    return manifests


def _read(source: PathSource | DataSource) -> list[Manifest]:
    files = read_path(source.path) if isinstance(source, PathSource) else [source]
    return [manifest for file in files for manifest in read_manifests(file.data, file.name)]
