"""Work out how an object is handled, from its annotations and then each rule that selects it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec

from flotil.manifests.objects import Json, ObjectRef, Origin
from flotil.manifests.selectors import Selector, parse_selector
from flotil.spec.annotations import PREFIX, read_annotations
from flotil.spec.base import ObjectSelector
from flotil.spec.bundle import Handling, ObjectRule
from flotil.spec.bundle_reader import check_sharing
from flotil.spec.errors import FieldError
from flotil.spec.selector_index import SelectorIndex, positions

_UNSET = Handling()
_REMEMBERED = 128


def handling_of(body: Json, origin: Origin, rules: Sequence[ObjectRule]) -> Handling:
    """Return the handling of a manifest whose namespace has been defaulted.

    A field that nothing sets is None. `rules` must come from a validated spec, and the result
    shares its maps with them.
    """
    handling = _UNSET
    if annotations := body["metadata"].get("annotations"):
        # Kubernetes accepts `Flotil.dev/policy`, which must not be ignored as another tool's key.
        ours = {key: text for key, text in annotations.items() if key.lower().startswith(PREFIX)}
        if ours:
            handling = read_annotations(ours, str(origin))
    if rules:
        handling = _overlay(handling, _combined(body, rules))
    try:
        check_sharing(handling)
    except FieldError as problem:
        raise problem.error(f"{origin}: {ObjectRef.of(body)}") from None
    return handling


def selects(selector: ObjectSelector | None, body: Json) -> bool:
    """Check whether a manifest matches every field that is set. None selects every object."""
    if selector is None:
        return True
    meta = body["metadata"]
    return (
        selector.kind in (None, body["kind"])
        and selector.name in (None, meta["name"])
        and selector.namespace in (None, meta.get("namespace") or "")
        and selector.group in (None, body["apiVersion"].rpartition("/")[0])
        and (
            selector.label_selector is None
            or _parse_selector(selector.label_selector).matches(meta.get("labels"))
        )
    )


@lru_cache(maxsize=1024)
def _parse_selector(text: str) -> Selector:
    return parse_selector(text, "labelSelector")


def _overlay(handling: Handling, changes: dict[str, Any]) -> Handling:
    if handling.ignore_paths and "ignore_paths" in changes:
        paths = (*handling.ignore_paths, *changes["ignore_paths"])
        changes = changes | {"ignore_paths": tuple(dict.fromkeys(paths))}
    return msgspec.structs.replace(handling, **changes)


def policy_of_rules(body: Json, rules: Sequence[ObjectRule]) -> str | None:
    """Return the policy of the last rule that selects a manifest and has one."""
    return _combined(body, rules).get("policy") if rules else None


class _SameRules:
    """A cache key that compares by identity, since rules hold maps and cannot be hashed."""

    def __init__(self, rules: Sequence[ObjectRule]) -> None:
        self.rules = tuple(rules)  # A tuple stays the same object. A list, which may change, not.

    def __hash__(self) -> int:
        return id(self.rules)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameRules) and other.rules is self.rules


class _RuleIndex:
    def __init__(self, rules: tuple[ObjectRule, ...]) -> None:
        self._rules, self._combined = rules, dict[int, dict[str, Any]]()
        self._targets = SelectorIndex(rule.target for rule in rules)
        self._setting = {
            name: sum(1 << at for at, rule in enumerate(rules) if getattr(rule, name) is not None)
            for name in Handling.__struct_fields__
        }

    def combined(self, body: Json) -> dict[str, Any]:
        matching = self._targets.matching(body)
        if (fields := self._combined.get(matching)) is None:
            if len(self._combined) >= _REMEMBERED:
                self._combined.clear()
            fields = self._combined[matching] = self._combine(matching)
        return fields

    def _combine(self, matching: int) -> dict[str, Any]:
        fields = {
            name: getattr(self._rules[found.bit_length() - 1], name)
            for name, setting in self._setting.items()
            if (found := matching & setting)
        }
        if found := matching & self._setting["ignore_paths"]:
            paths = (path for at in positions(found) for path in self._rules[at].ignore_paths or ())
            fields["ignore_paths"] = tuple(dict.fromkeys(paths))
        return fields


@lru_cache(maxsize=8)
def _index_of(key: _SameRules) -> _RuleIndex:
    return _RuleIndex(key.rules)


def _combined(body: Json, rules: Sequence[ObjectRule]) -> dict[str, Any]:
    """Return the fields that the matching rules set. The last one wins, but paths add up."""
    return _index_of(_SameRules(rules)).combined(body)
