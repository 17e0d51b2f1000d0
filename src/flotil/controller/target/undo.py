"""List the objects that a rollback of new content would change, before that content is applied.

The list is then there while a bad rollout is still waiting, for an operator who cannot reach the
cluster. It stays in the status, so it compares manifests only, and holds none of their values.
"""

from collections import Counter

from flotil.controller.bundle import holds
from flotil.controller.runtime.conditions import describe_error
from flotil.controller.target import stored
from flotil.controller.target.context import TargetContent, TargetContext
from flotil.engine import Inventory, RollbackError, has_hook_annotation, last_good, records_of
from flotil.manifests import Json, ObjectRef
from flotil.spec.plan_summary import PlannedChange, PlanSummary
from flotil.util.masking import Masker

_MAX_OBJECTS = 30


async def summarize(
    ctx: TargetContext, new: TargetContent, inventory: Inventory
) -> PlanSummary | None:
    """Return None if there is nothing to return to, and no summary if that has no pin."""
    pin, old = holds.last_good_pin(ctx.writer.status, new.digest), ctx.state.content
    if pin is None:
        history = records_of(inventory)
        # What a release without history applied is recorded by the run that changes it.
        is_older = inventory.entries and not any(each.wrote for each in history)
        has_earlier = is_older or ((good := last_good(history)) and good.stored)
        return PlanSummary(verb="apply") if has_earlier else None
    try:
        if not (old and old.digest == pin.content):
            old = await stored.read_pinned(ctx, pin, inventory)
    except RollbackError as error:
        return PlanSummary(verb="apply", errors=(describe_error(error)[:600],))
    now, then = _objects(new), _objects(old)
    changes = [("prune", ref) for ref in now if ref not in then]
    changes += [("update", ref) for ref in then if ref in now and now[ref] != then[ref]]
    changes += [("create", ref) for ref in then if ref not in now]
    counts = Counter(action for action, _ in changes)
    mask = Masker(new.rendered.secrets | old.rendered.secrets).mask
    return PlanSummary(
        verb="apply",
        summary=", ".join(f"{n} to {action}" for action, n in counts.items())
        or "no object differs",
        changes=tuple(
            PlannedChange(action=action, object=mask(str(ref)))
            for action, ref in changes[:_MAX_OBJECTS]
        ),
        omitted=max(len(changes) - _MAX_OBJECTS, 0),
    )


def _objects(content: TargetContent) -> dict[ObjectRef, Json]:
    bodies = (each.body for each in content.rendered.manifests)
    return {
        ObjectRef.of(each): each for each in bodies if not has_hook_annotation(each["metadata"])
    }
