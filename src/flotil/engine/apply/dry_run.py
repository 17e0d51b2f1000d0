"""Find out with a server-side dry run what writing an object would change."""

import copy
from collections.abc import Mapping

from flotil.engine.apply import diff, rejections
from flotil.engine.apply.autoscalers import Autoscalers
from flotil.engine.apply.bodies import creation_body, send, update_body
from flotil.engine.apply.client_side import predict_update
from flotil.engine.apply.desired import manifest_digest
from flotil.engine.apply.mutation import with_unknown
from flotil.engine.apply.repair import Repairer
from flotil.engine.apply.steps import ApplyStep, assess_ownership, is_unchanged
from flotil.engine.context import RunContext
from flotil.engine.inventory.entries import InventoryEntry
from flotil.engine.masking import secret_fields
from flotil.engine.masking.previous_manifest import previous_manifest
from flotil.engine.masking.secret_fields import OldValues
from flotil.engine.model.errors import ApplyError, ImmutableFieldError
from flotil.engine.model.plan import Action, FieldChange
from flotil.engine.ownership import adoption, managed_fields
from flotil.engine.ownership.object_policy import REPLACE, protection
from flotil.engine.ownership.owner_labels import is_bookkeeping, owners_of
from flotil.engine.ownership.rules import Ownership
from flotil.engine.ownership.unmanaged_fields import unmanaged_entry
from flotil.engine.prune.data import is_data
from flotil.engine.prune.decision import DeletePolicy
from flotil.kube import ApiError, Resource, is_conflict, retry_on_conflict
from flotil.manifests import Json, ObjectRef, annotations_of, dig, kinds, labels_of, maps
from flotil.manifests.patches import merge_patch


class DryRunner:
    """Completes the steps that metadata alone cannot decide. Give it CRDs before their objects."""

    def __init__(
        self,
        run: RunContext,
        steps: Mapping[ObjectRef, ApplyStep],
        autoscalers: Autoscalers,
        policy: DeletePolicy,
    ) -> None:
        self._run, self._steps, self._autoscalers, self._policy = run, steps, autoscalers, policy

    async def check_creation(self, step: ApplyStep) -> None:
        if self._run.account.is_read_only:
            return
        body = creation_body(self._run, step)
        try:
            await send(self._run, step, body, None, dry_run=True, metadata_only=True)
        except ApiError as error:
            # A conflict means that its predecessor is terminating.
            if not (is_conflict(error) or await self._run.account.is_expected(error)):
                self._record_rejection(step, error)

    async def compare(
        self, step: ApplyStep, entry: InventoryEntry | None, served: Resource, known: Json | None
    ) -> None:
        """Work out which fields the step changes, and whether it has to write at all.

        The object is read as the resource `served`, unless the caller has it already as `known`.
        """
        run, ref = self._run, step.ref
        rejected: tuple[Json, Json]

        async def attempt() -> None:
            nonlocal known, rejected
            assert step.live is not None
            try:
                live, known = known or await run.client.get(served, ref.namespace, ref.name), None
            except ApiError as error:
                if await run.account.is_expected(error):
                    return _judge_unread(step)
                return step.block(apply_error(run, step, error))
            if live is None or live["metadata"]["uid"] != step.live["uid"]:
                # Whichever object has the name by then, a create-only apply cannot harm it.
                return make_creation(step, None)
            if live["metadata"]["resourceVersion"] != step.live["resourceVersion"]:
                assess_ownership(run, step, live["metadata"], entry, self._steps)
                if step.action is Action.SKIP:
                    return None
            self._mask_past_secrets(step, entry, live)
            if step.action is Action.UPDATE and self._is_as_declared(step, entry, live):
                step.action = Action.UNCHANGED
                return None
            step.autoscaled = await self._is_autoscaled(step, live)
            fields = managed_fields.fields_digest(live["metadata"], step.manager(run.bundle_id))
            step.may_have_drifted = not (entry and entry.fields and entry.fields == fields)
            body = update_body(run, step, live)
            rejected = live, body
            return self._record_diff(step, entry, live, await self._predict(step, live, body))

        step.same_manifest = entry is not None and step.desired.has_digest(entry.digest)
        try:
            await retry_on_conflict(attempt, attempts=10)
        except ApiError as error:
            await self._handle_rejected_update(step, *rejected, error)

    def _is_as_declared(self, step: ApplyStep, entry: InventoryEntry | None, live: Json) -> bool:
        """Whether the digest and the live secret values together show that nothing has changed."""
        run, desired = self._run, step.desired
        if not (desired.has_secrets and desired.settings.is_plain):
            return False
        if not is_unchanged(desired, live["metadata"], entry, run.bundle_id):
            return False
        if desired.is_secret:
            return _has_secret_values(live, desired.body)
        masker = secret_fields.masker_for(run.masker, desired.origin)
        return secret_fields.has_declared_secrets(masker, desired.body, live)

    def _mask_past_secrets(self, step: ApplyStep, entry: InventoryEntry | None, live: Json) -> None:
        """Mask old secret values, which no source has any more, by their recorded paths."""
        masker, desired = self._run.masker, step.desired
        if desired.is_secret:
            masker.add_secret(live)
        paths = desired.recorded_secret_paths(entry)
        if paths is None and (entry is not None or owners_of(live["metadata"])):
            step.hide_old = OldValues.ALL
        elif paths is None and masker.values:  # Another tool may have applied the same sources.
            step.hide_old = OldValues.REMOVED
        if paths := paths or desired.secret_paths:
            masker.add(secret_fields.past_secrets(diff.content(live), paths, desired.body))

    async def _is_autoscaled(self, step: ApplyStep, live: Json) -> bool:
        body, settings, meta = step.desired.body, step.desired.settings, live["metadata"]
        if settings.retain_replicas:
            return True
        declared = dig(body, "spec", "replicas")
        may_change = (
            declared is not None
            or managed_fields.bundle_holds(meta, self._run.bundle_id, "spec", "replicas")
            or settings.strategy != "apply"
            or step.is_adopting
        )
        if not (may_change and "spec" in body):
            return False
        at_zero = declared is not None and 0 in (declared, dig(live, "spec", "replicas"))
        return await self._autoscalers.controls(step.ref, meta, at_zero=at_zero)

    async def _predict(self, step: ApplyStep, live: Json, body: Json) -> Json:
        if not self._run.account.is_read_only:
            try:
                return await self._preview(step, live, body)
            except ApiError as error:
                if not await self._run.account.is_expected(error):
                    raise
        step.previewed = maps(live, "metadata", "managedFields")
        return predict_update(step, self._run.bundle_id, live, body)

    async def _preview(self, step: ApplyStep, live: Json, body: Json) -> Json:
        """Predict the object after the write, any adoption, and `patchAfterDeployment`."""
        run, settings = self._run, step.desired.settings
        merged = await Repairer(run, step, live).preview(body)
        if step.previewed:
            step.previewed += await unmanaged_entry(run, step, live)
        meta = {**live["metadata"], "managedFields": step.previewed}
        old = step.superseded_entries(meta, run.bundle_id)
        if not (old or step.is_adopting or settings.after_deployment):
            return merged
        # No single request does all of that, so do the rest here and let the server add defaults.
        final = copy.deepcopy(merged)
        if settings.strategy == "apply":
            kept = managed_fields.fields_of(entry for entry in step.previewed if entry not in old)
            managed_fields.remove_fields(final, adoption.inherited_fields(meta, old), kept)
        if step.is_adopting:
            patch = adoption.remove_owners_patch(
                meta, body["metadata"], run.previous_owners_of(step.ref), adopting=True
            )
            final = merge_patch(final, {"metadata": patch})
        final = merge_patch(final, settings.after_deployment)
        final["metadata"]["managedFields"] = maps(live, "metadata", "managedFields")
        return await send(run, step, final, live, "patch", dry_run=True)

    def _record_diff(
        self, step: ApplyStep, entry: InventoryEntry | None, live: Json, merged: Json
    ) -> None:
        desired, bundle_id, meta = step.desired, self._run.bundle_id, live["metadata"]
        status = bool(desired.body.get("status")) and "status" not in step.resource.subresources
        before, after = (diff.content(obj, status=status) for obj in (live, merged))
        after = with_unknown(after, desired.unknown)
        step.fields = diff.compare_objects(before, after, secret=desired.is_secret)
        if step.fields and step.hide_old is OldValues.ALL and entry and not desired.is_secret:
            guess = previous_manifest(desired.body, before=before, after=after)
            digest = manifest_digest(step.ref, guess, desired.settings, bundle_id)
            step.previous = guess if digest == entry.digest else None
        if step.action is not Action.UPDATE:
            return
        step.action = Action.UPDATE if step.fields else Action.UNCHANGED
        step.refresh = _ownership_metadata(meta) != _ownership_metadata(merged["metadata"])
        # Claim every declared field, or one that we do not manage would outlive its declaration.
        only_we_write = desired.settings.is_plain and not step.autoscaled
        if step.repair and not step.previewed:  # No apply has shown which fields we would hold.
            step.refresh |= not step.same_manifest
        elif desired.settings.strategy == "apply" and (only_we_write or not step.same_manifest):
            manager = step.manager(bundle_id)
            wanted = managed_fields.content_fields({"managedFields": step.previewed}, manager)
            step.refresh |= managed_fields.content_fields(meta, manager) != wanted
            step.refresh |= bool(step.superseded_entries(meta, bundle_id))

    async def _handle_rejected_update(
        self, step: ApplyStep, live: Json, body: Json, error: ApiError
    ) -> None:
        body = with_unknown(body, step.desired.unknown)
        step.is_invalid = error.status == 422
        step.fields = diff.compare_declared(live, body, secret=step.desired.is_secret)
        if step.action is Action.UPDATE and step.same_manifest and not step.fields:
            step.action = Action.UNCHANGED
        elif immutable := rejections.immutable_fields(error):
            await self._replace_or_refuse(step, live, _describe_fields(immutable, step.fields))
        elif step.is_adopting and error.status == 422:
            # The old manager's fields may clash with ours, and only the real write removes them.
            if await self._is_creatable(step, live):
                self._warn_unchecked(step, error)
        else:
            self._record_rejection(step, error)
            # These actions write our owner label first, which a rejected manifest must not do.
            step.blocked |= step.action in (Action.ADOPT, Action.PROPOSE) and bool(step.error)

    async def _replace_or_refuse(self, step: ApplyStep, live: Json, fields: str) -> None:
        detail = f"{fields} cannot change once the object exists"
        remedy = f'Undo the change, or annotate it {REPLACE}: "true" to delete and recreate it.'
        if is_data(step.ref, live["metadata"]):
            remedy = "Undo the change."
        if step.desired.settings.replace:
            if not await self._is_creatable(step, live):
                return
            if not (why := await self._why_not_replace(step, live["metadata"])):
                step.action, step.reason, step.awaits_deletion = Action.REPLACE, detail, True
                return
            detail, remedy = f"{detail}, and it is not replaced because {why}", ""
        detail = f"{detail} ({step.desired.origin})"
        step.block(ImmutableFieldError(self._run.cluster, step.ref, detail, remedy=remedy))

    async def _is_creatable(self, step: ApplyStep, live: Json) -> bool:
        """Whether the manifest would be valid as a new object. If not, the step is blocked."""
        if step.desired.unknown:
            return True  # It is asked again once the values are known, before any delete.
        body = creation_body(self._run, step)
        del body["metadata"]["resourceVersion"]
        try:
            await self._run.client.create(step.resource, step.ref.namespace, body, dry_run=True)
        except ApiError as error:
            if not rejections.conflicts_only_with(live, error):
                step.block(apply_error(self._run, step, error))
        return not step.blocked

    async def _why_not_replace(self, step: ApplyStep, live: Json) -> str | None:
        if step.ref.group_kind in kinds.CONTAINERS:
            return "every object that it holds would be deleted with it"
        if not step.owns_alone(live, self._run.bundle_id):
            return "this bundle is not its only owner"
        if protected := protection(live):
            return f"it is marked {protected}"
        if step.desired.settings.protected:
            return "its manifest or a rule protects it"
        return (await self._policy.gate().judge(step.ref, step.resource, live)).refusal

    def _record_rejection(self, step: ApplyStep, error: ApiError) -> None:
        """Set the step's error, unless the run's earlier writes may remove its cause."""
        run, options = self._run, self._run.options
        is_certain = error.status == 403 or "field not declared in schema" in error.message
        if step.desired.unknown and not is_certain:
            return  # The server may have refused only the stand-in for a value.
        changing = [ref for ref in step.desired.needs if self._steps[ref].writes]
        new_namespace = options.create_namespace and step.ref.namespace == run.bundle_id.namespace
        may_be_freed = options.prune_first and rejections.is_already_allocated(error)
        if may_be_freed or rejections.webhook_is_down(error):
            self._warn_unchecked(step, error)
        elif not (
            any(ref.group_kind == kinds.CRD for ref in changing)
            or ((changing or new_namespace) and rejections.is_missing_dependency(error))
        ):
            step.error = apply_error(run, step, error)

    def _warn_unchecked(self, step: ApplyStep, error: ApiError) -> None:
        self._run.report.warn(f"the preview of {step.ref} is unchecked: {error.message}")


def apply_error(run: RunContext, step: ApplyStep, error: ApiError) -> ApplyError:
    """Convert the API server's rejection into an error that names the manifest's source."""
    origin, immutable = step.desired.origin, rejections.immutable_fields(error)
    if immutable and len(immutable) == len(error.causes):
        detail = f"{', '.join(immutable)} cannot change once the object exists ({origin})"
        return ImmutableFieldError(run.cluster, step.ref, detail)
    detail, remedy = f"{error.message} ({origin})", rejections.remedy_for(error)
    return ApplyError(run.cluster, step.ref, detail, remedy=remedy, retryable=error.retryable)


def make_creation(step: ApplyStep, predecessor: Json | None) -> None:
    """Turn a step into a creation, which first waits for a terminating `predecessor`, if any."""
    step.action, step.ownership, step.live = Action.CREATE, Ownership.OURS, predecessor
    step.awaits_deletion = predecessor is not None
    step.reason = "the existing object is being deleted" if predecessor else ""
    settings = step.desired.settings
    body = merge_patch(step.desired.body, {"metadata": {"annotations": settings.on_create}})
    after = diff.content(merge_patch(body, settings.after_deployment))
    step.fields = diff.compare_objects(diff.content({}), after, secret=step.desired.is_secret)


def _judge_unread(step: ApplyStep) -> None:
    """Go by the inventory's digest for an object that a read-only account may not read."""
    if step.action is Action.UPDATE and step.same_manifest:
        step.action = Action.UNCHANGED
    else:
        step.reason = "its manifest has changed, and this account may not read it"


def _ownership_metadata(meta: Json) -> object:
    """Return what the metadata says of owners, without their source files, which may move."""
    owners = {key: owner.declared_digest for key, owner in owners_of(meta).items()}
    return owners, [
        {key: key in owners or value for key, value in section.items() if is_bookkeeping(key)}
        for section in (labels_of(meta), annotations_of(meta))
    ]


def _has_secret_values(live: Json, secret: Json) -> bool:
    """Whether a live Secret has the declared values, which its digest leaves out."""
    return bool(
        secret.get("data", {}).items() <= (live.get("data") or {}).items()
        and labels_of(secret["metadata"]).items() <= labels_of(live["metadata"]).items()
        and annotations_of(secret["metadata"]).items() <= annotations_of(live["metadata"]).items()
    )


def _describe_fields(immutable: list[str], changes: tuple[FieldChange, ...]) -> str:
    """Name each immutable field with the changes below it, as the server may name only `spec`."""
    names = []
    for field in immutable:
        within = [change.path for change in changes if change.path.startswith(f"{field}.")]
        more = ", ..." if len(within) > 3 else ""
        names.append(f"{field} (here {', '.join(within[:3])}{more})" if within else field)
    return " and ".join(names)
