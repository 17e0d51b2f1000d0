"""Compute what a run stores before its first write: the entries, the header and the hooks.

Every object that the run may create is listed first. If the run then dies, the next one still
knows of the object and can prune it.
"""

import dataclasses
from collections.abc import Iterator

from msgspec.structs import replace

from flotil.engine.apply.steps import ApplyStep, entry_for
from flotil.engine.changeset import ChangeSet
from flotil.engine.hooks.store import HOOK_STORE_KEY, OPTIONAL, PENDING_HOOKS_KEY, HookStore
from flotil.engine.inventory import record
from flotil.engine.inventory.entries import Entries
from flotil.engine.inventory.resource_group import RESOURCE_GROUP_KEY
from flotil.engine.model.plan import Action
from flotil.engine.ownership.object_policy import tolerates_drift
from flotil.engine.ownership.siblings import stays_in_project
from flotil.manifests import Json


def intended_entries(change_set: ChangeSet) -> Entries:
    """Return the entries that are listed now, together with all that the run may add."""
    run, entries = change_set.run, dict(change_set.snapshot.entries)
    for ref, step in change_set.steps.items():
        old, settings = entries.get(ref), step.desired.settings
        is_idle = step.blocked or step.action is Action.SKIP
        if step.writes or (step.live is not None and not is_idle):
            entries[ref] = entry_for(step, old, run.bundle_id, None if step.writes else step.live)
        elif old is not None and step.is_provided_by_other:
            del entries[ref]
        elif old is not None:
            policy, has_patch = settings.recorded_policy, bool(settings.before_delete)
            entries[ref] = replace(old, undeclared=False, policy=policy, has_delete_patch=has_patch)
    for removal in change_set.removals:
        if removal.unlisted:
            continue
        if removal.action is Action.FORGET:
            del entries[removal.ref]
        else:
            # If this run stops early, a later one must not delete what it meant to release.
            policy = "released" if run.releases(removal.entry) else removal.entry.policy
            entries[removal.ref] = replace(removal.entry, undeclared=True, policy=policy)
    # A hook that is named like an ordinary object has no entry of its own.
    for ref in {desired.ref for desired in change_set.hooks.declared} - change_set.steps.keys():
        if (entry := change_set.idle_hook_entry(ref)) and not run.verb.removes:
            entries[ref] = entry
    for step in change_set.hooks.all_steps:
        if step.givers and step in change_set.hooks.claims:
            entries[step.ref] = change_set.snapshot.entries[step.ref]
        elif step.writes and step.ref not in change_set.steps:
            entry = entry_for(step, entries.get(step.ref), run.bundle_id, None)
            entries[step.ref] = replace(entry, uid="", outcome="")
    return entries


def intended_header(change_set: ChangeSet, entries: Entries, stored_hooks: HookStore) -> Json:
    """Return the header, which holds all that `destroy --name` needs of the Bundle."""
    run, snapshot = change_set.run, change_set.snapshot
    header = snapshot.inventory.header | {
        "driver": run.request.driver.record,
        "unconfirmed": snapshot.unconfirmed.stored(entries),
        record.HANDED_OVER_KEY: change_set.hands_over or None,
    }
    if not run.verb.removes:
        header |= {
            record.DELETION_GROUPS: record.as_json(run.spec.deletion_groups),
            "ignored": [list(ref) for ref in sorted(change_set.ignored)] or None,
            "member": header.get("member") if run.rendered.rollback else run.request.member,
            record.PROJECT: _project(change_set),
            record.DELETION_POLICY: change_set.deletion_policy,
            record.EXPORTS: record.as_json(run.spec.exports) or None,
            "scope": "namespace" if run.is_namespace_scoped else None,
        }
        if change_set.writes:
            # An earlier soak says nothing about objects that have changed since.
            header |= {record.SOAKED: None, record.SOAK_DUE: run.request.soak or None}
    wanted = intended_hooks(change_set, entries)
    # An account that could not read or write the Secret leaves the mark as it is.
    is_unseen = header.get(HOOK_STORE_KEY) == OPTIONAL and not snapshot.hooks
    mark = OPTIONAL if stored_hooks or wanted or is_unseen else None
    header[HOOK_STORE_KEY] = stored_hooks.is_required or wanted.is_required or mark
    pending = change_set.hooks.pending_hooks
    if not run.verb.removes or pending.destroyed == "all":
        # The header names delete hooks only once they are stored. Otherwise a crash could leave a
        # later destroy looking for hooks that do not exist.
        are_stored = bool(stored_hooks.manifests and wanted.manifests)
        pending = dataclasses.replace(pending, delete_hooks=are_stored)
    header[record.RELEASES] = record.as_json(change_set.hooks.releases) or None
    header[PENDING_HOOKS_KEY] = pending.stored(snapshot.inventory)
    if change_set.awaits_handover:  # The receiver has yet to read these.
        stored = snapshot.inventory.header
        releases = stored.get(record.RELEASES, {}) | (header[record.RELEASES] or {})
        header[record.RELEASES] = releases or None
        if run.verb.removes:
            header |= {key: stored.get(key) for key in (record.RELEASES, PENDING_HOOKS_KEY)}
    # A ResourceGroup that is no longer wanted stays in the header until it has been deleted.
    group = snapshot.group_inventory
    if group is None or group.wanted or not group.is_stale(entries):
        header[RESOURCE_GROUP_KEY] = group and group.header
    return {key: value for key, value in header.items() if value is not None}


def _project(change_set: ChangeSet) -> Json | None:
    request, inventory = change_set.run.request, change_set.snapshot.inventory
    stored: Json = inventory.header.get(record.PROJECT) or {}
    if request.project is None:
        return stored if stays_in_project(request, inventory) else None
    depends_on = sorted({each.name for each in request.spec.depends_on})
    return stored | {"name": request.project.name, "dependsOn": depends_on}


def intended_hooks(change_set: ChangeSet, entries: Entries) -> HookStore:
    """Return the hooks' Secret for these entries. A declared hook wins over a stored one."""
    stored = change_set.snapshot.hooks
    if change_set.awaits_handover and change_set.run.verb.removes:
        return stored
    known = stored.patches | {
        ref: step.desired.settings.before_delete for ref, step in change_set.steps.items()
    }
    patches = {ref: hook for ref, hook in known.items() if hook and ref in entries}
    declared = change_set.hooks.hook_store
    digests = sorted([*declared.digests, *_secret_digests(change_set, entries)])
    if change_set.awaits_handover:
        generated = {each.inputs: each for each in (*stored.generated, *declared.generated)}
        declared = dataclasses.replace(
            declared,
            generated=list(generated.values()),
            releases=stored.releases | declared.releases,
            inputs=stored.inputs | declared.inputs,
        )
    return dataclasses.replace(declared, patches=patches, digests=digests)


def _secret_digests(change_set: ChangeSet, entries: Entries) -> Iterator[str]:
    """Record new secret values only once they are written, or a retry would skip them."""
    stored = {each.rpartition(" ")[0]: each for each in change_set.snapshot.hooks.digests}
    for ref, step in change_set.steps.items():
        if ref in entries and (step.desired.reruns_for_secrets or _keeps_edits(step)):
            is_applied = entries[ref].digest and not step.blocked
            yield step.desired.secret_digest if is_applied else stored.get(str(ref), f"{ref} ")


def _keeps_edits(step: ApplyStep) -> bool:
    """Whether only a digest of its secret values can tell a new manifest from an edit to keep."""
    desired, is_managed = step.desired, not (step.is_read_only or step.action is Action.SKIP)
    return is_managed and desired.has_secrets and tolerates_drift(desired.body["metadata"])
