"""Queue the notifications that are due in a Bundle's or Project's status, on the leader.

One write records that a state has been told and queues its message. It names the resourceVersion
that it was based on, so no retry, restart or second leader queues that message again.
"""

import time
import uuid
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from flotil.controller.bundle.resources import BundleResource, TargetResource
from flotil.controller.hub import HubContext
from flotil.controller.notify import ledger, subjects
from flotil.controller.notify.delivery import Deliveries
from flotil.controller.notify.ledger import Debouncer
from flotil.controller.notify.observation import Observation, observe_bundle, observe_project
from flotil.controller.notify.subjects import Subject, SubjectKey
from flotil.controller.project.resources import ProjectResource
from flotil.controller.runtime.conditions import timestamp
from flotil.controller.runtime.informer import ObjectKey
from flotil.notify import messages
from flotil.notify.subscriptions import PROJECT, Subscription
from flotil.spec.notify_status import DestinationStatus

_DEBOUNCE = 0.1
_DEBOUNCE_PER_BUNDLE = 0.01
_MAX_AGE = 24 * 3600.0


@dataclass
class _SubjectState:
    clock: Debouncer
    checked: dict[str, object] = field(default_factory=dict)
    """For each destination, the versions of what decides whether it can be used."""


class NotifyReconciler:
    def __init__(self, hub: HubContext) -> None:
        self._hub, self._leading = hub, False
        self._controller = hub.new_controller(hub.hub_queue, "notify", self._reconcile)
        self._deliveries = Deliveries(hub)
        self._states: dict[SubjectKey, _SubjectState] = {}
        hub.projects.on_change.append(self._project_changed)
        hub.cache.bundles.on_change.append(self._bundle_changed)
        hub.cache.targets.on_change.append(self._target_changed)

    def resync(self) -> None:
        if self._leading != self._hub.sharding.is_leader:
            self._leading = not self._leading
            for key in list(self._states):
                self._forget(key)
            for name, project in self._hub.projects.items.items():
                self._project_changed(name, None, project)
            for name, bundle in self._hub.cache.bundles.items.items():
                self._bundle_changed(name, None, bundle)

    async def aclose(self) -> None:
        await self._deliveries.aclose()

    def _enqueue(self, key: SubjectKey, is_wanted: object = False) -> None:
        """Resources without `notify` cost nothing."""
        if self._leading and (is_wanted or key in self._states):
            bundles = self._hub.cache.by_project.count(key.key) if key.kind == "Project" else 0
            self._controller.enqueue(key, _DEBOUNCE + _DEBOUNCE_PER_BUNDLE * bundles)

    def _project_changed(self, key: ObjectKey, _: object, new: ProjectResource | None) -> None:
        is_wanted = new and (new.spec.notify or new.status.notifications)
        self._enqueue(SubjectKey("Project", *key), is_wanted)

    def _bundle_changed(
        self, key: ObjectKey, old: BundleResource | None, new: BundleResource | None
    ) -> None:
        self._enqueue(SubjectKey("Bundle", *key), new and new.status.notifications)
        for each in filter(None, (old, new)):
            is_wanted = each.spec.notify or (each.project and each.project.notify)
            self._enqueue(subjects.key_of(each), is_wanted)

    def _target_changed(
        self, _: ObjectKey, old: TargetResource | None, new: TargetResource | None
    ) -> None:
        if (target := new or old) and (bundle := self._hub.cache.bundles.items.get(target.bundle)):
            self._enqueue(subjects.key_of(bundle))

    def _forget(self, key: SubjectKey) -> None:
        self._states.pop(key, None)
        self._hub.references.unsubscribe((self, key))

    async def _reconcile(self, key: SubjectKey) -> float | None:
        hub, timing = self._hub, self._hub.settings.timing
        subject: Subject | None = subjects.client_for(hub, key).items.get(key.key)
        if subject is None or not hub.sharding.is_leader:
            self._forget(key)
            return None
        if not (subscriptions := subjects.subscriptions_of(hub, subject)):
            await subjects.write_entries(hub, key, subject, ())
            self._forget(key)
            return None
        state = self._states.setdefault(key, _SubjectState(Debouncer(timing.settle, timing.quiet)))
        state.clock.begin(time.monotonic())
        if isinstance(subject, BundleResource):
            observation = observe_bundle(hub.cache, subject)
        else:
            observation = observe_project(hub.cache, subject)
        known = {each.id: each for each in subject.status.notifications}
        decided = (
            self._decide(key, observation, each, known.get(id), state.clock)
            for id, each in subscriptions.items()
        )
        entries = ledger.bounded(list(decided), oldest=timestamp(time.time() - _MAX_AGE))
        for each in entries:  # A new leader does not check again what was in order.
            if each.id not in known or each.error:
                state.checked.setdefault(each.id, None)
        await subjects.write_entries(hub, key, subject, entries)
        self._deliver(key, subject, entries, state)
        if state.clock.wake_in is None and any(each.messages for each in entries):
            return _MAX_AGE / 24
        return state.clock.wake_in

    def _decide(
        self,
        key: SubjectKey,
        observation: Observation,
        subscription: Subscription,
        entry: DestinationStatus | None,
        clock: Debouncer,
    ) -> DestinationStatus:
        entry = entry or DestinationStatus(id=subscription.id, secret=subscription.secret)
        link = subjects.dashboard_link(self._hub, key)
        if subscription.provider:
            return ledger.with_commits(observation, subscription, entry, clock, link)
        news, told = ledger.due_news(observation, subscription, entry.told, clock)
        if not news:
            return replace(entry, told=told)
        refused = observation.refused if any(each.bundle == PROJECT for each in news) else ()
        commit = next(iter((*refused, *observation.states[0].commits)), None)
        message = messages.compose(
            news,
            id=str(uuid.uuid4()),
            kind=key.kind,
            namespace=key.namespace,
            name=key.name,
            commit=commit.sha if commit else "",
            link=link or (commit.link if commit else ""),
        )
        return replace(entry, told=told, messages=(*entry.messages, message))

    def _deliver(
        self,
        key: SubjectKey,
        subject: Subject,
        entries: tuple[DestinationStatus, ...],
        state: _SubjectState,
    ) -> None:
        """Start sending what waits, and check a destination whose Secret or spec has changed."""
        references, before, reads = self._hub.references, state.checked, {}
        state.checked = {}
        for entry in entries:
            secret = ObjectKey(key.namespace, entry.secret)
            version = reads["Secret", secret] = references.informers["Secret"].items.get(secret, 0)
            inputs = state.checked[entry.id] = version, subject.meta.generation
            has_changed = before.get(entry.id, inputs) != inputs
            if has_changed or entry.messages or entry.unsent:
                self._deliveries.start(key, entry.id, now=has_changed)
        references.subscribe((self, key), reads, partial(self._enqueue, key))
