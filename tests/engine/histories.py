"""Read a bundle's history through the engine, and its Secrets as another user would."""

import base64
import contextlib
import zlib

from flotil.engine import Options, Request, Run
from flotil.kube import SECRETS


def run_of(app, **options):
    options = Options(timeout=180, **options)
    return Run(Request(bundle=app.name, namespace=app.namespace, options=options), app.cluster)


async def stored_bodies(app, number, **options):
    async with run_of(app) as run:
        return [each.body for each in (await run.read_stored(number, **options)).manifests]


async def roll_back(app, to=None):
    async with run_of(app) as run:
        return await run.execute(await run.render_rollback(to))


async def outline(app):
    """The records, oldest first, as number, action, outcome, and whether each is good."""
    return [(r.number, r.action, r.outcome, r.good) for r in (await app.history())[::-1]]


async def history_secrets(app, namespace="", role="history,history-key"):
    labels = f"flotil.dev/inventory in ({role}),flotil.dev/inventory-of={app.id.hash}"
    return (await app.kube.client.list(SECRETS, namespace, labels=labels)).items


def readable(secrets):
    """All that someone who holds these Secrets can see in them, with or without gunzip."""
    parts = [base64.b64decode(part) for each in secrets for part in each["data"].values()]
    for part in list(parts):
        with contextlib.suppress(zlib.error):
            parts.append(zlib.decompressobj(31).decompress(part))
    return b"\n".join(parts).decode(errors="replace")
