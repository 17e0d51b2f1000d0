"""`flotil render`."""

from typing import Annotated

import typer

from flotil.cli import options


def render(
    ctx: typer.Context,
    files: options.Files = None,
    bundle_file: options.BundleFile = None,
    namespace: Annotated[
        list[str] | None,
        typer.Option(
            "--namespace", "-n", metavar="NAME", help="The namespace of objects that name none."
        ),
    ] = None,
    label: options.Labels = None,
    name: Annotated[
        list[str] | None, typer.Option("--name", metavar="NAME", help="Not needed.")
    ] = None,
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
    name = name or (None if bundle_file else ["unnamed"])
    bundle = arguments.bundle_from(bundle_file, name, files, namespace, label)
    objects = interrupts.run(lambda: api.render(bundle))
    listed = {"apiVersion": "v1", "kind": "List", "items": objects}
    report.out.write_document(dump(listed) if report.json else dump_yaml(objects))
