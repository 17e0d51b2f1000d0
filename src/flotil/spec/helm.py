"""The types and checks of a `helm` source."""

import re
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from flotil.manifests.parsed_document import FieldPath
from flotil.spec.base import DnsLabel, SecretRef, Spec, Subdomain, Text, doc, subdomain
from flotil.spec.errors import FieldError
from flotil.spec.fleet import OPTIONAL_CLUSTERS, ClusterSelector, check_clusters
from flotil.spec.kustomize import PostRenderer, check_post_renderer
from flotil.spec.source_fields import variable_refusal

MAX_RELEASE_NAME = 53

ReleaseName: TypeAlias = Annotated[str, subdomain(MAX_RELEASE_NAME)]
Values: TypeAlias = Annotated[
    dict[str, Any], doc("Sets values, over those from files and objects.")
]
ValuesFiles: TypeAlias = Annotated[
    tuple[Text, ...], doc("Reads values files, plain or encrypted with SOPS. Later ones win.")
]


class ConfigObjectRef(Spec, frozen=True, kw_only=True):
    """Refers to a ConfigMap or Secret."""

    kind: Annotated[Literal["ConfigMap", "Secret"], doc("Gives the object's kind.")]
    name: Annotated[Subdomain, doc("Names the object.")]
    namespace: Annotated[
        DnsLabel | None, doc("The default is the Bundle's, and a hub allows no other.")
    ] = None


class ValuesFrom(ConfigObjectRef, frozen=True, kw_only=True):
    """Reads values from a ConfigMap or Secret."""

    key: Annotated[Text, doc("Names the key that holds the values.")] = "values.yaml"
    target_path: Annotated[
        Text | None, doc("Sets only this value, such as auth.password, to the key's text.")
    ] = None
    set: Annotated[
        bool, doc("Reads the text for targetPath as --set does: typed, and over `values`.")
    ] = False
    optional: Annotated[bool, doc("Allows the object or the key to be absent.")] = False


ValuesFromList: TypeAlias = Annotated[
    tuple[ValuesFrom, ...], doc("Reads values from ConfigMaps and Secrets. They win over files.")
]


class ClusterValues(Spec, frozen=True, kw_only=True):
    """Sets values for some clusters only."""

    clusters: Annotated[ClusterSelector, doc("Selects the clusters that get these values.")]
    values_files: ValuesFiles = ()
    values_from: ValuesFromList = ()
    values: Values = {}
    optional: Annotated[bool, OPTIONAL_CLUSTERS] = False


class HelmSpec(Spec, frozen=True, kw_only=True):
    """Names a chart and its values."""

    chart: Annotated[
        Text, doc("Names a folder, a .tgz, a chart in `repo`, REPO/NAME, or an oci:// address.")
    ]
    repo: Annotated[Text | None, doc("Gives an https://, http:// or oci:// repository.")] = None
    version: Annotated[
        Text | None, doc("Gives a version or a range, such as ^1.2. The default is the latest.")
    ] = None
    secret_ref: Annotated[SecretRef | None, doc("Names a Secret with the credentials.")] = None
    insecure: Annotated[bool, doc("Connects to an oci:// registry over plain HTTP.")] = False
    release_name: Annotated[
        ReleaseName | None, doc("Sets .Release.Name. The default is the bundle's name.")
    ] = None
    namespace: Annotated[
        DnsLabel | None,
        doc(
            "Sets the release's namespace, for objects that name none. The default is the bundle's."
        ),
    ] = None
    skip_crds: Annotated[bool, doc("Leaves out the files in crds/ folders.")] = msgspec.field(
        default=False, name="skipCRDs"
    )
    upgrade_crds: Annotated[
        bool, doc("With false, what is in crds/ folders is created and never updated, as in Helm.")
    ] = msgspec.field(default=True, name="upgradeCRDs")
    values_files: ValuesFiles = ()
    values_from: ValuesFromList = ()
    values: Values = {}
    cluster_values: Annotated[
        tuple[ClusterValues, ...],
        doc("Sets values for some clusters. They win over all the others."),
    ] = ()
    skip_schema_validation: Annotated[bool, doc("Skips the check against the schema.")] = False
    tests: Annotated[bool, doc("Runs the chart's test hooks after each install and upgrade.")] = (
        False
    )
    digest_in_version: Annotated[
        bool, doc("Shows templates the version as 1.2.3+DIGEST, as Flux does for an OCIRepository.")
    ] = False
    post_renderers: Annotated[
        tuple[PostRenderer, ...], doc("Changes the chart's output with Kustomize, in order.")
    ] = ()

    @property
    def layers(self) -> "list[HelmSpec | ClusterValues]":
        """The parts that set values, from the lowest precedence to the highest."""
        return [self, *self.cluster_values]


def check_helm(helm: HelmSpec, path: FieldPath) -> None:
    for field, text in (("chart", helm.chart), ("repo", helm.repo or "")):
        if re.search(r"[\x00-\x1f\x7f]", text):
            raise FieldError((*path, field), "holds a line break or control character")
        if re.match(r"\w+://[^/]*@", text):
            raise FieldError(
                (*path, field),
                "holds a user name or password",
                "Use `helm repo add`, `helm registry login` or secretRef.",
            )
    if "${" in (helm.repo or ""):
        raise variable_refusal((*path, "repo"))
    if helm.repo and not re.match(r"(?:https?|oci)://[^/]", helm.repo):
        raise FieldError(
            (*path, "repo"),
            "is not an https://, http:// or oci:// address",
            "For a repository from `helm repo add`, leave it out and write `chart: REPO/NAME`.",
        )
    if helm.repo and "://" in helm.chart:
        raise FieldError((*path, "chart"), "is an address, and so is repo", "Remove repo.")
    _check_target_paths(helm.values_from, path)
    for index, step in enumerate(helm.post_renderers):
        check_post_renderer(step, (*path, "postRenderers", index))
    for index, layer in enumerate(helm.cluster_values):
        here = (*path, "clusterValues", index)
        check_clusters(layer.clusters, (*here, "clusters"))
        if not (layer.values or layer.values_files or layer.values_from):
            raise FieldError(here, "sets no values", "Add values, with no `- ` before it.")
        _check_target_paths(layer.values_from, here)


def _check_target_paths(references: tuple[ValuesFrom, ...], path: FieldPath) -> None:
    step = r"(?:\\.|[^.\\\[\]])+(?:\[[0-9]{1,4}\])*"
    for index, reference in enumerate(references):
        if reference.set and not reference.target_path:
            raise FieldError((*path, "valuesFrom", index, "set"), "needs targetPath", "Add one.")
        if reference.target_path and not re.fullmatch(
            rf"{step}(?:\.{step})*", reference.target_path
        ):
            raise FieldError(
                (*path, "valuesFrom", index, "targetPath"),
                "not a path of map keys and list indexes",
                r"Write it like auth.password or env[0].value, with \. for a dot in a key.",
            )
