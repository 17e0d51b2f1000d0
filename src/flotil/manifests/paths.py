"""Find the fields of an object that a user's path selects.

A path is a JSON pointer (`/spec/replicas`) or a JSONPath as kubectl writes it
(`{.spec.containers[?(@.name=="web")].image}`, where the braces and leading dot are optional). That
dialect differs from RFC 9535 in names, quoted names, unions and `!=`. A valid path never fails on
an object: where kubectl reports a wrong type or an index out of range, it matches nothing.
"""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, TypeAlias

from flotil.errors import InputError
from flotil.manifests.objects import Json

Location: TypeAlias = tuple[str | int, ...]
_Matches: TypeAlias = Iterable[tuple[Location, Any]]
_Selector: TypeAlias = Callable[[Any], _Matches]
# A step has several selectors if it is a union, such as [0,2].
_Steps: TypeAlias = Sequence[Sequence[_Selector]]

LONGEST_PATH = 1000
_FEW_PATHS = 8

_NAME = r"""(?:\\.|[^\\\s.,\[\]{}()$@'"=!<>&|])++"""
_QUOTED = r"""(?:"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')"""
_MEMBER = rf"{_QUOTED}|\*|(?:-?[0-9]+)?:(?:-?[0-9]+)?(?::(?:[1-9][0-9]*)?)?|-?[0-9]+"
_UNION = rf"\[\s*+(?:{_MEMBER})\s*+(?:,\s*+(?:{_MEMBER})\s*+)*+\]"
_OPERAND = rf"[@$](?:\.{_NAME}|{_UNION})*+|{_QUOTED}|true|false|[-+]?[0-9]+(?:\.[0-9]+)?"
_STEP = (
    rf"(?P<descent>\.(?=\.[^.]))|\.(?P<name>{_NAME})|\.?(?P<union>{_UNION})"
    rf"|\.?\[\?\(\s*(?P<left>{_OPERAND})\s*(?:(?P<sign>[=!]=|[<>]=?)\s*(?P<right>{_OPERAND})\s*)?\)\]"
)
_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def check_path(path: str, where: str) -> None:
    try:
        _compile(path)
    except InputError as error:
        raise InputError(f"{where}: {error.message}", remedy=error.suggestions) from None


def locate(obj: Json, path: str) -> list[tuple[Location, Any]]:
    """Return each distinct location that the path matches, with its value."""
    return list(_walk(_compile(path), obj).items())


@dataclass(slots=True)
class _Prefix:
    """The positions of the paths whose plain leading keys end here, and the longer prefixes."""

    ending: list[int] = field(default_factory=list)
    longer: dict[str, "_Prefix"] = field(default_factory=dict)


def paths_to_try(obj: Json, paths: tuple[str, ...]) -> Sequence[str]:
    """Leave out paths whose leading keys the object lacks, without trying each of them."""
    if len(paths) <= _FEW_PATHS:
        return paths
    found: set[int] = set()
    pending: list[tuple[_Prefix, Any]] = [(_prefixes_of(paths), obj)]
    while pending:
        prefix, value = pending.pop()
        found.update(prefix.ending)
        keys = prefix.longer.keys() & value.keys() if isinstance(value, dict) else prefix.longer
        pending += [(prefix.longer[k], child) for k in keys for _, child in _key_or_index(k, value)]
    return [paths[position] for position in sorted(found)]


@lru_cache(maxsize=16)
def _prefixes_of(paths: tuple[str, ...]) -> _Prefix:
    root = _Prefix()
    for position, path in enumerate(paths):
        for keys in _leading_keys(path):
            prefix = root
            for key in keys:
                prefix = prefix.longer.get(key) or prefix.longer.setdefault(key, _Prefix())
            prefix.ending.append(position)
    return root


@lru_cache(maxsize=4096)
def _leading_keys(path: str) -> list[list[str]]:
    """Return the keys with which each match of a path begins. A quoted key has two readings."""
    keys: list[str] = []
    for select, *others in _compile(path):
        if others or not isinstance(select, partial):
            break
        if select.func is _quoted:
            return [[*keys, select.args[0]], [*keys, *select.args[1]]]
        if select.func not in (_field, _key_or_index):
            break
        keys.append(select.args[0])
    return [keys]


def pointer_tokens(pointer: str) -> list[str]:
    return [token.replace("~1", "/").replace("~0", "~") for token in pointer.split("/")[1:]]


def _walk(steps: _Steps, start: Any) -> dict[Location, Any]:
    found: dict[Location, Any] = {(): start}
    for step in steps:
        if step[0] is _descendants:
            found = _outermost(found)
        found = {
            location + below: child
            for select in step
            for location, value in found.items()
            for below, child in select(value)
        }
    return found


def _outermost(found: dict[Location, Any]) -> dict[Location, Any]:
    """Drop the locations inside an earlier one, which `..` would otherwise visit repeatedly."""
    kept: dict[Location, Any] = {}
    depths: set[int] = set()
    for location, value in found.items():
        if not any(location[:depth] in kept for depth in depths):
            kept[location] = value
            depths.add(len(location))
    return kept


@lru_cache(maxsize=4096)
def _compile(path: str) -> _Steps:
    if len(path) > LONGEST_PATH:
        raise InputError(f"a path may have at most {LONGEST_PATH} characters")
    if path.startswith("/"):
        return [[partial(_key_or_index, key)] for key in pointer_tokens(path)]
    text = path.strip()
    if text.startswith("{") and text.endswith("}"):
        text = text[1:-1].strip()
    if text.startswith(("$", "@")):
        text = text[1:]
    elif not text.startswith((".", "[")):
        text = f".{text}"
    try:
        return _parse(text)
    except ValueError:
        raise InputError(
            f"{path!r} is not a valid path",
            remedy="Write a JSON pointer such as /spec/replicas, or one JSONPath such as "
            '.spec.containers[?(@.name=="web")].image, with no range or text around it.',
        ) from None


def _parse(text: str) -> _Steps:
    steps: list[list[_Selector]] = []
    position, pattern = 0, re.compile(_STEP)
    while position < len(text):
        if (match := pattern.match(text, position)) is None:
            raise ValueError(text)
        position = match.end()
        if match["descent"]:
            steps.append([_descendants])
        elif name := match["name"]:
            steps.append([_children if name == "*" else partial(_field, _unescape(name))])
        elif match["union"]:
            members = dict.fromkeys(re.findall(_MEMBER, match["union"]))
            steps.append([_member(member) for member in members])
        else:
            operands = [_operand(match[side]) for side in ("left", "right") if match[side]]
            steps.append([partial(_filtered, match["sign"], operands)])
    return steps


def _member(text: str) -> _Selector:
    if text == "*":
        return _children
    if text[0] in "'\"":
        names = [_unescape(name) for name in re.findall(r"(?:\\.|[^\\.])+", text[1:-1])]
        return partial(_quoted, _unescape(text[1:-1]), names)
    if ":" in text:
        return partial(_items, slice(*(int(part) if part else None for part in text.split(":"))))
    return partial(_items, slice(int(text), int(text) + 1 or None))


def _operand(text: str) -> Callable[[Any], list[Any]]:
    if text[0] in "@$":
        steps = _parse(text[1:])
        return lambda item: list(_walk(steps, item).values())
    literal: Any
    if text[0] in "'\"":
        literal = _unescape(text[1:-1])
    elif text in ("true", "false"):
        literal = text == "true"
    else:
        literal = float(text) if "." in text else int(text)
    return lambda _: [literal]


def _unescape(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text)


def _field(key: str, value: Any) -> _Matches:
    return [((key,), value[key])] if isinstance(value, dict) and key in value else []


def _key_or_index(key: str, value: Any) -> _Matches:
    if isinstance(value, list) and key.isdecimal():
        return _items(slice(int(key), int(key) + 1), value)
    return _field(key, value)


def _quoted(key: str, names: list[str], value: Any) -> _Matches:
    """Try ['a.b'] as the key "a.b", which most people mean, and then as kubectl's .a.b."""
    nested = [[partial(_field, name)] for name in names]
    return _field(key, value) or (_walk(nested, value).items() if len(names) > 1 else [])


def _items(part: slice, value: Any) -> _Matches:
    return [((i,), value[i]) for i in range(len(value))[part]] if isinstance(value, list) else []


def _children(value: Any) -> _Matches:
    if isinstance(value, dict):
        return [((key,), child) for key, child in value.items()]
    return _items(slice(None), value)


def _descendants(value: Any) -> Iterator[tuple[Location, Any]]:
    stack: list[tuple[Location, Any]] = [((), value)]
    while stack:
        location, value = stack.pop()
        yield location, value
        stack += reversed([(location + below, child) for below, child in _children(value)])


def _filtered(sign: str | None, operands: list[Callable[[Any], list[Any]]], value: Any) -> _Matches:
    return [
        (location, item)
        for location, item in _items(slice(None), value)
        if _passes(sign, [operand(item) for operand in operands])
    ]


def _passes(sign: str | None, sides: list[list[Any]]) -> bool:
    if sign is None:
        return bool(sides[0])
    match sides:
        case [[bool(left)], [bool(right)]]:
            return sign in ("==", "!=") and bool(_COMPARISONS[sign](left, right))
        case [[bool()], _] | [_, [bool()]]:
            return False
        case [[str()], [str()]] | [[int() | float()], [int() | float()]]:
            return bool(_COMPARISONS[sign](sides[0][0], sides[1][0]))
    return False
