"""Read or watch a subject on a hub, together with its Bundles and their BundleTargets."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from flotil.controller.bundle import holds
from flotil.controller.bundle.resources import (
    BUNDLE_LABEL,
    BUNDLES,
    TARGETS,
    BundleResource,
    TargetResource,
)
from flotil.controller.project.resources import PROJECT_LABEL, PROJECTS, ProjectResource
from flotil.engine import Cluster, DeadlineError, check_namespace
from flotil.errors import InputError, Suggestion
from flotil.hub.errors import SubjectNotFoundError
from flotil.hub.model import ClusterReport, Report, Subject
from flotil.kube import ApiError, Listing, Reflector, Resource, WatchEvent, name_selector
from flotil.manifests import Json
from flotil.util.tasks import task_group

OnProgress: TypeAlias = Callable[[str], object]
"""Is told what a call is waiting for, whenever that changes."""

UNSEEN = "the controller has not seen its latest change"
_PARSERS: dict[Resource, Callable[[Json], Any]] = {
    PROJECTS: ProjectResource.of,
    BUNDLES: BundleResource.of,
    TARGETS: TargetResource.of,
}
_BATCH = 0.05


@dataclass(frozen=True)
class View:
    """A subject as the hub has it. For a Bundle, `bundles` has only that one."""

    hub: str
    subject: Subject
    own: BundleResource | ProjectResource
    bundles: Mapping[str, BundleResource]
    targets: Mapping[str, list[TargetResource]]

    @property
    def resource(self) -> Resource:
        return resource_of(self.subject)

    def pairs(self) -> Iterator[tuple[BundleResource, TargetResource]]:
        return ((b, target) for name, b in self.bundles.items() for target in self.targets[name])

    def holds(self) -> dict[str, tuple[BundleResource, str, str]]:
        """Return each hold by its ID, with its cause, and its cluster if only that went back."""
        found = {
            hold.id: (bundle, hold.cause or hold.message, "")
            for bundle in self.bundles.values()
            if (hold := bundle.status.hold)
        }
        for bundle, target in self.pairs():
            part = target.status.hold
            is_back = part and part.state == "RolledBack" and holds.is_back_alone(target.status)
            if part and is_back and not bundle.status.hold:
                found[part.id] = bundle, part.cause, target.cluster.name
        return found

    def report(self, warnings: Iterable[str] = ()) -> Report:
        reason, message = state_of(self.own)
        if isinstance(self.own, BundleResource):
            commit = self.own.status.commit
        else:
            commit = self.own.status.source.revision if self.own.status.source else ""
        clusters = (
            ClusterReport(
                cluster=target.cluster.name,
                bundle=bundle.key.name,
                phase=target.status.phase,
                revision=target.status.revision,
                commit=target.status.commit,
                message=target.status.message,
            )
            for bundle, target in self.pairs()
        )
        return Report(
            subject=self.subject,
            reason=reason,
            message=message,
            commit=commit,
            clusters=tuple(clusters),
            warnings=tuple(warnings),
        )


def resource_of(subject: Subject) -> Resource:
    return PROJECTS if subject.kind == "Project" else BUNDLES


def is_observed(resource: BundleResource | ProjectResource) -> bool:
    status = resource.status
    return status.observed_generation == resource.meta.generation and bool(status.conditions)


def state_of(resource: BundleResource | ProjectResource) -> tuple[str, str]:
    """Return the reason and the message of its conditions, if they describe this generation."""
    if not is_observed(resource):
        return "Progressing", UNSEEN
    return resource.status.conditions[0].reason, resource.status.conditions[0].message


def is_stalled(resource: BundleResource | ProjectResource) -> bool:
    conditions = resource.status.conditions if is_observed(resource) else ()
    return any((each.type, each.status) == ("Stalled", "True") for each in conditions)


def located(subject: Subject | str, cluster: Cluster) -> Subject:
    """Give the subject a namespace. A plain name is that of a Bundle."""
    subject = Subject.bundle(subject) if isinstance(subject, str) else subject
    if not subject.name:
        raise InputError(f"the name of the {subject.kind} is empty")
    check_namespace(namespace := subject.namespace or cluster.namespace)
    return replace(subject, namespace=namespace)


async def read(subject: Subject | str, cluster: Cluster) -> View:
    subject, found = located(subject, cluster), {}
    with _explaining(subject, cluster):
        # The subject comes last, so that a write which is based on it seldom conflicts.
        for resource, selectors in reversed(_selectors(subject).items()):
            listing = await cluster._client.list(resource, subject.namespace, **selectors)
            found[resource] = list(map(_PARSERS[resource], listing.items))
    return _view(cluster.name, subject, found)


async def watch_until(
    subject: Subject,
    cluster: Cluster,
    awaited: Callable[[View], Awaitable[str]],
    timeout: float,
    on_progress: OnProgress | None = None,
) -> View:
    """Return the first view for which `awaited` names nothing to wait for."""
    selectors, changed = _selectors(subject), asyncio.Event()
    found: dict[Resource, dict[str, Any]] = {}

    def on_list(resource: Resource, listing: Listing) -> None:
        parse = _PARSERS[resource]
        found[resource] = {each["metadata"]["name"]: parse(each) for each in listing.items}
        changed.set()

    def on_event(resource: Resource, event: WatchEvent) -> None:
        name = event.object["metadata"]["name"]
        if event.type == "DELETED":
            found[resource].pop(name, None)
        else:
            found[resource][name] = _PARSERS[resource](event.object)
        changed.set()

    async def reflect(resource: Resource) -> None:
        await Reflector(
            cluster._client,
            resource,
            subject.namespace,
            on_list=partial(on_list, resource),
            on_event=partial(on_event, resource),
            **selectors[resource],
        ).run()

    last = "the hub has not answered"
    try:
        with _explaining(subject, cluster):
            async with asyncio.timeout(timeout), task_group() as tasks:
                watches = [tasks.create_task(reflect(resource)) for resource in selectors]
                while True:
                    await changed.wait()
                    await asyncio.sleep(_BATCH)
                    changed.clear()
                    if found.keys() != selectors.keys():
                        continue
                    view = _view(cluster.name, subject, {k: v.values() for k, v in found.items()})
                    if not (text := await awaited(view)):
                        break
                    if on_progress and text != last:
                        on_progress(text)
                    last = text
                for watch in watches:
                    watch.cancel()
    except TimeoutError:
        message = f"timed out after {timeout:g}s while waiting for {subject}: {last}"
        hint = "Check that the controller is running." if last == UNSEEN else ""
        remedy = hint, Suggestion("To wait longer, raise --timeout.")
        raise DeadlineError(cluster.name, message, remedy=remedy, retryable=True) from None
    return view


def _selectors(subject: Subject) -> dict[Resource, dict[str, Any]]:
    own, label = {"fields": name_selector(subject.name)}, subject.name[:63].rstrip("-.")
    if subject.kind == "Bundle":
        return {BUNDLES: own, TARGETS: {"labels": f"{BUNDLE_LABEL}={label}"}}
    return {PROJECTS: own, BUNDLES: {"labels": f"{PROJECT_LABEL}={label}"}, TARGETS: {}}


def _view(hub: str, subject: Subject, found: Mapping[Resource, Iterable[Any]]) -> View:
    if (own := next(iter(found[resource_of(subject)]), None)) is None:
        raise not_found(hub, subject)
    bundles = {
        each.key.name: each
        for each in sorted(found[BUNDLES], key=lambda each: each.key)
        if each is own or (each.project and each.project.name == subject.name)
    }
    targets: dict[str, list[TargetResource]] = defaultdict(list)
    for target in sorted(found[TARGETS], key=lambda each: each.cluster[::-1]):
        if (bundle := bundles.get(target.spec.bundle)) and target.belongs_to(bundle):
            targets[bundle.key.name].append(target)
    return View(hub, subject, own, bundles, targets)


def not_found(hub: str, subject: Subject) -> SubjectNotFoundError:
    remedy = f"`kubectl get {resource_of(subject).plural}.flotil.dev -A` lists those of the hub."
    return SubjectNotFoundError(hub, f"there is no {subject}", remedy=remedy)


@contextlib.contextmanager
def _explaining(subject: Subject, cluster: Cluster) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status == 404:
            message = f"there is no {subject}, since this cluster is not a hub"
            remedy = "Name the cluster on which `flotil install` was run."
            raise SubjectNotFoundError(cluster.name, message, remedy=remedy) from None
        if error.status == 403:
            error.remedy = f"Ask for the ClusterRole flotil-view in namespace {subject.namespace}."
        raise
