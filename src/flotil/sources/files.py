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
from flotil.sources.kinds import DataSource, printable, read_stream

_EXTENSIONS = (".yaml", ".yml", ".json")
_KUSTOMIZATIONS = ("kustomization.yaml", "kustomization.yml", "Kustomization")


def read_path(path: Path, already_read: set[str]) -> Iterator[DataSource]:
    """The content of a file, or of each manifest file under a folder.

    Files are known by their real paths, which are added to `already_read`, and are read once.
    Inode numbers would not do: some network and FUSE file systems repeat them.
    """
    status = _stat(path)
    real = os.path.realpath(path)
    if stat.S_ISDIR(status.st_mode):
        files = list(_walk(path, real))
        if not files:
            raise _error(path, "this folder has no .yaml, .yml or .json files", "Check the path.")
    else:
        _refuse_unbuilt(path.parent, [path.name])
        files = [(path, real, status)]
    for file, real, status in files:
        if real not in already_read:
            already_read.add(real)
            yield _read(file, status)


def read_file(path: Path) -> bytes:
    """One file that is not a manifest, under the same limits and errors."""
    return _read(path, _stat(path)).data


def _walk(root: Path, real_root: str) -> Iterator[tuple[Path, str, os.stat_result]]:
    """Follow links, but enter each folder once, which also ends loops."""
    entered = {real_root}
    above = {str(parent) for parent in Path(real_root).parents}
    pending = _entries(root, real_root)
    while pending:
        path, real = pending.pop()
        status = _stat(path)
        if stat.S_ISDIR(status.st_mode):
            if real in above:
                raise _error(path, "this link leads to a folder above the one given", "Remove it.")
            if real not in entered:
                entered.add(real)
                pending += _entries(path, real)
        elif path.name.lower().endswith(_EXTENSIONS):
            if not stat.S_ISREG(status.st_mode):
                raise _error(path, "not a regular file", "Name a pipe directly, with its own -f.")
            yield path, real, status


def _entries(folder: Path, real_folder: str) -> list[tuple[Path, str]]:
    """What a folder holds that is not hidden, with real paths, last name first."""
    try:
        with os.scandir(folder) as entries:
            is_link = {e.name: e.is_symlink() for e in entries if not e.name.startswith(".")}
    except OSError as error:
        raise _unreadable(folder, error) from None
    names = sorted(is_link, reverse=True)
    _refuse_unbuilt(folder, names)
    base = real_folder.rstrip(os.sep) + os.sep
    return [
        (folder / name, os.path.realpath(base + name) if is_link[name] else base + name)
        for name in names
    ]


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
