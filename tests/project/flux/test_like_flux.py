"""An imported repository renders what `flux build` and `helm template` do, and takes over safely.

No Flux controller runs here. The cluster has Flux's real CRDs, and a task plays its finalizers.
"""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from flotil.engine import Renderer
from flotil.kube import Client, load_config
from flotil.manifests import ObjectRef, dump_yaml
from flotil.project import Project
from flotil.project.importers.api import import_from
from flotil.sandbox import find_binaries, running
from flotil.sources.loader import Loader
from flotil.sources.model import ConfigReader, RenderTarget
from flotil.spec.fleet import read_fleet_file
from tests.project.flux import support
from tests.project.flux.support import HELM, KUSTOMIZE, by_ref, documents, run
from tests.sources.helm.support import chart
from tests.sources.helpers import archive, loaded

pytestmark = pytest.mark.long


class Settings:
    async def get(self, resource, namespace, name):
        assert (resource.kind, namespace, name) == ("ConfigMap", "flux-system", "settings")
        return {"metadata": {"uid": "u", "resourceVersion": "1"}, "data": support.SETTINGS}


def without_flux(objects):
    for each in objects:
        labels = each["metadata"].pop("labels", {})
        if "fluxcd" not in each["apiVersion"] and "app.kubernetes.io/part-of" not in labels:
            own = {key: text for key, text in labels.items() if "fluxcd" not in key}
            yield each | {"metadata": each["metadata"] | ({"labels": own} if own else {})}


@pytest.mark.usefixtures("on_path", "home")
async def test_the_render_equals_flux_build_and_helm_template():
    root = support.repository(Path("repo"))
    result = await import_from("flux", root, out="out", offline=True)
    assert {each.name: each.outcome for each in result.apps} == dict.fromkeys(
        ("apps", "infra", "web", "worker"), "whole"
    )
    fleet = read_fleet_file(Path("out/fleet.yaml").read_bytes(), "")
    assert [each.name for each in fleet.spec.clusters] == ["production", "staging"]
    for cluster in fleet.spec.clusters:
        ours = {}
        for bundle in Project.from_file("out").bundles:
            target = RenderTarget(
                bundle=bundle.name,
                namespace=bundle.namespace,
                cluster=cluster.name,
                vars=cluster.vars,
            )
            async with Loader(None, ConfigReader(Settings(), "flux-system")) as loader:
                rendered = await Renderer(bundle, loader).render(target)
            ours[bundle.name] = by_ref(each.body for each in rendered.manifests)
        for owner, built in list(support.flux_build(root, cluster.name)):
            name = owner["metadata"]["name"]
            if name == "apps":
                options = support.helm_options(built)
            assert ours.pop(name, {}) == by_ref(without_flux(built))
        expected = documents(
            run("helm", "template", "shop-web", root / "chart", "--include-crds", *options)
        )
        for each in expected:
            if each["kind"] == "CustomResourceDefinition":
                each["metadata"]["annotations"] = {"flotil.dev/policy": "immutable"}
            else:
                each["metadata"]["namespace"] = "shop"
            if each["kind"] == "Deployment":
                each["spec"] |= {"revisionHistoryLimit": 4}
        assert ours == {"web": by_ref(expected)}


@pytest.mark.usefixtures("on_path", "home")
async def test_a_chart_from_an_oci_repository_sees_the_version_that_flux_gives_it(registry):
    files = (each for each in chart(Path("web")).rglob("*") if each.is_file())
    package = archive(*((str(each), each.read_bytes()) for each in files))
    pushed = registry.push(
        "1.0.0", package, kind="application/vnd.cncf.helm.chart.content.v1.tar+gzip"
    )
    [found] = (await loaded({"helm": {"chart": registry.url, "digestInVersion": True}})).manifests
    assert found.body["data"]["version"] == f"1.0.0+{pushed['digest'][7:19]}"


@pytest.fixture
def cluster(tools):
    """Flux's CRDs would change what other tests see, so this has a cluster of its own."""
    with running(["staging"]) as sandbox:
        yield sandbox, find_binaries().kubectl


def deploy_as_flux_would(root):
    crds = [x for x in documents(run("flux", "install", "--export")) if "Definition" in x["kind"]]
    apply = "kubectl", "apply", "--server-side", "--field-manager=kustomize-controller", "-f-"
    run(*apply, given=dump_yaml([*crds, support.obj("v1", "Namespace", "flux-system")]))
    run("kubectl", "wait", "--for=condition=Established", "--timeout=300s", "crd", "--all")
    builds = {owner["metadata"]["name"]: x for owner, x in support.flux_build(root, "staging")}
    for name in ("flux-system", "infra", "apps", "worker"):
        for each in builds[name]:
            if each["kind"] in ("Kustomization", "HelmRelease"):
                each["metadata"]["finalizers"] = ["finalizers.fluxcd.io"]
        run(*apply, given=dump_yaml(builds[name]))
    builds["flux-system"] += crds[:1]
    for name, built in builds.items():
        refs = {ObjectRef.of(x): x["apiVersion"].rpartition("/")[2] for x in built}
        entries = [{"id": "_".join((*ref[2:], *ref[:2])), "v": v} for ref, v in refs.items()]
        status = json.dumps({"status": {"inventory": {"entries": entries}}})
        options = "-n=flux-system", "--subresource=status", "--type=merge"
        run("kubectl", "patch", f"kustomization/{name}", *options, "-p", status)
    run("helm", "install", "shop-web", root / "chart", *support.helm_options(builds["apps"]))
    patch = '{"spec": {"revisionHistoryLimit": 4}}'
    run("kubectl", "patch", "-n=shop", "deployment/shop-web", "--field-manager=helm", "-p", patch)


async def finalize(client, suspended):
    """Do what both controllers do on a delete, and note whether they would have pruned."""
    discovery = await client.discover()
    while True:
        for resource in (
            discovery.find(KUSTOMIZE, "Kustomization"),
            discovery.find(HELM, "HelmRelease"),
        ):
            for each in (await client.list(resource)).items:
                meta = each["metadata"]
                if meta.get("deletionTimestamp"):
                    suspended[meta["name"]] = each["spec"].get("suspend")
                    what = f"{resource.plural}/{meta['name']}", "-n", meta["namespace"]
                    patch = "--type=merge", '-p={"metadata": {"finalizers": null}}'
                    await asyncio.to_thread(run, "kubectl", "patch", *what, *patch)
        if len(suspended) == 5:
            return
        await asyncio.sleep(0.2)


async def test_the_printed_steps_take_over_and_change_no_object(
    cluster, on_path, home, monkeypatch
):
    sandbox, kubectl = cluster
    (on_path / "kubectl").symlink_to(kubectl)
    (on_path / "flotil").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m flotil "$@"\n')
    (on_path / "flotil").chmod(0o755)
    monkeypatch.setenv("KUBECONFIG", str(sandbox.kubeconfig))
    root = support.repository(Path("repo").absolute())
    deploy_as_flux_would(root)

    def state():
        found = json.loads(run("kubectl", "get", "-n=shop", "-o=json", "deploy,cm,sa"))["items"]
        return {
            x["metadata"]["uid"]: (x.get("spec"), x.get("data"))
            for x in found
            if x["metadata"]["name"] not in ("default", "kube-root-ca.crt")
        }

    before = state()
    live = await import_from("flux", out="live", offline=True)
    assert [each.name for each in live.apps] == ["apps", "infra", "web", "worker"]
    assert f"omit: [{{group: {HELM}}}" in Path("live/apps/apps/bundle.yaml").read_text()
    assert 'url: "https://git.invalid/shop"' in Path("live/shop/web/bundle.yaml").read_text()

    result = await import_from("flux", root / "clusters/staging", out="out", offline=True)
    suspended = {}
    async with Client(load_config(sandbox.kubeconfig)) as client, asyncio.TaskGroup() as tasks:
        tasks.create_task(finalize(client, suspended))
        for command in (each for step in result.steps for each in step.commands):
            # A diff that finds changes exits with 1, and only the first may find any.
            is_preview = command.startswith("flotil diff") and "--adopt" in command
            await asyncio.to_thread(run, "sh", "-c", command + " || [ $? = 1 ]" * is_preview)
    assert suspended == dict.fromkeys(("flux-system", "apps", "infra", "web", "worker"), True)
    assert before.items() <= state().items()
    assert not run("kubectl", "get", "secrets", "-A", "-l=owner=helm", "-o=name")
