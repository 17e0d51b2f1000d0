"""Load the sources of one run. Each is resolved once, however many clusters there are.

Every step is cached by its input, so clusters with the same input share one result.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self, TypeAlias, TypeVar

from flotil.errors import InputError
from flotil.manifests import Manifest, ObjectRef, kinds
from flotil.manifests.limits import out_of_memory, shared_alias_budget
from flotil.sources import ciphertext, fetchers
from flotil.sources.adjustments import adjust
from flotil.sources.concurrency import IdentityKey, gather_in_order, run_in_thread
from flotil.sources.content import LOCAL_TREE, FetchedSource, SourceFiles
from flotil.sources.files import check_folder, has_kustomization, read_path
from flotil.sources.inputs import DecryptedSource, ObjectSource, PathSource, Source, SpecSource
from flotil.sources.model import (
    ConfigReader,
    LoadResult,
    RenderTarget,
    SourceAccess,
    SourceRevision,
    TextSubstitution,
)
from flotil.sources.parsing import merge_results, parse_unencrypted
from flotil.sources.session import ClusterRequiredError, SourceContext, local_path_error
from flotil.sources.variables import ReadVariables, read_variables
from flotil.sources.work_tree import WorkTree
from flotil.spec.sources import SourceSpec, VarsFrom

T = TypeVar("T")
_Part: TypeAlias = tuple[LoadResult, tuple[SourceRevision, ...]]


class Loader:
    """Loads the sources of one run. Open it with `async with`.

    Without a `config_reader`, ConfigMaps and Secrets are read from each target cluster. `pins` are
    revisions from an earlier `resolve`, which are read even if a branch or tag has moved since.
    """

    def __init__(
        self,
        access: SourceAccess | None = None,
        config_reader: ConfigReader | None = None,
        pins: Sequence[SourceRevision] = (),
    ) -> None:
        self._context = SourceContext(access or SourceAccess(), config_reader, tuple(pins))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._context.close()

    def needs_cluster(self, sources: Sequence[Source], variables: Sequence[VarsFrom] = ()) -> bool:
        """Check whether `load` or `variables` would need the target cluster's client."""
        if variables and not self._context.config_reader:
            return True
        return any(_needs_cluster(*self._unwrap(source)) for source in sources)

    def work_tree(self, sources: Sequence[Source]) -> WorkTree:
        """Return the sources' local paths, of which there are none where those may not be read."""
        return WorkTree(sources if self._context.access.local else ())

    async def variables(
        self, references: Sequence[VarsFrom], target: RenderTarget | None = None
    ) -> ReadVariables:
        return await read_variables(references, replace(self._context, target=target))

    async def resolve(self, sources: Sequence[Source]) -> tuple[SourceRevision, ...]:
        """Fetch everything that needs no target cluster. Later loads use these same revisions."""
        found = await self._for_each(_resolve, sources)
        return tuple(dict.fromkeys(revision for each in found for revision in each))

    async def digest_files(self, sources: Sequence[Source]) -> dict[str, list[str]]:
        """Digest what is read from each fetched tree, by the name in its revision.

        A tree that was given with its source has the name "". The digests cover Secrets' values.
        """
        found: dict[str, list[str]] = {}
        for name, digest in filter(None, await self._for_each(_digest_files, sources)):
            found.setdefault(name, []).append(digest)
        return found

    async def load(
        self,
        sources: Sequence[Source],
        target: RenderTarget,
        substitution: TextSubstitution | None = None,
    ) -> LoadResult:
        """Return every object of every source, in the order given."""
        tasks: list[tuple[bool, asyncio.Future[_Part]]] = []

        async def definitions(position: int) -> list[Manifest]:
            # A later chart is left out, since it waits for this one.
            others = [task for at, (chart, task) in enumerate(tasks) if at < position or not chart]
            loaded = [(await asyncio.shield(task))[0] for task in others]
            return [m for part in loaded for m in (*part.manifests, *part.withheld) if _is_crd(m)]

        def start(
            source: Source, context: SourceContext, local: FetchedSource | None
        ) -> Awaitable[_Part]:
            own = replace(target, definitions=partial(definitions, len(tasks)))
            task = asyncio.ensure_future(
                _load(substitution, source, replace(context, target=own), local)
            )
            tasks.append((isinstance(source, SpecSource) and bool(source.spec.helm), task))
            return task

        parts = await self._for_each(start, sources, target)
        warnings = tuple(sorted(self._context.warnings))

        async def join() -> LoadResult:
            joined = merge_results(
                [x for part, at in parts for x in (LoadResult(manifests=[], revisions=at), part)]
            )
            manifests = _without_repeated_crds(joined.manifests)
            return replace(joined, manifests=manifests, warnings=warnings + joined.warnings)

        key = "join", warnings, *((IdentityKey(part), revisions) for part, revisions in parts)
        return await self._context.once(key, join, bypass=any(part.single_use for part, _ in parts))

    def _unwrap(
        self, source: Source, target: RenderTarget | None = None
    ) -> tuple[Source, SourceContext]:
        context = replace(self._context, target=target)
        if isinstance(source, DecryptedSource):
            context, source = replace(context, decryption=source.secret), source.source
        return source, context.for_source(source)

    async def _for_each(
        self,
        step: Callable[[Source, SourceContext, FetchedSource | None], Awaitable[T]],
        sources: Sequence[Source],
        target: RenderTarget | None = None,
    ) -> list[T]:
        """Run a step on all sources at once, and give it the files if the source is a path."""
        entries = [self._unwrap(source, target) for source in sources]

        def read_paths() -> list[FetchedSource | None]:
            seen: set[str] = set()  # A file that several paths reach is read only once.
            return [_read_local(source, context, seen) for source, context in entries]

        try:
            with shared_alias_budget(), self._context.quota():
                key = "local", *map(IdentityKey, sources)
                local = await self._context.once.in_thread(key, read_paths)
                pairs = zip(entries, local, strict=True)
                return await gather_in_order(step(*entry, files) for entry, files in pairs)
        except MemoryError:
            raise out_of_memory("the bundle's sources") from None


async def load(sources: Sequence[Source]) -> list[Manifest]:
    """Return the objects of sources that need no cluster."""
    async with Loader() as loader:
        return (await loader.load(sources, RenderTarget(bundle="", namespace=None))).manifests


def _is_crd(manifest: Manifest) -> bool:
    return ObjectRef.of(manifest.body).group_kind == kinds.CRD


def _without_repeated_crds(manifests: list[Manifest]) -> list[Manifest]:
    """Helm skips what exists of a crds/ folder, so such an object yields to any other of its name.

    Among crds/ folders the first wins, as when a subchart is there under two aliases.
    """
    if not any(each.origin.from_crds for each in manifests):
        return manifests

    def name(manifest: Manifest) -> ObjectRef:
        ref = ObjectRef.of(manifest.body)
        return ref._replace(namespace="") if ref.group_kind in kinds.CLUSTER_SCOPED else ref

    seen, kept = {name(each) for each in manifests if not each.origin.from_crds}, []
    for each in manifests:
        if not (each.origin.from_crds and name(each) in seen):
            seen.add(name(each))
            kept.append(each)
    return kept


def _needs_cluster(source: Source, context: SourceContext) -> bool:
    spec = source.spec if isinstance(source, SpecSource) else None
    # Capabilities and `lookup` use a cluster if there is one, but a chart can render without.
    if (
        spec
        and (chart := spec.helm)
        and (chart.secret_ref or any(x.values_from for x in chart.layers))
    ):
        return True
    reads_objects = context.decryption or (spec and fetchers.reads_config_objects(spec))
    return bool(reads_objects) and not context.config_reader


def _read_local(source: Source, context: SourceContext, seen: set[str]) -> FetchedSource | None:
    if not isinstance(source, PathSource):
        return None
    if not context.access.local:
        raise local_path_error(LOCAL_TREE.name(source.path))
    if has_kustomization(source.path):
        return FetchedSource(LOCAL_TREE)
    return FetchedSource(SourceFiles(tuple(read_path(source.path, seen))))


async def _resolve(
    source: Source, context: SourceContext, local: FetchedSource | None
) -> tuple[SourceRevision, ...]:
    revisions: tuple[SourceRevision, ...] = ()
    with suppress(ClusterRequiredError):
        fetched = local or await fetchers.fetch(source, context)
        revisions = fetched.revisions
        if isinstance(source, SpecSource) and source.spec.helm:
            from flotil.sources import helm

            revisions += await helm.resolve(source.spec.helm, fetched.tree, context)
    return revisions


async def _digest_files(
    source: Source, context: SourceContext, _: FetchedSource | None
) -> tuple[str, str] | None:
    from flotil.sources.read_files import digest_of_files

    if isinstance(source, SpecSource):
        fetched = await fetchers.fetch(source, context)
        if (tree := fetched.tree) and tree.confined:
            name = fetched.revisions[0].source if fetched.revisions else ""
            return name, await digest_of_files(source.spec, tree, context)
    return None


async def _load(
    substitution: TextSubstitution | None,
    source: Source,
    context: SourceContext,
    local: FetchedSource | None,
) -> _Part:
    """Fetch one source, and render it with Helm, with Kustomize, or as plain manifests."""
    fetched = local or await fetchers.fetch(source, context)
    if isinstance(source, ObjectSource):
        part = await context.once(IdentityKey(source), lambda: _from_objects(source))
    elif isinstance(source, SpecSource) and source.spec.helm:
        from flotil.sources import helm

        part = await helm.render(source.spec.helm, fetched.tree, context)
    else:
        part = await _parse(await _files(source, fetched, context), context, substitution)
    if isinstance(source, SpecSource):
        is_substituted = bool(substitution or source.spec.helm)
        part = await adjust(part, source.spec, context, is_substituted=is_substituted)
    if part.empty and isinstance(source, SpecSource) and source.spec.optional:
        key = "optional", IdentityKey(part)
        part = await context.once(key, partial(_allow_empty, part), bypass=part.single_use)
    return part, fetched.revisions


async def _files(source: Source, fetched: FetchedSource, context: SourceContext) -> SourceFiles:
    if isinstance(tree := fetched.content, SourceFiles):
        return tree
    if isinstance(source, SpecSource):
        spec = source.spec
    else:
        assert isinstance(source, PathSource)
        spec = SourceSpec(path=str(source.path))
    relative, overlay, chosen = spec.kustomize or spec.path or "", spec.kustomize, spec.file_filter
    if tree is None:
        raise local_path_error(LOCAL_TREE.name(Path(relative)))

    async def read() -> SourceFiles:
        path = tree.locate(relative)
        if not spec.build and (chosen or not has_kustomization(path)):
            if not overlay:
                files = read_path(path, set(), tree, chosen)
                return SourceFiles(await run_in_thread(lambda: tuple(files)))
            check_folder(path, tree)
            raise InputError(
                f"{tree.name(path)}: this folder has no kustomization.yaml",
                remedy="For plain manifests, use path, or set `build.generate: true`.",
            )
        from flotil.sources.kustomize import build

        return await build(path, tree, context, spec)

    return await context.once(
        ("read", tree, relative, bool(overlay), chosen, repr(spec.build)), read
    )


async def _parse(
    files: SourceFiles, context: SourceContext, substitution: TextSubstitution | None
) -> LoadResult:
    key = files, substitution
    found = await context.once.in_thread(("parse", *key), lambda: parse_unencrypted(*key))
    if isinstance(found, LoadResult):
        return found
    from flotil.sources.sops.manifests import decrypt_source

    return await decrypt_source(files, found.name, context, substitution)


async def _from_objects(source: ObjectSource) -> LoadResult:
    ciphertext.check_decrypted(source.manifests)
    return LoadResult(manifests=list(source.manifests))


async def _allow_empty(part: LoadResult) -> LoadResult:
    problems = {each.problem for each in part.empty}
    return replace(part, empty=(), warnings=tuple(w for w in part.warnings if w not in problems))
