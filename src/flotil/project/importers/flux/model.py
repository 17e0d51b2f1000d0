"""Flux's objects on one cluster, with what each Kustomization applies."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from flotil.errors import InputError
from flotil.manifests import Json, ObjectRef, dig
from flotil.project.importers.fields import Fields
from flotil.project.importers.flux.variables import LateVariables
from flotil.project.importers.model import Finding, ImportedCluster, Severity

KUSTOMIZATION = "kustomize.toolkit.fluxcd.io", "Kustomization"
HELM_RELEASE = "helm.toolkit.fluxcd.io", "HelmRelease"
SOURCES = "source.toolkit.fluxcd.io"
GENERATOR = "source.extensions.fluxcd.io", "ArtifactGenerator"
OPERATOR = "fluxcd.controlplane.io"
PART_OF = "app.kubernetes.io/part-of"
HOME = "flux-system"

_OWN_CHARTS = re.compile(r"(?:^|/)(?:flux2|flux2-sync|flux-operator|flux-instance)/?$")


def is_flux_group(group: str) -> bool:
    return group.endswith(".toolkit.fluxcd.io") or group in (GENERATOR[0], OPERATOR)


def is_flux_component(body: Json) -> bool:
    """Whether an object is a part of Flux's own installation, such as a controller or a CRD."""
    return bool(dig(body, "metadata", "labels", PART_OF) == "flux")


class NotImportedError(InputError):
    """A setting that keeps a Kustomization or a HelmRelease from becoming a Bundle."""

    def __init__(self, fields: Fields, key: str, problem: str, remedy: str) -> None:
        super().__init__(problem, remedy=remedy)
        self.finding = fields.finding(key, problem, remedy, severity=Severity.SKIPPED)


@dataclass(frozen=True)
class Location:
    """Where the files of a Flux source are."""

    folder: Path | None
    """The root of its files on this machine, if they are here."""
    remote: Json | None = None
    """The fields of a Bundle's source that fetch it. The user's own files need none."""
    source: "FluxObject | None" = None
    prefix: str = ""
    """The folder of the source at which an artifact that is made from it starts."""


@dataclass
class Contents:
    """What a Kustomization applies."""

    objects: list[Json] = field(repr=False)
    """For a cluster's Kustomization, these have only their identities."""
    is_whole: bool = True
    """Whether nothing is missing from `objects`, as a remote base would be."""
    is_generated: bool = True
    is_local: bool = False
    """Whether its Bundle reads the files that were built, and no remote source."""
    reads_outside: bool = True
    """Whether it may read a file outside a kustomization's folder."""
    ignored: list[str] = field(default_factory=list)
    """The globs of what a generated kustomization leaves out."""
    generator_files: dict[bytes, Path] = field(default_factory=dict, repr=False)
    """The files that its generators read, by their content."""
    as_written: dict[ObjectRef, Json] = field(default_factory=dict, repr=False)
    """Its ConfigMaps and Secrets, before any variable is replaced."""
    mentions: set[str] | None = None
    """The variables in its output, if all of that is known."""
    unset: list[str] = field(default_factory=list)
    """The variables that its other objects use, and that nothing sets."""


@dataclass(eq=False)
class FluxObject:
    ref: ObjectRef
    fields: Fields
    parent: "FluxObject | None" = None
    """The Kustomization that applies it."""
    contents: Contents | None = None
    findings: list[Finding] = field(default_factory=list)
    failure: Finding | None = None
    is_assumed: bool = False
    """Whether it stands for a root Kustomization that is in no file."""

    @property
    def spec(self) -> Fields:
        return self.fields.section("spec")

    def ancestors(self) -> "Iterator[FluxObject]":
        seen, each = {self}, self.parent
        while each and each not in seen:
            seen.add(each)
            yield each
            each = each.parent

    def report(
        self, at: Fields, key: str, problem: str, remedy: str, severity: Severity = Severity.PARTIAL
    ) -> None:
        self.findings.append(at.finding(key, problem, remedy, severity=severity))

    def fail(self, error: InputError) -> None:
        remedy = error.remedy or "Correct it, and import again."
        other = Finding(self.fields.origin(), "spec", error.message, remedy, "", Severity.SKIPPED)
        self.failure = error.finding if isinstance(error, NotImportedError) else other


@dataclass
class Installation:
    cluster: ImportedCluster
    objects: dict[ObjectRef, FluxObject] = field(default_factory=dict)
    declared: dict[ObjectRef, tuple[FluxObject, Json]] = field(default_factory=dict, repr=False)
    """Every other object that a Kustomization applies, with that Kustomization."""
    late: LateVariables = field(default_factory=LateVariables)
    own_source: ObjectRef | None = None
    """The source that stands for the user's files, which are in `root`."""
    root: Path | None = None
    own_urls: frozenset[str] = frozenset()
    checkouts: dict[str, Path] = field(default_factory=dict)
    secrets: dict[FluxObject, frozenset[str]] = field(default_factory=dict, repr=False)
    """The values that Flux may have substituted into a live object from Secrets."""

    def of_kind(self, *kinds: tuple[str, str]) -> list[FluxObject]:
        return [each for each in self.objects.values() if each.ref.group_kind in kinds]

    def children(self, parent: FluxObject) -> list[FluxObject]:
        found = self.of_kind(KUSTOMIZATION, HELM_RELEASE)
        return [each for each in found if each.parent is parent and each is not parent]

    def installs_flux(self, release: FluxObject) -> bool:
        spec = release.fields.value.get("spec")
        namespace = dig(spec, "chartRef", "namespace") or release.ref.namespace
        ref = ObjectRef(
            SOURCES, "OCIRepository", str(namespace), str(dig(spec, "chartRef", "name"))
        )
        source = self.objects.get(ref)
        chart = dig(source.fields.value, "spec", "url") if source else None
        return bool(_OWN_CHARTS.search(str(chart or dig(spec, "chart", "spec", "chart"))))
