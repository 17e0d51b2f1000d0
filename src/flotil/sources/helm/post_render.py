"""Run Kustomize on a chart's objects. They reach it through pipes, since they may be secret."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from flotil.errors import InputError
from flotil.manifests import Json, Manifest, ObjectRef, annotations_of, dump_yaml, read_manifests
from flotil.sources.concurrency import run_in_thread
from flotil.sources.content import SourceTree
from flotil.sources.helm.output import HOOK
from flotil.sources.kustomize.command import build_error
from flotil.sources.kustomize.mirror import build_with
from flotil.sources.kustomize.scanner import Scanner
from flotil.sources.session import SourceContext

_POSITION = "flotil.dev/post-render-position"
"""Follows an object through Kustomize, which sorts objects and may rename them."""


async def post_render(
    manifests: Sequence[Manifest],
    fields: Json,
    name: str,
    context: SourceContext,
    *,
    hooks: bool,
    secrets: Collection[str],
) -> list[Manifest | None]:
    """Apply a kustomization's `fields`. The result has None in place of a deleted object."""
    result: list[Manifest | None] = list(manifests)
    # Kustomize refuses two objects of one name, which hooks may be. Each gets its own run.
    rounds: dict[int, dict[ObjectRef, int]] = {}
    seen: Counter[ObjectRef] = Counter()
    for at, each in enumerate(manifests):
        if not each.origin.from_crds and (
            hooks or HOOK not in annotations_of(each.body["metadata"])
        ):
            ref = ObjectRef.of(each.body)
            rounds.setdefault(seen[ref], {})[ref] = at
            seen[ref] += 1
    for own in rounds.values():
        positions = rounds[0] | own
        bodies = [_marked(manifests[at].body, at) for at in positions.values()]
        built: dict[int, Json] = {}
        for each in await _build(bodies, fields, name, context, secrets):
            meta = each.body["metadata"]
            mark = annotations_of(meta).pop(_POSITION, None)
            if not meta.get("annotations"):
                meta.pop("annotations", None)
            known = {str(at): at for at in positions.values()}
            position = known.get(mark or "", positions.get(ObjectRef.of(each.body)))
            if position is None or position in built:
                raise InputError(
                    f"{name}: renames {ObjectRef.of(each.body)} and replaces all its annotations",
                    remedy="Do each in a post-renderer of its own.",
                )
            built[position] = each.body
        for at in own.values():
            result[at] = replace(manifests[at], body=built[at]) if at in built else None
    return result


def _marked(body: Json, position: int) -> Json:
    annotations = {**annotations_of(body["metadata"]), _POSITION: str(position)}
    return {**body, "metadata": {**body["metadata"], "annotations": annotations}}


async def _build(
    bodies: list[Json], fields: Json, name: str, context: SourceContext, secrets: Collection[str]
) -> list[Manifest]:
    folder = await context.once.in_thread("post-render folder", context.workspace.scratch)
    file, config = (
        folder / "kustomization.yaml",
        dump_yaml([fields | {"resources": ["in"]}]).encode(),
    )
    # As in a signed source, a transformer can then read neither a URL nor a file.
    scanner = Scanner(SourceTree(folder, name, signed=True), context.access, {file: config})
    scanner.check(folder)
    objects = await run_in_thread(lambda: dump_yaml(bodies).encode())
    done = await build_with({file: config, folder / "in": objects}, scanner, context)
    if done.status:
        raise build_error(name, done.stderr.replace(str(folder), ""), secrets)
    return (
        await run_in_thread(lambda: read_manifests(done.stdout, name))
        if done.stdout.strip()
        else []
    )
