"""Sources that a real cluster holds, and whole runs from remote and encrypted sources."""

from pathlib import Path

import pytest

import flotil
from flotil.errors import InputError
from flotil.kube import Client, load_config
from tests.sources.helpers import Age, manifest
from tests.support import objects, servers
from tests.support.harness import Kube


@pytest.fixture
async def kube(flotil_sandbox, flotil_namespace):
    async with Client(load_config(flotil_sandbox.kubeconfig)) as client:
        yield Kube(client, flotil_sandbox, flotil_namespace)


def secret(name, data):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}


def bundle_of(kube, *sources, **spec):
    spec = {"sources": sources, **spec}
    return flotil.Bundle.from_objects([], name="shop", namespace=kube.namespace, spec=spec)


async def test_a_run_from_git_a_config_map_and_a_secret(kube, tools, on_path, home, tmp_path):
    age, repo = Age(tools), servers.Repository(tmp_path / "served" / "app.git")

    def commit(password):
        text = manifest("settings").decode() + f"data: {{dsn: {password}, size: small}}"
        return repo.commit({"settings.yaml": age.encrypt(text, "--encrypted-regex=^dsn$")})

    first = commit("hunter2-old")
    extras = objects.config_map("extras") | {"data": {"a": manifest("extra").decode()}}
    hidden = manifest("hidden").decode() + "data: {token: hunter2-hidden}"
    for each in (
        extras,
        secret("more", {"value": hidden}),
        secret("login", servers.login()),
        secret("keys", age.secret),
    ):
        await kube.create(each)

    with servers.https_server(tmp_path, servers.repositories_in(repo.path.parent)) as server:
        bundle = bundle_of(
            kube,
            {"git": {"url": f"{server.url}/app.git", "secretRef": {"name": "login"}}},
            {"configMap": {"name": "extras"}},
            {"secret": {"name": "more"}},
            decryption={"secretRef": {"name": "keys"}},
        )
        async with flotil.connect(kubeconfig=kube.sandbox.kubeconfig) as cluster:
            plan = await flotil.plan(bundle, cluster)
            assert plan.sources[0].revision == first
            assert [each.source.split("/")[0] for each in plan.sources[1:]] == [
                "ConfigMap",
                "Secret",
            ]
            assert "hunter2" not in repr(
                [f.after for change in plan.changes for f in change.fields]
            )
            await flotil.apply(bundle, cluster)
            live = await kube.get(objects.config_map("settings"))
            assert live["data"] == {"dsn": "hunter2-old", "size": "small"}
            async with kube.audit() as requests:
                await flotil.apply(bundle, cluster)
            assert requests.writes == []

            commit("hunter2-new")
            fields = [
                f for change in (await flotil.plan(bundle, cluster)).changes for f in change.fields
            ]
            assert len(fields) == 1
            assert "hunter2" not in repr([fields[0].before, fields[0].after])

            await kube.patch(extras, {"data": {"a": ""}})
            async with kube.audit() as requests:
                with pytest.raises(InputError, match="extras//a: empty"):
                    await flotil.apply(bundle, cluster)
                await kube.delete(extras)
                with pytest.raises(InputError, match="extras: not found"):
                    await flotil.apply(bundle, cluster)
            # The only write of flotil's own is the failure's record in the inventory.
            [deleted, recorded] = requests.writes
            assert deleted == "delete configmaps/extras"
            assert recorded.startswith("patch configmaps/flotil-shop-")

    kept = [path.read_bytes() for path in Path("cache").rglob("*") if path.is_file()]
    assert kept
    assert b"hunter2" not in b"".join(kept)
