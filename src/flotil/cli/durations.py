"""Read a duration as Go, and so kubectl, writes it."""

import re

from flotil.cli.errors import UsageError

_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "\N{MICRO SIGN}s": 1e-6,
    "\N{GREEK SMALL LETTER MU}s": 1e-6,
    "ms": 1e-3,
    "s": 1.0,
    "m": 60.0,
    "h": 3600.0,
}
_PART = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})"
_LONGEST = 2**63 / 1e9


def parse_timeout(text: str) -> float:
    """Seconds. Zero is refused: tools disagree on whether it means at once or never."""
    if not re.fullmatch(rf"[-+]?(?:0|(?:{_PART})+)", text):
        hint = f"{text}s or {text}m" if re.fullmatch("[0-9]+", text) else "90s, 5m or 1h30m"
        raise UsageError(
            f"--timeout {text!r} is not a duration", remedy=f"Give a unit, as in {hint}."
        )
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text))
    if text.startswith("-") or not seconds:
        raise UsageError(
            f"--timeout {text} leaves no time",
            remedy="Every run has a deadline. To skip the wait for readiness, use --no-wait.",
        )
    if seconds > _LONGEST:
        raise UsageError(f"--timeout {text} is too long", remedy="The limit is 2562047h.")
    return seconds
