"""Choosing two records, their masked diff, and what `status` makes of the records."""

import base64
import json
from datetime import UTC, datetime

import pytest

import flotil
from flotil.engine import Drift, HistoryError, HistoryRecord, Rendered, check_diff_request
from flotil.engine.history.diff import (
    add_secrets,
    choose_records,
    compare_manifests,
    compare_settings,
)
from flotil.engine.status import since_last_apply
from flotil.manifests import manifests_from_objects
from flotil.sources.work_tree import LocalCommit, WorkTree
from flotil.spec import spec_from_mapping
from flotil.util.masking import Masker
from tests.support import objects
from tests.support.harness import failure

NOW = datetime(2026, 1, 1, tzinfo=UTC)


def records(*words):
    """Oldest first, each as ACTION, with ! if it failed and ? if it wrote nothing."""
    return [
        HistoryRecord(
            number=number,
            time=NOW,
            action=word.rstrip("!?"),
            outcome="failed" if "!" in word else "succeeded",
            wrote="?" not in word,
            content=number,
            revision=f"{number}" * 12,
            commit=f"{number}c" * 20,
        )
        for number, word in enumerate(words, 1)
    ][::-1]


def numbers(found):
    return tuple(each and each.number for each in found)


@pytest.mark.parametrize(
    ("diff", "expected"),
    [
        (1, (None, 1)),
        ("3", (1, 3)),
        ("latest", (1, 3)),
        ((4, "222222222222"), (4, 2)),
        (("1c1c1c1", "latest"), (1, 3)),
    ],
)
def test_records_are_named_by_number_revision_or_commit(diff, expected):
    check_diff_request(diff)
    history = records("apply", "apply!?", "apply", "repair")
    assert numbers(choose_records("c", history, diff)) == expected


def test_what_names_no_kept_record_is_refused():
    for diff in (0, "", "abc", ("1", ""), (1, 2, 3), "1\n"):
        with pytest.raises(flotil.InputError):
            check_diff_request(diff)
    trimmed = records("apply", "apply")[:1]
    for diff in (9, 2, (1, 2)):
        with pytest.raises(HistoryError):
            choose_records("c", trimmed, diff)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("apply apply!", (2, None)),
        ("apply! apply", (None, None)),
        ("apply apply! repair", (None, None)),
        ("apply apply! rollback repair", (2, 3)),
        ("apply apply rollback repair! repair", (None, 3)),
        ("apply apply rollback apply!?", (4, 3)),
        ("apply apply rollback apply!", (4, None)),
        ("apply apply! rollback apply", (None, None)),
    ],
)
def test_status_tells_of_the_failure_and_the_rollback_that_still_matter(words, expected):
    assert numbers(since_last_apply(records(*words.split()))) == expected


def rendered(*bodies, secrets=(), spec=None):
    manifests = manifests_from_objects(bodies)
    return Rendered(manifests=manifests, secrets=frozenset(secrets), spec=spec)


def test_a_diff_shows_what_changed_and_no_secret_of_either_side():
    def side(password, token, version, *more):
        config = objects.config_map("c", url=f"db://u:{password}@h", token=token, version=version)
        config = objects.annotated(config, {"checksum/secret": password.encode().hex()})
        return rendered(config, objects.secret("s", password=password), *more, secrets=[token])

    values = "first-Passw0rd-0001", "old-token", "other-Passw0rd-0002", "new-token"
    old = side(*values[:2], "1", objects.config_map("gone"))
    new = side(*values[2:], "2", objects.config_map("copy", was=values[1]))
    masker = Masker()
    for each in (old, new):
        add_secrets(masker, each)
    changes = compare_manifests(masker, old, new, "shop")
    assert [(c.action, str(c.ref), len(c.fields)) for c in changes[:3]] == [
        ("delete", "ConfigMap/shop/gone", 0),
        ("update", "ConfigMap/shop/c", 4),
        ("update", "Secret/shop/s", 1),
    ]
    assert flotil.FieldChange("change", "data.version", "1", "2") in changes[1].fields
    for value in values:
        for form in (value, value.encode().hex(), base64.b64encode(value.encode()).decode()):
            assert form not in repr(changes)


def test_changed_settings_are_shown_without_the_values_of_their_patches():
    def side(token, wait):
        rule = {"target": {"name": "a"}, "wait": wait}
        rule["patchBeforeDelete"] = {"data": {"token": token}}
        return rendered(spec=spec_from_mapping({"objects": [rule]}))

    found = compare_settings(Masker(), side("first-token", True), side("other-token", False))
    assert {(each.before, each.after) for each in found} == {
        (True, False),
        ("*** (before)", "*** (after)"),
    }


@pytest.mark.long
async def test_status_tells_a_pending_upgrade_from_drift(app, kube):
    def manifests(version):
        maps = (objects.config_map(name, v=version) for name in ("new", "both"))
        return *maps, objects.config_map("edited", v="1"), objects.secret("login", pin=version * 9)

    await app.apply(*manifests("1"))
    upgrade = app.bundle(*manifests("2"), objects.config_map("added"))
    passed = await flotil.check(upgrade, app.cluster)
    assert passed.ok
    assert passed.status.pending_revision == (await flotil.plan(upgrade, app.cluster)).revision
    for name in ("both", "edited"):
        await kube.patch(objects.config_map(name), {"data": {"v": "by hand"}})
    failed = await flotil.check(upgrade, app.cluster)
    assert not failed
    assert {each.ref.name: each.drift for each in failed.status.objects} == {
        **dict.fromkeys(("new", "added", "login"), Drift.PENDING),
        **dict.fromkeys(("both", "edited"), Drift.DRIFTED),
    }


@pytest.mark.long
async def test_status_gives_the_cause_of_the_last_failure_until_an_apply_succeeds(app):
    good, bad = objects.config_map("a"), objects.config_map("b", **{"not a key": "1"})
    await app.apply(good)
    await failure(app.apply(good, bad))
    found = await flotil.check(app.bundle(good, bad), app.cluster)
    assert not found.ok
    assert "not a key" in found.status.last_failure.errors[0]
    await app.apply(good, objects.config_map("b"))
    found = await flotil.check(app.name, app.cluster, namespace=app.namespace)
    assert (found.problems, found.status.last_failure) == ((), None)


@pytest.mark.long
async def test_a_value_that_became_secret_later_is_masked_in_an_earlier_diff(app):
    password = "S3cret-later-0123456789"
    await app.apply(objects.config_map("a", v="1"))
    await app.apply(objects.config_map("a", v="2", password=password))
    await app.apply(objects.config_map("a", v="2"), objects.secret("s", password=password))
    found = await flotil.history(app.name, app.cluster, namespace=app.namespace, diff=2)
    assert [each.number for each in found] == [3, 2, 1]
    [change] = found.diff.changes
    assert {each.path: each.after for each in change.fields} == {
        "data.v": "2",
        "data.password": "***",
    }


@pytest.mark.long
async def test_an_unchanged_run_does_not_ask_git(app, tmp_path, monkeypatch):
    asked = []

    async def describe(tree):
        asked.append(tree)
        return LocalCommit("c" * 40, dirty=True)

    monkeypatch.setattr(WorkTree, "describe", describe)
    (tmp_path / "a.json").write_text(json.dumps(objects.config_map("a")))
    bundle = flotil.Bundle.from_path(tmp_path, name=app.name, namespace=app.namespace)
    assert (await flotil.apply(bundle, app.cluster)).commit == "c" * 40
    asked.clear()
    await flotil.plan(bundle, app.cluster)
    await flotil.apply(bundle, app.cluster)
    status = await flotil.status(bundle, app.cluster)
    assert (asked, status.commit, status.dirty) == ([], "c" * 40, True)
