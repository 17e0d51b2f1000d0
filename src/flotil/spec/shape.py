"""Turn JSON values into the spec's types, or say which field does not fit.

msgspec would do the check, but its errors quote values and suggest nothing. So this walks the same
type definitions first, and msgspec only builds the result.
"""

import re
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from flotil.manifests.objects import Json
from flotil.manifests.parsed import FieldPath
from flotil.spec.fields import info_of, may_be_null, unknown_field, unwrap
from flotil.spec.problems import Problem, suggest

T = TypeVar("T")

_FOUND = {
    dict: "a map",
    list: "a list",
    str: "text",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    type(None): "nothing",
}
_QUOTE = 'Put the value in quotes, as in "1.0" or "yes".'


def convert(value: Any, cls: type[T], path: FieldPath = ()) -> T:
    struct: type = cls
    return msgspec.convert(_fit(value, info_of(struct), path), cls)


def _fit(value: Any, info: inspect.Type, path: FieldPath) -> Any:
    """The value without its harmless nulls."""
    info, remedy = unwrap(info)
    match info:
        case inspect.StructType():
            return _struct(value, info, path)
        case inspect.DictType():
            _expect(value, dict, path, "Write it as `key: value` lines.")
            return {key: _fit(item, info.value_type, (*path, key)) for key, item in value.items()}
        case inspect.VarTupleType():
            if info.min_length and value in (None, []):
                raise Problem(path, "the list is empty", remedy)
            _expect(value, list, path, "Start each item with `- `, or write [a, b].")
            return [_fit(item, info.item_type, (*path, index)) for index, item in enumerate(value)]
        case inspect.LiteralType():
            _choice(value, [str(choice) for choice in info.values], path)
        case inspect.StrType():
            _text(value, info, path, remedy)
        case inspect.BoolType():
            _expect(value, bool, path, "Write true or false, without quotes.")
    return value


def _struct(value: Any, info: inspect.StructType, path: FieldPath) -> Json:
    fields = {field.encode_name: field for field in info.fields}
    _expect(value, dict, path, f"Write it as `field: value`, with the fields: {', '.join(fields)}.")
    # First, because a misspelt field is also a missing one.
    for key in value:
        if key not in fields:
            raise unknown_field(info, path, key)
    fitted = {
        key: _fit(item, fields[key].type, (*path, key))
        for key, item in value.items()
        if item is not None or not may_be_null(fields[key])
    }
    if missing := [key for key, field in fields.items() if field.required and key not in value]:
        raise Problem(path, f"missing {' and '.join(missing)}", "Add it, and check the indents.")
    return fitted


def _expect(value: Any, wanted: type, path: FieldPath, remedy: str) -> None:
    if value is None:
        raise Problem(path, "has no value", "Give it one, indented under it, or remove it.")
    if not isinstance(value, wanted):
        raise Problem(path, f"expected {_FOUND[wanted]}, found {_FOUND[type(value)]}", remedy)


def _choice(value: Any, choices: list[str], path: FieldPath) -> None:
    if value in choices:
        return
    remedy = suggest(value if isinstance(value, str) else "", choices)
    raise Problem(path, "has no value" if value in (None, "") else "unknown value", remedy)


def _text(value: Any, info: inspect.StrType, path: FieldPath, remedy: str) -> None:
    _expect(value, str, path, remedy if remedy and isinstance(value, dict | list) else _QUOTE)
    if info.pattern is None:
        return
    too_long = info.max_length is not None and len(value) > info.max_length
    # In JSON Schema `$` is the very end; Python's also matches before a last newline.
    if too_long or not re.search(re.sub(r"\$$", r"\\Z", info.pattern), value):
        raise Problem(path, "not valid" if value.strip() else "is empty", remedy)
