"""A wait evaluates only the conditions whose objects changed, and ends when all hold at once."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from flotil import CheckError, InputError
from flotil.engine.wait import conditions
from flotil.engine.wait.conditions import WaitCondition, await_conditions
from flotil.engine.wait.selection import NOT_READ_YET, ObjectQuery
from tests.support.harness import eventually


@pytest.fixture
def watchers(monkeypatch):
    following = {}

    class Watcher:
        def __init__(self, _, query, notify):
            self.name, self.notify, self.reason, self.error = query.name, notify, NOT_READ_YET, None

        def report(self, reason):
            self.reason = reason
            self.notify()

        async def follow(self):
            following[self.name] = self
            try:
                await asyncio.Future()
            finally:
                del following[self.name]

    monkeypatch.setattr(conditions, "QueryWatcher", Watcher)
    return following


def named(name):
    return ObjectQuery(context=None, api_version="v1", kind="A", namespace="", name=name)


def start(**tests):
    async def for_context(_):
        return run

    report = SimpleNamespace(progress=lambda _: None)
    run = SimpleNamespace(cluster="a", phase="", report=report, for_context=for_context)
    listed = [WaitCondition(title, None, test) for title, test in tests.items()]
    return run, asyncio.create_task(await_conditions(run, listed, CheckError))


async def test_a_change_costs_one_evaluation_and_can_undo_a_condition(watchers):
    calls = Counter()

    def reading(name):
        return lambda lookup: calls.update([name]) or lookup(named(name)).reason

    run, task = start(**{name: reading(name) for name in "abc"})
    await eventually(lambda: len(watchers) == 3)
    for name, reason, phase in [
        ("b", "down", "b: down (and for 2 more)"),
        ("b", None, f"a: {NOT_READ_YET} (and for 1 more)"),
        ("a", None, f"c: {NOT_READ_YET}"),
        ("b", "down", "b: down (and for 1 more)"),
        ("c", None, "b: down"),
    ]:
        watchers[name].report(reason)
        await eventually(lambda phase=phase: run.phase == f"waiting for {phase}")
    assert calls == {"a": 2, "b": 4, "c": 2}
    watchers["b"].report(None)
    await task
    assert not watchers


async def test_what_changes_during_an_evaluation_is_not_missed(watchers):
    async def last(lookup):
        if (reason := lookup(named("b")).reason) is None:
            watchers["a"].report("down")
        return reason

    run, task = start(a=lambda lookup: lookup(named("a")).reason, b=last)
    await eventually(lambda: len(watchers) == 2)
    watchers["a"].report(None)
    await eventually(lambda: run.phase == f"waiting for b: {NOT_READ_YET}")
    watchers["b"].report(None)
    await eventually(lambda: task.done() or run.phase == "waiting for a: down")
    watchers["a"].error = InputError("refused")
    watchers["a"].notify()
    with pytest.raises(CheckError, match="a: refused"):
        await task


async def test_only_what_a_condition_still_reads_is_watched(watchers):
    def indirect(lookup):
        return lookup(named(lookup(named("pointer")).reason)).reason

    _, task = start(a=indirect)
    await eventually(lambda: "pointer" in watchers)
    for name in "xyx":
        watchers["pointer"].report(name)
        await eventually(lambda name=name: watchers.keys() == {"pointer", name})
    watchers["x"].report(None)
    await task
