"""What a rollback returns to, and how it went."""

from dataclasses import dataclass

from flotil.errors import FlotilError


@dataclass(frozen=True, slots=True, kw_only=True)
class Rollback:
    """One cluster's return from the revision `undone` to the record numbered `to` in its history.

    An `automatic` one followed a failure. It has its own `errors`, or a `reason` why it did not
    start, in which case `to` is 0.
    """

    to: int = 0
    revision: str = ""
    commit: str = ""
    undone: str = ""
    automatic: bool = False
    errors: tuple[FlotilError, ...] = ()
    reason: str = ""

    @property
    def ok(self) -> bool:
        return not (self.errors or self.reason)

    @property
    def target(self) -> str:
        commit = f", commit {self.commit[:7]}" if self.commit else ""
        return f"revision {self.revision} (number {self.to}{commit})"

    def __str__(self) -> str:
        if self.reason:
            return f"not rolled back: {self.reason}"
        if self.errors:
            first = self.errors[0]
            cause = str(first).removeprefix(f"{getattr(first, 'cluster', '')}: ")
            return f"the rollback to {self.target} failed: {cause}"
        return f"rolled back to {self.target}"
