"""Fetch a chart from an OCI registry."""

import re
from dataclasses import replace
from functools import partial

from flotil.errors import InputError
from flotil.sources.concurrency import run_in_thread
from flotil.sources.content import printable
from flotil.sources.helm.addresses import ChartAddress, check_version, choose_version
from flotil.sources.helm.chart import Chart, unpack
from flotil.sources.helm.provenance import verify_provenance
from flotil.sources.helm.semver import (
    VersionRange,
    exact_version,
    is_strict,
    parse_version,
)
from flotil.sources.helm.user_settings import (
    registry_logins,
)
from flotil.sources.remote.artifacts import resolve_artifact
from flotil.sources.remote.cached_files import cached_file
from flotil.sources.remote.cosign import verify_signatures
from flotil.sources.remote.oci_manifests import Layer, variants
from flotil.sources.remote.registry import RegistryClient
from flotil.sources.session import SourceContext

_CHART_LAYERS = ("application/vnd.cncf.helm.chart.content.v1.tar+gzip", "application/tar+gzip")


async def from_registry(address: ChartAddress, context: SourceContext) -> Chart:
    url = "/".join(filter(None, (address.url.rstrip("/"), address.name)))
    digest = ""
    if named := re.fullmatch(r"(oci://[^/@]+/.*)@([^/]*)", url):  # Any other @ ends a login.
        url, digest = named[1], named[2]
    version, label = address.version, address.label
    if tagged := re.fullmatch(r"(oci://[^/]+/[^:]+):([^/]+)", url):
        if version not in (None, tagged[2]):
            raise InputError(f"{label}: has a tag, and another version too", remedy="Remove one.")
        url, version = tagged[1], tagged[2]
    registry = RegistryClient(
        url,
        context.access,
        address.credentials,
        insecure=address.insecure,
        logins=registry_logins(context),
    )
    # A tag cannot hold a plus, so Helm pushes it as an underscore.
    tag = (version or "").replace("+", "_")
    is_exact = is_strict(tag.replace("_", "+").removeprefix("v"))

    async def choose() -> str:
        key = "oci tags", registry.key
        listed = await context.shared(label, key, registry.tags, lambda found: 64 * len(found))
        tags = [each.replace("_", "+") for each in listed]
        if version in tags and parse_version(version):
            return tag
        # Helm takes only tags with three numbers and no `v`, so that a build number is no version.
        # Where it would find none at all, those with a `v` count.
        versions = [each for each in tags if is_strict(each)]
        versions = versions or [each for each in tags if is_strict(each.removeprefix("v"))]
        if tags and not versions:
            raise InputError(f"{label}: no tag is a version", remedy="Add :TAG to the address.")
        return choose_version(VersionRange(version, label), versions, label).replace("+", "_")

    artifact = await resolve_artifact(
        registry,
        digest or (tag if tagged or is_exact else choose),
        context,
        signed=address.keys is not None,
        pin=digest or exact_version(tag.replace("_", "+")),
        pin_of=lambda found: exact_version(found.tag.replace("_", "+")),
    )
    digest_used = digest or artifact.digest
    layer, provenance = _chart_layers(variants(digest_used, artifact.manifests, label), label)

    async def read(layer: Layer) -> bytes:
        download = partial(registry.blob, layer)
        return await cached_file(context, registry.name, layer.digest, download, registry.key)

    data = await read(layer)
    chart = await run_in_thread(lambda: unpack(data, printable(url)))
    if keys := address.keys:
        kinds = {kind for kind, _ in keys.of(label, "cosign", "OpenPGP")}
        try:
            await verify_signatures(digest_used, artifact.signatures, keys, label, context)
        except InputError:
            if not ("OpenPGP" in kinds and (provenance or "cosign" not in kinds)):
                raise
            signed = await read(provenance) if provenance else b""
            await verify_provenance(chart, data, signed, keys, context)
        # No signature covers the tag, which could have been moved to another signed version.
        if promised := exact_version(artifact.tag.replace("_", "+")):
            check_version(chart, VersionRange(promised, label))
    if digest and version and not VersionRange(version, label).allows(chart.version):
        raise InputError(f"{label}: the digest is of version {printable(chart.version)}")
    return replace(chart, package_digest=digest_used)


def _chart_layers(found: list[tuple[Layer, ...]], label: str) -> tuple[Layer, Layer | None]:
    """Return the package and its provenance. An index may hold images beside the chart."""
    charts = {
        layer: next((each for each in layers if each.is_provenance), None)
        for layers in found
        for layer in layers
        if layer.media_type in _CHART_LAYERS
    }
    if not charts:
        raise InputError(f"{label}: this artifact is not a Helm chart", remedy="Use an oci source.")
    if len(charts) > 1:
        raise InputError(
            f"{label}: this artifact holds {len(charts)} charts",
            remedy="Add the digest of one to the address, after an @.",
        )
    return charts.popitem()
