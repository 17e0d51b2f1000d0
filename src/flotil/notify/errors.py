"""The ways in which a destination can fail. No message holds any part of its URL."""

from flotil.errors import InputError, Remedy


class DeliveryError(InputError):
    """The destination did not take a notification, and may take it later."""

    def __init__(
        self, message: str, *, remedy: Remedy = "", retryable: bool = False, retry_after: float = 0
    ) -> None:
        super().__init__(message, remedy=remedy, retryable=retryable)
        self.retry_after = retry_after


class RejectedError(InputError):
    """The destination will never take this notification, although it may take others."""
