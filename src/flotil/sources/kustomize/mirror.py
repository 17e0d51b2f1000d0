"""Build a copy of a kustomization in which some files have other content, kept off the disk.

Kustomize reads only from a folder. So the files that it needs are linked into a private one, and
each replaced file is a named pipe. Kustomize's own limits on what it may read stay in force.
"""

import os
import secrets
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from flotil.errors import InputError
from flotil.manifests import dump_yaml
from flotil.sources.concurrency import run_in_thread
from flotil.sources.kustomize.command import run_kustomize
from flotil.sources.kustomize.generators import GeneratorInput, redirect
from flotil.sources.kustomize.scanner import FILE_FIELDS, Scanner
from flotil.sources.programs import ProgramResult
from flotil.sources.session import SourceContext


async def build_with(
    contents: Mapping[Path | GeneratorInput, bytes], scanner: Scanner, context: SourceContext
) -> ProgramResult:
    """Run Kustomize with new contents for files, by real path, and for single uses of files."""
    top = scanner.folders[0]
    name, root = scanner.name(top), context.workspace.scratch()
    # One file may be decrypted for one generator and not for another, so each use gets a name.
    aliases = {each: secrets.token_hex(8) for each in contents if isinstance(each, GeneratorInput)}
    pipes = {
        _within(root, each if isinstance(each, Path) else each.folder / aliases[each]): data
        for each, data in contents.items()
    }
    try:
        await run_in_thread(lambda: _fill(root, scanner, aliases, pipes))
        with _serving(pipes):
            done = await run_kustomize(
                _within(root, top.resolve()), name, context, enable_helm=scanner.spec.enable_helm
            )
    except OSError as error:
        problem = f"{name}: cannot make a temporary copy: {error.strerror}"
        raise InputError(problem, remedy="Set TMPDIR.") from None
    finally:
        shutil.rmtree(root, ignore_errors=True)
    stderr = done.stderr.replace(str(root), "")
    for each, alias in aliases.items():
        stderr = stderr.replace(alias, each.written)
    return replace(done, stderr=stderr)


def _fill(
    root: Path, scanner: Scanner, aliases: dict[GeneratorInput, str], pipes: dict[Path, bytes]
) -> None:
    for folder in scanner.folders:
        _follow(root, folder.absolute()).mkdir(parents=True, exist_ok=True)
    for pipe in pipes:
        pipe.parent.mkdir(parents=True, exist_ok=True)
        os.mkfifo(pipe, 0o600)
    inside: dict[Path, Path] = {}
    for config in scanner.configs:
        if config.file and not (copy := _follow(root, config.file)).exists():
            changed = redirect(config.documents, config.folder, aliases)
            if scanner.spec.load_restrictor == "none":
                # Each outside file gets a name inside, so Kustomize can still read no other.
                names = {}
                for text, path in scanner.outside_files(config).items():
                    key, equals, _ = text.rpartition("=")
                    alias = f"{secrets.token_hex(8)}/{path.name}"
                    inside[_within(root, config.folder / alias)] = path.resolve()
                    names[text] = key + equals + alias
                changed = _renamed(changed, names)
            same = changed == config.documents
            copy.write_bytes(config.data if same else dump_yaml(changed).encode())
    for config in scanner.configs:
        for path in filter(scanner.may_read, config.paths()):
            real = path.resolve()
            if real.is_relative_to(config.folder) and not (copy := _follow(root, path)).exists():
                _link(real, copy)
    for place, real in inside.items():
        place.parent.mkdir()
        if (own := _within(root, real)) in pipes:
            os.mkfifo(place, 0o600)
            pipes[place] = pipes[own]
        else:
            _link(own if own.exists() else real, place)
    for home in filter(Path.is_dir, scanner.chart_homes):
        for file in filter(scanner.may_read, home.rglob("*")):
            if not (copy := _follow(root, file)).exists():
                _link(file.resolve(), copy)


def _link(real: Path, copy: Path) -> None:
    try:
        copy.hardlink_to(real)
    except OSError:
        shutil.copyfile(real, copy)


def _renamed(value: Any, names: Mapping[str, str], key: str = "") -> Any:
    if isinstance(value, dict):
        return {inner: _renamed(item, names, inner.casefold()) for inner, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, names, key) for item in value]
    return names.get(value, value) if isinstance(value, str) and key in FILE_FIELDS else value


def _within(root: Path, real: Path) -> Path:
    return root / real.relative_to(real.anchor)


def _follow(root: Path, path: Path) -> Path:
    """Repeat each link on the way to a path, and return the place of what it leads to."""
    real = Path(path.anchor)
    for part in path.parts[1:]:
        step, real = real / part, (real / part).resolve()
        _within(root, real).parent.mkdir(parents=True, exist_ok=True)
        if step.is_symlink() and not _within(root, step).is_symlink():
            _within(root, step).parent.mkdir(parents=True, exist_ok=True)
            _within(root, step).symlink_to(_within(root, real))
    return _within(root, real)


@contextmanager
def _serving(pipes: dict[Path, bytes]) -> Iterator[None]:
    finished = threading.Event()

    def serve() -> None:
        while not finished.wait(0.002):
            for pipe, data in pipes.items():
                # The open fails unless a reader waits, and the write if that reader was killed.
                with (
                    suppress(OSError),
                    os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb") as out,
                ):
                    os.set_blocking(out.fileno(), True)
                    # A second read gets a new pipe, or the first could see the content twice.
                    with suppress(OSError):
                        pipe.unlink()
                        os.mkfifo(pipe, 0o600)
                    out.write(data)

    threading.Thread(target=serve, name="flotil-pipes", daemon=True).start()
    try:
        yield
    finally:
        finished.set()
