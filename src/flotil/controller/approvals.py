"""Decide which approval tokens have been given, and by whom.

A token comes from an Approval, which needs its own right, or from the annotation that any editor
can set. With separate approvers, the annotation does not count.
"""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TypeAlias

import msgspec

from flotil.controller.bundle import gates
from flotil.controller.bundle.resources import APPROVE, BundleCache, BundleResource, project_keys
from flotil.controller.bundle.revisions import annotated_tokens
from flotil.controller.clusterdef.resources import ClusterDefResource
from flotil.controller.install import crds
from flotil.controller.install.installation import Installation
from flotil.controller.project.resources import ProjectResource
from flotil.controller.runtime.client import CachedClient, ObjectMeta
from flotil.controller.runtime.informer import Index, ObjectKey
from flotil.kube import Client
from flotil.manifests import Json
from flotil.spec.requests import ApprovalSpec

APPROVALS = crds.APPROVAL.resource

_Subject: TypeAlias = BundleResource | ProjectResource | ClusterDefResource


@dataclass(frozen=True, slots=True)
class ApprovalResource:
    """An Approval on the hub. One that cannot be read has no `spec`, and approves nothing."""

    meta: ObjectMeta
    created: float
    spec: ApprovalSpec | None

    @classmethod
    def of(cls, obj: Json) -> "ApprovalResource":
        try:
            spec = msgspec.convert(obj.get("spec"), ApprovalSpec)
        except msgspec.ValidationError:
            spec = None
        created = datetime.fromisoformat(obj["metadata"]["creationTimestamp"]).timestamp()
        return cls(ObjectMeta.of(obj), created, spec)

    def subjects(self) -> list[tuple[str, ObjectKey]]:
        """Return the kind and the key of its subject, if it has one."""
        subject, namespace = self.spec and self.spec.subject, self.meta.key.namespace
        return [(subject.kind, ObjectKey(namespace, subject.name))] if subject else []


class ApprovalCache(CachedClient[ApprovalResource]):
    def __init__(
        self, client: Client, bundles: BundleCache, installation: Installation, *, separate: bool
    ) -> None:
        super().__init__(client, APPROVALS, ApprovalResource.of)
        self._bundles, self._installation, self._separate = bundles, installation, separate
        self._by_subject = Index(self, ApprovalResource.subjects)

    def notify_bundles(self, enqueue: Callable[[ObjectKey], object]) -> None:
        """Call `enqueue` for each Bundle that a new Approval may concern."""

        def changed(_: ObjectKey, __: object, new: ApprovalResource | None) -> None:
            for kind, key in new.subjects() if new else ():
                made = self._bundles.by_project.get(key) if kind == "Project" else ()
                for bundle in [key] if kind == "Bundle" else (each.key for each in made):
                    enqueue(bundle)

        self.on_change.append(changed)

    def tokens(self, subject: _Subject) -> set[str]:
        return self.annotated(subject) | {spec.token for _, spec in self._given(subject)}

    def annotated(self, subject: _Subject) -> set[str]:
        return set() if self._separate else annotated_tokens(subject.meta)

    def decided(self, bundle: BundleResource) -> BundleResource:
        """Return a copy whose annotation and accepted gates follow the tokens that count."""
        given, targets = self.tokens(bundle), self._bundles.by_bundle.get(bundle.key)
        status = gates.with_accepted(bundle, targets, given, separate=self._separate)
        annotations = {**bundle.meta.annotations, APPROVE: ",".join(given)}
        return replace(bundle, meta=replace(bundle.meta, annotations=annotations), status=status)

    def describe(self, subject: _Subject, token: str) -> str:
        """Return the token, with its approvers."""
        given = [(created, spec) for created, spec in self._given(subject) if spec.token == token]
        users = sorted({self.verified(spec.user, created) for created, spec in given} - {""})
        return f"{token} by {', '.join(users)}" if users else token

    def verified(self, user: str, written: float | None = None) -> str:
        """Return a name that a request gives, marked if no admission policy has checked it."""
        when = time.time() if written is None else written
        if not user or when >= self._installation.checks_users_since:
            return user
        return f"unverified user {json.dumps(user[:80], ensure_ascii=False)}"

    def _given(self, subject: _Subject) -> list[tuple[float, ApprovalSpec]]:
        kind = "ClusterDef" if isinstance(subject, ClusterDefResource) else "Project"
        keys = [(kind, subject.meta.key)]
        if isinstance(subject, BundleResource):
            keys = [("Bundle", subject.key), *(("Project", key) for key in project_keys(subject))]
        found = (each for key in keys for each in self._by_subject.get(key))
        return [(each.created, each.spec) for each in found if each.spec]
