"""Put one value at a path such as `env[0].value`, with the syntax and types of `helm --set`."""

import re
from typing import Any

from flotil.manifests import Json

_STEP = re.compile(r"\[(\d+)\]|((?:\\.|[^.\\\[\]])+)")
_WORDS = {"true": True, "false": False, "null": None}


def with_value(values: Json, path: str, value: Any) -> Json:
    """Return a copy of the values with one more. A list is filled with nulls up to its index."""
    steps = [int(at) if at else re.sub(r"\\(.)", r"\1", key) for at, key in _STEP.findall(path)]

    def put(old: Any, depth: int) -> Any:
        if depth == len(steps):
            return value
        if isinstance(step := steps[depth], str):
            old = old if isinstance(old, dict) else {}
            return {**old, step: put(old.get(step), depth + 1)}
        items = list(old) if isinstance(old, list) else []
        items += [None] * (step + 1 - len(items))
        items[step] = put(items[step], depth + 1)
        return items

    return dict(put(values, 0))


def parse_value(text: str) -> Any:
    """Read `{a,b}` as a list, and type each scalar. As in Flux, quotes around it keep a string."""
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    text = text.strip("'\"") if is_quoted else text

    def scalar(written: str) -> Any:
        plain = re.sub(r"(?s)\\(.)", r"\1", written)
        if not is_quoted and re.fullmatch(r"0|[-+]\d{1,18}|[1-9]\d{0,17}", plain, re.ASCII):
            return int(plain)
        return plain if is_quoted else _WORDS.get(plain.lower(), plain)

    if text.startswith("{") and text.endswith("}"):
        return [scalar(each) for each in re.split(r"(?<!\\),", text[1:-1])]
    return scalar(text)
