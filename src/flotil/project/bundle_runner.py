"""Render, preview and apply one bundle of a project, given what its dependencies did or will do."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from flotil.engine import (
    Action,
    BundleNotFoundError,
    Declaration,
    ExportNow,
    Plan,
    Rendered,
    Run,
    Upcoming,
    declared_resources,
    export_as_text,
    nest,
)
from flotil.errors import FlotilError, InputError
from flotil.fleet.member_runner import failed_outcome, member_target, outcome_for
from flotil.fleet.model import Outcome, Phase
from flotil.fleet.registry.member import Member
from flotil.kube import Discovery, Resource
from flotil.manifests import ObjectRef, dig, kinds
from flotil.project.apply_order import ApplyOrder, BundleState
from flotil.project.overlap import OverlapError
from flotil.project.session import ProjectRunner, Session, variables_from
from flotil.project.unknown import STAND_INS, UnknownValues, stand_ins
from flotil.readiness import is_builtin
from flotil.util.derivation import altered_value
from flotil.util.text import join_first

# An older render is made again, since it rests on what the inventory and `lookup` gave then.
_FRESH_SECONDS = 60.0
_WRITING = Action.CREATE, Action.UPDATE, Action.REPLACE, Action.ADOPT


@dataclass(frozen=True, kw_only=True)
class StatusRunner(ProjectRunner):
    """Reads a bundle's status whatever the health of its dependencies."""

    session: Session

    async def read_status(self, member: Member, run: Run) -> Outcome:
        rendered, name = None, self.request.name
        try:
            if self.renderer and (await run.read_inventory()).meta:
                early = await self.session.early_render(name, member)
                # Without its exports, drift is judged from the inventory.
                rendered = None if early.lacks_exports else early.declaration.rendered
            return replace(outcome_for(member, Phase.READ), status=await run.status(rendered))
        except BundleNotFoundError:
            return outcome_for(member, Phase.ABSENT)


@dataclass(frozen=True, kw_only=True)
class BundleRunner(ProjectRunner):
    order: ApplyOrder
    _executed: set[str] = field(default_factory=set)

    async def render(self, member: Member, run: Run) -> Rendered:
        state = self.order.states.get((self.request.name, member.name))
        if run.verb.removes or state is None or self.order.preview:
            return await super().render(member, run)
        exported = {
            name: export_as_text(each, key, dig(state.exports[each.name], *key.split(".")))
            for each in self.request.spec.depends_on
            for name, key in self.order.session.wanted(each).items()
        }
        may_reuse = not state.follows_changes and member.name not in self._executed
        self._executed.add(member.name)
        return await self._render(member, run, exported, may_reuse=may_reuse)

    async def preview(self, member: Member, run: Run) -> Outcome:
        state = self.order.states.get((self.request.name, member.name))
        if run.verb.removes or state is None:
            return await super().preview(member, run)
        try:
            plan = await self._preview(member, run, state)
        except InputError as error:
            if not state.follows_changes or isinstance(error, OverlapError):
                raise
            changing = [n for n, t in state.earlier.items() if t.has_changes or t.follows_changes]
            reason = f"it cannot be previewed until {join_first(changing)} is applied: {error}"
            name, namespace = run.bundle_id.name, run.bundle_id.namespace
            plan = Plan(cluster=member.name, bundle=name, namespace=namespace, changes=())
            return replace(outcome_for(member, Phase.READ, reason), plan=plan, deferred=True)
        outcome = failed_outcome(member, plan.errors) if plan.errors else None
        return replace(outcome or outcome_for(member, Phase.READ), plan=plan)

    async def _preview(self, member: Member, run: Run, state: BundleState) -> Plan:
        upcoming, starts_operator = _upcoming(state)
        run.client.upcoming = list(upcoming.resources)
        exported = await self._foreseen_exports(member, run, state)
        if unset := stand_ins(self.request.spec, {*exported, *(self.request.vars or ())}):
            rendered, state.unknown = await self._render_with_stand_ins(
                member, run, exported, unset
            )
        else:
            rendered = await self._render(member, run, exported, may_reuse=not upcoming.resources)
        state.rendered = rendered
        if starts_operator:
            async with run.deadline():
                guessed = _unserved(rendered, await run.client.discover())
            run.client.upcoming = [*upcoming.resources, *guessed]
            upcoming = replace(upcoming, resources=run.client.upcoming)
            rendered, state.unknown = _with_guesses(rendered, state.unknown, guessed)
        plan = await run.preview(rendered, replace(upcoming, unknown=state.unknown.objects))
        return state.unknown.mark_plan(plan)

    async def _foreseen_exports(
        self, member: Member, run: Run, state: BundleState
    ) -> dict[str, str]:
        """Return the variables whose exports are set, and will stay as they are."""
        session, found = self.order.session, dict[str, str]()
        for dependency in self.request.spec.depends_on:
            if not (wanted := session.wanted(dependency)):
                continue
            if (exports := state.exports.get(dependency.name)) is None:
                earlier, values = state.earlier[dependency.name], []
                namespace = session.namespace_of(dependency.name, member)
                for export in session.bundles[dependency.name]._spec.exports:
                    now = await run.peek_export(export, namespace)
                    if now and not _may_change(now, earlier, indirect=bool(export.from_object_ref)):
                        values.append((export.key, now.value))
                    else:  # A map of several exports is known only if all of them are.
                        key = f"{export.key}."
                        wanted = {n: k for n, k in wanted.items() if not key.startswith(f"{k}.")}
                exports = nest(values)
            found |= variables_from(dependency, wanted, exports)
        return found

    async def _render(
        self, member: Member, run: Run, exported: Mapping[str, str], *, may_reuse: bool
    ) -> Rendered:
        session, name = self.order.session, self.request.name
        checked = await self.order.preflight.of(member)
        if may_reuse and name not in checked.errors:
            early = await session.early_render(name, member)
            if early.exported == exported and time.monotonic() - early.made_at < _FRESH_SECONDS:
                return early.declaration.rendered
        rendered = await self._render_given(member, run, exported, {})
        declaration = Declaration(session.bundles[name], run.bundle_id.namespace, rendered)
        checked.objects.add(declaration)
        session.rendered[name, member.name] = declaration
        return rendered

    async def _render_with_stand_ins(
        self, member: Member, run: Run, exported: Mapping[str, str], unset: Mapping[str, str]
    ) -> tuple[Rendered, UnknownValues]:
        async def render(stand_in: str) -> Rendered:
            return await self._render_given(member, run, exported, dict.fromkeys(unset, stand_in))

        stand_in, number = STAND_INS
        try:
            rendered = await render(stand_in)
        except InputError:
            rendered, stand_in = await render(number), number
        other = None
        with contextlib.suppress(FlotilError):
            other = await render(altered_value(stand_in))
        return rendered, UnknownValues.between(stand_in, rendered, other)

    async def _render_given(
        self, member: Member, run: Run, exported: Mapping[str, str], unset: Mapping[str, str]
    ) -> Rendered:
        assert self.renderer is not None
        target = member_target(run.render_target, member, {**unset, **(self.request.vars or {})})
        target = replace(target, run_vars=self.request.vars or {})
        return await run.render_given(self.renderer, target, exported)


def _upcoming(state: BundleState) -> tuple[Upcoming, bool]:
    """Sum up the earlier plans, and say whether any starts something that may install CRDs."""
    created: set[ObjectRef] = set()
    resources: list[Resource] = []
    queue, seen, starts_operator = [state], set(), False
    for each in queue:
        for name, earlier in each.earlier.items() if each.follows_changes else ():
            if name not in seen:
                seen.add(name)
                queue.append(earlier)
        if each is not state and each.plan and each.rendered:
            written = {change.ref for change in each.plan.select(*_WRITING)}
            created.update(change.ref for change in each.plan.select(Action.CREATE))
            if each.plan.has_changes:  # Its inventory's namespace exists by then.
                created.add(kinds.namespace_ref(each.plan.namespace))
            resources += (
                resource
                for resource in declared_resources(each.rendered.manifests).values()
                if kinds.crd_ref(resource.group, resource.plural) in written
            )
            starts_operator |= any(
                ref.group_kind in kinds.POD_TEMPLATES or not is_builtin(ref.group)
                for ref in written
            )
    return Upcoming(created=created, resources=resources), starts_operator


def _may_change(now: ExportNow, state: BundleState, *, indirect: bool) -> bool:
    """Whether applying a dependency may change a value that it exports."""
    if not (state.plan and state.rendered) or (indirect and state.has_changes):
        return state.has_changes
    section, key = (*map(str, now.location), "")[:2]
    for change in state.plan.select(*_WRITING):
        if change.ref == now.ref:
            paths = [each.path for each in change.fields]
            if change.action in (Action.CREATE, Action.REPLACE):
                return True
            if section == "status":
                return any(not path.startswith("metadata") for path in paths)
            return any(p == section or (p.startswith(section) and key in p) for p in paths)
    return False


def _unserved(rendered: Rendered, discovery: Discovery) -> list[Resource]:
    """Guess the resources of the bundle's objects whose whole API group is not there yet."""
    groups = {each.group for each in discovery.resources()}
    groups |= {group for group, *_ in (*discovery.broken, *declared_resources(rendered.manifests))}
    guessed = {}
    for manifest in rendered.manifests:
        ref = ObjectRef.of(manifest.body)
        if ref.group not in groups and not is_builtin(ref.group):
            key = ref.group, manifest.body["apiVersion"].rpartition("/")[2], ref.kind
            namespaced = bool(ref.namespace) or not ref.kind.startswith("Cluster")
            guessed[key] = Resource(*key, f"{ref.kind.lower()}s", namespaced)
    return list(guessed.values())


def _with_guesses(
    rendered: Rendered, unknown: UnknownValues, guessed: list[Resource]
) -> tuple[Rendered, UnknownValues]:
    group_kinds = {(each.group, each.kind) for each in guessed}
    refs = (ObjectRef.of(each.body)._replace(namespace="") for each in rendered.manifests)
    objects = unknown.objects | {ref for ref in refs if ref.group_kind in group_kinds}
    warnings = (
        f"no bundle declares the kind {each.kind} in {each.api_version}, and the cluster lacks it. "
        "The preview assumes that a dependency installs it"
        for each in guessed
    )
    return replace(rendered, warnings=(*rendered.warnings, *warnings)), replace(
        unknown, objects=objects
    )
