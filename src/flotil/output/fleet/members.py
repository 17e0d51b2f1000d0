"""Format the output of `clusters`, as a table and as JSON."""

from collections.abc import Iterator, Sequence

from flotil.engine import is_bookkeeping
from flotil.errors import FlotilError, InputError
from flotil.fleet.registry.member import Member
from flotil.kube import CredentialError, UnreachableError
from flotil.manifests import Json
from flotil.output.text import Line, Style, table_lines

# Every Argo CD cluster has this label, so it would only repeat the TYPE column.
_ARGOCD_LABEL = "argocd.argoproj.io/secret-type"


def member_lines(probed: Sequence[tuple[Member, str | FlotilError]]) -> Iterator[Line]:
    """Format each member with its Kubernetes version, or with the error that the probe met."""
    rows = []
    styles: list[Style] = []
    for member, answer in probed:
        hold = ", deleting" if member.deleting else ", paused" if member.paused else ""
        labels = (f"{k}={v}" for k, v in sorted(member.labels.items()) if _is_shown(k))
        version = answer if isinstance(answer, str) else ""
        kind, namespace, _ = member.id
        state = _state(answer) + hold
        rows.append(
            (member.name, kind, namespace, state, version, ",".join(labels), member.pause_reason)
        )
        styles.append("red" if isinstance(answer, FlotilError) else "yellow" if hold else "")
    return table_lines(
        ("NAME", "TYPE", "NAMESPACE", "STATE", "VERSION", "LABELS", "PAUSED BECAUSE"), rows, styles
    )


def member_data(member: Member, answer: str | FlotilError) -> Json:
    """The values of variables are left out, since some are passwords."""
    kind, namespace, name = member.id
    return {
        "id": {"type": kind, "namespace": namespace, "name": name},
        "labels": dict(member.labels),
        "variables": sorted(member.vars),
        "paused": member.paused,
        "pauseReason": member.pause_reason or None,
        "deleting": member.deleting,
        "state": _state(answer),
        "version": answer if isinstance(answer, str) else None,
    }


def _is_shown(label: str) -> bool:
    return label != _ARGOCD_LABEL and not is_bookkeeping(label)


def _state(answer: str | FlotilError) -> str:
    if isinstance(answer, str):
        return "Reachable"
    if isinstance(answer, UnreachableError):
        return "Unreachable"
    return "NoAccess" if isinstance(answer, CredentialError | InputError) else "Failed"
