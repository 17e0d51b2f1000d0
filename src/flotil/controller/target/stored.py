"""Pin on the hub what a member's history stores, and read back only what is pinned.

Others may be able to write a member's history, so it proves nothing by itself. Stored manifests
are pinned once they are found to equal content that this controller has rendered and made ready, or
once a rollback to them has been approved.
"""

from dataclasses import replace

from msgspec import structs

from flotil.controller.bundle.proposals import content_digest
from flotil.controller.bundle.resources import BundleResource
from flotil.controller.target.context import TargetContent, TargetContext
from flotil.engine import (
    Bundle,
    BundleId,
    HistoryRecord,
    Inventory,
    Rendered,
    RollbackError,
    Run,
    records_of,
)
from flotil.spec import BundleSpec
from flotil.spec.status import PinnedContent, TargetStatus


def pin_of(status: TargetStatus) -> PinnedContent | None:
    """Return the pin of the content that the cluster is to have."""
    return next((each for each in status.pinned if each.content == status.content), None)


def record_of(pin: PinnedContent, inventory: Inventory) -> HistoryRecord | None:
    return next((each for each in records_of(inventory) if each.digest == pin.stored), None)


async def read_pinned(
    ctx: TargetContext,
    pin: PinnedContent,
    inventory: Inventory,
    owner: BundleResource | None = None,
) -> TargetContent:
    """Read pinned manifests with the tenant's rights, or raise RollbackError.

    `owner` is another Bundle of the project, whose pin and inventory these are.
    """
    if (record := record_of(pin, inventory)) is None:
        message = f"the manifests of revision {pin.name} are no longer stored"
        raise RollbackError(ctx.member.name, message)
    owner = owner or ctx.bundle
    rendered = await _read(ctx, owner, record, inventory)
    assert rendered.spec is not None
    spec = structs.replace(rendered.spec, deletion_policy=owner.spec.deletion_policy)
    return TargetContent(
        rollout_id=pin.rollout_id,
        bundle=_without_sources(owner, spec),
        rendered=replace(rendered, spec=spec),
        digest=pin.content,
        inputs="",
    )


async def read_unpinned(
    ctx: TargetContext, record: HistoryRecord, inventory: Inventory
) -> tuple[PinnedContent, TargetContent]:
    """Read manifests that no pin vouches for. They may be applied only with an approval."""
    change = ctx.writer.status.change
    pin = PinnedContent(
        content="",
        rollout_id=(change and change.previous) or "0-unpinned",
        record=record.number,
        stored=record.digest,
        name=record.revision,
        commit=record.commit,
    )
    content = await read_pinned(ctx, pin, inventory)
    key, spec = ctx.hub.installation.digest, content.bundle._spec
    digest = content_digest(key, ctx.target, spec, content.rendered)
    return structs.replace(pin, content=digest), replace(content, digest=digest)


async def as_rollback(
    run: Run, status: TargetStatus, rendered: Rendered, inventory: Inventory
) -> Rendered:
    """Return the pinned manifests that the cluster is going back to, marked as a rollback."""
    pin, wanted = pin_of(status), status.hold and status.hold.record
    found = [each.number for each in records_of(inventory) if pin and each.digest == pin.stored]
    if not (pin and found):
        raise RollbackError(run.cluster.name, "the manifests to return to are no longer stored")
    marked = await run.render_rollback(wanted if wanted in found else found[0], digest=pin.stored)
    return replace(marked, spec=rendered.spec or marked.spec)


async def pins_after(
    ctx: TargetContext, content: TargetContent, inventory: Inventory, rollout_id: str
) -> tuple[PinnedContent, ...]:
    """Return the target's pins, now that this content is ready at that revision."""
    records, pins = records_of(inventory), ctx.writer.status.pinned
    head = next((each for each in records if each.wrote and each.content), None)
    own = next((each for each in pins if each.content == content.digest), None)
    if head and head.stored and not (own and own.stored == head.digest):
        # Content that changed nothing on the cluster got no record, and takes over the last pin.
        is_pinned = bool(pins) and pins[0].stored == head.digest
        if is_pinned or await _is_stored(ctx, content, head, inventory):
            own = PinnedContent(
                content=content.digest,
                rollout_id=rollout_id,
                record=head.number,
                stored=head.digest,
            )
    kept = {each.digest for each in records}
    if own and own.stored in kept:
        name, commit = content.rendered.revision, own.commit or (head.commit if head else "")
        own = structs.replace(own, rollout_id=rollout_id, name=name, commit=commit, undone=False)
        others = (p for p in pins if p.content != own.content and p.stored != own.stored)
        pins = own, *others
    return tuple(each for each in pins if each.stored in kept)


async def _is_stored(
    ctx: TargetContext, content: TargetContent, record: HistoryRecord, inventory: Inventory
) -> bool:
    if ctx.state.unpinned == (content.digest, record.digest):
        return False
    try:
        found = await _read(ctx, ctx.bundle, record, inventory)
    except RollbackError as error:
        if error.retryable:
            raise
        return False
    assert found.spec is not None
    if content_digest(ctx.hub.installation.digest, ctx.target, found.spec, found) == content.digest:
        return True
    ctx.state.unpinned = content.digest, record.digest
    return False


async def _read(
    ctx: TargetContext, owner: BundleResource, record: HistoryRecord, inventory: Inventory
) -> Rendered:
    # The spec's other clusters are not needed for this, and may be unregistered by now.
    spec = structs.replace(owner.spec, readiness_checks=(), exports=(), objects=())
    place = BundleId(owner.key.name, inventory.namespace)
    async with ctx.run(_without_sources(owner, spec), other=place) as run:
        return await run.read_stored(record.number, digest=record.digest)


def _without_sources(owner: BundleResource, spec: BundleSpec) -> Bundle:
    return Bundle._build((), owner.key.name, None, None, structs.replace(spec, sources=()))
