"""Identify a Bundle's rollouts, and make the approval tokens that are valid for only one.

A rollout's ID is a number and a keyed digest of the spec and the sources' revisions. The number
keeps old results and approvals from counting again when the same content comes back. Every gate
goes by this ID and by each cluster's proposal. The revision's name, which the clusters' renders
give as they do anywhere else, is only shown.
"""

import hashlib
from collections.abc import Iterable

import msgspec

from flotil.controller.bundle import gates
from flotil.controller.bundle.resources import APPROVE, BundleResource, TargetResource
from flotil.controller.bundle.unchanged import effective
from flotil.controller.runtime.client import ObjectMeta
from flotil.sources.model import SourceRevision
from flotil.sources.work_tree import commit_of
from flotil.spec.status import BundleResourceStatus, ContentChange, Proposal, SourceStatus
from flotil.util.text import join_first

MASS_DELETE = "mass-delete"
DESTROY_BEYOND = "delete-beyond"


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:8]


def next_revision(bundle: BundleResource, sources: tuple[SourceStatus, ...]) -> str:
    """Return the revision for these sources, which is the current one if nothing changed."""
    current = bundle.status.rollout_id
    if matches_spec(bundle, current, sources):
        return current
    return renewed(f"{current.partition('-')[0]}-{_digest_of(bundle, sources, bundle.salt)}")


def renewed(rollout_id: str) -> str:
    """Return the ID for another rollout of the same input, for which no approval or soak counts."""
    number, _, rest = rollout_id.partition("-")
    return f"{int(number) + 1 if number.isdecimal() and len(number) < 18 else 1}-{rest}"


def is_published(bundle: BundleResource) -> bool:
    """Whether the revision in the status was made from the current, valid and accepted spec."""
    status = bundle.status
    if not (status.hold or gates.are_accepted(bundle)):
        return False
    if bundle.project and effective(status.sources[:1]) != effective(bundle.project_source):
        return False
    return bundle.problem is None and matches_spec(bundle, status.rollout_id, status.sources)


def matches_spec(
    bundle: BundleResource, rollout_id: str, sources: tuple[SourceStatus, ...]
) -> bool:
    """Whether the stored spec and these sources give that revision, even if the spec is invalid."""
    # An earlier release used no salt. Its ID stays valid, or an upgrade would void approvals.
    return any(
        rollout_id.partition("-")[2] == _digest_of(bundle, sources, salt)
        for salt in (bundle.salt, "")
    )


def _digest_of(bundle: BundleResource, sources: tuple[SourceStatus, ...], salt: str) -> str:
    # A project's commit counts only by what it renders to, so that other bundles' changes neither
    # restart this one's rollout nor void its approvals.
    own = effective(sources[1:] if bundle.project else sources)
    return digest(salt or bundle.meta.uid, bundle.content, own)


def with_name(
    status: BundleResourceStatus, targets: Iterable[TargetResource]
) -> BundleResourceStatus:
    """Add the commit, and the name that the clusters' renders give to this rollout's revision."""
    if status.hold:  # Nothing is rolled out, so the status names what the clusters have.
        have = {(each.status.revision, each.status.commit) for each in targets}
        names, commits = (sorted({each[part] for each in have} - {""}) for part in (0, 1))
        commit = commits[0] if len(commits) == 1 else ""
        return msgspec.structs.replace(status, revision=join_first(names), commit=commit)
    proposals = filter(None, (target.status.proposal for target in targets))
    names = sorted({p.revision for p in proposals if p.rollout_id == status.rollout_id} - {""})
    commit = commit_of(SourceRevision(each.source, each.revision) for each in status.sources)
    return msgspec.structs.replace(status, revision=join_first(names), commit=commit)


def announcement(old: BundleResourceStatus, new: BundleResourceStatus) -> str:
    """Return the message of the event NewRevision, once the first cluster has named a revision."""
    # A status from an earlier release has no name, although its rollout may be over.
    is_over = old.clusters.ready and old.clusters.ready == old.clusters.selected
    is_known = old.rollout_id == new.rollout_id and (old.revision or is_over)
    if is_known or new.hold or not new.revision:
        return ""
    commit = f" (commit {new.commit[:7]})" if new.commit else ""
    return f"rolling out revision {new.revision}{commit}"


def token(rollout_id: str, action: str) -> str:
    return f"{rollout_id}/{action}"


def stage_token(rollout_id: str, stage: str, changes: Iterable[tuple[str, int]]) -> str:
    """Return the token for exactly these changes, each a target's UID and a proposal number."""
    return token(rollout_id, f"stage-{stage}-{digest(sorted(changes))}")


def mass_delete_token(target: str, proposal: Proposal) -> str:
    """Return the token that clusters share, unless this one's content changed mid-revision."""
    later = f"-{digest(target, proposal.number)}" if proposal.number > 1 else ""
    return token(proposal.rollout_id, MASS_DELETE + later)


def removal_token(rollout_id: str, targets: Iterable[str]) -> str:
    """Return the token for exactly these target UIDs, since a label can deselect more later."""
    return token(rollout_id, f"remove-{digest(sorted(targets))}")


def annotated_tokens(meta: ObjectMeta) -> set[str]:
    return set(meta.annotations.get(APPROVE, "").replace(",", " ").split())


def approvals(
    bundle: BundleResource, rollout_id: str, possible: Iterable[str] = ()
) -> tuple[str, ...]:
    """Return the approvals that were given, which hold even after the annotation is replaced.

    `possible` lists the tokens for the current content. Any other approval has expired.
    """
    known = {*possible, token(rollout_id, MASS_DELETE), token(rollout_id, DESTROY_BEYOND)}
    return tuple(sorted(known & (annotated_tokens(bundle.meta) | set(bundle.status.approved))))


def change_digest(uid: str, change: ContentChange) -> str:
    """Return what the history's records of this change have as their `rollout`."""
    return digest(uid, change.rollout_id, change.commit, change.cluster)
