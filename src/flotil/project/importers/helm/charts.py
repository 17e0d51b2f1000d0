"""Find the chart that a release was made from, since the release does not say where it is."""

import os
import re
from collections.abc import AsyncIterator
from functools import cached_property
from pathlib import Path

from flotil.errors import InputError
from flotil.manifests import Json, dig, dump_yaml, maps, parse_documents
from flotil.project.importers.helm.storage import Release, StoredChart, chart_files
from flotil.project.importers.model import NewFile
from flotil.project.importers.secret_values import SecretFinder, split_values
from flotil.project.layout import to_name
from flotil.sources import programs
from flotil.sources.content import LOCAL_TREE
from flotil.sources.files import read_file
from flotil.sources.helm.addresses import ChartAddress
from flotil.sources.helm.chart import Chart, read_chart
from flotil.sources.helm.repositories import fetch
from flotil.sources.helm.user_settings import configured_repository
from flotil.sources.helm.values import merge
from flotil.sources.session import SourceContext

_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_PRIVATE_KEY = re.compile(rb"PRIVATE KEY(?: BLOCK)?-----\s+[A-Za-z0-9+/]{40}")


class ChartFinder:
    """Looks in a folder, and in the repositories that the user has added to Helm."""

    def __init__(self, folder: Path | None, context: SourceContext) -> None:
        self._folder, self._context = folder, context
        self._unreachable: set[str] = set()
        self.broken: dict[Path, InputError] = {}
        """The charts under the folder that were passed over, since they cannot be read."""

    async def matches(self, stored: StoredChart) -> AsyncIterator[tuple[Json, Chart]]:
        """Yield each chart that has the stored templates, with the fields that name it."""
        for path in self._local.get(stored.name, ()):
            try:
                chart = read_chart(path, LOCAL_TREE)
            except InputError as error:
                self.broken[path] = error
                continue
            if _is_same(chart, stored):
                yield {"chart": path}, chart
        for alias in await self._context.once("helm repositories", self._aliases):
            entry = configured_repository(self._context, alias=alias)
            if entry is None or alias in self._unreachable:
                continue
            address = ChartAddress(entry.url, stored.name, stored.version, entry.credentials)
            try:
                chart = await fetch(address, self._context)
            except InputError as error:
                self._unreachable |= {alias} if error.retryable else set()
                continue
            if _is_same(chart, stored):
                # An address with a login or a query stays in Helm's own settings.
                place = {"chart": stored.name, "repo": entry.url}
                if re.search("[@?]", entry.url):
                    place = {"chart": f"{alias}/{stored.name}"}
                yield place | {"version": stored.version}, chart

    async def _aliases(self) -> list[str]:
        argv, env = ["helm", "repo", "list", "--output=json"], self._context.environment()
        done = await programs.run(argv, name="an import from Helm", env=env)
        listed = parse_documents(done.stdout, "helm repo list")  # Helm 3 fails if there is none.
        return [str(entry.get("name")) for value, _ in listed for entry in maps(value)]

    @cached_property
    def _local(self) -> dict[str, list[Path]]:
        """The charts and packages under the folder, by their names."""
        paths = [self._folder] if self._folder and self._folder.is_file() else []
        for parent, folders, files in os.walk(self._folder) if self._folder else ():
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            paths += [Path(parent)] * ("Chart.yaml" in files)
            paths += [Path(parent, name) for name in sorted(files) if name.endswith(".tgz")]
        found: dict[str, list[Path]] = {}
        for path in paths:
            try:
                file, name = path / "Chart.yaml", None
                for value, _ in (
                    parse_documents(read_file(file), str(file)) if path.is_dir() else ()
                ):
                    name = name or dig(value, "name")
                found.setdefault(str(name or read_chart(path, LOCAL_TREE).name), []).append(path)
            except InputError as error:
                # Any other package may be an archive of something else.
                self.broken |= {path: error} if path.is_dir() or path == self._folder else {}
        return found


def _is_same(chart: Chart, stored: StoredChart) -> bool:
    def trimmed(files: dict[str, bytes]) -> dict[str, bytes]:
        return {name: data.removeprefix(b"\xef\xbb\xbf") for name, data in files.items()}

    templates = {name: data for name, data in chart.files.items() if name.startswith("templates/")}
    same_templates = trimmed(templates) == trimmed(chart_files(stored.templates))
    return chart.version == stored.version and same_templates


def saved_chart(release: Release, *, with_dependencies: bool) -> Json | None:
    """Rebuild the stored chart without its secrets, which move from its defaults to the values.

    Return the fields of a `helm` source, or None if a template itself holds a secret.
    """
    stored = release.chart
    finder = SecretFinder(rendered=[each.body for each in (*release.objects, *release.hooks)])
    words = [text.encode(errors="replace") for text in finder.credentials]

    def is_secret(data: bytes) -> bool:
        return any(word in data for word in words) or bool(_PRIVATE_KEY.search(data))

    templates = chart_files(stored.templates)
    templates.pop("templates/NOTES.txt", None)
    if any(map(is_secret, templates.values())):
        return None
    # A file that no template reads may be a values file with any password, so it is left out.
    reads_files = any(b".Files" in data for data in templates.values())
    files = {
        name: data
        for name, data in chart_files(stored.files).items()
        if (name.startswith("crds/") or (reads_files and not _is_unread(name, templates)))
        and not is_secret(data)
    }
    defaults = stored.values or {}
    paths = finder.paths(defaults)
    _, secret = split_values(defaults, paths)
    metadata = {key: item for key, item in stored.metadata.items() if key != "dependencies"}
    if with_dependencies and (dependencies := _remote_dependencies(stored)):
        metadata["dependencies"] = dependencies
    files |= templates | {
        "Chart.yaml": _LOGIN.sub("", dump_yaml([metadata])).encode(),
        "values.yaml": dump_yaml([merge(defaults, _emptied(secret))]).encode(),
    }
    if stored.schema and not is_secret(stored.schema):
        files["values.schema.json"] = stored.schema
    name = f"{to_name(stored.name) or 'chart'}-{re.sub(r'[^-.0-9A-Za-z]', '_', stored.version)}"
    return {"chart": NewFile(name, files), "values": merge(secret, release.values)}


def _is_unread(name: str, templates: dict[str, bytes]) -> bool:
    """Whether it is a file beside Chart.yaml, or for tests, that no template names."""
    is_aside = "/" not in name or name.startswith(("ci/", "tests/"))
    return is_aside and not any(name.encode() in data for data in templates.values())


def _emptied(values: Json) -> Json:
    return {
        key: _emptied(item) if isinstance(item, dict) else [] if isinstance(item, list) else ""
        for key, item in values.items()
    }


def _remote_dependencies(stored: StoredChart) -> list[Json]:
    """Return the dependencies that can be fetched, at the versions that were used."""
    found = []
    for each in maps(stored.metadata, "dependencies"):
        if re.match(r"https?://|oci://|@|alias:", str(each.get("repository"))):
            locked = maps(stored.lock, "dependencies")
            locked = [entry for entry in locked if entry.get("repository") == each["repository"]]
            # Helm stores an aliased dependency under its alias, and only the lock has its name.
            others = {d.get("name") for d in maps(stored.metadata, "dependencies") if d is not each}
            named = [entry for entry in locked if entry.get("name") == each.get("name")]
            named = named or [entry for entry in locked if entry.get("name") not in others]
            pin = {key: named[0].get(key) for key in ("name", "version")} if named else {}
            found.append({key: item for key, item in each.items() if key != "enabled"} | pin)
    return found
