"""Render with the variables that `varsFrom` has read. Those of Secrets are masked."""

from collections.abc import Awaitable, Callable, Mapping, Set
from dataclasses import replace

from flotil.engine.model.rendered import Rendered
from flotil.engine.render.secret_variables import render_with_secrets
from flotil.engine.render.substitution import missing_error
from flotil.errors import InputError
from flotil.manifests.variables import Substitution
from flotil.sources.model import ReleaseId, ReleaseState, RenderTarget
from flotil.sources.variables import ReadVariables
from flotil.spec import BundleSpec


async def render_with_read(
    render: Callable[[RenderTarget], Awaitable[Rendered]],
    spec: BundleSpec,
    target: RenderTarget,
    read: ReadVariables,
    in_sources: Set[str],
) -> Rendered:
    """Every other variable wins over those that were read, and `spec.vars` may refer to them."""
    own = {name: text for name, text in spec.vars.items() if name not in target.vars}
    plain = {name for name, text in own.items() if "${" not in text}
    late = {*read.values, *own} - plain - target.vars.keys()
    if too_late := sorted(in_sources & late):
        raise InputError(
            f"a source of bundle {target.bundle} uses {too_late[0]}, which varsFrom sets",
            remedy="Sources are fetched before a cluster is read. Give its value in `vars`.",
        )
    values = read.values
    if spec.substitute == "text":  # A line break would end the YAML scalar.
        values = {name: text.replace("\n", "") for name, text in values.items()}
    states: dict[ReleaseId, ReleaseState] = {}
    is_first = True

    async def first_state(release: ReleaseId, inputs: str) -> ReleaseState:
        # The render with other secret values must not count as a change of the release.
        if is_first or release not in states:
            assert target.release
            states[release] = await target.release(release, inputs)
        return states[release]

    async def render_with(found: Mapping[str, str]) -> Rendered:
        nonlocal is_first
        inner = Substitution(found)
        variables = {**found, **inner.in_values(own, "spec.vars"), **target.vars}
        if inner.missing:
            raise missing_error([(target.cluster, inner.missing)], 1)
        release = first_state if target.release else None
        rendered = await render(replace(target, vars=variables, release=release))
        is_first = False
        return rendered

    rendered = await render_with_secrets(render_with, values, read.secret)
    return replace(
        rendered,
        sources=tuple(dict.fromkeys((*rendered.sources, *read.revisions))),
        variables=rendered.variables - late,
    )
