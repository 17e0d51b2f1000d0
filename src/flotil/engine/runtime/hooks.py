"""Keep delete hooks on the cluster, so that they still run once their manifests are gone.

They are in a Secret beside the inventory, since a patch may hold what a ConfigMap should not.
"""

import base64
from typing import TypeAlias

import msgspec

from flotil.engine.model.errors import InventoryError
from flotil.engine.runtime.inventory import PART_OF_INVENTORY, ROLE
from flotil.engine.runtime.run import Run
from flotil.kube import ApiError, Resource
from flotil.manifests import Json, ObjectRef

FORMAT = 1
# The key of the inventory's header that says that the Secret may exist.
STORED = "hooks"
_SECRETS = Resource("", "v1", "Secret", "secrets", True)

Hooks: TypeAlias = dict[ObjectRef, Json]


class _Stored(msgspec.Struct):
    format: int
    hooks: list[tuple[ObjectRef, Json]]


async def read_hooks(run: Run) -> Hooks:
    try:
        secret = await run.client.get(_SECRETS, run.me.namespace, _name(run))
        if secret is None:
            return {}
        stored = msgspec.json.decode(base64.b64decode(secret["data"]["hooks"]), type=_Stored)
    except ApiError as error:
        raise _refused(run, "read", error) from None
    except (KeyError, ValueError):
        raise _error(run, "are damaged", "Delete that Secret, and apply again.") from None
    if stored.format > FORMAT:
        raise _error(run, f"have format {stored.format}", "Upgrade flotil.")
    return dict(stored.hooks)


async def write_hooks(run: Run, hooks: Hooks) -> None:
    """Call under the lock. No hooks means no Secret."""
    data = msgspec.json.encode(_Stored(FORMAT, sorted(hooks.items())))
    body = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": _name(run), "labels": {ROLE: "hooks", PART_OF_INVENTORY: run.me.hash}},
        "data": {"hooks": base64.b64encode(data).decode()},
    }
    where = _SECRETS, run.me.namespace, _name(run)
    try:
        async with run.writing():
            if hooks:
                await run.client.apply(*where, body, manager="flotil", metadata_only=True)
            else:
                await run.client.delete(*where)
    except ApiError as error:
        raise _refused(run, "written", error) from None


def _name(run: Run) -> str:
    return f"{run.me.inventory}-hooks"


def _refused(run: Run, verb: str, error: ApiError) -> InventoryError:
    detail = run.redactor.error(ObjectRef("", "Secret", run.me.namespace, _name(run)), error)
    return _error(run, f"cannot be {verb}: {detail}", "")


def _error(run: Run, problem: str, remedy: str) -> InventoryError:
    message = f"the delete hooks in Secret/{run.me.namespace}/{_name(run)} {problem}"
    return InventoryError(run.cluster, message, remedy=remedy)
