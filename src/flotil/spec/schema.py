"""The Bundle file's JSON Schema, for editors.

It accepts every file that the reader accepts. The reader refuses more: see `checks`.
"""

from collections.abc import Iterator

import msgspec
from msgspec import inspect

from flotil.manifests.objects import Json
from flotil.spec.fields import info_of, may_be_null, unwrap
from flotil.spec.types import BundleFile


def json_schema() -> Json:
    definitions = msgspec.json.schema(BundleFile)["$defs"]
    for struct in {each.cls: each for each in _structs(info_of(BundleFile))}.values():
        properties = definitions[struct.cls.__name__]["properties"]
        for field in struct.fields:
            schema = properties[field.encode_name] = _not_null(properties[field.encode_name])
            if may_be_null(field):
                schema["type"] = [schema["type"], "null"]

    definitions["ObjectSelector"]["minProperties"] = 1
    definitions["DeletionGroup"].update(minProperties=1, maxProperties=1)
    definitions["BundleSpec"]["required"] = ["sources"]
    sources = definitions["BundleSpec"]["properties"]["sources"]
    sources.update(type="array", minItems=1)
    del sources["default"]
    root = definitions.pop("BundleFile")
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **root,
        "title": "flotil Bundle",
        "$defs": definitions,
    }
    plain: Json = msgspec.json.decode(msgspec.json.encode(schema))
    return plain


def _structs(info: inspect.Type) -> Iterator[inspect.StructType]:
    info, _ = unwrap(info)
    if isinstance(info, inspect.VarTupleType):
        yield from _structs(info.item_type)
    elif isinstance(info, inspect.StructType):
        yield info
        for field in info.fields:
            yield from _structs(field.type)


def _not_null(schema: Json) -> Json:
    """The types use None for a field that is left out, but a file may not say null."""
    if "anyOf" not in schema:
        return schema
    (only,) = (option for option in schema["anyOf"] if option != {"type": "null"})
    return {"description": schema["description"], **only}
