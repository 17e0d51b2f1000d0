"""Delete one of flotil's own records, which contain no user data.

The deletion of a user's object goes through the delete gate in `engine/guard.py`.
"""

from flotil.kube.client import Client
from flotil.kube.resource import Resource
from flotil.manifests import Json

_RECORD_KINDS = {
    ("", "ConfigMap"),
    ("", "Secret"),
    ("coordination.k8s.io", "Lease"),
    ("flotil.dev", "Bundle"),  # One that the controller made from a Project.
    ("flotil.dev", "Approval"),  # One that has served.
    ("flotil.dev", "BundleTarget"),
}


async def delete_record(
    client: Client, resource: Resource, meta: Json, *, even_if_changed: bool = False
) -> None:
    """Delete the record whose metadata is `meta`, and never a newer one with the same name.

    The server responds with 409 if the record was replaced or changed after `meta` was read. A
    record that is already gone is not an error.
    """
    if (resource.group, resource.kind) not in _RECORD_KINDS:
        raise ValueError(f"flotil keeps no records in a {resource.kind}; use the delete gate")
    await client.delete(
        resource,
        meta["namespace"],
        meta["name"],
        uid=meta["uid"],
        resource_version=None if even_if_changed else meta["resourceVersion"],
    )
