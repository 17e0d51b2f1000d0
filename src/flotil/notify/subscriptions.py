"""Merge the `notify` lists of a project and its bundles, so that each destination hears once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from flotil.spec.notify import DEFAULT_EVENTS, Notify, NotifyEvent, NotifySpec, Provider
from flotil.spec.notify_status import BundleNews

PROJECT = ""
"""Stands for the project itself where a bundle's name is expected."""


@dataclass(frozen=True)
class Subscription:
    """One destination, with the events that it wants of each bundle."""

    secret: str
    provider: Provider | None = None
    """It is set for commit statuses, which have a `context` too."""
    context: str = ""
    events: dict[str, frozenset[NotifyEvent]] = field(default_factory=dict, compare=False)

    @property
    def id(self) -> str:
        return f"{self.secret} {self.provider} {self.context}" if self.provider else self.secret

    @property
    def is_for_project(self) -> bool:
        """Whether the Project lists it, and not only some of its Bundles."""
        return PROJECT in self.events

    def wants(self, bundle: str) -> frozenset[NotifyEvent]:
        """A project that fails holds up every bundle, so their destinations hear of that too."""
        if bundle == PROJECT and not self.is_for_project:
            return frozenset().union(*self.events.values()) & {"failure", "recovery"}
        return self.events.get(bundle) or self.events.get(PROJECT, frozenset())

    def select(self, news: Iterable[BundleNews]) -> list[BundleNews]:
        """Keep the first that is wanted of each bundle. Its others say the same in other terms."""
        found: dict[str, BundleNews] = {}
        for each in news:
            if each.event in self.wants(each.bundle):
                found.setdefault(each.bundle, each)
        return list(found.values())


def merge(
    bundles: Mapping[str, Notify], project: str = "", own: Notify = ()
) -> dict[str, Subscription]:
    """Return the subscriptions by ID. `own` is the list of the project with that name."""
    found: dict[str, Subscription] = {}

    def add(entry: NotifySpec, subject: str, *covered: str) -> None:
        new = Subscription(entry.secret_ref.name)
        if status := entry.commit_status:
            new = Subscription(new.secret, status.provider, status.context or f"flotil/{subject}")
        events = found.setdefault(new.id, new).events
        for name in covered:
            events[name] = frozenset((*events.get(name, ()), *(entry.events or DEFAULT_EVENTS)))

    for entry in own:
        add(entry, f"project/{project}", PROJECT, *bundles)
    for name, entries in bundles.items():
        for entry in entries:
            add(entry, f"bundle/{name}", name)
    return found
