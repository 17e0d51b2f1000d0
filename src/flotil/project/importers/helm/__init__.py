"""Import the Helm releases of clusters.

A chart is used only if it renders the objects that the release has. The user's own is tried first,
then the one that Helm stored. Objects that no chart gives are saved as they were rendered.
"""

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from flotil.errors import InputError, Suggestion
from flotil.kube import ApiError, Client, Config
from flotil.manifests import Json, Manifest, ObjectRef, dig, dump_yaml, kinds, labels_of
from flotil.manifests.parsed_document import FieldPath
from flotil.project.importers.fields import unreadable
from flotil.project.importers.helm.charts import ChartFinder, saved_chart
from flotil.project.importers.helm.storage import (
    Release,
    ReleaseRecord,
    list_releases,
    read_release,
)
from flotil.project.importers.model import (
    App,
    Finding,
    Imported,
    ImportedCluster,
    ImportRequest,
    NeededSecret,
    NewFile,
    Severity,
)
from flotil.project.importers.releases import (
    name_apps,
    retirement_steps,
    with_large_numbers_as_text,
)
from flotil.project.importers.rendering import render_source
from flotil.project.importers.secret_values import SecretFinder, has_secret_form, is_secret_object
from flotil.project.importers.source_folding import difference
from flotil.sources.helm.values import merge
from flotil.sources.loader import Loader
from flotil.sources.model import GeneratedRecord, ReleaseId, ReleaseState, RenderTarget
from flotil.sources.session import SourceContext
from flotil.util.derivation import scalars
from flotil.util.tasks import for_each
from flotil.util.text import join_first

_AT_ONCE = 8
_FIND_THE_CHART = (
    "To follow the chart's own source, run `helm repo add` or give its folder as PATH, and import "
    "again. For a registry, write its oci:// address as `chart`."
)


async def read(request: ImportRequest) -> Imported:
    request.refuse("helm", "environments", "repos")
    found, configs = Imported(name=request.namespace or ""), request.configs()
    async with contextlib.AsyncExitStack() as stack:
        context = SourceContext(request.access)
        stack.push_async_callback(context.close)
        loader = await stack.enter_async_context(Loader(request.access))
        charts, readers = ChartFinder(request.path, context), []
        for config in configs:
            client = await stack.enter_async_context(Client(config))
            found.clusters.append(cluster := ImportedCluster(config.name, config.name))
            records = await list_releases(client, request.namespace or "")
            readers += [_ReleaseReader(r, cluster, client, config, loader, charts) for r in records]
        if not readers:
            where = f"the namespace {request.namespace}" if request.namespace else "any namespace"
            raise InputError(
                f"{join_first([each.name for each in configs])}: no Helm release is in {where}",
                remedy=Suggestion("Name another cluster with --context."),
            )
        names = name_apps(each.key for each in readers)
        await for_each(readers, lambda each: each.read(names[each.key]), _AT_ONCE)
    remedy = "If a release was made from this chart, correct it and import again."
    found.findings += (unreadable(error, path, remedy) for path, error in charts.broken.items())
    for each in (reader.found for reader in readers):
        found.apps += each.apps
        found.findings += each.findings
        found.steps += each.steps
        found.secrets += each.secrets
    return found


@dataclass
class _ReleaseReader:
    record: ReleaseRecord
    cluster: ImportedCluster
    client: Client
    config: Config
    loader: Loader
    charts: ChartFinder
    found: Imported = field(default_factory=Imported)
    app: str = ""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.cluster.name, self.record.namespace, self.record.name

    def _report(self, severity: Severity, setting: str, problem: str, remedy: str) -> None:
        about = self.app, severity, self.cluster.name
        self.found.findings.append(Finding(self.record.origin, setting, problem, remedy, *about))

    async def read(self, app: str) -> None:
        self.app, record = app, self.record
        try:
            release = await read_release(self.client, record)
            self._check_state(release)
        except InputError as error:
            self._report(Severity.SKIPPED, "", error.message, error.remedy)
            return
        bodies = [each.body for each in (*release.objects, *release.hooks)]
        sources = await self._sources(release)
        self.found.apps.append(
            App(
                name=app,
                cluster=self.cluster.name,
                spec={"namespace": record.namespace, "createNamespace": True, "sources": sources},
                origin=record.origin,
                rendered=bodies,
                literal_values=True,
            )
        )
        storage = record.resource.kind.lower()
        self.found.steps += retirement_steps("helm", self.cluster, app, *self.key[1:], storage)

    def _check_state(self, release: Release) -> None:
        status = self.record.latest_status
        if any(
            "helm.toolkit.fluxcd.io/name" in labels_of(m.body["metadata"]) for m in release.objects
        ):
            raise InputError("Flux manages this release.", remedy="Run `flotil import flux`.")
        if status not in ("deployed", "failed", "superseded"):
            remedy = "Wait for Helm, or run `helm rollback`. Then import again."
            raise InputError("Helm has not finished its last operation.", remedy=remedy)
        if not release.objects:
            raise InputError("The release has no objects.", remedy="Leave it to Helm.")
        if status == "failed":
            problem = f"Its last operation failed. Revision {self.record.revision} was imported."
            remedy = "Read the diff, since the cluster may have parts of another revision."
            self._report(Severity.PARTIAL, "status", problem, remedy)

    async def _candidates(self, release: Release) -> AsyncIterator[Json]:
        """A release does not record whether a number came from a file or from `--set`."""
        async for helm in self._charts(release):
            yield helm
            if (values := with_large_numbers_as_text(helm["values"])) != helm["values"]:
                yield helm | {"values": values}

    async def _charts(self, release: Release) -> AsyncIterator[Json]:
        async for place, chart in self.charts.matches(release.chart):
            yield place | {"values": release.values}
            # After `helm upgrade --reuse-values`, an earlier version's defaults still apply.
            if kept := difference(release.chart.values or {}, chart.document("values.yaml")):
                yield place | {"values": merge(kept, release.values)}
        fetching = saved_chart(release, with_dependencies=True)
        alone = saved_chart(release, with_dependencies=False)
        for each in filter(None, [fetching, alone] if fetching != alone else [alone]):
            yield each

    async def _sources(self, release: Release) -> list[Json]:
        """Take the first chart that renders the release exactly, or else the nearest one."""
        tried = []
        async for helm in self._candidates(release):
            helm["releaseName"] = self.record.name
            with contextlib.suppress(InputError):
                rendered = await render_source(self.loader, {"helm": helm}, self._target())
                tried.append((helm, rendered, compared := _compare(release, rendered)))
                if not any(compared):
                    break
        if not tried:
            problem = "No chart was found that renders it, and the stored one cannot be used."
            return self._as_rendered(release, release.objects, problem)
        helm, rendered, (missing, differing) = min(tried, key=lambda x: len([*x[2][0], *x[2][1]]))
        if isinstance(helm["chart"], NewFile) and not missing:
            problem = "Its chart was not found, so the copy in the release was saved."
            self._report(Severity.NOTE, "chart", problem, _FIND_THE_CHART)
        if differing:
            problem = (
                f"The chart now renders {join_first(differing)} otherwise than the release has it, "
                "as after a post-renderer."
            )
            remedy = "Read the diff, since Pods may restart. Keep fields with `postRenderers`."
            self._report(Severity.PARTIAL, "manifest", problem, remedy)
        if await self._has_other_crds(rendered):
            helm["skipCRDs"] = True
            problem = "The cluster's CRDs are not the chart's. Helm never updates them."
            self._report(Severity.NOTE, "crds", problem, "To apply them, remove `skipCRDs`.")
        problem = "The chart lacks some objects, as when it had subcharts: Helm stores none."
        return [{"helm": helm}, *(self._as_rendered(release, missing, problem) if missing else ())]

    def _target(self) -> RenderTarget:
        async def state(_release: ReleaseId, _inputs: str) -> ReleaseState:
            return ReleaseState(self.record.revision, self.record.revision > 1)

        async def nothing_stored() -> list[GeneratedRecord]:
            return []  # As at the adoption, generated values then come from the live objects.

        return RenderTarget(
            bundle=self.app,
            namespace=self.record.namespace,
            cluster=self.cluster.name,
            client=self.client,
            config=self.config,
            release=state,
            generated=nothing_stored,
        )

    async def _has_other_crds(self, rendered: Sequence[Manifest]) -> bool:
        """Whether a CRD from crds/ is absent or differs, so that adopting would change it."""
        for each in rendered:
            if each.origin.from_crds and ObjectRef.of(each.body).group_kind == kinds.CRD:
                resource = (await self.client.discover()).find(*kinds.CRD)
                assert resource
                with contextlib.suppress(ApiError):
                    live = await self.client.get(resource, "", each.body["metadata"]["name"])
                    if _is_within(each.body.get("spec"), dig(live, "spec")):
                        continue
                return True
        return False

    def _as_rendered(self, release: Release, objects: Sequence[Manifest], why: str) -> list[Json]:
        """Save objects as the release has them. Those with a secret are read from a Secret."""
        finder = SecretFinder(rendered=[each.body for each in release.objects])
        words = finder.credentials | finder.texts(merge(release.chart.values or {}, release.values))

        def has_secret(body: Json) -> bool:
            texts = set(scalars(body))
            is_quoted = any(word in text for word in words if len(word) > 3 for text in texts)
            # A schema has keys such as `password`, and no values for them.
            is_named = body["kind"] != kinds.CRD[1] and bool(SecretFinder().paths(body))
            return (
                is_secret_object(body) or is_quoted or is_named or any(map(has_secret_form, texts))
            )

        hidden = [each.body for each in objects if has_secret(each.body)]
        sources: list[Json] = []
        if plain := [each.body for each in objects if each.body not in hidden]:
            sources.append({"path": NewFile("manifests.yaml", dump_yaml(plain).encode())})
        if hidden:
            name = f"{self.app}-flotil-manifests"
            sources.append({"secret": {"name": name}})
            self.found.secrets.append(
                NeededSecret(
                    cluster=self.cluster.name,
                    namespace=self.record.namespace,
                    name=name,
                    data={"manifests.yaml": dump_yaml(hidden)},
                    paths=tuple(str(ObjectRef.of(body)) for body in hidden),
                )
            )
        listed = join_first([str(ObjectRef.of(each.body)) for each in objects])
        problem = f"{why} These were saved as rendered, without hooks or values: {listed}."
        self._report(Severity.PARTIAL, "chart", problem, _FIND_THE_CHART)
        return sources


def _compare(release: Release, rendered: Sequence[Manifest]) -> tuple[list[Manifest], list[str]]:
    """Return the release's objects that a render lacks, and the names of those that differ."""

    def identity(body: Json) -> ObjectRef:
        ref = ObjectRef.of(body)
        return ref._replace(namespace=ref.namespace or release.record.namespace)

    now = {identity(each.body): each for each in rendered}
    missing, differing = [], []
    for each in release.objects:
        if (new := now.pop(identity(each.body), None)) is None:
            missing.append(each)
        elif not _is_equal(each.body, new.body, new.origin.generated):
            differing.append(str(ObjectRef.of(each.body)))
    added = (m for m in now.values() if not (m.origin.from_crds or _is_hook(m.body)))
    return missing, differing + [str(ObjectRef.of(each.body)) for each in added]


def _is_hook(body: Json) -> bool:
    return dig(body, "metadata", "annotations", "helm.sh/hook") is not None


def _is_equal(one: Any, other: Any, generated: Sequence[FieldPath]) -> bool:
    """Compare two objects, except at the paths whose values are new in each render."""
    if () in generated or one == other:
        return True
    if isinstance(one, list) and isinstance(other, list):
        one, other = dict(enumerate(one)), dict(enumerate(other))
    return (isinstance(one, dict) and isinstance(other, dict)) and all(
        _is_equal(one.get(key), other.get(key), [p[1:] for p in generated if p[0] == key])
        for key in one.keys() | other.keys()
    )


def _is_within(declared: Any, live: Any) -> bool:
    """Whether a live value is the declared one, with the server's defaults."""
    if isinstance(declared, dict) and isinstance(live, dict):
        return all(_is_within(item, live.get(key)) for key, item in declared.items())
    if isinstance(declared, list) and isinstance(live, list):
        return len(declared) == len(live) and all(map(_is_within, declared, live))
    return bool(declared == live or not (declared or live))
