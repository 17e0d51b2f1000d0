"""Write flotil's own files as a person would: a line for each field, and short maps on one line."""

import json
import re
from collections.abc import Iterator
from typing import Any

from flotil.manifests import Json, dump_yaml

_WIDTH = 100
_PLAIN = re.compile(r"[\w.][-\w./*]*", re.ASCII)
_ALWAYS_BLOCKS = ("sources", "helm", "clusterValues", "overrides", "objects", "stages")


def format_document(kind: str, name: str, spec: Json) -> str:
    lines = ["apiVersion: flotil.dev/v1alpha1", f"kind: {kind}"]
    lines += [f"metadata: {_flow({'name': name})}", "spec:", *_block(spec, "  ")]
    return "\n".join(lines) + "\n"


def _block(value: Json, indent: str) -> Iterator[str]:
    for key, item in value.items():
        start = f"{indent}{_flow(key)}:"
        line = f"{start} {_flow(item)}"
        is_table = isinstance(item, list) and any(isinstance(x, dict) and len(x) > 2 for x in item)
        fits = len(line) <= _WIDTH and "\\n" not in line
        is_short = fits and key not in _ALWAYS_BLOCKS and not is_table
        if isinstance(item, dict | list) and (is_short or not item):
            yield line
        elif isinstance(item, dict):
            yield start
            yield from _block(item, f"{indent}  ")
        elif isinstance(item, list):
            yield start
            for each in item:
                if isinstance(each, dict) and each:
                    first, *rest = _block(each, f"{indent}    ")
                    yield from (f"{indent}  - {first.lstrip()}", *rest)
                else:
                    yield f"{indent}  - {_flow(each)}"
        else:
            first, *rest = dump_yaml([{"a": item}]).removesuffix("...\n")[:-1].split("\n")
            yield f"{start}{first.removeprefix('a:')}"
            yield from (indent + text if text else "" for text in rest)


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_flow(key)}: {_flow(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, str) and not _PLAIN.fullmatch(value):
        text = json.dumps(value, ensure_ascii=False)
        return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
    # The writer knows which words YAML would take for a number or a boolean.
    return dump_yaml([{"a": value}]).removeprefix("a: ").strip()
