"""Start the dashboard on a sandbox, and call its API as its pages would."""

import contextlib
import json
import socket

import aiohttp
from yarl import URL

from flotil import ui
from flotil.fleet import Fleet
from flotil.kube import Client, Config, is_allowed
from tests.fleet.registry.builders import b64
from tests.support import objects
from tests.support.harness import eventually


def dashboard(world, kubeconfig=None, namespace=None, **options):
    """Serve the world's hub. With `sign_in=ui.SignIn()` it is shared."""
    hub = Fleet.from_hub(
        world.sandbox.contexts[0],
        kubeconfig=kubeconfig or world.sandbox.kubeconfig,
        namespace=namespace,
    )
    return ui.serve(hub, **{"refresh": 0.5} | options)


async def user_token(world, name, *roles, tenant=None):
    """The token of a new account that has these ClusterRoles in the tenant's namespace."""
    tenant = tenant or world.namespace
    await world.hub.create(objects.obj("v1", "ServiceAccount", name))
    token = await world.token(world.hub, name)
    subject = {"kind": "ServiceAccount", "name": name, "namespace": world.namespace}
    proofs = {
        "flotil-view": ("list", "bundles"),
        "flotil-inspect": ("get", "bundletargets/objects"),
        "flotil-edit": ("patch", "bundles"),
        "flotil-approve": ("create", "approvals"),
    }
    hub = world.config_of(world.hub)
    async with Client(Config(name, hub.server, ca_data=hub.ca_data, token=token)) as client:
        for role in roles:
            binding = objects.with_meta(
                objects.binding(f"{name}-{role}", subject), namespace=tenant
            )
            binding["roleRef"] |= {"kind": "ClusterRole", "name": role}
            await world.hub.create(binding)
            verb, resource = proofs[role]
            await eventually(lambda: is_allowed(client, verb, "flotil.dev", resource, tenant))  # noqa: B023
    return token


class Caller:
    """One browser. `seen` has the text of every answer that it got."""

    def __init__(self, session, base):
        self.session, self.base, self.seen = session, base, []

    async def send(self, method, path, body=None, headers=None, **query):
        url = self.base / "api" / path
        async with self.session.request(
            method, url, params=query, json=body, headers=headers
        ) as response:
            self.seen.append(await response.text())
            return response.status, json.loads(self.seen[-1] or "null")

    async def get(self, path, **query):
        status, document = await self.send("GET", path, **query)
        assert status == 200, document
        return document

    async def refusal(self, method, path, body=None, **options):
        status, document = await self.send(method, path, body, **options)
        assert "error" in document, document
        return status, document["error"]["code"]

    async def until(self, path, check, **query):
        """The first document for which `check` holds."""

        async def reached():
            status, document = await self.send("GET", path, **query)
            assert status != 500, document
            return status == 200 and check(document) and document

        try:
            return await eventually(reached)
        except TimeoutError:
            raise AssertionError(self.seen[-1]) from None

    async def preview(self, **request):
        status, shown = await self.send("POST", "actions/preview", request)
        assert status == 200, shown
        return shown

    async def act(self, **request):
        """Preview and confirm, and again if the controller has published more in between."""

        async def done():
            shown = await self.preview(**request)
            assert shown["effects"], shown
            body = request | {"digest": shown["digest"]}
            status, outcome = await self.send("POST", "actions/confirm", body)
            assert status == 200 or outcome["error"]["code"] == "plan-changed", outcome
            return status == 200 and shown

        return await eventually(done)


@contextlib.asynccontextmanager
async def calling(server, token=None):
    """With the link's token, or else signed in with this one, or else as nobody."""
    link = URL(server.url).query.get("token")
    headers = {"Authorization": f"Bearer {link}"} if link else {}
    jar = aiohttp.CookieJar(unsafe=True)
    async with aiohttp.ClientSession(headers=headers, cookie_jar=jar) as session:
        caller = Caller(session, URL(f"http://127.0.0.1:{server.port}"))
        if token:
            status, document = await caller.send("POST", "session", {"token": token})
            assert status == 200, document
            session.headers["Authorization"] = f"Bearer {document['token']}"
        yield caller


def states(bundle):
    """The state of each cell, by the cluster's name."""
    return {
        c.rpartition("/")[2]: cell["state"] for cell in bundle["cells"] for c in cell["clusters"]
    }


def nodes(tree):
    return [each for node in tree for each in (node, *nodes(node["children"]))]


def text_of(changes):
    return "\n".join(line["text"] for change in changes for line in change["lines"])


def kubeconfig_for(path, **contexts):
    """Write a kubeconfig with a context for each Config, of which the first is current."""
    config = {"clusters": [], "users": [], "contexts": [], "current-context": next(iter(contexts))}
    for name, each in contexts.items():
        trust = {"certificate-authority-data": b64(each.ca_data)} if each.ca_data else {}
        config["clusters"].append({"name": name, "cluster": {"server": each.server, **trust}})
        config["users"].append({"name": name, "user": {"token": each.token} if each.token else {}})
        context = {"cluster": name, "user": name, "namespace": each.namespace}
        config["contexts"].append({"name": name, "context": context})
    path.write_text(json.dumps(config))
    return path


@contextlib.contextmanager
def dead_address():
    """The URL of a port that is ours, and refuses every connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
