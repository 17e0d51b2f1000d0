"""The field `spec.project` of a Bundle that a hub made from a Project. No file may set it."""

from typing import Annotated, Literal

from flotil.spec.base import Spec, Subdomain, doc
from flotil.spec.decoder import convert
from flotil.spec.errors import FieldError
from flotil.spec.fleet import FleetCluster
from flotil.spec.notify import Notify
from flotil.spec.project import ProjectSource
from flotil.spec.requests import Suspension
from flotil.spec.sources import Decryption, check_source
from flotil.spec.status import SourceStatus


class ProjectLink(Spec, frozen=True, kw_only=True):
    """Binds a Bundle to one commit of its Project. Only flotil's controller writes it."""

    name: Annotated[Subdomain, doc("Names the Project, in the same namespace.")]
    source: Annotated[ProjectSource, doc("Says where the project's files are.")]
    commit: Annotated[SourceStatus, doc("The Bundle's paths resolve in this commit.")]
    project: Annotated[Subdomain, doc("Gives the name in that commit's Project file.")]
    bundles: Annotated[dict[str, str], doc("Gives each of its bundles' spec.namespace.")] = {}
    render: Annotated[str, doc("Holds a keyed digest of what that commit renders to.")] = ""
    unrendered: Annotated[bool, doc("It did not render offline, so `render` is older.")] = False
    inputs: Annotated[str, doc("Holds a keyed digest of what it reads from that commit.")] = ""
    since: Annotated[str, doc("That has been the same since this earlier commit.")] = ""
    metadata: Annotated[str, doc("Holds a digest of the file's labels and annotations.")] = ""
    clusters: Annotated[
        dict[str, FleetCluster], doc("Gives the Fleet file's labels for each cluster.")
    ] = {}
    decryption: Annotated[Decryption | None, doc("Names the Project's keys for SOPS.")] = None
    notify: Annotated[Notify, doc("Repeats the list in that commit's Project file.")] = ()
    allowed_secrets: Annotated[tuple[str, ...], doc("Repeats the Project's list.")] = ()
    allowed_config_maps: Annotated[tuple[str, ...], doc("Repeats the Project's list.")] = ()
    state: Annotated[
        Literal["Declared", "Departed", "Removing", "Deleting"],
        doc("A Departed bundle is Removing once approved. Deleting is for a deleted Project."),
    ] = "Declared"
    departure: Annotated[str, doc("Identifies its departure, for the approval.")] = ""
    removals: Annotated[
        tuple[str, ...], doc("Gives the UIDs of departed inventories whose removal is approved.")
    ] = ()
    suspend: Annotated[bool, doc("The Project is suspended.")] = False
    orphan: Annotated[bool, doc("Its objects are to be released, and not deleted.")] = False
    reconcile: Annotated[str, doc("Holds the Project's annotation flotil.dev/reconcile.")] = ""
    reconcile_id: Annotated[str, doc("Holds its annotation flotil.dev/reconcile-id.")] = ""
    suspended_clusters: Annotated[dict[str, Suspension], doc("Repeats the Project's.")] = {}

    @property
    def allows_removal(self) -> bool:
        """Whether deleting the Bundle resource may touch its clusters."""
        return self.state in ("Removing", "Deleting")


def read_link(value: object) -> ProjectLink:
    """Decode and check a link, which a tenant may have written. Raises InputError."""
    at = ("spec", "project")
    try:
        link = convert(value, ProjectLink, at)
        if (link.source.git is None) == (link.source.oci is None):
            raise FieldError((*at, "source"), "needs exactly one of git and oci")
        check_source(link.source.as_source(), (*at, "source"))
    except FieldError as problem:
        raise problem.error() from None
    return link
