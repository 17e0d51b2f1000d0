"""Limit the rate of webhooks."""

import time


class TokenBucket:
    """Allows `burst` events at once, and `per_second` in the long run."""

    def __init__(self, burst: int, per_second: float) -> None:
        self._burst, self._per_second = burst, per_second
        self._tokens, self._filled_at = float(burst), time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._tokens = min(self._tokens + (now - self._filled_at) * self._per_second, self._burst)
        self._filled_at, is_allowed = now, self._tokens >= 1
        self._tokens -= is_allowed
        return is_allowed
