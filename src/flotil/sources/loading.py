"""Read sources into manifests, in the order given."""

import asyncio
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future

from flotil.manifests import Manifest, read_manifests
from flotil.sources.files import read_path
from flotil.sources.kinds import DataSource, ObjectSource, PathSource, Source, UrlSource


async def load(sources: Sequence[Source]) -> list[Manifest]:
    """Every object of every source, or an InputError. Callers must not change what they get."""
    manifests: list[Manifest] = []
    already_read: set[str] = set()
    for source in sources:
        match source:
            case PathSource():
                manifests += await _parse(read_path(source.path, already_read))
            case UrlSource():
                from flotil.sources.download import download  # aiohttp is slow to import

                manifests += await _parse([await download(source)])
            case DataSource():
                manifests += await _parse([source])
            case ObjectSource():
                manifests += source.manifests
            case _:
                raise TypeError(f"a {type(source).__name__} is not a source")
    return manifests


async def _parse(files: Iterable[DataSource]) -> list[Manifest]:
    """Read and parse off the event loop, which may have other clusters' locks to renew.

    The thread is a daemon of our own: asyncio waits at exit for those of its executor, so Ctrl-C
    would hang on a pipe that nobody writes to.
    """
    result: Future[list[Manifest]] = Future()

    def work() -> None:
        if not result.set_running_or_notify_cancel():
            return
        try:
            result.set_result([m for file in files for m in read_manifests(file.data, file.name)])
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, name="flotil-read", daemon=True).start()
    return await asyncio.wrap_future(result)
