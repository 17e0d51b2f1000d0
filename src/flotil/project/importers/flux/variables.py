"""Replace `postBuild` variables in Flux's objects, except those that the cluster must supply.

A variable from `substituteFrom` may be secret, or may change. It is replaced with a plain word,
which survives YAML and Kustomize, and later becomes `${NAME}` again in a Bundle with `varsFrom`.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flotil.manifests import Json
from flotil.manifests.variables import Substitution

_START = f"v{secrets.token_hex(8)}x"
_WORD = re.compile(rf"{_START}(\d+)x")
_BRACE = re.compile(r"\$\$|\$\{|\}")
_NAME = re.compile(r"\$\{ *#?(\w+)")


@dataclass(frozen=True)
class Scope:
    """The variables of one Kustomization."""

    inline: Mapping[str, str] = field(default_factory=dict)
    references: Sequence[Json] = ()
    """Its `substituteFrom`, as entries of `varsFrom` that have a namespace."""
    known: Mapping[str, str | None] = field(default_factory=dict, repr=False)
    """The keys of those objects that are in the repository. A secret one has no value."""
    is_known: bool = True
    """Whether the repository has all of those objects."""

    def __bool__(self) -> bool:
        return bool(self.inline or self.references)

    def may_read(self, name: str) -> bool:
        return name not in self.inline and (name in self.known or not self.is_known)


@dataclass
class LateVariables:
    """The expressions that words stand for, each with the scope that it was written in."""

    _expressions: list[tuple[str, Scope]] = field(default_factory=list)

    def substitute(self, text: str, scope: Scope, where: str, unset: set[str]) -> str:
        """Do what Flux does to a text. The names that nothing sets are added to `unset`."""

        def replace(expression: str) -> str:
            if any(map(scope.may_read, _NAME.findall(expression))):
                return self.word_for(expression, scope)
            trial = Substitution(scope.inline)
            trial.in_values(expression, where)
            unset.update(trial.missing)
            variables = {**dict.fromkeys(trial.missing, ""), **scope.inline}
            return str(Substitution(variables).in_values(expression, where))

        return "".join(replace(x) if is_variable else x for x, is_variable in _split(text))

    def word_for(self, expression: str, scope: Scope) -> str:
        self._expressions.append((expression, scope))
        return f"{_START}{len(self._expressions) - 1}x"

    def fix(self, text: str, fixed: set[str], unknown: set[str]) -> str:
        """Give words the values that the repository has for them now, and collect their names."""

        def replace(word: re.Match[str]) -> str:
            expression, scope = self._expressions[int(word[1])]
            names = set(filter(scope.may_read, _NAME.findall(expression)))
            values = {name: value for name, value in scope.known.items() if value is not None}
            if names - values.keys():
                unknown.update(names - values.keys())
                return expression
            fixed.update(names)
            substitution = Substitution({**values, **scope.inline})
            return self.fix(substitution.in_values(expression, ""), fixed, unknown)

        return _WORD.sub(replace, text)

    def scopes_in(self, value: Any) -> list[Scope]:
        return [self._expressions[int(number)][1] for number in _WORD.findall(repr(value))]

    def names_in(self, value: Any) -> set[str]:
        found = (self._expressions[int(number)][0] for number in _WORD.findall(repr(value)))
        return {name for expression in found for name in _NAME.findall(expression)}

    def restore(self, value: Any, *, escape: bool = True) -> Any:
        """Turn words back into variables, for a Bundle that substitutes. Other text stays text."""

        def restore(text: str) -> str:
            text = re.sub(rf"\$(?=[${{]|{_START})", "$$", text) if escape else text
            return _WORD.sub(lambda word: self._expressions[int(word[1])][0], text)

        return map_texts(value, restore, keys=False)


def names_in_text(text: str) -> set[str]:
    return set(_NAME.findall(text))


def map_texts(
    value: Any, change: Callable[[str], str], *, keys: bool = True, values: bool = True
) -> Any:
    if isinstance(value, dict):
        return {
            change(key) if keys else key: map_texts(item, change, keys=keys, values=values)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [map_texts(item, change, keys=keys, values=values) for item in value]
    return change(value) if values and isinstance(value, str) else value


def _split(text: str) -> Iterator[tuple[str, bool]]:
    """Cut a text into literal parts and whole `${...}` expressions, which may be nested."""
    done = depth = 0
    for mark in _BRACE.finditer(text):
        if mark[0] != "}" and not depth:
            yield text[done : mark.start() + (mark[0] == "$$")], False
            done = mark.end() if mark[0] == "$$" else mark.start()
        if mark[0] == "${":
            depth += 1
        elif mark[0] == "}" and depth and not (depth := depth - 1):
            yield text[done : mark.end()], True
            done = mark.end()
    yield text[done:], depth > 0
