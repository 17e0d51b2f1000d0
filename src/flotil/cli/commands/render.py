"""`flotil render`."""

from typing import Annotated

import typer

from flotil.cli import options


def render(
    ctx: typer.Context,
    files: options.Files,
    namespace: Annotated[
        list[str] | None,
        typer.Option(
            "--namespace", "-n", metavar="NAME", help="The namespace of objects that name none."
        ),
    ] = None,
    label: options.Labels = None,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="Not needed.", show_default=False)
    ] = "unnamed",
    output: options.ManifestOutput = "yaml",
) -> None:
    """Print the objects that the manifests declare.

    No cluster or kubeconfig is needed. Secrets are printed as they are.
    """
    from flotil.cli import arguments, interrupts
    from flotil.cli.views.documents import dump
    from flotil.engine import api
    from flotil.manifests import dump_yaml

    report = arguments.begin(ctx, output, default="yaml")
    bundle = arguments.bundle_from(name, files, arguments.namespace_from(namespace), label)
    objects = interrupts.run(lambda: api.render(bundle))
    listed = {"apiVersion": "v1", "kind": "List", "items": objects}
    report.out.write_document(dump(listed) if report.json else dump_yaml(objects))
