"""What a user asks for: a named set of manifests."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from flotil.engine.names import check_bundle_name, check_label, check_namespace
from flotil.manifests import manifests_from_objects
from flotil.sources import DataSource, ObjectSource, Source, source_for


@dataclass(frozen=True, kw_only=True)
class Bundle:
    """Manifests that are applied, pruned and destroyed together. Build one with `from_...`.

    `namespace` holds the inventory and is the default for objects that name none. Without it,
    the kubeconfig context's namespace serves. `labels` are added to every object.
    """

    name: str
    namespace: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    _sources: tuple[Source, ...] = field(repr=False)

    def __post_init__(self) -> None:
        check_bundle_name(self.name)
        if self.namespace is not None:
            check_namespace(self.namespace)
        for key, value in self.labels.items():
            check_label(key, value)

    @classmethod
    def from_path(
        cls,
        *paths: str | os.PathLike[str],
        name: str,
        namespace: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Self:
        """Files, folders or URLs. They are read afresh by each run."""
        sources = tuple(source_for(path) for path in paths)
        return cls(name=name, namespace=namespace, labels=dict(labels or {}), _sources=sources)

    @classmethod
    def from_text(
        cls,
        text: str,
        *,
        name: str,
        namespace: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Self:
        """YAML or JSON documents in a string."""
        source = DataSource(text.encode(), "<text>")
        return cls(name=name, namespace=namespace, labels=dict(labels or {}), _sources=(source,))

    @classmethod
    def from_objects(
        cls,
        objects: Iterable[Mapping[str, Any]],
        *,
        name: str,
        namespace: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Self:
        """Manifests as dictionaries, which are copied."""
        source = ObjectSource(tuple(manifests_from_objects(objects)))
        return cls(name=name, namespace=namespace, labels=dict(labels or {}), _sources=(source,))
