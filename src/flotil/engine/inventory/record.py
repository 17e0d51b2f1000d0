"""The inventory as it was read or written: its entries, and typed access to its header.

The header is kept as JSON, so that keys which a later release added survive a write by this one.
Its shape is checked once, on reading.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, TypeAlias

import msgspec

from flotil.engine.hooks.annotations import HookRun
from flotil.engine.inventory.attempts import UNFINISHED, ApplyAttempt
from flotil.engine.inventory.entries import Entries
from flotil.engine.model.driver import Driver
from flotil.kube import StoredRecord
from flotil.manifests import Json, ObjectRef, dig
from flotil.sources.model import SourceRevision
from flotil.spec.bundle import DeletionGroup, Export

DELETION_GROUPS = "deletionGroups"
DELETION_POLICY = "deletionPolicy"
EXPORTS = "exports"
HANDED_OVER_KEY = "handedOver"
PROJECT = "project"
RELEASES = "releases"
SOAKED = "soaked"
SOAK_DUE = "soakDue"


class ReleaseRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the last apply made of one Helm release."""

    revision: Annotated[int, msgspec.Meta(ge=1)]
    upgrade: bool = False
    owed: str = ""
    """The operation whose hooks are due until an apply succeeds: install, upgrade or none."""
    digest: str = ""
    """A digest of its content, unless that may cover a secret."""
    latest: int = 0
    """Helm's number for the last rollback, if that is above `revision`."""


@dataclass(slots=True)
class Inventory(StoredRecord):
    """The record of what a bundle owns on one cluster."""

    entries: Entries = field(default_factory=dict)

    @property
    def uid(self) -> str:
        return str(self.meta["uid"]) if self.meta else ""

    @property
    def resource_version(self) -> str:
        return str(self.meta["resourceVersion"]) if self.meta else ""

    @property
    def bundle(self) -> str:
        return str(self.header.get("bundle", ""))

    @property
    def namespace(self) -> str:
        return str(self.header.get("namespace", ""))

    @property
    def driver(self) -> Driver:
        return Driver(self.header["driver"]) if "driver" in self.header else Driver.command_line()

    @property
    def member(self) -> str:
        """The cluster's identity in the fleet that last applied the bundle."""
        return str(self.header.get("member", ""))

    @property
    def project(self) -> str:
        """The name of the project that the bundle belongs to, if any."""
        return str(dig(self.header, PROJECT, "name") or "")

    @property
    def depends_on(self) -> tuple[str, ...]:
        """The names of the bundles that it depended on when its project last applied it."""
        return tuple(dig(self.header, PROJECT, "dependsOn") or ())

    @property
    def revision(self) -> str:
        """The last revision of which every object was written."""
        return str(self.header.get("revision", ""))

    @property
    def commit(self) -> str:
        """The Git commit that `revision` was read at, if any."""
        return str(self.header.get("commit", ""))

    @property
    def dirty(self) -> bool:
        return self.header.get("dirty") is True

    @property
    def sources(self) -> tuple[SourceRevision, ...]:
        stored = self.header.get("sources", ())
        return tuple(SourceRevision(each["source"], each["revision"]) for each in stored)

    @property
    def unfinished(self) -> ApplyAttempt | None:
        """The last apply that wrote to the cluster, unless it succeeded."""
        return msgspec.convert(self.header.get(UNFINISHED), ApplyAttempt | None)

    @property
    def releases(self) -> dict[str, ReleaseRecord]:
        return msgspec.convert(self.header.get(RELEASES, {}), dict[str, ReleaseRecord])

    @property
    def ignored(self) -> set[ObjectRef]:
        """The objects that the last apply declared with the policy `ignore`."""
        return {ObjectRef(*ref) for ref in self.header.get("ignored", ())}

    @property
    def is_namespace_scoped(self) -> bool:
        return self.header.get("scope") == "namespace"

    @property
    def orphans(self) -> bool:
        """Whether the last apply had the deletion policy `orphan`."""
        return self.header.get(DELETION_POLICY) == "orphan"

    @property
    def has_deletion_groups(self) -> bool:
        return bool(self.header.get(DELETION_GROUPS))

    @property
    def deletion_groups(self) -> tuple[DeletionGroup, ...]:
        """The stored groups. Groups of an unknown shape raise msgspec.ValidationError."""
        return msgspec.convert(self.header.get(DELETION_GROUPS, ()), tuple[DeletionGroup, ...])

    @property
    def exports(self) -> tuple[Export, ...]:
        """The definitions of the exports, never their values. A damaged record counts as none."""
        try:
            return msgspec.convert(self.header.get(EXPORTS, ()), tuple[Export, ...])
        except msgspec.ValidationError:
            return ()

    @property
    def is_soak_due(self) -> bool:
        """Whether objects were written in a stage with a soak, which has not been served yet."""
        return SOAK_DUE in self.header

    def has_soaked(self, seconds: float) -> bool:
        """Whether the objects, as last written, have stayed ready for this long."""
        served = dig(self.header, SOAKED, "seconds")
        return isinstance(served, int | float) and served >= seconds


# The pattern is checked because error messages show these names.
_Name: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"\A[-.a-z0-9]{1,253}\Z")]


class _StoredDriver(msgspec.Struct):
    kind: str


class _StoredSource(msgspec.Struct):
    source: str
    revision: str


class _StoredGroup(msgspec.Struct):
    name: str
    id: str = ""


class _StoredProject(msgspec.Struct, rename="camel"):
    name: _Name
    depends_on: list[str] = []


class _StoredLifecycle(msgspec.Struct, rename="camel"):
    owed: str = ""
    digests: list[str] = []
    delete_hooks: bool = False
    destroyed: str = ""
    attempt: str = ""
    ran: list[HookRun] = []


class _InventoryHeader(msgspec.Struct, rename="camel"):
    bundle: _Name
    namespace: _Name
    driver: _StoredDriver | msgspec.UnsetType = msgspec.UNSET
    member: str = ""
    project: _StoredProject | None = None
    revision: str = ""
    commit: str = ""
    scope: str = ""
    ignored: list[ObjectRef] = []
    sources: list[_StoredSource] = []
    resource_group: _StoredGroup | None = None
    lifecycle: _StoredLifecycle | msgspec.UnsetType = msgspec.UNSET
    unfinished: ApplyAttempt | None = None
    releases: dict[str, ReleaseRecord] = {}


def check_header(header: Json) -> None:
    """Raise ValueError if a known key holds a value of the wrong shape."""
    msgspec.convert(header, _InventoryHeader)


def as_json(value: object) -> Any:
    """Convert a value to the form in which a header is read back, with lists for tuples."""
    return msgspec.json.decode(msgspec.json.encode(value))
