"""The inputs that the loader accepts. No repr shows a manifest's content or a URL's login."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TypeAlias

from flotil.errors import InputError
from flotil.manifests import Manifest, limits
from flotil.sources.content import DataSource, SourceTree, printable
from flotil.spec.sources import SourceSpec

_NAME_ONE = "Name a file, a folder, or an http or https URL."


@dataclass(frozen=True)
class PathSource:
    """A file, or a folder read recursively in sorted order."""

    path: Path


@dataclass(frozen=True, repr=False)
class UrlSource:
    """One file, fetched over HTTP or HTTPS."""

    url: str

    @property
    def name(self) -> str:
        """The URL without the parts that may hold a credential."""
        scheme, _, rest = self.url.partition("://")
        host, path = re.split(r"(?=[/?#])|\Z", rest, maxsplit=1)
        _, colon, port = re.split(r"[\]@]", host)[-1].partition(":")
        if "@" in path and colon and not re.fullmatch("[0-9]+", port):
            # No port follows the colon, so this is a password with an unescaped /, ? or #.
            return f"{scheme}://..."
        return printable(f"{scheme}://{host.rpartition('@')[2]}{re.split('[?#]', path)[0]}")

    def __repr__(self) -> str:
        return f"UrlSource({self.name!r})"


@dataclass(frozen=True)
class ObjectSource:
    """Objects that are already read and checked."""

    manifests: tuple[Manifest, ...] = field(repr=False)


@dataclass(frozen=True, repr=False)
class SpecSource:
    """An entry of a Bundle's `sources`. Local paths start from `folder`."""

    spec: SourceSpec
    folder: Path
    tree: SourceTree | None = None
    """The fetched tree that holds the Bundle file. Local paths then start in that instead."""


@dataclass(frozen=True)
class DecryptedSource:
    """A source whose SOPS files are decrypted with the keys in a Secret."""

    source: "Source"
    secret: str


Source: TypeAlias = (
    PathSource | UrlSource | DataSource | ObjectSource | SpecSource | DecryptedSource
)


def source_for(argument: str | os.PathLike[str]) -> Source:
    """Turn the value of one `-f` flag into a source."""
    text = os.fspath(argument)
    if not text:
        # Path("") is the current folder, which an unset shell variable must not select.
        raise InputError("the path is empty", remedy=_NAME_ONE)
    # These may hold a credential, which a "no such file" error would print.
    if "\n" in text.strip():
        raise InputError("expected a path or a URL, and got several lines", remedy=_NAME_ONE)
    if url := re.match(r"\s*([A-Za-z][-+.A-Za-z0-9]+):(//?)", text):
        if url[1].lower() not in ("http", "https"):
            raise InputError(f"{url[1]}:// URLs are not supported", remedy=_NAME_ONE)
        if url[2] != "//":
            raise InputError(f"a URL must start with {url[1]}://", remedy="Pass it as a string.")
        return UrlSource(text.strip())
    return PathSource(Path(text))


def sources_of(declared: Iterable[SourceSpec], folder: Path) -> tuple[Source, ...]:
    return tuple(
        PathSource(folder / each.path)
        if each.path and each == SourceSpec(path=each.path) and not each.varies_by_cluster
        else SpecSource(each, folder)
        for each in declared
    )


def read_stream(stream: BinaryIO, name: str = "<stdin>") -> DataSource:
    """Read a pipe or file to its end. Empty input is refused, as it suggests a failed command."""
    try:
        data = read_bounded(stream.read, name)
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror or error}") from None
    if not data or data.isspace():
        raise InputError(
            f"{name}: empty, so there is nothing to read",
            remedy="Check that the command that wrote it succeeded. "
            "If it is meant to hold no objects, leave it out or put a comment in it.",
        )
    return DataSource(data, name)


def read_bounded(read: Callable[[int], bytes | None], name: str) -> bytes:
    """Read to the end, stopping as soon as the size limit is passed."""
    data = bytearray()
    while chunk := read(1 << 16):
        data += chunk
        limits.check_size(len(data), name)
        limits.reserve(name, 2 * len(data))
    if chunk is None:
        raise InputError(
            f"{name}: cannot be read to its end, because it is in non-blocking mode",
            remedy="Save the manifests to a file and name that.",
        )
    return bytes(data)
