"""A real hub, with the registries' real CRDs, in front of real clusters."""

import functools
import json
import sys

import pytest
import yaml

from flotil.errors import ClusterError
from flotil.fleet import Fleet
from flotil.kube import ApiError, Client, CredentialError, load_config
from tests.cli.processes import document, run
from tests.fleet.registry.builders import argocd, b64, capi, kubeconfig, profile, secret, sveltos
from tests.support import objects
from tests.support.harness import DATA, Kube, eventually, needs_data, unique

CRDS = (
    "cluster-api/cluster.x-k8s.io_clusters.yaml",
    "libsveltos/lib.projectsveltos.io_sveltosclusters.yaml",
    "cluster-inventory-api/multicluster.x-k8s.io_clusterprofiles.yaml",
)


@pytest.fixture
async def hub(flotil_sandbox, flotil_namespace):
    async with Client(load_config(flotil_sandbox.kubeconfig)) as client:
        someone = Kube(client, flotil_sandbox, flotil_namespace)
        yield someone
        # Later tests may install other versions of these CRDs.
        await someone.clean_up()
        for crd in someone._cluster_wide:
            await eventually(functools.partial(someone.is_gone, crd))


async def install(hub, file):
    """An earlier test may have left it there."""
    crd = yaml.safe_load((DATA / "crds" / file).read_bytes())
    try:
        await hub.create(crd)
    except ApiError as error:
        if error.status != 409:
            raise


async def own_namespace_uid(client):
    return (await client.request("GET", "/api/v1/namespaces/kube-system"))["metadata"]["uid"]


@pytest.mark.long
@needs_data
async def test_every_registry_leads_to_its_cluster(hub, flotil_sandbox, tmp_path):
    for file in CRDS:
        await install(hub, file)
    ns, target = hub.namespace, load_config(flotil_sandbox.kubeconfig, flotil_sandbox.contexts[1])
    ca = b64(target.ca_data)
    trust = {"certificate-authority-data": ca}
    good = kubeconfig(target.server, cluster=trust, token=target.token)
    api = "client.authentication.k8s.io/v1"
    answer = {"apiVersion": api, "kind": "ExecCredential", "status": {"token": target.token}}
    program = {
        "apiVersion": api,
        "command": sys.executable,
        "args": ["-c", "import os; print(os.environ['ANSWER'])"],
        "env": {"ANSWER": json.dumps(answer)},
    }
    argo = {"tlsClientConfig": {"caData": ca}, "execProviderConfig": program}
    listed = profile(
        "profile", ns, provider="secretreader", cluster=trust | {"server": target.server}
    )
    rotating = secret("new-kubeconfig", ns, value=good.replace(target.token, "expired"))
    for manifest in (
        capi("new", ns, labels={"tier": "edge"}, annotations={"vars.flotil.dev/REGION": "fr"}),
        rotating,
        capi("old", ns, "v1beta1", {"paused": True}),
        secret("old-kubeconfig", ns, value=good),
        capi("unborn", ns),
        sveltos("sveltos", ns),
        secret("sveltos-sveltos-kubeconfig", ns, kubeconfig=good),
        argocd("cluster-1", ns, name="argo", server=target.server, config=argo),
        listed,
        secret("profile", ns, token=target.token),
    ):
        await hub.create(manifest)
    await hub.patch(listed, {"status": listed["status"]}, subresource="status")
    async with Client(target) as client:
        wanted = await own_namespace_uid(client)

    async def reached(member):
        async with fleet.connect(member) as cluster:
            return await own_namespace_uid(cluster._client)

    where = {"namespace": ns, "kubeconfig": flotil_sandbox.kubeconfig}
    async with Fleet.from_hub(allow_exec=True, **where) as fleet:
        found = {member.name: member for member in fleet.members}
        assert fleet._registry.identity == f"hub:{await own_namespace_uid(hub.client)}"
        assert (found["new"].labels, found["new"].vars) == ({"tier": "edge"}, {"REGION": "fr"})
        assert [name for name in found if found[name].paused] == ["old"]
        for name in ("old", "sveltos", "argo", "profile"):
            assert await reached(name) == wanted
        for name in ("new", "unborn"):
            with pytest.raises(CredentialError):
                await reached(name)

        await hub.patch(rotating, {"data": {"value": b64(good)}})
        assert await reached(await fleet._registry.refresh(found["new"])) == wanted
        assert await reached(await fleet._registry.refresh(found["argo"])) == wanted
        await hub.delete(sveltos("sveltos", ns))
        assert await fleet._registry.refresh(found["sveltos"]) is None

    flags = "--hub", hub.client.name, "--hub-namespace", ns, "--kubeconfig", where["kubeconfig"]
    probed = document("clusters", *flags, status=3)
    assert {each["name"]: (each["id"]["type"], each["state"]) for each in probed["clusters"]} == {
        "argo": ("argocd", "NoAccess"),
        "new": ("capi", "Reachable"),
        "old": ("capi", "Reachable"),
        "profile": ("clusterprofile", "Reachable"),
        "unborn": ("capi", "NoAccess"),
    }
    assert target.token not in json.dumps(probed)
    done = run("clusters", *flags, "--allow-exec", "--context", "argo", "--context", "new")
    assert done.returncode == 0, done.stderr
    version = (await hub.client.request("GET", "/version"))["gitVersion"]
    assert [line.split() for line in done.stdout.splitlines()[1:]] == [
        ["argo", "argocd", ns, "Reachable", version],
        ["new", "capi", ns, "Reachable", version, "tier=edge"],
    ]


async def test_a_registry_that_cannot_be_listed_is_an_error(hub, flotil_sandbox):
    user = unique("user")
    await hub.create(argocd("a", hub.namespace))

    async def names(**where):
        hub = Fleet.from_hub(kubeconfig=flotil_sandbox.kubeconfig, as_user=user, **where)
        async with hub as fleet:
            return [member.name for member in fleet.members]

    with pytest.raises(ClusterError, match="cannot list the hub's") as caught:
        await names()
    assert "--hub-namespace" in caught.value.remedy

    rule = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]}
    for namespace in (hub.namespace, "kube-system"):
        rules = [rule if namespace == hub.namespace else rule | {"resources": ["namespaces"]}]
        rbac = "rbac.authorization.k8s.io/v1"
        await hub.create(objects.obj(rbac, "Role", user, namespace, rules=rules))
        role, subject = {"kind": "Role", "name": user}, {"kind": "User", "name": user}
        await hub.create(
            objects.obj(rbac, "RoleBinding", user, namespace, roleRef=role, subjects=[subject])
        )

    async def allowed():
        try:
            return await names(namespace=hub.namespace)
        except ClusterError:
            return None

    assert await eventually(allowed) == ["a"]


@pytest.mark.long
async def test_a_secret_that_was_listed_is_not_read_again(hub, flotil_sandbox, monkeypatch):
    own = argocd("own", hub.namespace, annotations={"flotil.dev/kubeconfig-secret": "own/file"})
    own["data"] |= secret("own", file=kubeconfig("https://own.test", token="t"))["data"]
    await hub.create(own)
    read, get = [], Client.get

    async def recording(client, resource, namespace, name, **options):
        read.append(name)
        return await get(client, resource, namespace, name, **options)

    monkeypatch.setattr(Client, "get", recording)
    fleet = Fleet.from_hub(kubeconfig=flotil_sandbox.kubeconfig, namespace=hub.namespace)
    async with fleet:
        assert [each._load(None).server for each in fleet.members] == ["https://own.test"]
    assert "flotil-hub" in read
    assert "own" not in read
