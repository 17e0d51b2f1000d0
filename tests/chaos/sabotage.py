"""Take a safeguard out of the engine, to show that the schedules notice."""

from unittest import mock

from flotil.engine.runtime.lock import Lock
from flotil.kube import Client


def without_preconditions():
    delete = Client.delete

    def unguarded(self, *address, uid=None, resource_version=None, **options):
        return delete(self, *address, **options)

    return mock.patch.object(Client, "delete", unguarded)


def without_intent():
    """The lock is taken with the old entries, so new objects are recorded only afterwards."""
    acquire = Lock.acquire

    async def forgetful(self):
        entries, self.entries = self.entries, self._stored.entries
        try:
            await acquire(self)
        finally:
            self.entries = entries

    return mock.patch.object(Lock, "acquire", forgetful)


SABOTAGE = {"uid-precondition": without_preconditions, "intent-record": without_intent}
