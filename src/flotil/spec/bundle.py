"""The types of a Bundle. Validation, the JSON Schema and the CRD are all derived from them."""

from typing import Annotated, Any, Literal, TypeAlias

from flotil.spec.base import (
    API_VERSION,
    KIND,
    LABEL_SELECTOR,
    ApiVersion,
    DnsLabel,
    JsonPath,
    KindName,
    Name,
    Names,
    Namespaces,
    ObjectSelector,
    SelectorText,
    Spec,
    Subdomain,
    Text,
    Variables,
    doc,
    not_empty,
    pattern,
)
from flotil.spec.fleet import ClusterSelector, Override, RolloutSpec, StageSpec
from flotil.spec.run_settings import RunSettings
from flotil.spec.sources import Decryption, SourceSpec, VarsFrom

Policy: TypeAlias = Literal["manage", "fallback", "keep", "immutable", "ignore"]
UpdateStrategy: TypeAlias = Literal["apply", "update", "patch", "merge", "mergeOverwrite"]
Operator: TypeAlias = Literal["exists", "!", "=", "==", "!=", "in", "notin"]

_FORCE_DELETE = doc("Removes each object's finalizers once its deletion is accepted.")
_TARGET_NAME = doc("Reads from the cluster of this kubeconfig context instead.")
_OWN_NAMESPACE = doc("Looks in this namespace. The default is the bundle's.")


class Handling(Spec, frozen=True, kw_only=True):
    """Says how an object is handled. Each field is also a `flotil.dev/` annotation."""

    policy: Annotated[
        Policy | None, doc("Says whether the object is updated and deleted. The default is manage.")
    ] = None
    update_strategy: Annotated[
        UpdateStrategy | None, doc("Says how an existing object is written. The default is apply.")
    ] = None
    shared: Annotated[
        bool | None, doc("Lets other bundles that declare the object identically own it too.")
    ] = None
    replace: Annotated[
        bool | None, doc("Deletes and recreates the object when an immutable field changes.")
    ] = None
    wait: Annotated[bool | None, doc("Says whether to wait for the object to be ready.")] = None
    retain_replicas: Annotated[
        bool | None, doc("Keeps the live replica count, whatever the manifest says.")
    ] = None
    retain_terminating: Annotated[
        bool | None, doc("Keeps a Job or Pod that others delete readable until flotil releases it.")
    ] = None
    ignore_paths: Annotated[
        tuple[JsonPath, ...] | None,
        doc("Keeps the live values at these JSON pointers or JSONPaths."),
    ] = None
    annotate_before_create: Annotated[
        dict[str, str] | None, doc("Sets these annotations only when the object is created.")
    ] = None
    patch_after_deployment: Annotated[
        dict[str, Any] | None, doc("Merges these fields into the object once the bundle is ready.")
    ] = None
    annotate_before_delete: Annotated[
        dict[str, str] | None, doc("Sets these annotations before the object is deleted.")
    ] = None
    patch_before_delete: Annotated[
        dict[str, Any] | None, doc("Merges these fields into the object before it is deleted.")
    ] = None


class ObjectRule(Handling, frozen=True, kw_only=True):
    """Sets the handling of the objects that `target` selects, or of all objects."""

    target: Annotated[ObjectSelector | None, doc("Selects the objects. The default is all.")] = None
    optional: Annotated[bool, doc("Allows `target` to match no object.")] = False


class PredefinedGroup(Spec, frozen=True, kw_only=True):
    """Selects one broad class of the bundle's objects."""

    type: Annotated[
        Literal["namespaced-resources", "cluster-scoped-resources", "crds", "empty"],
        doc("Chooses the class. cluster-scoped-resources excludes CRDs; empty matches nothing."),
    ]
    force_delete: Annotated[bool, _FORCE_DELETE] = False


class ResourceMatcher(Spec, frozen=True, kw_only=True):
    """Matches objects of one kind."""

    api_version: Annotated[ApiVersion, API_VERSION]
    kind: Annotated[KindName, KIND]
    names: Annotated[Names | None, doc("Matches only objects with one of these names.")] = None
    namespaces: Annotated[Namespaces | None, doc("Matches only in these namespaces.")] = None


class CustomGroup(Spec, frozen=True, kw_only=True):
    """Selects objects by kind, name and namespace."""

    resources: Annotated[
        tuple[ResourceMatcher, ...],
        not_empty("List an apiVersion and kind, or remove the group."),
        doc("An object is in the group if any of these matches it."),
    ]
    force_delete: Annotated[bool, _FORCE_DELETE] = False
    delete_all_resources: Annotated[
        bool, doc("Deletes every live match, even if the bundle did not create it.")
    ] = False
    target_name: Annotated[
        Text | None,
        doc("Deletes from this kubeconfig context instead. It needs deleteAllResources."),
    ] = None


class DeletionGroup(Spec, frozen=True, kw_only=True):
    """Lists objects that must be gone before the next group is deleted. Set exactly one field."""

    predefined_resource_group: Annotated[
        PredefinedGroup | None, doc("Selects one broad class of the bundle's objects.")
    ] = None
    custom_resource_group: Annotated[
        CustomGroup | None, doc("Selects objects by kind, name and namespace.")
    ] = None


_DeletionGroups: TypeAlias = Annotated[
    tuple[DeletionGroup, ...],
    not_empty(
        "Remove the field for the default order. To delete nothing, list one group: "
        "`predefinedResourceGroup: {type: empty}`."
    ),
]


class ResourceRef(Spec, frozen=True, kw_only=True):
    """Refers to one object on a cluster."""

    api_version: Annotated[ApiVersion, API_VERSION]
    kind: Annotated[KindName, KIND]
    name: Annotated[Name, doc("Names the object.")]
    namespace: Annotated[DnsLabel | None, _OWN_NAMESPACE] = None


class FromObjectRef(Spec, frozen=True, kw_only=True):
    """Describes the object that a value of the form {name, namespace} refers to."""

    api_version: Annotated[ApiVersion, API_VERSION]
    kind: Annotated[KindName, KIND]
    json_path: Annotated[JsonPath, doc("Locates the value in the referenced object.")]


class Export(Spec, frozen=True, kw_only=True):
    """Reads a value from a cluster once the bundle is ready."""

    key: Annotated[
        str,
        pattern(
            r"[^.\s]+(?:\.[^.\s]+)*",
            "Join words with single dots and no spaces, like database.host.",
        ),
        doc("Places the value in the result, at a dotted path such as database.host."),
    ]
    from_resource: Annotated[ResourceRef, doc("Names the object to read.")]
    json_path: Annotated[JsonPath, doc("Locates the value in that object.")]
    from_object_ref: Annotated[
        FromObjectRef | None, doc("Treats the value as a reference, and reads the object it names.")
    ] = None
    target_name: Annotated[Text | None, _TARGET_NAME] = None


class Requirement(Spec, frozen=True, kw_only=True):
    """States a condition on one field of an object."""

    json_path: Annotated[JsonPath, doc("Locates the field.")]
    operator: Annotated[Operator, doc('Says how to compare. Put "!" and "!=" in quotes.')]
    values: Annotated[
        tuple[Any, ...],
        doc("Give none for exists and !, one for =, == and !=, and one or more for in and notin."),
    ] = ()


class CelRules(Spec, frozen=True, kw_only=True):
    """Decides an object's readiness with CEL expressions."""

    current: Annotated[Text, doc("It is true when the object is ready.")]
    in_progress: Annotated[Text | None, doc("It is true while the object is changing.")] = None
    failed: Annotated[Text | None, doc("It is true when the object has failed.")] = None


class ReadinessCheck(Spec, frozen=True, kw_only=True):
    """Requires objects, the bundle's or others, to reach a state before the bundle is ready."""

    name: Annotated[Text, doc("Names the check in messages. It must be unique in the bundle.")]
    api_version: Annotated[ApiVersion, API_VERSION]
    kind: Annotated[KindName, KIND]
    namespace: Annotated[DnsLabel | None, _OWN_NAMESPACE] = None
    all_namespaces: Annotated[bool, doc("Looks in every namespace.")] = False
    names: Annotated[
        Annotated[tuple[Name, ...], not_empty("List some names, or use labelSelector instead.")]
        | None,
        doc("Names the objects to check."),
    ] = None
    label_selector: Annotated[SelectorText | None, LABEL_SELECTOR] = None
    requirements: Annotated[tuple[Requirement, ...], doc("All must hold for every object.")] = ()
    cel: Annotated[CelRules | None, doc("Checks each object with CEL expressions.")] = None
    target_name: Annotated[Text | None, _TARGET_NAME] = None
    disabled: Annotated[bool, doc("Skips this check.")] = False


class ResourceGroupSpec(Spec, frozen=True, kw_only=True):
    """Configures a kpt ResourceGroup that lists the bundle's objects."""

    name: Annotated[Subdomain | None, doc("Names the ResourceGroup.")] = None
    status: Annotated[
        Literal["enabled", "disabled"], doc("Says whether it records each object's status.")
    ] = "enabled"


class BundleSpec(RunSettings, frozen=True, kw_only=True):
    """Says what a bundle holds and how it is handled."""

    sources: Annotated[tuple[SourceSpec, ...], doc("Lists the manifests' sources, in order.")] = ()
    decryption: Annotated[
        Decryption | None, doc("Names the keys for SOPS files. The default is the user's own keys.")
    ] = None
    namespace: Annotated[
        DnsLabel | None,
        doc("Holds the inventory, and is the default for objects. It defaults to the context's."),
    ] = None
    scope: Annotated[
        Literal["cluster", "namespace"],
        doc("With namespace, anything outside the bundle's namespace is refused before writing."),
    ] = "cluster"
    labels: Annotated[dict[str, str], doc("Adds these labels to every object.")] = {}
    objects: Annotated[
        tuple[ObjectRule, ...],
        doc("Sets how objects are handled. Rules override annotations, and later rules win."),
    ] = ()
    prune: Annotated[
        bool, doc("With false, an apply keeps and lists the objects that left the sources.")
    ] = True
    deletion_groups: Annotated[_DeletionGroups | None, doc("Orders what destroy deletes.")] = None
    deletion_groups_during_update: Annotated[
        _DeletionGroups | None, doc("Orders what an apply prunes.")
    ] = None
    readiness_checks: Annotated[
        tuple[ReadinessCheck, ...], doc("Adds conditions for the bundle to be ready.")
    ] = ()
    exports: Annotated[tuple[Export, ...], doc("Reads values once the bundle is ready.")] = ()
    clusters: Annotated[ClusterSelector | None, doc("Selects clusters. The default is all.")] = None
    vars: Annotated[Variables, doc("Sets variables. A cluster's own and --var win.")] = {}
    vars_from: Annotated[
        tuple[VarsFrom, ...], doc("Reads variables from ConfigMaps and Secrets. `vars` win.")
    ] = ()
    substitute: Annotated[
        Literal["values", "text"] | None,
        doc(
            "Replaces ${NAME} in parsed values, or in the text before parsing. It is off if unset."
        ),
    ] = None
    overrides: Annotated[tuple[Override, ...], doc("Patches objects per cluster, in order.")] = ()
    rollout: Annotated[RolloutSpec | None, doc("Rolls a change out to clusters in stages.")] = None
    resource_group: Annotated[
        ResourceGroupSpec | None, doc("Maintains a kpt ResourceGroup. Write {} for the defaults.")
    ] = None

    @property
    def stages(self) -> tuple[StageSpec, ...]:
        """The declared stages. A `rollout` that only sets `onFailure` has none."""
        return self.rollout.stages if self.rollout else ()

    @property
    def rollback_on_failure(self) -> bool:
        return self.rollout is not None and self.rollout.on_failure == "rollback"


class BundleMetadata(Spec, frozen=True, kw_only=True):
    """Identifies the Bundle."""

    name: Annotated[Subdomain, doc("Names the bundle.")]
    namespace: Annotated[
        DnsLabel | None,
        doc("Places the Bundle on a hub, as that tenant. Objects go to spec.namespace."),
    ] = None
    labels: Annotated[dict[str, str], doc("Labels the Bundle itself, not its objects.")] = {}
    annotations: Annotated[dict[str, str], doc("Annotates the Bundle itself.")] = {}


class BundleFile(Spec, frozen=True, kw_only=True):
    """A Bundle is a named set of manifests that flotil applies, prunes and destroys together."""

    api_version: Annotated[Literal["flotil.dev/v1alpha1"], doc("Gives the version of this format.")]
    kind: Annotated[Literal["Bundle"], doc("It is always Bundle.")]
    metadata: Annotated[BundleMetadata, doc("Identifies the Bundle.")]
    spec: Annotated[BundleSpec, doc("Says what the bundle holds and how it is handled.")]
