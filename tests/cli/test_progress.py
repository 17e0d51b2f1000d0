import asyncio

from flotil.cli.progress import Progress
from flotil.engine import events
from flotil.engine.changes import Action
from flotil.engine.errors import ApplyError
from tests.cli.builders import change, plan, ref, report

PLAN = plan(
    change(Action.DELETE, "old"), change(Action.CREATE, "new"), change(Action.UNCHANGED, "same")
)


def follow(outcome, *steps):
    progress = Progress(outcome)
    for kind, fields in steps:
        progress.on_event(kind(cluster="prod", **fields))
    return progress


def test_plain_lines_leave_out_what_did_not_change_or_wait():
    outcome = report()
    follow(
        outcome,
        (events.Queued, {"holder": "process 7"}),
        (events.Planned, {"plan": PLAN}),
        (events.Applied, {"ref": ref("same"), "outcome": "unchanged"}),
        (events.Applied, {"ref": ref("new"), "outcome": "created"}),
        (events.Warned, {"message": "old API"}),
        (events.Ready, {"ref": ref("same")}),
        (events.Waiting, {"ref": ref("new"), "reason": "0 of 1"}),
        (events.Ready, {"ref": ref("new")}),
        (events.Deleted, {"ref": ref("old")}),
    )
    assert outcome.out.file.text == ""
    assert outcome.err.file.text.splitlines() == [
        "waiting for the lock, held by process 7",
        "prod: plan: 1 to delete, 1 to create, 1 unchanged",
        "ConfigMap/shop/new created",
        "warning: old API",
        "ConfigMap/shop/new waiting: 0 of 1",
        "ConfigMap/shop/new ready",
        "ConfigMap/shop/old deleted",
    ]


def test_only_the_first_failures_are_named_and_without_their_cause():
    outcome = report()
    errors = [ApplyError("prod", ref(f"n{n}"), "denied") for n in range(100)]
    progress = follow(outcome, *((events.Failed, {"error": error}) for error in errors))
    assert outcome.err.file.text.splitlines() == [f"ConfigMap/shop/n{n} failed" for n in range(5)]
    progress.on_event(events.Ready(cluster="prod", ref=ref("n0")))
    assert progress.errors == errors[1:]


async def test_the_panel_shows_counts_and_waits_as_plain_text():
    outcome = report(terminal=True)
    progress = follow(
        outcome,
        (events.Planned, {"plan": PLAN}),
        (events.Applied, {"ref": ref("[/new]"), "outcome": "created"}),
        (events.Waiting, {"ref": ref("new"), "reason": "[/red] :x: \x1b]0;title\x07"}),
    )
    await asyncio.sleep(0)
    progress.on_event(events.Deleted(cluster="prod", ref=ref("old")))
    progress.close()
    shown = outcome.err.file.text
    assert "1/2 applied, 0/2 ready, 0/1 deleted" in shown
    assert "ConfigMap/shop/[/new] created" in shown
    assert r"waiting for ConfigMap/shop/new: [/red] :x: \x1b]0;title\x07" in shown
    assert shown.count("ConfigMap/shop/old deleted") == 1
