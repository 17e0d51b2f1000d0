"""The types that the controller writes on a hub: BundleTargets, and each kind's status.

No field holds a Secret's value or an export. The digests that cover them use a key that only the
controller has, so they cannot be used to check a guess.
"""

import re
from typing import Annotated, Literal, TypeAlias

import msgspec

from flotil.spec.base import doc
from flotil.spec.notify_status import DestinationStatus
from flotil.spec.plan_summary import PlanSummary

TargetPhase: TypeAlias = Literal[
    "Pending",
    "Waiting",
    "Applying",
    "Ready",
    "Drifted",
    "Failed",
    "Unreachable",
    "Paused",
    "Skipped",
    "Deselected",
    "Removing",
    "Removed",
]
_ROLLOUT_ID = re.compile(r"\d+-\w+")


class StatusModel(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """The base of the status types. It ignores unknown fields, which a newer replica may write."""


def _move_rollout_id(status: StatusModel, prefix: str = "") -> None:
    """Earlier releases wrote the rollout's ID where the revision's name is now."""
    found = getattr(status, f"{prefix}revision")
    if found and _ROLLOUT_ID.fullmatch(found):
        msgspec.structs.force_setattr(status, f"{prefix}rollout_id", found)
        msgspec.structs.force_setattr(status, f"{prefix}revision", "")


class StatusCondition(StatusModel, frozen=True, kw_only=True):
    """Reports one aspect of the state, as a standard Kubernetes condition."""

    type: Annotated[str, doc("It is Ready, Reconciling or Stalled.")]
    status: Annotated[Literal["True", "False", "Unknown"], doc("Says whether the condition holds.")]
    reason: Annotated[str, doc("Gives the reason in one word.")]
    message: Annotated[str, doc("Explains the reason.")] = ""
    observed_generation: Annotated[int, doc("The condition describes this generation.")] = 0
    last_transition_time: Annotated[str, doc("Its status last changed at this time.")] = ""


class SourceStatus(StatusModel, frozen=True, kw_only=True):
    """Records the exact revision of one source."""

    source: Annotated[str, doc("Names the source.")]
    revision: Annotated[str, doc("Gives its commit, digest or version.")]
    digest: Annotated[str, doc("Holds a keyed digest of the files that are read from it.")] = ""
    since: Annotated[str, doc("Those files have been the same since this revision.")] = ""


class ClusterCounts(StatusModel, frozen=True, kw_only=True):
    """Counts clusters by their state at this revision."""

    selected: Annotated[int, doc("These should have the bundle.")] = 0
    ready: Annotated[int, doc("These have it, and it is ready.")] = 0
    progressing: Annotated[int, doc("These are being changed.")] = 0
    pending: Annotated[int, doc("The rollout has not reached these.")] = 0
    failed: Annotated[int, doc("These failed or cannot be reached.")] = 0
    drifted: Annotated[int, doc("These have drift that is reported and not repaired.")] = 0
    paused: Annotated[int, doc("These have a paused registration.")] = 0
    skipped: Annotated[int, doc("These are second registrations of a cluster that has it.")] = 0
    deselected: Annotated[int, doc("These still have it, but are no longer selected.")] = 0
    rolled_back: Annotated[int, doc("These have returned to an earlier revision.")] = 0


class PendingApproval(StatusModel, frozen=True, kw_only=True):
    """Describes an action that is waiting for approval."""

    token: Annotated[str, doc("Give this to `flotil approve` to allow it.")]
    action: Annotated[str, doc("Describes what would be allowed.")]


class ContentChange(StatusModel, frozen=True, kw_only=True):
    """Says when a cluster's content changed, which tells the clusters that took one change."""

    previous: Annotated[str, doc("The earlier content was last ready in this rollout.")] = ""
    rollout_id: Annotated[str, doc("This rollout brought it.")]
    time: Annotated[str, doc("It was admitted at this time.")] = ""
    commit: Annotated[str, doc("This commit of the Bundle's Project brought it, if one did.")] = ""
    cluster: Annotated[str, doc("This cluster's labels or variables brought it, if so.")] = ""


class Hold(StatusModel, frozen=True, kw_only=True):
    """Describes a rollback, which lasts until the content changes or the Bundle is resumed."""

    id: Annotated[str, doc("Set the annotation flotil.dev/resume to this value to end it.")]
    rollout_id: Annotated[str, doc("This rollout was stopped.")]
    revision: Annotated[str, doc("Names the bad revision.")] = ""
    sources: Annotated[tuple[SourceStatus, ...], doc("Lists the sources of that rollout.")] = ()
    change: Annotated[ContentChange | None, doc("The clusters that took this go back.")] = None
    to: Annotated[int, doc("Clusters return to this record. 0 means the last good one.")] = 0
    since: Annotated[str, doc("It began at this time.")] = ""
    user: Annotated[str, doc("Names who asked for it. It is blank for an automatic one.")] = ""
    message: Annotated[str, doc("Gives the request's message.")] = ""
    cause: Annotated[str, doc("Describes the failure that started an automatic one.")] = ""
    last_rollout_id: Annotated[str, doc("It ended at this rollout.")] = ""


class HandledRequest(StatusModel, frozen=True, kw_only=True):
    """Records the answer to a rollback request."""

    id: Annotated[str, doc("Identifies the request.")]
    refused: Annotated[str, doc("Says why it was refused, if it was.")] = ""


class BundleResourceStatus(StatusModel, frozen=True, kw_only=True):
    """Reports the state of the Bundle. Each cluster's details are in its BundleTarget."""

    observed_generation: Annotated[int, doc("The status describes this generation.")] = 0
    conditions: Annotated[
        tuple[StatusCondition, ...], doc("See Ready, Reconciling and Stalled.")
    ] = ()
    rollout_id: Annotated[str, doc("Identifies this rollout of the spec and sources.")] = ""
    revision: Annotated[str, doc("Names the revision, or each if clusters' renders differ.")] = ""
    commit: Annotated[str, doc("Gives the Git commit of that revision.")] = ""
    sources: Annotated[tuple[SourceStatus, ...], doc("Lists the sources of that revision.")] = ()
    stage: Annotated[str, doc("Names the current stage of the rollout.")] = ""
    soaked: Annotated[tuple[str, ...], doc("Lists the stages whose soak time has passed.")] = ()
    ready: Annotated[str, doc("Counts ready and selected clusters, as in 2/3.")] = ""
    clusters: Annotated[ClusterCounts, doc("Counts clusters by state.")] = ClusterCounts()
    unjudged: Annotated[int, doc("Counts the unjudged objects of the ready clusters.")] = 0
    awaiting: Annotated[tuple[PendingApproval, ...], doc("Lists what needs approval.")] = ()
    approved: Annotated[tuple[str, ...], doc("Lists the approvals for this revision.")] = ()
    gates: Annotated[str, doc("Digests the clusters and stages that an approver accepted.")] = ""
    take_over: Annotated[str, doc("Records the last take-over request that was handled.")] = ""
    reconciled: Annotated[str, doc("Records the last reconcile request that was handled.")] = ""
    change: Annotated[ContentChange | None, doc("Describes the last change of content.")] = None
    hold: Annotated[Hold | None, doc("Describes the rollback that is in force.")] = None
    ended_hold: Annotated[Hold | None, doc("Some clusters have yet to go back for this.")] = None
    rollbacks: Annotated[
        tuple[HandledRequest, ...], doc("Answers the rollback requests on it and its Project.")
    ] = ()
    notifications: Annotated[
        tuple[DestinationStatus, ...], doc("Reports on each destination of `notify`.")
    ] = ()

    def __post_init__(self) -> None:
        _move_rollout_id(self)


class ProjectBundleStatus(StatusModel, frozen=True, kw_only=True):
    """Reports the state of one bundle of a project. The Bundle of that name has the details."""

    name: Annotated[str, doc("Names the bundle.")]
    state: Annotated[str, doc("Gives the reason of the Bundle's conditions.")]
    revision: Annotated[str, doc("Gives the Bundle's revision.")] = ""
    ready: Annotated[str, doc("Counts ready and selected clusters, as in 2/3.")] = ""
    message: Annotated[str, doc("Explains the state, unless that is Ready.")] = ""
    departed: Annotated[bool, doc("The bundle has left the project.")] = False


class ProjectResourceStatus(StatusModel, frozen=True, kw_only=True):
    """Reports the state of the Project."""

    observed_generation: Annotated[int, doc("The status describes this generation.")] = 0
    conditions: Annotated[
        tuple[StatusCondition, ...], doc("See Ready, Reconciling and Stalled.")
    ] = ()
    project: Annotated[str, doc("Gives the name in the source's Project file.")] = ""
    source: Annotated[SourceStatus | None, doc("This commit is being rolled out.")] = None
    refused: Annotated[SourceStatus | None, doc("This newer commit holds bad input.")] = None
    ready: Annotated[str, doc("Counts ready and declared bundles, as in 2/3.")] = ""
    bundles: Annotated[
        tuple[ProjectBundleStatus, ...], doc("Lists the bundles, in dependency order.")
    ] = ()
    awaiting: Annotated[tuple[PendingApproval, ...], doc("Lists what needs approval.")] = ()
    take_over: Annotated[str, doc("Records the last take-over request that was passed on.")] = ""
    reconciled: Annotated[str, doc("Records the last reconcile request that was handled.")] = ""
    notifications: Annotated[
        tuple[DestinationStatus, ...], doc("Reports on each destination of `notify`.")
    ] = ()


class ClusterRef(StatusModel, frozen=True, kw_only=True):
    """Refers to a cluster's registration."""

    type: Annotated[str, doc("The registry is capi, argocd, sveltos or clusterprofile.")]
    namespace: Annotated[str, doc("Gives the registration's namespace.")]
    name: Annotated[str, doc("Names the cluster.")]


class TargetSpec(StatusModel, frozen=True, kw_only=True):
    """Gives the desired state of one Bundle on one cluster. The Bundle reconciler writes it."""

    bundle: Annotated[str, doc("Names the Bundle, in the same namespace.")]
    cluster: Annotated[ClusterRef, doc("Names the cluster.")]
    action: Annotated[
        Literal["Deploy", "Leave", "Remove"],
        doc(
            "Says what to do. Leave keeps a deselected cluster as it is until removal is approved."
        ),
    ]
    rollout_id: Annotated[str, doc("This rollout was the last to admit the cluster.")] = ""
    revision: Annotated[str, doc("Earlier releases wrote rolloutId here.")] = ""
    sources: Annotated[tuple[SourceStatus, ...], doc("Lists the sources of that revision.")] = ()
    proposal: Annotated[int, doc("The stage admitted this proposal of that revision.")] = 0
    confirm: Annotated[str, doc("Asks if it has been ready since this time, to end a soak.")] = ""
    rollback: Annotated[bool, doc("It goes back alone, as its stage tolerates a failure.")] = False
    restore: Annotated[str, doc("A return to the stored manifests of this digest is approved.")] = (
        ""
    )

    def __post_init__(self) -> None:
        _move_rollout_id(self)


class Proposal(StatusModel, frozen=True, kw_only=True):
    """Describes what one cluster would get at the Bundle's newest revision."""

    rollout_id: Annotated[str, doc("Identifies the rollout.")] = ""
    revision: Annotated[str, doc("Names the revision, once it is rendered.")] = ""
    number: Annotated[int, doc("It rises when the content changes. 0 means not yet rendered.")] = 0
    content: Annotated[str, doc("Holds a keyed digest of the content.")] = ""
    inputs: Annotated[str, doc("Holds a keyed digest of its labels, variables and exports.")] = ""
    registration: Annotated[str, doc("Holds a keyed digest of the last labels and variables.")] = ""
    stable: Annotated[str, doc("Digests the content without its random values, if any.")] = ""
    commit: Annotated[str, doc("It was rendered from this commit of the Bundle's Project.")] = ""

    def __post_init__(self) -> None:
        _move_rollout_id(self)


class TakeOverStatus(StatusModel, frozen=True, kw_only=True):
    """Ties a take-over request to the inventory as it was when the request arrived."""

    request: Annotated[str, doc("Holds the value of the annotation flotil.dev/take-over.")]
    inventory: Annotated[str, doc("Only this UID and resourceVersion may be taken over.")] = ""


class DepartedInventory(StatusModel, frozen=True, kw_only=True):
    """Reports an inventory of the Bundle's project on this cluster that no Bundle has."""

    bundle: Annotated[str, doc("Names the bundle.")]
    namespace: Annotated[str, doc("Holds the inventory.")]
    uid: Annotated[str, doc("Gives the inventory's UID.")]
    state: Annotated[str, doc("It is Departed, HandingOver or RemovalFailed.")]
    message: Annotated[str, doc("Explains the state.")] = ""
    needs_approval: Annotated[bool, doc("Its removal waits for an approval.")] = False


class TargetHold(StatusModel, frozen=True, kw_only=True):
    """Reports what the Bundle's hold means for one cluster."""

    id: Annotated[str, doc("Identifies the hold.")]
    state: Annotated[
        Literal["Kept", "RollingBack", "RolledBack", "Impossible"],
        doc("A cluster that did not take the revision is Kept as it is."),
    ]
    record: Annotated[int, doc("It returns to this record of its history.")] = 0
    restored: Annotated[str, doc("Names the revision of that record.")] = ""
    unpinned: Annotated[str, doc("Digests its stored manifests, if they need an approval.")] = ""
    message: Annotated[str, doc("Says why it cannot return, if it cannot.")] = ""
    cause: Annotated[str, doc("Describes its failure, if it has gone back alone.")] = ""
    error: Annotated[str, doc("Says why the Bundle's newest revision does not render.")] = ""
    rejected: Annotated[str, doc("Holds a keyed digest of the content that is held off.")] = ""
    registration: Annotated[str, doc("Holds a keyed digest of its labels and variables.")] = ""
    compared: Annotated[str, doc("This rollout and commit were last compared with it.")] = ""
    newest: Annotated[
        Literal["Same", "Changed", "Reconfigured", "Unknown"],
        doc("Changed ends the hold. Reconfigured is a change by its own labels or variables."),
    ] = "Same"


class PinnedContent(StatusModel, frozen=True, kw_only=True):
    """Identifies content that became ready on a cluster. No other is applied from its history."""

    content: Annotated[str, doc("Holds a keyed digest of the content.")]
    rollout_id: Annotated[str, doc("It was last ready in this rollout.")]
    record: Annotated[int, doc("Gives the number of its record in the cluster's history.")]
    stored: Annotated[str, doc("Holds the salted digest of its stored manifests.")]
    name: Annotated[str, doc("Gives the revision's name in the history.")] = ""
    commit: Annotated[str, doc("Gives its Git commit.")] = ""
    undone: Annotated[bool, doc("The cluster has been rolled back from it.")] = False


class TargetStatus(StatusModel, frozen=True, kw_only=True):
    """Reports the state of one bundle on one cluster."""

    observed_generation: Annotated[int, doc("The status describes this generation.")] = 0
    phase: Annotated[TargetPhase, doc("Sums up the state in one word.")] = "Pending"
    reason: Annotated[str, doc("Gives the reason in one word.")] = ""
    message: Annotated[str, doc("Explains the reason.")] = ""
    rollout_id: Annotated[str, doc("The phase describes this rollout.")] = ""
    revision: Annotated[str, doc("The cluster has this revision, or is being given it.")] = ""
    commit: Annotated[str, doc("Gives the Git commit of that revision.")] = ""
    applied_rollout_id: Annotated[str, doc("This rollout was the last to become ready here.")] = ""
    applied_revision: Annotated[str, doc("This revision was the last to become ready here.")] = ""
    content: Annotated[str, doc("Holds a keyed digest of the content that was last admitted.")] = ""
    inputs: Annotated[str, doc("Holds a keyed digest of the inputs to that content.")] = ""
    registration: Annotated[str, doc("Holds one of the labels and variables among them.")] = ""
    content_ready: Annotated[bool, doc("Says whether that content has become ready here.")] = False
    proposal: Annotated[Proposal | None, doc("Describes its content at the newest revision.")] = (
        None
    )
    ready_since: Annotated[str, doc("It has been ready and unchanged since this time.")] = ""
    namespace: Annotated[str, doc("Holds the inventory. It is set before the first write.")] = ""
    inventory: Annotated[str, doc("Gives the inventory's UID, which tells clusters apart.")] = ""
    objects: Annotated[int, doc("Counts the objects in the inventory.")] = 0
    unjudged: Annotated[int, doc("Counts those whose health could not be judged.")] = 0
    warnings: Annotated[tuple[str, ...], doc("Lists the first warnings of the last run.")] = ()
    stable_namespace: Annotated[
        str, doc("Gives the NAME/UID of a Namespace that would survive a destroy.")
    ] = ""
    take_over: Annotated[TakeOverStatus | None, doc("Records the last take-over request.")] = None
    departed: Annotated[
        tuple[DepartedInventory, ...], doc("Lists its project's inventories that no Bundle has.")
    ] = ()
    taken_back: Annotated[
        bool, doc("Another driver took it, and keeps it until a take-over is requested.")
    ] = False
    reconciled: Annotated[str, doc("Records the last reconcile request that was handled.")] = ""
    plans: Annotated[
        tuple[PlanSummary, ...], doc("Shows what the pending approvals would allow.")
    ] = ()
    change: Annotated[ContentChange | None, doc("Says when its content last changed.")] = None
    undone: Annotated[ContentChange | None, doc("It was rolled back from this change.")] = None
    undo: Annotated[PlanSummary | None, doc("Lists what a rollback would change.")] = None
    pinned: Annotated[
        tuple[PinnedContent, ...], doc("Lists the contents that it can return to, newest first.")
    ] = ()
    content_failed: Annotated[bool, doc("An apply or a check of its content has failed.")] = False
    hold: Annotated[TargetHold | None, doc("Reports its part in the Bundle's rollback.")] = None

    def __post_init__(self) -> None:
        _move_rollout_id(self)
        _move_rollout_id(self, "applied_")
