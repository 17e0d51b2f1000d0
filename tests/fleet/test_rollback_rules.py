"""Which record a rollback returns to, and which clusters go back."""

from datetime import UTC, datetime, timedelta

import pytest

from flotil import engine
from flotil.engine import HistoryRecord, RollbackError, last_change, rollback_target
from flotil.fleet.policy import rollback as rules
from flotil.fleet.policy.stage_gates import RolloutStage
from flotil.kube import UnreachableError
from flotil.manifests import ObjectRef

START = datetime(2026, 1, 1, tzinfo=UTC)
WEB = ObjectRef("apps", "Deployment", "shop", "web")


def history(text, **last):
    """Each word is a run. Its letter is the revision, and a digit varies only the secret values.

    `!` marks a failure, `?` a failure before any write, `<N` a rollback and `@T` the time.
    """
    records, contents = [], {}
    for number, word in enumerate(text.split(), 1):
        word, _, time = word.partition("@")
        word, _, to = word.partition("<")
        name, succeeded = word.rstrip("!?"), word[-1] not in "!?"
        fields = {
            "number": number,
            "time": START + timedelta(seconds=int(time or number)),
            "outcome": "succeeded" if succeeded else "failed",
            "revision": name[0],
            "content": contents.setdefault(name, number),
            "wrote": word[-1] != "?",
            "good": succeeded,
            "digest": "stored",
            "rollback_to": int(to) if to else None,
        }
        for each in records[int(to) :] if to else ():
            each["good"] &= each["content"] == fields["content"]
        records.append(fields)
    records[-1] |= last
    return [HistoryRecord(**fields) for fields in reversed(records)]


@pytest.mark.parametrize(
    ("runs", "target"),
    [
        ("a b c", 2),
        ("a b c!", 2),
        ("a b! c!", 1),
        ("a b b b", 1),  # Drift was repaired.
        ("a b b!", 1),
        ("a b a?", 1),  # The revert could not be applied.
        ("a b b2", 2),
        ("a b c b<2", 2),
        ("a b c b!<2", 2),
        ("a b c a!<1", 1),
        ("a b c b<2 b", 2),
        ("a b c b<2 d?", 2),
        ("a b c b<2 d", 4),
        ("a b c b<2 c", 4),
    ],
)
def test_the_target(runs, target):
    assert rollback_target("paris", history(runs)).number == target


@pytest.mark.parametrize(
    ("records", "to", "problem"),
    [
        ([], None, "no earlier good revision"),
        (history("a a"), None, "no earlier good revision"),
        (history("a! b"), None, "no earlier good revision"),
        (history("a b"), 3, "no record 3"),
        (history("a b", digest="", unstored="no Secrets"), 2, "not stored: no Secrets"),
    ],
)
def test_there_is_no_target(records, to, problem):
    with pytest.raises(RollbackError, match=problem):
        rollback_target("paris", records, to)


def going_back(**clusters):
    changes = {n: last_change(history(h) if isinstance(h, str) else h) for n, h in clusters.items()}
    return "".join(rules.clusters_to_roll_back(changes))


def test_only_the_clusters_that_took_the_last_release_go_back():
    assert going_back(x="a b c", y="a b c!", z="a b") == "xy"
    assert going_back(x="a b c b<2", y="a b c", z="a b") == "xy"
    assert going_back(x="a b c b<2", z="a b") == "x"
    # z never left the revision that x was reverted to.
    assert going_back(x="a b c b", y="a b c b@5", z="a b") == "xy"
    assert going_back(x="a b b2", z="a b") == "x"
    assert going_back(x="a b c", z="b@9") == "x"


@pytest.mark.parametrize(
    ("mark", "expected"),
    [({"rollout": "1"}, "xy"), ({"commit": "1"}, "xy"), ({"commit": "1", "dirty": True}, "y")],
)
def test_clusters_with_revisions_of_their_own_share_a_run_or_a_commit(mark, expected):
    assert going_back(x=history("a b", **mark), y=history("m n@3", **mark), z="p q@1") == expected


def test_later_stages_alone_do_not_show_which_release_is_the_last():
    def is_in_doubt(*histories):
        return rules.may_hide_newer_change([last_change(each) for each in histories])

    assert is_in_doubt(history("a b", stage=1), history("a b", stage=2))
    assert not is_in_doubt(history("a b", stage=1), history("a b"))
    assert not is_in_doubt(history("a b!", stage=1))


def test_a_tolerated_failure_does_not_fail_the_release():
    stages = [RolloutStage(name="all", clusters=("x", "y", "z"), max_failures=1)]
    assert not rules.fails_release(stages, ["x"])
    assert rules.fails_release(stages, ["x", "z"])
    assert rules.fails_release([RolloutStage(name="all", clusters=("x", "y"))], ["x"])


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ([engine.WaitTimeoutError("x", WEB, "")], True),
        ([engine.CheckError("x", "")], True),
        ([engine.SoakError("x", "")], True),
        ([engine.SoakError("x", "", retryable=True)], False),
        ([engine.OwnershipError("x", WEB, "")], False),
        ([engine.MassDeleteError("x", "")], False),
        ([engine.ApplyError("x", WEB, ""), UnreachableError("")], False),
        ([engine.ApplyError("x", WEB, ""), engine.LockError("x", "")], False),
    ],
)
def test_which_errors_call_for_a_rollback(errors, expected):
    assert engine.calls_for_rollback(errors) is expected
