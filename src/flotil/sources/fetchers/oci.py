"""Fetch an `oci` source: resolve its tag to a digest, verify it, and unpack the artifact."""

from collections.abc import Awaitable, Callable
from functools import partial
from operator import attrgetter
from pathlib import Path

from flotil.errors import InputError
from flotil.sources.concurrency import run_in_thread
from flotil.sources.content import FetchedSource, SourceTree
from flotil.sources.model import SourceRevision
from flotil.sources.remote.archives import Unpacker, check_limits, extract_with
from flotil.sources.remote.artifacts import Artifact, resolve_artifact
from flotil.sources.remote.cached_files import cached_file
from flotil.sources.remote.cosign import verify_signatures
from flotil.sources.remote.digests import DIGEST
from flotil.sources.remote.keys import trusted_keys
from flotil.sources.remote.oci_manifests import Layer, variants
from flotil.sources.remote.registry import RegistryClient
from flotil.sources.session import SourceContext
from flotil.spec.sources import OciSpec


async def fetch(spec: OciSpec, context: SourceContext) -> FetchedSource:
    credentials, keys = await context.credentials(spec.secret_ref), await trusted_keys(context)
    name, tag = spec.url.rstrip("/"), spec.tag or "latest"
    source = f"{name}@{spec.digest[:19]}" if spec.digest else f"{name}:{tag}"
    pinned = spec.digest or context.pinned(source, DIGEST)
    reference, signed = pinned or tag, keys is not None

    async def resolve() -> tuple[RegistryClient, Artifact]:
        registry = RegistryClient(spec.url, context.access, credentials, insecure=spec.insecure)
        return registry, await resolve_artifact(
            registry, reference, context, signed=signed, pin=pinned, pin_of=attrgetter("digest")
        )

    key = "oci", name, reference, signed
    registry, artifact = await context.once((*key, spec.insecure, credentials), resolve)
    artifact = await context.pin(key, artifact)
    digest = pinned or artifact.digest

    async def unpack(folder: Path, read: Callable[[Layer], Awaitable[bytes]]) -> None:
        unpacker = Unpacker(folder, source)
        for layer in _layers(variants(digest, artifact.manifests, source), source):
            data = await read(layer)
            if layer.is_archive:
                await run_in_thread(partial(extract_with, unpacker, data, source))
            else:
                await run_in_thread(partial(unpacker.file, layer.title, data))
        await run_in_thread(unpacker.finish)

    async def verified() -> Path:
        assert keys
        await verify_signatures(digest, artifact.signatures, keys, source, context)
        # An unpacked tree cannot be checked against the digest, so only the layers are cached.
        fill = partial(
            unpack, read=lambda x: cached_file(context, name, x.digest, partial(registry.blob, x))
        )
        return await context.private_folder(("oci", name, digest), fill, registry.key)

    if keys:
        root = await context.once(("oci verified", name, digest, keys), verified)
    else:
        fill = partial(unpack, read=registry.blob)
        root = await context.cached(("oci", name, digest), fill, registry.key)
    return FetchedSource(SourceTree(root, name, spec.path or ""), (SourceRevision(source, digest),))


def _layers(found: list[tuple[Layer, ...]], name: str) -> list[Layer]:
    """Refuse to choose among manifests or layers, since the objects of the rest would be pruned."""
    if len(found) > 1:
        raise InputError(
            f"{name}: this is an index of {len(found)} different artifacts",
            remedy="Set digest to one of them.",
        )
    layers = [each for each in found[0] if not each.is_provenance]
    if not (layers and all(x.title or (len(layers) == 1 and x.is_archive) for x in layers)):
        kind = f"{len(layers)} layers" if len(layers) != 1 else "another kind"
        raise InputError(
            f"{name}: expected one .tar.gz layer or layers with file names, and found {kind}",
            remedy="Push it with `flux push artifact` or `oras push`.",
        )
    check_limits(len(layers), sum(each.size for each in layers), name)
    return layers
