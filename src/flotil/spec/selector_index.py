"""Find which of many selectors match an object, without trying each of them.

A set of selectors is an integer, with one bit for each position. A selector is a list of terms, and
the index records how each field or label changes the outcome of the terms that mention it.
"""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from flotil.manifests.objects import Json
from flotil.manifests.selectors import SelectorTerm, parse_selector
from flotil.spec.base import ObjectSelector

_FIELDS = (" group", " kind", " namespace", " name")  # No label's key has a space.
_UNMENTIONED = " "

_Flips: TypeAlias = dict[int, tuple[int, int]]
"""For each term number, a set of selectors, as its first position and the bits from there on."""


class SelectorIndex:
    """Gives the same answers as `selects`. The selectors must come from a validated spec."""

    def __init__(self, selectors: Iterable[ObjectSelector | None]) -> None:
        self._all = 0
        self._failing: dict[int, int] = {}
        """For each term number, the selectors whose term fails if its label is absent."""
        self._flips: dict[tuple[str, str | None], _Flips] = {}
        self._comparisons: dict[str, list[tuple[int, int, SelectorTerm]]] = {}
        for position, selector in enumerate(selectors):
            self._all |= 1 << position
            for number, term in enumerate(_terms(selector) if selector else ()):
                self._add(position, number, term)

    def _add(self, position: int, number: int, term: SelectorTerm) -> None:
        absent, other = term.holds(None), term.holds(_UNMENTIONED)
        self._failing[number] = self._failing.get(number, 0) | (not absent) << position
        if term.operator in ("<", ">"):
            self._comparisons.setdefault(term.key, []).append((position, number, term))
            return
        for value in (*set(term.values), *([None] if absent != other else ())):
            flips = self._flips.setdefault((term.key, value), {})
            first, bits = flips.get(number, (position, 0))
            flips[number] = first, bits | 1 << (position - first)

    def matching(self, body: Json) -> int:
        """Return the set of the selectors that match a manifest."""
        if not self._failing:
            return self._all
        meta, failing = body["metadata"], dict(self._failing)
        group = body["apiVersion"].rpartition("/")[0]
        fields = group, body["kind"], meta.get("namespace") or "", meta["name"]
        labels = {**(meta.get("labels") or {}), **dict(zip(_FIELDS, fields, strict=True))}
        for key, value in labels.items():
            if value is None:
                continue
            for entry in ((key, None), (key, value)):
                for number, (first, bits) in self._flips.get(entry, {}).items():
                    failing[number] ^= bits << first
            for position, number, term in self._comparisons.get(key, ()):
                failing[number] ^= term.holds(value) << position
        found = self._all
        for each in failing.values():
            found &= ~each
        return found

    def matching_any(self, bodies: Iterable[Json]) -> int:
        """Return the set of the selectors that match at least one of the manifests."""
        found = 0
        for body in bodies:
            if found == self._all:
                break
            found |= self.matching(body)
        return found


def positions(selectors: int) -> Iterator[int]:
    """Yield the positions in a set of selectors, in ascending order."""
    digits, position = f"{selectors:b}"[::-1], -1
    while (position := digits.find("1", position + 1)) >= 0:
        yield position


def _terms(selector: ObjectSelector) -> Iterator[SelectorTerm]:
    fields = selector.group, selector.kind, selector.namespace, selector.name
    for key, value in zip(_FIELDS, fields, strict=True):
        if value is not None:
            yield SelectorTerm(key, "=", (value,))
    if selector.label_selector is not None:
        yield from parse_selector(selector.label_selector, "labelSelector").requirements
