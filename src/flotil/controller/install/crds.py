"""The CustomResourceDefinitions of a hub. Their schemas are generated from the spec types.

No spec field has a default in the schema, so a resource reads back as it was written.
"""

from collections.abc import Callable
from dataclasses import dataclass

from flotil.controller.install.structural_schema import schema_of
from flotil.kube import Resource
from flotil.manifests import Json
from flotil.spec.bundle import BundleSpec
from flotil.spec.clusterdef import ClusterDefSpec
from flotil.spec.clusterdef_status import ClusterDefStatus
from flotil.spec.project import ProjectSpec
from flotil.spec.project_link import ProjectLink
from flotil.spec.requests import ApprovalSpec, Suspensions
from flotil.spec.status import BundleResourceStatus, ProjectResourceStatus, TargetSpec, TargetStatus

GROUP, VERSION = "flotil.dev", "v1alpha1"
CRDS = Resource(
    "apiextensions.k8s.io", "v1", "CustomResourceDefinition", "customresourcedefinitions", False
)


@dataclass(frozen=True, kw_only=True)
class CustomKind:
    """A namespaced kind. Its status, if it has one, is a subresource."""

    name: str
    description: str
    spec: type
    status: type | None
    columns: dict[str, str]
    """The JSONPath of each column that `kubectl get` prints before the age."""
    refine: Callable[[Json, Json], None]
    """Adds the rules that apply only on a hub to the schemas of the spec and the status."""
    written_by_users: bool
    """Whether the right to edit covers it."""

    @property
    def resource(self) -> Resource:
        plural, status = f"{self.name.lower()}s", frozenset(["status"] if self.status else [])
        return Resource(GROUP, VERSION, self.name, plural, namespaced=True, subresources=status)


def _refine_bundle(spec: Json, status: Json) -> None:
    spec["required"] = ["sources", "clusters"]
    spec["properties"]["sources"]["minItems"] = 1
    del spec["properties"]["clusters"]["nullable"]
    spec["properties"]["project"] = schema_of(ProjectLink)
    spec["properties"] |= schema_of(Suspensions)["properties"]
    new, old = "self.__namespace__", "oldSelf.__namespace__"
    spec["x-kubernetes-validations"] = [
        {
            "rule": f"has({new}) == has({old}) && (!has({new}) || {new} == {old})",
            "message": "cannot be set, changed or removed later, since it holds the inventories",
            "fieldPath": ".namespace",
        }
    ]
    _refine_conditions(spec, status)


def _refine_project(spec: Json, status: Json) -> None:
    spec["required"] = ["source"]
    del spec["properties"]["source"]["nullable"]
    spec["properties"] |= schema_of(Suspensions)["properties"]
    _refine_conditions(spec, status)


def _refine_conditions(_: Json, status: Json) -> None:
    # Without this, kstatus reports a resource as ready before any controller has seen it.
    status["default"] = {"observedGeneration": -1}
    status["properties"]["conditions"].update(
        {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    )


def _refine_target(spec: Json, _: Json) -> None:
    for field in ("bundle", "cluster"):
        rule = {"rule": "self == oldSelf", "message": "cannot be changed"}
        spec["properties"][field]["x-kubernetes-validations"] = [rule]


def _refine_approval(spec: Json, _: Json) -> None:
    spec["x-kubernetes-validations"] = [{"rule": "self == oldSelf", "message": "cannot be changed"}]


_READY = '.status.conditions[?(@.type=="Ready")]'
_WIDE = {".status.commit": {"priority": 1}}
_AGE = {"name": "Age", "jsonPath": ".metadata.creationTimestamp", "type": "date"}

BUNDLE = CustomKind(
    name="Bundle",
    description="A named set of manifests that flotil keeps on the clusters that it selects.",
    spec=BundleSpec,
    status=BundleResourceStatus,
    columns={
        "Ready": f"{_READY}.status",
        "Clusters": ".status.ready",
        "Revision": ".status.revision",
        "Commit": ".status.commit",
        "Stage": ".status.stage",
        "Status": f"{_READY}.message",
    },
    refine=_refine_bundle,
    written_by_users=True,
)
BUNDLE_TARGET = CustomKind(
    name="BundleTarget",
    description="One Bundle on one cluster. Only flotil's controller writes it.",
    spec=TargetSpec,
    status=TargetStatus,
    columns={
        "Bundle": ".spec.bundle",
        "Cluster": ".spec.cluster.name",
        "Action": ".spec.action",
        "Phase": ".status.phase",
        "Revision": ".status.revision",
        "Commit": ".status.commit",
        "Message": ".status.message",
    },
    refine=_refine_target,
    written_by_users=False,
)
CLUSTER_DEF = CustomKind(
    name="ClusterDef",
    description="A Cluster API cluster that flotil makes from a template, and registers.",
    spec=ClusterDefSpec,
    status=ClusterDefStatus,
    columns={
        "Ready": f"{_READY}.status",
        "Phase": ".status.phase",
        "Version": ".status.controlPlaneVersion",
        "Pivot": ".status.pivotStep",
        "Status": f"{_READY}.message",
    },
    refine=_refine_conditions,
    written_by_users=True,
)
PROJECT = CustomKind(
    name="Project",
    description="A repository or artifact of Bundles, which flotil follows one commit at a time.",
    spec=ProjectSpec,
    status=ProjectResourceStatus,
    columns={
        "Ready": f"{_READY}.status",
        "Bundles": ".status.ready",
        "Commit": ".status.source.revision",
        "Status": f"{_READY}.message",
    },
    refine=_refine_project,
    written_by_users=True,
)
APPROVAL = CustomKind(
    name="Approval",
    description="Allows one action that a Bundle, a Project or a ClusterDef waits for.",
    spec=ApprovalSpec,
    status=None,
    columns={"Subject": ".spec.subject.name", "Token": ".spec.token", "User": ".spec.user"},
    refine=_refine_approval,
    written_by_users=False,
)
KINDS = (APPROVAL, BUNDLE, BUNDLE_TARGET, CLUSTER_DEF, PROJECT)


def definition_of(kind: CustomKind) -> Json:
    spec, status = schema_of(kind.spec), schema_of(kind.status) if kind.status else {}
    kind.refine(spec, status)
    root = {
        "description": kind.description,
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": spec,
            **({"status": status} if status else {}),
        },
    }
    columns = [
        {"name": name, "jsonPath": path, "type": "string", **_WIDE.get(path, {})}
        for name, path in kind.columns.items()
    ]
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        **({"subresources": {"status": {}}} if status else {}),
        "additionalPrinterColumns": [*columns, _AGE],
        "schema": {"openAPIV3Schema": root},
    }
    plural = kind.resource.plural
    names = {"kind": kind.name, "plural": plural, "categories": ["flotil"]}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}"},
        "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
    }
