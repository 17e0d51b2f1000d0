"""The types and checks of `notify`, which a Bundle and a Project share."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

from flotil.manifests.parsed_document import FieldPath
from flotil.spec.base import SecretRef, Spec, doc, not_empty, pattern
from flotil.spec.errors import FieldError

NotifyEvent: TypeAlias = Literal["failure", "approval", "rollback", "drift", "recovery", "success"]
Provider: TypeAlias = Literal["github", "gitlab", "gitea"]

DEFAULT_EVENTS: tuple[NotifyEvent, ...] = ("failure", "approval", "rollback", "drift", "recovery")
_MAX_DESTINATIONS = 10


class CommitStatusSpec(Spec, frozen=True, kw_only=True):
    """Sets a status on the commits that are rolled out, in place of sending messages."""

    provider: Annotated[Provider, doc("Chooses the API of the Git server.")]
    context: Annotated[
        Annotated[str, pattern(r"[!-~](?:[ -~]*[!-~])?", "Use up to 100 ASCII characters.", 100)]
        | None,
        doc("Names the status. The default is flotil/bundle/NAME or flotil/project/NAME."),
    ] = None


class NotifySpec(Spec, frozen=True, kw_only=True):
    """Names one destination for notifications."""

    secret_ref: Annotated[SecretRef, doc("Names a Secret whose key `url` says where to send.")]
    events: Annotated[
        Annotated[tuple[NotifyEvent, ...], not_empty("List some, or remove the field.")] | None,
        doc("Chooses what is told. The default is all but success."),
    ] = None
    commit_status: Annotated[
        CommitStatusSpec | None, doc("Sets commit statuses on the Git server at that `url`.")
    ] = None


Notify: TypeAlias = Annotated[tuple[NotifySpec, ...], Meta(max_length=_MAX_DESTINATIONS)]


def check_notify(entries: Notify, path: FieldPath) -> None:
    seen = set()
    for index, entry in enumerate(entries):
        if entry.commit_status and entry.events:
            remedy = "Remove it. A commit's status always follows its rollout."
            raise FieldError((*path, index, "events"), "cannot be set with commitStatus", remedy)
        if entry.secret_ref in seen:
            raise FieldError((*path, index, "secretRef"), "is listed twice", "Merge the two.")
        seen.add(entry.secret_ref)
