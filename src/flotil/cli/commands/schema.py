"""`flotil schema`."""

from typing import Annotated, Literal

import typer


def schema(
    ctx: typer.Context,
    kind: Annotated[
        Literal["bundle", "fleet", "clusterdef"],
        typer.Argument(metavar="[KIND]", help="bundle, fleet or clusterdef.", case_sensitive=False),
    ] = "bundle",
) -> None:
    """Print the JSON Schema of a kind of file, for editors."""
    from flotil.cli.views.documents import dump
    from flotil.spec import json_schema

    ctx.obj.out.write_document(dump(json_schema(kind.title().replace("def", "Def"))))
