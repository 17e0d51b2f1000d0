"""Render an Application's sources, to find the Applications and other objects that they hold."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from flotil.errors import InputError
from flotil.manifests import Json, Manifest
from flotil.project.importers.argocd.kustomize import entries, kustomizations
from flotil.project.importers.argocd.sources import Sources
from flotil.sources.inputs import SpecSource
from flotil.sources.loader import Loader
from flotil.sources.model import RenderTarget
from flotil.spec.sources import SourceSpec

_MARKS = (b"argoproj.io/v1alpha1", b"argocd-apps")
"""The second is the published chart that makes Applications from its values."""
_LIKE_AN_APP = re.compile(rb"(?m)kind\W+Application(?:Set)?\b|^ +(?:repoURL|generators):")


async def render(specs: list[Json], name: str, namespace: str, loader: Loader) -> list[Manifest]:
    try:
        decoded = [msgspec.convert(_with_text_paths(spec), SourceSpec) for spec in specs]
    except msgspec.ValidationError as error:
        field = str(error).rpartition("`$.")[2].rstrip("`")
        raise InputError(f"the source's {field} is not valid in a Bundle") from None
    target = RenderTarget(bundle=name, namespace=namespace)
    return (await loader.load([SpecSource(each, Path()) for each in decoded], target)).manifests


def may_make_applications(sources: Sources) -> bool:
    """Look for Argo CD's API group in the files, since rendering every app would be slow."""
    for spec, source in zip(sources.specs, sources.used, strict=True):
        if any(mark in repr(spec).encode() for mark in _MARKS):
            return True
        root = source.checkout.root if source.checkout else None
        files = [f for f in spec.get("helm", {}).get("valuesFiles", ()) if isinstance(f, Path)]
        if any(map(mentions_argo, [*files, *(inputs_of(root / source.path) if root else ())])):
            return True
    return False


def inputs_of(folder: Path) -> Iterator[Path]:
    """Yield the files of a folder, or those that its kustomization reads."""
    found = list(kustomizations(folder))
    for at, body in found:
        yield from (at / entry for entry in entries(body))
        if body.get("helmCharts"):
            yield from at.iterdir()
    for top, names, files in () if found else os.walk(folder):
        names[:] = [name for name in names if not name.startswith(".")]
        yield from (Path(top, name) for name in files)


def mentions_argo(file: Path, *more: str) -> bool:
    with suppress(OSError, ValueError):
        if file.suffix in (".yaml", ".yml", ".json", ".tpl") and file.is_file():
            data = file.read_bytes()
            is_app = _MARKS[0] in data and _LIKE_AN_APP.search(data)
            return bool(is_app) or any(mark in data for mark in (_MARKS[1], *map(str.encode, more)))
    return False


def _with_text_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_text_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_text_paths(item) for item in value]
    if isinstance(value, Path):
        return str(value if value.is_absolute() else f"./{value}")
    return value
