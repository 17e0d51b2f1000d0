"""The Bundle file. Validation and the JSON Schema both come from these types."""

from typing import Any, Literal, TypeAlias

import msgspec

Policy: TypeAlias = Literal["manage", "fallback", "keep", "immutable", "ignore"]
UpdateStrategy: TypeAlias = Literal["apply", "update", "patch", "merge", "mergeOverwrite"]
Operator: TypeAlias = Literal["exists", "!", "=", "==", "!=", "in", "notin"]


class Spec(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename="camel", omit_defaults=True
):
    """The base of every type here."""


class Source(Spec, kw_only=True):
    """Where manifests come from."""

    path: str


class ObjectSelector(Spec, kw_only=True):
    """Declared objects that match every field given."""

    group: str | None = None
    kind: str | None = None
    namespace: str | None = None
    name: str | None = None
    label_selector: str | None = None


class Handling(Spec, kw_only=True):
    """How an object is handled. Each field is also an annotation: `flotil.dev/update-strategy`."""

    policy: Policy | None = None
    update_strategy: UpdateStrategy | None = None
    shared: bool | None = None
    replace: bool | None = None
    wait: bool | None = None
    retain_replicas: bool | None = None
    ignore_paths: tuple[str, ...] | None = None
    annotate_before_create: dict[str, str] | None = None
    patch_after_deployment: dict[str, Any] | None = None
    annotate_before_delete: dict[str, str] | None = None
    patch_before_delete: dict[str, Any] | None = None


class ObjectRule(Handling, kw_only=True):
    """Sets the handling of the objects that `target` selects, or of all."""

    target: ObjectSelector | None = None


class PredefinedGroup(Spec, kw_only=True):
    type: Literal["namespaced-resources", "cluster-scoped-resources", "crds", "empty"]
    force_delete: bool = False


class ResourceMatcher(Spec, kw_only=True):
    api_version: str
    kind: str
    names: tuple[str, ...] | None = None
    namespaces: tuple[str, ...] | None = None


class CustomGroup(Spec, kw_only=True):
    resources: tuple[ResourceMatcher, ...]
    force_delete: bool = False
    delete_all_resources: bool = False
    target_name: str | None = None


class DeletionGroup(Spec, kw_only=True):
    """Objects that are deleted, and awaited, before the next group. Set exactly one field."""

    predefined_resource_group: PredefinedGroup | None = None
    custom_resource_group: CustomGroup | None = None


class ResourceRef(Spec, kw_only=True):
    api_version: str
    kind: str
    name: str
    namespace: str | None = None


class FromObjectRef(Spec, kw_only=True):
    api_version: str
    kind: str
    json_path: str


class Export(Spec, kw_only=True):
    """A value read from a cluster once the bundle is ready."""

    key: str
    from_resource: ResourceRef
    json_path: str
    from_object_ref: FromObjectRef | None = None
    target_name: str | None = None


class Requirement(Spec, kw_only=True):
    json_path: str
    operator: Operator
    values: tuple[Any, ...] = ()


class CelRules(Spec, kw_only=True):
    current: str
    in_progress: str | None = None
    failed: str | None = None


class ReadinessCheck(Spec, kw_only=True):
    """Objects, the bundle's or not, that must be in a given state before the bundle is ready."""

    name: str
    api_version: str
    kind: str
    namespace: str | None = None
    all_namespaces: bool = False
    names: tuple[str, ...] | None = None
    label_selector: str | None = None
    requirements: tuple[Requirement, ...] = ()
    cel: CelRules | None = None
    target_name: str | None = None
    disabled: bool = False


class ResourceGroup(Spec, kw_only=True):
    """A kpt ResourceGroup that lists the bundle's objects."""

    name: str | None = None
    status: Literal["enabled", "disabled"] = "enabled"


class BundleSpec(Spec, kw_only=True):
    sources: tuple[Source, ...] = ()
    namespace: str | None = None
    scope: Literal["cluster", "namespace"] = "cluster"
    labels: dict[str, str] = {}
    objects: tuple[ObjectRule, ...] = ()
    deletion_groups: tuple[DeletionGroup, ...] | None = None
    deletion_groups_during_update: tuple[DeletionGroup, ...] | None = None
    readiness_checks: tuple[ReadinessCheck, ...] = ()
    exports: tuple[Export, ...] = ()
    resource_group: ResourceGroup | None = None


class Metadata(Spec, kw_only=True):
    name: str
    namespace: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class BundleFile(Spec, kw_only=True):
    api_version: Literal["flotil.dev/v1alpha1"]
    kind: Literal["Bundle"]
    metadata: Metadata
    spec: BundleSpec
