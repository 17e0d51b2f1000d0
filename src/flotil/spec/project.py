"""The types and the reader of a Project, which lists Bundle files or says where such a list is."""

from typing import Annotated, Literal

from flotil.spec.base import DnsLabel, Duration, Spec, Subdomain, Text, doc, not_empty
from flotil.spec.bundle import BundleSpec
from flotil.spec.bundle_reader import check_spec
from flotil.spec.checks import check_one_second
from flotil.spec.document import Located, read_located
from flotil.spec.errors import FieldError
from flotil.spec.git import GitSpec
from flotil.spec.notify import Notify, check_notify
from flotil.spec.source_fields import check_source_path
from flotil.spec.sources import Decryption, OciSpec, SourceSpec, check_source
from flotil.spec.verify import VerifySpec

PROJECT_FILE = "flotil.yaml"


class ProjectSource(Spec, frozen=True, kw_only=True):
    """Set one of git and oci. Its `path` names the Project file, or a folder with flotil.yaml."""

    git: Annotated[GitSpec | None, doc("Fetches a Git repository.")] = None
    oci: Annotated[OciSpec | None, doc("Fetches an OCI artifact.")] = None
    verify: Annotated[VerifySpec | None, doc("Requires a signature on what is fetched.")] = None

    def as_source(self) -> SourceSpec:
        return SourceSpec(git=self.git, oci=self.oci, verify=self.verify)


class ProjectSpec(Spec, frozen=True, kw_only=True):
    """In a repository it lists `bundles`. On a hub it has the `source` that holds that file."""

    bundles: Annotated[
        Annotated[tuple[Text, ...], not_empty("List a file or a glob, like `- apps/*.yaml`.")]
        | None,
        doc("Lists files of Bundles, or globs, relative to this file."),
    ] = None
    fleet: Annotated[Text | None, doc("Names a Fleet file, relative to this file.")] = None
    defaults: Annotated[
        BundleSpec | None, doc("Sets any Bundle field for the Bundles that do not set it.")
    ] = None
    source: Annotated[
        ProjectSource | None, doc("Tells a hub where to fetch the project's files.")
    ] = None
    interval: Annotated[
        Duration | None, doc("A hub rechecks `source` this often. The default is 10m.")
    ] = None
    suspend: Annotated[bool, doc("A hub changes nothing of the project or its Bundles.")] = False
    service_account_name: Annotated[
        Subdomain | None,
        doc("On a hub, every Bundle acts as this ServiceAccount of the Project's namespace."),
    ] = None
    decryption: Annotated[
        Decryption | None,
        doc("On a hub, names the keys for the SOPS files of Bundles that name none."),
    ] = None
    allowed_secrets: Annotated[
        tuple[Subdomain, ...], doc("On a hub, the project's files may use only these Secrets.")
    ] = ()
    allowed_config_maps: Annotated[
        tuple[Subdomain, ...], doc("On a hub, the project's files may use only these ConfigMaps.")
    ] = ()
    deletion_policy: Annotated[
        Literal["destroy", "orphan"],
        doc("With orphan, a hub leaves the objects running when the Project is deleted."),
    ] = "destroy"
    notify: Annotated[Notify, doc("Lists where to tell of all its bundles, in one message.")] = ()


class ProjectMetadata(Spec, frozen=True, kw_only=True):
    """Identifies the Project."""

    name: Annotated[Subdomain, doc("Names the project. Each inventory records this name.")]
    namespace: Annotated[DnsLabel | None, doc("Places the Project on a hub, as that tenant.")] = (
        None
    )
    labels: Annotated[dict[str, str], doc("Labels the Project itself.")] = {}
    annotations: Annotated[dict[str, str], doc("Annotates the Project itself.")] = {}


class ProjectFile(Spec, frozen=True, kw_only=True):
    """A Project is a set of Bundles that are previewed and applied together, in order."""

    api_version: Annotated[Literal["flotil.dev/v1alpha1"], doc("Gives the version of this format.")]
    kind: Annotated[Literal["Project"], doc("It is always Project.")]
    metadata: Annotated[ProjectMetadata, doc("Identifies the Project.")]
    spec: Annotated[ProjectSpec, doc("Lists the project's files, or says where they are.")]


def read_project_file(data: bytes, file: str) -> Located[ProjectFile]:
    """Read the one Project in a file, in either form. Paths are returned as they were written."""
    [found] = read_located(data, file, "Project", ProjectFile)
    with found.checking():
        check_project_spec(found.value.spec)
    return found


def check_project_spec(spec: ProjectSpec) -> None:
    check_notify(spec.notify, ("spec", "notify"))
    if spec.source:
        _check_hub_form(spec, spec.source)
        return
    if spec.bundles is None:
        remedy = "List files under `bundles`. On a hub, give a `source` instead."
        raise FieldError(("spec",), "missing bundles", remedy)
    for field, value in (
        ("interval", spec.interval),
        ("suspend", spec.suspend),
        ("serviceAccountName", spec.service_account_name),
        ("decryption", spec.decryption),
        ("deletionPolicy", spec.deletion_policy == "orphan"),
    ):
        if value:
            remedy = "To set it on every Bundle, indent it under `defaults`."
            raise FieldError(("spec", field), "at this level, it is only for source", remedy)
    if spec.allowed_secrets or spec.allowed_config_maps:
        field = "allowedSecrets" if spec.allowed_secrets else "allowedConfigMaps"
        remedy = "Set it in the Project on the hub, which a commit cannot change."
        raise FieldError(("spec", field), "is only for source", remedy)
    for index, text in enumerate(spec.bundles):
        check_source_path(text, ("spec", "bundles", index))
    check_source_path(spec.fleet, ("spec", "fleet"))
    try:
        check_spec(spec.defaults or BundleSpec())
    except FieldError as problem:
        path = ("spec", "defaults", *problem.path[1:])
        raise FieldError(path, problem.text, problem.remedy) from None


def _check_hub_form(spec: ProjectSpec, source: ProjectSource) -> None:
    for field in ("bundles", "fleet", "defaults"):
        if getattr(spec, field) is not None:
            remedy = f"Put it in the source's {PROJECT_FILE}."
            raise FieldError(("spec", field), "cannot be set with source", remedy)
    if (source.git is None) == (source.oci is None):
        raise FieldError(("spec", "source"), "needs exactly one of git and oci", "Give it one.")
    check_source(source.as_source(), ("spec", "source"))
    for index, entry in enumerate(spec.notify):
        if entry.commit_status and not source.git:
            at = ("spec", "notify", index, "commitStatus")
            raise FieldError(at, "needs a git source", "Remove the entry.")
    if spec.interval:
        check_one_second(spec.interval, ("spec", "interval"))
