"""Read a chart from a package or a folder into memory, and unpack its packed subcharts.

Helm is given these files and no others, so what is checked here is what it renders.
"""

import hashlib
import io
import json
import os
import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from flotil.errors import InputError
from flotil.manifests import Json, parse_documents
from flotil.manifests.limits import MIB, reserve
from flotil.sources.content import SourceTree, placeholder_at, printable
from flotil.sources.files import read_content, read_file
from flotil.sources.remote.archives import checked_tarinfo

MAX_BYTES = 100 * MIB
MAX_FILES = 20_000
MAX_NESTING = 10
_PACKED = re.compile(r"(?:charts/[^/]+/)*charts/[^/_.][^/]*\.tgz")
_SUBCHART = re.compile(r"(charts/[^/_.][^/]*/)Chart\.yaml")
# Helm leaves out only the first. The second would change the digest at every commit.
_ALWAYS_IGNORED = ("templates/.?*", "/.git")


@dataclass(frozen=True, eq=False)
class Chart:
    label: str
    """The chart's name in messages and origins."""
    files: Mapping[str, bytes] = field(repr=False)
    package_digest: str = ""
    """The digest of the package or artifact, as its repository lists it."""

    def document(self, path: str) -> Json:
        """Parse a YAML file that holds a map. A missing file gives an empty map."""
        name = printable(f"{self.label}/{path}")
        documents = parse_documents(self.files.get(path, b""), name)
        value: Any = documents[0][0] if documents else {}
        if not isinstance(value, dict):
            raise InputError(f"{name}: not a map of fields")
        return value

    @cached_property
    def metadata(self) -> Json:
        if "Chart.yaml" not in self.files:
            raise InputError(f"{self.label}: not a Helm chart: it has no Chart.yaml")
        return self.document("Chart.yaml")

    @property
    def name(self) -> str:
        return str(self.metadata.get("name", ""))

    @property
    def version(self) -> str:
        return str(self.metadata.get("version", ""))

    @cached_property
    def digest(self) -> str:
        """A digest of the names and content of the files."""
        whole = hashlib.sha256()
        for path, data in sorted(self.files.items()):
            whole.update(f"{path!a} {len(data)}\n".encode() + data)
        return f"sha256:{whole.hexdigest()}"

    def subcharts(self) -> dict[str, "Chart"]:
        """Return the subcharts, keyed by the prefix of their files."""
        prefixes = [found[1] for path in self.files if (found := _SUBCHART.fullmatch(path))]
        return {
            prefix: Chart(
                printable(f"{self.label}/{prefix[:-1]}"),
                {p.removeprefix(prefix): d for p, d in self.files.items() if p.startswith(prefix)},
            )
            for prefix in prefixes
        }

    def with_digest_in_version(self) -> "Chart":
        """Put the digest in the version's build metadata. Charts copy that into Pods' labels."""
        digest = (self.package_digest or self.digest).partition(":")[2][:12]
        line = f"version: {json.dumps(self.version.partition('+')[0] + '+' + digest)}".encode()
        # The other lines stay as written, since Helm reads `appVersion: 1.10` as text.
        text, found = re.subn(rb"(?m)^version:.*", lambda _: line, self.files["Chart.yaml"])
        if found != 1:
            raise InputError(f"{self.label}: digestInVersion needs a `version:` line in Chart.yaml")
        return replace(self, files={**self.files, "Chart.yaml": text})

    def pack(self) -> bytes:
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
            for path, data in sorted(self.files.items()):
                entry = tarfile.TarInfo(f"chart/{path}")
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
        return buffer.getvalue()


class FileCollector:
    """Collects one chart's files, and enforces the limits on their number and size."""

    def __init__(self, label: str) -> None:
        self.files: dict[str, bytes] = {}
        self._label = label
        self._count = self._size = self._inflated = 0

    def expect(self, size: int) -> None:
        """Count an entry against the limits. Call this before reading it."""
        self._count, self._size = self._count + 1, self._size + size
        reserve(self._label, self._size, "files")
        if self._count > MAX_FILES or self._size > MAX_BYTES:
            raise InputError(
                f"{self._label}: the chart has more than the limit of {MAX_FILES} files "
                f"or {MAX_BYTES // MIB} MiB",
                remedy="List what is not part of it in .helmignore.",
            )

    def add(self, path: str, data: bytes) -> None:
        if "\\" in path:
            # Helm would treat it as a separator, and so see different files than flotil does.
            raise InputError(f"{self._label}: the name {printable(path)} holds a backslash")
        if not _PACKED.fullmatch(path):
            self.files[path] = data
        elif path.count("charts/") > MAX_NESTING:
            raise InputError(f"{self._label}: subcharts are nested more than {MAX_NESTING} deep")
        else:
            self.unpack(data, f"{path.removesuffix('.tgz')}-packed/", f"{self._label}/{path}")

    def unpack(self, data: bytes, prefix: str, name: str) -> None:
        for path, content in self._entries(data, printable(name)):
            self.add(prefix + path, content)

    def _entries(self, data: bytes, name: str) -> Iterator[tuple[str, bytes]]:
        """Yield the files under a package's top folder. Nothing is written to disk."""
        try:
            inflater = zlib.decompressobj(wbits=31)
            plain = inflater.decompress(data, 2 * MAX_BYTES)
            # Padding counts too, or each of thousands of subcharts could inflate to the limit.
            self._inflated += len(plain)
            if inflater.unconsumed_tail or self._inflated > 2 * MAX_BYTES:
                self.expect(self._inflated)
            if not inflater.eof:
                raise EOFError
            entries = checked_tarinfo()
            with tarfile.open(fileobj=io.BytesIO(plain), mode="r:", tarinfo=entries) as archive:
                for entry in archive:
                    self.expect(entry.size)
                    if entry.isdir():
                        continue
                    parts = entry.name.replace("\\", "/").split("/")
                    file = archive.extractfile(entry) if entry.isfile() else None
                    if file is None or ".." in parts or not parts[0]:
                        raise InputError(
                            f"{name}: {printable(entry.name)} is not a plain file inside the chart"
                        )
                    if path := posixpath.normpath("/".join(parts)).partition("/")[2]:
                        yield path, file.read()
                # tarfile takes a damaged header for the end of the archive.
                if plain[archive.offset :].strip(b"\0"):
                    raise EOFError
        except (tarfile.TarError, EOFError, ValueError, RecursionError, zlib.error):
            raise InputError(f"{name}: not a packaged chart, or a damaged one") from None


def unpack(data: bytes, label: str) -> Chart:
    collector = FileCollector(label)
    collector.unpack(data, "", label)
    return Chart(label, collector.files, f"sha256:{hashlib.sha256(data).hexdigest()}")


def read_chart(path: Path, tree: SourceTree) -> Chart:
    """Read a package, or a folder as Helm does: following links and obeying .helmignore."""
    label = tree.name(path)
    if not path.is_dir():
        _refuse_placeholder(path, tree)
        if path.name == "Chart.yaml":
            raise InputError(f"{label}: not a packaged chart", remedy="Name the chart's folder.")
        return unpack(read_file(path, label), label)
    if not (path / "Chart.yaml").exists():
        raise InputError(f"{label}: not a Helm chart: it has no Chart.yaml")
    rules = list(_ALWAYS_IGNORED)
    if (listed := path / ".helmignore").exists():
        text = read_content(listed, tree.name(listed)).decode("utf-8-sig", "replace")
        rules += [line for line in map(str.strip, text.splitlines()) if line[:1] not in ("", "#")]
    collector = FileCollector(label)
    for relative, file in _walk(path, rules, tree, collector):
        collector.add(relative, read_content(file, tree.name(file)))
    return Chart(label, collector.files)


def _refuse_placeholder(path: Path, tree: SourceTree) -> None:
    """Say why a fetched source lacks a path, such as a submodule that could not be read."""
    if tree.confined and (found := placeholder_at(path)):
        raise tree.error(path, found.value, found.remedy)


def _walk(
    root: Path, rules: list[str], tree: SourceTree, collector: FileCollector
) -> Iterator[tuple[str, Path]]:
    pending: list[tuple[Path, frozenset[Path]]] = [(root, frozenset())]
    while pending:
        path, above = pending.pop()
        relative, is_folder = path.relative_to(root).as_posix(), os.path.isdir(path)  # noqa: PTH112
        if above and is_ignored(relative, is_folder, rules):
            continue
        is_file = os.path.isfile(path)  # noqa: PTH113
        collector.expect(path.stat().st_size if is_file else 0)
        if not is_folder:
            if not is_file:
                _refuse_placeholder(path, tree)
            if not is_file and os.path.exists(path):  # noqa: PTH110
                raise tree.error(path, "not a regular file")
            yield relative, path
        elif (real := path.resolve()) in above:
            raise tree.error(path, "this link leads to a folder above itself")
        else:
            try:
                pending += [(entry, above | {real}) for entry in path.iterdir()]
            except OSError as error:
                raise tree.error(path, f"cannot be read: {error.strerror}") from None


def is_ignored(path: str, is_folder: bool, rules: list[str]) -> bool:
    """Unlike in Git, `!` does not include a file again. It ignores all that does not match."""
    for rule in rules:
        pattern = rule.removeprefix("!")
        matches = (is_folder or not pattern.endswith("/")) and _matches(path, pattern.rstrip("/"))
        if matches != rule.startswith("!"):
            return True
    return False


def _matches(path: str, pattern: str) -> bool:
    names = path.split("/") if "/" in pattern else path.split("/")[-1:]
    patterns = pattern.removeprefix("/").replace("[^", "[!").split("/")
    return len(names) == len(patterns) and all(map(fnmatchcase, names, patterns))
