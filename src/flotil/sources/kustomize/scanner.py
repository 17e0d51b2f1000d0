"""Find what Kustomize would read, and refuse what a source may not.

Kustomize keeps each kustomization's files inside its folder, but follows bases anywhere, and
fetches any file that is named by a URL.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flotil.errors import InputError
from flotil.manifests import parse_documents
from flotil.sources.content import SourceTree, placeholder_at, printable
from flotil.sources.files import KUSTOMIZATIONS, read_file
from flotil.sources.kustomize.generators import PLUGINS, GeneratorInput, generator_inputs, is_inline
from flotil.sources.model import SourceAccess
from flotil.spec.kustomize import BuildSpec

_BASES = {"resources", "bases", "components"}
_PATHS = {"path", "paths", "files", "env", "envs", "crds", "configurations", "targetfilepath"}
_PATHS |= {"patchesstrategicmerge", "patches"}
_PATCHES = {"path", "paths", "patchesstrategicmerge"}
_OBJECT_FIELDS = _BASES | {"generators", "configmapgenerator", "secretgenerator", "helmcharts"}
_CHARTS = {"helmcharts", "helmchartinflationgenerator"}
FILE_FIELDS = _PATHS | _BASES | PLUGINS | {"valuesfile", "additionalvaluesfiles"}
_FREE_FORM = {"annotations", "commonannotations", "labels", "commonlabels", "pairs", "fieldspecs"}
_FREE_FORM |= {"valuesinline"}
REMOTE = re.compile(r"[a-z][-+.a-z0-9]*:|github\.com[/:]|[a-z][-a-z0-9]*@", re.IGNORECASE)
_URL = re.compile(r"(?:[^=\n]*=)?https?:", re.IGNORECASE)


@dataclass(frozen=True)
class KustomizeConfig:
    """A kustomization or a plugin's configuration. Its paths are relative to `folder`."""

    file: Path | None
    """It is None if the configuration is written inside a kustomization."""
    folder: Path
    data: bytes = field(repr=False)
    documents: list[Any] = field(repr=False)

    def paths(self) -> Iterator[Path]:
        """Yield all that could be a path in it, so that no field's meaning need be known."""
        for _, text in _fields(self.documents):
            for path in {text, text.rpartition("=")[2]} if "\0" not in text else ():
                yield Path(os.path.normpath(self.folder / path))


class Scanner:
    """Follows every base as Kustomize will, refuses what is not allowed, and notes the inputs."""

    def __init__(
        self,
        tree: SourceTree,
        access: SourceAccess,
        edited: Mapping[Path, bytes] | None = None,
        spec: BuildSpec | None = None,
    ) -> None:
        """`edited` replaces the content of kustomizations, which need not exist."""
        self.edited, self.spec = edited or {}, spec or BuildSpec()
        # A remote base can name others or redirect, so a list of allowed hosts cannot be enforced.
        self.offline = not access.local or access.hosts is not None or tree.signed
        self._tree, self._root = tree, tree.root.resolve()
        self.configs: list[KustomizeConfig] = []
        self.folders: list[Path] = []
        """The local bases and components, as they were named."""
        self.inputs: dict[Path, None] = {}
        """The local resources and patches."""
        self.generator_inputs: dict[GeneratorInput, None] = {}
        self.without_resources: list[str] = []
        """The kustomizations that can give no object, and do not say so with an empty list."""
        self.chart_homes: list[Path] = []
        """The folders in which `helmCharts` are looked for before they are pulled."""
        self.names_urls = False
        self.partial = False
        """Whether a remote base or file was skipped."""

    def check(self, top: Path) -> None:
        seen = set()
        pending: list[tuple[Path, Path | None]] = [(top, None)]
        while pending:
            named, owner = pending.pop()
            self.folders.append(named)
            if (folder := named.resolve(), owner) not in seen:
                seen.add((folder, owner))
                for file in (folder / name for name in KUSTOMIZATIONS):
                    if file in self.edited or os.path.lexists(file):
                        pending += self._kustomization(file, owner)

    def _kustomization(self, file: Path, owner: Path | None) -> Iterator[tuple[Path, Path | None]]:
        """Yield its bases. If its output configures plugins, `owner` is the folder using them."""
        name = self.name(file)
        data = self.edited.get(file) or read_file(file, name)
        documents = self._note_config(file, file.parent, data, name)
        if self.spec.enable_helm:
            self._note_charts(documents, file.parent, name)
        if not any(map(_can_give_objects, documents)):
            self.without_resources.append(name)
        for key, text in _fields(documents):
            if key in _CHARTS and not self.spec.enable_helm:
                raise no_charts(name)
            if key not in _BASES | PLUGINS:
                self._refuse_url(key, text, name)
            elif key in PLUGINS and is_inline(text):
                self._plugin(None, text.encode(errors="replace"), file.parent, name)
                if "\n" not in text:
                    self._local(text, file.parent, name)
            elif path := self._local(text, file.parent, name):
                if os.path.isdir(path):  # noqa: PTH112
                    if key in PLUGINS and self.offline:
                        # The folder's output would be the configuration, which cannot be checked
                        # first.
                        raise InputError(f"{name}: {key} must be files here, not folders")
                    yield path, file.parent if key in PLUGINS else owner
                elif folder := file.parent if key in PLUGINS else owner:
                    self._plugin(path, read_file(path, self.name(path)), folder, self.name(path))

    def _note_charts(self, documents: list[Any], folder: Path, name: str) -> None:
        if self.offline:
            raise InputError(
                f"{name}: build.enableHelm is not allowed here, as Helm would fetch unchecked",
                remedy="Make the chart a helm source of the Bundle, with postRenderers.",
            )
        homes = [text for key, text in _fields(documents) if key == "charthome"] or ["charts"]
        self.chart_homes += filter(None, (self._local(each, folder, name) for each in homes))

    def _local(self, text: str, folder: Path, name: str) -> Path | None:
        """Locate a base or resource. Return None if it is remote and that is allowed."""
        if REMOTE.match(text):
            if self.offline:
                raise _no_remotes(name)
            self.partial = True
            if "file:" not in text.lower():
                return None
        path = Path(os.path.normpath(folder / text))
        inside = "\0" not in text and self._is_inside(path)
        if self._tree.confined and (REMOTE.match(text) or text.startswith("/") or not inside):
            raise InputError(f"{name}: the path {printable(text)} leaves the source")
        self._refuse_placeholder(path)
        return path

    def _refuse_placeholder(self, path: Path) -> None:
        """Say why a file was not fetched. Kustomize would only say that it does not exist."""
        if self._tree.confined and self._is_inside(path) and (found := placeholder_at(path)):
            raise self._tree.error(path, found.value, found.remedy)

    def _plugin(self, file: Path | None, data: bytes, folder: Path, name: str) -> None:
        if self.offline and b"<<" in data.replace(b"\0", b""):
            # Kustomize reads these files with a parser that merges keys in another order.
            raise InputError(f"{name}: a plugin's configuration may not use << here")
        for key, text in _fields(self._note_config(file, folder, data, name)):
            self._refuse_url(key, text, name)

    def _note_config(self, file: Path | None, folder: Path, data: bytes, name: str) -> list[Any]:
        documents = [value for value, _ in parse_documents(data, name)]
        self.configs.append(KustomizeConfig(file, folder, data, documents))
        for key, text in _fields(documents):
            path = Path(os.path.normpath(folder / text))
            if self._tree.confined and self.spec.enable_helm:
                self._check_helm_setting(key, text, path, name)
            if key in _PATHS:
                self._refuse_placeholder(Path(os.path.normpath(folder / text.rpartition("=")[2])))
            if key in _BASES | _PATCHES and self.may_read(path):
                self.inputs[path] = None
        for each, _, _ in generator_inputs(documents, folder):
            self.partial |= each.is_secret and bool(_URL.match(each.written))
            if self.may_read(each.path):
                self.generator_inputs[each] = None
        return documents

    def _check_helm_setting(self, key: str, text: str, path: Path, name: str) -> None:
        """Helm could otherwise run a fetched source's plugins, or read a chart outside it."""
        leaves = key == "charthome" and (text.startswith("/") or not self._is_inside(path))
        if leaves or key == "confighome" or (key in ("name", "chartname") and ".." in text):
            raise InputError(f"{name}: a fetched source may not point Helm at {printable(text)}")

    def outside_files(self, config: KustomizeConfig) -> dict[str, Path]:
        """Return the files that it names outside its folder, by the text that names them."""
        found = {}
        for key, text in _fields(config.documents):
            if key in FILE_FIELDS:
                path = Path(os.path.normpath(config.folder / text.rpartition("=")[2]))
                if self.may_read(path) and not path.resolve().is_relative_to(config.folder):
                    found[text] = path
        return found

    def may_read(self, path: Path) -> bool:
        return os.path.isfile(path) and (not self._tree.confined or self._is_inside(path))  # noqa: PTH113

    def _is_inside(self, path: Path) -> bool:
        return "\0" not in str(path) and Path(os.path.realpath(path)).is_relative_to(self._root)

    def _refuse_url(self, key: str, text: str, name: str) -> None:
        if key in _PATHS and _URL.match(text):
            self.names_urls = True
            if self.offline:
                raise _no_remotes(name)

    def name(self, path: Path) -> str:
        if not self._tree.confined:
            return self._tree.name(path)
        return self._tree.name(self._tree.root / os.path.relpath(path, self._root))


def _can_give_objects(document: Any) -> bool:
    """A component counts, since it need only patch the objects of others."""
    return not isinstance(document, dict) or any(
        value == "Component" if key.casefold() == "kind" else value is not None
        for key, value in document.items()
        if key.casefold() in _OBJECT_FIELDS | {"kind"}
    )


def _fields(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each scalar with its key in lower case, since Kustomize ignores the case of keys."""
    if isinstance(value, dict):
        for inner, item in value.items():
            folded = inner.casefold()
            if folded in _CHARTS and item:
                yield folded, ""
            if folded not in _FREE_FORM:
                yield from _fields(item, folded)
    elif isinstance(value, list):
        for item in value:
            yield from _fields(item, key)
    elif isinstance(value, str):
        yield key, value
    elif value is not None and key in _BASES | PLUGINS:
        yield key, str(value).lower()


def _no_remotes(name: str) -> InputError:
    return InputError(
        f"{name}: remote bases and files are not allowed here",
        remedy="Copy it into the source, or make it a git or url source of the Bundle.",
    )


def no_charts(name: str) -> InputError:
    return InputError(
        f"{name}: helmCharts in a kustomization are not supported without enableHelm",
        remedy="Make the chart a helm source of the Bundle, or set `build.enableHelm: true`.",
    )
