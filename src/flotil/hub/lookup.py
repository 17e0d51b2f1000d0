"""Find a subject whose namespace on the hub was not given."""

import contextlib
from dataclasses import replace

from flotil.engine import Cluster
from flotil.errors import InputError, Suggestion
from flotil.hub.model import Subject
from flotil.hub.view import located, not_found, read, resource_of
from flotil.kube import ApiError
from flotil.manifests import Json, dig


async def find(subject: Subject, cluster: Cluster, *, inventory_namespace: str = "") -> Subject:
    """Return the subject with its namespace: the context's if it is there, or else its only one.

    A Project also answers to the name in its source's Project file. `inventory_namespace` chooses
    among Bundles by their `spec.namespace`, unless the hub's namespace of that name has one.
    """
    near = located(replace(subject, namespace=subject.namespace or inventory_namespace), cluster)

    def matching(items: list[Json], *, is_near: bool) -> list[Json]:
        named = [each for each in items if each["metadata"]["name"] == subject.name]
        found = named or [each for each in items if dig(each, "status", "project") == subject.name]
        if not inventory_namespace or (is_near and not subject.namespace):
            return found
        return [
            each for each in found if dig(each, "spec", "namespace") in (inventory_namespace, None)
        ]

    found: list[Json] = []
    is_refused = True
    for namespace in (near.namespace, *[""] * (not subject.namespace)):
        with contextlib.suppress(ApiError):
            items = (await cluster._client.list(resource_of(subject), namespace)).items
            is_refused = False
            if found := matching(items, is_near=bool(namespace)):
                break
    if is_refused:  # A role may allow just this name. Otherwise this explains the refusal.
        return (await read(near, cluster)).subject
    if not found:
        raise not_found(cluster.name, subject)
    subjects = [
        replace(subject, **{k: e["metadata"][k] for k in ("name", "namespace")}) for e in found
    ]
    if len(subjects) > 1:
        raise InputError(
            f"{cluster.name} has {', '.join(map(str, subjects))}",
            remedy=Suggestion("Choose one with --hub-namespace."),
        )
    return subjects[0]
