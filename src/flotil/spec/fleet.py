"""The types and the reader of a Fleet, and the fields of a Bundle that select clusters.

A mistake in a selector must never select more clusters, nor silently select none.
"""

import os
from typing import Annotated, Any, Literal, TypeAlias

from flotil.manifests.parsed_document import FieldPath
from flotil.manifests.selectors import LABEL_RULE, is_label_key, is_label_value
from flotil.spec.base import (
    NEVER_NULL,
    Duration,
    ObjectSelector,
    Spec,
    Subdomain,
    Text,
    Variables,
    at_least,
    doc,
    not_empty,
    pattern,
)
from flotil.spec.checks import check_labels
from flotil.spec.document import read_document
from flotil.spec.errors import FieldError

ClusterName: TypeAlias = Annotated[
    str,
    pattern(
        r"[^ *,\u0000-\u001f\u007f-\u00a0](?:[^*,\u0000-\u001f\u007f-\u00a0]*"
        r"[^ *,\u0000-\u001f\u007f-\u00a0])?",
        "Write one exact name, with no wildcard, comma or space around it.",
        253,
    ),
]
_ClusterNames: TypeAlias = Annotated[
    tuple[ClusterName, ...],
    not_empty("List some names. For every cluster, write `selector: {}` instead."),
]
OPTIONAL_CLUSTERS = doc("Allows `clusters` to match none, or to name absent clusters.")


class LabelRequirement(Spec, frozen=True, kw_only=True):
    """States a condition on one label."""

    key: Annotated[Text, doc("Names the label.")]
    operator: Annotated[
        Literal["In", "NotIn", "Exists", "DoesNotExist"], doc("Says how the label is compared.")
    ]
    values: Annotated[tuple[str, ...], doc("Lists the values for In and NotIn.")] = ()


class LabelSelector(Spec, frozen=True, kw_only=True):
    """Matches the clusters that meet all its conditions. If empty, it matches every cluster."""

    match_labels: Annotated[dict[str, str], NEVER_NULL, doc("All these labels must match.")] = {}
    match_expressions: Annotated[
        tuple[LabelRequirement, ...], NEVER_NULL, doc("All these conditions must hold.")
    ] = ()


class ClusterSelector(Spec, frozen=True, kw_only=True):
    """Selects the clusters that match every field that is set."""

    names: Annotated[_ClusterNames | None, doc("Selects clusters by name.")] = None
    selector: Annotated[LabelSelector | None, doc("Selects clusters by label.")] = None


class Override(Spec, frozen=True, kw_only=True):
    """Patches some objects on some clusters."""

    clusters: Annotated[ClusterSelector | None, doc("Selects clusters. The default is all.")] = None
    target: Annotated[ObjectSelector, doc("Selects the objects to patch.")]
    patch: Annotated[
        list[Any] | dict[str, Any], doc("A list is a JSON patch, and a map is a merge patch.")
    ]
    patch_type: Annotated[
        Literal["json", "merge", "strategic"] | None,
        doc("With strategic, a map is a strategic merge patch, which merges lists by their keys."),
    ] = None
    optional: Annotated[bool, OPTIONAL_CLUSTERS] = False


class StageSpec(Spec, frozen=True, kw_only=True):
    """Groups clusters that get a change together. Each is in the first stage that selects it."""

    name: Annotated[Subdomain | None, doc("Names the stage. The default is its number.")] = None
    clusters: Annotated[ClusterSelector | None, doc("It defaults to all remaining clusters.")] = (
        None
    )
    max_parallel: Annotated[
        Annotated[int, at_least(1)] | None, doc("Limits how many clusters are changed at once.")
    ] = None
    soak: Annotated[
        Duration | None,
        doc("The stage must stay ready this long, such as 10m, before the next opens."),
    ] = None
    max_failures: Annotated[int, at_least(0), doc("This many clusters may fail or be offline.")] = 0
    approval: Annotated[bool, doc("Holds the stage until it is approved.")] = False
    optional: Annotated[bool, doc("Allows it to be empty, or to name absent clusters.")] = False


class RolloutSpec(Spec, frozen=True, kw_only=True):
    """Sets the order in which clusters get a change, and what follows a failure."""

    stages: Annotated[
        tuple[StageSpec, ...],
        not_empty("List a stage, or remove rollout.stages."),
        NEVER_NULL,
        doc("Each stage opens once the one before it is ready."),
    ] = ()
    on_failure: Annotated[
        Literal["halt", "rollback"] | None,
        doc("With rollback, a failed apply, check or soak is rolled back. The default is halt."),
    ] = None


class FleetCluster(Spec, frozen=True, kw_only=True):
    """Describes one cluster of a fleet."""

    name: Annotated[ClusterName, doc("Names the cluster in the fleet.")]
    context: Annotated[
        Text | None, doc("Names its kubeconfig context. The default is its name.")
    ] = None
    kubeconfig: Annotated[
        Text | None, doc("Names a kubeconfig file, relative to the Fleet file.")
    ] = None
    labels: Annotated[dict[str, str], doc("Selectors match these labels.")] = {}
    vars: Annotated[Variables, doc("Sets variables, which take precedence over a Bundle's.")] = {}
    paused: Annotated[bool, doc("Nothing is written to the cluster or deleted from it.")] = False
    pause_reason: Annotated[Text | None, doc("Says why it is paused, in reports.")] = None


class FleetSpec(Spec, frozen=True, kw_only=True):
    """Lists the clusters of a fleet."""

    clusters: Annotated[
        tuple[FleetCluster, ...],
        not_empty("List one, like `- name: CONTEXT`."),
        doc("Lists the clusters."),
    ]


class FleetMetadata(Spec, frozen=True, kw_only=True):
    """Identifies the Fleet."""

    name: Annotated[Subdomain, doc("Names the fleet. Each inventory records this name.")]
    labels: Annotated[dict[str, str], doc("Labels the Fleet itself.")] = {}
    annotations: Annotated[dict[str, str], doc("Annotates the Fleet itself.")] = {}


class FleetFile(Spec, frozen=True, kw_only=True):
    """A Fleet is a named list of clusters, with their labels and variables."""

    api_version: Annotated[Literal["flotil.dev/v1alpha1"], doc("Gives the version of this format.")]
    kind: Annotated[Literal["Fleet"], doc("It is always Fleet.")]
    metadata: Annotated[FleetMetadata, doc("Identifies the Fleet.")]
    spec: Annotated[FleetSpec, doc("Lists the clusters of the fleet.")]


def _check_fleet_file(fleet: FleetFile) -> None:
    names: dict[str, int] = {}
    places: dict[tuple[str, str], int] = {}
    for index, cluster in enumerate(fleet.spec.clusters):
        path = ("spec", "clusters", index)
        if (first := names.setdefault(cluster.name, index)) != index:
            problem = f"clusters[{first}] has the same name"
            raise FieldError((*path, "name"), problem, "Give each cluster its own name.")
        place = os.path.normpath(cluster.kubeconfig or ""), cluster.context or cluster.name
        if (first := places.setdefault(place, index)) != index:
            raise FieldError(
                (*path, "context" if cluster.context else "name"),
                f"clusters[{first}] has the same context",
                "List each cluster once: two entries would overwrite each other's objects.",
            )
        check_labels(cluster.labels, (*path, "labels"))
        if cluster.pause_reason and not cluster.paused:
            remedy = "Add `paused: true`, or remove the reason."
            raise FieldError((*path, "pauseReason"), "the cluster is not paused", remedy)


def check_clusters(chosen: ClusterSelector | None, path: FieldPath) -> None:
    # An API server drops nulls, so on a hub `names:` with no value arrives as an empty selector.
    if chosen == ClusterSelector():
        remedy = "Add names or a selector. For every cluster, write `selector: {}`."
        raise FieldError(path, "is empty", remedy)
    if chosen and chosen.selector:
        path = (*path, "selector")
        check_labels(chosen.selector.match_labels, (*path, "matchLabels"))
        for index, requirement in enumerate(chosen.selector.match_expressions):
            _check_requirement(requirement, (*path, "matchExpressions", index))


def _check_requirement(requirement: LabelRequirement, path: FieldPath) -> None:
    operator, values = requirement.operator, requirement.values
    if not is_label_key(requirement.key):
        raise FieldError((*path, "key"), "not a valid label key", LABEL_RULE)
    if operator in ("In", "NotIn") and not values:
        raise FieldError(path, f"operator {operator} needs a value", "Add `values: [x]`.")
    if operator in ("Exists", "DoesNotExist") and values:
        problem = f"operator {operator} takes no values"
        raise FieldError((*path, "values"), problem, "Remove them, or use In or NotIn.")
    for index, value in enumerate(values):
        if not is_label_value(value):
            raise FieldError((*path, "values", index), "not a valid label value", LABEL_RULE)


def check_rollout(rollout: RolloutSpec, path: FieldPath) -> None:
    if rollout == RolloutSpec():
        raise FieldError(path, "missing stages", "Add stages or onFailure, or remove rollout.")
    names: dict[str, int] = {}
    for index, stage in enumerate(rollout.stages):
        at = (*path, "stages", index)
        if stage.clusters is None and index < len(rollout.stages) - 1:
            raise FieldError(
                at,
                "only the last stage may leave out clusters",
                "It would take all the rest. Add clusters, or remove a stray `- `.",
            )
        check_clusters(stage.clusters, (*at, "clusters"))
        if (first := names.setdefault(stage.name or str(index + 1), index)) != index:
            raise FieldError(
                (*at, "name"),
                f"stages[{first}] has the same name",
                "Give each stage its own name. One with none is named by its number, from 1.",
            )


def read_fleet_file(data: bytes, file: str) -> FleetFile:
    """Read the one Fleet in a file. Kubeconfig paths are returned as they were written."""
    return read_document(data, file, "Fleet", FleetFile, _check_fleet_file)
