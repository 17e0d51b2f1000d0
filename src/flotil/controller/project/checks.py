"""Find a commit's bad input before any of its bundles is changed, and digest what each renders to.

No member is contacted. What only a cluster or an unavailable server can tell is left to the bundle
concerned, so that it holds up no other.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from flotil.controller.bundle.artifacts import fetch_deadline, offline_target
from flotil.controller.hub import HubContext
from flotil.controller.project.allowlist import Allowlist
from flotil.controller.project.bundles import BundleDigests
from flotil.controller.project.commits import Commit, keeping_renders
from flotil.controller.project.resources import ProjectResource
from flotil.controller.runtime.references import ReadVersions
from flotil.engine import Bundle, Declaration, Rendered, Renderer, render_offline
from flotil.errors import FlotilError, InputError
from flotil.fleet.policy.selection import SelectionError, check_fleet, matches
from flotil.fleet.registry.fleet_file import FleetAdditions
from flotil.fleet.registry.member import Member
from flotil.project.checks import check_coverage
from flotil.project.overlap import DeclaredObjects
from flotil.project.unknown import STAND_INS, stand_ins
from flotil.sources.loader import Loader
from flotil.sources.model import RenderTarget
from flotil.sources.session import ClusterRequiredError
from flotil.util.masking import Masker
from flotil.util.tasks import for_each

_DEFAULT_NAMESPACE = "(default)"  # It is in the member's credentials, which are not read here.
_AT_ONCE = 4
_TIME_FOR_EACH = "2m"


class _Renders(NamedTuple):
    key: object
    by_cluster: dict[str, Rendered]
    digest: str


RenderMemory: TypeAlias = dict[str, _Renders]
"""The last renders of each of a project's bundles."""


async def check_commit(
    hub: HubContext,
    project: ProjectResource,
    commit: Commit,
    additions: FleetAdditions,
    reads: ReadVersions,
    memory: RenderMemory,
) -> dict[str, BundleDigests]:
    """Return each bundle's digests, or raise InputError for the first bundle that has a mistake.

    A bundle is rendered only if `memory` lacks its renders from the same input.
    """
    namespace, declared = project.key.namespace, commit.project.declared
    members = [additions.add_to(each) for each in hub.registry.visible(namespace).values()]
    selected: dict[str, list[Member]] = {}
    for name, each in declared.items():
        spec = additions.spec_for(each.document.spec)
        selected[name] = [member for member in members if matches(spec.clusters, member)]
        try:
            if selected[name]:
                check_fleet(spec, members)
        except SelectionError as error:
            raise _located(each.origin, name, error) from None
    check_coverage(commit.project, {n: [m.name for m in each] for n, each in selected.items()})

    renders: dict[str, dict[str, Rendered]] = {}
    digests = dict.fromkeys(declared, BundleDigests())
    errors: dict[str, InputError] = {}
    for name in memory.keys() - declared.keys():
        del memory[name]
    digest = hub.installation.digest
    fleet = digest(additions.entries)
    reader = Allowlist.of(project.spec).reader(hub.references, hub.registry, namespace, reads)

    async def render(name: str) -> None:
        bundle = commit.bundle(name, project.spec.decryption)
        try:
            async with (
                Loader(keeping_renders(hub.access), reader) as loader,
                fetch_deadline(_TIME_FOR_EACH),
            ):
                renderer, chosen, own = Renderer(bundle, loader), selected[name], bundle._spec
                files, revisions = await _read(renderer, bundle, chosen)
                inputs = (
                    digest(own, commit.path_of(name), fleet, files) if revisions is not None else ""
                )
                key = inputs, revisions, chosen, project.meta.generation
                if not (inputs and name in memory and memory[name].key == key):
                    memory.pop(name, None)
                    found = await _render(renderer, bundle, chosen)
                    memory[name] = _Renders(key, found, _digest(hub, found, len(chosen)))
                renders[name] = memory[name].by_cluster
                digests[name] = BundleDigests(memory[name].digest, inputs)
                if not memory[name].digest:  # What was missing may be there next time.
                    del memory[name]
        except FlotilError as error:
            if isinstance(error, InputError) and not error.retryable:
                errors[name] = _located(declared[name].origin, name, error)

    await for_each(declared, render, _AT_ONCE)
    if first := next(filter(errors.__contains__, declared), None):
        raise errors[first]
    _check_overlap(commit, [member for member in members if not member.paused], renders)
    return digests


async def _read(
    renderer: Renderer, bundle: Bundle, members: Sequence[Member]
) -> tuple[list[str], object]:
    """Return the digests of its files in the commit, and its other sources' revisions or None."""
    targets = [offline_target(bundle, member) for member in members]
    try:
        revisions = await renderer.resolve(targets)
        return sorted((await renderer.digest_files(targets)).get("", ())), revisions
    except FlotilError:
        return [], None  # The render reports it, unless it concerns only a paused cluster.


def _check_overlap(
    commit: Commit, members: Sequence[Member], renders: Mapping[str, Mapping[str, Rendered]]
) -> None:
    checked = set()
    for member in members:
        there = [
            Declaration(bundle, bundle.namespace or _DEFAULT_NAMESPACE, rendered)
            for bundle in commit.project.bundles
            if (rendered := renders.get(bundle.name, {}).get(member.name))
        ]
        if (key := tuple(id(each.rendered) for each in there)) not in checked:
            checked.add(key)
            with Masker(text for each in there for text in each.rendered.secrets).masking_errors():
                DeclaredObjects(member.name, there)


async def _render(
    renderer: Renderer, bundle: Bundle, members: Sequence[Member]
) -> dict[str, Rendered]:
    """Return each member's render, if it needs no cluster. A paused member's may have mistakes."""

    def targets(export: str) -> list[RenderTarget]:
        exports = dict.fromkeys(stand_ins(bundle._spec), export)
        own = (offline_target(bundle, member) for member in members)
        return [replace(each, vars={**each.vars, **exports}, trial=True) for each in own]

    async def check(given: list[RenderTarget]) -> None:
        given = [each for each, member in zip(given, members, strict=True) if not member.paused]
        await renderer.prepare(given)
        checked: dict[int, Rendered] = {}
        for target in given:
            with contextlib.suppress(ClusterRequiredError):
                rendered = await renderer.render(replace(target, preflight=True))
                if id(rendered) not in checked:
                    checked[id(rendered)] = rendered
                    with Masker(rendered.secrets).masking_errors():
                        render_offline(replace(rendered, warnings=()), bundle)

    given = targets(STAND_INS[0])
    try:
        await check(given)
    except InputError as first:
        if not stand_ins(bundle._spec):
            raise
        try:
            await check(targets(STAND_INS[1]))  # The export may be a number.
        except InputError as second:
            if not any(map(_may_refuse_a_value, (first, second))):
                raise
    found = {}
    for member, target in zip(members, given, strict=True):
        with contextlib.suppress(InputError):
            found[member.name] = await renderer.render(target)
    return found


def _may_refuse_a_value(error: InputError) -> bool:
    """A chart's schema or templates may refuse any stand-in, but no value breaks their syntax."""
    return "helm cannot render it" in error.message and "parse error" not in error.message


def _digest(hub: HubContext, renders: Mapping[str, Rendered], clusters: int) -> str:
    """Digest a bundle's renders, unless one is missing.

    This only says when a new revision begins. A change that it misses, as in a template that needs
    a cluster, still passes each stage as a change of content.
    """
    digest = hub.installation.digest
    if len(renders) < clusters:
        return ""
    distinct = {id(each): each for each in renders.values()}.values()
    return digest(sorted({digest(_without_random_values(each)) for each in distinct}))


def _without_random_values(rendered: Rendered) -> Any:
    generated = Masker(rendered.secrets).generated

    def visit(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: visit(item) for key, item in value.items()}
        if isinstance(value, list):
            return [visit(item) for item in value]
        return generated.get(str(value), value)

    bodies = [manifest.body for manifest in rendered.manifests]
    return visit(bodies) if generated else bodies


def _located(origin: str, name: str, error: InputError) -> InputError:
    return InputError(f"{origin}: bundle {name}: {error.message}", remedy=error.suggestions)
