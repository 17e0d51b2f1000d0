"""Track the content that each cluster would get, so that a stage admits exactly that.

Only the replica that owns a cluster can render for it. That replica numbers each distinct result
as a proposal in the target's status, and the leader admits one by its number in the target's spec.
The digests are keyed, and salted with the target's UID, so nobody can check a guess against one.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from msgspec import structs

from flotil.controller.bundle.resources import TargetResource
from flotil.engine import Rendered
from flotil.fleet.registry.member import Member
from flotil.manifests import Manifest
from flotil.spec import BundleSpec
from flotil.spec.status import Proposal, TargetStatus
from flotil.util.masking import Masker

Digest: TypeAlias = Callable[..., str]

_DEFAULTS = BundleSpec()
# These fields shape the manifests or say where and when they go. Every other field says how they
# are applied or deleted, and so is part of the content.
_NOT_CONTENT = {
    *("sources", "decryption", "vars", "substitute", "overrides", "labels", "depends_on"),
    *("clusters", "rollout", "suspend", "interval", "timeout", "wait_timeout", "drift"),
    *("service_account_name", "deletion_policy", "revision_history_limit", "vars_from"),
    "notify",
}


def content_digest(
    digest: Digest, target: TargetResource, spec: BundleSpec, rendered: Rendered
) -> str:
    """Digest the content. Defaults are left out, so that a new spec field changes no digest."""
    handling = {
        name: value
        for name, value in structs.asdict(spec).items()
        if name not in _NOT_CONTENT and value != getattr(_DEFAULTS, name)
    }
    return digest(target.meta.uid, handling, [manifest.body for manifest in rendered.manifests])


def stable_digest(
    digest: Digest, target: TargetResource, spec: BundleSpec, rendered: Rendered
) -> str:
    """Digest the content with the origin of each of a chart's random values in its place."""
    generated = Masker(rendered.secrets).generated

    def stable(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: stable(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(stable, value))
        return generated.get(value, value) if isinstance(value, str) else value

    if generated:
        manifests = [Manifest(stable(each.body), each.origin) for each in rendered.manifests]
        rendered = replace(rendered, manifests=manifests)
    return content_digest(digest, target, spec, rendered)


def registration_digest(digest: Digest, target: TargetResource, member: Member) -> str:
    return digest(target.meta.uid, dict(member.labels), dict(member.vars))


def inputs_digest(
    digest: Digest, target: TargetResource, member: Member, exports: Mapping[str, str], commit: str
) -> str:
    registration = registration_digest(digest, target, member)
    return digest(registration, dict(exports), *filter(None, [commit]))


def carried_over(status: TargetStatus, rollout_id: str, registration: str, commit: str) -> Proposal:
    """Return the proposal to report if nothing renders: the last at this revision, or a blank."""
    old = status.proposal
    if old and old.rollout_id == rollout_id:
        # An earlier commit's render must not pass for this one's, or a stage would seem unchanged.
        commit = old.commit if old.number else commit
        return structs.replace(old, registration=registration, commit=commit)
    return Proposal(rollout_id=rollout_id, registration=registration, commit=commit)


def with_render(old: Proposal, status: TargetStatus, *, content: str, inputs: str) -> Proposal:
    """Return the proposal after a render, with a new number if the content is different.

    A chart that generates random values never renders the same twice. So until the cluster is ready
    with a proposal, any render from the same inputs keeps its number.
    """
    is_done = old.content == status.content and status.content_ready
    is_same = content == old.content or (inputs == old.inputs and not is_done)
    # A render that changes nothing must not invalidate the approval of the cluster's stage.
    number = max(old.number, 1) if is_same or content == status.content else old.number + 1
    return structs.replace(old, number=number, content=content, inputs=inputs)
