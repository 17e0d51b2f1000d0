"""Read manifest files from a path.

Only hidden entries and files with other extensions are passed over. Anything else that cannot be
read is an error, since the objects in it would otherwise be pruned.
"""

import os
import shlex
import stat
from collections.abc import Iterator
from pathlib import Path

from flotil.errors import InputError
from flotil.manifests import limits
from flotil.sources.kinds import DataSource, printable, read_bounded, read_stream

_EXTENSIONS = (".yaml", ".yml", ".json")
_KUSTOMIZATIONS = ("kustomization.yaml", "kustomization.yml", "Kustomization")


def read_path(path: Path, already_read: set[str]) -> Iterator[DataSource]:
    """The content of a file, or of each manifest file under a folder.

    Files are known by their real paths, which are added to `already_read`, and are read once.
    Inode numbers would not do: some network and FUSE file systems repeat them.
    """
    status = _stat(path)
    if stat.S_ISDIR(status.st_mode):
        files = list(_walk(path))
        if not files:
            raise _error(path, "this folder has no .yaml, .yml or .json files", "Check the path.")
    else:
        _refuse_unbuilt(path.parent, [path.name])
        files = [(path, status)]
    for file, file_status in files:
        if (real := os.path.realpath(file)) not in already_read:
            already_read.add(real)
            yield _read(file, file_status)


def _walk(root: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Follow links, but enter each folder once, which also ends loops."""
    entered = {root.resolve()}
    above = set(root.resolve().parents)
    pending = _entries(root)
    while pending:
        path = pending.pop()
        status = _stat(path)
        if stat.S_ISDIR(status.st_mode):
            real = path.resolve()
            if real in above:
                raise _error(path, "this link leads to a folder above the one given", "Remove it.")
            if real not in entered:
                entered.add(real)
                pending += _entries(path)
        elif path.suffix.lower() in _EXTENSIONS:
            if not stat.S_ISREG(status.st_mode):
                raise _error(path, "not a regular file", "Name a pipe directly, with its own -f.")
            yield path, status


def _entries(folder: Path) -> list[Path]:
    """What a folder holds that is not hidden, last name first."""
    try:
        names = sorted((entry.name for entry in folder.iterdir()), reverse=True)
    except OSError as error:
        raise _unreadable(folder, error) from None
    _refuse_unbuilt(folder, names)
    return [folder / name for name in names if not name.startswith(".")]


def _refuse_unbuilt(folder: Path, names: list[str]) -> None:
    """The files of a kustomization or a chart are not the objects that it stands for."""
    for name in names:
        if name in _KUSTOMIZATIONS:
            what, command = "a kustomization", "kustomize build"
        elif name == "Chart.yaml":
            what, command = "a Helm chart", "helm template NAME"
        else:
            continue
        if stat.S_ISDIR(_stat(folder / name).st_mode):
            continue
        raise _error(
            folder / name,
            f"this is {what}, which flotil does not build",
            f"Run `{command} {printable(shlex.quote(str(folder)))} | flotil apply -f -`.",
        )


def _read(path: Path, status: os.stat_result) -> DataSource:
    name = printable(str(path))
    limits.check_size(status.st_size, name)
    try:
        with path.open("rb", buffering=0) as stream:
            if stat.S_ISREG(status.st_mode):
                return DataSource(read_bounded(stream.read, name), name)
            return read_stream(stream, name)
    except OSError as error:
        raise _unreadable(path, error) from None


def _stat(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except FileNotFoundError:
        if path.is_symlink():
            raise _error(path, "this link leads nowhere", "Repair or remove it.") from None
        raise _error(path, "no such file or folder", "Check the path.") from None
    except OSError as error:
        raise _unreadable(path, error) from None
    except ValueError:
        raise _error(path, "not a valid path") from None


def _unreadable(path: Path, error: OSError) -> InputError:
    return _error(path, f"cannot be read: {error.strerror}")


def _error(path: Path, problem: str, remedy: str = "") -> InputError:
    return InputError(f"{printable(str(path))}: {problem}", remedy=remedy)
