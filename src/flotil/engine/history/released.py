"""Remember the protected objects that left the manifests, so that a rollback can take them back.

Releasing one leaves no mark on it. Its UID shows later that it is still the bundle's old object.
"""

from msgspec.structs import replace

from flotil.engine.changeset import ChangeSet
from flotil.engine.history.records import History
from flotil.engine.model.plan import Action

_MAX_RELEASED = 1000


def with_released(history: History, change_set: ChangeSet) -> History:
    """Add what the run is about to release. What the user asked to have released stays so."""
    entries = change_set.snapshot.entries
    released = {
        ref: uid for ref, uid in history.released if ref not in entries or entries[ref].undeclared
    }
    for removal in change_set.removals:
        if removal.release_reason:
            released.pop(removal.ref, None)
        elif removal.action is Action.RELEASE and removal.live and not removal.is_shared:
            released[removal.ref] = removal.live["uid"]
    return replace(history, released=tuple(released.items())[-_MAX_RELEASED:])
