"""Digest the files that a source reads from a fetched tree, without rendering it.

If the digest is equal at two commits, the source gives the same at both. It covers the values of
Secrets, so it must be keyed before it is stored.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from flotil.sources.concurrency import run_in_thread
from flotil.sources.content import SourceTree
from flotil.sources.files import has_kustomization, read_content, read_path
from flotil.sources.session import SourceContext
from flotil.spec.helm import HelmSpec
from flotil.spec.sources import SourceSpec

_File = tuple[str, bytes]


async def digest_of_files(spec: SourceSpec, tree: SourceTree, context: SourceContext) -> str:
    """Raises InputError if they cannot be read."""
    if spec.helm:
        return _digest(spec, await _of_chart(spec.helm, tree, context))

    def read() -> str:
        path = tree.locate(spec.kustomize or spec.path or "")
        if spec.build or spec.kustomize or (has_kustomization(path) and not spec.file_filter):
            return _digest(spec, _of_kustomization(path, spec, tree, context))
        files = read_path(path, set(), tree, spec.file_filter)
        return _digest(spec, ((each.name, each.data) for each in files))

    return await run_in_thread(read)


async def _of_chart(spec: HelmSpec, tree: SourceTree, context: SourceContext) -> list[_File]:
    from flotil.sources.helm.resolver import resolve_chart
    from flotil.sources.helm.values import read_values_file

    chart, revision = await resolve_chart(spec, tree, context)
    files = [(revision.source, revision.revision.encode())]
    for path in (path for layer in spec.layers for path in layer.values_files):
        name, _, plain = await read_values_file(path, chart, tree, context)
        files.append((name, plain.data))
    return files


def _of_kustomization(
    folder: Path, spec: SourceSpec, tree: SourceTree, context: SourceContext
) -> Iterator[_File]:
    """Yield every file that any text in it could name, so that no field's meaning need be known."""
    from flotil.sources.kustomize.edits import edited_kustomization
    from flotil.sources.kustomize.scanner import Scanner

    edited = edited_kustomization(folder, tree, spec.build, spec.file_filter) if spec.build else {}
    scanner = Scanner(tree, context.access, edited, spec.build)
    scanner.check(folder)
    named = {*scanner.inputs, *(each.path for each in scanner.generator_inputs)}
    for config in scanner.configs:
        yield scanner.name(config.file or config.folder), config.data
        named.update(config.paths())
    for path in sorted(named):
        if scanner.may_read(path):
            name = scanner.name(path)
            yield f"{name} {scanner.name(path.resolve())}", read_content(path, name)
        elif path in scanner.folders:
            yield scanner.name(path), os.fsencode(scanner.name(path.resolve()))


def _digest(spec: SourceSpec, files: Iterable[_File]) -> str:
    whole = hashlib.sha256(msgspec.json.encode(spec))  # Two sources may trade their files.
    for name, data in files:
        whole.update(f"{name!a} {len(data)}\n".encode())
        whole.update(data)
    return whole.hexdigest()
