"""Import from the real Argo CD, run the report's steps as printed, and compare the objects."""

import json
import re

import pytest

from flotil.kube import Resource, load_config
from flotil.manifests import dig
from flotil.project.importers.argocd.declared import RepositoryReader
from flotil.project.importers.argocd.repositories import Repositories
from flotil.sources.loader import Loader
from flotil.sources.model import SourceAccess
from flotil.sources.session import SourceContext
from tests.argocd.importing import (
    AUTOMATED,
    TOKEN,
    VALUES_MAP,
    app_spec,
    application,
    argo,
    chart,
    cluster,
    text,
)
from tests.argocd.real.harness import CONTROLLER, NAMESPACE, SETS
from tests.argocd.real.tenant import writes
from tests.support import objects as o

pytestmark = pytest.mark.long

APPLICATIONS = Resource("argoproj.io", "v1alpha1", "Application", "applications", namespaced=True)
CREATES = AUTOMATED | {"syncOptions": ["CreateNamespace=true"]}
LEGACY_LABEL = "applications.argoproj.io/app-name"
SKIP = {"argocd.argoproj.io/skip-reconcile": "true"}
KINDS = "deployments,replicasets,pods,jobs,configmaps,secrets,services"


def hook(event):
    return text(o.annotated(o.config_map(event), {"helm.sh/hook": event}))


def platform(url, prefix):
    """An app of apps with a chart, an overlay and a folder, and an ApplicationSet below it."""

    def child(name, source=None, **spec):
        return application(f"{prefix}-{name}", url, source, **{"syncPolicy": CREATES} | spec)

    helm = {
        "releaseName": "store",
        "valueFiles": ["values-prod.yaml", "$values/envs/prod.yaml", "absent.yaml"],
        "ignoreMissingValueFiles": True,
        "values": "unread: true",
        "valuesObject": {"inline": "wins", "both": "inline", "password": TOKEN},
        "parameters": [
            {"name": "both", "value": "$ARGOCD_APP_NAME,$$"},
            {"name": "hosts[1].port", "value": "8080"},
            {"name": r"notes.a\.b", "value": "true", "forceString": True},
        ],
        "fileParameters": [{"name": "motd", "path": "motd.txt"}],
    }
    kustomize = {
        "namePrefix": "x-",
        "images": ["example.test/app=example.test/other:2"],
        "replicas": [{"name": "api", "count": "2"}],
        "commonLabels": {"team": "a"},
        "commonAnnotations": {"note": "b"},
        "patches": [
            {
                "target": {"kind": "Deployment"},
                "patch": json.dumps([{"op": "add", "path": "/spec/minReadySeconds", "value": 1}]),
            }
        ],
    }
    sources = [{"repoURL": url, "ref": "values"}, {"repoURL": url, "path": "shop", "helm": helm}]
    sources += [{"repoURL": url, "path": "later"}]
    folder = {"path": "plain", "directory": {"recurse": True, "exclude": "{*.bak.yaml,old/*}"}}
    ignored = [{"group": "apps", "kind": "Deployment", "jqPathExpressions": [".spec.replicas"]}]
    ignored += [{"group": "*", "kind": "*", "jsonPointers": ["/metadata/labels/other"]}]
    labelled = CREATES | {"managedNamespaceMetadata": {"labels": {"tier": "gold"}}}
    name = f"{prefix}-{{{{ .path.basename }}}}"
    generated = app_spec(name, url, {"path": "{{ .path.path }}"}, syncPolicy=CREATES)
    teams = argo(
        "ApplicationSet",
        f"{prefix}-teams",
        goTemplate=True,
        generators=[{"git": {"repoURL": url, "directories": [{"path": "teams/*"}]}}],
        template={"metadata": {"name": name}, "spec": generated},
    )
    children = {
        "shop": text(child("shop", sources=sources)),
        "api": text(child("api", {"path": "api", "kustomize": kustomize})),
        "plain": text(child("plain", folder, ignoreDifferences=ignored, syncPolicy=labelled)),
        "teams": text(teams).replace("{{", '{{ "{{" }}'),
    }
    shop = {
        "web": text(o.deployment("web")),
        "login": text(o.secret("login", password="{{ .Values.password }}")),
        "values": VALUES_MAP.replace(".Values", '(omit .Values "password")'),
        **{event: hook(event) for event in ("pre-delete", "post-delete")},
    }
    root = application(f"{prefix}-root", url, {"path": "apps"})
    root["spec"]["destination"]["namespace"] = NAMESPACE
    files = chart("apps", **children) | chart("shop", **shop)
    return root, files | {
        "root.yaml": text(root),
        "shop/values-prod.yaml": "inline: file\norder: first\nhosts: [{port: 1}, {name: b}]\n",
        "shop/motd.txt": "hello, world\n",
        "shop/.argocd-source.yaml": "helm: {skipCrds: true}\n",
        "shop/crds/bad.yaml": text(o.config_map("skipped")),
        "later/web.yaml": text(o.deployment("web", image="example.test/later:1")),
        "envs/prod.yaml": "order: second\n",
        "api/kustomization.yaml": "namePrefix: own-\nresources: [api.yaml]\n",
        "api/api.yaml": text(o.deployment("api"), o.service("api")),
        "plain/web.yaml": text(o.deployment("web")),
        "plain/deep/er/map.yml": text(o.config_map("deep")),
        "plain/deep/x.bak.yaml": text(o.config_map("backup")),
        "plain/old/map.yaml": text(o.config_map("old")),
        "plain/hook.yaml": text(
            o.annotated(o.job("setup"), {"argocd.argoproj.io/hook": "PreSync"})
        ),
        "plain/notes.yaml": "just: notes\n",
        "teams/red/web.yaml": text(o.deployment("red")),
        "teams/red/unread/map.yaml": text(o.config_map("unread")),
        "teams/code/main.jsonnet": json.dumps(o.config_map("code")),
        "teams/blue/web.yaml": text(o.deployment("blue")),
    }


async def applications(argocd, prefix):
    found = (await argocd.site.client.list(APPLICATIONS, NAMESPACE)).items
    return {n: each for each in found if (n := each["metadata"]["name"]).startswith(prefix)}


@pytest.mark.parametrize("prefix", ["live", "repo"])
async def test_the_printed_steps_keep_every_object_and_run_no_hook(
    argocd, repository, tmp_path, prefix
):
    """From the cluster the tracking is by annotation, and else by the label that reaches Pods."""
    root, files = platform(repository.url, prefix)
    tracking = {
        "application.resourceTrackingMethod": "label",
        "application.instanceLabelKey": LEGACY_LABEL,
    }
    settings = o.obj("v1", "ConfigMap", "argocd-cm", NAMESPACE, data=tracking)
    repository.commit(files | ({"settings.yaml": text(settings)} if prefix == "repo" else {}))
    repository.git("remote", "add", "origin", repository.url)
    names = [f"{prefix}-{each}" for each in ("shop", "api", "plain", "red", "blue", "code")]

    async def state():
        listed = json.loads(await argocd.run(f"kubectl get {KINDS} -A -o json"))["items"]
        own = [each for each in listed if each["metadata"]["namespace"] in names]
        return {
            (each["kind"], meta["namespace"], meta["name"]): (
                meta["uid"],
                None if each["kind"] == "Pod" else each.get("spec") or each.get("data"),
            )
            for each in own
            if not re.search("flotil|kube-root", (meta := each["metadata"])["name"])
        }

    async def settled():
        found = await state()
        return sum(kind == "Pod" for kind, _, _ in found) == 7 and found

    async def would_run_hooks():
        return len((await argocd.refresh(names[0]))["metadata"]["finalizers"]) == 5

    async with argocd.configured(tracking if prefix == "repo" else {}), argocd.with_sets():
        await argocd.site.add(root)
        for name in (root["metadata"]["name"], *names):
            await argocd.synced(name)
        before, start = await argocd.until(settled), argocd.mark()
        labels = dig(before["Deployment", names[0], "web"][1], "template", "metadata", "labels")
        assert (LEGACY_LABEL in labels) == (prefix == "repo")
        await argocd.until(would_run_hooks)

        where = (
            f"--repo {repository.url}={repository.path}" if prefix == "live" else repository.path
        )
        await argocd.run(f"flotil import argocd {where} --out {prefix}", tmp_path)
        written = {file.name: file.read_text() for file in (tmp_path / prefix).rglob("*.*")}
        assert [name for name, content in written.items() if TOKEN in content] == []
        [report] = (content for name, content in written.items() if name.endswith(".md"))
        steps = re.findall(r"(?m)^ {7}(\S.*)", report.split("## Steps")[1])
        # Other tests leave Applications behind, which an import from the cluster would take too.
        assert all(prefix in each for each in steps if " delete " in each), report

        async with argocd.following_its_pod():
            for command in steps:
                is_preview = command.startswith("flotil diff") and "--adopt" in command
                output = await argocd.run(command, tmp_path, status=int(is_preview))
                if is_preview:
                    output = re.sub(r"(?m)^~ store .*\n(?: .*\n)*", "", output)  # Delete hooks.
                    changes = re.findall(r"(?m)^ +[-+~] .*", output)
                    assert [c for c in changes if not re.search("argoproj.io/|keep", c)] == [], (
                        output
                    )
            await argocd.until(lambda: argocd.is_running(CONTROLLER) and argocd.is_running(SETS))

        # Both controllers are at work again, and have made nothing anew.
        probe = {
            "metadata": {"name": f"probe-{prefix}"},
            "spec": app_spec("probe", repository.url, {"path": "teams/blue"}, syncPolicy={}),
        }
        generators = [{"list": {"elements": [{"a": "b"}]}}]
        owner = argo("ApplicationSet", "probe", generators=generators, template=probe)
        await argocd.site.add(owner)
        await argocd.application(f"probe-{prefix}", lambda status: "sync" in status)
        await argocd.run(f"kubectl -n {NAMESPACE} delete applicationset probe --cascade=foreground")

    # The app that was not imported is still Argo CD's, and its ApplicationSet did not take it.
    [(name, left)] = (await applications(argocd, prefix)).items()
    assert (name, left["metadata"].get("deletionTimestamp")) == (names[-1], None)
    await argocd.site.patch(left, {"metadata": {"annotations": SKIP, "finalizers": None}})
    await argocd.site.delete(left)
    assert await state() == before
    assert [each for name in names[:-1] for each in writes(argocd, name, start)] == []
    values = json.loads(before["ConfigMap", names[0], "store-values"][1]["values"])
    assert (values["order"], values["both"]) == ("second", f"{prefix}-shop,$")
    assert "gold" in await argocd.run(f"kubectl get namespace {names[2]} --show-labels")


def application_sets(url):
    def made(name, generator, tags, *, go=True, **more):
        first, *rest = tags
        notes = {f"n{at}": tag for at, tag in enumerate(rest)}
        meta = {"name": f"gen-{name}-{first}", "annotations": notes}
        spec = app_spec("none", url, {"path": "teams/red"}, syncPolicy={})
        template = {"metadata": meta, "spec": spec}
        return argo(
            "ApplicationSet", name, goTemplate=go, generators=generator, template=template, **more
        )

    def git(**fields):
        return {"git": {"repoURL": url, "revision": "HEAD", **fields}}

    def listed(*elements, **more):
        return {"list": {"elements": list(elements), **more}}

    folders = [{"path": "teams/*"}, {"path": "teams/old", "exclude": True}]
    prod = {"clusters": {"selector": {"matchLabels": {"env": "prod"}}, "values": {"size": "big"}}}
    any_env = {"selector": {"matchExpressions": [{"key": "env", "operator": "Exists"}]}}
    long = "Feature/A_very.long--branch name"
    patch = """
metadata: {finalizers: [example.test/more]}
spec:
  project: other
  {{- if .auto }}
  ignoreDifferences: [{kind: {{ .kind | quote }}, jsonPointers: [/a]}]
  {{- end }}
"""
    return [
        made(
            "folders",
            [git(directories=folders, values={"v": "{{path.basename}}!"})],
            ["{{path.basenameNormalized}}", "{{path}} {{path[0]}} {{ values.v }} {{nope}}"],
            go=False,
        ),
        made(
            "files",
            [git(files=[{"path": "config/*.json"}], pathParamPrefix="p")],
            ["{{id}}", "{{n.big}} {{n.half}} {{on}} {{list.1}} {{p.path}} {{p.path.filename}}"],
            go=False,
            syncPolicy={"preserveResourcesOnDeletion": True},
        ),
        made(
            "functions",
            [listed({"b": long, "m": {"k": [1, 2]}})],
            [
                "{{ .b | normalize | trunc 9 }}",
                "{{ slugify .b }} {{ .b | slugify 16 }} {{ slugify 16 false .b }} {{ .none }}",
                '{{ toYaml .m }} {{ dig "x" "normalize" .m }} {{- range .m.k }}{{ . }}{{ end }}',
            ],
        ),
        made(
            "clusters",
            [{"clusters": {"values": {"at": "{{ .name }}!"}}}],
            ["{{ .nameNormalized }}", "{{ .server }} {{ .values.at }} {{ .project }}"],
        ),
        made(
            "matrix",
            [
                {
                    "matrix": {
                        "generators": [
                            git(files=[{"path": "config/**/a.json"}]),
                            {"clusters": {"selector": {"matchLabels": {"env": "{{ .env }}"}}}},
                        ]
                    }
                }
            ],
            [
                "{{ .id }}-{{ .name }}",
                '{{ .path.segments }} {{ .n.big }} [{{ index .metadata.labels "none" }}]',
            ],
        ),
        made(
            "merge",
            [
                {
                    "merge": {
                        "mergeKeys": ["server"],
                        "generators": [{"clusters": any_env | {"values": {"size": "small"}}}, prod],
                    },
                    "selector": {"matchLabels": {"project": ""}},
                }
            ],
            ["{{name}}", "{{values.size}} {{metadata.labels.env}}"],
            go=False,
        ),
        made(
            "patch",
            [
                listed(
                    {"id": "a", "auto": True, "kind": "Service"},
                    {"id": "out", "auto": False},
                    elementsYaml="[{id: b, auto: false}]",
                    template={"metadata": {"labels": {"own": "{{ .id }}"}}, "spec": {}},
                )
                | {
                    "selector": {
                        "matchExpressions": [{"key": "id", "operator": "NotIn", "values": ["out"]}]
                    }
                }
            ],
            ["{{ .id }}", "x"],
            templatePatch=patch,
        ),
    ]


async def test_application_sets_give_what_the_real_controller_makes(
    argocd, repository, monkeypatch
):
    monkeypatch.setenv("PATH", str(argocd.folder / "bin"), prepend=":")
    sets = application_sets(repository.url)
    # Nothing is deployed to these, whose address is the sandbox's own.
    server = load_config(argocd.sandbox.kubeconfig, argocd.context).server
    clusters = [cluster(f"c-{env}", f"{server}/{env}", env=env) for env in ("dev", "prod")]
    config = {"n": {"big": 12345678, "half": 0.5}, "on": True, "list": ["x", "y"], "env": "prod"}
    repository.commit(
        {
            "all.yaml": text(*sets, *clusters),
            "config/one/a.json": json.dumps(config | {"id": "one"}),
            "config/b.json": json.dumps([config | {"id": name} for name in ("two", "three")]),
            **{
                f"teams/{name}/map.yaml": text(o.config_map("map"))
                for name in ("red", "Big_Team", "old", ".hidden")
            },
        }
    )
    context = SourceContext(SourceAccess())
    async with Loader() as loader:
        await (repositories := Repositories(context)).add(None, {repository.url: repository.path})
        [found] = await RepositoryReader(repositories, loader, None).read(repository.path, ())
    await context.close()
    assert [node.failure for node in found.nodes if node.failure] == []

    def essence(body):
        meta = {key: body["metadata"].get(key) for key in ("labels", "annotations", "finalizers")}
        return meta, {key: value for key, value in body["spec"].items() if value}

    ours = {node.name: essence(node.fields.value) for node in found.nodes if node.owner}
    assert len(ours) == 14
    argocd.stop(CONTROLLER)
    try:
        async with argocd.with_sets():
            await argocd.site.add(*clusters, *sets)

            async def generated():
                return ours.keys() <= (await applications(argocd, "gen-")).keys()

            await argocd.until(generated)
            # Another test may have left a cluster registered.
            theirs = await applications(argocd, "gen-")
            theirs = {n: x for n, x in theirs.items() if n in ours or "gen-clusters-" not in n}
            assert {name: essence(each) for name, each in theirs.items()} == ours
    finally:
        await argocd.run(f"kubectl -n {NAMESPACE} delete applicationsets --all --cascade=orphan")
        for each in (await applications(argocd, "gen-")).values():
            await argocd.site.patch(each, {"metadata": {"finalizers": None}})
            await argocd.site.delete(each)
        for each in clusters:
            await argocd.site.delete(each)
        await argocd.start(CONTROLLER)
