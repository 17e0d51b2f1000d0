"""The real Helm and helmfile deploy apps, which flotil then takes over by the printed steps."""

import json
from pathlib import Path

import pytest
import yaml

from tests.project.importing.support import (
    assert_hidden,
    chart,
    follow,
    shell,
    snapshot,
    write,
)
from tests.support import objects as o
from tests.support.servers import files_in, https_server

pytestmark = pytest.mark.long


def spec_of(name):
    return yaml.safe_load(Path(f"out/apps/{name}/bundle.yaml").read_text())["spec"]


def test_helm_releases_move_to_a_project_undisturbed(clusters, flotil_namespace, tmp_path):
    context, namespace = clusters[0], flotil_namespace
    helm = f"helm --kube-context {context} -n {namespace}"
    for name in ("published", "library", "mine/local"):
        chart(name)
    chart("lost", values={"login": {"word": "default-from-the-chart"}})
    chart("umbrella/charts/inner")
    chart("umbrella")
    hook = o.annotated(o.job("migrate"), {"helm.sh/hook": "pre-install,pre-upgrade"})
    write({"mine/local/templates/hook.yaml": hook})
    write({"mine/broken/Chart.yaml": "name: a\n\tversion: 1"})
    write({"lost/ci/values.yaml": {"password": "left-in-a-test-file"}})
    with https_server(tmp_path, files_in(Path("site").absolute()), private=False) as server:
        shell("helm package published library -d site && helm repo index site")
        shell(f"helm repo add ours {server.url} --ca-file {server.ca}")
        needs = {"name": "library", "alias": "extra", "version": "^1", "repository": server.url}
        chart("parent", dependencies=[needs])
        shell(
            f"""set -e
            helm dependency update parent
            {helm} install a ours/published --set login.word=plain-looking-word,settings.n=1
            {helm} upgrade a ours/published --reuse-values --set settings.url=x://u:in-a-url@h
            {helm} install b ./lost --set-string 'settings.script=$${{HOME}},settings.on=no'
            {helm} install c ./umbrella --set inner.login.word=only-for-the-subchart
            {helm} install d ./parent --set extra.replicas=2,tag=20240101
            HELM_DRIVER=configmap {helm} install e ./mine/local"""
        )
        before = snapshot([(context, namespace)])
        report = shell(f"flotil import helm mine --context {context} -n {namespace} --out out")
        assert "4 whole, 1 in part, 0 not imported" in report, report
        assert "mine/broken/Chart.yaml:2: file: It cannot be read" in report, report
        assert spec_of("a")["sources"][0]["helm"]["repo"] == server.url
        assert spec_of("e")["sources"] == [{"helm": {"chart": "../../../mine/local"}}]
        said = follow(report)
    assert snapshot([(context, namespace)]) == before
    write({"mine/local/templates/more.yaml": o.config_map("more")})
    shell(f"flotil apply -p out --context {context} --only e")
    job = context, namespace, "Job", "migrate"
    assert snapshot([(context, namespace)])[job] != before[job]
    assert "sh.helm" not in shell(f"kubectl --context {context} -n {namespace} get secrets,cm")
    assert_hidden(
        "out",
        report + said,
        *("plain-looking-word", "in-a-url", "default-from-the-chart", "only-for-the-subchart"),
        "left-in-a-test-file",
    )


HELMFILE = """\
environments:
  staging:
    kubeContext: FIRST
    values: [{size: 1, version: 1.0.0, extra: {enabled: false}}]
  production:
    kubeContext: SECOND
    values: [{size: 2, version: 1.1.0, extra: {enabled: true}}]
---
repositories:
  - {name: ours, url: URL, caFile: CA}
helmDefaults: {timeout: 600}
releases:
  - name: db
    namespace: NAMESPACE
    chart: ./charts/db
    values: [values/db.yaml, {settings: {tier: {{ .Environment.Name }} }}]
    set: [{name: login.word, value: '{{ requiredEnv "WORD" }}'}]
  - name: web
    namespace: NAMESPACE
    chart: ours/web
    version: {{ .Values.version }}
    needs: [db]
    values: [values/web.yaml.gotmpl, values/db.yaml]
    set:
      - {name: "settings.list[1]", value: "a,b"}
      - {name: settings.count, value: "3"}
      - {name: tag, value: 20240101}
      - {name: settings.many, values: [1, x]}
    setString: [{name: settings.text, value: "3"}]
  - name: extra
    namespace: NAMESPACE
    chart: ./charts/db
    condition: extra.enabled
    jsonPatches:
      - target: {version: v1, group: apps, kind: Deployment, name: extra-db}
        patch: [{op: add, path: /spec/template/metadata/labels/patched, value: "true"}]
"""


def test_helmfile_environments_move_to_one_project(
    clusters, flotil_namespace, tmp_path, monkeypatch
):
    monkeypatch.setenv("WORD", "from-the-environment")
    chart("charts/db")
    for version in ("1.0.0", "1.1.0"):
        chart("web", version=version)
        shell("helm package web -d site")
    with https_server(tmp_path, files_in(Path("site").absolute()), private=False) as server:
        text = HELMFILE
        for word, value in {
            "FIRST": clusters[0],
            "SECOND": clusters[1],
            "URL": server.url,
            "CA": str(server.ca),
            "NAMESPACE": flotil_namespace,
        }.items():
            text = text.replace(f": {word}", f": {value}")
        web = "replicas: {{ .Values.size }}\nsettings:\n  debug: no\n  list: [a, b]\n  gone: 1"
        write(
            {
                "helmfile.yaml.gotmpl": text,
                "values/db.yaml": {"tag": "2", "settings": {"gone": None}},
                "values/web.yaml.gotmpl": web,
            }
        )
        shell("helm repo index site && helmfile -e staging sync && helmfile -e production sync")
        places = [(context, flotil_namespace) for context in clusters[:2]]
        before = snapshot(places)
        report = shell("flotil import helmfile --out out")
        assert sorted(path.name for path in Path("out/apps").iterdir()) == ["db", "extra", "web"]
        assert spec_of("web")["dependsOn"] == [{"name": "db"}]
        assert spec_of("web")["sources"][0]["helm"]["version"] == "${WEB_VERSION}"
        assert spec_of("extra")["clusters"] == {"names": ["production"]}
        said = follow(report)
    assert snapshot(places) == before
    for context, namespace in places:
        assert json.loads(shell(f"helm list --kube-context {context} -n {namespace} -o json")) == []
    assert_hidden("out", report + said, "from-the-environment")
