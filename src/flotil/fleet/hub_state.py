"""Read what only a hub can tell of its Bundles and Projects: holds, suspensions and progress."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import msgspec

from flotil.engine import Bundle
from flotil.fleet.registry.fleet import Fleet
from flotil.kube import ApiError
from flotil.manifests import Json, dig, maps
from flotil.spec.requests import Suspensions
from flotil.spec.status import Hold

# In these states the hub waits on purpose, and the clusters themselves tell whether they are well.
_WAITING = ("Suspended", "AwaitingApproval", "Soaking")


@dataclass(frozen=True, slots=True, kw_only=True)
class HubState:
    """A Bundle or Project on the hub. If that kind cannot be listed, `name` is empty."""

    kind: str
    namespace: str = ""
    name: str = ""
    reason: str = ""
    """The reason of its condition Ready, or "" if the controller has not seen its spec."""
    ready: bool = False
    revision: str = ""
    commit: str = ""
    hold: Hold | None = None
    suspended: str = ""
    """Who or what has suspended it, and why."""
    target_namespace: str | None = None
    notes: tuple[str, ...] = ()
    """A sentence for each thing that is not as usual."""

    @property
    def ok(self) -> bool:
        return self.hold is None and (self.ready or self.reason in _WAITING)


async def read_hub_states(
    fleet: Fleet, names: Collection[str] | None = None, project: str = ""
) -> tuple[HubState, ...]:
    """Read the Bundles with these names and that project's Projects, or else all."""
    if (client := fleet._registry.client) is None:
        return ()
    found = []
    for kind in ("Project", "Bundle") if project or names is None else ("Bundle",):
        if (resource := (await client.discover()).find("flotil.dev", kind)) is None:
            continue
        try:
            listing = await client.list(resource, fleet._registry.namespace)
        except ApiError as error:
            note = f"The hub's {kind}s cannot be listed: {error.message}"
            found.append(HubState(kind=kind, notes=(note,)))
            continue
        for item in listing.items:
            own = item["metadata"]["name"]
            is_project = project in (own, dig(item, "status", "project"))
            if names is None or (own in names if kind == "Bundle" else is_project):
                found.append(_state_of(kind, item))
    return tuple(found)


async def locate_on_hub(
    bundle: Bundle | str, fleet: Fleet, namespace: str | None
) -> tuple[tuple[HubState, ...], str | None]:
    """Return the bundle's Bundles on the hub, and its namespace, which they may give to a name."""
    if isinstance(bundle, Bundle):
        tenant = fleet._registry.namespace or bundle._hub_namespace
        states = await read_hub_states(fleet, [bundle.name])
        return tuple(s for s in states if not tenant or s.namespace in (tenant, "")), namespace
    states = await read_hub_states(fleet, [bundle])
    declared = {each.target_namespace for each in states}
    return states, declared.pop() if namespace is None and len(declared) == 1 else namespace


def _state_of(kind: str, item: Json) -> HubState:
    meta, spec, status = item["metadata"], item.get("spec") or {}, item.get("status") or {}
    is_seen = status.get("observedGeneration") == meta.get("generation")
    conditions = maps(status, "conditions") if is_seen else []
    ready = next((each for each in conditions if each.get("type") == "Ready"), {})
    try:
        hold = msgspec.convert(status.get("hold"), Hold | None)
    except msgspec.ValidationError:
        hold = Hold(id="", rollout_id="")
    suspensions = Suspensions.of(spec)
    suspended = str(suspensions.suspension or "") or "suspended by spec.suspend" * bool(
        spec.get("suspend")
    )
    if not suspended and dig(spec, "project", "suspend"):
        suspended = "suspended with its Project"

    def notes() -> Iterator[str]:
        if suspended:
            yield suspended
        if hold:
            yield _describe_hold(hold)
        if ready.get("status") != "True" and not (suspended and ready.get("reason") == "Suspended"):
            why = ready.get("message") or ready.get("reason") or "it has not been reconciled"
            yield f"not ready: {why}"
        for cluster, suspension in suspensions.suspended_clusters.items():
            yield f"{suspension} on {cluster.rpartition('/')[2]}"

    subject = f"On the hub, {kind} {meta['namespace']}/{meta['name']} is"
    return HubState(
        kind=kind,
        namespace=meta["namespace"],
        name=meta["name"],
        reason=ready.get("reason") or "",
        ready=ready.get("status") == "True",
        revision=status.get("revision") or "" if status.get("rolloutId") else "",
        commit=status.get("commit") or dig(status, "source", "revision") or "",
        hold=hold,
        suspended=suspended,
        target_namespace=spec.get("namespace"),
        notes=tuple(f"{subject} {note}" for note in notes()),
    )


def _describe_hold(hold: Hold) -> str:
    by = f"by {hold.user}" if hold.user else "automatically" if hold.cause else "on request"
    why = f" ({reason})" if (reason := hold.message or hold.cause) else ""
    return f"rolled back {by}{why}, and held until its content changes or it is resumed"
