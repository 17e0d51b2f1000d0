"""`flotil schema`."""

import typer


def schema(ctx: typer.Context) -> None:
    """Print the Bundle file's JSON Schema, for editors."""
    from flotil.cli.views.documents import dump
    from flotil.spec import json_schema

    ctx.obj.out.write_document(dump(json_schema()))
