"""The engine applies one bundle to one cluster. This module is its whole interface.

A caller builds a `Request`, and starts a `Run` with it. The run sends events while it works, and
returns a `Plan` or a `Result`. To follow an apply, read `run.py`, `pipeline.py`, `planner.py` and
`executor.py`, in that order. Each folder holds one subject, and `guard.py` is the delete gate.
"""

from flotil.engine.apply.crd_schemas import dropped_fields, schemas_of, versions_with
from flotil.engine.apply.diff import compare_objects
from flotil.engine.apply.normalize import normalize
from flotil.engine.apply.rejections import webhook_is_down
from flotil.engine.depends_on import DependencyError, ExportNow, export_as_text
from flotil.engine.guard import DeleteGate, DeleteRefusedError
from flotil.engine.history.diff import (
    BundleHistory,
    DiffRequest,
    HistoryDiff,
    HistoryError,
    check_diff_request,
    read_history,
)
from flotil.engine.history.reader import records_of
from flotil.engine.history.records import HistoryRecord, RecordedError
from flotil.engine.history.rollback import (
    LastChange,
    calls_for_rollback,
    last_change,
    last_good,
    rollback_target,
)
from flotil.engine.history.transfer import (
    StoredManifests,
    export_manifests,
    import_manifests,
    remove_manifests,
    without_manifests,
)
from flotil.engine.hooks.annotations import has_hook_annotation
from flotil.engine.inspection import Inspection, LiveObject, inspect_bundle
from flotil.engine.inventory.entries import Entries, InventoryEntry
from flotil.engine.inventory.projects import find_departed
from flotil.engine.inventory.record import Inventory
from flotil.engine.inventory.record import check_header as check_inventory_header
from flotil.engine.inventory.store import InventoryStore
from flotil.engine.model.bundle import Bundle
from flotil.engine.model.cluster import Cluster, connect
from flotil.engine.model.driver import Driver
from flotil.engine.model.errors import (
    ApplyError,
    BundleError,
    BundleNotFoundError,
    CheckError,
    DeadlineError,
    DeleteError,
    DriverError,
    ExportError,
    ImmutableFieldError,
    InventoryError,
    LockError,
    MassDeleteError,
    NotRemovedError,
    ObjectError,
    ObjectNotFoundError,
    OwnershipError,
    PlanChangedError,
    PruneError,
    RollbackError,
    SkipError,
    SoakError,
    WaitError,
    WaitTimeoutError,
)
from flotil.engine.model.events import (
    Applied,
    Deleted,
    Event,
    Failed,
    Kept,
    Planned,
    Progress,
    Queued,
    Ready,
    Released,
    Skipped,
    Waiting,
    Warned,
)
from flotil.engine.model.names import check_bundle_name, check_namespace
from flotil.engine.model.plan import Action, Change, FieldChange, Plan
from flotil.engine.model.project import Declaration, ProjectScope
from flotil.engine.model.references import kinds_called
from flotil.engine.model.rendered import Rendered
from flotil.engine.model.result import (
    Actuation,
    CombinedError,
    ObjectStatus,
    Reconcile,
    Result,
    RunError,
    Stats,
    Strategy,
)
from flotil.engine.model.rollback import Rollback
from flotil.engine.model.status import (
    BundleStatus,
    BundleSummary,
    Drift,
    ObjectHealth,
    Owner,
    PastRun,
    Provenance,
    StatusCheck,
    UnfinishedApply,
)
from flotil.engine.ownership.object_policy import OPT_OUT, protection, read_settings
from flotil.engine.ownership.owner_labels import BundleId, is_bookkeeping, owners_of
from flotil.engine.ownership.siblings import drives_alike
from flotil.engine.prune.handover import awaits_handover, removal_needs_consent
from flotil.engine.queries import explain, list_bundles, render_bundle
from flotil.engine.read_only import ACCOUNT_WARNING
from flotil.engine.render.offline import declared_resources, render_offline
from flotil.engine.render.renderer import Renderer
from flotil.engine.render.revision import has_same_sources, revision_of
from flotil.engine.render.secret_variables import render_with_secrets
from flotil.engine.render.substitution import VariableNotSetError, check_run_variables
from flotil.engine.request import Options, Request, Verb, as_tuple
from flotil.engine.run import Run
from flotil.engine.soak import Soak
from flotil.engine.upcoming import UNCHECKED, Upcoming
from flotil.engine.wait.exports import nest
from flotil.engine.wait.waiter import assess_object
from flotil.kube import ContendedError, ObservedLock

__all__ = [
    "ACCOUNT_WARNING",
    "OPT_OUT",
    "UNCHECKED",
    "Action",
    "Actuation",
    "Applied",
    "ApplyError",
    "Bundle",
    "BundleError",
    "BundleHistory",
    "BundleId",
    "BundleNotFoundError",
    "BundleStatus",
    "BundleSummary",
    "Change",
    "CheckError",
    "Cluster",
    "CombinedError",
    "ContendedError",
    "DeadlineError",
    "Declaration",
    "DeleteError",
    "DeleteGate",
    "DeleteRefusedError",
    "Deleted",
    "DependencyError",
    "DiffRequest",
    "Drift",
    "Driver",
    "DriverError",
    "Entries",
    "Event",
    "ExportError",
    "ExportNow",
    "Failed",
    "FieldChange",
    "HistoryDiff",
    "HistoryError",
    "HistoryRecord",
    "ImmutableFieldError",
    "Inspection",
    "Inventory",
    "InventoryEntry",
    "InventoryError",
    "InventoryStore",
    "Kept",
    "LastChange",
    "LiveObject",
    "LockError",
    "MassDeleteError",
    "NotRemovedError",
    "ObjectError",
    "ObjectHealth",
    "ObjectNotFoundError",
    "ObjectStatus",
    "ObservedLock",
    "Options",
    "Owner",
    "OwnershipError",
    "PastRun",
    "Plan",
    "PlanChangedError",
    "Planned",
    "Progress",
    "ProjectScope",
    "Provenance",
    "PruneError",
    "Queued",
    "Ready",
    "Reconcile",
    "RecordedError",
    "Released",
    "Rendered",
    "Renderer",
    "Request",
    "Result",
    "Rollback",
    "RollbackError",
    "Run",
    "RunError",
    "SkipError",
    "Skipped",
    "Soak",
    "SoakError",
    "Stats",
    "StatusCheck",
    "StoredManifests",
    "Strategy",
    "UnfinishedApply",
    "Upcoming",
    "VariableNotSetError",
    "Verb",
    "WaitError",
    "WaitTimeoutError",
    "Waiting",
    "Warned",
    "as_tuple",
    "assess_object",
    "awaits_handover",
    "calls_for_rollback",
    "check_bundle_name",
    "check_diff_request",
    "check_inventory_header",
    "check_namespace",
    "check_run_variables",
    "compare_objects",
    "connect",
    "declared_resources",
    "drives_alike",
    "dropped_fields",
    "explain",
    "export_as_text",
    "export_manifests",
    "find_departed",
    "has_hook_annotation",
    "has_same_sources",
    "import_manifests",
    "inspect_bundle",
    "is_bookkeeping",
    "kinds_called",
    "last_change",
    "last_good",
    "list_bundles",
    "nest",
    "normalize",
    "owners_of",
    "protection",
    "read_history",
    "read_settings",
    "records_of",
    "removal_needs_consent",
    "remove_manifests",
    "render_bundle",
    "render_offline",
    "render_with_secrets",
    "revision_of",
    "rollback_target",
    "schemas_of",
    "versions_with",
    "webhook_is_down",
    "without_manifests",
]
