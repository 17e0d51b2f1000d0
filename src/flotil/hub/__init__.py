"""Operate the Bundles and Projects of a hub, through its API server and with the caller's rights.

Each action has a `plan_` function that only shows it. Give the preview's `digest` to the action as
`expect`, and the action is refused if it would no longer do what was shown.
"""

from flotil.hub.approval import approve, plan_approve
from flotil.hub.errors import (
    NotReadyError,
    RefusedError,
    StaleApprovalError,
    SubjectNotFoundError,
)
from flotil.hub.lookup import find
from flotil.hub.model import (
    AwaitedApproval,
    ClusterPlan,
    ClusterReport,
    Preview,
    Report,
    Subject,
)
from flotil.hub.reconciling import plan_reconcile, reconcile
from flotil.hub.rolling_back import plan_rollback, rollback
from flotil.hub.suspension import plan_resume, plan_suspend, resume, suspend
from flotil.hub.waiting import wait

__all__ = [
    "AwaitedApproval",
    "ClusterPlan",
    "ClusterReport",
    "NotReadyError",
    "Preview",
    "RefusedError",
    "Report",
    "StaleApprovalError",
    "Subject",
    "SubjectNotFoundError",
    "approve",
    "find",
    "plan_approve",
    "plan_reconcile",
    "plan_resume",
    "plan_rollback",
    "plan_suspend",
    "reconcile",
    "resume",
    "rollback",
    "suspend",
    "wait",
]
