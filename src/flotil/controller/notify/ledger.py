"""Decide what a destination has yet to be told. These functions do no I/O.

`told` has an entry BUNDLE/EVENT/DIGEST for each fact that a message has covered. The entries stay
until the bundle is ready again, so a retry that fails in other words is not told twice.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from flotil.controller.bundle.revisions import digest
from flotil.controller.notify.observation import BundleState, Fact, Observation, Progress
from flotil.notify.commit_status import MAX_DESCRIPTION
from flotil.notify.messages import line_of, shorten
from flotil.notify.repositories import Commit
from flotil.notify.subscriptions import PROJECT, Subscription
from flotil.spec.notify_status import BundleNews, CommitState, CommitStatus, DestinationStatus

_TROUBLES = ("failure", "rollback", "drift")
_MAX_TOLD = 8  # For each bundle and event.
_MAX_WAITING = 10
_MAX_BYTES = 200_000
_LONGEST_BATCH = 600.0


@dataclass
class Debouncer:
    """Remembers since when each state has been seen. A new leader starts again, and only waits."""

    settle: float
    outage: float
    """How long a fact that may pass must last."""
    now: float = 0.0
    wake_in: float | None = None
    _since: dict[str, float] = field(default_factory=dict)
    _before: dict[str, float] = field(default_factory=dict)

    def begin(self, now: float) -> None:
        """Start a pass. What it does not ask about is forgotten."""
        self.now, self.wake_in, self._before, self._since = now, None, self._since, {}

    def has_lasted(self, key: str, seconds: float) -> bool:
        left = self._since.setdefault(key, self._before.get(key, self.now)) + seconds - self.now
        if left > 0:
            self.wake_in = min(left, self.wake_in or left)
        return left <= 0


class _Item(NamedTuple):
    state: BundleState
    fact: Fact
    entry: str


def due_news(
    observation: Observation, subscription: Subscription, told: Sequence[str], clock: Debouncer
) -> tuple[list[BundleNews], tuple[str, ...]]:
    """Return the news for one message, if one is due, and the entries of `told` after it.

    News is held back while another bundle or cluster is busy, for as long as a run there may take.
    """
    states = _covered(observation, subscription)
    is_finished = all(each.progress in (Progress.READY, Progress.IDLE) for each in states)
    items = [
        item
        for state in states
        for item in _untold(state, _entries_of(state, told), is_finished)
        if not item.fact.may_pass or clock.has_lasted(item.entry, clock.outage)
    ]
    is_settled = [clock.has_lasted(each.entry, clock.settle) for each in items]
    if busy := [each.timeout for each in states if each.progress is Progress.BUSY]:
        patience = min(max(busy), _LONGEST_BATCH) + clock.outage
        items = items if any(clock.has_lasted(each.entry, patience) for each in items) else []
    if not all(is_settled):
        items = []
    news, after = [], []
    for state in states:
        own = [each for each in items if each.state is state]
        kept = [each for each in _entries_of(state, told) if not _is_withdrawn(state, each, clock)]
        after += _told_after(state, kept, own)
        wants = subscription.wants(state.name)
        for item in own:
            if event := next((each for each in item.fact.events if each in wants), None):
                cause, revision = item.fact.cause, state.revision
                news.append(
                    BundleNews(bundle=state.name, event=event, cause=cause, revision=revision)
                )
    return news, tuple(after)


def _covered(observation: Observation, subscription: Subscription) -> list[BundleState]:
    return [each for each in observation.states if subscription.wants(each.name)]


def _entries_of(state: BundleState, told: Sequence[str]) -> list[str]:
    return [each for each in told if each.startswith(f"{state.name}/")]


def _entry(state: BundleState, fact: Fact) -> str:
    return f"{state.name}/{fact.events[0]}/{digest(fact.key)}"


def _event_in(entry: str) -> str:
    return entry.split("/")[1]


def _untold(state: BundleState, told: Sequence[str], is_finished: bool) -> Iterator[_Item]:
    for fact in state.facts:
        if (entry := _entry(state, fact)) not in told:
            yield _Item(state, fact, entry)
    if state.progress is not Progress.READY:
        return
    success = f"{state.name}/success/{state.changed_at}"
    is_new = state.name != PROJECT and all(e < success for e in told if _event_in(e) == "success")
    if any(_event_in(each) in _TROUBLES for each in told):
        fact = Fact(("recovery", "success") if is_new else ("recovery",), "", state.summary)
        yield _Item(state, fact, success)
    elif is_new and is_finished:
        yield _Item(state, Fact(("success",), "", state.summary), success)


def _is_withdrawn(state: BundleState, entry: str, clock: Debouncer) -> bool:
    """Whether an approval is no longer asked for. A retry or a failure only hides it."""
    if _event_in(entry) != "approval" or any(entry == _entry(state, e) for e in state.facts):
        return False
    events = {fact.events[0] for fact in state.facts}
    awaits_others = state.progress is Progress.WAITING and events == {"approval"}
    is_gone = state.progress is Progress.READY or awaits_others
    return is_gone and clock.has_lasted(f"withdrawn/{entry}", clock.outage)


def _told_after(state: BundleState, told: list[str], items: Sequence[_Item]) -> list[str]:
    entries = [*told, *(each.entry for each in items)]
    if any(_event_in(each.entry) == "success" for each in items):
        current = [_entry(state, fact) for fact in state.facts]
        newest = max(each for each in entries if _event_in(each) == "success")
        return [newest, *(each for each in entries if each in current)]
    current = [_entry(state, fact) for fact in state.facts]
    return [
        each
        for index, each in enumerate(entries)
        if each in current
        or sum(_event_in(later) == _event_in(each) for later in entries[index:]) <= _MAX_TOLD
    ]


def with_commits(
    observation: Observation,
    subscription: Subscription,
    entry: DestinationStatus,
    clock: Debouncer,
    link: str,
) -> DestinationStatus:
    """Queue each change of a commit's status.

    A commit that has failed is not pending again at a retry. One that has succeeded fails only if
    it is rolled back, since a cluster's later outage says nothing about it.
    """
    states = _covered(observation, subscription)
    bundles = [each for each in states if each.name != PROJECT]
    owners = [each for each in states if (each.name == PROJECT) == subscription.is_for_project]
    verdict = _verdict(bundles, clock)
    wanted = {commit: verdict for each in owners for commit in each.commits}
    for commit in observation.refused:
        cause = next((fact.cause for fact in observation.states[0].facts), "")
        wanted[commit] = "failure", cause
    is_undone = any("rollback" in fact.events for each in bundles for fact in each.facts)
    known = {(each.repository, each.commit): each for each in entry.commits}
    current, changes = [], []
    for commit, found in wanted.items():
        old = known.pop(_key(commit), None)
        if found and (old is None or _may_follow(old, *found, is_undone)):
            old = CommitStatus(
                repository=commit.repository.address,
                commit=commit.sha,
                state=found[0],
                description=shorten(found[1], MAX_DESCRIPTION),
                context=subscription.context,
                link=link,
            )
            changes.append(old)
        current += [old] if old else []
    changes += [
        replace(each, state="superseded", description="A later commit has taken its place")
        for each in known.values()
        if each.state == "pending"
    ]
    changed = {(each.repository, each.commit) for each in changes}
    unsent = [each for each in entry.unsent if (each.repository, each.commit) not in changed]
    return replace(entry, commits=tuple(current), unsent=(*unsent, *changes))


def _key(commit: Commit) -> tuple[str, str]:
    return commit.repository.address, commit.sha


def _verdict(states: Sequence[BundleState], clock: Debouncer) -> tuple[CommitState, str] | None:
    active = [each for each in states if each.progress is not Progress.IDLE]
    facts = [(each, fact) for each in active for fact in each.facts]
    for events, state in (({"failure", "rollback"}, "failure"), ({"approval"}, "pending")):
        for each, fact in facts:
            is_about_commit = fact.events[0] in events and each.progress is not Progress.READY
            seconds = clock.outage if fact.may_pass else clock.settle
            if is_about_commit and clock.has_lasted(_entry(each, fact), seconds):
                news = BundleNews(bundle=each.name, event=fact.events[0], cause=fact.cause)
                return "failure" if state == "failure" else "pending", line_of(news)
    if all(each.progress is Progress.READY for each in active):
        return ("success", "Rolled out") if active else None
    return "pending", "Rolling out"


def _may_follow(old: CommitStatus, state: CommitState, text: str, is_undone: bool) -> bool:
    if old.state == "pending":
        return (state, shorten(text, MAX_DESCRIPTION)) != (old.state, old.description)
    return state == "success" if old.state == "failure" else state == "failure" and is_undone


def bounded(entries: Sequence[DestinationStatus], oldest: str) -> tuple[DestinationStatus, ...]:
    """Drop what has waited since before `oldest`, and the oldest of what does not fit."""
    found = [
        replace(
            each,
            messages=tuple(m for m in each.messages if m.time >= oldest)[-_MAX_WAITING:],
            unsent=each.unsent[-_MAX_WAITING:],
        )
        for each in entries
    ]
    while len(msgspec.json.encode([each.messages for each in found])) > _MAX_BYTES:
        index = max(range(len(found)), key=lambda at: len(found[at].messages))
        found[index] = replace(found[index], messages=found[index].messages[1:])
    return tuple(found)
