"""Read the variables that a Bundle's `varsFrom` names."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from flotil.errors import InputError
from flotil.manifests.variables import is_variable_name
from flotil.sources.model import SourceRevision
from flotil.sources.session import SourceContext
from flotil.spec.sources import VarsFrom


@dataclass(frozen=True)
class ReadVariables:
    values: dict[str, str] = field(default_factory=dict, repr=False)
    secret: set[str] = field(default_factory=set)
    """The names of those that came from a Secret."""
    revisions: list[SourceRevision] = field(default_factory=list)


async def read_variables(references: Sequence[VarsFrom], context: SourceContext) -> ReadVariables:
    """Later objects win. A key that cannot be a variable's name is never used, and is skipped."""
    read = ReadVariables()
    for each in references:
        found, revision = await context.referenced_object(each, optional=each.optional)
        read.revisions.append(revision)
        for name in filter(is_variable_name, found.data if found else ()):
            assert found
            try:
                read.values[name] = found.data[name].decode()
            except UnicodeDecodeError:
                raise InputError(f"{revision.source}, key {name}: not UTF-8 text") from None
            (read.secret.add if each.kind == "Secret" else read.secret.discard)(name)
    return read
