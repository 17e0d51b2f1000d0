"""The objects of one Argo CD, as the reader passes them between its steps."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from flotil.errors import InputError
from flotil.manifests import Json, Origin, dig, parse_documents
from flotil.project.importers.fields import Fields
from flotil.project.importers.model import Finding, ImportedCluster, Severity

GROUP = "argoproj.io"
APPLICATION, APPLICATION_SET, PROJECT = "Application", "ApplicationSet", "AppProject"
KINDS = (APPLICATION, APPLICATION_SET, PROJECT)
IN_CLUSTER, IN_CLUSTER_SERVER = "in-cluster", "https://kubernetes.default.svc"
SECRET_TYPE = "argocd.argoproj.io/secret-type"


def argo_kind(body: Any) -> str:
    """Return the kind of one of Argo CD's own objects, or nothing for any other value."""
    is_argo = str(dig(body, "apiVersion")).startswith(f"{GROUP}/")
    return str(body["kind"]) if is_argo and body.get("kind") in KINDS else ""


def fields_at(value: Json, origin: Origin) -> Fields:
    """Wrap a generated object, all of whose fields are attributed to one place."""
    return Fields(value, origin.file, lambda _: origin.line)


def text_map(fields: Fields, key: str) -> dict[str, str]:
    found = fields.take(key, dict) or {}
    if not all(isinstance(item, str) for item in found.values()):
        raise fields.error(key, "must be a map of strings", "Put numbers and booleans in quotes.")
    return found


def embedded(fields: Fields, key: str, text: str | None = None) -> Any:
    """Parse the YAML that a field holds as text, or `text` if that was made from the field."""
    data = (fields.text(key) if text is None else text).encode(errors="replace")
    try:
        return next((value for value, _ in parse_documents(data, "its line")), None)
    except InputError as error:
        problem = error.message.replace("its line:", "in its line ", 1)
        raise fields.error(key, problem, "Correct it, or the parameters that it uses.") from None


@dataclass(frozen=True)
class Destination:
    """A cluster that is registered with Argo CD, without its credentials."""

    name: str
    server: str
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict, repr=False)
    project: str = ""


@dataclass(eq=False)
class Node:
    """An Application or an ApplicationSet, with its place among those that make each other."""

    kind: str
    namespace: str
    name: str
    fields: Fields
    parent: "Node | None" = None
    rendered: list[Json] | None = field(default=None, repr=False)
    """The objects of an Application, or only their identities, if they are known."""
    failure: InputError | None = None
    """Why it cannot be read or expanded."""
    unrendered: InputError | None = None
    """Why its sources, which may hold Applications, could not be rendered."""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.kind, self.namespace, self.name

    @property
    def spec(self) -> Fields:
        return self.fields.section("spec")

    @property
    def metadata(self) -> Fields:
        return self.fields.section("metadata")

    @property
    def owner(self) -> "Node | None":
        """The ApplicationSet that generated it."""
        return self.parent if self.parent and self.parent.kind == APPLICATION_SET else None

    def ancestors(self) -> Iterator["Node"]:
        seen, node = {self}, self.parent
        while node and node not in seen:
            seen.add(node)
            yield node
            node = node.parent


class Controller(NamedTuple):
    """The workload of one of Argo CD's controllers."""

    workload: str
    selector: str
    replicas: int = 1


@dataclass(kw_only=True)
class Installation:
    """One Argo CD. `home` is the cluster that it runs on."""

    home: ImportedCluster
    namespace: str = "argocd"
    nodes: list[Node] = field(default_factory=list)
    projects: dict[str, Fields] = field(default_factory=dict)
    destinations: list[Destination] = field(default_factory=list)
    settings: Fields | None = None
    """The data of the ConfigMap argocd-cm."""
    logins: list[str] = field(default_factory=list)
    """The addresses, or their starts, for which Argo CD has credentials."""
    plugins: dict[Path | None, list[tuple[str, str]]] = field(default_factory=dict, repr=False)
    """The names and commands of the plugins that each repository, or else the cluster, defines."""
    has_project_secrets: bool = False
    """Whether a cluster or repository is registered for one AppProject only."""
    controllers: list[Controller] | None = None
    """They are known only if a cluster was read."""
    findings: list[Finding] = field(default_factory=list)

    def destination(self, app: Node) -> Destination:
        """Find an Application's cluster. Of one that is not registered, only that much is known."""
        given = app.spec.section("destination")
        name, server = given.text("name"), given.text("server").rstrip("/")
        if not (name or server):
            raise given.error("server", "is missing")
        for each in (*self.destinations, Destination(IN_CLUSTER, IN_CLUSTER_SERVER)):
            if each.server == server if server else each.name == name:
                return each
        return Destination(name or server, server)

    def is_home(self, app: Node) -> bool:
        """Whether the Applications that it deploys can be this Argo CD's own."""
        return self.destination(app).server in ("", IN_CLUSTER_SERVER)

    def instance_name(self, app: Node) -> str:
        """Return the name by which Argo CD tracks an Application's objects."""
        return app.name if app.namespace == self.namespace else f"{app.namespace}_{app.name}"

    def setting(self, key: str) -> str:
        return str(self.settings.value.get(key) or "") if self.settings else ""


@dataclass
class Findings:
    """Collects the findings about one Application, whose bundle's name is decided later."""

    found: list[Finding] = field(default_factory=list)

    def partial(self, fields: Fields, key: str, problem: str, remedy: str) -> None:
        self.found.append(fields.finding(key, problem, remedy))

    def note(self, fields: Fields, key: str, problem: str, remedy: str) -> None:
        self.found.append(fields.finding(key, problem, remedy, severity=Severity.NOTE))


class UnsupportedError(InputError):
    """An Application cannot be imported because of one setting."""

    def __init__(self, fields: Fields, key: str, problem: str, remedy: str) -> None:
        self.finding = fields.finding(key, problem, remedy, severity=Severity.SKIPPED)
        super().__init__(f"{self.finding.origin}: {problem}", remedy=remedy)


def skipped(error: InputError, node: Node) -> Finding:
    """Describe the error that keeps an Application or ApplicationSet out of the project."""
    if isinstance(error, UnsupportedError):
        return error.finding
    origin, problem = node.fields.origin(), error.message
    place, _, rest = problem.partition(": ")
    if place == origin.file:
        problem = rest
    elif (line := place.removeprefix(f"{origin.file}:")).isdecimal():
        origin, problem = Origin(origin.file, int(line)), rest
    remedy = error.remedy or "Correct it, and import again."
    return Finding(origin, node.kind, f"{problem.rstrip('.')}.", remedy, severity=Severity.SKIPPED)
