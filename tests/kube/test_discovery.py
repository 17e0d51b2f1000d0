"""The fallback for servers without aggregated discovery. The real server's is tested with it."""

import pytest
from aiohttp import web

from flotil.kube import ApiError, discovery
from tests.kube.mocks import refuse, stall


def group(name, preferred, *versions):
    return {
        "name": name,
        "preferredVersion": {"version": preferred},
        "versions": [{"version": version} for version in versions],
    }


def serving(*entries):
    return {"resources": [{"name": n, "kind": kind, "verbs": verbs} for n, kind, verbs in entries]}


PAGES = {
    "/api": {"versions": ["v1"]},
    "/api/v1": serving(("nodes", "Node", ["get"]), ("nodes/status", "Node", ["get", "patch"])),
    "/apis": {"groups": [group("a", "v2", "v1", "v2"), group("b", "v1", "v1")]},
    "/apis/a/v1": serving(("olds", "Old", []), ("things", "Thing", [])),
    "/apis/a/v2": serving(("previews", "Thing", ["create"]), ("things", "Thing", ["get", "list"])),
}


async def discover(serve, pages):
    def answer(request):
        found = pages[request.path]
        return found(request) if callable(found) else found

    async with (await serve(default=answer)).client() as client:
        return await client.discover()


@pytest.mark.parametrize(("fault", "why"), [(refuse(503, "down"), "down"), (stall, "in time")])
async def test_a_broken_group_harms_no_other(serve, monkeypatch, fault, why):
    monkeypatch.setattr(discovery, "GROUP_TIMEOUT_SECONDS", 1)
    found = await discover(serve, PAGES | {"/apis/b/v1": fault})
    assert list(found.broken) == [("b", "v1")]
    assert why in found.broken["b", "v1"]
    assert [resource.path() for resource in found.resources()] == [
        "/api/v1/nodes",
        "/apis/a/v2/things",
        "/apis/a/v1/olds",
    ]
    assert found.versions("a", "Thing") == ["v2", "v1"]
    assert found.find("a", "Thing", "v1").api_version == "a/v1"
    assert found.find("a", "Old", "v2") is None
    assert found.find("", "Node").subresources == {"status"}


async def test_a_broken_core_group_is_an_error(serve):
    with pytest.raises(ApiError, match="forbidden"):
        await discover(serve, PAGES | {"/apis/b/v1": {}, "/api/v1": refuse(403, "forbidden")})


async def test_an_aggregated_document_is_parsed_again_only_when_its_etag_changes(serve):
    kinds = ["Thing"]

    def answer(request):
        etag = f'"{kinds[-1]}"'
        if request.headers.get("If-None-Match") == etag:
            return web.Response(status=304)
        resources = [{"resource": "things", "responseKind": {"kind": kinds[-1]}}]
        items = [
            {"metadata": {"name": "a"}, "versions": [{"version": "v1", "resources": resources}]}
        ]
        document = {"kind": "APIGroupDiscoveryList", "items": items * (request.path == "/apis")}
        return web.json_response(document, headers={"ETag": etag})

    mock = await serve(default=answer)
    async with mock.client() as client, mock.client() as other:
        first = await client.discover()
        assert await client.discover() is first
        assert [seen.headers.get("If-None-Match") for seen in mock.seen[2:]] == ['"Thing"'] * 2
        assert await other.discover() is first
        kinds.append("Widget")
        assert [each.kind for each in (await client.discover()).resources()] == ["Widget"]
        assert [each.kind for each in first.resources()] == ["Thing"]
