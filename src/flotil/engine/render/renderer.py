"""Render one bundle for each of its clusters: load, label, substitute, and then override.

Clusters with equal inputs get the same result, and the others share every object that does not
differ, so callers must not modify a result. Renders may run concurrently. Those of a large bundle
take turns in a thread, which leaves the event loop to other bundles, locks and signals.
"""

import asyncio
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeVar

import msgspec

from flotil.engine.model.bundle import Bundle
from flotil.engine.model.rendered import Rendered
from flotil.engine.ownership.owner_labels import BundleId
from flotil.engine.render import substitution
from flotil.engine.render.cluster_sources import ClusterSources
from flotil.engine.render.overrides import apply_overrides
from flotil.engine.render.release_state import read_generated, read_installed
from flotil.engine.render.revision import named, revision_of
from flotil.engine.render.substitution import UnsetVariablesError, missing_error
from flotil.engine.render.vars_from import render_with_read
from flotil.errors import InputError, Suggestion
from flotil.manifests import Manifest, ObjectRef, annotations_of, labels_of
from flotil.manifests.variables import OPT_OUT, Substitution, opts_out
from flotil.sources.concurrency import run_in_thread
from flotil.sources.inputs import ObjectSource, Source
from flotil.sources.loader import Loader
from flotil.sources.model import (
    LoadResult,
    Omissions,
    RenderTarget,
    SourceRevision,
)
from flotil.sources.session import ClusterRequiredError
from flotil.sources.work_tree import WorkTree
from flotil.spec.fleet import Override
from flotil.spec.selection import selects_cluster, takes_variables

T = TypeVar("T")

_ON_THE_LOOP = 200
"""A bundle is small up to this product of its objects and overrides."""
REMOVE_WHOLE_BUNDLE = Suggestion(
    "To remove a whole bundle, use destroy.", hub="To remove a whole bundle, delete its Bundle."
)


@dataclass(frozen=True)
class _Base:
    """The labelled objects, which all clusters that loaded the same sources share."""

    loaded: LoadResult
    manifests: list[Manifest]
    revision: str
    variable: list[int]
    """The positions of the objects that `values` substitution may change."""
    drafts: dict[Hashable, "_Draft"] = field(default_factory=dict)

    @cached_property
    def placeholders(self) -> dict[str, str]:
        """The variables that the objects use. A chart's output is never substituted."""
        plain = (each for each in self.loaded.manifests if id(each) not in self.loaded.templated)
        return substitution.placeholders_in(plain)


@dataclass(frozen=True)
class _Draft:
    """A render after substitution. What remains, such as overrides, needs the default namespace."""

    rendered: Rendered
    overrides: list[tuple[int, Override]]
    withheld: tuple[Manifest, ...]
    finished: dict[str | None, Rendered] = field(default_factory=dict)
    """The finished renders, keyed by default namespace."""


class Renderer:
    """Renders a bundle for the clusters of one run, and does their common work only once."""

    def __init__(self, bundle: Bundle, loader: Loader) -> None:
        self._bundle, self._spec, self._loader = bundle, bundle._spec, loader
        self._sources = ClusterSources(bundle)
        self._takes_variables = takes_variables(self._spec)
        self._turn = asyncio.Lock()
        self._bases: dict[Hashable, _Base] = {}
        self._work_trees: dict[Hashable, WorkTree] = {}
        self._in_text: dict[Hashable, Substitution] = {}
        # Objects given in Python have no text, so either mode works on their values.
        given = (source for source in bundle._sources if isinstance(source, ObjectSource))
        self._given_as_objects = {id(manifest) for source in given for manifest in source.manifests}

    def sources_for(self, targets: Iterable[RenderTarget]) -> tuple[Source, ...]:
        """Return the sources that all clusters share, and those that any of these gets.

        A cluster whose variables do not fit is left out. Its own render will say why.
        """
        found = {id(source): source for source in self._sources.shared}
        for target in targets if self._sources.vary else ():
            with suppress(InputError, UnsetVariablesError):
                found |= {id(source): source for source in self._sources.of(target)}
        return tuple(found.values())

    async def resolve(self, targets: Iterable[RenderTarget]) -> tuple[SourceRevision, ...]:
        """Fetch the sources of these clusters, and return their revisions."""
        revisions = await self._loader.resolve(self.sources_for(targets))
        with suppress(ClusterRequiredError):
            revisions += tuple((await self._loader.variables(self._spec.vars_from)).revisions)
        return tuple(dict.fromkeys(revisions))

    async def digest_files(self, targets: Iterable[RenderTarget]) -> dict[str, list[str]]:
        """Digest what these clusters read from each fetched tree, as the loader does."""
        return await self._loader.digest_files(self.sources_for(targets))

    def needs_cluster(self, sources: Sequence[Source]) -> bool:
        """Check whether these sources, or the bundle's variables, are read from the cluster."""
        return self._loader.needs_cluster(sources, self._spec.vars_from)

    async def prepare(self, targets: list[RenderTarget]) -> None:
        """Raise InputError for any mistake that can be found without contacting a cluster.

        A failing override is left to `render`, since it affects only the clusters that it selects.
        """
        await self.resolve(targets)
        lacking = []
        for target in targets:
            try:
                if places := await self._check_offline(replace(target, preflight=True)):
                    lacking.append((target.cluster, places))
            except InputError as error:
                is_own = self._sources.vary or (self._spec.substitute and target.vars)
                if len(targets) == 1 or not is_own:
                    raise
                message = f"{target.cluster}: {error.message}"
                raise InputError(message, remedy=error.suggestions) from None
            await asyncio.sleep(0)  # A thousand clusters would otherwise block the event loop.
        if lacking:
            raise missing_error(lacking, len(targets))

    async def _check_offline(self, target: RenderTarget) -> dict[str, str]:
        """Render the sources that need no cluster, and return the variables that are not set."""
        try:
            every = self._sources.of(target)
        except UnsetVariablesError as missing:
            return missing.places
        if self._spec.vars_from:  # Which variables are set is known only once they are read.
            return {}
        sources = [source for source in every if not self._loader.needs_cluster([source])]
        return await self.unset_variables(sources, target) if sources or not every else {}

    async def render(self, target: RenderTarget) -> Rendered:
        if not self._spec.vars_from:
            return await self._render(target)
        if not self._spec.substitute:
            raise self._unused("varsFrom")
        read = await self._loader.variables(self._spec.vars_from, target)
        return await render_with_read(
            self._render, self._spec, target, read, self._sources.variables
        )

    def _unused(self, field: str) -> InputError:
        return InputError(
            f"bundle {self._bundle.name} sets `{field}` but not `substitute`, so no variable "
            "would be replaced",
            remedy=f"Set `substitute: values`, or remove `{field}`.",
        )

    async def _render(self, target: RenderTarget) -> Rendered:
        try:
            draft = await self._draft(self._sources.of(target), target)
        except UnsetVariablesError as missing:
            raise missing_error([(target.cluster, missing.places)], 1) from None
        namespace = target.namespace if draft.overrides or draft.withheld else None

        def finish() -> Rendered:
            known = draft.finished.get(namespace)
            return known or draft.finished.setdefault(namespace, self._finish(draft, namespace))

        return draft.finished.get(namespace) or await self._compute(draft.rendered, finish)

    async def _compute(self, subject: LoadResult | Rendered, work: Callable[[], T]) -> T:
        if len(subject.manifests) * (1 + len(self._spec.overrides)) <= _ON_THE_LOOP:
            return work()
        async with self._turn:
            return await run_in_thread(work)

    def _finish(self, draft: _Draft, namespace: str | None) -> Rendered:
        rendered, manifests = draft.rendered, draft.rendered.manifests
        if draft.overrides:
            # An override may target an install-only object, which later renders withhold.
            patched = apply_overrides([*manifests, *draft.withheld], draft.overrides, namespace)
            manifests = patched[: len(manifests)]
        if self._spec.substitute == "values":
            substitution.check_replicas(manifests)
        withheld = frozenset(
            ref._replace(namespace=ref.namespace or namespace or "")
            for ref in (ObjectRef.of(each.body) for each in draft.withheld)
        )
        omissions = replace(rendered.omissions, withheld=withheld)
        return replace(rendered, manifests=manifests, omissions=omissions)

    async def unset_variables(
        self, sources: Sequence[Source], target: RenderTarget
    ) -> dict[str, str]:
        """Return the variables that a cluster lacks, each with the place of its first use."""
        places: dict[str, str] = {}
        try:
            await self._draft(sources, target)
        except UnsetVariablesError as missing:
            if missing.complete:
                return missing.places
            places = missing.places
        except ClusterRequiredError:
            pass  # A chart must query the cluster, but its values have been checked.
        else:
            return places
        # One source ended the load early, and the others may lack variables too.
        for source in sources if len(sources) > 1 else ():
            places = await self.unset_variables([source], target) | places
        return places

    async def _draft(self, sources: Sequence[Source], target: RenderTarget) -> _Draft:
        mode = self._spec.substitute
        if self._spec.vars and not self._takes_variables:
            raise self._unused("vars")
        is_whole = len(sources) == len(self._sources.of(target))
        given = {**self._spec.vars, **target.vars}
        variables = given if mode else {}
        inputs = frozenset(variables.items())
        in_values = Substitution(variables)
        in_text = self._in_text.setdefault(inputs, Substitution(variables))
        if mode:
            target = replace(target, substitute=in_values.in_values)
        elif given:
            refuse = partial(substitution.check_unsubstituted, given)
            target = replace(target, vars={}, substitute=refuse)
        if target.client and target.namespace:
            bundle_id = BundleId(target.bundle, target.namespace)
            installed = target.installed or partial(read_installed, target.client, bundle_id)
            generated = target.generated or partial(read_generated, target.client, bundle_id)
            target = replace(target, installed=installed, generated=generated)
        try:
            expansion = substitution.text_expansion(in_text) if mode == "text" else None
            loaded = await self._loader.load(sources, target, expansion)
        except InputError:
            # Report missing variables first, because they may have caused this error.
            if in_values.missing or in_text.missing:
                places = in_values.missing | in_text.missing
                raise UnsetVariablesError(places, complete=False) from None
            raise
        if is_whole and not (loaded.manifests or loaded.withheld):
            message = f"the sources of bundle {self._bundle.name} hold no objects"
            check = "Check the paths, or the command that made the input."
            raise InputError(message, remedy=(check, REMOVE_WHOLE_BUNDLE))
        expansions = in_values, in_text
        return await self._compute(
            loaded, partial(self._draft_of, loaded, sources, target, given, inputs, expansions)
        )

    def _draft_of(
        self,
        loaded: LoadResult,
        sources: Sequence[Source],
        target: RenderTarget,
        given: Mapping[str, str],
        inputs: Hashable,
        expansions: tuple[Substitution, Substitution],
    ) -> _Draft:
        base, mode, (in_values, in_text) = self._base(loaded), self._spec.substitute, expansions
        cluster = target.cluster, target.labels, target.cluster_namespace, target.cluster_type
        overrides = enumerate(self._spec.overrides)
        selected = tuple(i for i, each in overrides if selects_cluster(each.clusters, *cluster))
        if given and not mode:
            substitution.refuse_placeholders(given, base.placeholders)
            for index in selected:
                patch = self._spec.overrides[index].patch
                substitution.check_unsubstituted(given, patch, f"spec.overrides[{index}].patch")
        used = frozenset(in_values.used | in_text.used | self._sources.variables)
        key = (inputs if base.variable or selected else None, selected, used)
        draft = base.drafts.get(key)
        if draft is None or in_values.missing:
            draft = self._substitute(base, selected, in_values, used)
            tree = self._work_trees.setdefault(
                tuple(map(id, sources)), self._loader.work_tree(sources)
            )
            about = self._bundle, base.loaded, base.variable, target.run_vars, tree
            draft = replace(draft, rendered=named(draft.rendered, *about))
        if in_values.missing or in_text.missing:
            raise UnsetVariablesError(in_values.missing | in_text.missing)
        return base.drafts.setdefault(key, draft)

    def _substitute(
        self, base: _Base, selected: tuple[int, ...], values: Substitution, used: frozenset[str]
    ) -> _Draft:
        loaded, manifests = base.loaded, list(base.manifests)
        for position in base.variable:
            # A decrypted password may hold `$$`, or what looks like a variable's name.
            keep = loaded.secrets if id(loaded.manifests[position]) in loaded.sensitive else ()
            manifests[position] = substitution.in_manifest(manifests[position], values, keep)
        overrides = [(index, self._spec.overrides[index]) for index in selected]
        if self._spec.substitute:
            overrides = [(i, substitution.in_override(o, i, values)) for i, o in overrides]
        rendered = Rendered(
            manifests=manifests,
            revision=base.revision,
            sources=loaded.revisions,
            secrets=loaded.secrets,
            warnings=loaded.warnings,
            omissions=Omissions(empty=loaded.empty),
            generated=loaded.generated,
            variables=used | values.used,
        )
        return _Draft(rendered, overrides, loaded.withheld)

    def _base(self, loaded: LoadResult) -> _Base:
        # Each base keeps its objects alive, so their ids are never reused.
        parts = loaded.manifests, loaded.withheld, loaded.generated
        objects = tuple(tuple(map(id, part)) for part in parts)
        key = (objects, loaded.revisions, loaded.secrets, loaded.empty, loaded.warnings)
        if (base := self._bases.get(key)) is None:
            variable = [
                position
                for position, manifest in enumerate(loaded.manifests)
                if not opts_out(manifest.body, manifest.origin)
                and self._takes_values(manifest, loaded)
                and b"$" in msgspec.json.encode(manifest.body)
            ]
            manifests = [_with_labels(each, self._bundle.labels) for each in loaded.manifests]
            if loaded.secrets:
                manifests = [
                    Manifest(m.body, replace(m.origin, secret_free=at not in loaded.sensitive))
                    for m, at in zip(manifests, objects[0], strict=True)
                ]
            base = _Base(loaded, manifests, revision_of(loaded), variable)
            if not loaded.single_use:  # A controller's renderer lives as long as its revision.
                self._bases[key] = base
        return base

    def _takes_values(self, manifest: Manifest, loaded: LoadResult) -> bool:
        if self._spec.substitute == "text":
            return id(manifest) in self._given_as_objects
        return self._spec.substitute == "values" and id(manifest) not in loaded.templated


def _with_labels(manifest: Manifest, labels: Mapping[str, str]) -> Manifest:
    """Add the bundle's labels, and remove the annotation that only rendering reads."""
    meta = manifest.body["metadata"]
    annotations = annotations_of(meta)
    if not labels and OPT_OUT not in annotations:
        return manifest
    meta = dict(meta)
    if labels:
        meta["labels"] = {**labels_of(meta), **labels}
    if OPT_OUT in annotations:
        meta["annotations"] = {key: text for key, text in annotations.items() if key != OPT_OUT}
        if not meta["annotations"]:
            del meta["annotations"]
    return Manifest({**manifest.body, "metadata": meta}, manifest.origin)
