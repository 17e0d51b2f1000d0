"""`flotil import argocd` on repositories. tests/argocd/real compares it with the real Argo CD."""

import json
import os
from pathlib import Path

import pytest
import yaml

from flotil.errors import InputError
from flotil.project.importers.api import import_from
from flotil.project.importers.argocd import read
from flotil.project.importers.model import ImportRequest, Severity
from flotil.sandbox import find_program
from tests.argocd.importing import (
    AUTOMATED,
    HERE,
    TOKEN,
    URL,
    VALUES_MAP,
    app_spec,
    application,
    argo,
    chart,
    cluster,
    text,
)
from tests.support import objects as o
from tests.support import servers

pytestmark = pytest.mark.long

WEB = {"web/web.yaml": text(o.deployment("web"))}
PLAIN = {"path": "web"}


class Repository(servers.Repository):
    async def read(self, *objects, files=WEB, **options):
        self.commit(files | ({"argo.yaml": text(*objects)} if objects else {}))
        return await read(ImportRequest(path=Path(), offline=True, **options))

    async def spec(self, *objects, files=WEB):
        [app] = (await self.read(*objects, files=files)).apps
        return app.spec


@pytest.fixture
def repo(tmp_path, monkeypatch):
    folders = [find_program("kubernetes-helm", "helm"), find_program("kustomize", "kustomize")]
    monkeypatch.setenv("PATH", ":".join([*(str(f.parent) for f in folders), os.environ["PATH"]]))
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    monkeypatch.setenv("FLOTIL_CACHE_DIR", str(tmp_path / "cache"))
    made = Repository(tmp_path / "repo")
    made.git("remote", "add", "origin", "git@git.example.test:team/platform")
    monkeypatch.chdir(made.path)
    return made


def reported(found, severity=Severity.PARTIAL):
    return {(f.app, f.setting) for f in found.findings if f.severity is severity}


def commands(found):
    return [command for step in found.steps for command in step.commands]


def settings(**data):
    return o.obj("v1", "ConfigMap", "argocd-cm", "argocd", data=data)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (AUTOMATED, {}),
        ({}, {"prune": False, "drift": "report"}),
        ({"automated": {"selfHeal": True}}, {"prune": False}),
        ({"automated": {"prune": True, "enabled": False}}, {"prune": False, "drift": "report"}),
        (AUTOMATED | {"syncOptions": ["Prune=confirm"]}, {"prune": False}),
        (AUTOMATED | {"syncOptions": ["PrunePropagationPolicy=orphan"]}, {"prune": False}),
        (AUTOMATED | {"syncOptions": ["Delete=false"]}, {"deletionPolicy": "orphan"}),
        (AUTOMATED | {"syncOptions": ["CreateNamespace=true"]}, {"createNamespace": True}),
    ],
)
async def test_what_argo_cd_would_not_delete_is_not_deleted(repo, policy, expected):
    spec = await repo.spec(application("shop", source=PLAIN, syncPolicy=policy))
    assert {k: v for k, v in spec.items() if k not in ("namespace", "sources")} == expected


async def test_a_field_without_a_counterpart_is_reported_with_its_line(repo):
    policy = AUTOMATED | {"syncOptions": ["Force=true"], "later": 1}
    ignored = [
        {"kind": "Service", "managedFieldsManagers": ["m"], "jqPathExpressions": [".a|keys"]}
    ]
    found = await repo.read(
        application("shop", source=PLAIN, syncPolicy=policy, ignoreDifferences=ignored)
    )
    lines = Path("argo.yaml").read_text().splitlines()
    assert len(found.findings) == 4
    for each in found.findings:
        assert each.origin.file == "argo.yaml"
        assert f"{each.setting.rpartition('.')[2]}:" in lines[each.origin.line - 1]


async def test_a_bad_application_is_left_to_argo_cd_and_the_others_come_over(repo):
    found = await repo.read(
        application("shop", source=PLAIN),
        application("typed", source=PLAIN | {"directory": {"recurse": "yes please"}}),
        application("outside", source={"path": "../web"}),
        application("plugin", source=PLAIN | {"plugin": {"name": "vault-kustomize-helm"}}),
        application("jsonnet", source={"path": "code"}),
        application("away", "https://git.example.test/other", PLAIN),
        files=WEB | {"code/main.jsonnet": "{}"},
    )
    left = {"typed", "outside", "plugin", "jsonnet", "away"}
    assert {app for app, _ in reported(found, Severity.SKIPPED)} == left
    assert all(each.origin.line for each in found.findings)
    assert [c.split("/")[-1] for c in commands(found) if " delete " in c] == ["shop"]


async def test_a_name_or_kind_that_kubernetes_would_refuse_is_named_with_its_line(repo):
    with pytest.raises(InputError, match=r"^argo\.yaml:\d+: metadata\.name"):
        await repo.read(application('"${APP}"', source=PLAIN))
    good = application("a", source=PLAIN)
    with pytest.raises(InputError, match=r"^argo\.yaml:2: kind"):
        await repo.read(good | {"kind": "application"}, good)


async def test_a_file_that_is_not_yaml_is_named_with_its_line(repo):
    with pytest.raises(InputError, match=r"^argo\.yaml:\d+: "):
        await repo.read(files={"argo.yaml": text(application("a", source=PLAIN)) + "\tb: [\n"})


async def test_another_revision_stays_pinned_and_is_read_from_the_checkout(repo):
    commit = repo.commit(chart("web", values=VALUES_MAP))
    repo.git("tag", "stable")
    repo.git("rm", "-r", "web")
    revisions = {"a": "stable", "b": commit[:9], "c": "main"}
    found = await repo.read(
        *(application(n, source=PLAIN | {"targetRevision": r}) for n, r in revisions.items())
    )
    a, b, c = (app.spec["sources"][0] for app in found.apps)
    assert (a["git"], b["git"]) == ({"url": URL, "tag": "stable"}, {"url": URL, "commit": commit})
    assert (a["helm"]["chart"], c["path"], c.get("git")) == ("./web", Path("web"), None)


async def test_a_published_chart_reads_values_from_the_repository_with_the_ref(repo):
    files = ["values-ha.yaml", "$values/envs/*.yaml", "$values/absent.yaml"]
    helm = {"valueFiles": files, "ignoreMissingValueFiles": True, "values": "a: 1"}
    packaged = {"repoURL": "registry.example.test/charts", "chart": "db", "targetRevision": "1.2.3"}
    sources = [{"repoURL": URL, "ref": "values"}, packaged | {"helm": helm}]
    spec = await repo.spec(application("db", sources=sources), files={"envs/a.yaml": "b: 2"})
    assert spec["sources"][0]["helm"] == {
        "chart": "db",
        "repo": "oci://registry.example.test/charts",
        "version": "1.2.3",
        "releaseName": "db",
        "valuesFiles": ["chart://values-ha.yaml", Path("envs/a.yaml")],
        "values": {"a": 1},
    }


async def test_a_parents_own_objects_stay_a_bundle_and_its_waves_order_the_children(repo):
    def child(name, wave):
        return o.annotated(application(name, source=PLAIN), {"argocd.argoproj.io/sync-wave": wave})

    root = application("root", source={"path": "apps"})
    listed = text(root, child("db", "-1"), child("shop", "2"), o.config_map("shared"))
    found = await repo.read(files=WEB | {"apps/all.yaml": listed})
    specs = {app.name: app.spec for app in found.apps}
    assert {each["kind"] for each in specs["root"]["sources"][0]["omit"]} > {"Application"}
    assert (specs["shop"]["dependsOn"], specs["db"].get("dependsOn")) == ([{"name": "db"}], None)
    assert [c.split("/")[-1] for c in commands(found) if " delete " in c] == ["root", "db", "shop"]


async def test_a_chart_that_needs_a_values_file_gives_a_cluster_for_each(repo):
    template = text(application("shop", source={"path": "NAME"})).replace(
        "NAME", "x{{ .Values.id }}"
    )
    files = chart("envs", shop=template) | {f"envs/values-e{n}.yaml": f"id: {n}" for n in "12"}
    repo.commit(files | {f"x{n}/web.yaml": WEB["web/web.yaml"] for n in "12"})
    found = await read(ImportRequest(path=Path("envs"), offline=True))
    paths = {app.cluster: app.spec["sources"][0]["path"] for app in found.apps}
    assert paths == {"e1": Path("x1"), "e2": Path("x2")}
    scales = [c.split("=")[-1] for c in commands(found) if " scale " in c]
    assert scales == ["0", "0", "1", "1"]


async def test_a_set_over_clusters_is_one_bundle_with_stages_and_no_credential(repo):
    helm = {"releaseName": "shop", "valuesObject": {"region": "{{ .name }}"}}
    spec = app_spec("shop", URL.replace("//", f"//me:{TOKEN}@"), {"path": "shop", "helm": helm})
    spec["destination"] = {"server": "{{ .server }}", "namespace": "shop"}
    meta = {"name": "{{ .name }}-shop", "labels": {"env": "{{ .metadata.labels.env }}"}}
    steps = [
        {"matchExpressions": [{"key": "env", "operator": "In", "values": [env]}], "maxUpdate": most}
        for env, most in (("dev", "100%"), ("prod", "50%"))
    ]
    owner = argo(
        "ApplicationSet",
        "shops",
        goTemplate=True,
        generators=[{"clusters": {"selector": {"matchLabels": {"shop": "here"}}}}],
        template={"metadata": meta, "spec": spec},
        strategy={"type": "RollingSync", "rollingSync": {"steps": steps}},
        syncPolicy={"preserveResourcesOnDeletion": True},
    )
    envs = {"oslo": "dev", "paris": "prod", "rome": "prod", "lab": "other"}
    clusters = [cluster(name, env=env, shop="here") for name, env in envs.items()]
    repo.commit(chart("shop", values=VALUES_MAP) | {"argo.yaml": text(owner, *clusters)})
    result = await import_from("argocd", ".", out="out", offline=True)
    [app] = result.apps
    [file] = app.files
    written = yaml.safe_load(Path("out", file).read_text())["spec"]
    assert (app.name, app.outcome, written["deletionPolicy"]) == ("shop", "whole", "orphan")
    assert written["rollout"]["stages"] == [
        {"name": "step-1", "clusters": {"names": ["oslo"]}},
        {"name": "step-2", "clusters": {"names": ["paris", "rome"]}, "maxParallel": 1},
        {"name": "step-3", "clusters": {"names": ["lab"]}, "approval": True},
    ]
    assert [f for f in Path("out").rglob("*") if f.is_file() and TOKEN in f.read_text()] == []


@pytest.mark.parametrize(
    ("generator", "name", "problem"),
    [
        ({"pullRequest": {"github": {}}}, "a", "asks a service"),
        ({"list": {"elements": [{"a": TOKEN}]}}, "{{ .b }}", "does not give"),
        ({"list": {"elements": [{"a": TOKEN}]}}, "{{ fail .a }}", "error calling fail|evaluated"),
        ({"list": {"elements": [{"a": "b"}]}}, "{{ nope .a }}", 'function "nope" not defined'),
        ({"matrix": {"generators": [{"list": {}}]}}, "a", "two generators"),
    ],
)
async def test_a_set_that_cannot_be_expanded_is_left_alone(repo, generator, name, problem):
    template = {"metadata": {"name": name}, "spec": app_spec("a", source=PLAIN)}
    options = {"goTemplate": True, "goTemplateOptions": ["missingkey=error"]}
    repo.commit(
        {
            "a.yaml": text(
                argo("ApplicationSet", "s", generators=[generator], template=template, **options)
            )
        }
    )
    with pytest.raises(InputError, match=rf"a\.yaml:\d+: .*({problem})") as caught:
        await import_from("argocd", ".", out="out", offline=True)
    assert TOKEN not in str(caught.value)


async def test_an_app_projects_limits_hold_or_are_reported(repo):
    window = {"kind": "deny", "schedule": "* * * * *", "duration": "1h", "applications": ["sh*"]}
    project = argo(
        "AppProject",
        "default",
        sourceRepos=["https://git.example.test/team/*"],
        destinations=[{"server": HERE, "namespace": "shop"}],
        syncWindows=[window],
    )
    found = await repo.read(project, *(application(n, source=PLAIN) for n in ("shop", "other")))
    assert [(app.name, app.spec["scope"]) for app in found.apps] == [("shop", "namespace")]
    assert reported(found, Severity.SKIPPED) == {("other", "spec.project")}
    assert reported(found) == {("shop", "spec.syncWindows[0].schedule"), ("", "spec.sourceRepos")}


async def test_argo_cds_own_settings_reach_each_bundle(repo):
    key = "resource.customizations.ignoreDifferences.apps_Deployment"
    config = settings(**{key: json.dumps({"jsonPointers": ["/spec/replicas"]})})
    spec = await repo.spec(config, application("shop", source=PLAIN))
    target = {"group": "apps", "kind": "Deployment"}
    assert spec["objects"] == [
        {"target": target, "ignorePaths": ["/spec/replicas"], "optional": True}
    ]


async def test_one_bundle_declares_a_namespace_that_several_apps_describe(repo):
    def described(name, tier):
        policy = {"syncOptions": ["CreateNamespace=true"]}
        policy["managedNamespaceMetadata"] = {"labels": {"tier": tier}}
        return argo("Application", name, **app_spec("shared", source=PLAIN, syncPolicy=policy))

    found = await repo.read(described("a", "x"), described("b", "x"), described("c", "z"))
    assert [len(app.spec["sources"]) for app in found.apps] == [2, 1, 1]
    assert reported(found) == {("c", "spec.syncPolicy.managedNamespaceMetadata")}


@pytest.mark.parametrize(
    ("name", "command", "is_imported"),
    [
        ("mine", "kustomize build --enable-helm", True),
        ("kustomize-with-helm", "kustomize build --enable-helm | envsubst", False),
    ],
)
async def test_a_plugin_is_judged_by_its_definition(repo, name, command, is_imported):
    plugin = {"generate": {"command": ["sh", "-c"], "args": [command]}}
    files = WEB | {
        "web/kustomization.yaml": "resources: [web.yaml]",
        "install/values.yaml": text({"configs": {"cmp": {"plugins": {name: plugin}}}}),
    }
    app = application("web", source=PLAIN | {"plugin": {"name": name}}, revisionHistoryLimit=3)
    found = await repo.read(app, files=files)
    assert not reported(found)
    expected = [([{"kustomize": Path("web")}], 3)] * is_imported
    assert [(x.spec["sources"], x.spec["revisionHistoryLimit"]) for x in found.apps] == expected


async def test_a_parent_that_the_writer_leaves_out_is_paused_and_not_removed(repo):
    files = WEB | {"root/all.yaml": text(application("web", source=PLAIN), o.config_map("own"))}
    found = await repo.read(application("root", source={"path": "root"}), files=files)

    def removed(steps):
        commands = [each for step in steps for each in step.commands if " delete " in each]
        return [each.rpartition("/")[2] for each in commands]

    assert removed(found.steps) == ["root", "web"]
    assert removed(found.steps_without({("in-cluster", "root")})) == ["web"]


async def test_a_kind_in_another_case_is_not_passed_over(repo):
    with pytest.raises(InputError, match=r"argo\.yaml:2: kind: must be Application"):
        await repo.read(application("web", source=PLAIN) | {"kind": "application"})
