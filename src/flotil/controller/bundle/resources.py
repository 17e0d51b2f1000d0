"""The cached forms of Bundles and BundleTargets. Parsing one never fails."""

import functools
import hashlib
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import msgspec
from msgspec import structs

from flotil.controller.install import crds
from flotil.controller.runtime.client import FINALIZER, CachedClient, ObjectMeta, parse_or, to_json
from flotil.controller.runtime.conditions import internal_error
from flotil.controller.runtime.informer import Index, ObjectKey
from flotil.controller.runtime.last_applied import (
    LAST_APPLIED,
    DroppedNullError,
    check_dropped_nulls,
)
from flotil.errors import InputError
from flotil.fleet.policy.selection import matches
from flotil.fleet.registry.fleet_file import FleetAdditions
from flotil.fleet.registry.member import ClusterId, Member
from flotil.kube import Client
from flotil.manifests import Json, dig
from flotil.spec import BundleSpec, spec_from_mapping
from flotil.spec.project_link import ProjectLink, read_link
from flotil.spec.requests import RECONCILE_ID, Suspensions, without_suspensions
from flotil.spec.status import (
    BundleResourceStatus,
    ClusterRef,
    SourceStatus,
    TargetSpec,
    TargetStatus,
)

_log = logging.getLogger(__name__)

BUNDLES = crds.BUNDLE.resource
TARGETS = crds.BUNDLE_TARGET.resource

APPROVE = "flotil.dev/approve"
TAKE_OVER = "flotil.dev/take-over"
RECONCILE = "flotil.dev/reconcile"
BUNDLE_LABEL = "flotil.dev/bundle"
UID_LABEL = "flotil.dev/bundle-uid"
DEPARTED, HANDING_OVER, HANDED_OVER = "Departed", "HandingOver", "HandedOver"
"""The reasons of a departed bundle's target. Only the first needs an approval."""
REMOVAL_FAILED = "RemovalFailed"
HOLDER_PAUSED = "HolderPaused"
"""The reason of a target whose cluster is paused under another registration."""

# These fields do not affect the content, so they take effect at once and make no new revision.
_CONTROLS = (
    *("interval", "timeout", "waitTimeout", "drift", "clusters", "rollout"),
    *("revisionHistoryLimit", "notify"),
)
_SAFEGUARDS = ("suspend", "serviceAccountName", "deletionPolicy")
_FOR_REMOVAL = ("namespace", "deleteData", "noHooks")


@dataclass(frozen=True, slots=True)
class BundleResource:
    """A Bundle on the hub. If it has a `problem`, `spec` holds only the safety fields."""

    meta: ObjectMeta
    spec: BundleSpec = field(repr=False)
    problem: InputError | None
    content: str
    """A digest of the fields that shape what clusters get."""
    status: BundleResourceStatus
    project: ProjectLink | None = field(default=None, repr=False)
    """Its link to the Project that made it."""
    stored: bytes = field(default=b"", repr=False)
    """The spec of such a Bundle as the hub has it, in JSON."""
    owners: tuple[str, ...] = ()
    """The UIDs in its ownerReferences."""
    salt: str = field(default="", repr=False)
    """Comes from the controller's key, so that a rollout's ID confirms no guess at the spec."""
    suspensions: Suspensions = field(default_factory=Suspensions)
    """What `flotil suspend` has written. If that is the whole bundle, `spec.suspend` is set."""
    link_version: str = ""
    """A digest of the spec of a Project's Bundle, which an unrelated commit does not change."""

    @classmethod
    def of(cls, obj: Json) -> "BundleResource":
        raw = obj.get("spec") or {}
        fields = {k: v for k, v in without_suspensions(raw).items() if k != "project"}
        own, paused = msgspec.json.encode(fields, order="sorted"), Suspensions.of(raw)
        last_applied = dig(obj, "metadata", "annotations", LAST_APPLIED) or ""
        spec, problem, content = _read_spec(own, last_applied)
        spec = structs.replace(spec, suspend=True) if paused.suspension else spec
        meta, status = ObjectMeta.of(obj), parse_or(obj.get("status"), BundleResourceStatus())
        if "project" not in raw:
            return cls(meta, spec, problem, content, status, suspensions=paused)
        try:
            link = read_link(raw["project"])
        except InputError as error:
            spec, problem = BundleSpec(suspend=True), error.with_traceback(None)
            return cls(meta, spec, problem, content, status, suspensions=paused)
        spec = structs.replace(
            spec,
            suspend=spec.suspend or link.suspend,
            deletion_policy="orphan" if link.orphan else spec.deletion_policy,
        )
        owners = tuple(each["uid"] for each in obj["metadata"].get("ownerReferences") or ())
        stored = msgspec.json.encode(raw)
        content += link.render
        dated = {**raw["project"], "commit": link.since or link.commit.revision, "since": ""}
        version = hashlib.sha256(msgspec.json.encode(raw | {"project": dated}, order="sorted"))
        parts = meta, spec, problem, content, status, link, stored, owners
        return cls(*parts, suspensions=paused, link_version=version.hexdigest())

    @property
    def key(self) -> ObjectKey:
        return self.meta.key

    @property
    def spec_version(self) -> object:
        """It changes with the spec, unless only a commit has come that leaves its files alone."""
        return self.link_version or self.meta.generation

    @property
    def project_source(self) -> tuple[SourceStatus, ...]:
        """The first of its sources, if it has a Project."""
        link = self.project
        return (structs.replace(link.commit, since=link.since),) if link else ()

    @property
    def has_stages(self) -> bool:
        """Whether changes need the leader's admission. Without stages they wait for nothing."""
        return bool(self.spec.stages)

    @property
    def has_departed(self) -> bool:
        """Whether it has left its project, and stays as it is until its removal is approved."""
        return bool(self.project and self.project.state == "Departed" and not self.meta.deleting)

    @property
    def is_deployed(self) -> bool:
        """Whether its project declares it, and it is neither suspended nor being deleted."""
        is_declared = bool(self.project and self.project.state == "Declared")
        return is_declared and not (self.meta.deleting or self.spec.suspend)

    @property
    def awaits_project(self) -> bool:
        """Whether it is deleted or marked for removal, but not both, so that nothing is done."""
        return bool(self.project and self.project.allows_removal != self.meta.deleting)

    @property
    def reconcile_id(self) -> str:
        """The requests to reconcile it and its Project, as `status.reconciled` answers them."""
        inherited = self.project.reconcile_id if self.project else ""
        return ",".join(filter(None, (self.meta.annotations.get(RECONCILE_ID), inherited)))

    def commit_in(self, sources: tuple[SourceStatus, ...]) -> str:
        """Return the commit of its project, its first source, from which its files date."""
        return (sources[0].since or sources[0].revision) if self.project and sources else ""

    def is_behind(self, target: "TargetResource") -> bool:
        """Whether the cluster has yet to render the files of the commit that the status names."""
        proposal = target.status.proposal
        return proposal is not None and proposal.commit != self.commit_in(self.status.sources)

    def view_of(self, member: Member) -> Member:
        """Return the member with the labels that the project's Fleet file adds, and any pause."""
        link = self.project
        member = FleetAdditions(link.clusters).add_to(member) if link else member
        reason = self.suspensions.pause_reason(member.id)
        if link and link.suspended_clusters and not reason:
            reason = Suspensions(suspended_clusters=link.suspended_clusters).pause_reason(member.id)
        return replace(member, paused=True, pause_reason=reason) if reason else member

    def selects(self, member: Member) -> bool:
        return self.spec.clusters is not None and matches(self.spec.clusters, self.view_of(member))


@dataclass(frozen=True, slots=True)
class TargetResource:
    """A BundleTarget, which stands for one Bundle on one cluster."""

    meta: ObjectMeta
    bundle_uid: str
    owned: bool
    spec: TargetSpec
    status: TargetStatus

    @classmethod
    def of(cls, obj: Json) -> "TargetResource":
        nowhere = ClusterRef(type="", namespace="", name="")
        return cls(
            ObjectMeta.of(obj),
            dig(obj, "metadata", "labels", UID_LABEL) or "",
            bool(dig(obj, "metadata", "ownerReferences")),
            parse_or(obj.get("spec"), TargetSpec(bundle="", cluster=nowhere, action="Leave")),
            parse_or(obj.get("status"), TargetStatus()),
        )

    @property
    def bundle(self) -> ObjectKey:
        return ObjectKey(self.meta.key.namespace, self.spec.bundle)

    @property
    def cluster(self) -> ClusterId:
        cluster = self.spec.cluster
        return ClusterId(cluster.type, cluster.namespace, cluster.name)

    @property
    def is_observed(self) -> bool:
        """Whether the status describes the current generation of the spec."""
        return self.status.observed_generation == self.meta.generation

    @property
    def has_change(self) -> bool:
        """Whether the proposed content differs from the content that was last admitted."""
        proposal = self.status.proposal
        return proposal is not None and proposal.content not in ("", self.status.content)

    @property
    def has_content(self) -> bool:
        """Whether the proposed content has become ready. The phase is slower to show a new run."""
        return not self.has_change and (self.status.content_ready or not self.status.content)

    @property
    def is_admitted(self) -> bool:
        """Whether the target's stage has admitted its current proposal."""
        proposal, spec = self.status.proposal, self.spec
        if proposal is None or not proposal.number:
            return False
        return (spec.rollout_id, spec.proposal) == (proposal.rollout_id, proposal.number)

    def belongs_to(self, bundle: BundleResource) -> bool:
        """Check the name as well as the UID, so that no cluster can get a second target."""
        proper = target_name(bundle.key.name, self.cluster)
        return self.bundle_uid == bundle.meta.uid and self.meta.key.name == proper


class BundleCache:
    """The caches of both kinds, with the targets indexed by Bundle and by cluster."""

    def __init__(self, client: Client, digest: Callable[[str], str]) -> None:
        def parse(obj: Json) -> BundleResource:
            return replace(BundleResource.of(obj), salt=digest(obj["metadata"]["uid"]))

        self.bundles = CachedClient(client, BUNDLES, parse)
        self.targets = CachedClient(client, TARGETS, TargetResource.of)
        self.by_project = Index(self.bundles, project_keys)
        self.by_dependency = Index(self.bundles, _dependency_keys)
        self.by_bundle = Index(self.targets, lambda target: [target.bundle])
        self.by_cluster = Index(self.targets, lambda target: [target.cluster])

    def target(self, bundle: BundleResource, cluster: ClusterId) -> TargetResource | None:
        namespace, name = bundle.key
        found = self.targets.items.get(ObjectKey(namespace, target_name(name, cluster)))
        return found if found and found.belongs_to(bundle) else None


def _dependency_keys(bundle: BundleResource) -> set[ObjectKey]:
    return {ObjectKey(bundle.key.namespace, each.name) for each in bundle.spec.depends_on}


def project_keys(bundle: BundleResource | None) -> list[ObjectKey]:
    """Return the key of the Bundle's Project, if it has one."""
    link = bundle and bundle.project
    return [ObjectKey(bundle.key.namespace, link.name)] if bundle and link else []


@functools.lru_cache(maxsize=16384)
def target_name(bundle: str, cluster: ClusterId) -> str:
    digest = hashlib.sha256(msgspec.json.encode([bundle, *cluster])).hexdigest()[:8]
    words = re.findall("[a-z0-9]+", f"{bundle[:100]} {cluster.name[:100].lower()}")
    return "-".join((*words, digest))


def new_target(bundle: BundleResource, spec: TargetSpec) -> Json:
    """Build a BundleTarget. Its finalizer keeps the record even if its namespace is deleted."""
    name, cluster = bundle.key.name, spec.cluster
    owner = {"apiVersion": BUNDLES.api_version, "kind": BUNDLES.kind, "name": name}
    return {
        "apiVersion": TARGETS.api_version,
        "kind": TARGETS.kind,
        "metadata": {
            "name": target_name(name, ClusterId(cluster.type, cluster.namespace, cluster.name)),
            "labels": {BUNDLE_LABEL: name[:63].rstrip("-."), UID_LABEL: bundle.meta.uid},
            "ownerReferences": [{**owner, "uid": bundle.meta.uid, "controller": True}],
            "finalizers": [FINALIZER],
        },
        "spec": to_json(spec),
    }


@functools.lru_cache(maxsize=64)
def _read_spec(encoded: bytes, last_applied: str) -> tuple[BundleSpec, InputError | None, str]:
    raw = msgspec.json.decode(encoded)
    content = {key: value for key, value in raw.items() if key not in _CONTROLS + _SAFEGUARDS}
    digest = hashlib.sha256(msgspec.json.encode(content)).hexdigest()
    try:
        spec = spec_from_mapping(raw)
        if spec.clusters is None:
            remedy = "Add names or a selector. For every cluster, write `selector: {}`."
            raise InputError("spec.clusters: on a hub it must be given", remedy=remedy)
        if not spec.sources:
            raise InputError("spec.sources: there are none")
        resource = {"metadata": {"annotations": {LAST_APPLIED: last_applied}}, "spec": raw}
        check_dropped_nulls(resource, spec_from_mapping)
    except InputError as error:
        written = error.spec if isinstance(error, DroppedNullError) else raw
        return _parse_safety_fields(written), error.with_traceback(None), digest
    except Exception as error:  # In an informer it would crash the controller at every start.
        _log.error("unexpected error while checking a Bundle's spec", exc_info=error)
        return BundleSpec(suspend=True), InputError(internal_error(error)[1]), digest
    return spec, None, digest


def _parse_safety_fields(raw: Json) -> BundleSpec:
    """Keep an invalid spec's valid controls. Suspend it if the account or policy is unclear."""
    fields: Json = {}
    # `waitTimeout` is checked against `timeout`, so the two could be valid only apart.
    for key in raw.keys() & {*_CONTROLS, *_SAFEGUARDS, *_FOR_REMOVAL} - {"waitTimeout"}:
        try:
            spec_from_mapping({key: raw[key]})
            fields.setdefault(key, raw[key])
        except InputError:
            if key not in _CONTROLS:
                fields["suspend"] = True
    return spec_from_mapping(fields)
