"""The errors of the actions on a hub."""

from flotil.engine import BundleError
from flotil.errors import Remedy
from flotil.hub.model import Report


class SubjectNotFoundError(BundleError):
    """The hub has no such Bundle or Project."""

    code = "not-on-hub"


class RefusedError(BundleError):
    """The action does not fit the state of its subject."""

    code = "refused"


class StaleApprovalError(BundleError):
    """The hub does not wait for that approval, so it allows nothing."""

    code = "stale-approval"


class NotReadyError(BundleError):
    """The subject has failed, is held or is suspended, so waiting longer would not help."""

    code = "not-ready"

    def __init__(self, cluster: str, message: str, report: Report, *, remedy: Remedy = "") -> None:
        super().__init__(cluster, message, remedy=remedy)
        self.report = report
