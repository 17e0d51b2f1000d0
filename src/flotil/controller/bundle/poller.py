"""Poll a resource's sources at its interval, and sooner when they are known to have changed.

A poll at the interval takes an answer that another resource has had since, and is then due an
interval after that answer. So the resources of one repository come to share one request.
"""

import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from flotil.controller.bundle.resources import RECONCILE
from flotil.controller.hub import HubContext
from flotil.controller.runtime.client import ObjectMeta
from flotil.controller.runtime.informer import ObjectKey
from flotil.controller.runtime.references import ReadVersions
from flotil.errors import FlotilError
from flotil.sources.sharing import accepting_answers_since
from flotil.spec.durations import parse_duration
from flotil.util.backoff import jittered

T = TypeVar("T")

# A URL whose content is new each time would otherwise be polled without pause.
_MIN_POLL_GAP = 2.0
_DEBOUNCE = 0.2
_AFTER_PUSH = 1.0


@dataclass(kw_only=True)
class PollResult(Generic[T]):
    """The outcome of a poll. It is reused until `due`, unless its `trigger` changes."""

    trigger: tuple[object, ...]
    started: float
    ended: float = 0.0
    due: float
    found: T | None = None
    error: FlotilError | None = None
    failures: int = 0


class SourcePoller(Generic[T]):
    def __init__(self, hub: HubContext, enqueue: Callable[[ObjectKey, float], object]) -> None:
        self.fetching: set[ObjectKey] = set()
        self._hub, self._enqueue = hub, enqueue
        self._polls: dict[ObjectKey, PollResult[T]] = {}
        self._uids: dict[ObjectKey, str] = {}
        self._changed: dict[ObjectKey, float] = {}
        """When a source was last said to have changed, until a poll has begun after that."""
        hub.on_push.append(self._pushed)

    async def current(
        self,
        meta: ObjectMeta,
        every: str,
        fetch: Callable[[ReadVersions], Awaitable[T]],
        inputs: object = None,
    ) -> PollResult[T]:
        """Return the last result, or fetch again if that is due or `inputs` have changed."""
        hub, key = self._hub, meta.key
        trigger = _trigger(meta, inputs)
        last, now = self._polls.get(key), time.monotonic()
        if last and last.trigger == trigger and now < last.due:
            return last
        interval = parse_duration(every)
        poll = PollResult[T](trigger=trigger, started=now, due=now)
        reads: ReadVersions = {}
        not_before = now
        is_asked = key in self._changed or bool(last and last.trigger != trigger)
        if last and last.trigger == trigger:
            after_failure = last.ended if last.error else -math.inf
            not_before = max(now - interval / 2, self._changed.get(key, after_failure))
        self.fetching.add(key)
        self._uids[key] = meta.uid
        try:
            with accepting_answers_since(not_before, expects_change=is_asked) as freshness:
                poll.found = await fetch(reads)
            delay = jittered(interval) - max(now - freshness.oldest, 0)
        except FlotilError as error:
            poll.error = error.with_traceback(None)
            poll.failures = last.failures + 1 if last else 1
            delay = min(interval, hub.settings.timing.retry_delay(poll.failures))
        finally:
            self.fetching.discard(key)
        poll.ended = time.monotonic()
        poll.due = poll.ended + delay
        self._polls[key] = poll
        if self._changed.get(key, now) > now:
            self._hasten(key, _AFTER_PUSH)
        else:
            self._changed.pop(key, None)
        hub.references.subscribe((self, key), reads, lambda: self.poll_soon(key, _DEBOUNCE))
        return poll

    def last(self, meta: ObjectMeta, inputs: object = None) -> PollResult[T] | None:
        """Return the last result for this spec and these inputs, even if another poll is due."""
        poll = self._polls.get(meta.key)
        return poll if poll and poll.trigger == _trigger(meta, inputs) else None

    def poll_soon(self, key: ObjectKey, gap: float = _MIN_POLL_GAP) -> None:
        """Poll again with answers from after now, but no sooner than `gap` after the last poll."""
        if key in self._uids:
            self._changed[key] = time.monotonic()
            self._hasten(key, gap)

    def _pushed(self, meta: ObjectMeta) -> None:
        if self._uids.get(meta.key) == meta.uid:  # A Bundle and a Project may share a key.
            self.poll_soon(meta.key, _AFTER_PUSH)

    def _hasten(self, key: ObjectKey, gap: float) -> None:
        if poll := self._polls.get(key):
            poll.due = min(poll.due, poll.started + gap)
            self._enqueue(key, max(poll.due - time.monotonic(), 0))

    def forget(self, key: ObjectKey) -> None:
        for known in (self._polls, self._uids, self._changed):
            known.pop(key, None)
        self._hub.references.unsubscribe((self, key))


def _trigger(meta: ObjectMeta, inputs: object) -> tuple[object, ...]:
    return meta.uid, meta.generation, meta.annotations.get(RECONCILE), inputs
