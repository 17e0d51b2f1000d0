"""Parse and match label selectors, with the syntax of `kubectl -l` and the API server's meaning.

An error gives a requirement's number instead of its text, since errors never quote a file's
content.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from flotil.errors import InputError

_DNS_PART = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = re.compile(rf"{_DNS_PART}(?:\.{_DNS_PART})*")
_WORD = re.compile(r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
# Kubernetes treats only these four characters as white space. Any other is part of a word.
_TOKEN = re.compile(r"[!=]=|[=!(),<>]|[^=!(),<> \t\r\n]+")
_SYMBOLS = {"!=", "==", *"=!(),<>"}
_SYNTAX = (
    "Write requirements as for kubectl -l, with commas between them: "
    "app=web, tier!=db, env in (dev,test), env notin (prod), canary, !canary, rank>2."
)
LABEL_RULE = (
    "A key is an optional 'dns.prefix/' and a word; a value is a word or empty. A word is up to "
    "63 letters, digits, '-', '_' and '.', with a letter or digit at each end."
)


def is_label_key(key: str) -> bool:
    prefix, slash, word = key.rpartition("/")
    if slash and not (len(prefix) <= 253 and _SUBDOMAIN.fullmatch(prefix)):
        return False
    return _WORD.fullmatch(word) is not None


def is_label_value(value: str) -> bool:
    return not value or _WORD.fullmatch(value) is not None


class SelectorTerm(NamedTuple):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, value: str | None) -> bool:
        match self.operator:
            case "exists":
                return value is not None
            case "!":
                return value is None
            case "=" | "==" | "in":
                return value in self.values
            case "!=" | "notin":
                return value not in self.values
        number, bound = _int64(value or ""), int(self.values[0])
        return number is not None and (number > bound if self.operator == ">" else number < bound)


@dataclass(frozen=True, slots=True)
class Selector:
    """Requirements that must all hold. With none, it matches everything."""

    requirements: tuple[SelectorTerm, ...]

    def matches(self, labels: Mapping[str, str] | None) -> bool:
        found = labels or {}
        return all(each.holds(found.get(each.key)) for each in self.requirements)


class _RequirementError(Exception):
    """The arguments are the problem with one requirement, and its remedy."""


def parse_selector(text: str, where: str) -> Selector:
    """Parse a selector, or raise an InputError that begins with `where`."""
    requirements = []
    for number, tokens in enumerate(_split(_TOKEN.findall(text)), 1):
        try:
            requirements.append(_checked(_requirement(tokens)))
        except _RequirementError as error:
            problem, remedy = error.args
            raise InputError(
                f"{where}: not a valid label selector: requirement {number} {problem}",
                remedy=remedy,
            ) from None
    return Selector(tuple(requirements))


def _split(tokens: list[str]) -> list[list[str]]:
    """Split at the commas that are outside brackets."""
    parts: list[list[str]] = [[]] if tokens else []
    inside = False
    for token in tokens:
        inside = token == "(" or (inside and token != ")")
        if token == "," and not inside:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def _requirement(tokens: list[str]) -> SelectorTerm:
    if not all(token.isascii() for token in tokens):
        raise _RequirementError(
            "is not ASCII", "Labels are ASCII. Look for a no-break space, curly quote or accent."
        )
    match tokens:
        case []:
            raise _RequirementError("is empty", "Remove the extra comma.")
        case [key]:
            return SelectorTerm(key, "exists")
        case ["!", key]:
            return SelectorTerm(key, "!")
        case [key, "=" | "==" | "!=" | "<" | ">" as operator, *value] if len(value) < 2:
            return SelectorTerm(key, operator, ("".join(value),))
        case [key, "in" | "notin" as operator, "(", *items, ")"]:
            values = _split(items) or [[]]
            # The API server's parser consumes commas in pairs, and expects a value after a pair.
            commas = sum(1 for _ in takewhile(lambda token: token == ",", reversed(items)))
            if commas and commas % 2 == 0:
                raise _RequirementError("has an extra comma", "Remove it.")
            if all(len(value) < 2 and _SYMBOLS.isdisjoint(value) for value in values):
                return SelectorTerm(key, operator, tuple("".join(value) for value in values))
    raise _RequirementError("cannot be read", _SYNTAX)


def _checked(requirement: SelectorTerm) -> SelectorTerm:
    if not is_label_key(requirement.key):
        raise _RequirementError("has an invalid key", f"{LABEL_RULE} {_SYNTAX}")
    if not all(map(is_label_value, requirement.values)):
        raise _RequirementError("has an invalid value", LABEL_RULE)
    if requirement.operator in ("<", ">") and _int64(requirement.values[0]) is None:
        raise _RequirementError("compares with no whole number", "Write it like rank>2.")
    return requirement


def _int64(text: str) -> int | None:
    if not re.fullmatch(r"[0-9]{1,63}", text):
        return None
    return int(text) if int(text) < 1 << 63 else None
