"""Find a subject whose namespace on the hub was not given."""

from dataclasses import replace

from flotil.engine import Cluster
from flotil.errors import InputError, Suggestion
from flotil.hub.model import Subject
from flotil.hub.view import located, not_found, read, resource_of
from flotil.kube import ApiError, name_selector
from flotil.manifests import Json, dig


async def find(subject: Subject, cluster: Cluster, *, inventory_namespace: str = "") -> Subject:
    """Return the subject with its namespace: the context's if it is there, or else its only one.

    A Project also answers to the name in its source's Project file. `inventory_namespace` chooses
    among Bundles by their `spec.namespace`, unless the hub's namespace of that name has one.
    """
    near = located(replace(subject, namespace=subject.namespace or inventory_namespace), cluster)

    found = await _named(subject, cluster, near.namespace)
    if subject.namespace and inventory_namespace and found:
        found = [e for e in found if dig(e, "spec", "namespace") in (inventory_namespace, None)]
    searched = near
    if not (found or subject.namespace):
        anywhere = await _named(subject, cluster, "")
        if anywhere is not None:
            searched, wanted = near if inventory_namespace else subject, inventory_namespace
            found = [e for e in anywhere if wanted in ("", dig(e, "spec", "namespace"))]
    if found is None:  # A role may allow just this name. Otherwise this explains the refusal.
        try:
            return (await read(near, cluster)).subject
        except ApiError as error:
            if error.status == 403 and not (subject.namespace or inventory_namespace):
                elsewhere = Suggestion("If it is in another namespace, name that with -n.")
                error.remedy = *error.suggestions, elsewhere
            raise
    if not found:
        raise not_found(cluster.name, searched)
    subjects = [
        replace(subject, **{k: e["metadata"][k] for k in ("name", "namespace")}) for e in found
    ]
    if len(subjects) > 1:
        raise InputError(
            f"{cluster.name} has {', '.join(map(str, subjects))}",
            remedy=Suggestion("Choose one with --hub-namespace."),
        )
    return subjects[0]


async def _named(subject: Subject, cluster: Cluster, namespace: str) -> list[Json] | None:
    """List those of that name, or return None if the hub does not let the caller."""
    fields = name_selector(subject.name) if subject.kind == "Bundle" else ""
    try:
        items = (await cluster._client.list(resource_of(subject), namespace, fields=fields)).items
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        return None
    named = [each for each in items if each["metadata"]["name"] == subject.name]
    return named or [each for each in items if dig(each, "status", "project") == subject.name]
