"""Find the places in an object that a user's path names.

A path is a JSON pointer (`/spec/replicas`) or a JSONPath as kubectl writes it
(`{.spec.containers[?(@.name=="web")].image}`, braces and leading dot optional).
"""

import json
import re
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

from flotil.errors import InputError
from flotil.manifests.objects import Json

if TYPE_CHECKING:
    from jsonpath import CompoundJSONPath, JSONPath

Location: TypeAlias = tuple[str | int, ...]

# Quoted text and numbers are left alone. A dotted name may hold '-', '/' and escaped dots.
_NAME_OR_TEXT = re.compile(
    r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\d+\.\d+|(\.\.?)((?:\\.|[\w/-])+)"""
)


@lru_cache(maxsize=1024)
def _compile(path: str) -> "JSONPath | CompoundJSONPath":
    import jsonpath

    def bracket(match: re.Match[str]) -> str:
        if match[2] is None:
            return match[0]
        name = json.dumps(re.sub(r"\\(.)", r"\1", match[2]))
        return f"{'..' if match[1] == '..' else ''}[{name}]"

    text = path.removeprefix("{").removesuffix("}").removeprefix("$")
    text = text if text.startswith((".", "[")) else f".{text}"
    return jsonpath.JSONPathEnvironment(strict=True).compile("$" + _NAME_OR_TEXT.sub(bracket, text))


def check_path(path: str, where: str) -> None:
    if path.startswith("/"):
        return
    import jsonpath

    try:
        _compile(path)
    except jsonpath.JSONPathError:
        raise InputError(
            f"{where}: {path!r} is not a valid path",
            remedy="Write a JSON pointer such as /spec/replicas, or a JSONPath such as "
            '.spec.containers[?(@.name=="web")].image.',
        ) from None


def locate(obj: Json, path: str) -> list[tuple[Location, Any]]:
    """Each place that the path matches, with the value there."""
    if not path.startswith("/"):
        return [(tuple(match.parts), match.obj) for match in _compile(path).finditer(obj)]
    value: Any = obj
    location: list[str | int] = []
    for token in path.split("/")[1:]:
        key = token.replace("~1", "/").replace("~0", "~")
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            location.append(int(key))
        elif isinstance(value, dict) and key in value:
            location.append(key)
        else:
            return []
        value = value[location[-1]]
    return [(tuple(location), value)]
