"""Build Members from a hub's registration objects, which the caller lists or watches.

A member's credentials are read each time that it is loaded, and not before. So a broken
registration fails only its own member, and a rotated Secret is used as soon as the caller has it.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from flotil.fleet.registry import argocd, cluster_profiles
from flotil.fleet.registry.access import HubAccess
from flotil.fleet.registry.kinds import ARGOCD, CAPI, CLUSTERDEF_NAMESPACE_LABEL, PROFILE, SVELTOS
from flotil.fleet.registry.member import ClusterId, Member
from flotil.fleet.registry.secrets import SecretGetter, SecretKey
from flotil.kube import Config, CredentialError
from flotil.kube.kubeconfig import UnknownContextError, with_impersonation
from flotil.manifests import Json, dig

VAR_PREFIX = "vars.flotil.dev/"
PAUSED = "flotil.dev/paused"
PAUSE_REASON = "flotil.dev/pause-reason"
KUBECONFIG_SECRET = "flotil.dev/kubeconfig-secret"


class Registration(NamedTuple):
    """An object of one of the `REGISTRATION_KINDS`, with that kind's type."""

    type: str
    object: Json

    def __repr__(self) -> str:
        """Leave out the object, because an Argo CD registration is a Secret."""
        return f"<Registration {self.key}>"

    @property
    def key(self) -> ClusterId:
        """The object's identity. It is also the member's ID, unless it gives another name."""
        metadata = self.object["metadata"]
        return ClusterId(self.type, metadata["namespace"], metadata["name"])

    @property
    def annotations(self) -> Mapping[str, str]:
        return self.object["metadata"].get("annotations") or {}


def credentials_secret(registration: Registration) -> tuple[str, str] | None:
    """Return the namespace and name of the separate Secret with its credentials, if it has one."""
    secret = _kubeconfig_secret(registration)
    if secret is None and registration.type == PROFILE:
        secret = cluster_profiles.secret_key(registration.object)
    return (secret.namespace, secret.name) if secret and secret.name else None


def build_members(
    registrations: Iterable[Registration], secrets: SecretGetter, access: HubAccess
) -> list[Member]:
    """Return the members, sorted by name."""
    registered = index_by_cluster_id(registrations)
    taken = Counter(form for each in registered for form in each._forms())
    names = {
        each: next((form for form in each._forms() if taken[form] == 1), str(each))
        for each in registered
    }

    def load(own: ClusterId, target: str | None) -> Config:
        chosen = own if target is None else _find_in_namespace(own, target, registered)
        config = replace(_config(registered[chosen], secrets, access), name=names[chosen])
        return with_impersonation(config, access.as_user, access.as_groups)

    members = [
        Member(
            id=each,
            name=names[each],
            labels=registration.object["metadata"].get("labels") or {},
            vars={
                key.removeprefix(VAR_PREFIX): value
                for key, value in registration.annotations.items()
                if key.startswith(VAR_PREFIX)
            },
            paused=_is_paused(registration) or _is_deleting(registration),
            pause_reason=_pause_reason(registration),
            deleting=_is_deleting(registration),
            _load=functools.partial(load, each),
        )
        for each, registration in registered.items()
    ]
    return sorted(members, key=lambda member: member.name)


def index_by_cluster_id(registrations: Iterable[Registration]) -> dict[ClusterId, Registration]:
    """Give each an ID. An Argo CD cluster uses the name in its Secret, unless that would clash."""
    by_key = {each.key: each for each in registrations if not _is_clusterdef_copy(each)}
    wanted = {
        key: key._replace(name=argocd.cluster_name(each.object) or key.name)
        for key, each in by_key.items()
        if key.type == ARGOCD
    }
    claims = Counter(wanted.values())
    free = {key: own for key, own in wanted.items() if claims[own] == 1 and own not in by_key}
    return {free.get(key, key): each for key, each in by_key.items()}


def _find_in_namespace(own: ClusterId, target: str, registered: Iterable[ClusterId]) -> ClusterId:
    """Resolve a `targetName` within the member's namespace, because a namespace is a tenant."""
    found = [each for each in registered if each.namespace == own.namespace]
    found = [each for each in found if target in each._forms()]
    if len(found) != 1:
        raise UnknownContextError(
            f"{len(found) or 'no'} clusters named {target!r} are registered in namespace "
            f"{own.namespace} of the hub",
            remedy=f"Name one in full, such as {found[0]}." if found else "",
        )
    return found[0]


def _config(registration: Registration, secrets: SecretGetter, access: HubAccess) -> Config:
    if secret := _kubeconfig_secret(registration):
        return access.from_kubeconfig(secret.read(secrets), str(secret))
    if registration.type == ARGOCD:
        return argocd.load(registration.object, access)
    if registration.type == PROFILE:
        return cluster_profiles.load(registration.object, secrets, access)
    _, namespace, name = registration.key
    way = "pull mode" if dig(registration.object, "spec", "pullMode") else "workload identity"
    raise CredentialError(
        f"SveltosCluster {namespace}/{name} uses {way}, so the hub has no kubeconfig for it",
        remedy=f"Put one in a Secret, and name that in the annotation {KUBECONFIG_SECRET}.",
    )


def _kubeconfig_secret(registration: Registration) -> SecretKey | None:
    kind, namespace, name = registration.key
    spec = registration.object.get("spec") or {}
    if named := registration.annotations.get(KUBECONFIG_SECRET):
        return SecretKey(namespace, *named.split("/", 1))
    if kind == CAPI:
        return SecretKey(namespace, f"{name}-kubeconfig", "value")
    if kind == SVELTOS and not (spec.get("pullMode") or spec.get("workloadIdentity")):
        secret = spec.get("kubeconfigName") or f"{name}-sveltos-kubeconfig"
        return SecretKey(namespace, secret, spec.get("kubeconfigKeyName") or "")
    return None


def _is_clusterdef_copy(registration: Registration) -> bool:
    labels = registration.object["metadata"].get("labels") or {}
    return registration.type == ARGOCD and CLUSTERDEF_NAMESPACE_LABEL in labels


def _is_paused(registration: Registration) -> bool:
    annotations = registration.annotations
    return (
        dig(registration.object, "spec", "paused") is True
        # Cluster API honours this annotation whatever its value.
        or "cluster.x-k8s.io/paused" in annotations
        or any(
            annotations.get(key, "").lower() in ("true", "t", "1")
            for key in (PAUSED, "argocd.argoproj.io/skip-reconcile")
        )
    )


def _pause_reason(registration: Registration) -> str:
    reason = registration.annotations.get(PAUSE_REASON, "")[:300]
    return f"its registration is paused ({reason})" if reason and _is_paused(registration) else ""


def _is_deleting(registration: Registration) -> bool:
    return bool(registration.object["metadata"].get("deletionTimestamp"))
