"""The annotations that ask a hub to roll a Bundle back, and to end the hold that follows.

A request names the revision that its author saw. A Bundle never has the same revision again after
a hold, so a request that is repeated or replayed cannot go a step further back.
"""

import hashlib
from collections.abc import Mapping
from typing import Annotated

import msgspec

from flotil.errors import InputError
from flotil.spec.status import BundleResourceStatus

ROLLBACK = "flotil.dev/rollback"
RESUME = "flotil.dev/resume"
"""Its value lists the IDs of the holds to end, separated by commas."""
MAX_MESSAGE = 500


class RollbackRequest(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """The value of the annotation on a Bundle, or on the Project that made it."""

    bundles: dict[str, str]
    """The `status.revision` of each Bundle that is to be rolled back, by name."""
    to: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0
    """The number of a history record, or 0 for each cluster's last good one."""
    user: Annotated[str, msgspec.Meta(max_length=MAX_MESSAGE)] = ""
    message: Annotated[str, msgspec.Meta(max_length=MAX_MESSAGE)] = ""
    time: str = ""
    """When it was made, which tells two requests apart that are otherwise equal."""

    @classmethod
    def parse(cls, text: str, bundle: str) -> "RollbackRequest":
        """Read the annotation, which on the Bundle itself may also be just its revision."""
        if not text.lstrip().startswith("{"):
            return cls(bundles={bundle: text.strip()})
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError:
            remedy = "Set it to the Bundle's status.revision, or run `flotil rollback --hub`."
            raise InputError(f"the annotation {ROLLBACK} cannot be read", remedy=remedy) from None

    def as_annotation(self) -> str:
        return msgspec.json.encode(self).decode()


def request_id(annotation: str) -> str:
    """Return the ID under which a Bundle's `status.rollbacks` answers this annotation."""
    return hashlib.sha256(annotation.encode()).hexdigest()[:16]


def last_changed(statuses: Mapping[str, BundleResourceStatus]) -> list[str]:
    """Name the Bundles of a Project that its latest change of content concerns."""
    changes = {name: status.change for name, status in statuses.items() if status.change}
    if not changes:
        return []
    newest = max(changes, key=lambda name: changes[name].time)
    commit = changes[newest].commit
    return [name for name, each in changes.items() if each.commit == commit] if commit else [newest]
