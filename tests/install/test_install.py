import json

import pytest

from flotil.controller.runtime.sharding import LEADER, LEASES
from flotil.kube import Client, load_config
from flotil.manifests import read_manifests
from tests.cli.processes import document, run, started
from tests.support import objects
from tests.support.harness import Kube, eventually, unique


def printed(*flags):
    done = run("install", "--print", *flags, env={"KUBECONFIG": "absent"})
    assert done.returncode == 0, done.stderr
    return {m.body["kind"]: m.body for m in read_manifests(done.stdout.encode(), "out")}


@pytest.mark.long
def test_printing_needs_no_cluster_and_passes_settings_on():
    api = {"Namespace", "CustomResourceDefinition"}
    policy = {"ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"}
    assert set(printed("--crds-only")) == api | policy
    assert set(printed("--crds-only", "--no-policies")) == api
    separate = printed("--", "--separate-approvers")["ValidatingAdmissionPolicy"]
    assert separate["metadata"]["name"] == "flotil-separate-approvers"
    found = printed("-n", "hub", "--image", "own/flotil:1", "--", "--shared-namespace", "fleet")
    assert found["ClusterRoleBinding"]["subjects"][0]["namespace"] == "hub"
    assert found["Deployment"]["spec"]["replicas"] == 2
    (container,) = found["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "own/flotil:1"
    assert container["args"][-3:] == ["--namespace=hub", "--shared-namespace", "fleet"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--", "--shared-namspace", "a"], "--shared-namespace"),
        (["--", "--listen", ":1"], "--listen is not a setting"),
        (["--", "--allow-host", "https://git.test/app"], "is not a host"),
        (["--", "--log-level", "loud"], "--log-level"),
        (["--crds-only", "--replicas", "0"], "installs no controller"),
        (["--image", ""], "--image is empty"),
        (["-n", ""], "namespace"),
    ],
)
def test_mistakes_are_refused_before_a_cluster_is_needed(flags, message):
    done = run("install", *flags, env={"KUBECONFIG": "absent"})
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.long
async def test_install_upgrade_and_uninstall(flotil_sandbox):
    # Not the first cluster, which other tests make their hub.
    context, home = flotil_sandbox.contexts[-1], unique()
    where = "--kubeconfig", flotil_sandbox.kubeconfig, "--context", context, "-n", home
    async with Client(load_config(flotil_sandbox.kubeconfig, context)) as client:
        kube = Kube(client, flotil_sandbox, home)
        deployment = objects.obj("apps/v1", "Deployment", "flotil-controller")
        try:
            document("install", "--crds-only", *where)
            assert (await client.discover()).find("flotil.dev", "Bundle")
            assert await kube.is_gone(deployment)
            with started("controller", *where, "--listen", "127.0.0.1:0") as by_hand:
                await eventually(lambda: client.get(LEASES, home, LEADER), seconds=120)
                by_hand.terminate()
                by_hand.communicate(timeout=90)
            assert (await client.list(LEASES, home)).items == []

            restricted = {
                "metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
            }
            await kube.patch(objects.obj("v1", "Namespace", home), restricted)
            assert "is not published" in json.dumps(document("install", *where))
            live = await kube.get(deployment)
            assert live["status"]["readyReplicas"] == 2

            document("status", "--name", "flotil", *where)
            document("install", "--replicas", "1", *where)
            assert (await kube.get(deployment))["spec"]["replicas"] == 1
            refused = document("install", "--crds-only", *where, status=2)
            assert "would remove the controller" in json.dumps(refused)
            assert await kube.uid(deployment) == live["metadata"]["uid"]
        finally:
            document("destroy", "--name", "flotil", "--yes", *where)
        crd = objects.obj(
            "apiextensions.k8s.io/v1", "CustomResourceDefinition", "bundles.flotil.dev"
        )
        assert await kube.is_gone(crd)


@pytest.mark.parametrize(
    ("verb", "group", "resource", "namespace", "allowed"),
    [
        ("watch", "", "secrets", "", True),
        ("watch", "cluster.x-k8s.io", "clusters", "", True),
        ("create", "coordination.k8s.io", "leases", "flotil-system", True),
        ("update", "coordination.k8s.io", "leases", "kube-system", False),
        ("patch", "", "secrets", "default", False),
        ("create", "", "configmaps", "flotil-system", False),
        ("get", "", "pods", "default", False),
        ("patch", "apps", "deployments", "flotil-system", False),
        ("create", "rbac.authorization.k8s.io", "clusterrolebindings", "", False),
        ("impersonate", "", "users", "", False),
        ("impersonate", "", "groups", "", False),
        ("delete", "flotil.dev", "bundles", "default", True),  # It keeps a Project's Bundles.
        ("delete", "flotil.dev", "projects", "default", False),
        ("create", "flotil.dev", "approvals", "default", False),
        ("delete", "cluster.x-k8s.io", "clusters", "default", False),
    ],
)
async def test_the_controllers_account_has_only_the_rights_that_it_needs(
    account, verb, group, resource, namespace, allowed
):
    asked = {"verb": verb, "group": group, "resource": resource, "namespace": namespace}
    path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
    review = await account.request("POST", path, body={"spec": {"resourceAttributes": asked}})
    assert review["status"]["allowed"] is allowed
