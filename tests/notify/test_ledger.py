"""Which states make a message or change a commit's status, on a simulated clock."""

import random

import msgspec
import pytest

from flotil.controller.notify import ledger
from flotil.controller.notify.observation import BundleState, Fact, Observation, Progress
from flotil.notify import messages
from flotil.notify.repositories import Commit, parse_repository
from flotil.notify.subscriptions import PROJECT, merge
from flotil.spec import spec_from_mapping
from flotil.spec.notify_status import BundleNews, DestinationStatus
from tests.notify.sinks import ALL, to

FACTS = {
    "failed": ("failure",),
    "outage": ("failure",),
    "undone": ("rollback", "failure"),
    "gated": ("approval",),
    "drifted": ("drift",),
}
REPOSITORY = parse_repository("https://git.test/a/b")


def state(name, word):
    """A word is a state and the number of a release, as in failed2."""
    kind, number = word[:-1], word[-1]
    progress = {"ready": Progress.READY, "busy": Progress.BUSY, "idle": Progress.IDLE}
    cause = "" if kind == "gated" else str(random.random())  # Retries fail in other words.
    return BundleState(
        name=name,
        progress=progress.get(kind, Progress.WAITING),
        facts=(Fact(FACTS[kind], number, cause, kind == "outage"),) if kind in FACTS else (),
        changed_at=number,
        commits=(Commit(REPOSITORY, number * 40),),
    )


def entries(*listed):
    return spec_from_mapping({"notify": list(listed)}).notify


def play(steps, entry, *, restarts=False):
    """Each step lasts 10 s, and has a word for each bundle, with + between them."""
    names = "abc"[: steps.split()[0].count("+") + 1]
    [subscription] = merge(dict.fromkeys(names, entries(entry))).values()
    clock, record, said, now = ledger.Debouncer(1, 60), DestinationStatus(id="", secret=""), [], 0
    for step in steps.split():
        clock = ledger.Debouncer(1, 60) if restarts else clock
        for _ in range(5):
            clock.begin(now := now + 2)
            seen = Observation(states=tuple(map(state, names, step.split("+"))))
            if subscription.provider:
                record = ledger.with_commits(seen, subscription, record, clock, "")
                said += [f"{each.state}{each.commit[0]}" for each in record.unsent]
                record = msgspec.structs.replace(record, unsent=())
                continue
            news, told = ledger.due_news(seen, subscription, record.told, clock)
            said += ["+".join(each.event for each in news)] if news else []
            record = msgspec.structs.replace(record, told=told)
    return " ".join(said), record


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("steps", "events", "told"),
    [
        ("busy1 ready1 ready1 busy2 ready2", (), ""),
        ("busy1 ready1 busy1 ready1 busy2 ready2", ALL, "success success"),
        ("failed1 busy1 failed1 idle1 failed1 ready1 ready1", (), "failure recovery"),
        ("failed1 failed2 ready3 failed3 ready3", ALL, "failure failure recovery failure recovery"),
        ("failed1 ready2", ("success",), "success"),
        ("failed1 ready1", ("recovery",), "recovery"),
        ("gated1 busy1 gated1 gated2 ready2", (), "approval approval"),
        ("undone1 undone1 ready2", (), "rollback recovery"),
        ("undone1", ("failure",), "failure"),
        ("drifted1 busy1 drifted1 ready1", (), "drift recovery"),
        ("ready1 outage1 outage1 ready1", (), ""),
        ("failed1+busy1 failed1+failed1", (), "failure+failure"),
        ("failed1+failed1 ready2+busy2 ready2+ready2", (), "failure+failure recovery+recovery"),
        ("ready1+busy1 ready1+soaking1 ready1+ready1", ALL, "success+success"),
        ("failed1+failed1 ready2+failed1", (), "failure+failure recovery"),
        ("failed1+busy1 ready1+ready1", (), ""),
    ],
)  # fmt: skip
def test_each_change_of_state_is_told_once(steps, events, told, restarts):
    assert play(steps, to("chat", *events), restarts=restarts)[0] == told


def test_what_lasts_is_told_in_the_end():
    assert play("outage1 " * 7 + "ready1", to())[0] == "failure recovery"
    assert play("failed1+busy1 " * 36, to())[0] == ""
    assert play("failed1+busy1 " * 37, to())[0] == "failure"


@pytest.mark.parametrize(
    ("between", "told"),
    [("ready1 " * 7, 2), ("gated3 " * 7, 3), ("ready1", 1)]
    + [(f"{word}2 " * 7, 1) for word in ("gated", "busy", "idle", "failed", "soaking")],
)
def test_an_approval_is_told_again_only_after_it_was_withdrawn(between, told):
    steps = f"ready1 gated2 {between} gated2 gated2"
    assert play(steps, to("chat", "approval"))[0].split() == ["approval"] * told


def test_the_record_stays_small():
    said, record = play(" ".join(f"failed{each}" for each in "abcdefghijklmnop"), to())
    assert (said.count("failure"), len(record.told)) == (16, 8)


@pytest.mark.parametrize(
    ("steps", "statuses"),
    [
        ("busy1 ready1 busy1 failed1 drifted1 ready1", "pending1 success1"),
        ("busy1 failed1 busy1 failed1 ready1", "pending1 failure1 success1"),
        ("busy1 gated1 gated1 busy2 ready2", "pending1 pending1 pending2 superseded1 success2"),
        ("ready1 undone1 busy2", "success1 failure1 pending2"),
        ("idle1 ready1 idle1", "success1"),
    ],
)
def test_a_commits_status_follows_its_rollout(steps, statuses):
    assert play(steps, to(commitStatus={"provider": "gitea"}))[0] == statuses


def test_a_secret_that_several_lists_name_is_one_destination():
    lists = {"a": entries(to("chat", "success"), to("team")), "b": entries(to("chat")), "c": ()}
    chat, team = merge(lists, "platform", entries(to("chat", "failure"))).values()
    assert (chat.wants("a"), chat.wants("c")) == ({"failure", "success"}, {"failure"})
    assert (team.wants("b"), team.wants(PROJECT)) == (set(), {"failure", "recovery"})


def test_a_dead_destination_cannot_fill_the_status():
    news = [BundleNews(bundle="a", event="failure", cause="x" * 5000)] * 50
    waiting = tuple(messages.compose(news, id=str(n), kind="Bundle", name="a") for n in range(12))
    full = [DestinationStatus(id=str(n), secret="", messages=waiting) for n in range(10)]
    kept = ledger.bounded(full, oldest="2000")
    assert len(msgspec.json.encode(kept)) < 210_000
    assert {each.messages[-1].id for each in kept} == {"11"}
    assert not ledger.bounded(full, oldest="9999")[0].messages
