"""Match clusters against a Bundle's cluster selectors."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from flotil.spec.bundle import BundleSpec
from flotil.spec.fleet import ClusterSelector, LabelRequirement, LabelSelector
from flotil.spec.source_variables import variable_fields


class SelectorUse(NamedTuple):
    """A part of a Bundle that applies to some clusters only. `place` names it in messages."""

    place: str
    clusters: ClusterSelector
    optional: bool


def stage_selectors(spec: BundleSpec) -> Iterator[SelectorUse]:
    for number, stage in enumerate(spec.stages, 1):
        if stage.clusters:
            yield SelectorUse(f"stage {stage.name or number}", stage.clusters, stage.optional)


def value_selectors(spec: BundleSpec) -> Iterator[SelectorUse]:
    """Yield the selectors that make one cluster's objects differ from another's."""
    for index, source in enumerate(spec.sources):
        if source.clusters:
            yield SelectorUse(f"spec.sources[{index}]", source.clusters, source.optional)
        for number, layer in enumerate(source.helm.cluster_values if source.helm else ()):
            place = f"spec.sources[{index}].helm.clusterValues[{number}]"
            yield SelectorUse(place, layer.clusters, layer.optional)
    for index, override in enumerate(spec.overrides):
        if override.clusters:
            yield SelectorUse(f"spec.overrides[{index}]", override.clusters, override.optional)


def takes_variables(spec: BundleSpec) -> bool:
    """Whether a variable can change what a cluster gets, in the manifests or in a source."""
    return bool(spec.substitute) or any(map(variable_fields, spec.sources))


def selects_cluster(
    chosen: ClusterSelector | None,
    name: str,
    labels: Mapping[str, str],
    namespace: str = "",
    registry: str = "",
) -> bool:
    """Check for a match. A cluster can be named as NAME, NAMESPACE/NAME or TYPE/NAMESPACE/NAME."""
    if chosen is None:
        return True
    if chosen.names is not None and not any(
        form in chosen.names for form in name_forms(registry, namespace, name)
    ):
        return False
    return chosen.selector is None or _matches(chosen.selector, labels)


def name_forms(registry: str, namespace: str, name: str) -> tuple[str, str, str]:
    """Return the ways to write a cluster's name, shortest first."""
    qualified = f"{namespace}/{name}" if namespace else name
    return name, qualified, f"{registry}/{qualified}" if registry else qualified


def _matches(selector: LabelSelector, labels: Mapping[str, str]) -> bool:
    return all(labels.get(key) == value for key, value in selector.match_labels.items()) and all(
        _holds(each, labels.get(each.key)) for each in selector.match_expressions
    )


def _holds(requirement: LabelRequirement, value: str | None) -> bool:
    found = value in requirement.values if requirement.values else value is not None
    return found == (requirement.operator in ("In", "Exists"))
