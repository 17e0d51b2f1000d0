"""Render a chart once, against a cluster or an empty one, and read what Helm prints."""

import base64
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from flotil.errors import ClusterError, FlotilError, InputError
from flotil.kube import Client
from flotil.manifests import Manifest, ObjectRef
from flotil.sources.concurrency import run_in_thread
from flotil.sources.helm import output
from flotil.sources.helm.capabilities import Capabilities, discover_capabilities
from flotil.sources.helm.chart import Chart
from flotil.sources.helm.command import HelmInput, template
from flotil.sources.helm.errors import helm_error
from flotil.sources.helm.features import TemplateFeature, features_of
from flotil.sources.session import SourceContext

_MAX_ROUNDS = 5


@dataclass(frozen=True, eq=False)
class HelmOutput:
    manifests: list[Manifest] = field(default_factory=list, repr=False)
    error: FlotilError | None = None
    looked_up: bool = False
    capabilities: Capabilities = field(default_factory=Capabilities)
    """The cluster's capabilities, plus the kinds that the chart turned out to bring or need."""
    secrets: frozenset[str] = field(default=frozenset(), repr=False)
    """The values of Secrets that were looked up and are in the output."""
    warnings: tuple[str, ...] = ()
    unstable: tuple[str, ...] = ()
    """A line for each object with fields that differ in every render, whatever was applied."""
    random: output.FieldPaths = field(default_factory=dict)
    """The fields in which another render of the same input would differ."""

    @property
    def random_values(self) -> list[Any]:
        return [
            output.value_at(each.body, path)
            for each in self.manifests
            for path in self.random.get(output.key_of(each), ())
        ]


async def features_by_file(chart: Chart, context: SourceContext) -> dict[str, TemplateFeature]:
    def scan() -> dict[str, TemplateFeature]:
        found = {path: features_of(data) for path, data in chart.files.items()}
        # Helm checks the cluster's version against this.
        if chart.metadata.get("kubeVersion"):
            found["Chart.yaml"] |= TemplateFeature.VERSION
        return found

    return await context.once.in_thread(("helm uses", chart), scan)


async def with_capabilities(
    given: HelmInput, client: Client | None, definitions: Sequence[Manifest]
) -> HelmInput:
    """Add what the cluster serves, and will serve once the bundle's CRDs are applied."""
    found = await discover_capabilities(client) if client else Capabilities()
    given = replace(given, capabilities=found.with_definitions(definitions))
    if TemplateFeature.APIS in given.features:
        _refuse_broken_apis(given)
    return given


def _refuse_broken_apis(given: HelmInput) -> None:
    """An API that is down lists no kinds, so the objects that depend on one would be pruned."""
    for group, version in sorted(given.capabilities.broken):
        asked = re.compile(rb'["`]%s/[A-Z]\w*\\?["`]' % re.escape(f"{group}/{version}").encode())
        if any(map(asked.search, (given.values, *given.chart.files.values()))):
            raise ClusterError(
                f"{given.chart.label}: the chart asks for a kind of {group}/{version}, "
                "and that API does not answer",
                remedy="Repair or delete its APIService.",
                retryable=True,
            )


async def render_shared(given: HelmInput, context: SourceContext) -> HelmOutput:
    """Render against an empty cluster, once for each distinct input."""
    return await context.once(("helm render", given), lambda: render_once(given, context))


async def render_once(
    given: HelmInput,
    context: SourceContext,
    client: Client | None = None,
    as_applied: Sequence[Manifest] = (),
    as_absent: Collection[ObjectRef] = (),
) -> HelmOutput:
    """Run Helm. `lookup` finds the objects in `as_applied`, and misses those in `as_absent`."""
    chart, label, capabilities = given.chart, given.chart.label, given.capabilities
    crds: output.CrdCache = await context.pin(("helm definitions", chart), {})
    if not capabilities.version:
        done = await template(given, context)
        if done.status:
            return HelmOutput(error=helm_error(given, done.stderr))
        return await run_in_thread(lambda: _read(done.stdout, given, crds, set()))

    from flotil.sources.helm.api_proxy import ApiProxy  # aiohttp's server is slow to import

    if not given.skip_crds:
        own = await context.once.in_thread(("helm crds", chart), lambda: _crds(chart))
        capabilities = capabilities.with_definitions(own)
    for _ in range(_MAX_ROUNDS):
        server = ApiProxy(capabilities, client, as_applied, given.namespace, as_absent)
        done = await template(given, context, server)
        if done.status or server.failure:
            if server.failure:
                error = _lookup_error(label, server.failure)
            else:
                error = helm_error(given, done.stderr.replace(server.key, ""), server.secrets)
            render = HelmOutput(error=error)
            wider = capabilities.with_missing(done.stderr)
        else:
            render = await run_in_thread(lambda: _read(done.stdout, given, crds, server.secrets))  # noqa: B023
            wider = capabilities.with_definitions(m for m in render.manifests if m.origin.from_crds)
        if wider == capabilities:
            break
        capabilities = wider
    return replace(render, looked_up=server.looked_up, capabilities=capabilities)


def _crds(chart: Chart) -> list[Manifest]:
    return [
        manifest
        for path, data in chart.files.items()
        if path.startswith("crds/") and path.lower().endswith((".yaml", ".yml", ".json"))
        for manifest in output.read_output(data, f"{chart.label}/{path}", {})
    ]


def _read(
    stdout: bytes, given: HelmInput, crds: output.CrdCache, looked_up: set[str]
) -> HelmOutput:
    used = frozenset(
        value
        for value in looked_up
        if value and _may_appear(value.encode(errors="replace"), stdout)
    )
    manifests = output.read_output(stdout, given.chart.label, crds, tests=given.tests)
    return HelmOutput(manifests, secrets=used)


def _may_appear(value: bytes, text: bytes) -> bool:
    """A long value always counts, since it may appear indented, escaped or inside base64."""
    return len(value) >= 8 or value in text or base64.b64encode(value) in text


def _lookup_error(label: str, cause: FlotilError) -> FlotilError:
    kind = ClusterError if isinstance(cause, ClusterError) else InputError
    message = f"{label}: the chart cannot read the cluster: {cause.message}"
    return kind(message, remedy=cause.suggestions, retryable=cause.retryable)
