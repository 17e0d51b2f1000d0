import json
import re

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flotil.errors import InputError
from flotil.manifests import parse_documents
from flotil.spec import BundleSpec, fleet, read_bundle_file, spec_from_mapping
from flotil.spec import bundle as types
from tests.spec.files import FULL, GOOD, HEAD, WRONG_MEANING, WRONG_SHAPE, bundle, rule


def refusal(data):
    with pytest.raises(InputError) as caught:
        read_bundle_file(data, "b.yaml")
    return caught.value


def value_of(data):
    return parse_documents(data, "b.yaml")[0][0]


def structs_in(value):
    if isinstance(value, msgspec.Struct):
        yield value
        value = msgspec.structs.astuple(value)
    if isinstance(value, tuple):
        for item in value:
            yield from structs_in(item)


def test_a_v1alpha1_file_keeps_its_meaning():
    written = value_of(FULL.read_bytes())
    read = read_bundle_file(FULL.read_bytes(), "b.yaml")

    assert read.spec.scope == written["spec"].pop("scope")  # A default, so not encoded.
    assert json.loads(msgspec.json.encode(read)) == written
    assert [source.path for source in read.spec.sources] == ["deploy/", "../common/issuer.yaml"]
    assert spec_from_mapping(written["spec"]) == read.spec


ADDED_LATER = """\
objects: [{target: {kind: CronJob}, wait: false, optional: true}]
overrides: [{clusters: {names: [oslo]}, target: {name: web}, patch: {a: b}, optional: true},
  {target: {name: web}, patchType: strategic, patch: {a: {$patch: delete}}}]
rollout: {stages: [{clusters: {names: [oslo]}, optional: true}], onFailure: rollback}
revisionHistoryLimit: 3
prune: false
varsFrom: [{kind: Secret, name: settings, namespace: shop, optional: true}]
waitTimeout: 1m
notify: [{secretRef: {name: chat}, events: [failure]}]
"""
"""Newer fields go here, so that v1alpha1.yaml stays as it was first published."""


def test_the_v1alpha1_file_uses_every_field():
    used = {
        (type(struct).__name__, key)
        for data in (FULL.read_bytes(), bundle(ADDED_LATER))
        for struct in structs_in(read_bundle_file(data, "b.yaml"))
        for key in msgspec.to_builtins(struct)
    }
    classes = {**vars(types), **vars(fleet)}
    # These have files of their own, here or beside the tests of sources.
    apart = ("Handling", "RunSettings", "Source", "Fleet")
    defined = {
        (name, key)
        for name, cls in classes.items()
        if isinstance(cls, type) and issubclass(cls, types.Spec) and not name.startswith(apart)
        for key in cls.__struct_encode_fields__
    }
    assert defined - used == {("BundleSpec", "scope")}


@pytest.mark.parametrize("spec", GOOD)
def test_good_specs_read_alike_from_a_file_and_from_python(spec):
    data = bundle(spec)
    assert read_bundle_file(data, "b.yaml").spec == spec_from_mapping(value_of(data)["spec"])


@pytest.mark.parametrize(("spec", "message", "remedy"), WRONG_SHAPE + WRONG_MEANING)
def test_bad_specs_fail_alike_from_a_file_and_from_python(spec, message, remedy):
    error = refusal(bundle(spec))
    with pytest.raises(InputError) as caught:
        spec_from_mapping(value_of(bundle(spec))["spec"])

    assert caught.value.message.startswith(f"spec.{message}")
    assert error.message == f"b.yaml:{6 + spec.count(chr(10))}: {caught.value.message}"
    assert remedy in error.remedy
    assert error.remedy == caught.value.remedy


@pytest.mark.parametrize("form", ["yaml", "json"])
def test_each_misspelt_field_is_found_on_its_line_and_corrected(form):
    text = FULL.read_text("utf-8")
    if form == "json":
        text = json.dumps(value_of(text.encode()), indent="\t")
    names = {key for s in structs_in(read_bundle_file(text.encode(), "b")) for key in encoded(s)}
    free = ("minReadySeconds", "replicas")  # The `spec` inside a patch is the user's own.
    tried = set()
    for match in re.finditer(r"""[\s{"](\w+)"?:""", text):
        name, start = match[1], match.start(1)
        if name not in names or any(word in text[start : start + 40] for word in free):
            continue
        typo = name + name[-1]
        error = refusal((text[:start] + typo + text[match.end(1) :]).encode())
        line = text.count("\n", 0, start) + 1
        assert re.fullmatch(rf"b\.yaml:{line}: (\S+\.)?{typo}: unknown field", error.message)
        assert error.remedy == f"Did you mean {name}?"
        tried.add(name)
    assert tried == {name for name in names if re.search(rf'\b{name}"?:', text)}
    assert len(tried) > 70


def encoded(struct):
    return struct.__struct_encode_fields__


@pytest.mark.parametrize(
    ("text", "message", "remedy"),
    [
        ("", "b.yaml: the file holds no Bundle", "kind: Bundle"),
        ("# soon\n---\n", "b.yaml: the file holds no Bundle", "kind: Bundle"),
        ("- a", "b.yaml:1: not a Bundle", "kind: Bundle"),
        ("replicaCount: 3", "b.yaml:1: not a Bundle", "kind: Bundle"),
        ("apiVersion: v1\nkind: Secret", "b.yaml:1: this is a manifest of kind Secret", "-f"),
        ("apiVersion: a.io/v1\nkind: Bundle", "b.yaml:1: apiVersion: not flotil's", "-f"),
        (HEAD.replace("Bundle", "Fleet"), "b.yaml: the file holds no Bundle, only a Fleet", "kind"),
        (HEAD.replace("Bundle", "bundle"), "b.yaml:2: kind: unknown value", "mean Bundle?"),
        (HEAD.replace("alpha1", ""), "b.yaml:1: apiVersion: unknown value", "v1alpha1?"),
        (f"{HEAD}---\n{HEAD}", "b.yaml:5: a second Bundle", "own file"),
        (HEAD + HEAD, "b.yaml:4: a second object starts in the same document", "---"),
        (f"{HEAD}---\n{HEAD.replace('Bundle', 'Flet')}", "b.yaml:6: kind: unknown", "mean Fleet?"),
        (f"{HEAD}---\napiVersion: v1\nkind: Pod", "b.yaml:5: this is a manifest of kind", "-f"),
        (HEAD, "b.yaml:1: missing spec", "Add"),
        (HEAD.replace("shop", "My Shop"), "b.yaml:3: metadata.name: not valid", "lower-case"),
        (f"{HEAD}spec: {{}}", "b.yaml:4: spec.sources: no sources", "path"),
        (f"{HEAD}spec:\n  sources: []", "b.yaml:5: spec.sources: no sources", "path"),
        (f"{HEAD}spec:\nsources: []", "b.yaml:5: sources: unknown field at", "spec.sources?"),
        (f"{HEAD}spec:\n  sources: [a]", "b.yaml:5: spec.sources[0]: expected a map", "path"),
        (
            f"{HEAD}spec:\n  sources:\n  - path: ''",
            "b.yaml:6: spec.sources[0].path: is empty",
            "text",
        ),
    ],
)
def test_files_that_are_not_one_whole_bundle(text, message, remedy):
    error = refusal(text.encode())
    assert error.message.startswith(message)
    assert remedy in error.remedy


@pytest.mark.parametrize(
    "typed", ["3", "1.10", "0644", "1e3", "no", "True", "12345678901234567890"]
)
def test_a_variable_is_the_text_that_was_typed(typed):
    data = bundle(f"vars: {{A: &a {typed}, B: *a}}")
    assert read_bundle_file(data, "b.yaml").spec.vars == {"A": typed, "B": typed}


@pytest.mark.parametrize("value", [1.10, True])
def test_python_values_with_several_spellings_are_not_variables(value):
    with pytest.raises(InputError, match=r"spec\.vars\.A: expected text"):
        spec_from_mapping({"vars": {"A": value}})


def test_a_bundle_printed_from_a_hub_reads_as_it_was_written():
    printed = value_of(FULL.read_bytes())
    printed["status"] = {"observedGeneration": 2}
    printed["metadata"].update(
        uid="u", resourceVersion="7", generation=2, finalizers=["a/b"], managedFields=[{}]
    )
    clean = read_bundle_file(FULL.read_bytes(), "b.yaml")
    assert read_bundle_file(json.dumps(printed).encode(), "b.yaml") == clean


@pytest.mark.parametrize("operator", ["!", "!="])
def test_an_operator_that_yaml_takes_for_a_tag_needs_quotes(operator):
    error = refusal(FULL.read_bytes().replace(b'"!"', operator.encode()))
    assert "YAML tag" in error.message
    assert "quotes" in error.remedy


def test_a_repeated_field_does_not_drop_the_first():
    error = refusal(bundle(f"{rule('policy: keep')}\n{rule('wait: false')}"))
    assert error.message == "b.yaml:7: spec.objects: written twice"
    error = refusal(bundle("objects:\n- target: {kind: A}\n  policy: keep\n  target: {kind: B}"))
    assert error.message == "b.yaml:9: spec.objects[0].target: written twice"


def test_a_merged_field_may_be_overridden():
    data = bundle("objects:\n- &base {policy: keep, wait: false}\n- <<: *base\n  wait: true")
    second = read_bundle_file(data, "b.yaml").spec.objects[1]
    assert (second.policy, second.wait) == ("keep", True)


def test_json_that_libyaml_cannot_read_still_has_lines():
    value = value_of(bundle(rule("policy: kep")))
    value["metadata"]["annotations"] = {"note": "\N{ROCKET}"}
    text = json.dumps(value, indent=1)
    line = text[: text.index("policy")].count("\n") + 1
    assert refusal(text.encode()).message.startswith(f"b.yaml:{line}: spec.objects[0].policy:")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    text = f"---\n{FULL.read_text('utf-8')}---".replace("\n", "\r\n")
    clean = read_bundle_file(FULL.read_bytes(), "b.yaml")
    assert read_bundle_file(text.encode(encoding), "b.yaml") == clean
    line = text[: text.index("names: [first")].count("\n") + 1
    error = refusal(text.replace("[first, second]", "[]").encode(encoding))
    assert error.message.startswith(f"b.yaml:{line}: ")


@pytest.mark.parametrize(
    "data",
    [
        bundle(rule("patchBeforeDelete: hunter2")),
        bundle(rule("patchBeforeDelete: {kind: hunter2}")),
        bundle(rule("patchBeforeDelete: {data: {hunter2: a, hunter2: b}}")),
        bundle(rule("patchBeforeDelete: {hunter2: {owner.flotil.dev/a: hunter2}}")),
        bundle(rule("annotateBeforeDelete: {a: [hunter2]}")),
        bundle(rule("annotateBeforeDelete: {'token:hunter2'}")),
        bundle(rule("annotateBeforeDelete: {'token=hunter2': a}")),
        bundle(rule("policy: hunter2")),
        bundle("").replace(b"deploy", b"'https://me:hunter2@example.test/a.yaml'"),
    ],
)
def test_errors_quote_no_value(data):
    error = refusal(data)
    assert "spec." in error.message
    assert "hunter2" not in error.message + error.remedy + repr(error.__context__)


def test_python_callers_need_no_sources_and_keep_their_own_data():
    patch = {"spec": {"replicas": 0}}
    spec = spec_from_mapping({"objects": ({"patchBeforeDelete": patch},)})
    patch["spec"]["replicas"] = 1
    assert spec.objects[0].patch_before_delete == {"spec": {"replicas": 0}}
    assert spec_from_mapping({}) == BundleSpec()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ([], "spec: expected a map, found a list"),
        ({"labels": {"a": {1}}}, "spec.labels.a: a value of type set is not JSON"),
    ],
)
def test_python_data_that_is_no_spec(spec, message):
    with pytest.raises(InputError) as caught:
        spec_from_mapping(spec)
    assert caught.value.message == message


def slots(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from slots(item)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("aA.[]()?@=!'\"*/\\ \n$,:é", max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("name"), inner),
    max_leaves=3,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.data(), JSON)
def test_any_value_anywhere_is_read_or_refused_with_a_line(data, junk):
    value = value_of(FULL.read_bytes())
    places = list(slots(value))
    parent, key = places[data.draw(st.integers(0, len(places) - 1))]
    parent[key] = junk
    try:
        outcome = read_bundle_file(json.dumps(value, indent=1).encode(), "b.yaml").kind
    except InputError as error:
        outcome = error.message
    assert re.fullmatch(r"Bundle|b\.yaml:\d+: .+", outcome)
