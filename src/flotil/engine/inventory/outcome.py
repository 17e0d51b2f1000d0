"""Record how far an apply got, so that the inventory names only content that was applied."""

from collections.abc import Iterator

from msgspec.structs import replace

from flotil.engine.changeset import ChangeSet
from flotil.engine.inventory.attempts import MAX_ERRORS, UNFINISHED, ApplyAttempt, AttemptError
from flotil.engine.inventory.entries import Entries
from flotil.engine.inventory.record import as_json
from flotil.engine.model.errors import DeadlineError, ObjectError, SkipError, WaitTimeoutError
from flotil.engine.model.result import Actuation, Reconcile
from flotil.engine.phases import PhaseRunner
from flotil.errors import FlotilError
from flotil.manifests import Json, ObjectRef

_KEYS = ("revision", "sources", "commit", "dirty", UNFINISHED)


class RevisionRecorder:
    """Maintains the header's `revision`, `sources`, `commit` and `unfinished` through one run."""

    def __init__(self, change_set: ChangeSet, entries: Entries, phases: PhaseRunner) -> None:
        self._run, self._change_set = change_set.run, change_set
        self._entries, self._phases = entries, phases
        self._stored = {key: change_set.snapshot.inventory.header.get(key) for key in _KEYS}
        self._fields = dict(self._stored)
        if not change_set.run.verb.removes:
            self._carry_revisions()

    def update_header(self, header: Json) -> Json:
        """Return the header with the present values of those keys."""
        return {key: value for key, value in (header | self._fields).items() if value is not None}

    @property
    def has_new_sources(self) -> bool:
        """Whether a source has a new revision, and every object can be applied from it."""
        if self._run.verb.removes or any(step.blocked for step in self._change_set.steps.values()):
            return False
        return bool(self._stored["sources"] != (as_json(self._run.rendered.sources) or None))

    def begin(self) -> None:
        """Mark the apply as unfinished. This is stored together with the lock."""
        if not self._run.verb.removes:
            self._fields[UNFINISHED] = as_json(self._attempt)

    def end(self, interruption: BaseException | None) -> None:
        """Record the outcome after the last write. `interruption` is what cut the run short."""
        if self._run.verb.removes:
            return
        applied = self._is_applied()
        self._restore_untouched()
        self._set_entry_revisions(applied)
        if applied:
            self._fields["revision"] = self._run.rendered.revision or None
            self._fields["sources"] = as_json(self._run.rendered.sources) or None
            self._fields["commit"] = self._run.rendered.commit or None
            self._fields["dirty"] = self._run.rendered.dirty or None
        self._fields[UNFINISHED] = None
        if interruption or self._run.report.errors:
            errors = tuple(dict.fromkeys(self._errors(interruption)))[:MAX_ERRORS]
            attempt = replace(self._attempt, applied=applied, errors=errors)
            self._fields[UNFINISHED] = as_json(attempt)

    @property
    def _attempt(self) -> ApplyAttempt:
        rendered = self._run.rendered
        return ApplyAttempt(
            revision=rendered.revision,
            sources=rendered.sources,
            commit=rendered.commit,
            dirty=rendered.dirty,
        )

    def _is_applied(self) -> bool:
        if not self._phases.began_applying:
            return False
        return not any(
            step.blocked or (step.writes and not self._was_written(ref))
            for ref, step in self._change_set.steps.items()
        )

    def _was_written(self, ref: ObjectRef) -> bool:
        return self._run.report.statuses[ref].actuation is Actuation.SUCCEEDED

    def _carry_revisions(self) -> None:
        for ref, old in self._change_set.snapshot.entries.items():
            if old.revision and ref in self._entries:
                self._entries[ref] = replace(self._entries[ref], revision=old.revision)

    def _restore_untouched(self) -> None:
        """Give each object that the run never reached its old entry back."""
        for ref in self._change_set.steps.keys() - self._phases.reached:
            old, intent = self._change_set.snapshot.entries.get(ref), self._entries.get(ref)
            if old and intent and not self._was_written(ref):
                self._entries[ref] = replace(
                    old,
                    policy=intent.policy,
                    has_delete_patch=intent.has_delete_patch,
                    undeclared=False,
                )

    def _set_entry_revisions(self, applied: bool) -> None:
        """Give an entry a revision of its own wherever the header's would be untrue of it."""
        change_set, run = self._change_set, self._run
        written = {step.ref for step in change_set.hooks.all_steps if step.writes}
        written |= {ref for ref, step in change_set.steps.items() if step.writes}
        for ref, entry in self._entries.items():
            is_new = ref in written and self._was_written(ref)
            if not applied:
                revision = run.rendered.revision if is_new else entry.revision
            elif is_new or ref in change_set.steps:
                revision = ""
            else:
                revision = entry.revision or self._stored["revision"] or ""
            if applied and revision == run.rendered.revision:
                revision = ""
            if revision != entry.revision:
                self._entries[ref] = replace(entry, revision=revision)

    def _errors(self, interruption: BaseException | None) -> Iterator[AttemptError]:
        events = {item.ref: item.event for item in reversed(self._change_set.hooks.steps)}
        # Skipped objects come last, because another object's failure is their cause.
        for error in sorted(self._run.report.errors, key=lambda e: isinstance(e, SkipError)):
            ref = error.ref if isinstance(error, ObjectError) else None
            yield AttemptError(error.code, ref, events.get(ref, "") if ref else "")
        if isinstance(interruption, DeadlineError):
            for ref, status in self._run.report.statuses.items():
                if self._was_written(ref) and status.reconcile is Reconcile.PENDING:
                    yield AttemptError(WaitTimeoutError.code, ref, events.get(ref, ""))
        if isinstance(interruption, FlotilError):
            yield AttemptError(interruption.code)
