"""The kinds of source. No repr shows a manifest's content or a URL's credentials."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TypeAlias

from flotil.errors import InputError
from flotil.manifests import Manifest, limits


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
        if "@" in path and re.search(r":(?![0-9]+\Z)[^\]@]*\Z", host):
            # No port follows the colon, so this is a password with an unescaped /, ? or #.
            return f"{scheme}://..."
        return printable(f"{scheme}://{host.rpartition('@')[2]}{re.split('[?#]', path)[0]}")

    def __repr__(self) -> str:
        return f"UrlSource({self.name!r})"


@dataclass(frozen=True)
class DataSource:
    """YAML or JSON that is already in memory."""

    data: bytes = field(repr=False)
    name: str


@dataclass(frozen=True)
class ObjectSource:
    """Objects that are already read and checked."""

    manifests: tuple[Manifest, ...] = field(repr=False)


Source: TypeAlias = PathSource | UrlSource | DataSource | ObjectSource


def source_for(argument: str | os.PathLike[str]) -> Source:
    """What one `-f` value means. Only a string can be a URL."""
    if argument == "":
        # Path("") is the current folder, which an unset shell variable must not select.
        raise InputError("the path is empty", remedy="Name a file, a folder or a URL.")
    if isinstance(argument, str) and (url := re.match(r"([A-Za-z][-+.\w]+)://", argument)):
        if url[1].lower() not in ("http", "https"):
            raise InputError(
                f"{url[1]}:// URLs are not supported",
                remedy="Name a file, a folder, or an http or https URL.",
            )
        return UrlSource(argument)
    return PathSource(Path(argument))


def read_stream(stream: BinaryIO, name: str = "<stdin>") -> DataSource:
    """Read a stream to its end, stopping as soon as it passes the size limit."""
    data = bytearray()
    try:
        while chunk := stream.read(limits.MIB):
            data += chunk
            limits.check_size(len(data), name)
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror or error}") from None
    if chunk is None:
        raise InputError(
            f"{name}: cannot be read to its end, because it is in non-blocking mode",
            remedy="Save the manifests to a file and name that.",
        )
    return DataSource(bytes(data), name)


def printable(name: str) -> str:
    """A source's name with anything that a terminal would act on, or JSON refuse, escaped."""
    return re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], name)
