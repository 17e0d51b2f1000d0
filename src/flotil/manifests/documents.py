"""Parse a YAML or JSON stream into documents. No part of a stream is ever dropped silently."""

import json
import re
from collections.abc import Iterator
from typing import Any

from flotil.errors import InputError
from flotil.manifests import limits
from flotil.manifests.json_stream import JsonSyntaxError, read_json
from flotil.manifests.objects import Origin
from flotil.manifests.parsed_document import TEMPLATE_REMEDY, Document


def parse_documents(data: bytes, file: str) -> list[tuple[Any, Origin]]:
    """Read a YAML or JSON stream into plain JSON values, skipping empty documents."""
    return [(doc.value, Origin(file, doc.line_of(()))) for doc in iter_documents(data, file)]


def iter_documents(data: bytes, file: str) -> Iterator[Document]:
    limits.check_size(len(data), file)
    limits.reserve_to_parse(file, data)
    text = _decode(data, file)
    found = _json_then_yaml(text, file) if re.match(r"\s*\{", text) else _yaml(text, file)
    return (document for document in found if document.value is not None)


def _decode(data: bytes, file: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
    # Raise outside the handler, because a UnicodeDecodeError contains the whole file.
    raise InputError(f"{file}:{line}: not UTF-8 text", remedy="Save the file as UTF-8.")


def _yaml(text: str, file: str) -> Iterator[Document]:
    from flotil.manifests.yaml_stream import read_yaml  # PyYAML is slow to import.

    return read_yaml(text.encode(), file)


def _json_then_yaml(text: str, file: str) -> Iterator[Document]:
    """Read a stream that starts with a brace as JSON until that fails, and the rest as YAML."""
    try:
        yield from read_json(text, file)
    except JsonSyntaxError as error:
        offset, line, problem = error.offset, error.line, error.problem
    else:
        return
    try:
        yield from _yaml("\n" * text.count("\n", 0, offset) + text[offset:], file)
    except InputError as error:
        # If the first key is quoted, JSON was meant, so report its error unless this is a template.
        if error.remedy == TEMPLATE_REMEDY or not re.match(r'\s*\{\s*"', text[offset:]):
            raise
        problem = problem.removesuffix(" at").removesuffix(" starting")
        raise InputError(
            f"{file}:{line}: not valid JSON: {problem[0].lower()}{problem[1:]}",
            remedy="Check the commas, brackets and quotes. JSON has no comments.",
        ) from None
