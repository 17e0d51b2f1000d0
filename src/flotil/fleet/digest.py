"""Compute the digest of a plan, and restrict a run to the plan that was reviewed.

A digest is printed in CI logs and pull requests, and covers the values that a diff hides. To stop
anyone from checking a guess at them, they are hashed with a key that only the cluster's users can
read. The digest is then made with scrypt, which takes about 0.1s a guess even for those users.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec

from flotil.engine import Action, BundleError, Change, Plan, PlanChangedError
from flotil.fleet.model import FleetPlan, Outcome
from flotil.fleet.policy.stage_gates import RolloutStage
from flotil.util.fingerprint import Fingerprint

_READ_ONLY = (Action.KEEP, Action.FORGET, Action.SKIP, Action.UNCHANGED)
_LENGTH = 24
_NO_KEY = Fingerprint("")


def plan_digest(plans: Iterable[Plan], notes: Iterable[tuple[str, str]] = ()) -> str:
    """Digest the plans with `notes`, which are what else the reviewer saw, such as the stages."""
    plans = list(plans)
    text = canonical_json((sorted(map(_describe, plans)), sorted(notes)))
    data = hashlib.sha256(text.encode()).digest()
    if any(change._hidden for plan in plans for change in _writing(plan)):
        data = hashlib.scrypt(data, salt=b"flotil plan", n=2**15, r=8, p=1, maxmem=2**26)
    return data.hex()[:_LENGTH]


def staged_digest(clusters: Sequence[Outcome], stages: Sequence[RolloutStage] = ()) -> str:
    """Return a digest that stays valid as the `stages`, with only this run's clusters, finish.

    It has one part for each stage, which covers that stage and all later ones. A run that resumes
    between two stages, as after an approval, finds no changes in the earlier ones. Only the later
    parts must then match, so the reviewed digest applies the rest of the reviewed plan.
    """
    gated = len(stages) > 1 or any(stage.soak or stage.approval for stage in stages)
    layout = [
        (name, f"stage {number} {stage.name} {stage.soak} {stage.approval} {stage.max_failures}")
        for number, stage in enumerate(stages if gated else ())
        for name in stage.clusters
    ]
    parts = []
    for finished in [stage.clusters for stage in stages if stage.clusters] or [()]:
        # The reason for a missing plan, and whether an unselected cluster answers, may both vary.
        unplanned = [
            (each.cluster, "no plan") for each in clusters if each.selected and not each.plan
        ]
        parts.append(plan_digest([each.plan for each in clusters if each.plan], layout + unplanned))
        gone = set(finished)
        clusters = [each for each in clusters if each.cluster not in gone]
    return "".join(parts)


def rollback_digest(plans: Iterable[Plan]) -> str:
    """Digest the plans of a rollback, with the record that each returns to."""
    plans = list(plans)
    targets = [(p.cluster, f"{p.bundle} {p.rollback.to}") for p in plans if p.rollback]
    return plan_digest(plans, targets)


def is_reviewed(plan: FleetPlan, expected: str) -> bool:
    """Whether the plan is the one with that digest, or what is left of it after some stages."""
    changing = {each.cluster for each in plan.clusters if each.plan and each.plan.has_changes}
    stages = [stage for stage in plan.stages if stage.clusters]
    size = len(plan.digest) // len(stages)
    for index, stage in enumerate(stages):
        rest = expected[index * size :]
        if len(rest) >= size and plan.digest[index * size :].startswith(rest):
            return True
        if not changing.isdisjoint(stage.clusters):
            break
    return False


def pinned_to(reviewed: Plan | None) -> Callable[[Plan, object], BundleError | None]:
    """Return a `Request.review` that allows the reviewed changes or fewer, and no others."""

    def review(plan: Plan, _: object) -> BundleError | None:
        # These are only compared in memory, so they need no key.
        shown = _writing(reviewed) if reviewed else ()
        agreed = {effect for change in shown for effect in _effects(change, _NO_KEY)}
        for change in _writing(plan):
            if not agreed.issuperset(_effects(change, _NO_KEY)):
                return PlanChangedError(
                    plan.cluster,
                    "the plan is no longer the reviewed one: "
                    f"it would now {change.action} {change.ref} in a way that was not shown",
                    remedy="Review the diff again, and expect its digest.",
                )
        return None

    return review


def canonical_json(value: object) -> str:
    """Encode JSON with sorted keys, so that equal values give equal text."""
    return msgspec.json.encode(value, order="sorted").decode()


def _describe(plan: Plan) -> str:
    """Serialize all that a plan would do or store. The text is for digests, and is never shown."""
    key = plan._key or _NO_KEY
    effects = [effect for change in _writing(plan) for effect in _effects(change, key)]
    return canonical_json((plan.cluster, plan.namespace, plan.bundle, sorted(effects)))


def _writing(plan: Plan) -> Iterator[Change]:
    # A hook that runs only after a failure is shown as skipped, but may yet be written.
    return (c for c in plan.changes if c.action not in _READ_ONLY or c._hidden)


def _effects(change: Change, key: Fingerprint) -> Iterator[str]:
    hidden = change._hidden.keyed(key) if change._hidden else None
    for part in (hidden, *change.fields):
        yield canonical_json((change.cluster, tuple(change._steady_ref), change.action.value, part))
