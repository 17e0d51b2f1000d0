"""What a hub records of the notifications of a Bundle or Project, so that each is sent once.

These types ignore unknown fields, as those in `status` do. None holds a destination's URL.
"""

from typing import Annotated, Literal, TypeAlias

import msgspec

from flotil.spec.base import doc
from flotil.spec.notify import NotifyEvent

CommitState: TypeAlias = Literal["pending", "success", "failure", "superseded"]


class _Model(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


class BundleNews(_Model, frozen=True, kw_only=True):
    """Says what happened to one bundle."""

    bundle: Annotated[str, doc("Names the bundle. It is blank for the project itself.")] = ""
    event: Annotated[NotifyEvent, doc("Says what happened.")]
    cause: Annotated[str, doc("Gives the cause or the details.")] = ""
    revision: Annotated[str, doc("Names the bundle's revision.")] = ""


class Message(_Model, frozen=True, kw_only=True):
    """Holds one notification."""

    id: Annotated[str, doc("Identifies it. Every attempt to send it has this ID.")]
    time: Annotated[str, doc("It was composed at this time.")]
    event: Annotated[NotifyEvent, doc("Gives the gravest event among its results.")]
    kind: Annotated[str, doc("It is about a Bundle or a Project.")]
    namespace: Annotated[str, doc("Gives the namespace of that on a hub.")] = ""
    name: Annotated[str, doc("Names the Bundle or Project.")]
    commit: Annotated[str, doc("Gives the Git commit.")] = ""
    link: Annotated[str, doc("Leads to the dashboard, or else to the commit.")] = ""
    results: Annotated[tuple[BundleNews, ...], doc("Lists what happened, gravest first.")] = ()
    omitted: Annotated[int, doc("Counts the results that are not listed.")] = 0


class CommitStatus(_Model, frozen=True, kw_only=True):
    """Holds the status of one commit."""

    repository: Annotated[str, doc("Gives the repository's address, without any login.")]
    commit: Annotated[str, doc("Gives the commit.")]
    state: Annotated[CommitState, doc("Says how its rollout went.")]
    description: Annotated[str, doc("Explains the state.")] = ""
    context: Annotated[str, doc("Names the status.")] = ""
    link: Annotated[str, doc("Leads to the dashboard.")] = ""


class DestinationStatus(_Model, frozen=True, kw_only=True):
    """Records what one destination has been told, and what it has yet to receive."""

    id: Annotated[str, doc("Identifies the entry of `notify`.")]
    secret: Annotated[str, doc("Names its Secret.")]
    error: Annotated[str, doc("Says why sending fails, or why it last did.")] = ""
    told: Annotated[tuple[str, ...], doc("Lists the states that need no further message.")] = ()
    messages: Annotated[tuple[Message, ...], doc("These wait to be sent, oldest first.")] = ()
    commits: Annotated[tuple[CommitStatus, ...], doc("Lists the current commits' statuses.")] = ()
    unsent: Annotated[tuple[CommitStatus, ...], doc("These statuses wait to be set.")] = ()
