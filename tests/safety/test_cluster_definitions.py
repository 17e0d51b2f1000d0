"""A ClusterDef means the same to a command as to a hub, and outlives flotil's removal."""

import ast
import asyncio
import json
from pathlib import Path

import msgspec
import pytest
import yaml

import flotil
from flotil.spec.clusterdef import ClusterDefSpec
from tests.lifecycle import capi
from tests.lifecycle.clusterdef_fixtures import RIGHTS, SMALL, lab, pools, prepared  # noqa: F401
from tests.lifecycle.world import run_flotil
from tests.support import objects as o
from tests.support.harness import eventually


@pytest.fixture
def site(lab):  # noqa: F811
    return lab


@pytest.fixture
def broker(pools):  # noqa: F811
    return pools


async def command(site, folder, verb, *flags, status=0, **spec):
    """Run `flotil clusterdef` on a file with this spec, and give its standard error."""
    (folder / "template.yaml").write_text(SMALL)
    spec = {"sources": [{"path": "template.yaml"}], **spec}
    file = folder / "clusterdef.yaml"
    file.write_text(yaml.safe_dump(o.obj("flotil.dev/v1alpha1", "ClusterDef", "a", spec=spec)))
    where = "--kubeconfig", site.sandbox.kubeconfig, "-n", site.namespace
    return (await run_flotil("clusterdef", verb, file, *where, *flags, status=status))[1]


def test_every_field_is_read_by_the_code_that_a_command_runs():
    """A new field must be honoured or refused there, and not by the controller alone."""
    source = Path(flotil.__file__).parent
    files = [*source.glob("lifecycle/clusterdef/*.py"), source / "cli/clusterdef_runner.py"]
    read = {
        node.attr
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).split(".")[-1] == "spec"
    }
    assert {field.name for field in msgspec.structs.fields(ClusterDefSpec)} - read == set()


async def test_s31_a_command_honours_suspend_the_account_and_the_timeout(site, tmp_path):
    top, maker = capi.cluster("a"), {"serviceAccountName": "maker"}

    assert "spec.suspend" in await command(
        site, tmp_path, "apply", "--no-wait", status=3, suspend=True
    )
    said = await command(site, tmp_path, "apply", "--no-wait", status=3, **maker)
    assert f"system:serviceaccount:{site.namespace}:maker" in said
    assert await site.hub.is_gone(top)

    await site.account(site.hub, "maker", *RIGHTS)
    # The flag wins, so the apply has time enough. The file's limit then ends the wait.
    await command(site, tmp_path, "apply", "--no-wait", "--timeout=1m", timeout="1s", **maker)
    assert "after 1s" in await command(site, tmp_path, "apply", status=3, timeout="1s")

    flags = "--yes", "--delete-data"
    assert "spec.suspend" in await command(
        site, tmp_path, "destroy", *flags, status=3, suspend=True
    )
    assert await site.hub.is_there(top)
    await command(site, tmp_path, "destroy", *flags, **maker)
    assert await site.hub.is_gone(top)


async def test_a_protected_cluster_keeps_the_rest_of_its_template(site, tmp_path):
    await command(site, tmp_path, "apply", "--no-wait")
    keep = {"metadata": {"annotations": {"flotil.dev/policy": "keep"}}}
    await site.hub.patch(capi.cluster("a"), keep)

    said = await command(site, tmp_path, "destroy", "--yes", "--delete-data", status=3)

    assert await site.hub.is_there(o.config_map("a-site"))
    assert "so nothing is deleted" in said


@pytest.mark.parametrize("removed", ["namespace", pytest.param("crd", marks=pytest.mark.long)])
async def test_s20_removing_what_holds_a_clusterdef_keeps_its_cluster(site, broker, removed):
    hub, infra = site.hub, await capi.Site.create(site.hub)
    # These rights outlive the namespace, so nothing but flotil's own choice keeps the cluster.
    subject = {"kind": "ServiceAccount", "name": "maker", "namespace": site.namespace}
    binding = o.binding(site.namespace, subject) | {"kind": "ClusterRoleBinding"}
    binding["roleRef"] |= {"kind": "ClusterRole", "name": "cluster-admin"}
    await hub.add(binding)
    crd = o.obj("apiextensions.k8s.io/v1", "CustomResourceDefinition", "clusterdefs.flotil.dev")

    async with site.controller(hosts=(broker.server.host,)):
        spec = {"namespace": infra.namespace, "brokers": [broker.spec()]}
        mine = await site.define(deletionPolicy="delete", **spec)
        await site.until(mine, "Provisioning")
        await hub.delete(crd if removed == "crd" else o.namespace(site.namespace))
        await eventually(lambda: hub.is_gone(crd if removed == "crd" else mine), 60)
    await capi.install_own_crds(hub)
    established = "wait", "--for=condition=Established", f"crd/{crd['metadata']['name']}"
    await asyncio.to_thread(hub.kubectl, *established)

    assert await infra.is_there(capi.cluster("a"))
    assert broker.asked == [("POST", "/leases")]


async def test_s34_a_blank_field_that_kubectl_drops_is_refused(site):
    await site.account(site.hub, "maker", *RIGHTS)
    spec = {"sources": [{"configMap": {"name": "template"}}], "serviceAccountName": "maker"}
    mine = o.obj("flotil.dev/v1alpha1", "ClusterDef", "a", spec=spec)

    async def apply(**fields):
        manifest = mine | {"spec": spec | fields}
        await asyncio.to_thread(site.hub.kubectl, "apply", "-f", "-", stdin=manifest)

    async with site.controller():
        await apply(namespace=None)
        await site.until(mine, "Invalid", saying="spec.namespace", seconds=20)
        assert await site.hub.is_gone(capi.cluster("a"))
        await apply()
        await site.until(mine, "Provisioning")


@pytest.mark.long
async def test_with_separate_approvers_only_an_approval_allows_a_mass_delete(site):
    await site.account(site.hub, "maker", *RIGHTS)
    many = o.config_maps(12)
    await site.template("\n---\n".join([SMALL, *map(json.dumps, many)]))
    # This hub has no admission policy, so the controller alone must ignore the annotation.
    async with site.controller(separate_approvers=True):
        mine = await site.define()
        await site.until(mine, "Provisioning")
        await site.template()
        message = (await site.until(mine, "MassDelete"))["conditions"][0]["message"]
        approval = json.loads(message.partition("`kubectl create -f -`: ")[2])
        annotations = {"flotil.dev/approve": approval["spec"]["token"]}
        # The new generation shows when the controller has seen the annotation.
        edit = {"metadata": {"annotations": annotations}, "spec": {"timeout": "4m"}}
        await site.hub.patch(mine, edit)
        await site.until(mine, "MassDelete")
        assert await site.hub.is_there(many[0])

        await asyncio.to_thread(site.hub.kubectl, "create", "-f", "-", stdin=approval)
        await site.until(mine, "Provisioning")
        assert await site.hub.is_gone(many[0])
