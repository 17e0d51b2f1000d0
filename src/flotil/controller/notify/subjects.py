"""The resources that notifications are about: Projects, and the Bundles that belong to none."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from flotil.controller.bundle.resources import BundleResource
from flotil.controller.hub import HubContext
from flotil.controller.project.allowlist import Allowlist
from flotil.controller.project.resources import ProjectResource
from flotil.controller.runtime.client import CachedClient, replacing
from flotil.controller.runtime.informer import ObjectKey
from flotil.kube import retry_on_conflict
from flotil.notify.subscriptions import Subscription, merge
from flotil.sources.model import ConfigReader
from flotil.spec.notify import Notify
from flotil.spec.notify_status import DestinationStatus

Subject: TypeAlias = BundleResource | ProjectResource


class SubjectKey(NamedTuple):
    kind: str
    namespace: str
    name: str

    @property
    def key(self) -> ObjectKey:
        return ObjectKey(self.namespace, self.name)

    def __str__(self) -> str:
        return f"{self.kind} {self.key}"


def key_of(bundle: BundleResource) -> SubjectKey:
    """Return the subject under which a Bundle is told of."""
    if bundle.project:
        return SubjectKey("Project", bundle.key.namespace, bundle.project.name)
    return SubjectKey("Bundle", *bundle.key)


def client_for(hub: HubContext, key: SubjectKey) -> CachedClient[Any]:
    return hub.projects if key.kind == "Project" else hub.cache.bundles


def subscriptions_of(hub: HubContext, subject: Subject) -> dict[str, Subscription]:
    if isinstance(subject, BundleResource):
        return {} if subject.project else merge({subject.key.name: subject.spec.notify})
    bundles = sorted(hub.cache.by_project.get(subject.key), key=lambda each: each.key)
    links = [each.project for each in bundles if each.project]
    newest = [each for each in links if each.commit == subject.status.source] or links
    in_file: Notify = newest[0].notify if newest else ()
    lists = {each.key.name: each.spec.notify for each in bundles}
    return merge(lists, subject.key.name, (*subject.spec.notify, *in_file))


def reader_for(hub: HubContext, subject: Subject, subscription: Subscription) -> ConfigReader:
    """A destination that only a commit names must be among the Project's `allowedSecrets`."""
    namespace, spec = subject.key.namespace, subject.spec
    if isinstance(subject, BundleResource) or subscription.id in merge(
        {}, subject.key.name, spec.notify
    ):
        return hub.references.reader(namespace, {})
    return Allowlist.of(subject.spec).reader(hub.references, hub.registry, namespace, {})


def dashboard_link(hub: HubContext, key: SubjectKey) -> str:
    base = hub.settings.dashboard_url
    return f"{base.rstrip('/')}/#/{key.kind.lower()}s/{key.key}" if base else ""


async def write_entries(
    hub: HubContext, key: SubjectKey, subject: Subject, entries: Sequence[DestinationStatus]
) -> None:
    """Write them unless the resource has changed, so that two leaders cannot both decide."""
    if tuple(entries) != subject.status.notifications:
        patch = replacing(subject.meta, {"/status/notifications": entries})
        await client_for(hub, key).patch(subject.meta, patch, subresource="status")


async def update_entry(
    hub: HubContext,
    key: SubjectKey,
    id: str,
    change: Callable[[DestinationStatus], DestinationStatus],
) -> None:
    client = client_for(hub, key)

    async def write() -> None:
        if subject := client.items.get(key.key):
            entries = [change(e) if e.id == id else e for e in subject.status.notifications]
            await write_entries(hub, key, subject, entries)

    await retry_on_conflict(write, refresh=lambda: client.refresh(key.key))
