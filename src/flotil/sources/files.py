"""Read manifest files from a path.

Only hidden entries and files with other extensions are skipped. Anything else that cannot be
read is an error, since the objects in it would otherwise be pruned.
"""

import os
import shlex
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from flotil.errors import Suggestion
from flotil.manifests import limits
from flotil.sources.content import (
    LOCAL_TREE,
    DataSource,
    Placeholder,
    SourceTree,
    placeholder_at,
    printable,
)
from flotil.sources.inputs import read_stream
from flotil.spec.globs import FileFilter

_EXTENSIONS = (".yaml", ".yml", ".json")
KUSTOMIZATIONS = ("kustomization.yaml", "kustomization.yml", "Kustomization")
_ALL = FileFilter()


def has_kustomization(folder: Path) -> bool:
    try:
        with os.scandir(folder) as entries:
            return any(e.name in KUSTOMIZATIONS and not e.is_dir() for e in entries)
    except (OSError, ValueError):
        return False


def read_path(
    path: Path, already_read: set[str], tree: SourceTree = LOCAL_TREE, chosen: FileFilter = _ALL
) -> Iterator[DataSource]:
    """Yield the content of a file, or of each manifest file under a folder.

    Each file is read once, and its real path is added to `already_read`. Inode numbers cannot be
    used for this, because some network and FUSE file systems repeat them.
    """
    status = _stat(path, tree)
    real = os.path.realpath(path)
    if stat.S_ISDIR(status.st_mode):
        files = list(_walk(path, real, tree, chosen))
        if not files:
            problem = "this folder has no .yaml, .yml or .json files"
            problem += " that include and exclude choose" if chosen else ""
            raise tree.error(path, problem, "Check the path.")
    elif chosen:
        raise tree.error(path, "not a folder", "Remove include and exclude.")
    else:
        _refuse_templates(path.parent, [path.name], tree)
        files = [(path, real, status)]
    for file, real, status in files:
        if real not in already_read:
            already_read.add(real)
            yield _read(file, status, tree)


def read_file(path: Path, name: str | None = None) -> bytes:
    """Read one file that is not a manifest, with the same limits and errors."""
    tree = SourceTree(path, name) if name else LOCAL_TREE
    return _read(path, _stat(path, tree), tree).data


def read_content(path: Path, name: str) -> bytes:
    """Read a file that may be blank, such as a chart's file or a values file."""
    with suppress(OSError, ValueError):
        if path.is_file() and (size := path.stat().st_size) <= limits.MAX_BYTES:
            limits.reserve(name, size)
            return path.read_bytes()
    return read_file(path, name)  # This raises the error that explains why.


def check_folder(path: Path, tree: SourceTree) -> None:
    if not stat.S_ISDIR(_stat(path, tree).st_mode):
        raise tree.error(path, "not a folder", "Name the folder that holds this file.")


def _walk(
    root: Path, real_root: str, tree: SourceTree, chosen: FileFilter
) -> Iterator[tuple[Path, str, os.stat_result]]:
    """Follow links, but enter each folder once, which also ends loops."""
    entered = {real_root}
    above = {str(parent) for parent in Path(real_root).parents}

    def is_chosen(path: Path) -> bool:
        if not chosen:
            return True
        relative = path.relative_to(root).as_posix()
        # What is neither a file nor a folder may stand for a folder that was not fetched.
        return chosen.takes(relative) if os.path.isfile(path) else chosen.enters(relative)  # noqa: PTH113

    pending = _entries(root, real_root, tree, is_chosen)
    while pending:
        path, real = pending.pop()
        is_manifest = path.name.lower().endswith(_EXTENSIONS)
        if tree.confined and not is_manifest and placeholder_at(path) is Placeholder.LFS:
            continue
        status = _stat(path, tree)
        if stat.S_ISDIR(status.st_mode):
            if real in above:
                problem = "this link leads to a folder above the one given"
                raise tree.error(path, problem, "Remove it.")
            if real not in entered:
                entered.add(real)
                pending += _entries(path, real, tree, is_chosen)
        elif is_manifest:
            if not stat.S_ISREG(status.st_mode):
                remedy = Suggestion("Name a pipe directly, with its own -f.")
                raise tree.error(path, "not a regular file", remedy)
            yield path, real, status


def _entries(
    folder: Path, real_folder: str, tree: SourceTree, is_chosen: Callable[[Path], bool]
) -> list[tuple[Path, str]]:
    """List the entries that are not hidden, with their real paths, in reverse order of name."""
    try:
        with os.scandir(folder) as entries:
            is_link = {e.name: e.is_symlink() for e in entries if not e.name.startswith(".")}
    except OSError as error:
        raise tree.error(folder, f"cannot be read: {error.strerror}") from None
    names = sorted((name for name in is_link if is_chosen(folder / name)), reverse=True)
    _refuse_templates(folder, names, tree)
    base = real_folder.rstrip(os.sep) + os.sep
    return [
        (folder / name, os.path.realpath(base + name) if is_link[name] else base + name)
        for name in names
    ]


def _refuse_templates(folder: Path, names: list[str], tree: SourceTree) -> None:
    """Refuse a kustomization or a chart, whose files are not the objects that it produces."""
    for name in names:
        if name not in (*KUSTOMIZATIONS, "Chart.yaml"):
            continue
        if stat.S_ISDIR(_stat(folder / name, tree).st_mode):
            continue
        where = printable(
            os.path.relpath(folder, tree.locate("")) if tree.confined else str(folder)
        )
        if name == "Chart.yaml":
            problem = "this is a Helm chart, not a folder of manifests"
            remedy = f"Name it in a Bundle file, as `helm: {{chart: {where}}}`."
        else:
            problem = "this is a kustomization, which is built only when its own folder is named"
            remedy = f"Use `path: {where}`." if tree.confined else f"Use `-f {shlex.quote(where)}`."
        raise tree.error(folder / name, problem, remedy)


def _read(path: Path, status: os.stat_result, tree: SourceTree) -> DataSource:
    name = tree.name(path)
    limits.check_size(status.st_size, name)
    try:
        with path.open("rb", buffering=0) as stream:
            return read_stream(stream, name)
    except OSError as error:
        raise tree.error(path, f"cannot be read: {error.strerror}") from None


def _stat(path: Path, tree: SourceTree) -> os.stat_result:
    try:
        return path.stat()
    except FileNotFoundError:
        if placeholder := placeholder_at(path):
            raise tree.error(path, placeholder.value, placeholder.remedy) from None
        if path.is_symlink():
            raise tree.error(path, "this link leads nowhere", "Repair or remove it.") from None
        raise tree.error(path, "no such file or folder", "Check the path.") from None
    except OSError as error:
        raise tree.error(path, f"cannot be read: {error.strerror}") from None
    except ValueError:
        raise tree.error(path, "not a valid path") from None
