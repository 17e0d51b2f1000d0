"""The record that a run leaves in a bundle's history, and the stored form of that history.

History is the key `history` of the inventory's header, so it needs no right and no write of its
own. It holds no manifest, and nothing from which to guess a secret.
"""

from datetime import datetime
from typing import Annotated, Literal, Self, TypeAlias

import msgspec

from flotil.engine.inventory.record import Inventory, as_json
from flotil.manifests import Json, ObjectRef
from flotil.sources.model import SourceRevision

FORMAT = 1
HISTORY = "history"

HistoryAction: TypeAlias = Literal["apply", "repair", "rollback", "destroy", "release", "baseline"]
HistoryOutcome: TypeAlias = Literal["succeeded", "failed", "running", "interrupted"]
Rejection: TypeAlias = Literal["", "check", "soak", "rollback"]
_Namespace: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"\A[-a-z0-9]{1,63}\Z")]


class RecordedError(msgspec.Struct, frozen=True, omit_defaults=True):
    """One error of a run. Its message is masked and shortened."""

    code: str
    message: str = ""
    object: ObjectRef | None = None

    def __str__(self) -> str:
        return self.message or self.code


class HistoryRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """One run that wrote to a cluster or failed there."""

    number: Annotated[int, msgspec.Meta(ge=1)]
    time: Annotated[datetime, msgspec.Meta(tz=True)]
    """When the run began to write, or failed. After retries, this is the first attempt's."""
    outcome: HistoryOutcome
    action: HistoryAction = "apply"
    """A `repair` wrote the content that the cluster already had. A `baseline` is no run: it is
    what a release without history had applied."""
    user: str = ""
    """The user as the API server knows them, or "" if the server does not tell."""
    requested_by: str = ""
    """Who asked a controller for this run."""
    message: str = ""
    revision: str = ""
    commit: str = ""
    dirty: bool = False
    sources: tuple[SourceRevision, ...] = ()
    counts: dict[str, int] = {}
    """The fields of the run's `Stats` that are not zero."""
    errors: tuple[RecordedError, ...] = ()
    more_errors: int = 0
    """How many errors are not listed."""
    attempts: int = 1
    """How many runs that wrote have failed in this same way, one after another."""
    approvals: tuple[str, ...] = ()
    rollback_to: int | None = None
    stage: int = 0
    """How many stages of the rollout came before this cluster's."""
    rollout: str = ""
    """Is the same on all clusters that one run on a fleet changed."""
    wrote: bool = True
    """False if the run failed without touching any object."""
    waited: bool = True
    """False if the run did not wait for its objects to be ready."""
    good: bool = False
    """Whether it succeeded, and has not since failed a check or soak or been rolled back from."""
    rejected: Rejection = ""
    """Why its content is no longer good: it failed a check or soak, or was rolled back from."""
    content: int = 0
    """The number of the first record with these very manifests, or 0 if it had none."""
    fingerprint: str = ""
    """A digest of its objects as they were applied, without their secret values."""
    digest: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]*\Z")] = ""
    """The salted digest of its stored manifests, while they are stored."""
    unstored: str = ""
    """Why its manifests could not be stored, if they could not."""

    @property
    def stored(self) -> bool:
        """Whether its manifests are stored, so that a rollback can return to it."""
        return bool(self.digest)


class History(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """The value of the header's key."""

    format: int
    records: tuple[HistoryRecord, ...] = ()
    """Oldest first."""
    limit: Annotated[int, msgspec.Meta(ge=0)] = 0
    """The `revisionHistoryLimit` of the last apply."""
    secrets: bool = False
    """Whether Secrets with stored manifests may exist."""
    keys: dict[_Namespace, int] = {}
    """The namespaces that may hold a key, each with the last record that needed it."""
    released: tuple[tuple[ObjectRef, str], ...] = ()
    """The protected objects that applies have released instead of pruning, each with its UID."""

    @classmethod
    def of(cls, inventory: Inventory) -> Self:
        """Read the history. A damaged one counts as none, and one of a later format as empty."""
        found = inventory.header.get(HISTORY)
        version = found.get("format") if isinstance(found, dict) else None
        if isinstance(version, int) and version > FORMAT:
            return cls(format=version)
        try:
            return msgspec.convert(found, cls)
        except msgspec.ValidationError:
            return cls(format=FORMAT, secrets=found is not None)

    def in_header(self, header: Json) -> Json:
        """Return the header with this history. One of a later format is left as it is."""
        if self.format > FORMAT or self == History(format=FORMAT):
            return header
        return header | {HISTORY: as_json(self)}
