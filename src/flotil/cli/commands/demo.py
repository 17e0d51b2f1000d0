"""`flotil demo`."""

import typer


def demo(ctx: typer.Context) -> None:
    """Take a tour on three real local clusters.

    It takes about a minute and leaves nothing running. Your kubeconfig and your clusters are
    not touched. The first run downloads Kubernetes.
    """
    from flotil.cli.demo.tour import give_tour

    give_tour(ctx.obj.out)
