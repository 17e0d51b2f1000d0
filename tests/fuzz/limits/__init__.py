"""Inputs just past each stated limit, and ones shaped to be slow, each tried in a capped process.

A case imports what it needs of flotil itself, so that the others do not pay for it.
"""

from tests.fuzz.limits import fetching, manifests, records, specs, waiting  # noqa: F401
from tests.fuzz.limits.capping import CASES, attempt

__all__ = ["CASES", "attempt"]
