"""The cached form of a Project. Parsing one never fails."""

import contextlib
import logging
from dataclasses import dataclass, field

from msgspec import structs

from flotil.controller.install import crds
from flotil.controller.runtime.client import ObjectMeta, parse_or
from flotil.controller.runtime.conditions import internal_error
from flotil.controller.runtime.informer import ObjectKey
from flotil.controller.runtime.last_applied import check_dropped_nulls
from flotil.errors import InputError
from flotil.manifests import Json
from flotil.spec.decoder import read_spec
from flotil.spec.project import ProjectSpec, check_project_spec
from flotil.spec.requests import Suspensions, without_suspensions
from flotil.spec.status import ProjectResourceStatus

_log = logging.getLogger(__name__)

PROJECTS = crds.PROJECT.resource
PROJECT_LABEL = "flotil.dev/project"
_SAFEGUARDS = (
    "suspend",
    "serviceAccountName",
    "deletionPolicy",
    "allowedSecrets",
    "allowedConfigMaps",
)


@dataclass(frozen=True, slots=True)
class ProjectResource:
    """A Project on the hub. If it has a `problem`, `spec` holds only the safety fields."""

    meta: ObjectMeta
    spec: ProjectSpec = field(repr=False)
    problem: InputError | None
    status: ProjectResourceStatus
    suspensions: Suspensions = field(default_factory=Suspensions)
    """What `flotil suspend` has written. If that is the whole project, `spec.suspend` is set."""

    @classmethod
    def of(cls, obj: Json) -> "ProjectResource":
        raw, problem = obj.get("spec") or {}, None
        try:
            spec = _read(raw)
            check_dropped_nulls(obj, _read)
        except InputError as error:
            spec, problem = _safety_fields(raw), error.with_traceback(None)
        except Exception as error:  # In an informer it would crash the controller at every start.
            _log.error("unexpected error while checking a Project's spec", exc_info=error)
            spec, problem = ProjectSpec(suspend=True), InputError(internal_error(error)[1])
        status = parse_or(obj.get("status"), ProjectResourceStatus())
        suspensions = Suspensions.of(raw)
        spec = structs.replace(spec, suspend=True) if suspensions.suspension else spec
        return cls(ObjectMeta.of(obj), spec, problem, status, suspensions)

    @property
    def key(self) -> ObjectKey:
        return self.meta.key


def _read(raw: Json) -> ProjectSpec:
    if not raw.get("source"):
        remedy = "Say where the project's files are, with git or oci."
        raise InputError("spec.source: on a hub it must be given", remedy=remedy)
    return read_spec(without_suspensions(raw), ProjectSpec, check_project_spec)


def _safety_fields(raw: Json) -> ProjectSpec:
    """Suspend the project if its account or its policy is unclear. It can still notify of that."""
    spec = ProjectSpec(suspend=True)
    with contextlib.suppress(InputError):
        spec = read_spec({k: raw[k] for k in _SAFEGUARDS if k in raw}, ProjectSpec, lambda _: None)
    with contextlib.suppress(InputError):
        notify = read_spec({"notify": raw.get("notify") or []}, ProjectSpec, lambda _: None).notify
        spec = structs.replace(spec, notify=notify)
    return spec
