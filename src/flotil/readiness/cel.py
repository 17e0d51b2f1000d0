"""Assess an object with the user's CEL rules, as Flux does.

The object's top-level fields are the variables. CEL's errors quote both the expression and the
data, so they are withheld for a Secret. The library has fixed limits on a rule's length, depth and
iterations, and none on the values and types that it builds. So these functions are to be called in
a worker process, under `LIMITS`.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING

from flotil.errors import InputError
from flotil.manifests import Json, dig
from flotil.manifests.quoting import shorten
from flotil.readiness.verdict import Health, Verdict, current, in_progress
from flotil.util.workers import Limits

if TYPE_CHECKING:
    from cel_expr_python.cel import Env, Expression  # type: ignore[import-untyped]

LIMITS = Limits(mebibytes=256, seconds=5)
_LONGEST_CAUSE = 1 << 20
_RULES = {"inProgress": Health.IN_PROGRESS, "failed": Health.FAILED, "current": Health.CURRENT}
# CEL declares these itself.
_TYPE_NAMES = frozenset(
    ("bool", "bytes", "double", "dyn", "int", "list", "map", "null_type", "optional_type")
) | {"string", "type", "uint"}
_ITERATIONS = 10_000  # The library's limit for all the macros in one evaluation.
_WITHHELD = "the cause is withheld, as it may quote the Secret"


def check_expression(expression: str, where: str, *, secret: bool) -> None:
    """Raise InputError if the expression is invalid or cannot give a boolean."""
    try:
        problem = _compile_error(expression)
    except ModuleNotFoundError:
        raise InputError(
            f"{where} needs the module cel_expr_python, which comes with flotil's cel extra",
            remedy="Install flotil again with it, from wherever you got it:\n"
            "  pip install '.[cel]'                        # in a clone\n"
            "  pip install 'flotil-VERSION-py3-none-any.whl[cel]'\n"
            "  pip install 'flotil[cel] @ git+URL'",
        ) from None
    if problem:
        raise InputError(
            f"{where} is not valid CEL: {_WITHHELD if secret else shorten(problem)}",
            remedy="Write a condition on the object's fields, such as "
            "status.conditions.exists(c, c.type == 'Ready' && c.status == 'True').",
        )


def assess_with_cel(obj: Json, rules: Mapping[str, str | None], *, secret: bool) -> Verdict:
    """Evaluate the `inProgress`, `failed` and `current` rules, which passed `check_expression`."""
    generation = dig(obj, "metadata", "generation")
    observed = dig(obj, "status", "observedGeneration")
    if type(generation) is int and type(observed) is int and observed < generation:
        message = f"its status is of generation {observed}, not {generation}"
        return in_progress("LatestGenerationNotObserved", message)
    for name, health in _RULES.items():
        if (expression := rules.get(name)) is None:
            continue
        result = _evaluate(expression, obj, secret)
        if isinstance(result, str):
            return in_progress("RuleError", f"the {name} rule cannot be evaluated: {result}")
        if result:
            if health is Health.CURRENT:
                return current()
            return Verdict(health, "Rule", f"{_describe_rule(name, expression, secret)} is true")
    return in_progress(
        "Rule", f"{_describe_rule('current', rules['current'] or '', secret)} is false"
    )


def _evaluate(expression: str, obj: Json, secret: bool) -> bool | str:
    """Return the rule's result, or a string that says why it has none."""
    try:
        result = _compile(expression).eval(data=obj)
    except RuntimeError as error:
        if "Iteration budget exceeded" in str(error):
            return f"its macros reach the limit of {_ITERATIONS} iterations"
        cause = _clean_error(str(error))
    else:
        kind = result.type().name()
        if kind == "BOOL":
            return bool(result.value())
        cause = _clean_error(result.value()) if kind == "ERROR" else "it is neither true nor false"
    if len(cause) > _LONGEST_CAUSE:
        return "the cause is too long to show"
    # Do not shorten the cause. It may quote a decrypted value, which must be whole to be masked.
    return _WITHHELD if secret else cause


def _describe_rule(name: str, expression: str, secret: bool) -> str:
    return f"the {name} rule" if secret else f"the {name} rule `{' '.join(expression.split())}`"


def _compile_error(expression: str) -> str | None:
    if re.search("[\ud800-\udfff]", expression):
        return "it is not valid Unicode"
    try:
        _compile(expression)
    except RuntimeError as error:
        return _clean_error(str(error))
    # Declare every word as a variable, so that a name which is still undeclared is a function.
    words = frozenset(re.findall(r"[A-Za-z_]\w*", expression, re.ASCII)) - _TYPE_NAMES
    try:
        kind = _environment(words).compile(expression).return_type().name()
    except RuntimeError as error:
        # Other errors may be false, as the checker confuses the field `type` with CEL's own `type`.
        unknown = re.search(r"undeclared reference to '([^']*)'", str(error))
        return f"there is no function {unknown[1]}() with these arguments" if unknown else None
    return None if kind in ("BOOL", "DYN") else f"it gives {kind.lower()}, not true or false"


@lru_cache(maxsize=256)
def _compile(expression: str) -> "Expression":
    return _environment(frozenset()).compile(expression, disable_check=True)


@lru_cache(maxsize=16)
def _environment(variables: frozenset[str]) -> "Env":
    from cel_expr_python import cel  # type: ignore[import-untyped]
    from cel_expr_python.ext import (  # type: ignore[import-untyped]
        ext_encoders,
        ext_lists,
        ext_optional,
        ext_strings,
    )

    extensions = [
        ext_encoders.ExtEncoders(),
        ext_lists.ExtLists(),
        ext_optional.ExtOptional(),
        ext_strings.ExtStrings(),
    ]
    return cel.NewEnv(variables=dict.fromkeys(variables, cel.Type.DYN), extensions=extensions)


def _clean_error(error: str) -> str:
    """Return the first line of a CEL error, without its status codes."""
    line = error.partition("\n")[0]
    if missing := re.search(r'(?:No value with name|Key not found in map :) ("[^"]*")', line):
        return f"there is no field {missing[1]}"
    line = re.sub(r"^[A-Z_]+: (ERROR: )?| \[[A-Z_]+\]$", "", line)
    return re.sub(r"^<input>:(\d+):(\d+)", r"line \1, column \2", line)
