"""The errors that every layer shares.

An error says what went wrong, and where it can, what to do about it. Its `code` never changes
between releases; its wording may. No error holds a Secret's value or a credential.
"""

from typing import ClassVar


class FlotilError(Exception):
    """The base of every error that flotil raises or reports."""

    code: ClassVar[str] = "error"

    def __init__(self, message: str, *, remedy: str = "", retryable: bool = False) -> None:
        super().__init__(message)
        self.message = message
        self.remedy = remedy
        self.retryable = retryable


class InputError(FlotilError):
    """A manifest, kubeconfig or argument is wrong. Nothing was written."""

    code = "input"


class ClusterError(FlotilError):
    """A cluster could not be reached, or refused a request."""

    code = "cluster"
