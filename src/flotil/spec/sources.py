"""The types and checks of `spec.sources`. A source says what to fetch and how to render it."""

import re
from collections.abc import Collection
from typing import Annotated, TypeAlias

from msgspec import structs

from flotil.manifests.parsed_document import FieldPath
from flotil.manifests.selectors import LABEL_RULE, is_label_key
from flotil.manifests.variable_syntax import VariableError, parse
from flotil.spec.addresses import OCI_TAG, OCI_URL
from flotil.spec.base import ConfigMapRef, ObjectSelector, SecretRef, Spec, Text, doc, pattern
from flotil.spec.checks import check_selector
from flotil.spec.errors import FieldError
from flotil.spec.fleet import ClusterSelector, check_clusters
from flotil.spec.git import GitSpec, check_git
from flotil.spec.globs import FileFilter, check_glob
from flotil.spec.helm import ConfigObjectRef, HelmSpec, check_helm
from flotil.spec.kustomize import BuildSpec, check_build
from flotil.spec.source_fields import (
    FOLDER,
    LOGIN,
    OR_VARIABLE,
    at_most_one,
    check_source_path,
    variable_refusal,
)
from flotil.spec.source_variables import rewrite_variable_fields, variable_fields, variables_in
from flotil.spec.verify import VerifySpec, check_verify

Digest: TypeAlias = Annotated[
    str,
    pattern(
        "sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}" + OR_VARIABLE,
        "Write sha256: and then 64 lower-case hex digits.",
    ),
]
OciUrl: TypeAlias = Annotated[
    str, pattern(OCI_URL, "Write oci://HOST/REPOSITORY. A tag or digest has its own field.")
]
OciTag: TypeAlias = Annotated[
    str, pattern(OCI_TAG + OR_VARIABLE, "Use up to 128 letters, digits, '_', '.' and '-'.")
]


class Decryption(Spec, frozen=True, kw_only=True):
    """Names the keys for SOPS files."""

    secret_ref: Annotated[SecretRef, doc("Names a Secret whose *.agekey entries hold age keys.")]


class OciSpec(Spec, frozen=True, kw_only=True):
    """Reads an artifact in the format of `flux push artifact`. The default tag is latest."""

    url: Annotated[OciUrl, doc("Write oci://HOST/REPOSITORY.")]
    tag: Annotated[OciTag | None, doc("Follows this tag.")] = None
    digest: Annotated[Digest | None, doc("Reads the artifact with this digest.")] = None
    path: Annotated[Text | None, FOLDER] = None
    secret_ref: Annotated[SecretRef | None, LOGIN] = None
    insecure: Annotated[bool, doc("Connects to the registry over plain HTTP.")] = False


class VarsFrom(ConfigObjectRef, frozen=True, kw_only=True):
    """Reads one variable from each key of a ConfigMap or Secret."""

    optional: Annotated[bool, doc("Allows the object to be absent.")] = False


class Omission(ObjectSelector, frozen=True, kw_only=True):
    """Leaves out the source's objects that match every field that is set."""

    optional: Annotated[bool, doc("Allows it to match no object.")] = False


class SourceSpec(Spec, frozen=True, kw_only=True):
    """Set at most one of git, oci, url, configMap and secret, and of path, kustomize and helm."""

    path: Annotated[
        Text | None, doc("Reads a file or folder, relative to the Bundle file, git or oci.")
    ] = None
    kustomize: Annotated[Text | None, doc("Builds the kustomization in this folder.")] = None
    build: Annotated[BuildSpec | None, doc("Adds settings to that kustomization.")] = None
    helm: Annotated[HelmSpec | None, doc("Renders a Helm chart.")] = None
    git: Annotated[GitSpec | None, doc("Fetches a Git repository.")] = None
    oci: Annotated[OciSpec | None, doc("Fetches an OCI artifact.")] = None
    url: Annotated[Text | None, doc("Downloads one file of manifests over http or https.")] = None
    digest: Annotated[Digest | None, doc("The file at `url` must have this digest.")] = None
    secret_ref: Annotated[SecretRef | None, doc("Names a Secret with the login for `url`.")] = None
    config_map: Annotated[ConfigMapRef | None, doc("Reads manifest files from a ConfigMap.")] = None
    secret: Annotated[SecretRef | None, doc("Reads manifest files from a Secret.")] = None
    verify: Annotated[
        VerifySpec | None, doc("Requires a signature on what git, oci or helm fetches.")
    ] = None
    include: Annotated[
        tuple[Text, ...], doc("Reads only the files of the folder that match one of these globs.")
    ] = ()
    exclude: Annotated[tuple[Text, ...], doc("Skips the files that match one of these globs.")] = ()
    omit: Annotated[tuple[Omission, ...], doc("Leaves out some of its objects.")] = ()
    annotations: Annotated[dict[str, str], doc("Annotates each of its objects.")] = {}
    clusters: Annotated[
        ClusterSelector | None, doc("Selects the clusters that get it. The default is all.")
    ] = None
    optional: Annotated[
        bool, doc("Allows it to be empty, which prunes its objects, or to select no cluster.")
    ] = False

    @property
    def varies_by_cluster(self) -> bool:
        return bool(self.clusters or variable_fields(self))

    @property
    def file_filter(self) -> FileFilter:
        return FileFilter(self.include, self.exclude)


def check_bundle_source(source: SourceSpec, path: FieldPath, exported: Collection[str]) -> None:
    """Check a source that may differ by cluster. Each cluster's own is checked when rendered.

    `exported` names the variables that come from dependencies.
    """
    for field, name in variables_in(source):
        if name in exported:
            remedy = "An export may be secret, and a source is shown. Use a cluster's variable."
            raise FieldError((*path, *field), f"uses {name}, which dependsOn sets", remedy)

    def sample(text: str, field: FieldPath) -> str:
        try:
            parse(text)
        except VariableError as error:
            raise FieldError((*path, *field), error.problem, error.remedy) from None
        start = text.partition("${")[0]
        if "://" in text and not re.match(r"\s*\w+://[^/]+/", start):
            remedy = "Write the host itself, so that no variable can send a login elsewhere."
            raise FieldError((*path, *field), "has a variable in its host", remedy)
        return f"{start}x"

    check_clusters(source.clusters, (*path, "clusters"))
    check_source(structs.replace(rewrite_variable_fields(source, sample), clusters=None), path)


def check_source(source: SourceSpec, path: FieldPath) -> None:
    """Check a source that is the same for every cluster."""
    if source.clusters:
        raise FieldError((*path, "clusters"), "only a Bundle's sources can select clusters")
    if found := variable_fields(source):
        raise variable_refusal((*path, *found[0][0]))
    location = at_most_one(
        path,
        git=source.git,
        oci=source.oci,
        url=source.url,
        configMap=source.config_map,
        secret=source.secret,
    )
    renderer = at_most_one(path, path=source.path, kustomize=source.kustomize, helm=source.helm)
    if not (location or renderer):
        remedy = "Give it path, kustomize, helm, git, oci, url, configMap or secret."
        raise FieldError(path, "names no source", remedy)
    if renderer and location not in ("", "git", "oci"):
        remedy = "Only git and oci hold folders. Start each source with `- `."
        raise FieldError((*path, renderer), f"cannot be set with {location}", remedy)
    for field, value in (("digest", source.digest), ("secretRef", source.secret_ref)):
        if value and not source.url:
            remedy = "For git, oci or helm, indent it under that field."
            raise FieldError((*path, field), "at this level, it is only for url", remedy)
    check_source_path(source.path, (*path, "path"))
    check_source_path(source.kustomize, (*path, "kustomize"))
    if source.verify:
        check_verify(source.verify, (*path, "verify"))
        if not (source.git or source.oci or source.helm):
            remedy = "Only git, oci and helm have signatures. For a url, use digest."
            raise FieldError(
                (*path, "verify"), f"cannot be set with {location or renderer}", remedy
            )
    if source.helm:
        check_helm(source.helm, (*path, "helm"))
    if source.git:
        check_git(source.git, (*path, "git"))
    if oci := source.oci:
        at_most_one((*path, "oci"), "Remove one.", tag=oci.tag, digest=oci.digest)
        check_source_path(oci.path, (*path, "oci", "path"))
    if source.url and not re.fullmatch(r"(?i)https?://[^\x00-\x1f]+", source.url.strip()):
        remedy = "For a repository or an artifact, use git or oci."
        raise FieldError((*path, "url"), "not an http or https URL", remedy)
    _check_adjustments(source, path)


def _check_adjustments(source: SourceSpec, path: FieldPath) -> None:
    if source.build:
        if not source.kustomize:
            remedy = "Name the folder with kustomize. For a chart, use helm.postRenderers."
            raise FieldError((*path, "build"), "needs kustomize", remedy)
        check_build(source.build, (*path, "build"))
    is_listed = not (source.helm or source.url or source.config_map or source.secret) and (
        not source.kustomize or (source.build and source.build.generate)
    )
    for field, patterns in (("include", source.include), ("exclude", source.exclude)):
        if patterns and not is_listed:
            problem = "is only for a folder of manifests, or one with build.generate"
            raise FieldError((*path, field), problem, "To leave objects out, use omit.")
        for index, text in enumerate(patterns):
            check_glob(text, (*path, field, index))
    for index, entry in enumerate(source.omit):
        if entry == Omission(optional=entry.optional):
            remedy = "Give it a kind, name or other field."
            raise FieldError((*path, "omit", index), "is empty", remedy)
        check_selector(entry.label_selector, (*path, "omit", index, "labelSelector"))
    for key in source.annotations:
        if not is_label_key(key.lower()):
            raise FieldError((*path, "annotations", key), "not a valid annotation key", LABEL_RULE)
