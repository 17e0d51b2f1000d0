"""Turn an Application's Helm parameters into values, as `helm --set` would."""

import copy
import re
from typing import Any

from flotil.manifests import Json

_KEY = r"(?:\\.|[^.\\\[\]=,])+"
_NAME = re.compile(rf"{_KEY}(?:\[\d{{1,4}}\])*(?:\.{_KEY}(?:\[\d{{1,4}}\])*)*")
_LARGE = 1_000_000
"""Helm reads the numbers of a values file as floats, and prints these with an exponent."""


def parse_name(name: str) -> list[str | int] | None:
    """Split a name such as `a.b[0].c` into keys and indexes, or return None if it is not valid."""
    if not _NAME.fullmatch(name):
        return None
    steps = re.findall(rf"\[(\d+)\]|({_KEY})", name)
    return [int(index) if index else _unescaped(key) for index, key in steps]


def parse_value(text: str, *, as_string: bool) -> Any:
    """Argo CD escapes commas, so only a value in braces is a list."""
    if text.startswith("{") and text.endswith("}"):
        items = re.split(r"(?<!\\),", text[1:-1])
        return [_typed(_unescaped(item), as_string) for item in items]
    return _typed(_unescaped(text), as_string)


def is_large_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[1-9]\d{0,17}", text)) and abs(int(text)) >= _LARGE


def with_value(values: Json, path: list[str | int], value: Any, below: Json) -> Json:
    """Set a value. A list of the lower layers `below` is copied first, since lists do not merge."""
    result = copy.deepcopy(values)
    here: Any = result
    lower: Any = below
    for step, following in zip(path, [*path[1:], None], strict=True):
        if isinstance(step, int):
            here.extend([None] * (step + 1 - len(here)))
            lower = None
        else:
            lower = lower.get(step) if isinstance(lower, dict) else None
            if step not in here and isinstance(following, int) and isinstance(lower, list):
                here[step] = copy.deepcopy(lower)
            here.setdefault(step, None)
        kind = list if isinstance(following, int) else dict
        if following is None:
            here[step] = value
        elif not isinstance(here[step], kind):
            here[step] = kind()
        here = here[step]
    return result


def _unescaped(text: str) -> str:
    return re.sub(r"(?s)\\(.)", r"\1", text)


def _typed(text: str, as_string: bool) -> Any:
    if as_string or is_large_number(text):
        return text
    if re.fullmatch(r"0|[-+]\d{1,6}|[1-9]\d{0,5}", text):
        return int(text)
    return {"true": True, "false": False, "null": None}.get(text.lower(), text)
