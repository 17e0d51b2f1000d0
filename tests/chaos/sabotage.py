"""Take a safeguard out of flotil, to show that the schedules notice."""

import contextlib
from unittest import mock

from flotil.controller.bundle import revisions
from flotil.engine.inventory.lock import InventoryLock
from flotil.kube import Client, secret_writes
from flotil.lifecycle.move import pause
from flotil.util.masking import Masker
from tests.chaos import runners


def without_preconditions():
    delete = Client.delete

    def unguarded(self, *address, uid=None, resource_version=None, **options):
        return delete(self, *address, **options)

    return mock.patch.object(Client, "delete", unguarded)


def without_intent():
    """The lock is taken with the old entries, so new objects are recorded only afterwards."""
    acquire = InventoryLock.acquire

    async def forgetful(self):
        entries, self.entries = self.entries, self.stored.entries
        try:
            await acquire(self)
        finally:
            self.entries = entries

    return mock.patch.object(InventoryLock, "acquire", forgetful)


def without_late_writes():
    """A run that has lost its lock does not list what it created meanwhile."""
    return mock.patch.object(runners, "CHILD", _NO_LATE_WRITES + runners.CHILD)


def without_approvals():
    """Every token that a Bundle could ask for counts as given."""
    return mock.patch.object(revisions, "approvals", lambda _, __, possible=(): (*possible,))


@contextlib.contextmanager
def without_masking():
    """The reply to a Secret's write is shown as it is."""
    with (
        mock.patch.object(secret_writes, "withhold_error"),
        mock.patch.object(Masker, "mask", lambda _, text: text),
    ):
        yield


def without_pausing():
    return mock.patch.object(pause, "pause_patch", return_value=None)


_NO_LATE_WRITES = (
    "from unittest.mock import AsyncMock; from flotil.engine import executor; "
    "assert executor.record_late_writes; executor.record_late_writes = AsyncMock(); "
)
SABOTAGE = {
    "uid-precondition": without_preconditions,
    "intent-record": without_intent,
    "late-record": without_late_writes,
    "approval": without_approvals,
    "masking": without_masking,
    "pause": without_pausing,
}
NOTICED_BY = {
    "apply": ("uid-precondition", "intent-record", "late-record", "masking"),
    "hub": ("uid-precondition", "approval", "masking"),
    "move": ("uid-precondition", "pause", "masking"),
}
