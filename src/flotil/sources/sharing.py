"""Share the requests that loaders make to a host, when they overlap or closely follow each other.

A key must name the tenant and the credentials. An answer is used again only if its request began
after the time that the caller accepts, which is the present unless a poll says otherwise.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from flotil.errors import FlotilError
from flotil.manifests.limits import MIB

T = TypeVar("T")

PATIENCE = 10.0
"""A request waits this long for an earlier one, whose answer may make its own cheap."""
_UNUSED_SECONDS = 3600.0
_MAX_ANSWERS = 4096


@dataclass
class Freshness:
    """The times, on the monotonic clock, that bound the answers of one poll."""

    not_before: float
    expects_change: bool = False
    """Whether someone has said that a source changed, which a file's date then cannot refute."""
    oldest: float = math.inf
    """When the oldest answer that was used had been asked for."""


_freshness: ContextVar[Freshness | None] = ContextVar("freshness", default=None)


@contextmanager
def accepting_answers_since(moment: float, *, expects_change: bool = False) -> Iterator[Freshness]:
    token = _freshness.set(freshness := Freshness(moment, expects_change))
    try:
        yield freshness
    finally:
        _freshness.reset(token)


def is_change_expected() -> bool:
    return bool((freshness := _freshness.get()) and freshness.expects_change)


@dataclass
class _Request:
    started: float
    used: float
    done: asyncio.Event = field(default_factory=asyncio.Event)
    answer: Any = None
    """It is the last good answer until the request has its own."""
    size: int = 0
    error: FlotilError | None = None
    abandoned: bool = False


class RecentAnswers:
    """Keeps answers up to a total size, and drops the least recently used first."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._requests: dict[Hashable, _Request] = {}

    async def get(
        self,
        key: Hashable,
        ask: Callable[[T | None], Awaitable[T]],
        size_of: Callable[[T], int] = lambda _: 0,
        patience: float | None = PATIENCE,
    ) -> T:
        """Return a recent answer, or raise its error, or else call `ask` with the last good one.

        The caller that asks does the work. If it is cancelled, one of those that wait takes over.
        """
        freshness = _freshness.get() or Freshness(time.monotonic())
        request = await self._join(key, freshness.not_before, patience)
        request = request or await self._ask(key, ask, size_of)
        if self._requests.get(key) is request:
            request.used = time.monotonic()
            self._requests[key] = self._requests.pop(key)
        self._trim()
        if request.error:
            raise request.error.with_traceback(None)
        freshness.oldest = min(freshness.oldest, request.started)
        answer: T = request.answer
        return answer

    async def _join(
        self, key: Hashable, not_before: float, patience: float | None
    ) -> _Request | None:
        """Return a request that has ended and is recent enough, or None if the caller is to ask."""
        while request := self._requests.get(key):
            is_recent = request.started >= not_before
            if not request.done.is_set():
                end = None if is_recent or patience is None else request.started + patience
                with suppress(TimeoutError):
                    async with asyncio.timeout(end and end - time.monotonic()):
                        await request.done.wait()
            if is_recent and not request.abandoned:
                return request
            if self._requests.get(key) is request:
                break
        return None

    async def _ask(
        self, key: Hashable, ask: Callable[[T | None], Awaitable[T]], size_of: Callable[[T], int]
    ) -> _Request:
        request = _Request(now := time.monotonic(), now)
        if last := self._requests.pop(key, None):
            request.answer, request.size = last.answer, last.size
        self._requests[key] = request
        try:
            request.answer = await ask(request.answer)
            if self._requests.get(key) is request:
                self._bytes += (size := size_of(request.answer)) - request.size
                request.size = size
        except FlotilError as error:
            request.error = error
        except BaseException:
            request.abandoned = True
            raise
        finally:
            request.done.set()
        return request

    def _trim(self) -> None:
        expired = time.monotonic() - _UNUSED_SECONDS
        while self._requests:
            key, oldest = next(iter(self._requests.items()))
            fits = self._bytes <= self._max_bytes and len(self._requests) <= _MAX_ANSWERS
            if fits and oldest.used > expired:
                return
            self._bytes -= self._requests.pop(key).size


@dataclass
class _Folder:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    removal: ExitStack = field(default_factory=ExitStack)
    path: Path | None = None
    users: int = 0


class SharedFolders:
    """Private temporary folders, each of which is filled once and lasts while a loader holds it."""

    def __init__(self) -> None:
        self._folders: dict[Hashable, _Folder] = {}

    async def hold(
        self, key: Hashable, fill: Callable[[Path], Awaitable[None]], held: ExitStack
    ) -> Path:
        import tempfile

        folder = self._folders.setdefault(key, _Folder())
        folder.users += 1
        held.callback(self._release, key)
        async with folder.lock:
            if folder.path is None:
                with ExitStack() as stack:
                    made = tempfile.TemporaryDirectory(prefix="flotil-", ignore_cleanup_errors=True)
                    await fill(path := Path(stack.enter_context(made)).resolve())
                    folder.path, folder.removal = path, stack.pop_all()
            return folder.path

    def _release(self, key: Hashable) -> None:
        self._folders[key].users -= 1
        if not self._folders[key].users:
            self._folders.pop(key).removal.close()


@dataclass(frozen=True)
class SharedAnswers:
    """What the loaders with one SourceAccess share."""

    in_memory: RecentAnswers = field(default_factory=lambda: RecentAnswers(32 * MIB))
    on_disk: RecentAnswers = field(default_factory=lambda: RecentAnswers(512 * MIB))
    folders: SharedFolders = field(default_factory=SharedFolders)
