"""Write one declared object, with the preconditions that keep it from touching another's."""

from flotil.engine.changes import Action
from flotil.engine.entries import Entries
from flotil.engine.errors import ApplyError, ImmutableFieldError
from flotil.engine.ownership import may_update
from flotil.engine.planner import Work, ownership_error, owns_namespace
from flotil.engine.policy import protection
from flotil.engine.retention import creation_body, needs_live_content, update_body
from flotil.engine.run import Run
from flotil.engine.steps import Standing, Step, standing
from flotil.kube import ApiError
from flotil.manifests import Json
from flotil.readiness import has_readiness

# How often a write is tried when other writers keep getting in first.
TRIES = 10


class Writer:
    """Raises ApiError where the server refuses, and ObjectError where we do."""

    def __init__(self, run: Run, work: Work, entries: Entries) -> None:
        self._run = run
        self._work = work
        self._entries = entries

    async def write(self, step: Step) -> Json:
        """Create the object if `step.live` is None, else update it."""
        for _ in range(TRIES):
            try:
                return await self._apply(step, await self._body(step))
            except ApiError as error:
                # A UID that no longer matches is reported as an invalid change of the UID.
                if error.status != 409 and [c.field for c in error.causes] != ["metadata.uid"]:
                    raise
            await self._look_again(step)
        raise self._changed(step, "other writers keep changing it")

    async def delete_for_replacement(self, step: Step) -> None:
        assert step.target.resource is not None
        for _ in range(TRIES):
            assert step.live is not None
            try:
                async with self._run.writing():
                    await self._run.client.delete(
                        step.target.resource,
                        step.ref.namespace,
                        step.ref.name,
                        uid=step.live["uid"],
                        resource_version=step.live["resourceVersion"],
                    )
            except ApiError as error:
                if error.status != 409:
                    raise
            else:
                return
            await self._look_again(step)
            if protected := protection(step.live):
                detail = f"{step.reason}, and it is not replaced because it is marked {protected}"
                raise ImmutableFieldError(self._run.cluster, step.ref, detail)
        raise self._changed(step, "other writers keep changing it")

    async def _body(self, step: Step) -> Json:
        if step.live is None:
            return creation_body(step, self._run.me)
        live = {"metadata": step.live}
        if needs_live_content(step):
            live = self._same_object(step, await self._get(step, metadata_only=False))
        return update_body(step, self._run.me, live)

    async def _look_again(self, step: Step) -> None:
        me, entry = self._run.me, self._entries.get(step.ref)
        found = await self._get(step, metadata_only=True)
        if step.live is not None:
            step.live = self._same_object(step, found)["metadata"]
            if not step.borrowed and not may_update(step.live or {}, entry, me):
                raise ownership_error(self._run, step)
        elif found is not None:
            # Someone made it since the plan: a rival, Kubernetes, or we, and the reply was lost.
            step.live = found["metadata"]
            own_namespace = owns_namespace(self._work.steps, step.ref)
            whose = standing(step.ref, found["metadata"], entry, me, own_namespace=own_namespace)
            if whose is Standing.FOREIGN:
                self._entries.pop(step.ref, None)
                raise ownership_error(self._run, step)
            if whose is Standing.BORROWED:
                step.borrowed, step.action = True, Action.UPDATE

    def _same_object(self, step: Step, found: Json | None) -> Json:
        if found is None or found["metadata"]["uid"] != (step.live or {})["uid"]:
            raise self._changed(step, "someone deleted or replaced it during this run")
        return found

    def _changed(self, step: Step, detail: str) -> ApplyError:
        return ApplyError(
            self._run.cluster, step.ref, detail, remedy="Run it again.", retryable=True
        )

    async def _get(self, step: Step, *, metadata_only: bool) -> Json | None:
        assert step.target.resource is not None
        return await self._run.client.get(
            step.target.resource, step.ref.namespace, step.ref.name, metadata_only=metadata_only
        )

    async def _apply(self, step: Step, body: Json) -> Json:
        run, ref = self._run, step.ref
        assert step.target.resource is not None
        async with run.writing():
            return await run.client.apply(
                step.target.resource,
                ref.namespace,
                ref.name,
                body,
                manager=run.me.manager,
                metadata_only=not has_readiness(*ref.group_kind),
                warn=run.warn_about(ref),
            )
