"""Read the releases that Helm keeps in a cluster's Secrets or ConfigMaps."""

import base64
import posixpath
import re
import zlib
from dataclasses import dataclass, field

import msgspec

from flotil.errors import InputError, Suggestion
from flotil.kube import CONFIG_MAPS, SECRETS, ApiError, Client, Resource
from flotil.manifests import Json, Manifest, Origin, dig, labels_of, read_manifests
from flotil.project.importers.source_folding import group_by
from flotil.sources.ciphertext import split_documents
from flotil.sources.helm.chart import MAX_BYTES

_SOURCE = re.compile(r"^# Source: (.*)", re.MULTILINE)


class _File(msgspec.Struct):
    name: str
    data: bytes | None = None


class StoredChart(msgspec.Struct):
    """Helm leaves out the subcharts, but merges their values into `values`."""

    metadata: Json
    lock: Json | None = None
    templates: list[_File] | None = None
    files: list[_File] | None = None
    values: Json | None = None
    schema: bytes | None = None

    @property
    def name(self) -> str:
        return str(self.metadata.get("name"))

    @property
    def version(self) -> str:
        return str(self.metadata.get("version"))


class _Hook(msgspec.Struct):
    manifest: str = ""


class _Payload(msgspec.Struct):
    chart: StoredChart
    config: Json | None = None
    manifest: str = ""
    hooks: list[_Hook] | None = None


@dataclass(frozen=True)
class ReleaseRecord:
    """The revision of a release that is to be imported."""

    resource: Resource
    object_name: str
    namespace: str
    name: str
    revision: int
    latest_status: str

    @property
    def origin(self) -> Origin:
        return Origin(f"{self.resource.kind}/{self.namespace}/{self.object_name}")


@dataclass(frozen=True)
class Release:
    record: ReleaseRecord
    chart: StoredChart = field(repr=False)
    values: Json = field(repr=False)
    objects: list[Manifest] = field(repr=False)
    """The origin of each is the template that it came from."""
    hooks: list[Manifest] = field(repr=False)


def chart_files(files: list[_File] | None) -> dict[str, bytes]:
    return {each.name: each.data or b"" for each in files or ()}


async def list_releases(client: Client, namespace: str) -> list[ReleaseRecord]:
    """Return the last deployed revision of each release, or else its last one."""
    records: list[ReleaseRecord] = []
    for resource in (SECRETS, CONFIG_MAPS):
        try:
            found = await client.list(resource, namespace, labels="owner=helm", metadata_only=True)
        except ApiError as error:
            if error.status == 403 and resource is CONFIG_MAPS and records:
                continue
            if error.status == 403 and not namespace:
                error.remedy = Suggestion("To read one namespace, pass -n.")
            raise
        metas = [item["metadata"] for item in found.items]
        metas = [each for each in metas if labels_of(each).get("version", "").isdecimal()]
        metas.sort(key=lambda each: -int(labels_of(each)["version"]))
        for same in group_by(metas, lambda each: (each["namespace"], labels_of(each).get("name"))):
            states = [labels_of(each).get("status", "") for each in same]
            meta = same[states.index("deployed") if "deployed" in states else 0]
            name, number = labels_of(meta).get("name"), int(labels_of(meta)["version"])
            if name and states[0] != "uninstalled":
                place = resource, meta["name"], meta["namespace"]
                records.append(ReleaseRecord(*place, name, number, states[0]))
    return sorted(records, key=lambda each: (each.namespace, each.name))


async def read_release(client: Client, record: ReleaseRecord) -> Release:
    """Raises InputError, which quotes nothing of it, if the record is damaged or gone."""
    stored = await client.get(record.resource, record.namespace, record.object_name)
    try:
        data = base64.b64decode(dig(stored, "data", "release"))
        data = base64.b64decode(data) if record.resource is SECRETS else data
        if data.startswith(b"\x1f\x8b"):
            data = zlib.decompressobj(wbits=31).decompress(data, MAX_BYTES)
        payload = msgspec.json.decode(data, type=_Payload)
        objects = _objects(payload.manifest)
        hooks = [each for hook in payload.hooks or () for each in _objects(hook.manifest)]
    except (TypeError, ValueError, RecursionError, zlib.error, msgspec.DecodeError, InputError):
        pass
    else:
        names = [*chart_files(payload.chart.templates), *chart_files(payload.chart.files)]
        if all(posixpath.normpath(f"/{name}") == f"/{name}" and name for name in names):
            return Release(record, payload.chart, payload.config or {}, objects, hooks)
    remedy = f"Check it with `helm get all {record.name} -n {record.namespace}`."
    raise InputError("The record of the release cannot be read.", remedy=remedy)


def _objects(text: str) -> list[Manifest]:
    objects, template = [], ""
    for document in split_documents(text):
        template = found[1] if (found := _SOURCE.search(document)) else template
        for each in read_manifests(document.encode(), template):
            objects.append(Manifest(each.body, Origin(template)))
    return objects
