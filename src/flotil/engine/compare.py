"""Ask the server, by dry run, what applying an object would do."""

from collections.abc import Mapping

from flotil.engine import diff, kinds, rejections
from flotil.engine.changes import Action, FieldChange
from flotil.engine.entries import Entry
from flotil.engine.errors import ApplyError, ImmutableFieldError
from flotil.engine.judge import Judge
from flotil.engine.managed import applied_fields, holds
from flotil.engine.marks import annotations_of
from flotil.engine.policy import REPLACE, protection
from flotil.engine.retention import Autoscalers, creation_body, needs_live_content, update_body
from flotil.engine.run import Run
from flotil.engine.steps import Step, is_untouched
from flotil.kube import ApiError, Resource
from flotil.manifests import Json, ObjectRef, dig

_TRIES = 5


class Comparer:
    """Settles the steps that metadata could not. CRDs must be settled before their objects."""

    def __init__(
        self, run: Run, steps: Mapping[ObjectRef, Step], autoscalers: Autoscalers, judge: Judge
    ) -> None:
        self._run = run
        self._steps = steps
        self._autoscalers = autoscalers
        self._judge = judge

    async def check_creation(self, step: Step) -> None:
        try:
            await self._dry_run(step, creation_body(step, self._run.me), metadata_only=True)
        except ApiError as error:
            if error.status != 409:  # The object that it will follow is still terminating.
                self._note_rejection(step, error)

    async def compare(self, step: Step, entry: Entry | None, served: Resource) -> None:
        """Make the step an update, a replacement or no change. `served` can be read now."""
        ref, target = step.ref, step.target
        assert step.live is not None
        if dig(target.body, "spec", "replicas") is not None or holds(
            step.live, self._run.me.manager, "spec", "replicas"
        ):
            step.autoscaled = await self._autoscalers.controls(ref, step.live)
        for tries_left in reversed(range(_TRIES)):
            try:
                live = await self._run.client.get(served, ref.namespace, ref.name)
            except ApiError as error:
                return step.block(self._error(step, error))
            if live is None or live["metadata"]["uid"] != step.live["uid"]:
                # Whatever has that name now, a create-only write cannot harm it.
                step.action, step.live, step.fields = Action.CREATE, None, creation_fields(step)
                return None
            step.live = live["metadata"]
            if target.is_secret:
                self._run.redactor.learn(live)
                if is_untouched(target, live["metadata"], entry, self._run.me) and _holds_values(
                    live, target.body
                ):
                    step.action = Action.UNCHANGED
                    return None
            body = update_body(step, self._run.me, live)
            try:
                merged = await self._dry_run(step, body)
            except ApiError as error:
                if error.status == 409 and tries_left:
                    continue
                return await self._rejected(step, entry, live, body, error)
            # If another write came between the two reads, it would show as our change.
            versions = {obj["metadata"].get("resourceVersion") for obj in (live, merged)}
            if len(versions) == 1 or not tries_left:
                return self._settle(step, entry, live, merged)
        return None

    def _settle(self, step: Step, entry: Entry | None, live: Json, merged: Json) -> None:
        target, manager = step.target, self._run.me.manager
        assert target.resource is not None
        status = bool(target.body.get("status")) and "status" not in target.resource.subresources
        before, after = (diff.content(obj, status=status) for obj in (live, merged))
        step.fields = diff.compare(before, after, secret=target.is_secret)
        step.action = Action.UPDATE if step.fields else Action.UNCHANGED
        # A field that we do not hold would stay when it leaves the manifest.
        held, wanted = (applied_fields(obj["metadata"], manager) for obj in (live, merged))
        same_manifest = entry is not None and entry.digest == target.digest
        step.refresh = held != wanted and not (same_manifest and needs_live_content(step))

    async def _rejected(
        self, step: Step, entry: Entry | None, live: Json, body: Json, error: ApiError
    ) -> None:
        after = diff.content(body)
        before = diff.declared_part(diff.content(live), after)
        step.fields = diff.compare(before, after, secret=step.target.is_secret)
        if not step.fields and entry is not None and entry.digest == step.target.digest:
            step.action = Action.UNCHANGED
        elif fixed := rejections.immutable_fields(error):
            await self._replace_or_refuse(step, live, _name_fields(fixed, step.fields))
        else:
            self._note_rejection(step, error)

    async def _replace_or_refuse(self, step: Step, live: Json, fields: str) -> None:
        ref, target, run = step.ref, step.target, self._run
        assert target.resource is not None
        detail = f"{fields} cannot change once the object exists"
        remedy = f'Undo the change, or annotate it {REPLACE}: "true" to delete and recreate it.'
        if target.settings.replace:
            try:
                await run.client.create(
                    target.resource, ref.namespace, run.me.mark(target.body), dry_run=True
                )
            except ApiError as error:
                if not rejections.clashes_only_with(live, error):
                    return step.block(self._error(step, error))
            obstacle = await self._obstacle_to_replacing(step, live["metadata"])
            if obstacle is None:
                step.action, step.reason = Action.REPLACE, detail
                return None
            detail, remedy = f"{detail}, and it is not replaced because {obstacle}", ""
        return step.block(
            ImmutableFieldError(run.cluster, ref, f"{detail} ({target.origin})", remedy=remedy)
        )

    async def _obstacle_to_replacing(self, step: Step, live: Json) -> str | None:
        if step.ref.group_kind in (kinds.CRD, kinds.NAMESPACE):
            return "all that it holds would go with it"
        if protected := protection(live) or protection(step.target.body["metadata"]):
            return f"it is marked {protected}"
        assert step.target.resource is not None
        return await self._judge.data_in(step.ref, step.target.resource, live)

    def _note_rejection(self, step: Step, error: ApiError) -> None:
        """A rejection that the run's earlier waves may cure is not reported as an error."""
        changing = [need for need in step.target.needs if self._steps[need].writes]
        new_home = (
            self._run.options.create_namespace and step.ref.namespace == self._run.me.namespace
        )
        if rejections.webhook_is_down(error):
            detail = self._run.redactor.error(step.ref, error)
            self._run.report.warn(f"the preview of {step.ref} is unchecked: {detail}")
        elif not (
            any(need.group_kind == kinds.CRD for need in changing)
            or ((changing or new_home) and rejections.awaits_something_new(error))
        ):
            step.error = self._error(step, error)

    def _error(self, step: Step, error: ApiError) -> ApplyError:
        return apply_error(self._run, step, error)

    async def _dry_run(self, step: Step, body: Json, *, metadata_only: bool = False) -> Json:
        assert step.target.resource is not None
        return await self._run.client.apply(
            step.target.resource,
            step.ref.namespace,
            step.ref.name,
            body,
            manager=self._run.me.manager,
            dry_run=True,
            metadata_only=metadata_only,
            warn=self._run.warn_about(step.ref),
        )


def apply_error(run: Run, step: Step, error: ApiError) -> ApplyError:
    origin = step.target.origin
    fixed = rejections.immutable_fields(error)
    if fixed and len(fixed) == len(error.causes):
        detail = f"{', '.join(fixed)} cannot change once the object exists ({origin})"
        return ImmutableFieldError(run.cluster, step.ref, detail)
    detail = f"{run.redactor.error(step.ref, error)} ({origin})"
    return ApplyError(run.cluster, step.ref, detail, retryable=error.retryable)


def creation_fields(step: Step) -> tuple[FieldChange, ...]:
    after = diff.content(step.target.body)
    return diff.compare(diff.content({}), after, secret=step.target.is_secret)


def _holds_values(live: Json, secret: Json) -> bool:
    """The part of a Secret that its digest leaves out."""
    return bool(
        secret.get("data", {}).items() <= (live.get("data") or {}).items()
        and annotations_of(secret["metadata"]).items() <= annotations_of(live["metadata"]).items()
    )


def _name_fields(fixed: list[str], changes: tuple[FieldChange, ...]) -> str:
    """The server may name only `spec`; the differences beneath it say more."""
    names = []
    for field in fixed:
        within = [change.path for change in changes if change.path.startswith(f"{field}.")]
        more = ", ..." if len(within) > 3 else ""
        names.append(f"{field} (here {', '.join(within[:3])}{more})" if within else field)
    return " and ".join(names)
