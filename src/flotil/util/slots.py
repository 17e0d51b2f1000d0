"""Limit how much of one kind of work runs at once, so that no tenant can take all of it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import ExitStack, asynccontextmanager
from weakref import WeakValueDictionary

_semaphores = WeakValueDictionary[Hashable, asyncio.Semaphore]()


@asynccontextmanager
async def slot(work: str, tenant: str, each: int) -> AsyncIterator[Callable[[], None]]:
    """Wait for one of a tenant's `each` slots, and yield a function that gives it up early.

    All tenants together have one slot more than that, so one tenant's work never delays another's.
    """
    key = asyncio.get_running_loop(), work
    with ExitStack() as held:
        for name, size in (((key, tenant), each), (key, each + 1)):
            semaphore = _semaphores.setdefault(name, asyncio.Semaphore(size))
            await semaphore.acquire()
            held.callback(semaphore.release)
        yield held.close
