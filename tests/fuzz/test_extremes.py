"""What trying the limits has found, each in a form that is quick."""

import json

import pytest

from flotil.engine.ownership import owner_labels
from flotil.errors import FlotilError, InputError
from flotil.kube import lock
from flotil.kube.errors import CredentialError
from flotil.lifecycle.clusterdef import broker_requests, ledger, variables
from flotil.manifests import ObjectRef, dump_yaml, limits
from flotil.manifests.variables import Substitution
from flotil.readiness import Health, cel, resources
from flotil.sources import loader, parsing
from flotil.spec import document, read_bundle_file
from flotil.spec.clusterdef import BrokerSpec, RequestSpec
from flotil.spec.pivot import read_recipe
from flotil.util.masking import Masker
from tests.fuzz.limits.builders import OBJECT, load, plugin

LONG = "A" * 20_000
MANY = [f"V{number}" for number in range(2000)]
DEEP = '{"a":' * 50_000
URL = "https://a.invalid/"


def recipe(parameters=(), name="a", **given):
    steps = [{"name": "a", "move": {"objects": [{"kind": "A", "name": name}]}}]
    head = {"apiVersion": "flotil.dev/v1alpha1", "kind": "PivotRecipe", "metadata": {"name": "a"}}
    text = json.dumps({**head, "spec": {"parameters": parameters, "steps": steps}})
    read_recipe(text.encode(), "f", given, {})


def answer(text, **paths):
    return broker_requests.extract_variables(
        BrokerSpec(name="a", request=RequestSpec(url=URL), vars=paths), text
    )


def missing(names):
    raise variables.missing_error(dict.fromkeys(names, "f"))


def rule(expression, secret=False):
    return cel.assess_with_cel({"a": {}, "b": LONG}, {"current": expression}, secret=secret)


QUOTING = {
    "given parameter": lambda: recipe(**{LONG: ""}),
    "escape in a parameter": lambda: recipe(**{"\x1b[2J": ""}),
    "suggested parameter": lambda: recipe([{"name": LONG}], **{"A" * 400: ""}),
    "offered parameters": lambda: recipe([{"name": name} for name in (LONG, *MANY)], x=""),
    "needed parameters": lambda: recipe([{"name": name} for name in (LONG, *MANY)]),
    "description": lambda: recipe([{"name": "A", "description": f"\x1b{LONG}"}]),
    "undeclared parameter": lambda: recipe(name=f"${{{LONG}}}"),
    "variable's value": lambda: Substitution({LONG: "\ud800"}),
    "variable's operator": lambda: Substitution({LONG: "é"}).in_values(f"${{{LONG}:1}}", "f"),
    "template's variables": lambda: missing([LONG, *MANY]),
    "request's variable": lambda: broker_requests.render_request(
        RequestSpec(url=f"{URL}${{{LONG}}}"), "GET", {}, "f"
    ),
    "header": lambda: broker_requests.render_request(
        RequestSpec(url=URL, headers={LONG: "é"}), "GET", {}, "f"
    ),
    "answer's variable": lambda: answer("{}", **{LONG: ".a"}),
    "CEL function": lambda: cel.check_expression(f"{LONG}()", "f", secret=False),
}


@pytest.mark.parametrize("name", QUOTING)
def test_an_error_is_short_and_printable_whatever_names_it_quotes(name):
    with pytest.raises(FlotilError) as caught:
        QUOTING[name]()
    said = caught.value.message + caught.value.remedy
    assert len(said) < 2000
    assert said.isprintable()


@pytest.mark.parametrize("expression", [f"b != '{LONG}'", "a[b]"], ids=["rule", "error"])
def test_a_long_secret_in_a_verdict_is_masked_whole(expression):
    assert LONG in (message := rule(expression).message)
    assert "AAA" not in Masker([LONG]).brief(message)


@pytest.mark.parametrize("secret", [False, True])
def test_a_rule_past_the_limit_on_iterations_is_not_ready(secret):
    assert rule("lists.range(9999).all(x, true)", secret).health is Health.CURRENT
    nested = "lists.range(200).all(x, " * 4 + "true))))"
    for expression in ("lists.range(10000).all(x, true)", nested):
        verdict = rule(expression, secret)
        assert (verdict.health, verdict.reason) == (Health.IN_PROGRESS, "RuleError")
        assert "limit of 10000 iterations" in verdict.message


async def test_deep_json_from_elsewhere_is_refused(tmp_path):
    (tmp_path / "a").write_text(DEEP)
    with pytest.raises(CredentialError, match="did not print an ExecCredential"):
        await plugin("cat", str(tmp_path / "a"))
    with pytest.raises(FlotilError, match="is damaged"):
        ledger.decode(DEEP.encode(), ObjectRef("", "Secret", "a", "a"))
    with pytest.raises(FlotilError, match="more than 200 deep"):
        answer("[" * 201 + "]" * 201, A="[0]")
    notes = {"autoscaling.alpha.kubernetes.io/conditions": DEEP}
    assert resources._autoscaler_conditions({"metadata": {"annotations": notes}}) == []


def exhaust(*_):
    raise MemoryError


@pytest.mark.parametrize(
    ("module", "step", "blamed"),
    [(parsing, "read_manifests", "a.yaml"), (loader, "read_path", "the bundle's sources")],
)
async def test_sources_that_exhaust_memory_are_named(tmp_path, monkeypatch, module, step, blamed):
    (tmp_path / "a.yaml").write_text(OBJECT)
    monkeypatch.setattr(module, step, exhaust)
    with pytest.raises(InputError, match=f"{blamed}: too large for the memory"):
        await load(path=str(tmp_path))


async def test_local_sources_together_have_a_limit_on_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LOCAL_BYTES", limits.MIB)
    for name in "ab":
        (tmp_path / f"{name}.yaml").write_text(f"{OBJECT}x: [{'[],' * 2000}]")
    assert await load(path=str(tmp_path / "a.yaml"))
    monkeypatch.setattr(parsing, "_LARGE", 0)
    monkeypatch.setattr(parsing, "read_manifests", exhaust)
    with pytest.raises(InputError, match=r"b\.yaml: with this, .* limit of 1 MiB"):
        await load(path=str(tmp_path))
    with pytest.raises(InputError, match=r"^f: with this, .* limit of 1 MiB"):
        read_bundle_file(b"[]," * 4000, "f")


def test_a_refusal_that_a_reader_ignored_is_repeated():
    with limits.quota_for(None):
        assert limits.current_quota() is None  # A user's own programs get no limits.
        for _ in range(2):
            with pytest.raises(InputError, match="limit of 768 MiB"):
                limits.reserve("a", limits.LOCAL_BYTES + 1)


def test_output_that_exhausts_memory_is_named():
    with pytest.raises(InputError, match="YAML to be written: too large for the memory"):
        dump_yaml(map(exhaust, [1]))


def test_a_bundle_file_that_exhausts_memory_is_named(monkeypatch):
    monkeypatch.setattr(document, "iter_documents", exhaust)
    with pytest.raises(InputError, match=r"^f: too large for the memory"):
        read_bundle_file(b"{}", "f")


def test_deep_json_in_an_annotation_reads_as_unknown():
    deep, key = "[" * 100_000, owner_labels.BundleId("shop", "shop").key
    assert lock.lock_holder(deep) == "an unknown run"
    assert (
        owner_labels.owners_of({"labels": {key: "true"}, "annotations": {key: deep}})[key].bundle
        == ""
    )
