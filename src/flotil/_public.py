"""The names that `flotil` exports. Each one is kept in every later release."""

from flotil.engine.api import apply, destroy, list_bundles, plan, plan_destroy, render, status
from flotil.engine.bundle import Bundle
from flotil.engine.changes import Action, Change, FieldChange, Plan
from flotil.engine.cluster import Cluster, connect
from flotil.engine.errors import (
    ApplyError,
    BundleNotFoundError,
    DeadlineError,
    DeleteError,
    ImmutableFieldError,
    InventoryError,
    LockError,
    MassDeleteError,
    ObjectError,
    OwnershipError,
    PruneError,
    SkipError,
    WaitError,
    WaitTimeoutError,
)
from flotil.engine.overview import BundleStatus, BundleSummary, Drift, ObjectHealth
from flotil.engine.result import (
    Actuation,
    ObjectStatus,
    Reconcile,
    Result,
    RunError,
    Stats,
    Strategy,
)
from flotil.errors import ClusterError, FlotilError, InputError
from flotil.manifests import ObjectRef
from flotil.readiness import Health

__all__ = [
    "Action",
    "Actuation",
    "ApplyError",
    "Bundle",
    "BundleNotFoundError",
    "BundleStatus",
    "BundleSummary",
    "Change",
    "Cluster",
    "ClusterError",
    "DeadlineError",
    "DeleteError",
    "Drift",
    "FieldChange",
    "FlotilError",
    "Health",
    "ImmutableFieldError",
    "InputError",
    "InventoryError",
    "LockError",
    "MassDeleteError",
    "ObjectError",
    "ObjectHealth",
    "ObjectRef",
    "ObjectStatus",
    "OwnershipError",
    "Plan",
    "PruneError",
    "Reconcile",
    "Result",
    "RunError",
    "SkipError",
    "Stats",
    "Strategy",
    "WaitError",
    "WaitTimeoutError",
    "apply",
    "connect",
    "destroy",
    "list_bundles",
    "plan",
    "plan_destroy",
    "render",
    "status",
]
