"""The decisions of the Argo CD importer that need no program."""

import pytest

from flotil.manifests.paths import locate
from flotil.project.importers.argocd import helm_parameters
from flotil.project.importers.argocd.ignore_differences import json_path
from flotil.project.importers.argocd.repositories import identity, without_login
from flotil.project.importers.argocd.templates import Templates

POD = {
    "metadata": {"labels": {"a.io/b": "dotted"}},
    "items": [{"name": "web", "port": 80, "image": "one"}, {"name": "db", "image": "two"}],
}


@pytest.mark.parametrize(
    ("expression", "found"),
    [
        (".items[].image", ["one", "two"]),
        (".items[]?.image", ["one", "two"]),
        (".items[1] | .image", ["two"]),
        ('.items[] | select(.name == "db") | .image', ["two"]),
        ('.items[] | select(.name != "db").image', ["one"]),
        (".items[] | select(.port == 80) | .name", ["web"]),
        ('.metadata.labels["a.io/b"]', ["dotted"]),
        ('.metadata.labels."a.io/b"', ["dotted"]),
    ],
)
def test_a_jq_path_selects_the_same_fields(expression, found):
    assert [value for _, value in locate(POD, json_path(expression))] == found


@pytest.mark.parametrize(
    "expression",
    [
        "",
        ".",
        ".a, .b",
        '. | select(.kind == "X") | .a',
        '.a[] | select(.n | test("x"))',
        ".a | keys",
    ],
)
def test_other_jq_is_not_guessed_at(expression):
    assert json_path(expression) is None


@pytest.mark.parametrize(
    ("name", "given", "values"),
    [
        ("a.b", "TRUE", {"a": {"b": True}}),
        (r"a\.b", "007", {"a.b": "007"}),
        ("a", "x,y", {"a": "x,y"}),
        ("a", "{1,b}", {"a": [1, "b"]}),
        ("a", "20240101", {"a": "20240101"}),
        ("a[1].b", "null", {"a": [None, {"b": None}]}),
        ("hosts[0].port", "2", {"hosts": [{"name": "x", "port": 2}, "y"]}),
    ],
)
def test_a_parameter_is_read_as_by_set(name, given, values):
    path = helm_parameters.parse_name(name)
    value = helm_parameters.parse_value(given, as_string=False)
    below = {"hosts": [{"name": "x", "port": 1}, "y"]}
    assert helm_parameters.with_value({}, path, value, below) == values


@pytest.mark.parametrize(
    ("url", "clean"),
    [
        ("https://me:se/cr@t@Host.test/team/x.git", "https://Host.test/team/x.git"),
        ("https://token@host.test/team/x/", "https://host.test/team/x/"),
        ("ssh://git:secret@host.test:22/team/x", "ssh://git@host.test:22/team/x"),
        ("git@host.test:team/x.git", "git@host.test:team/x.git"),
    ],
)
def test_an_address_loses_its_login_and_keeps_its_identity(url, clean):
    assert (without_login(url), identity(url)) == (clean, "host.test/team/x")


async def test_the_plain_syntax_fills_keys_and_leaves_unknown_tags():
    filled = await Templates().fill({"{{a}}": ["{{ a }}-{{b}}", 1]}, [{"a": "{{c}}", "c": "no"}])
    assert filled == [{"{{c}}": ["{{c}}-{{b}}", 1]}]
