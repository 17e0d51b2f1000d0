"""Which record a hub returns a cluster to, while its newest change is not known to be ready."""

from datetime import UTC, datetime

import pytest

from flotil.controller.bundle.revisions import change_digest
from flotil.controller.target.rollback import destination
from flotil.engine import HistoryRecord
from flotil.spec.status import ContentChange, PinnedContent, TargetStatus

CHANGE = ContentChange(previous="1-a", rollout_id="2-b")
OWN = change_digest("uid", CHANGE)
PIN = PinnedContent(content="good", rollout_id="1-a", record=1, stored="a1")


def record(number, content, rollout="", good=True, action="apply"):
    return HistoryRecord(
        number=number,
        time=datetime(2026, 1, number, tzinfo=UTC),
        outcome="succeeded" if good else "failed",
        action=action,
        rollout=rollout,
        good=good,
        content=content,
        digest=f"a{content}",
    )


@pytest.mark.parametrize("pins", [(PIN,), ()], ids=["pinned", "unpinned"])
@pytest.mark.parametrize(
    "later",
    [
        pytest.param([], id="never-written"),
        pytest.param([record(2, 2, OWN, good=False)], id="failed"),
        pytest.param([record(2, 2, OWN)], id="succeeded-unreported"),
        pytest.param([record(3, 2, OWN), record(2, 2, OWN, good=False)], id="retry-succeeded"),
        pytest.param([record(3, 2, action="repair"), record(2, 2, OWN)], id="then-repaired"),
    ],
)
def test_the_change_that_is_undone_is_never_the_destination(later, pins):
    status = TargetStatus(content="bad", change=CHANGE, pinned=pins)
    pin, found = destination("paris", "uid", status, [*later, record(1, 1, "earlier")], 0)
    assert (pin, found.number) == (PIN if pins else None, 1)
