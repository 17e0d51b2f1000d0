"""The request that starts the engine: a verb, a bundle, the options and the driver."""

import enum
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from flotil.engine.inventory.record import Inventory
from flotil.engine.model.bundle import Bundle
from flotil.engine.model.driver import Driver
from flotil.engine.model.errors import BundleError
from flotil.engine.model.plan import Plan
from flotil.engine.model.project import ProjectScope
from flotil.errors import InputError
from flotil.kube import ObservedLock
from flotil.spec import BundleSpec
from flotil.spec.durations import parse_duration


class Verb(enum.Enum):
    """What a run does to a bundle. A status is read with APPLY, which declares its manifests."""

    APPLY = enum.auto()
    DESTROY = enum.auto()
    """Delete the objects that the inventory lists."""
    RELEASE = enum.auto()
    """Stop managing the objects that the inventory lists, and leave them running."""

    @property
    def removes(self) -> bool:
        """Whether the run declares no object, and goes by the inventory alone."""
        return self is not Verb.APPLY


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """What a user may choose for a run. An option that is None takes the Bundle's own value."""

    timeout: float | None = None
    wait_timeout: float | None = None
    """The limit on each wait, as for one object to be ready or gone. `timeout` covers them all."""
    wait: bool = True
    fail_fast: bool = False
    """Give up on an object that might still recover, such as a Pod that keeps crashing."""
    adopt: bool | None = None
    adopt_from: tuple[str, ...] = ()
    """The bundles that objects may be taken from, each as NAME or NAMESPACE/NAME."""
    prune_first: tuple[str, ...] = ()
    allow_mass_delete: bool = False
    delete_data: bool | None = None
    create_namespace: bool | None = None
    no_hooks: bool | None = None
    take_over: bool = False
    keep_adopted: bool = False
    """For DESTROY: release the objects that the bundle adopted, and delete the rest."""
    deletion_policy: str | None = None
    """For DESTROY: this wins over the Bundle's `deletionPolicy` and over the stored one."""
    only: tuple[str, ...] | None = None
    """For RELEASE: release only these objects, each given as KIND/NAME."""
    message: str = ""
    """Why the change is made. It is kept in the run's history record."""
    rollback_on_failure: bool | None = None

    def __post_init__(self) -> None:
        for name, seconds in (("timeout", self.timeout), ("wait timeout", self.wait_timeout)):
            if seconds is not None and not 0 < seconds < math.inf:
                raise InputError(f"the {name} must be a positive number of seconds: {seconds}")
        if self.deletion_policy not in (None, "destroy", "orphan"):
            raise InputError(
                f"there is no deletion policy {self.deletion_policy!r}",
                remedy="Use destroy or orphan.",
            )

    def with_defaults(self, spec: BundleSpec) -> "Options":
        """Return these options with the Bundle's own value in place of each None."""
        return replace(
            self,
            timeout=self.timeout or parse_duration(spec.timeout),
            wait_timeout=self.wait_timeout or parse_duration(spec.wait_timeout or "0s") or None,
            adopt=spec.adopt if self.adopt is None else self.adopt,
            no_hooks=spec.no_hooks if self.no_hooks is None else self.no_hooks,
            delete_data=spec.delete_data if self.delete_data is None else self.delete_data,
            create_namespace=(
                spec.create_namespace if self.create_namespace is None else self.create_namespace
            ),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """Everything that the engine is told about one run of one bundle on one cluster."""

    verb: Verb = Verb.APPLY
    bundle: Bundle | str
    """A name alone is enough for whatever goes by the inventory."""
    namespace: str | None = None
    """The inventory's namespace, if the Bundle names none. The default is the context's."""
    options: Options = Options()
    driver: Driver = field(default_factory=Driver.command_line)
    member: str | None = None
    """The cluster's identity in its fleet, which the inventory records."""
    project: ProjectScope | None = None
    """The bundle's project on this cluster, whose bundles hand objects over to one another."""
    soak: bool = False
    """Whether a soak will follow. The inventory then records that one is due after any change."""
    confirmed: Plan | None = None
    """A plan that the user confirmed. The run refuses to remove anything that is not in it."""
    review: Callable[[Plan, Inventory], BundleError | None] | None = None
    """Is given the final plan before any write, and refuses it by returning an error."""
    check_take_over: Callable[[Inventory, frozenset[str]], None] | None = None
    """Raises if this run knows too little about the cluster to replace the inventory's driver.

    It is also given the names of the variables that the manifests use.
    """
    lock_seen: ObservedLock | None = None
    """When the caller first saw the lock held. The wait for it to expire counts from then."""
    approvals: tuple[str, ...] = ()
    """The approvals that let this run start, as its history record is to name them."""
    requested_by: str = ""
    """Who asked a controller for this run."""
    rollout: str = ""
    """Is the same on all clusters that one run on a fleet changes."""
    stage: int = 0
    """How many stages of the rollout came before this cluster's."""

    @property
    def name(self) -> str:
        return self.bundle if isinstance(self.bundle, str) else self.bundle.name

    @property
    def spec(self) -> BundleSpec:
        return BundleSpec() if isinstance(self.bundle, str) else self.bundle._spec


def as_tuple(values: Iterable[str]) -> tuple[str, ...]:
    """Normalize an argument that takes several strings. A bare string counts as one value."""
    return (values,) if isinstance(values, str) else tuple(values)
