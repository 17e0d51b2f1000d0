"""What the readers of Helm and helmfile share: the names of releases, and their retirement."""

from collections.abc import Iterable
from typing import Any

from flotil.project.importers.folding import unused_name
from flotil.project.importers.model import ImportedCluster, Phase, Step
from flotil.project.importers.source_folding import group_by
from flotil.project.layout import to_name

_LARGE = 1_000_000


def with_large_numbers_as_text(value: Any) -> Any:
    """Helm prints such a number in full from `--set`, but with an exponent from a values file."""
    if isinstance(value, dict):
        return {key: with_large_numbers_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_large_numbers_as_text(item) for item in value]
    return str(value) if isinstance(value, int) and abs(value) >= _LARGE else value


def name_apps(releases: Iterable[tuple[str, str, str]]) -> dict[tuple[str, str, str], str]:
    """Name each (cluster, namespace, release). The namespace is added where a name is ambiguous."""
    releases = sorted(set(releases))
    alike = group_by(releases, lambda each: (each[0], to_name(each[2])))
    ambiguous = {each[2] for same in alike if len(same) > 1 for each in same}
    names: dict[tuple[str, str], str] = {}
    wanted = {each: (each[1] * (each[2] in ambiguous), each[2]) for each in releases}
    for namespace, name in sorted(set(wanted.values())):
        names[namespace, name] = unused_name(f"{name}-{namespace}", names.values())
    return {each: names[key] for each, key in wanted.items()}


def retirement_steps(
    tool: str,
    cluster: ImportedCluster,
    app: str,
    namespace: str,
    name: str,
    storage: str = "secret",
) -> list[Step]:
    stop = f"Stop whatever runs {tool} for these releases, such as a pipeline."
    removes = "`helm uninstall`" if tool == "helm" else "`helmfile destroy` or `helm uninstall`"
    forget = (
        "Delete Helm's records of the releases, and with them their history. This deletes none of "
        f"their objects. Never run {removes}, which would."
    )
    place = ["-n", namespace] if namespace else []
    command = cluster.command("kubectl", "delete", storage, *place, "-l", f"owner=helm,name={name}")
    return [
        Step(Phase.STOP, stop, app=app, cluster=cluster.name),
        Step(Phase.RETIRE, forget, (command,), app, cluster.name),
    ]
