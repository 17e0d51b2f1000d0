"""Render a project's bundles for a reader. An export that is not set shows as known after apply."""

from collections.abc import Mapping

from flotil.engine import Declaration, Renderer, render_offline
from flotil.fleet.registry.member import Member
from flotil.manifests import Json
from flotil.project.loader import Project
from flotil.project.overlap import DeclaredObjects
from flotil.project.preparation import offline_target, place_bundles
from flotil.project.session import Session
from flotil.project.unknown import UnknownValues, stand_ins
from flotil.sources.concurrency import gather_in_order
from flotil.sources.loader import Loader
from flotil.sources.model import RenderTarget


async def render_for(session: Session, member: Member) -> dict[str, list[Json]]:
    """Render the bundles that select the member. It connects only for those that need to."""

    async def render(name: str) -> Declaration:
        bundle, renderer = session.bundles[name], session.runner(name).renderer
        target = offline_target(session, name, member)
        assert renderer is not None
        needs_cluster = renderer.needs_cluster(renderer.sources_for([target]))
        async with session.slot(member):
            with session.naming(name):
                if needs_cluster or any(map(session.wanted, bundle._spec.depends_on)):
                    return (await session.early_render(name, member)).declaration
                return Declaration(bundle, bundle.namespace or "", await renderer.render(target))

    found = await gather_in_order(map(render, place_bundles(session, staged=False, offline=True)))
    DeclaredObjects(member.name, found)
    return {each.bundle.name: _shown(each) for each in found}


async def render_without_cluster(
    project: Project, names: list[str], vars: Mapping[str, str]
) -> dict[str, list[Json]]:
    async def render(name: str) -> Declaration:
        declared = project.declared[name]
        bundle, given = declared.bundle, {**stand_ins(declared.bundle._spec), **vars}
        target = RenderTarget(bundle=name, namespace=bundle.namespace, vars=given)
        with declared.naming_errors():
            return Declaration(
                bundle, bundle.namespace or "", await Renderer(bundle, loader).render(target)
            )

    async with Loader() as loader:
        found = await gather_in_order(map(render, names))
    # Bundles with other selectors may never meet on a cluster.
    selectors = {repr(each.bundle._spec.clusters): each.bundle._spec.clusters for each in found}
    for chosen in selectors.values():
        DeclaredObjects("", (d for d in found if d.bundle._spec.clusters in (None, chosen)))
    return {each.bundle.name: _shown(each) for each in found}


def _shown(declaration: Declaration) -> list[Json]:
    bodies = render_offline(declaration.rendered, declaration.bundle)
    has_exports = any(each.vars for each in declaration.bundle._spec.depends_on)
    return UnknownValues().mark(bodies) if has_exports else bodies
