"""Keep a chart's render on disk, so that an unchanged project starts no Helm process for it.

Only a render that depends on its input alone is kept, and none with a Secret, a secret value or a
variable, which may come from an export or from the command line. A password may still be among the
plain values, so a render is encrypted with its input: only who has those values can read it.
"""

import hashlib
import os
from contextlib import suppress

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from flotil._version import __version__
from flotil.manifests import Manifest, ObjectRef, kinds
from flotil.sources.helm.capabilities import Capabilities
from flotil.sources.helm.command import HelmInput, helm_version
from flotil.sources.helm.features import TemplateFeature
from flotil.sources.helm.nondeterminism import features_in_objects
from flotil.sources.helm.renderer import HelmOutput, render_once, render_shared
from flotil.sources.model import RenderTarget
from flotil.sources.session import SourceContext

_NONCE_BYTES = 12


async def render_or_recall(
    given: HelmInput, target: RenderTarget, context: SourceContext
) -> HelmOutput:
    """Do what `render_shared` does, with an earlier run's result if there is one."""
    if not context.access.keeps_renders or given.secrets or target.vars:
        return await render_shared(given, context)

    async def render() -> HelmOutput:
        cache, key = context.workspace.cache, await _key(given, context)
        key = key if context.access.local else context.cache_key(key)
        if kept := cache.recall(key):
            with suppress(InvalidTag, ValueError):  # A damaged entry is rendered again.
                data = _cipher_for(key).decrypt(kept[:_NONCE_BYTES], kept[_NONCE_BYTES:], None)
                manifests = msgspec.json.decode(data, type=list[Manifest])
                return HelmOutput(manifests, capabilities=given.capabilities)
        output = await render_once(given, context)
        if await _may_keep(given, output, context):
            nonce, data = os.urandom(_NONCE_BYTES), msgspec.json.encode(output.manifests)
            cache.remember(key, nonce + _cipher_for(key).encrypt(nonce, data, None))
            await context.once.in_thread("evict", cache.evict)
        return output

    return await context.once(("helm render", given), render)


def _cipher_for(key: tuple[str, ...]) -> AESGCM:
    """Derive the cipher from an entry's key, of which the cache stores only another hash."""
    return AESGCM(hashlib.sha256(b"cipher " + msgspec.json.encode(key)).digest())


async def _may_keep(given: HelmInput, output: HelmOutput, context: SourceContext) -> bool:
    refs = (ObjectRef.of(each.body) for each in output.manifests)
    if output.error or output.looked_up or any(ref.group_kind == kinds.SECRET for ref in refs):
        return False
    return TemplateFeature.RANDOM not in await features_in_objects(given, output, context)


async def _key(given: HelmInput, context: SourceContext) -> tuple[str, ...]:
    chart, served = given.chart, given.capabilities
    return (
        "encrypted helm render",
        __version__,
        await helm_version(chart.label, context),
        await context.once.in_thread(("helm apis", served), lambda: _describe(served)),
        chart.label,
        chart.digest,
        hashlib.sha256(given.values).hexdigest(),
        repr((given.release, given.namespace, given.revision, given.upgrade, given.skip_crds)),
        repr((given.skip_schema, given.tests)),
    )


def _describe(served: Capabilities) -> str:
    scopes = sorted((each.api_version, each.kind, each.namespaced) for each in served.resources)
    return repr((served.version, sorted(served.api_versions), scopes, sorted(served.broken)))
