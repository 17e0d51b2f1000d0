"""Keep downloaded files in the cache by digest, and check that digest whenever one is read."""

from collections.abc import Awaitable, Callable, Hashable
from pathlib import Path

from flotil.sources.concurrency import run_in_thread
from flotil.sources.remote.digests import digest_of, verify
from flotil.sources.session import SourceContext


async def cached_file(
    context: SourceContext,
    name: str,
    digest: str,
    download: Callable[[], Awaitable[bytes]],
    login: Hashable = None,
) -> bytes:
    """Return a file of the source called `name`. The caller must have asked its host first."""

    async def checked() -> bytes:
        verify(data := await download(), digest, name)
        return data

    async def fill(folder: Path) -> None:
        (folder / "file").write_bytes(await checked())

    async def read() -> bytes:
        folder = await context.cached(("file", name, digest), fill, login)
        data = await run_in_thread((folder / "file").read_bytes)
        return data if digest_of(data, digest.partition(":")[0]) == digest else await checked()

    return await context.once(("file", name, digest), read)
