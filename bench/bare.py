"""The yardstick for flotil's overhead: an asyncio loop that applies the small objects, unsafely.

It lists each kind, and sends what differs. It has no discovery, inventory, lock, ownership check,
precondition, retry or output, and it imports nothing of flotil's.
"""

import argparse
import asyncio
import base64
import json
import ssl
from pathlib import Path
from typing import Any

import aiohttp
import yaml

_CONNECTIONS = 64


def holds(live: object, wanted: object) -> bool:
    if isinstance(live, dict) and isinstance(wanted, dict):
        return all(holds(live.get(key), value) for key, value in wanted.items())
    return live == wanted


async def _apply(objects: list[Any], config: Any, name: str, namespace: str, limit: int) -> None:
    def entry(section: str, name: str) -> Any:
        return next(each[section] for each in config[f"{section}s"] if each["name"] == name)

    context = entry("context", name)
    cluster, user = entry("cluster", context["cluster"]), entry("user", context["user"])
    authority = base64.b64decode(cluster["certificate-authority-data"]).decode()
    trust = ssl.create_default_context(cadata=authority)
    place = f"namespaces/{namespace or context['namespace']}"

    def collection(obj: Any) -> str:
        root = "api" if obj["apiVersion"] == "v1" else "apis"
        return f"/{root}/{obj['apiVersion']}/{place}/{obj['kind'].lower()}s"

    async def read(path: str) -> None:
        async with http.get(path) as reply:
            live.update({(path, o["metadata"]["name"]): o for o in (await reply.json())["items"]})

    async def write(obj: Any) -> None:
        path, name = collection(obj), obj["metadata"]["name"]
        # A list's items do not say their kind.
        if not holds(live.get((path, name)), {**obj, "kind": None, "apiVersion": None}):
            url = f"{path}/{name}?fieldManager=bare&force=true"
            headers = {"Content-Type": "application/apply-patch+yaml"}
            async with http.patch(url, data=json.dumps(obj), headers=headers) as reply:
                await reply.read()

    live: dict[tuple[str, str], Any] = {}
    async with aiohttp.ClientSession(
        cluster["server"],
        connector=aiohttp.TCPConnector(ssl=trust, limit=limit),
        headers={"Authorization": f"Bearer {user['token']}"},
        raise_for_status=True,
    ) as http:
        await asyncio.gather(*map(read, set(map(collection, objects))))
        await asyncio.gather(*map(write, objects))


async def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-f", type=Path, required=True)
    parser.add_argument("-n", default="")
    parser.add_argument("--kubeconfig", type=Path, required=True)
    parser.add_argument("--context", action="append")
    options = parser.parse_args()
    objects = list(yaml.load_all(options.f.read_bytes(), yaml.CSafeLoader))
    config = yaml.load(options.kubeconfig.read_bytes(), yaml.CSafeLoader)
    names = options.context or [config["current-context"]]
    limit = max(8, _CONNECTIONS // len(names))
    await asyncio.gather(*(_apply(objects, config, name, options.n, limit) for name in names))


if __name__ == "__main__":
    asyncio.run(_main())
