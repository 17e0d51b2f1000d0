"""Render one imported source, to see where its values end up and whether it is the right chart."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flotil.manifests import Json, Manifest
from flotil.project.importers.model import NewFile
from flotil.sources.inputs import sources_of
from flotil.sources.loader import Loader
from flotil.sources.model import RenderTarget
from flotil.spec.decoder import convert
from flotil.spec.errors import FieldError
from flotil.spec.sources import SourceSpec, check_source

_MEMORY = "/dev/shm"


def with_paths(value: Any, spell: Callable[[Path | NewFile], str]) -> Any:
    """Return a spec as plain data, in which `spell` has turned each path into text."""
    if isinstance(value, dict):
        return {key: with_paths(item, spell) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_paths(item, spell) for item in value]
    return spell(value) if isinstance(value, Path | NewFile) else value


def files_of(new: NewFile) -> dict[str, bytes]:
    """Return its files, by their paths from the folder that it goes to."""
    if isinstance(new.content, bytes):
        return {new.name: new.content}
    return {f"{new.name}/{path}": data for path, data in new.content.items()}


@contextmanager
def private_folder() -> Iterator[Path]:
    """Yield a temporary folder for what may be secret. On Linux it is in memory."""
    parent = _MEMORY if os.access(_MEMORY, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="flotil-", dir=parent) as folder:
        yield Path(folder).resolve()


async def render_source(loader: Loader, source: Json, target: RenderTarget) -> list[Manifest]:
    """Raises InputError if it cannot be rendered."""
    with private_folder() as folder:

        def spell(path: Path | NewFile) -> str:
            if isinstance(path, Path):
                return str(path.absolute())
            for name, data in files_of(path).items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
            return path.name

        try:
            spec = convert(with_paths(source, spell), SourceSpec)
            check_source(spec, ())
        except FieldError as problem:
            raise problem.error() from None
        return (await loader.load(sources_of([spec], folder), target)).manifests
