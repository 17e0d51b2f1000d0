"""Watch the metadata of the objects that bundles have on one member.

Each watch holds a connection and begins with a listing, so bundles share as few as possible, and
one that joins a watch does not restart it. Nothing is stored about an object that flotil has not
written.
"""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Collection, Coroutine, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from flotil.controller.drift import changes
from flotil.controller.drift.changes import MetadataDigest
from flotil.controller.drift.detector import DriftDetector, resource_of
from flotil.controller.settings import Timing
from flotil.errors import ClusterError
from flotil.kube import ApiError, Client, Listing, Reflector, Resource, WatchEvent, name_selector
from flotil.manifests import Json, ObjectRef

_log = logging.getLogger(__name__)

_MAX_NAMESPACED_WATCHES = 2
_MAX_UNCLAIMED = 4096
# An object that a watch has not reported by then is read. Many such objects are listed instead.
_EVENT_WAIT = 0.5
_MAX_READS = 32


class WatchScope(NamedTuple):
    """What one watch of a kind covers. An empty namespace or name matches all."""

    namespace: str = ""
    name: str = ""


def scopes_for(
    namespaces: Mapping[str, Collection[ObjectRef]], forbidden: Collection[WatchScope] = ()
) -> set[WatchScope]:
    """Return the narrowest watches that cover these objects of one kind."""
    if len(namespaces) > _MAX_NAMESPACED_WATCHES and WatchScope() not in forbidden:
        return {WatchScope()}
    return {
        WatchScope(namespace, next(iter(refs)).name if len(refs) == 1 else "")
        for namespace, refs in namespaces.items()
    }


class DriftWatcher:
    def __init__(self, client: Client, timing: Timing) -> None:
        self.client, self.timing = client, timing
        self._kinds: dict[Resource, _KindWatcher] = {}
        self._subscribed: dict[DriftDetector, dict[ObjectRef, _KindWatcher]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def watches(self) -> list[tuple[Resource, WatchScope]]:
        return [(resource, each) for resource, kind in self._kinds.items() for each in kind.watches]

    def subscribe(self, *subscribers: DriftDetector) -> None:
        """Watch the subscribers' entries. Call this again whenever they change."""
        changed: set[_KindWatcher] = set()
        for subscriber in subscribers:
            entries = subscriber.entries.items()
            wanted = {ref: self._kind(resource_of(entry)) for ref, entry in entries}
            changed |= self._replace(subscriber, wanted)
        self._sync(changed)

    def unsubscribe(self, subscriber: DriftDetector) -> None:
        self._sync(self._replace(subscriber, {}))

    def retry_now(self) -> None:
        """End the back-off of the broken watches, because the member answers again."""
        for kind in self._kinds.values():
            for scope, watch in kind.watches.items():
                if watch.is_broken:
                    kind.relist(scope)

    async def aclose(self) -> None:
        self._subscribed, self._kinds = {}, {}
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _kind(self, resource: Resource) -> "_KindWatcher":
        if resource not in self._kinds:
            self._kinds[resource] = _KindWatcher(self, resource)
        return self._kinds[resource]

    def _replace(
        self, subscriber: DriftDetector, wanted: dict[ObjectRef, "_KindWatcher"]
    ) -> set["_KindWatcher"]:
        old = self._subscribed.pop(subscriber, {})
        if wanted:
            self._subscribed[subscriber] = wanted
        lost, gained = old.items() - wanted.items(), wanted.items() - old.items()
        for ref, kind in lost:
            kind.remove(ref, subscriber)
        for ref, kind in gained:
            kind.add(ref, subscriber)
        return {kind for _, kind in lost | gained}

    def _sync(self, kinds: set["_KindWatcher"]) -> None:
        for kind in kinds:
            kind.sync_watches()
            if not kind.watches:
                del self._kinds[kind.resource]


@dataclass(slots=True)
class _WatchedObject:
    subscribers: tuple[DriftDetector, ...] = ()
    is_observed: bool = False
    digest: MetadataDigest | None = None


@dataclass(eq=False, slots=True)
class _Watch:
    task: asyncio.Task[None]
    is_listed: bool = False
    is_broken: bool = False
    unclaimed: dict[ObjectRef, MetadataDigest] = field(default_factory=dict)
    """The latest of flotil's objects that have no subscriber, such as those of a running apply."""


class _KindWatcher:
    """The watches of one kind, and what they have shown of each subscribed object."""

    def __init__(self, owner: DriftWatcher, resource: Resource) -> None:
        self.resource = resource
        self.watches: dict[WatchScope, _Watch] = {}
        self._owner = owner
        self._objects: defaultdict[str, dict[ObjectRef, _WatchedObject]] = defaultdict(dict)
        self._forbidden: set[WatchScope] = set()
        self._added: list[tuple[ObjectRef, DriftDetector]] = []
        self._unseen: set[ObjectRef] = set()
        self._reading: asyncio.Task[None] | None = None

    def add(self, ref: ObjectRef, subscriber: DriftDetector) -> None:
        watched = self._objects[ref.namespace].setdefault(ref, _WatchedObject())
        watched.subscribers += (subscriber,)
        self._added.append((ref, subscriber))

    def remove(self, ref: ObjectRef, subscriber: DriftDetector) -> None:
        objects = self._objects[ref.namespace]
        watched = objects[ref]
        watched.subscribers = tuple(each for each in watched.subscribers if each is not subscriber)
        if not watched.subscribers:
            del objects[ref]
        if not objects:
            del self._objects[ref.namespace]

    def sync_watches(self) -> None:
        wanted = scopes_for(self._objects, self._forbidden)
        for scope in self.watches.keys() - wanted:
            self.watches.pop(scope).task.cancel()
        for scope in wanted - self.watches.keys():
            self.watches[scope] = _Watch(self._owner.spawn(self._watch(scope)))
        added, self._added = self._added, []
        for ref, subscriber in added:
            self._catch_up(ref, subscriber)

    def relist(self, scope: WatchScope) -> None:
        watch = self.watches[scope]
        watch.task.cancel()
        watch.task, watch.is_listed = self._owner.spawn(self._watch(scope)), False

    def _find(self, ref: ObjectRef) -> _WatchedObject | None:
        return self._objects[ref.namespace].get(ref) if ref.namespace in self._objects else None

    def _scope_of(self, ref: ObjectRef) -> WatchScope:
        scopes = WatchScope(), WatchScope(ref.namespace), WatchScope(ref.namespace, ref.name)
        return next(scope for scope in scopes if scope in self.watches)

    def _catch_up(self, ref: ObjectRef, subscriber: DriftDetector) -> None:
        """Tell a new subscriber what has happened to an object since its run."""
        watched, watch = self._objects[ref.namespace][ref], self.watches[self._scope_of(ref)]
        if not watch.is_listed:
            watched.is_observed = False
            return
        if not watched.is_observed and (digest := watch.unclaimed.pop(ref, None)):
            watched.is_observed, watched.digest = True, digest
        if watched.is_observed and watched.digest:
            _tell_first(subscriber, ref, watched.digest, watched.digest.version)
            return
        watched.is_observed = False
        self._unseen.add(ref)
        if self._reading is None or self._reading.done():
            self._reading = self._owner.spawn(self._read_unseen())

    def _is_unseen(self, ref: ObjectRef) -> bool:
        return (watched := self._find(ref)) is not None and not watched.is_observed

    async def _read_unseen(self) -> None:
        """Learn the state of the objects that joined a running watch, if no event has shown it."""
        while self._unseen:
            refs, self._unseen = self._unseen, set()
            await asyncio.sleep(_EVENT_WAIT)
            refs = set(filter(self._is_unseen, refs))
            with contextlib.suppress(ClusterError):
                for ref in refs if len(refs) <= _MAX_READS else ():
                    address = self.resource, ref.namespace, ref.name
                    found = await self._owner.client.get(*address, metadata_only=True)
                    if self._is_unseen(ref):
                        meta = found["metadata"] if found else None
                        self._observe(ref, meta, meta["resourceVersion"] if meta else None)
            for scope in set(map(self._scope_of, filter(self._is_unseen, refs))):
                self.relist(scope)

    async def _watch(self, scope: WatchScope) -> None:
        await Reflector(
            self._owner.client,
            self.resource,
            scope.namespace,
            on_list=partial(self._listed, scope),
            on_event=partial(self._handle_event, scope),
            fields=name_selector(scope.name),
            metadata_only=True,
            listing_resets_failures=False,
        ).run_forever(ClusterError, partial(self._failed, scope))

    def _handle_event(self, scope: WatchScope, event: WatchEvent) -> None:
        meta = event.object["metadata"]
        ref, live = self._ref(meta), None if event.type == "DELETED" else meta
        if self._find(ref):
            self._observe(ref, live, meta["resourceVersion"])
        else:
            self._keep_unclaimed(self.watches[scope], ref, live)

    def _listed(self, scope: WatchScope, listing: Listing) -> None:
        watch = self.watches[scope]
        watch.is_listed, watch.unclaimed = True, {}
        found = {self._ref(item["metadata"]): item["metadata"] for item in listing.items}
        for ref in self._covered_by(scope):
            meta = found.pop(ref, None)
            self._observe(ref, meta, meta["resourceVersion"] if meta else listing.resource_version)
        for ref, meta in found.items():
            if len(watch.unclaimed) < _MAX_UNCLAIMED:
                self._keep_unclaimed(watch, ref, meta)
        if watch.is_broken:
            watch.is_broken = False
            self._notify_watch_changed(scope)

    def _keep_unclaimed(self, watch: _Watch, ref: ObjectRef, meta: Json | None) -> None:
        before = watch.unclaimed.pop(ref, None)
        if meta and changes.is_applied_by_flotil(meta):
            watch.unclaimed[ref] = changes.digest_metadata(meta, before)
            if len(watch.unclaimed) > _MAX_UNCLAIMED:
                del watch.unclaimed[next(iter(watch.unclaimed))]

    def _observe(self, ref: ObjectRef, meta: Json | None, version: str | None) -> None:
        """Record an object's state. A `version` of None is for an absence that a read has found."""
        watched, number = self._objects[ref.namespace][ref], int(version or changes.NEWEST)
        first, before = not watched.is_observed, watched.digest
        after = None if meta is None else changes.digest_metadata(meta, None if first else before)
        watched.is_observed, watched.digest = True, after
        for subscriber in watched.subscribers:
            if first:
                _tell_first(subscriber, ref, after, number)
            elif change := changes.classify_change(before, after, meta or {}):
                subscriber.on_change(ref, change, number)

    def _failed(self, scope: WatchScope, error: ClusterError, failures: int) -> float:
        watch = self.watches[scope]
        watch.is_listed = False
        if isinstance(error, ApiError) and error.status == 403:
            if scope not in self._forbidden:
                self._forbidden.add(scope)
                self.sync_watches()
                if scope in self.watches:
                    message = "drift in %s is noticed only at the interval: %s"
                    where = {"cluster": self._owner.client.name}
                    _log.warning(message, self.resource.plural, error, extra=where)
        elif not watch.is_broken:
            watch.is_broken = True
            self._notify_watch_changed(scope)
        return self._owner.timing.retry_delay(failures)

    def _notify_watch_changed(self, scope: WatchScope) -> None:
        """Ask for a check when a watch breaks or recovers, so that the status follows it."""
        objects = (self._objects[ref.namespace][ref] for ref in self._covered_by(scope))
        for subscriber in {each for watched in objects for each in watched.subscribers}:
            subscriber.check_soon()

    def _covered_by(self, scope: WatchScope) -> list[ObjectRef]:
        namespaces = [scope.namespace] if scope.namespace else self._objects
        return [ref for namespace in namespaces for ref in self._objects[namespace]]

    def _ref(self, meta: Json) -> ObjectRef:
        resource = self.resource
        return ObjectRef(resource.group, resource.kind, meta.get("namespace", ""), meta["name"])


def _tell_first(
    subscriber: DriftDetector, ref: ObjectRef, live: MetadataDigest | None, version: int
) -> None:
    entry = subscriber.entries.get(ref)
    if entry and (change := changes.classify_first_observation(entry, live)):
        subscriber.on_change(ref, change, version)
