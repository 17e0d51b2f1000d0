"""Wait until several conditions on live objects all hold at the same time.

There is no deadline here. The run's phase names what is unmet, and its timeout error quotes that.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from flotil.engine.context import RunContext
from flotil.engine.model.errors import BundleError
from flotil.engine.wait.selection import NOT_READ_YET, DiscoveryCache, ObjectQuery, QueryWatcher
from flotil.errors import FlotilError
from flotil.util.tasks import task_group

Lookup: TypeAlias = Callable[[ObjectQuery], QueryWatcher]


class WaitCondition(NamedTuple):
    """`why_unmet` returns None if the condition holds, and raises if waiting cannot help.

    Its answer must depend only on what it looks up.
    """

    title: str
    context: str | None
    why_unmet: Callable[[Lookup], Awaitable[str | None] | str | None]

    def __str__(self) -> str:
        return f"{self.title} on {self.context}" if self.context else self.title


async def await_conditions(
    run: RunContext, conditions: Sequence[WaitCondition], error_type: type[BundleError]
) -> None:
    """Evaluate a condition again when what it looked up changes. Only that is watched."""
    discovery: dict[str | None, DiscoveryCache] = {}
    watchers: dict[ObjectQuery, tuple[QueryWatcher, asyncio.Task[None]]] = {}
    readers: dict[ObjectQuery, set[int]] = {}
    used: list[set[ObjectQuery]] = [set() for _ in conditions]
    stale, changed = set(range(len(conditions))), asyncio.Event()
    unmet: dict[int, str] = {}
    known: set[int] = set()

    @contextlib.contextmanager
    def naming_errors(condition: WaitCondition) -> Iterator[None]:
        try:
            yield
        except FlotilError as error:
            message = f"{condition}: {error.message}"
            raise error_type(run.cluster, message, remedy=error.suggestions) from None

    def notify(query: ObjectQuery) -> None:
        stale.update(readers.get(query, ()))
        changed.set()

    def lookup(index: int, query: ObjectQuery) -> QueryWatcher:
        used[index].add(query)
        readers.setdefault(query, set()).add(index)
        if query not in watchers:
            watcher = QueryWatcher(discovery[query.context], query, partial(notify, query))
            watchers[query] = watcher, tasks.create_task(watcher.follow())
        if error := watchers[query][0].error:
            raise error
        return watchers[query][0]

    async def evaluate(index: int) -> None:
        condition, before = conditions[index], used[index]
        stale.discard(index)
        used[index] = set()
        with naming_errors(condition):
            found = condition.why_unmet(partial(lookup, index))
            reason = await found if isinstance(found, Awaitable) else found
        for query in before - used[index]:
            readers[query].discard(index)
            if not readers[query]:
                watchers.pop(query)[1].cancel()
        unmet.pop(index, None)
        known.discard(index)
        if reason:
            unmet[index] = f"waiting for {condition}: {reason}"
            if reason != NOT_READ_YET:
                known.add(index)

    for condition in conditions:
        run.phase = f"waiting for {condition}: {NOT_READ_YET}"
        if condition.context not in discovery:
            with naming_errors(condition):
                cluster_run = await run.for_context(condition.context)
            discovery[condition.context] = DiscoveryCache(cluster_run)
    confirming = False
    async with task_group() as tasks:
        while True:
            evaluated = range(len(conditions)) if confirming else sorted(stale)
            for index in evaluated:
                await evaluate(index)
            if not unmet and (confirming or not stale):
                for _, task in watchers.values():
                    task.cancel()
                return
            for index in filter(known.__contains__, evaluated):
                run.report.progress(unmet[index])
            # Something changed during the pass, so one pass over all conditions must confirm it.
            if confirming := not unmet:
                continue
            more = f" (and for {len(unmet) - 1} more)" if len(unmet) > 1 else ""
            run.phase = unmet[min(known or unmet)] + more
            await changed.wait()
            changed.clear()
