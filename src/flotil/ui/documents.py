"""The types of the dashboard's API. A field of type Json holds a part of the CLI's document."""

from typing import Annotated, Literal, TypeAlias

import msgspec

from flotil.manifests import Json

Severity: TypeAlias = Literal["error", "unknown", "warning", "progress", "ok"]
ActionName: TypeAlias = Literal["approve", "rollback", "suspend", "resume", "reconcile"]


class Document(msgspec.Struct, frozen=True, rename="camel"):
    """The base of the types, whose keys are in camel case."""


class SourceInfo(Document, frozen=True, kw_only=True):
    mode: Literal["hub", "project", "fleet", "context"]
    title: str


class Session(Document, frozen=True, kw_only=True):
    signed_in: bool
    methods: list[str]
    user: str | None = None
    expires: str | None = None
    source: SourceInfo | None = None
    version: str | None = None
    token: str | None = None
    """What the page must send beside its cookie. Only the answer to a sign-in has it."""


class Notice(Document, frozen=True, kw_only=True):
    severity: Severity
    message: str


class Action(Document, frozen=True, kw_only=True):
    action: ActionName
    allowed: bool = True
    reason: str = ""


class Cluster(Document, frozen=True, kw_only=True):
    id: str
    name: str
    type: str
    namespace: str
    labels: dict[str, str] | None
    version: str | None
    state: Literal["Reachable", "Unreachable", "Unknown"]
    severity: Severity
    message: str
    last_seen: str | None
    paused: bool
    pause_reason: str


class Cell(Document, frozen=True, kw_only=True):
    """A bundle's state on some clusters. `pending` means that a newer revision is to come."""

    clusters: tuple[str, ...] = ()
    state: str
    severity: Severity
    health: str = "Unknown"
    drift: Literal["InSync", "Drifted", "Unknown"] = "Unknown"
    pending: bool = False
    revision: str | None = None
    commit: str | None = None
    version: str | None = None
    message: str = ""
    stale_since: str | None = None


class Hold(Document, frozen=True, kw_only=True):
    since: str | None
    user: str | None
    message: str | None
    cause: str | None


class Bundle(Document, frozen=True, kw_only=True):
    id: str
    name: str
    namespace: str
    project: str | None = None
    severity: Severity
    state: str
    message: str
    revision: str | None
    commit: str | None
    version: str | None
    ready: int
    selected: int
    awaiting: int = 0
    suspended: str | None = None
    held: Hold | None = None
    departed: bool = False
    cells: list[Cell]


class Project(Document, frozen=True, kw_only=True):
    id: str
    name: str
    namespace: str
    severity: Severity
    state: str
    message: str
    commit: str | None = None
    awaiting: int = 0
    suspended: str | None = None
    bundles: list[str]
    actions: list[Action] = []


class Overview(Document, frozen=True, kw_only=True):
    loading: bool
    stale_since: str | None = None
    notices: list[Notice]
    clusters: list[Cluster]
    projects: list[Project]
    bundles: list[Bundle]


class Stage(Document, frozen=True, kw_only=True):
    name: str
    clusters: list[str]
    state: str
    reason: str = ""
    soak_seconds: float
    soak_ends: str | None = None
    approval: str | None = None
    needs_approval: bool
    ready: int = 0
    failed: int = 0


class Approval(Document, frozen=True, kw_only=True):
    token: str
    action: str
    stage: str | None


class Dependency(Document, frozen=True, kw_only=True):
    id: str | None
    name: str
    state: str
    severity: Severity


class BundleDetail(Bundle, frozen=True, kw_only=True):
    stale_since: str | None = None
    clusters: list[Cluster]
    sources: list[Json]
    stages: list[Stage]
    approvals: list[Approval] = []
    depends_on: list[Dependency]
    dependents: list[Dependency]
    warnings: list[str]
    actions: list[Action]


class Line(Document, frozen=True, kw_only=True):
    op: Literal["add", "remove", "change", "context"]
    text: str


class Change(Document, frozen=True, kw_only=True):
    action: str
    title: str
    reason: str = ""
    lines: tuple[Line, ...]


class Group(Document, frozen=True, kw_only=True):
    """The changes that the clusters of these names have in common."""

    clusters: tuple[str, ...] = ()
    also: bool = False
    summary: str | None = None
    changes: tuple[Change, ...] = ()
    omitted: int = 0
    errors: tuple[str, ...] = ()


class Pending(Document, frozen=True, kw_only=True):
    groups: list[Group] = []
    notes: list[str] = []
    errors: list[Json] = []


class Named(Document, frozen=True, kw_only=True):
    id: str
    name: str


class History(Document, frozen=True, kw_only=True):
    cluster: str | None
    clusters: list[Named]
    history: list[Json]


class Diff(Document, frozen=True, kw_only=True):
    before: int | None = msgspec.field(name="from")
    after: int = msgspec.field(name="to")
    changes: tuple[Change, ...]
    settings: tuple[Line, ...]


class Node(Document, frozen=True, kw_only=True):
    id: str
    object: Json
    health: str
    severity: Severity
    judged: bool
    drift: str | None
    message: str
    source: str | None
    created: str | None
    children: list["Node"]


class Event(Document, frozen=True, kw_only=True):
    node: str
    object: Json
    type: str
    reason: str
    message: str
    count: int
    time: str


class Target(Document, frozen=True, kw_only=True):
    """A bundle on a cluster. With an `error`, any objects are as old as `stale_since`."""

    bundle: Named
    cluster: Cluster
    cell: Cell
    actions: list[Action]
    error: Json | None = None
    stale_since: str | None = None
    notes: list[str] = []
    objects: list[Node] = []
    events: list[Event] = []


class FieldDrift(Document, frozen=True, kw_only=True):
    lines: tuple[Line, ...]
    note: str | None


class ObjectDetail(Document, frozen=True, kw_only=True):
    node: Node
    manifest: str | None
    events: list[Event]
    drift: FieldDrift | None


class ClusterDetail(Cluster, frozen=True, kw_only=True):
    bundles: int
    unhealthy: int


class Definition(Document, frozen=True, kw_only=True):
    """A ClusterDef."""

    id: str
    name: str
    namespace: str
    phase: str
    severity: Severity
    message: str
    cluster: Json | None
    control_plane_version: str | None
    versions: list[Json]
    pivot_step: str | None
    host_tasks: list[Json]
    warnings: list[str]


class Step(Document, frozen=True, kw_only=True):
    name: str
    state: str


class Operation(Document, frozen=True, kw_only=True):
    """A move or a pivot."""

    id: str
    kind: Literal["move", "pivot"]
    title: str
    namespace: str
    source: str
    target: str
    state: Literal["Running", "Interrupted", "Aborting", "Done"]
    severity: Severity
    steps: list[Step]
    warnings: list[str]


class Clusters(Document, frozen=True, kw_only=True):
    clusters: list[ClusterDetail]
    definitions: list[Definition]
    operations: list[Operation]
    errors: list[Json]


class ActionRequest(Document, frozen=True, kw_only=True, forbid_unknown_fields=True):
    action: ActionName
    bundle: str | None = None
    project: str | None = None
    tokens: list[str] | None = None
    to: Annotated[int, msgspec.Meta(gt=0, lt=2**31)] | None = None
    message: Annotated[str, msgspec.Meta(max_length=200)] | None = None
    cluster: str | None = None
    digest: str | None = None


class Preview(Document, frozen=True, kw_only=True):
    action: ActionName
    title: str
    digest: str
    effects: list[str]
    notes: list[str]
    groups: list[Group]
    destructive: bool
    refusal: Json | None


class Outcome(Document, frozen=True, kw_only=True):
    state: str
    message: str
