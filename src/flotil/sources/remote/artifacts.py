"""Resolve a reference in a registry to an artifact, for `oci` sources and charts alike."""

from collections.abc import Awaitable, Callable
from functools import partial

import msgspec

from flotil.sources.remote.cosign import Signature, fetch_signatures
from flotil.sources.remote.registry import RegistryClient
from flotil.sources.session import SourceContext


class Artifact(msgspec.Struct, frozen=True):
    """What a registry said about an artifact. Read it with `variants`, which checks the digests."""

    tag: str
    digest: str
    manifests: dict[str, bytes]
    signatures: tuple[Signature, ...]


async def resolve_artifact(
    registry: RegistryClient,
    choose: str | Callable[[], Awaitable[str]],
    context: SourceContext,
    *,
    signed: bool,
    pin: str | None,
    pin_of: Callable[[Artifact], str],
) -> Artifact:
    """Ask for a reference. If there is no `pin`, `pin_of` names the one that it resolved to.

    The registry is asked even for what is cached, to prove the right to read it.
    """

    async def ask() -> bytes:
        reference = choose if isinstance(choose, str) else await choose()
        shared = "oci", registry.key, reference, signed
        return await context.shared(registry.name, shared, partial(describe, reference), len)

    async def describe(reference: str) -> bytes:
        digest, manifests = await registry.manifests(reference)
        signatures = await fetch_signatures(registry, digest) if signed else ()
        return msgspec.json.encode(Artifact(reference, digest, manifests, signatures))

    decode = msgspec.json.Decoder(Artifact).decode
    key = "oci", registry.name, "signed" if signed else "", pin or ""
    resolves_to = None if pin else lambda answer: pin_of(decode(answer))
    return decode(await context.ask_host(key, ask, resolves_to=resolves_to))
