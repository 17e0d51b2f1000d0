"""Unpack fetched files into a folder, so that nothing in it leads outside.

Links are created last, so no file is written through one. An entry that cannot be unpacked safely
becomes a Placeholder, which is an error only for a source that reads it.
"""

import gzip
import io
import os
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from flotil.errors import InputError
from flotil.manifests.limits import MIB
from flotil.sources.content import Placeholder, printable

MAX_FILES = 100_000
MAX_BYTES = 512 * MIB
_MAX_HOPS = 40
_MAX_DEPTH = 100
_MAX_STEPS = 500_000
"""This limits the steps for all links together. One link alone can take 80,000."""
_MAX_HEADER = 64 * 1024
_MAX_ALL_HEADERS = 64 * 1024 * 1024
_MAX_GLOBAL_RECORDS = 16
_EXTENDED = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE)
_LONG_NAMES = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
_RECORD = re.compile(rb"([0-9]{1,9}) (?!GNU\.sparse)[^=]++=")
_LONG_NUMBER = re.compile(rb"(?<![0-9])[0-9]{256}")


def check_limits(files: int, size: int, name: str) -> None:
    if files > MAX_FILES:
        raise InputError(f"{name}: holds more than the limit of {MAX_FILES} files")
    if size > MAX_BYTES:
        raise InputError(f"{name}: unpacks to more than the limit of {MAX_BYTES // MIB} MiB")


class Unpacker:
    """Fills an empty folder. Call `finish` last."""

    def __init__(self, root: Path, name: str) -> None:
        self._root, self._name = root, name
        self._links: list[tuple[str, Path, str]] = []
        self._folders = {root}
        self._files = self._size = self._steps = 0

    def folder(self, entry: str) -> None:
        with self._new_entry(entry) as path:
            self._make(path)

    def file(self, entry: str, data: bytes) -> None:
        self.file_from(entry, io.BytesIO(data), len(data))

    def file_from(self, entry: str, source: IO[bytes], size: int) -> None:
        """Copy the next `size` bytes, without holding them all in memory."""
        self._size += size
        with self._new_entry(entry) as path:
            file = path.open("xb", buffering=0)
        with file:
            while size and (block := source.read(min(size, MIB))):
                size -= len(block)
                with self._translating_errors(entry):
                    while block:
                        block = block[file.write(block) :]

    def copy(self, entry: str, original: str) -> None:
        with self._new_entry(original) as path:
            source = path.open("rb")
        with source:
            self.file_from(entry, source, os.fstat(source.fileno()).st_size)

    def link(self, entry: str, target: str) -> None:
        with self._new_entry(entry) as path:
            self._links.append((entry, path, target))

    def finish(self) -> None:
        for entry, path, target in self._links:
            with self._translating_errors(entry):
                path.symlink_to(target)
        for entry, path, _ in self._links:
            with self._translating_errors(entry):
                if self._escapes(path):
                    path.unlink()
                    path.symlink_to(Placeholder.OUTSIDE.value)

    @contextmanager
    def _new_entry(self, entry: str) -> Iterator[Path]:
        parts = entry.split("/")
        if entry.startswith("/") or ".." in parts:
            raise InputError(f"{self._name}: the entry {printable(entry)} leads outside its folder")
        if len(parts) > _MAX_DEPTH:
            raise InputError(f"{self._name}: folders are nested more than {_MAX_DEPTH} deep")
        self._files += 1
        check_limits(max(self._files, len(self._folders)), self._size, self._name)
        with self._translating_errors(entry):
            path = self._root.joinpath(*parts)
            if path != self._root:
                self._make(path.parent)
            yield path

    def _make(self, folder: Path) -> None:
        if folder not in self._folders:
            self._make(folder.parent)
            folder.mkdir(exist_ok=True)
            self._folders.add(folder)

    @contextmanager
    def _translating_errors(self, entry: str) -> Iterator[None]:
        try:
            yield
        except FileExistsError:
            problem = "another entry has the same name"
        except (OSError, ValueError) as error:
            problem = getattr(error, "strerror", None) or "not a valid name"
        else:
            return
        raise InputError(f"{self._name}: cannot unpack {printable(entry[:300])}: {problem}")

    def _escapes(self, link: Path) -> bool:
        """Check each step, since a link that leaves and returns breaks once the tree is moved."""
        here, steps, hops = link.parent, [link.name], 0
        while steps:
            step = steps.pop()
            if step == "..":
                if here == self._root:
                    return True
                here = here.parent
            elif (here / step).is_symlink():
                target, hops = os.readlink(here / step), hops + 1  # noqa: PTH115
                if target.startswith("/") or hops > _MAX_HOPS:
                    return True
                steps += reversed(target.split("/"))
                self._steps += target.count("/") + 1
                if self._steps > _MAX_STEPS:
                    raise InputError(
                        f"{self._name}: its links take more than the limit of {_MAX_STEPS} steps"
                    )
            else:
                here /= step
        return False


class _BoundedGzip(gzip.GzipFile):
    """Limits the decompressed size, including the headers and padding that tarfile hides."""

    def __init__(self, data: bytes, name: str) -> None:
        super().__init__(fileobj=io.BytesIO(data))
        self._source, self._given, self._last_content = name, 0, 0

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if content := len(data.rstrip(b"\0")):
            self._last_content = self._given + content
        self._given += len(data)
        check_limits(0, self._given, self._source)
        return data

    def ends_at(self, offset: int) -> bool:
        """Check that the end-of-archive marker is at this offset, with nothing after it."""
        while self.read(1 << 16):
            pass
        return self._last_content <= offset <= self._given - tarfile.BLOCKSIZE


def extract(data: bytes, into: Path, name: str) -> None:
    """Unpack a .tar.gz whole into an empty folder."""
    unpacker = Unpacker(into, name)
    extract_with(unpacker, data, name)
    unpacker.finish()


def extract_with(unpacker: Unpacker, data: bytes, name: str) -> None:
    """Add the entries of a .tar.gz to a folder that is being filled."""
    try:
        stream = _BoundedGzip(data, name)
        entries = checked_tarinfo()
        with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16, tarinfo=entries) as archive:
            for member in archive:
                _add(unpacker, archive, member, name)
            # tarfile takes a damaged or missing header for the end of the archive.
            if not stream.ends_at(archive.offset):
                raise tarfile.ReadError
    except (tarfile.TarError, OSError, EOFError, ValueError, RecursionError, zlib.error):
        raise InputError(f"{name}: not a .tar.gz archive, or a damaged one") from None


def _add(unpacker: Unpacker, archive: tarfile.TarFile, member: tarfile.TarInfo, name: str) -> None:
    check_limits(0, member.size, name)
    if member.isdir():
        unpacker.folder(member.name)
    elif member.issym():
        unpacker.link(member.name, member.linkname)
    elif member.islnk():
        unpacker.copy(member.name, member.linkname)
    elif member.isfile() and (content := archive.extractfile(member)):
        unpacker.file_from(member.name, content, member.size)
    else:
        raise InputError(f"{name}: {printable(member.name)} is not a file, folder or link")


def checked_tarinfo() -> type[tarfile.TarInfo]:
    """Return a TarInfo class, for one archive, that raises ReadError on a dangerous header.

    Depending on Python's patch release, tarfile loops forever on a negative size, takes quadratic
    time on an extended header, and copies every global record into every entry.
    """
    total = 0

    class Entry(tarfile.TarInfo):
        # tarfile's source names this method as the one for subclasses to override.
        def _proc_member(self, archive: Any) -> Any:
            nonlocal total
            if self.size < 0 or self.type == tarfile.GNUTYPE_SPARSE:
                raise tarfile.ReadError
            if self.type in _EXTENDED + _LONG_NAMES:
                total += self.size
                if self.size > _MAX_HEADER or total > _MAX_ALL_HEADERS:
                    raise tarfile.ReadError
            if self.type in _EXTENDED:
                block = archive.fileobj.read(self.size + -self.size % tarfile.BLOCKSIZE)
                _check_records(block.rstrip(b"\0"))
                archive.fileobj = _Replay(archive, block)
            entry = super()._proc_member(archive)  # type: ignore[misc]
            if entry.size < 0 or len(archive.pax_headers) > _MAX_GLOBAL_RECORDS:
                raise tarfile.ReadError
            return entry

    return Entry


class _Replay:
    """Replaces an archive's file for one read, because a stream cannot seek back."""

    def __init__(self, archive: Any, block: bytes) -> None:
        self._archive, self._file, self._block = archive, archive.fileobj, block

    def read(self, size: int) -> bytes:
        self._archive.fileobj = self._file
        return self._block


def _check_records(data: bytes) -> None:
    """Each record must be `LENGTH KEY=VALUE` and a newline."""
    if _LONG_NUMBER.search(data):
        raise tarfile.ReadError
    start = 0
    while start < len(data):
        record = _RECORD.match(data, start)
        if record is None:
            raise tarfile.ReadError
        start += int(record[1])
        if start <= record.end() or data[start - 1 : start] != b"\n":
            raise tarfile.ReadError
