"""The real helmfile evaluates its files for an import, which needs no cluster."""

from pathlib import Path

import pytest
import yaml

from flotil.errors import InputError
from flotil.project.importers.api import import_from
from tests.cli.processes import document, on_terminal
from tests.project.importing.support import assert_hidden, chart, encrypt, shell, write

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("programs")]

RELEASE = "releases:\n  - name: web\n    chart: ./web\n"


def helm_of(name):
    spec = yaml.safe_load(Path(f"out/apps/{name}/bundle.yaml").read_text())["spec"]
    return spec["sources"][0]["helm"]


async def test_no_hook_runs_and_each_is_reported_with_its_line(tmp_path):
    hook = f"command: touch\n    args: [{tmp_path}/ran]"
    chart("web")
    write(
        {
            "helmfile.yaml": f"bases: [base.yaml]\nhooks:\n  - events: [prepare]\n    {hook}\n"
            "helmfiles: [more/*.yaml.gotmpl]",
            "base.yaml": "templates: {hooked: {hooks: [{events: ['prepare'], command: 'false'}]}}",
            "more/a.yaml.gotmpl": "releases:\n- name: {{ print `web` }}\n  chart: ../web\n"
            f"  hooks:\n  - events:\n    - cleanup\n    - prepare\n    {hook}\n"
            "  values: [{settings: {events: [cleanup]}}]\n  postRenderer: ./mine",
        }
    )
    before = {path: path.is_file() and path.read_text() for path in Path().rglob("*")}
    result = await import_from("helmfile", out="out")
    assert not (tmp_path / "ran").exists()
    assert before == {path: path.is_file() and path.read_text() for path in before}
    assert {(str(each.origin), each.setting) for each in result.findings} == {
        ("helmfile.yaml:2", "hooks"),
        ("more/a.yaml.gotmpl:4", "hooks"),
        ("more/a.yaml.gotmpl:11", "postRenderer"),
    }
    assert Path("out/apps/web/values.yaml").read_text() == "settings:\n  events:\n  - cleanup\n"


async def test_settings_are_carried_over_or_reported_once():
    chart("web")
    more = "    force: true\n  - {name: other, chart: ./web, kubeVersion: 1.20.0}\n"
    write({"helmfile.yaml": "helmDefaults: {wait: true}\n" + RELEASE + more})
    result = await import_from("helmfile", out="out")
    assert result.counts["whole"] == 2
    assert "updateStrategy: update" in Path("out/apps/web/bundle.yaml").read_text()
    found = [(each.setting, each.origin.line) for each in result.findings]
    assert found == [("wait", 1), ("kubeVersion", 6)]


async def test_a_hook_that_a_template_builds_stops_the_import(tmp_path):
    events = '{{ list "prepare" | toJson }}'
    hooks = f"hooks:\n- command: touch\n  args: [{tmp_path}/ran]\n  events: {events}\n"
    write({"helmfile.yaml.gotmpl": hooks + RELEASE})
    with pytest.raises(InputError, match="would run a prepare or cleanup hook"):
        await import_from("helmfile", out="out")
    assert not (tmp_path / "ran").exists()


async def test_secrets_stay_encrypted_or_move_to_a_secret():
    chart("web")
    encrypt("secrets/web.yaml", {"login": {"word": "of-the-release"}, "tag": "from-secrets"})
    encrypt("secrets/all.yaml", {"word": "of-the-environment"})
    write(
        {
            "helmfile.yaml": "environments: {live: {secrets: [secrets/all.yaml]}}\n---\n"
            f"{RELEASE}    values: [web.gotmpl, refs.yaml, {{tag: loses}}, absent.yaml]\n"
            "    secrets: [secrets/web.yaml]\n    missingFileHandler: Warn",
            "web.gotmpl": "settings:\n  mixed: {{ .Values.word | upper }}\n  plain: kept",
            "refs.yaml": "settings: {fetched: ref+file://vault.txt}",
            "vault.txt": "from-a-vault",
        }
    )
    result = await import_from("helmfile", out="out")
    assert helm_of("web")["valuesFiles"] == ["../../../secrets/web.yaml", "values.yaml"]
    assert Path("out/apps/web/values.yaml").read_text() == "settings:\n  plain: kept\n"
    assert yaml.safe_load(result.secrets[0].data["values.yaml"]) == {
        "settings": {"mixed": "OF-THE-ENVIRONMENT", "fetched": "from-a-vault"}
    }
    assert_hidden("out", "", "of-the-release", "OF-THE-ENVIRONMENT", "from-a-vault")


async def test_environments_on_one_context_share_a_cluster_and_a_broken_one_is_reported():
    chart("web")
    write(
        {
            "raw/map.yaml": {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}},
            "helmfile.yaml.gotmpl": "environments:\n  default: {}\n"
            "  a: {kubeContext: one, values: [{ns: a}]}\n"
            "  b: {kubeContext: one, values: [{ns: b}]}\n"
            f"---\n{RELEASE}    namespace: {{{{ .Values.ns }}}}\n    atomic: true\n"
            "  - {name: raw, namespace: all, chart: ./raw}\n"
            "  - {name: off, chart: ./web, installed: false}",
        }
    )
    result = await import_from("helmfile", out="out")
    assert [app.name for app in result.apps] == ["raw", "web-a", "web-b"]
    assert [(each.name, each.context) for each in result.clusters] == [("a", "one")]
    assert helm_of("web-b")["releaseName"] == "web"
    assert "The environment default was not imported: helmfile.yaml.gotmpl:9:" in result.report()


@pytest.mark.parametrize(
    ("name", "text", "place"),
    [
        ("helmfile.yaml", f"{RELEASE}   bad: [\n", "helmfile.yaml:4"),
        ("helmfile.yaml", f"{RELEASE}    chrat: x\n", "helmfile.yaml:4"),
        ("helmfile.yaml", f"{RELEASE}{{{{ if true }}}}\n{{{{ end }}}}", "helmfile.yaml:4"),
        (
            "helmfile.yaml.gotmpl",
            f"values: []\n---\n{RELEASE}{{{{ oops }}}}",
            "helmfile.yaml.gotmpl:6",
        ),
        ("helmfile.yaml", RELEASE, "helmfile.yaml:3"),
    ],
)
async def test_bad_input_gets_a_file_and_line(name, text, place):
    write({name: text})
    with pytest.raises(InputError, match=f"{place}:"):
        await import_from("helmfile", out="out")
    assert not Path("out").exists()


def test_the_command_prints_secrets_only_to_a_pipe_and_only_those_of_the_import():
    chart("web")
    write({"helmfile.yaml": f"{RELEASE}    values: [{{login: {{word: piped-word}}}}]"})
    found = document("import", "helmfile", Path.cwd(), "--out", Path("out").absolute())
    assert found["counts"] == {"whole": 1, "partial": 0, "skipped": 0}
    assert_hidden("out", str(found), "piped-word")
    command = found["steps"][0]["commands"][0].partition(" | ")[0]
    with on_terminal(*command.split()[1:]) as (process, screen):
        assert process.wait() == 2
        assert b"does not write to a terminal" in screen.read(1000)
    write({"helmfile.yaml": f"{RELEASE}    values: [{{login: {{other: piped-word}}}}]"})
    assert "piped-word" not in shell(command, 2)
