"""Wait until several conditions on live objects all hold at the same time.

There is no deadline here. The run's phase names what is unmet, and its timeout error quotes that.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from flotil.engine.context import RunContext
from flotil.engine.model.errors import BundleError
from flotil.engine.wait.selection import NOT_READ_YET, DiscoveryCache, ObjectQuery, QueryWatcher
from flotil.errors import FlotilError
from flotil.util.tasks import task_group

Lookup: TypeAlias = Callable[[ObjectQuery], QueryWatcher]


class WaitCondition(NamedTuple):
    """`why_unmet` returns None if the condition holds, and raises if waiting cannot help."""

    title: str
    context: str | None
    why_unmet: Callable[[Lookup], Awaitable[str | None] | str | None]

    def __str__(self) -> str:
        return f"{self.title} on {self.context}" if self.context else self.title


async def await_conditions(
    run: RunContext, conditions: Sequence[WaitCondition], error_type: type[BundleError]
) -> None:
    """Evaluate every condition after each change. A query is watched while a condition uses it."""
    discovery: dict[str | None, DiscoveryCache] = {}
    watchers: dict[ObjectQuery, tuple[QueryWatcher, asyncio.Task[None]]] = {}
    used: set[ObjectQuery] = set()
    changed = asyncio.Event()

    @contextlib.contextmanager
    def naming_errors(condition: WaitCondition) -> Iterator[None]:
        try:
            yield
        except FlotilError as error:
            message = f"{condition}: {error.message}"
            raise error_type(run.cluster, message, remedy=error.suggestions) from None

    def lookup(query: ObjectQuery) -> QueryWatcher:
        used.add(query)
        if query not in watchers:
            watcher = QueryWatcher(discovery[query.context], query, changed.set)
            watchers[query] = watcher, tasks.create_task(watcher.follow())
        if error := watchers[query][0].error:
            raise error
        return watchers[query][0]

    for condition in conditions:
        run.phase = f"waiting for {condition}: {NOT_READ_YET}"
        if condition.context not in discovery:
            with naming_errors(condition):
                cluster_run = await run.for_context(condition.context)
            discovery[condition.context] = DiscoveryCache(cluster_run)
    async with task_group() as tasks:
        while True:
            unmet = {}
            for condition in conditions:
                with naming_errors(condition):
                    found = condition.why_unmet(lookup)
                    if reason := await found if isinstance(found, Awaitable) else found:
                        unmet[f"waiting for {condition}: {reason}"] = reason
            for query in watchers.keys() - (used if unmet else set()):
                watchers.pop(query)[1].cancel()
            if not unmet:
                return
            known = [text for text, reason in unmet.items() if reason != NOT_READ_YET]
            for text in known:
                run.report.progress(text)
            more = f" (and for {len(unmet) - 1} more)" if len(unmet) > 1 else ""
            run.phase = (known or list(unmet))[0] + more
            used.clear()
            await changed.wait()
            changed.clear()
