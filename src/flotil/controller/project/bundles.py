"""Compute the Bundle resources that a commit of a Project asks for, and write them.

A commit decides what the Bundles hold. Their namespace, their account and every approval stay with
the Project, so whoever can commit gains no right that the Project lacks.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec
from msgspec import structs

from flotil.controller.bundle import revisions
from flotil.controller.bundle.resources import BUNDLES, RECONCILE, TAKE_OVER, BundleResource
from flotil.controller.bundle.unchanged import following
from flotil.controller.project.commits import Commit
from flotil.controller.project.resources import PROJECT_LABEL, PROJECTS, ProjectResource
from flotil.controller.runtime.client import CachedClient, replacing, to_json
from flotil.fleet.registry.fleet_file import FleetAdditions
from flotil.kube import ApiError
from flotil.manifests import Json
from flotil.project.loader import DeclaredBundle
from flotil.spec.fleet import ClusterSelector, LabelSelector
from flotil.spec.project_link import ProjectLink
from flotil.spec.requests import RECONCILE_ID, without_suspensions

_RESERVED_PREFIX = "flotil.dev/"


class BundleDigests(NamedTuple):
    """Keyed digests of a bundle at one commit. Each is empty if it could not be made."""

    render: str = ""
    inputs: str = ""
    """It covers the spec, the Fleet file's entries, and the files that are read from the commit."""


@dataclass(frozen=True, kw_only=True)
class DesiredBundle:
    name: str
    spec: Json = field(repr=False)
    """The spec without its link."""
    link: ProjectLink
    metadata: tuple[Mapping[str, str], Mapping[str, str]] | None = None
    """The file's labels and annotations, or None to leave the resource's as they are."""
    requests: Mapping[str, str] = field(default_factory=dict)
    """The annotations that are passed on from the Project."""

    def replaces(self, existing: BundleResource) -> bool:
        """Whether the resource must be created again, since its spec.namespace is immutable."""
        return self.spec.get("namespace") != existing.spec.namespace


def take_over_request(project: ProjectResource) -> str:
    """Return the request that has yet to be passed on. Bundles of later commits do not get it."""
    request = project.meta.annotations.get(TAKE_OVER, "")
    return "" if request == project.status.take_over else request


def check_declared(
    project: ProjectResource, declared: DeclaredBundle, existing: BundleResource | None
) -> None:
    """Raise InputError if the Bundle would leave the Project's rights, or replace another."""
    meta, spec, namespace = declared.document.metadata, declared.document.spec, project.key[0]
    if declared.bundle._hub_namespace not in (None, namespace):
        problem = f"a Project of the hub's namespace {namespace} can have Bundles only there"
        raise declared.error(("metadata", "namespace"), problem, "Remove the field.")
    if spec.service_account_name not in (None, project.spec.service_account_name):
        remedy = "Remove the field, or set the same spec.serviceAccountName in the hub's Project."
        raise declared.error(("spec", "serviceAccountName"), "is not the Project's account", remedy)
    for part, keys in (("labels", meta.labels), ("annotations", meta.annotations)):
        if key := next((key for key in keys if key.startswith(_RESERVED_PREFIX)), None):
            remedy = "Remove it. Approve or take over on the hub."
            raise declared.error(("metadata", part, key), "cannot be set by a commit", remedy)
    if existing is None:
        return
    owner = existing.project
    if owner and owner.name != project.key.name:
        problem = f"the Project {owner.name} has a Bundle of that name"
        raise declared.error(("metadata", "name"), problem, "Rename one of the two.")
    if not (owner or take_over_request(project)):
        remedy = f"Rename it, or annotate the Project {TAKE_OVER} with a new value."
        raise declared.error(("metadata", "name"), "the hub has a Bundle of that name", remedy)
    if not owner and existing.spec.namespace != spec.namespace and not existing.meta.deleting:
        remedy = "Take it over with the same namespace first, and change that in a later commit."
        problem = "differs from that of the hub's Bundle of that name"
        raise declared.error(("spec", "namespace"), problem, remedy)


def declared_bundles(
    project: ProjectResource,
    commit: Commit,
    additions: FleetAdditions,
    digests: Mapping[str, BundleDigests],
    links: Mapping[str, ProjectLink],
    settled: Collection[str],
) -> list[DesiredBundle]:
    """Return the commit's bundles, in dependency order.

    One that did not render keeps the digest in its link, and so its revision. If the commit leaves
    a `settled` one alone, its link says since when, and its clusters have nothing to do.
    """
    declared, request = commit.project.declared, take_over_request(project)
    common = ProjectLink(
        name=project.key.name,
        source=commit.source,
        commit=commit.id,
        project=commit.project.name,
        bundles={name: each.document.spec.namespace or "" for name, each in declared.items()},
        clusters=dict(additions.without_vars().entries),
        decryption=project.spec.decryption,
        notify=next(iter(declared.values()))._project.value.spec.notify if declared else (),
    )
    found = []
    for name, each in declared.items():
        spec, meta = additions.spec_for(each.document.spec), each.document.metadata
        spec = structs.replace(
            spec,
            clusters=spec.clusters or ClusterSelector(selector=LabelSelector()),
            decryption=spec.decryption or project.spec.decryption,
        )
        metadata = meta.labels, meta.annotations
        (render, inputs), old = digests[name], links.get(name, common)
        link = structs.replace(
            common,
            render=render or old.render,
            unrendered=not render,
            inputs=inputs,
            metadata=revisions.digest(metadata),
        )
        is_alike = (old.render, old.source, old.state) == (link.render, link.source, "Declared")
        if is_alike and (name in settled or old.commit == link.commit):
            before = structs.replace(old.commit, digest=old.inputs, since=old.since)
            dated = following(before, structs.replace(link.commit, digest=inputs))
            link = structs.replace(link, since=dated.since)
        requests = {TAKE_OVER: request} if request else {}
        found.append(
            DesiredBundle(
                name=name, spec=to_json(spec), link=link, metadata=metadata, requests=requests
            )
        )
    return found


def unchanged(bundle: BundleResource) -> DesiredBundle:
    assert bundle.project is not None
    spec = without_suspensions(msgspec.json.decode(bundle.stored))
    del spec["project"]
    return DesiredBundle(name=bundle.key.name, spec=spec, link=bundle.project)


def to_be_replaced(bundle: BundleResource) -> DesiredBundle:
    """Stop a Bundle, and give it the state in which deleting it does nothing on its clusters."""
    desired = unchanged(bundle)
    link = structs.replace(desired.link, state="Declared", departure="", orphan=False)
    return replace(desired, spec=desired.spec | {"suspend": True}, link=link)


def departed(bundle: BundleResource, newest: ProjectLink) -> DesiredBundle:
    """Point a bundle that has left at the commit whose bundles may take its objects."""
    desired = unchanged(bundle)
    old = desired.link
    desired.spec.pop("suspend", None)  # No file is left in which to resume it.
    if old.state == "Declared":
        departure = revisions.digest(bundle.meta.uid, bundle.meta.generation)
        old = structs.replace(old, state="Departed", departure=departure)
    kept = {name: getattr(old, name) for name in ("render", "metadata", "state", "departure")}
    link = structs.replace(newest, **kept, orphan=old.orphan, inputs="", since="")
    return replace(desired, link=link)


class BundleWriter:
    """Writes one Project's Bundles, and copies the Project's own settings into each."""

    def __init__(self, bundles: CachedClient[BundleResource], project: ProjectResource) -> None:
        self._bundles, self._project = bundles, project

    def is_written(self, desired: DesiredBundle, existing: BundleResource | None) -> bool:
        if existing is None or existing.project is None:
            return False
        return (
            without_suspensions(msgspec.json.decode(existing.stored)) == self._spec(desired)
            and desired.requests.items() <= existing.meta.annotations.items()
            and (desired.metadata is None or self._project.meta.uid in existing.owners)
        )

    async def write(self, desired: DesiredBundle, existing: BundleResource | None) -> None:
        if existing is None:
            client, namespace = self._bundles.client, self._project.key.namespace
            self._bundles.remember(await client.create(BUNDLES, namespace, self._body(desired)))
        else:
            patch = self._patch(desired, existing, to_json(existing.suspensions))
            await self._bundles.patch(existing.meta, patch)

    async def refusal(self, desired: DesiredBundle, existing: BundleResource | None) -> str:
        """Say why the hub's schema or an admission policy would refuse the write, if it would."""
        client, namespace = self._bundles.client, self._project.key.namespace
        try:
            if existing is None or desired.replaces(existing):
                await client.create(BUNDLES, namespace, self._body(desired), dry_run=True)
            else:
                patch = self._patch(desired, existing, {})[1:]  # Its status may change meanwhile.
                await client.patch(BUNDLES, namespace, desired.name, patch, dry_run=True)
        except ApiError as error:
            if existing and error.status == 409:  # The name is checked last.
                return ""
            if error.status not in (400, 403, 413, 422):
                raise
            return error.message
        return ""

    def _spec(self, desired: DesiredBundle) -> Json:
        own, request = self._project.spec, self._project.meta.annotations.get(RECONCILE, "")
        link = structs.replace(
            desired.link,
            suspend=own.suspend,
            suspended_clusters=self._project.suspensions.suspended_clusters,
            reconcile=request,
            reconcile_id=self._project.meta.annotations.get(RECONCILE_ID, ""),
            allowed_secrets=own.allowed_secrets,
            allowed_config_maps=own.allowed_config_maps,
        )
        spec = {key: value for key, value in desired.spec.items() if key != "serviceAccountName"}
        account = {"serviceAccountName": name} if (name := own.service_account_name) else {}
        return {**spec, **account, "project": to_json(link)}

    def _metadata(self, desired: DesiredBundle, kept: Mapping[str, str]) -> Json:
        assert desired.metadata is not None
        (labels, annotations), meta = desired.metadata, self._project.meta
        owner = {"apiVersion": PROJECTS.api_version, "kind": PROJECTS.kind, "name": meta.key.name}
        return {
            "labels": {**labels, PROJECT_LABEL: meta.key.name[:63].rstrip("-.")},
            "annotations": {**annotations, **kept, **desired.requests},
            "ownerReferences": [{**owner, "uid": meta.uid, "controller": True}],
        }

    def _body(self, desired: DesiredBundle) -> Json:
        return {
            "apiVersion": BUNDLES.api_version,
            "kind": BUNDLES.kind,
            "metadata": {"name": desired.name, **self._metadata(desired, {})},
            "spec": self._spec(desired),
        }

    def _patch(self, desired: DesiredBundle, existing: BundleResource, kept: Json) -> list[Json]:
        fields: Json = {"/spec": self._spec(desired) | kept}
        annotations = existing.meta.annotations
        if desired.metadata is not None:
            fields |= {f"/metadata/{k}": v for k, v in self._metadata(desired, annotations).items()}
        elif desired.requests:
            fields["/metadata/annotations"] = {**annotations, **desired.requests}
        return replacing(existing.meta, fields)
