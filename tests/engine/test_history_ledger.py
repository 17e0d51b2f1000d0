"""What a history keeps, and that its stored formats open."""

import json
import random
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from flotil.engine import BundleId, HistoryRecord, Inventory, RecordedError, Rendered, records_of
from flotil.engine.history import ledger, snapshot
from flotil.engine.history.archive import Archive, compress
from flotil.engine.history.extract import extract
from flotil.engine.history.records import History
from flotil.manifests import Manifest, Origin
from flotil.spec import BundleSpec
from flotil.util.masking import DerivedValue, GeneratedValue
from tests.support import objects as o

FIXTURE = json.loads((Path(__file__).parent / "fixtures" / "history-format-1.json").read_text())


def after(history, content, outcome="succeeded", **fields):
    if outcome == "failed":
        fields.setdefault("errors", (RecordedError("wait", "x" * 600),))
    record = HistoryRecord(
        number=ledger.next_number(history),
        time=datetime.now(UTC),
        outcome=outcome,
        content=content or ledger.next_number(history),
        digest="ab",
        **fields,
    )
    return ledger.trim(ledger.add(history, replace(record, fingerprint=str(record.content))))


@pytest.mark.parametrize("limit", [2, 10])
def test_failures_and_repairs_never_displace_a_good_revision(limit):
    rng, history, good = random.Random(limit), History(format=1, limit=limit), []
    for _ in range(300):
        if not good or rng.random() < 0.06:
            history = after(history, 0)
            good.append(history.records[-1].content)
        else:
            outcome = rng.choice(["failed", "interrupted"])
            history = after(history, *rng.choice([(0, outcome), (good[-1],), (good[-1], outcome)]))
        stored = {each.content for each in history.records if each.good and each.stored}
        assert stored == set(good[-limit:])
        assert len({each.content for each in history.records if each.stored}) <= limit + 3
        assert len(history.records) <= 46


def test_the_header_stays_small_whatever_the_limit():
    history = History(format=1, limit=1000)
    for _ in range(60):
        history = after(history, 0, approvals=("x" * 600,) * 10)
    assert len(msgspec.json.encode(history)) < 200 * 1024
    assert history.records[-1].number == 60


def test_revisions_that_were_not_awaited_leave_the_last_one_seen_ready():
    history = after(History(format=1, limit=2), 0)
    for _ in range(5):
        history = after(history, 0, waited=False)
    assert [each.number for each in history.records if each.stored] == [1, 5, 6]


def test_a_soak_that_passes_outweighs_one_that_failed():
    history = ledger.reject(after(History(format=1, limit=2), 0), [1], "soak")
    history = after(history, 1)
    assert not any(each.good for each in history.records)
    newest, *_ = records_of(Inventory(header=ledger.after_soak(history.in_header({}))))
    assert (newest.number, newest.good, newest.stored) == (3, True, True)


def test_a_later_format_is_left_alone_and_a_damaged_one_starts_again():
    later = {"history": {"format": 2, "records": "new"}}
    assert History.of(Inventory(header=later)).in_header(later) == later
    assert records_of(Inventory(header={"history": {"format": 1, "records": [{}]}})) == ()


class Secrets:
    concurrency = 4

    async def get(self, _, namespace, name):
        where = {(s["metadata"]["namespace"], s["metadata"]["name"]): s for s in FIXTURE["secrets"]}
        return where.get((namespace, name))


async def test_format_1_opens():
    failed, encrypted, plain = records_of(Inventory(header=FIXTURE["header"]))
    assert (failed.outcome, failed.errors[0].object.name, plain.good) == ("failed", "bad", True)
    archive = Archive(Secrets(), BundleId("shop", "history-1"))
    first = snapshot.decode(await archive.read(plain.digest), BundleSpec())
    assert (first.manifests[0].body["data"], first.spec.delete_data) == ({"version": "v1"}, True)
    second = snapshot.decode(await archive.read(encrypted.digest), BundleSpec())
    assert second.manifests[2].body["stringData"] == {"password": "correct-horse-battery"}


async def test_only_secrets_that_are_in_an_object_are_stored():
    body = o.config_map("a", url="db://user:in-a-url@host", sum="derived", random="generated")
    used = {"in-a-url", DerivedValue("derived"), GeneratedValue.of("generated", "inputs")}
    rendered = Rendered(
        manifests=[Manifest(body, Origin("a.yaml"))], secrets=frozenset({*used, "never-rendered"})
    )
    plain = snapshot.encode(rendered, BundleSpec(vars={"TOKEN": "only-in-the-bundle"}))
    assert b"only-in-the-bundle" not in plain
    read = snapshot.decode(await compress(plain), BundleSpec())
    assert {(each, type(each)) for each in read.secrets} == {(each, type(each)) for each in used}


def test_only_a_managers_own_fields_are_extracted():
    ports = [{"port": 80, "protocol": "TCP", "nodePort": 1}, {"port": 81, "protocol": "TCP"}]
    live = o.with_meta(o.service("web", ports=ports, type="NodePort"), finalizers=["a", "b"])
    fields = {
        "f:metadata": {"f:finalizers": {'v:"b"': {}}},
        "f:spec": {"f:ports": {'k:{"port":80,"protocol":"TCP"}': {".": {}, "f:port": {}}}},
    }
    expected = o.obj("v1", "Service", "web", spec={"ports": [{"port": 80}]})
    assert extract(live, fields) == o.with_meta(expected, finalizers=["b"])
