"""Preview and apply many bundles in one run, each after those that it depends on.

To follow an apply, read `loader.py`, `api.py`, `session.py` and `run.py`, in that order.
"""

from flotil.project.api import (
    apply,
    destroy,
    plan,
    plan_destroy,
    plan_release,
    plan_rollback,
    release,
    render,
    rollback,
    status,
)
from flotil.project.history_api import ProjectHistory, check, history
from flotil.project.importers.api import import_from
from flotil.project.importers.report import ImportResult
from flotil.project.loader import Project
from flotil.project.model import (
    ProjectError,
    ProjectPlan,
    ProjectResult,
    ProjectStatus,
    UnexpectedProjectPlanError,
)

__all__ = [
    "ImportResult",
    "Project",
    "ProjectError",
    "ProjectHistory",
    "ProjectPlan",
    "ProjectResult",
    "ProjectStatus",
    "UnexpectedProjectPlanError",
    "apply",
    "check",
    "destroy",
    "history",
    "import_from",
    "plan",
    "plan_destroy",
    "plan_release",
    "plan_rollback",
    "release",
    "render",
    "rollback",
    "status",
]
