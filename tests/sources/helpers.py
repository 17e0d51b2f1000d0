import traceback

import pytest

from flotil.errors import InputError
from flotil.sources import load, source_for


def manifest(name):
    return f"apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}}}\n".encode()


async def names(*arguments):
    return [m.body["metadata"]["name"] for m in await load([source_for(a) for a in arguments])]


async def refusal(*arguments):
    with pytest.raises(InputError) as caught:
        await names(*arguments)
    return caught.value


def everything_shown(error):
    # With no frames, since those would quote the test's own source.
    return "".join([*traceback.format_exception(error, limit=0), repr(error), error.remedy])
