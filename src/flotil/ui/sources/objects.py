"""Build the documents of a bundle's live objects, which the engine has already masked."""

from collections.abc import Iterable, Iterator

from flotil.engine import Drift, Inspection, LiveObject
from flotil.manifests import dig, dump_yaml
from flotil.output.documents import ref_data
from flotil.output.revisions import state_lines
from flotil.ui.documents import Event, FieldDrift, Node, ObjectDetail
from flotil.ui.errors import NotFoundError
from flotil.ui.sources.changes import lines_of
from flotil.ui.sources.states import severity_of, worst, worst_first

_MAX_EVENTS = 100


def tree_of(objects: Iterable[LiveObject]) -> list[Node]:
    return worst_first(map(_node, objects))


def events_of(objects: Iterable[LiveObject]) -> list[Event]:
    events = (
        Event(
            node=_id_of(each),
            object=ref_data(each.ref),
            type=event.type,
            reason=event.reason,
            message=event.message,
            count=event.count,
            time=event.time,
        )
        for each in _walk(objects)
        for event in each.events
    )
    return sorted(events, key=lambda each: each.time, reverse=True)[:_MAX_EVENTS]


def notes_of(found: Inspection) -> list[str]:
    notes = [line.text for line in state_lines(found.status)]
    if found.unreadable:
        kinds = ", ".join(found.unreadable)
        notes.append(f"The cluster refuses to show objects of these kinds: {kinds}.")
    return notes


def detail_of(found: Inspection, node: str) -> ObjectDetail:
    """Only an object of the tree can be asked for, and never any other of the cluster."""
    own = next((each for each in _walk(found.objects) if _id_of(each) == node), None)
    if own is None:
        raise NotFoundError("such object")
    note = None
    if own.drift is Drift.DRIFTED and not own.fields:
        why = found.why_uncompared or own.message
        note = f"The changed fields cannot be shown: {why}."
    return ObjectDetail(
        node=_node(own),
        manifest=dump_yaml([own.manifest]) if own.manifest else None,
        events=events_of([own]),
        drift=FieldDrift(lines=lines_of(own.fields), note=note) if own.drift else None,
    )


def _node(found: LiveObject) -> Node:
    is_unexpected = found.drift in (Drift.PENDING, Drift.UNDECLARED) and found.manifest is None
    states = [*[found.health] * (not is_unexpected), *filter(None, [found.drift])]
    return Node(
        id=_id_of(found),
        object=ref_data(found.ref),
        health=found.health,
        severity=worst(map(severity_of, states)),
        judged=found.judged,
        drift=found.drift,
        message=found.message,
        source=found.source or None,
        created=dig(found.manifest, "metadata", "creationTimestamp"),
        children=tree_of(found.children),
    )


def _id_of(found: LiveObject) -> str:
    return "/".join(found.ref)


def _walk(objects: Iterable[LiveObject]) -> Iterator[LiveObject]:
    for each in objects:
        yield each
        yield from _walk(each.children)
