"""Decide what an apply stores of its Helm releases, and which of them have hooks due."""

from collections.abc import Iterable

from flotil.engine.hooks.annotations import INSTALL, ROLLBACK, UPGRADE
from flotil.engine.hooks.store import HookStore, PendingHooks
from flotil.engine.inventory.record import ReleaseRecord
from flotil.engine.model.rendered import Release
from flotil.engine.ownership.owner_labels import BundleId
from flotil.engine.ownership.rules import competing_owner
from flotil.engine.snapshot import ClusterSnapshot
from flotil.manifests import Json, ObjectRef, kinds


def shows_an_install(ref: ObjectRef, live: Json, bundle_id: BundleId) -> bool:
    """Whether an object that the inventory does not list proves that its release is installed.

    A Namespace, a CRD or a Secret made by hand may well exist before an install.
    """
    return ref.group_kind not in kinds.CONTAINERS and (
        ref.group_kind in kinds.POD_TEMPLATES
        or bool(competing_owner(live, bundle_id))
        or bundle_id.has_owner_label(live)
    )


def releases_to_store(
    releases: Iterable[Release], snapshot: ClusterSnapshot, *, writes: bool, is_first: bool
) -> tuple[dict[str, ReleaseRecord], HookStore]:
    """Return the records for the inventory, and the digests for the Secret beside it.

    What is stored stays as it is, unless the run `writes` objects or an operation is due. A release
    that left the bundle keeps its record until an apply succeeds, since it may not be pruned yet.
    `is_first` says that the cluster shows nothing of the bundle.
    """
    stored, records, private = snapshot.inventory.releases, {}, HookStore()
    # An earlier release of flotil recorded a pending upgrade only for the whole bundle.
    inherited = "" if stored or not PendingHooks.of(snapshot.inventory).operation_due else UPGRADE
    for release in releases:
        key, (revision, upgrade), digest = release.id.key, release.state, release.digest
        old, operation = stored.get(key), UPGRADE if upgrade else INSTALL
        if old is None and is_first and not release.is_adopted:
            owed = INSTALL  # A hub may hold a render from before the cluster was wiped.
        elif old is None:
            owed = operation if release.is_new else inherited
        elif old.revision < revision:
            owed = operation
        elif old.revision > revision:  # Another apply came between the render and this plan.
            owed = old.owed or UPGRADE
        elif release.is_new and (old.digest or snapshot.hooks.releases.get(key, digest)) != digest:
            # Another apply took this revision. Without a digest, the next one compares objects.
            owed, digest = old.owed or UPGRADE, ""
        else:
            owed = old.owed
        public = "" if release.is_private else digest
        records[key] = ReleaseRecord(
            revision=revision,
            upgrade=upgrade,
            owed=UPGRADE if owed == ROLLBACK else owed,
            digest=public,
            latest=old.latest if old and old.latest > revision else 0,
        )
        if release.is_private and digest:
            private.releases[key] = digest
        private.inputs.update(release.inputs)
    if writes or any(each.owed for each in records.values()):
        return stored | records, private
    return stored, snapshot.hooks


def releases_after_rollback(
    releases: Iterable[Release], snapshot: ClusterSnapshot, records: dict[str, ReleaseRecord]
) -> dict[str, ReleaseRecord]:
    """Return the `records` with a rollback due for each release that is not as it was stored.

    As in Helm, the manifests keep the revision that they were rendered at, and the rollback itself
    takes the next number, which the following upgrade counts on from.
    """
    stored, records = snapshot.inventory.releases, dict(records)
    for release in releases:
        key, (revision, upgrade) = release.id.key, release.state
        old = stored.get(key)
        known = (old and old.digest) or snapshot.hooks.releases.get(key)
        is_same = not (known and release.digest) or known == release.digest
        if old and old.revision == revision and is_same and old.owed in ("", ROLLBACK):
            owed, latest = old.owed, old.latest
        else:
            owed, latest = (
                ROLLBACK,
                max(revision, *((old.revision, old.latest) if old else [0])) + 1,
            )
        digest = "" if release.is_private else release.digest
        records[key] = ReleaseRecord(
            revision=revision, upgrade=upgrade, owed=owed, digest=digest, latest=latest
        )
    return records
