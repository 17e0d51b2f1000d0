"""The part of a plan that a BundleTarget's status shows while it waits for an approval.

It comes from a masked plan, so it holds no secret value.
"""

from typing import Annotated, Literal

import msgspec

from flotil.spec.base import doc


class PlannedChange(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Describes what would happen to one object."""

    action: Annotated[str, doc("Names the action, such as create, update or delete.")]
    object: Annotated[str, doc("Names the object.")]
    details: Annotated[tuple[str, ...], doc("Gives the reason and the first changed fields.")] = ()


class PlanSummary(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Shows what an approval would allow on one cluster."""

    verb: Annotated[Literal["apply", "destroy", "release"], doc("Names the run.")]
    subject: Annotated[
        str, doc("Gives the digest of the content to apply, or the UID of a departed inventory.")
    ] = ""
    stage: Annotated[
        str | None, doc("Names the stage whose approval it waits for. It is blank if none does.")
    ] = None
    summary: Annotated[str, doc("Counts the changes. It is empty if no plan could be made.")] = ""
    changes: Annotated[tuple[PlannedChange, ...], doc("Lists the first, deletions first.")] = ()
    omitted: Annotated[int, doc("Counts the changes that are not listed.")] = 0
    errors: Annotated[tuple[str, ...], doc("Lists the first errors that the run would meet.")] = ()
