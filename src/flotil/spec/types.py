"""The Bundle file. Validation and the JSON Schema both come from these types.

None stands for a field that was left out. A file may not say null there: see `shape`.
"""

from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta


def _doc(text: str) -> Meta:
    return Meta(description=text)


def _pattern(regex: str, remedy: str, max_length: int | None = None) -> Meta:
    return Meta(pattern=f"^(?:{regex})$", max_length=max_length, extra={"remedy": remedy})


def _not_empty(remedy: str) -> Meta:
    return Meta(min_length=1, extra={"remedy": remedy})


_PART = "[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_PART}(?:\.{_PART})*"
_ENDS = "with a letter or digit at each end."

Policy: TypeAlias = Literal["manage", "fallback", "keep", "immutable", "ignore"]
UpdateStrategy: TypeAlias = Literal["apply", "update", "patch", "merge", "mergeOverwrite"]
Operator: TypeAlias = Literal["exists", "!", "=", "==", "!=", "in", "notin"]

_Text: TypeAlias = Annotated[str, Meta(pattern=r"\S", extra={"remedy": "Give it a line of text."})]
_Selector: TypeAlias = Annotated[
    str, Meta(pattern=r"\S", extra={"remedy": "Write text, as for kubectl -l: app=web,tier!=db."})
]
_Path: TypeAlias = Annotated[
    str,
    Meta(pattern=r"\S", extra={"remedy": "Write it like .spec.replicas, in quotes if it has { }."}),
]
_Subdomain: TypeAlias = Annotated[
    str,
    _pattern(_SUBDOMAIN, f"Use up to 253 lower-case letters, digits, '-' and '.', {_ENDS}", 253),
]
_Namespace: TypeAlias = Annotated[
    str, _pattern(_PART, f"Use up to 63 lower-case letters, digits and '-', {_ENDS}", 63)
]
# The next four refuse what looks right but could never match: a `keep` rule must not miss.
_Name: TypeAlias = Annotated[
    str,
    _pattern(
        r"[^/%*\u0000-\u001f\u007f-\u009f]+",
        "Write one exact name, with no kind or namespace in it and no wildcard.",
    ),
]
_Kind: TypeAlias = Annotated[
    str,
    _pattern(
        "[A-Z][-A-Za-z0-9]*",
        "Write the kind as in a manifest: ConfigMap, not configmap or configmaps.",
    ),
]
_Group: TypeAlias = Annotated[
    str,
    _pattern(
        f"(?!(?:core|v1)$)(?:{_SUBDOMAIN})?",
        'Write the API group without its version, like apps. The core group is "".',
    ),
]
_ApiVersion: TypeAlias = Annotated[
    str, _pattern(f"v1|(?!core/){_SUBDOMAIN}/{_PART}", "Write it like v1 or apps/v1.")
]
_Names: TypeAlias = Annotated[
    tuple[_Name, ...], _not_empty("List some names, or remove the field to match any name.")
]
_Namespaces: TypeAlias = Annotated[
    tuple[_Namespace, ...],
    _not_empty("List some namespaces, or remove the field to match any namespace."),
]

_API_VERSION = _doc("As in a manifest: v1, apps/v1.")
_KIND = _doc("As in a manifest: ConfigMap, Deployment.")
_LABEL_SELECTOR = _doc("A label selector, as for kubectl -l: app=web,tier in (a,b).")
_FORCE_DELETE = _doc("Clear each object's finalizers once its delete is accepted.")
_TARGET_NAME = _doc("The kubeconfig context of another cluster to read from.")
_OWN_NAMESPACE = _doc("The namespace to look in. By default, the bundle's.")


class Spec(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename="camel", omit_defaults=True
):
    """The base of every type here."""


class Source(Spec, frozen=True, kw_only=True):
    """Where manifests come from."""

    path: Annotated[_Text, _doc("A file or folder of manifests, relative to the Bundle file.")]


class ObjectSelector(Spec, frozen=True, kw_only=True):
    """Declared objects that match every field given."""

    group: Annotated[_Group | None, _doc('The API group. The core group is "".')] = None
    kind: Annotated[_Kind | None, _KIND] = None
    namespace: Annotated[
        _Namespace | None, _doc("The object's namespace, after the default is filled in.")
    ] = None
    name: Annotated[_Name | None, _doc("The object's exact name.")] = None
    label_selector: Annotated[_Selector | None, _LABEL_SELECTOR] = None


class Handling(Spec, frozen=True, kw_only=True):
    """How an object is handled. Each field is also an annotation: `flotil.dev/update-strategy`."""

    policy: Annotated[
        Policy | None, _doc("Whether the object is updated and deleted. By default, manage.")
    ] = None
    update_strategy: Annotated[
        UpdateStrategy | None, _doc("How an existing object is written. By default, apply.")
    ] = None
    shared: Annotated[
        bool | None, _doc("Let other bundles that declare the object alike own it too.")
    ] = None
    replace: Annotated[
        bool | None, _doc("Delete and recreate the object when an immutable field changes.")
    ] = None
    wait: Annotated[bool | None, _doc("Whether to wait for the object to be ready.")] = None
    retain_replicas: Annotated[
        bool | None, _doc("Keep the live replica count, whatever the manifest says.")
    ] = None
    ignore_paths: Annotated[
        tuple[_Path, ...] | None,
        _doc("JSON pointers or JSONPaths whose live values are left alone."),
    ] = None
    annotate_before_create: Annotated[
        dict[str, str] | None, _doc("Annotations that are set only when the object is created.")
    ] = None
    patch_after_deployment: Annotated[
        dict[str, Any] | None, _doc("Fields merged into the object once the bundle is ready.")
    ] = None
    annotate_before_delete: Annotated[
        dict[str, str] | None, _doc("Annotations that are set before the object is deleted.")
    ] = None
    patch_before_delete: Annotated[
        dict[str, Any] | None, _doc("Fields merged into the object before it is deleted.")
    ] = None


class ObjectRule(Handling, frozen=True, kw_only=True):
    """Sets the handling of the objects that `target` selects, or of all."""

    target: Annotated[
        ObjectSelector | None, _doc("The objects that the rule is for. Leave it out for all.")
    ] = None


class PredefinedGroup(Spec, frozen=True, kw_only=True):
    """The bundle's objects of one broad class."""

    type: Annotated[
        Literal["namespaced-resources", "cluster-scoped-resources", "crds", "empty"],
        _doc("Which objects. cluster-scoped-resources leaves out CRDs; empty matches nothing."),
    ]
    force_delete: Annotated[bool, _FORCE_DELETE] = False


class ResourceMatcher(Spec, frozen=True, kw_only=True):
    """Objects of one kind."""

    api_version: Annotated[_ApiVersion, _API_VERSION]
    kind: Annotated[_Kind, _KIND]
    names: Annotated[_Names | None, _doc("Only objects with one of these names.")] = None
    namespaces: Annotated[_Namespaces | None, _doc("Only objects in these namespaces.")] = None


class CustomGroup(Spec, frozen=True, kw_only=True):
    """Objects chosen by kind, name and namespace."""

    resources: Annotated[
        tuple[ResourceMatcher, ...],
        _not_empty("List an apiVersion and kind, or remove the group."),
        _doc("An object is in the group if any of these matches it."),
    ]
    force_delete: Annotated[bool, _FORCE_DELETE] = False
    delete_all_resources: Annotated[
        bool, _doc("Delete every live match, whoever created it, not only the bundle's objects.")
    ] = False
    target_name: Annotated[
        _Text | None,
        _doc("The kubeconfig context of another cluster to delete from. Needs deleteAllResources."),
    ] = None


class DeletionGroup(Spec, frozen=True, kw_only=True):
    """Objects that are deleted, and awaited, before the next group. Set exactly one field."""

    predefined_resource_group: Annotated[
        PredefinedGroup | None, _doc("The bundle's objects of one broad class.")
    ] = None
    custom_resource_group: Annotated[
        CustomGroup | None, _doc("Objects chosen by kind, name and namespace.")
    ] = None


_DeletionGroups: TypeAlias = Annotated[
    tuple[DeletionGroup, ...],
    _not_empty(
        "Remove the field for the default order. To delete nothing, list one group: "
        "`predefinedResourceGroup: {type: empty}`."
    ),
]


class ResourceRef(Spec, frozen=True, kw_only=True):
    """One object on a cluster."""

    api_version: Annotated[_ApiVersion, _API_VERSION]
    kind: Annotated[_Kind, _KIND]
    name: Annotated[_Name, _doc("The object's name.")]
    namespace: Annotated[_Namespace | None, _OWN_NAMESPACE] = None


class FromObjectRef(Spec, frozen=True, kw_only=True):
    """The object that a value of the form {name, namespace} refers to."""

    api_version: Annotated[_ApiVersion, _API_VERSION]
    kind: Annotated[_Kind, _KIND]
    json_path: Annotated[_Path, _doc("The path of the value in the object referred to.")]


class Export(Spec, frozen=True, kw_only=True):
    """A value read from a cluster once the bundle is ready."""

    key: Annotated[
        str,
        _pattern(
            r"[^.\s]+(?:\.[^.\s]+)*",
            "Join words with single dots and no spaces, like database.host.",
        ),
        _doc("Where the value goes in the result, as a dotted path: database.host."),
    ]
    from_resource: Annotated[ResourceRef, _doc("The object to read.")]
    json_path: Annotated[_Path, _doc("The path of the value in that object.")]
    from_object_ref: Annotated[
        FromObjectRef | None, _doc("Take the value as a reference, and read the object it names.")
    ] = None
    target_name: Annotated[_Text | None, _TARGET_NAME] = None


class Requirement(Spec, frozen=True, kw_only=True):
    """A condition on one field of an object."""

    json_path: Annotated[_Path, _doc("The path of the field.")]
    operator: Annotated[Operator, _doc('How to compare. Put "!" and "!=" in quotes.')]
    values: Annotated[
        tuple[Any, ...],
        _doc("No value for exists and !, one for =, == and !=, one or more for in and notin."),
    ] = ()


class CelRules(Spec, frozen=True, kw_only=True):
    """CEL expressions that judge an object."""

    current: Annotated[_Text, _doc("True when the object is ready.")]
    in_progress: Annotated[_Text | None, _doc("True while the object is still changing.")] = None
    failed: Annotated[_Text | None, _doc("True when the object has failed.")] = None


class ReadinessCheck(Spec, frozen=True, kw_only=True):
    """Objects, the bundle's or not, that must be in a given state before the bundle is ready."""

    name: Annotated[_Text, _doc("Names the check in messages. Unique in the bundle.")]
    api_version: Annotated[_ApiVersion, _API_VERSION]
    kind: Annotated[_Kind, _KIND]
    namespace: Annotated[_Namespace | None, _OWN_NAMESPACE] = None
    all_namespaces: Annotated[bool, _doc("Look in every namespace.")] = False
    names: Annotated[
        Annotated[tuple[_Name, ...], _not_empty("List some names, or use labelSelector instead.")]
        | None,
        _doc("The names of the objects to check."),
    ] = None
    label_selector: Annotated[_Selector | None, _LABEL_SELECTOR] = None
    requirements: Annotated[
        tuple[Requirement, ...], _doc("Conditions that must all hold for every object.")
    ] = ()
    cel: Annotated[CelRules | None, _doc("CEL expressions that judge each object.")] = None
    target_name: Annotated[_Text | None, _TARGET_NAME] = None
    disabled: Annotated[bool, _doc("Skip this check.")] = False


class ResourceGroup(Spec, frozen=True, kw_only=True):
    """A kpt ResourceGroup that lists the bundle's objects."""

    name: Annotated[_Subdomain | None, _doc("The ResourceGroup's name.")] = None
    status: Annotated[
        Literal["enabled", "disabled"], _doc("Whether to record each object's status in it.")
    ] = "enabled"


class BundleSpec(Spec, frozen=True, kw_only=True):
    """What a bundle holds and how it is handled."""

    sources: Annotated[tuple[Source, ...], _doc("Where the manifests come from, in order.")] = ()
    namespace: Annotated[
        _Namespace | None,
        _doc("Holds the inventory, and is the default for objects. By default, the context's."),
    ] = None
    scope: Annotated[
        Literal["cluster", "namespace"],
        _doc("namespace refuses anything outside the bundle's namespace before writing."),
    ] = "cluster"
    labels: Annotated[dict[str, str], _doc("Labels added to every object.")] = {}
    objects: Annotated[
        tuple[ObjectRule, ...],
        _doc("Rules for handling objects. They override annotations, and later rules win."),
    ] = ()
    deletion_groups: Annotated[_DeletionGroups | None, _doc("What destroy deletes, in order.")] = (
        None
    )
    deletion_groups_during_update: Annotated[
        _DeletionGroups | None, _doc("What an apply prunes, in order.")
    ] = None
    readiness_checks: Annotated[
        tuple[ReadinessCheck, ...], _doc("Further conditions for the bundle to be ready.")
    ] = ()
    exports: Annotated[tuple[Export, ...], _doc("Values to read once the bundle is ready.")] = ()
    resource_group: Annotated[
        ResourceGroup | None, _doc("Keep a kpt ResourceGroup. Write {} for the defaults.")
    ] = None


class Metadata(Spec, frozen=True, kw_only=True):
    """The Bundle's own name and notes."""

    name: Annotated[_Subdomain, _doc("The bundle's name.")]
    namespace: Annotated[
        _Namespace | None,
        _doc("The Bundle's place on a hub; ignored in a file. You may want spec.namespace."),
    ] = None
    labels: Annotated[
        dict[str, str], _doc("The Bundle's own labels. spec.labels go on its objects.")
    ] = {}
    annotations: Annotated[dict[str, str], _doc("The Bundle's own annotations.")] = {}


class BundleFile(Spec, frozen=True, kw_only=True):
    """A named set of manifests that flotil applies, prunes and destroys together."""

    api_version: Annotated[Literal["flotil.dev/v1alpha1"], _doc("The version of this format.")]
    kind: Annotated[Literal["Bundle"], _doc("Always Bundle.")]
    metadata: Annotated[Metadata, _doc("The Bundle's own name and notes.")]
    spec: Annotated[BundleSpec, _doc("What the bundle holds and how it is handled.")]
