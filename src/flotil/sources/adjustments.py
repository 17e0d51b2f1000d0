"""Apply a source's `omit` and `annotations` to the objects that it gave."""

from dataclasses import replace
from functools import partial

import msgspec

from flotil.errors import InputError
from flotil.manifests import Manifest, ObjectRef, annotations_of, kinds
from flotil.sources.concurrency import IdentityKey
from flotil.sources.model import EmptyInput, LoadResult
from flotil.sources.session import SourceContext
from flotil.spec import selects
from flotil.spec.sources import Omission, SourceSpec


async def adjust(
    part: LoadResult, spec: SourceSpec, context: SourceContext, *, is_substituted: bool
) -> LoadResult:
    """`is_substituted` says that no later step replaces the variables in these objects."""
    target, annotations = context.target, spec.annotations
    assert target
    if not (spec.omit or annotations):
        return part
    if is_substituted and target.substitute:
        annotations = target.substitute(annotations, "a source's annotations")
    namespace = (spec.helm and spec.helm.namespace) or target.namespace or ""
    key = "adjusted", IdentityKey(part), spec.omit, tuple(annotations.items()), namespace
    work = partial(_adjusted, part, spec.omit, annotations, namespace)
    return await context.once(key, work, bypass=part.single_use)


async def _adjusted(
    part: LoadResult, omit: tuple[Omission, ...], annotations: dict[str, str], namespace: str
) -> LoadResult:
    def is_match(entry: Omission, manifest: Manifest) -> bool:
        ref = ObjectRef.of(manifest.body)
        final = "" if ref.group_kind in kinds.CLUSTER_SCOPED else ref.namespace or namespace
        meta = {**manifest.body["metadata"], "namespace": final}
        return selects(entry, {**manifest.body, "metadata": meta})

    def annotated(manifest: Manifest) -> Manifest:
        meta = manifest.body["metadata"]
        meta = {**meta, "annotations": annotations_of(meta) | annotations}
        return replace(manifest, body={**manifest.body, "metadata": meta})

    every, omitted = [*part.manifests, *part.withheld], set[int]()
    for index, entry in enumerate(omit):
        found = {id(each) for each in every if is_match(entry, each)}
        if every and not (found or entry.optional):
            shown = ", ".join(f"{k}: {v}" for k, v in msgspec.to_builtins(entry).items())
            raise InputError(
                f"{every[0].origin.file}: the source's omit[{index}] ({shown}) matches no object",
                remedy="Correct it, remove it, or give it `optional: true`.",
            )
        omitted |= found
    kept = {id(m): annotated(m) if annotations else m for m in every if id(m) not in omitted}
    empty = part.empty
    if every and not kept:
        empty += (EmptyInput.whole(f"{every[0].origin.file}: omit leaves none of its objects"),)
    return replace(
        part,
        manifests=[kept[id(each)] for each in part.manifests if id(each) in kept],
        withheld=tuple(kept[id(each)] for each in part.withheld if id(each) in kept),
        sensitive=frozenset(id(kept[old]) for old in part.sensitive & kept.keys()),
        templated=frozenset(id(kept[old]) for old in part.templated & kept.keys()),
        empty=empty,
    )
