"""What operators write to a hub: suspensions, approvals and requests to reconcile.

A suspension is a part of the spec that no file has, so applying the file again leaves it in place,
and `observedGeneration` tells when the controller has seen it.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from flotil.spec.base import Subdomain, Text, doc
from flotil.spec.status import StatusModel

RECONCILE_ID = "flotil.dev/reconcile-id"
"""Set it together with flotil.dev/reconcile, and `status.reconciled` answers the request."""
SUSPENSION_FIELDS = ("suspension", "suspendedClusters")
MAX_REASON = 300

_Line = Annotated[str, msgspec.Meta(max_length=MAX_REASON)]


class Suspension(StatusModel, frozen=True, kw_only=True):
    """Records a suspension by `flotil suspend`."""

    reason: Annotated[_Line, doc("Says why.")] = ""
    user: Annotated[_Line, doc("Names who suspended it.")] = ""
    since: Annotated[_Line, doc("It began at this time.")] = ""

    def __str__(self) -> str:
        by = f" by {self.user}" if self.user else ""
        return f"suspended{by} ({self.reason})" if self.reason else f"suspended{by}"


class Suspensions(StatusModel, frozen=True, kw_only=True):
    """The fields that the spec of a Bundle or a Project has only on a hub."""

    suspension: Annotated[
        Suspension | None, doc("Changes nothing until `flotil resume` removes it.")
    ] = None
    suspended_clusters: Annotated[
        dict[str, Suspension], doc("Pauses these clusters, each named as TYPE/NAMESPACE/NAME.")
    ] = {}

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> "Suspensions":
        """Read them from a spec. If they cannot be read, everything is suspended."""
        try:
            return msgspec.convert(spec, cls)
        except msgspec.ValidationError:
            return cls(suspension=Suspension(reason="spec.suspendedClusters cannot be read"))

    def pause_reason(self, cluster: object) -> str:
        """Say why the cluster with this ID is paused, if it is."""
        found = self.suspended_clusters.get(str(cluster))
        return "" if found is None else f"it is {found}"


def without_suspensions(spec: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in spec.items() if key not in SUSPENSION_FIELDS}


class ApprovalSubject(StatusModel, frozen=True, kw_only=True):
    """Refers to a Bundle, a Project or a ClusterDef in the same namespace."""

    kind: Annotated[Literal["Bundle", "Project", "ClusterDef"], doc("Gives its kind.")]
    name: Annotated[Subdomain, doc("Gives its name.")]


class ApprovalSpec(StatusModel, frozen=True, kw_only=True):
    """Allows one action that its subject waits for."""

    subject: Annotated[ApprovalSubject, doc("Names what is waiting.")]
    token: Annotated[Text, doc("Gives the token from its status.")]
    user: Annotated[
        _Line, doc("Names the approver. An admission policy refuses any name but the caller's.")
    ] = ""
