"""The errors of one bundle on one cluster. Their codes are stable, but their wording is not."""

from flotil.errors import ClusterError, Remedy
from flotil.manifests import ObjectRef


class BundleError(ClusterError):
    """A run failed as a whole. This is also the base of the errors about one object."""

    code = "bundle"

    def __init__(
        self, cluster: str, message: str, *, remedy: Remedy = "", retryable: bool = False
    ) -> None:
        super().__init__(f"{cluster}: {message}", remedy=remedy, retryable=retryable)
        self.cluster = cluster


class BundleNotFoundError(BundleError):
    """The cluster has no inventory of that name in that namespace."""

    code = "bundle-not-found"


class DeadlineError(BundleError):
    """The run reached its deadline."""

    code = "deadline"


class InventoryError(BundleError):
    """The inventory cannot be read or written, or its namespace does not exist."""

    code = "inventory"


class DriverError(InventoryError):
    """Another fleet, or a controller, drives the bundle. Nothing was written."""


class LockError(BundleError):
    """Another run held the bundle's lock until the deadline, or this run lost it."""

    code = "lock"


class MassDeleteError(BundleError):
    """The apply would delete too large a part of the bundle. Nothing was written."""

    code = "mass-delete"


class PlanChangedError(BundleError):
    """The run would remove more than the plan that was confirmed. Nothing was written."""

    code = "plan-changed"


class CheckError(BundleError):
    """A readiness check of the bundle failed."""

    code = "readiness-check"


class ExportError(BundleError):
    """An export cannot be read."""

    code = "export"


class ObjectError(BundleError):
    """The object `ref` failed. `detail` is the cause, without the cluster or the object's name."""

    code = "object"
    _template = "{ref}: {detail}"

    def __init__(
        self,
        cluster: str,
        ref: ObjectRef,
        detail: str,
        *,
        remedy: Remedy = "",
        retryable: bool = False,
    ) -> None:
        message = self._template.format(ref=ref, detail=detail)
        super().__init__(cluster, message, remedy=remedy, retryable=retryable)
        self.ref, self.detail = ref, detail


class ApplyError(ObjectError):
    """The object could not be created or updated."""

    code = "apply"
    _template = "cannot apply {ref}: {detail}"


class ImmutableFieldError(ApplyError):
    """The manifest changes a field that is fixed at creation."""

    code = "immutable-field"


class ObjectNotFoundError(ObjectError):
    """The object that was asked about does not exist."""

    code = "object-not-found"
    _template = "{ref} {detail}"


class OwnershipError(ObjectError):
    """The object exists and is not this bundle's."""

    code = "ownership-conflict"
    _template = "{ref} {detail}"


class PruneError(ObjectError):
    """An object that left the manifests could not be deleted."""

    code = "prune"
    _template = "cannot prune {ref}: {detail}"


class DeleteError(ObjectError):
    """An object could not be deleted by `destroy`."""

    code = "delete"
    _template = "cannot delete {ref}: {detail}"


class SkipError(ObjectError):
    """The object was not applied, because one of its dependencies failed."""

    code = "skip"
    _template = "skipped {ref}: {detail}"


class WaitError(ObjectError):
    """The object was applied, and then failed."""

    code = "wait"
    _template = "{ref} failed: {detail}"


class WaitTimeoutError(WaitError):
    """The object was still not ready, or not gone, at the deadline."""

    code = "wait-timeout"
    _template = "timed out waiting for {ref}: {detail}"


class SoakError(BundleError):
    """The bundle stopped being ready, or was changed, during a soak."""

    code = "soak"


class NotRemovedError(BundleError):
    """The cluster still has the bundle's inventory, or objects with its owner label."""

    code = "not-removed"


class RollbackError(BundleError):
    """There is no stored revision to go back to, or not the one asked for. Nothing was written."""

    code = "rollback"
