"""Compose a message from what happened, and give it as text or as a CloudEvent."""

from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec

from flotil.sources.content import printable
from flotil.spec.notify import NotifyEvent
from flotil.spec.notify_status import BundleNews, Message

_HEADLINES: dict[NotifyEvent, str] = {  # The gravest is first.
    "failure": "failed",
    "rollback": "was rolled back",
    "drift": "has drifted",
    "approval": "needs an approval",
    "recovery": "recovered",
    "success": "is rolled out",
}
_MAX_RESULTS = 10
_MAX_CAUSE = 700


def compose(
    news: Iterable[BundleNews],
    *,
    id: str,
    kind: str,
    name: str,
    namespace: str = "",
    commit: str = "",
    link: str = "",
) -> Message:
    """Make one message of some news, whose text has been masked already."""
    ordered = sorted(news, key=lambda each: list(_HEADLINES).index(each.event))
    shown = ordered[:_MAX_RESULTS]
    return Message(
        id=id,
        time=datetime.now(UTC).isoformat(timespec="seconds").replace("+00:00", "Z"),
        event=ordered[0].event,
        kind=kind,
        namespace=namespace,
        name=name,
        commit=commit,
        link=link,
        results=tuple(
            msgspec.structs.replace(each, cause=shorten(each.cause, _MAX_CAUSE)) for each in shown
        ),
        omitted=len(ordered) - len(shown),
    )


def shorten(text: str, limit: int) -> str:
    """Make one line of a text, which may come from a cluster."""
    line = printable(" ".join(text.split()))
    return line if len(line) <= limit else f"{line[: limit - 3]}..."


def title_of(message: Message) -> str:
    commit = f" (commit {message.commit[:7]})" if message.commit else ""
    return f"{message.kind} {_subject(message)} {_HEADLINES[message.event]}{commit}"


def line_of(news: BundleNews) -> str:
    headline = f"{news.bundle or 'The project'} {_HEADLINES[news.event]}"
    return f"{headline}: {news.cause}" if news.cause else headline


def text_of(message: Message) -> str:
    more = f"and {message.omitted} more" if message.omitted else ""
    return "\n".join(filter(None, (*map(line_of, message.results), more, message.link)))


def cloud_event(message: Message) -> bytes:
    """Encode a message in the structured JSON format of CloudEvents 1.0."""
    data = {
        "kind": message.kind,
        "namespace": message.namespace,
        "name": message.name,
        "title": title_of(message),
        "text": text_of(message),
        "commit": message.commit,
        "link": message.link,
        "results": [msgspec.structs.asdict(each) for each in message.results],
        "omitted": message.omitted,
    }
    return msgspec.json.encode(
        {
            "specversion": "1.0",
            "id": message.id,
            "source": f"/flotil/{message.kind.lower()}s/{_subject(message)}",
            "type": f"dev.flotil.{message.event}",
            "subject": message.name,
            "time": message.time,
            "datacontenttype": "application/json",
            "data": data,
        }
    )


def _subject(message: Message) -> str:
    return f"{message.namespace}/{message.name}" if message.namespace else message.name
