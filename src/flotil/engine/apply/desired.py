"""Resolve a bundle's manifests against one cluster: resources, namespaces, digests and order."""

import difflib
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from flotil.engine.apply.dependencies import ObjectDependencies, find_dependencies
from flotil.engine.apply.mutation import (
    KNOWN_AFTER_APPLY,
    MUTATION,
    Mutation,
    SourceValues,
    field_at,
    has_mutation,
    read_mutation,
)
from flotil.engine.apply.normalize import normalize
from flotil.engine.context import RunContext
from flotil.engine.hooks.annotations import (
    DELETE,
    UPGRADE,
    Hook,
    HookDeletePolicy,
    read_hook,
    runs_only_on_rollback,
    without_invalid_annotations,
)
from flotil.engine.inventory.entries import Entries, InventoryEntry
from flotil.engine.masking import secret_fields
from flotil.engine.masking.secret_fields import SecretPath, ValueBlanker
from flotil.engine.ownership import object_policy, other_tools
from flotil.engine.ownership.managed_fields import digest
from flotil.engine.ownership.object_policy import RETAIN, ObjectSettings, read_settings
from flotil.engine.ownership.owner_labels import BundleId, with_metadata
from flotil.engine.render.offline import declared_resources, set_namespaces, split_hooks
from flotil.engine.render.renderer import REMOVE_WHOLE_BUNDLE
from flotil.errors import InputError, RunOption
from flotil.kube import Discovery, Resource
from flotil.manifests import Json, Manifest, ObjectRef, Origin, annotations_of, dig, kinds
from flotil.util.derivation import scalars
from flotil.util.masking import DerivedValue, Masker


@dataclass(frozen=True, slots=True, kw_only=True)
class DesiredObject:
    """One object as it should be. `resource` is None while its API is unavailable."""

    ref: ObjectRef
    resource: Resource | None
    body: Json
    origin: Origin
    settings: ObjectSettings
    needs: ObjectDependencies
    digest: str
    """Covers the manifest and its settings, but no secret value, since the inventory stores it."""
    shared_digest: str
    """Covers all the content of a shared object. It is stored only on the object itself."""
    wave: int = 0
    hook: Hook | None = None
    demoted_hook: Hook | None = None
    """The hook annotation of an object that is nevertheless applied as an ordinary one."""
    has_secrets: bool = False
    """The digest omits some values, so only the live object can show whether they changed."""
    secret_paths: tuple[SecretPath, ...] = ()
    """The paths of its secret values, apart from a Secret's data and annotations."""
    legacy_digest: str = ""
    """The digest that an earlier release would have recorded, if it differs."""
    legacy_digest_is_whole: bool = False
    has_new_secrets: bool = False
    """It is a Job that `reruns_for_secrets`, and has not run with the current ones."""
    mutation: Mutation | None = None
    """Its apply-time mutation. No digest covers the values, so only a dry run can compare them."""
    values: SourceValues = field(default_factory=dict)
    """The values of its mutation that have been read."""
    unknown: tuple[str, ...] = ()
    """The paths of the fields that still lack one. Until it is empty, `body` is never written."""

    @property
    def reruns_for_secrets(self) -> bool:
        """Whether it is a Job with a TTL that runs again when only its `secret_digest` changes."""
        return self.has_secrets and bool(self.legacy_digest) and self.expires

    @property
    def secret_digest(self) -> str:
        """The object's name and a digest of its whole manifest. Only a Secret may store this."""
        return f"{self.ref} {digest(self.mutation.manifest.body if self.mutation else self.body)}"

    def has_digest(self, *recorded: str) -> bool:
        """Whether one of the recorded digests is of this manifest, apart from secret values."""
        return self.digest in recorded or (self.legacy_digest or self.digest) in recorded

    def is_recorded_whole(self, *recorded: str) -> bool:
        """Whether an earlier release recorded this very manifest, including its secret values."""
        return self.legacy_digest_is_whole and self.legacy_digest in recorded

    def recorded_secret_paths(self, entry: InventoryEntry | None) -> tuple[SecretPath, ...] | None:
        """Return where the object had secrets when it was last written, or None if unknown."""
        if entry is None:
            return None
        if entry.secret_paths is not None or not self.has_digest(entry.digest):
            return entry.secret_paths
        # A value that the legacy digest omits may have been secret then, though it is public now.
        is_doubtful = self.origin.secret_free and not self.legacy_digest_is_whole
        return None if is_doubtful else self.secret_paths

    @property
    def is_ignored(self) -> bool:
        return self.settings.policy == "ignore"

    @property
    def is_secret(self) -> bool:
        return self.ref.group_kind == kinds.SECRET

    @property
    def expires(self) -> bool:
        """Whether it is a Job that the cluster deletes once it has finished."""
        return _has_ttl(self.ref, self.body)

    def __repr__(self) -> str:
        return f"<DesiredObject {self.ref}>"  # The body may hold secret values.


def resolve_manifests(
    run: RunContext,
    manifests: list[Manifest],
    discovery: Discovery,
    entries: Entries,
    secret_digests: Collection[str] = (),
) -> tuple[dict[ObjectRef, DesiredObject], list[DesiredObject]]:
    """Return the ordinary objects and the hooks. Raises InputError for an invalid manifest.

    `secret_digests` come from the hook store, which is the Secret beside the inventory.
    """
    bundle_id, rules, masker = run.bundle_id, run.spec.objects, run.masker
    secret_fields.add_declared_secrets(masker, [manifest.body for manifest in manifests])
    blanker, declared = ValueBlanker(masker), declared_resources(manifests)
    # While an API is down, only the inventory knows the scope of its kinds.
    scopes = {ref.group_kind: bool(ref.namespace) for ref in entries}

    @functools.cache
    def find(api_version: str, kind: str) -> Resource | None:
        group, _, version = api_version.rpartition("/")
        return declared.get((group, kind, version)) or discovery.find(group, kind, version)

    def resource_of(manifest: Manifest) -> Resource | None:
        return find(manifest.body["apiVersion"], manifest.body["kind"])

    def is_namespaced(manifest: Manifest) -> bool | None:
        resource = resource_of(manifest)
        return resource.namespaced if resource else scopes.get(ObjectRef.of(manifest.body)[:2])

    placed = set_namespaces(manifests, bundle_id.namespace, is_namespaced)
    runs_rollback_hooks = bool(run.rendered.rollback) and not run.options.no_hooks
    if runs_rollback_hooks:
        placed = list(map(_as_valid_rollback_hook, placed))
    read = functools.partial(read_hook, rollback=runs_rollback_hooks)
    objects, hooks = split_hooks(placed, bundle_id.name, read)
    everything = [*objects.values(), *(manifest for manifest, _ in hooks)]
    by_ref = objects | {ObjectRef.of(manifest.body): manifest for manifest, _ in hooks}
    masker.allow([*by_ref, *entries])
    masker.allow([manifest.origin for manifest in everything])
    if manifests and not everything:
        message = f"the sources of bundle {bundle_id.name} hold only test and rollback hooks"
        raise InputError(message, remedy=REMOVE_WHOLE_BUNDLE)
    for manifest in everything:
        if resource_of(manifest) is None and not _is_ignored(run, manifest):
            _refuse_unknown_kind(run, manifest, manifests, discovery)
    _refuse_own_inventory(run, by_ref)
    namesakes = [pair for pair in hooks if ObjectRef.of(pair[0].body) in objects]
    hooks = [pair for pair in hooks if ObjectRef.of(pair[0].body) not in objects]
    demoted = {} if run.verb.removes else _demoted_hooks(run, hooks, entries)
    for manifest, hook in namesakes:
        ref = ObjectRef.of(manifest.body)
        own = read_settings(objects[ref].body, objects[ref].origin, rules)
        if own.policy == "manage" and own.is_plain and not (own.protected or own.shared):
            # It never deletes the ordinary object, but a Job must be gone before that is created.
            cleanup = [HookDeletePolicy.SUCCEEDED] if ref.group_kind in kinds.RUN_ONCE else []
            hooks.append((manifest, replace(hook, cleanup=frozenset(cleanup))))
        elif hook.comes_first:
            # A hook may not write this object, so the object itself comes early in its place.
            events = {key: name for key, name in hook.events.items() if key[0] != DELETE}
            demoted[ref] = objects[ref], replace(hook, events=events)
    objects |= {ref: manifest for ref, (manifest, _) in demoted.items()}
    hooks = [(m, hook) for m, hook in hooks if ObjectRef.of(m.body) not in demoted]
    settings = object_policy.read_bundle_settings(objects, [m for m, _ in hooks], rules)
    for ref in objects if run.rendered.rollback else ():
        # Going back must not take a later protection away.
        if entries[ref].policy == "keep" if ref in entries else ref in run.released:
            settings[ref] = replace(settings[ref], protected=True)
    ignored = {ref for ref in objects if settings[ref].policy == "ignore"}
    all_hooks = [manifest for manifest, _ in (*hooks, *demoted.values())]
    mutations = _read_mutations(run, objects, all_hooks, ignored, find)
    only_hooks = (pair for pair in hooks if ObjectRef.of(pair[0].body) not in objects)
    needs = find_dependencies(objects, ignored, only_hooks, mutations)
    objects |= {ref: mutation.template for ref, mutation in mutations.items()}

    resolved = {}
    for ref, manifest in objects.items():
        desired = _resolve(run, manifest, resource_of(manifest), settings[ref], needs[ref], blanker)
        if desired.settings.strategy_is_implied and ref in entries:
            # An earlier release ignored the mark. Obeying it before the manifest changes would
            # remove the fields that others added since, and could restart Pods.
            plain = replace(desired.settings, strategy="apply")
            earlier = _resolve(run, manifest, desired.resource, plain, needs[ref], blanker)
            desired = earlier if earlier.has_digest(entries[ref].digest) else desired
        if mutation := mutations.get(ref):
            desired = replace(desired, mutation=mutation, unknown=mutation.unknown_paths({}))
        if desired.reruns_for_secrets and secret_digests and ref in entries:
            known = entries[ref].digest != desired.digest or desired.secret_digest in secret_digests
            desired = replace(desired, has_new_secrets=not known)
        resolved[ref] = desired
    for ref, (_, hook) in demoted.items():
        resolved[ref] = replace(resolved[ref], demoted_hook=hook)

    def resolve_hook(manifest: Manifest, hook: Hook) -> DesiredObject:
        ref, resource = ObjectRef.of(manifest.body), resource_of(manifest)
        own = read_settings(manifest.body, manifest.origin, rules)
        # The other settings concern updates, and a hook is never updated.
        kept = ObjectSettings(
            policy=own.policy, protected=own.protected, retain_terminating=own.retain_terminating
        )
        crd = kinds.crd_ref(ref.group, resource.plural if resource else "")
        containers = (c for c in (kinds.namespace_ref(ref.namespace), crd) if c in objects)
        needs = ObjectDependencies(tuple(c for c in containers if c not in ignored))
        return replace(_resolve(run, manifest, resource, kept, needs, blanker), hook=hook)

    return resolved, [each for pair in hooks if not (each := resolve_hook(*pair)).is_ignored]


def _as_valid_rollback_hook(manifest: Manifest) -> Manifest:
    """No apply has checked such a hook, and nobody can correct one that is stored."""
    if not runs_only_on_rollback(manifest.body["metadata"]):
        return manifest
    return Manifest(without_invalid_annotations(manifest.body), manifest.origin)


def with_values(
    run: RunContext, desired: DesiredObject, values: SourceValues, awaits_secret: bool
) -> DesiredObject:
    """Make the mutation's substitutions, and mask each field that gets a secret. Raises InputError.

    With `awaits_secret`, the fields that still lack a value are recorded as secret in advance.
    """
    ref, mutation, masker = desired.ref, desired.mutation, run.masker
    assert mutation is not None
    manifest = mutation.filled(values)
    unknown = {each.location for each in mutation.unknown(values)}
    for index, value in values.items():
        location = mutation.substitutions[index].location
        if location not in unknown and any(map(masker.is_secret, scalars(value))):
            masker.add(map(DerivedValue, scalars(field_at(manifest.body, location))))
    body = _normalized(ref, manifest, desired.settings)
    if desired.is_secret:
        masker.add_secret(body)
    paths = _secret_paths(secret_fields.masker_for(masker, desired.origin), ref, body)
    if awaits_secret:
        paths += _secret_paths(Masker([DerivedValue(KNOWN_AFTER_APPLY)]), ref, body)
    return replace(
        desired,
        body=_with_keep_annotation(body, desired.settings),
        secret_paths=secret_fields.merge_paths(paths),
        values=values,
        unknown=mutation.unknown_paths(values),
    )


def _read_mutations(
    run: RunContext,
    objects: Mapping[ObjectRef, Manifest],
    hooks: list[Manifest],
    ignored: Collection[ObjectRef],
    find: Callable[[str, str], Resource | None],
) -> dict[ObjectRef, Mutation]:
    """Read each apply-time mutation, and refuse those that no run could carry out."""
    hook_refs, own = {ObjectRef.of(hook.body) for hook in hooks}, run.bundle_id.namespace
    declared = objects.keys() | hook_refs

    def why_no_source(ref: ObjectRef) -> str:
        if ref in ignored:
            return "is never applied, since its policy is ignore"
        if ref in hook_refs or _has_ttl(ref, objects[ref].body):
            return "is a hook or a Job with a time to live, so later runs could not read it"
        return ""

    found = {}
    for manifest in filter(has_mutation, () if run.verb.removes else (*objects.values(), *hooks)):
        ref = ObjectRef.of(manifest.body)
        if _is_ignored(run, manifest):
            continue
        if not (mutation := read_mutation(manifest, declared, own, why_no_source, find)):
            continue
        if ref in hook_refs or ref == kinds.namespace_ref(own):
            what = "a hook" if ref in hook_refs else "the inventory's Namespace"
            message = f"{manifest.origin}: {ref} is {what}, so it cannot wait for {MUTATION}"
            raise InputError(message, remedy="Use a variable, and remove the annotation.")
        for each in mutation.substitutions:
            if each.token and each.token not in field_at(manifest.body, each.location):
                run.report.warn(f"{manifest.origin}: {each.target_path} of {ref} lacks its token")
        found[ref] = mutation
    return found


def _demoted_hooks(
    run: RunContext, hooks: list[tuple[Manifest, Hook]], entries: Entries
) -> dict[ObjectRef, tuple[Manifest, Hook]]:
    """Find the hooks that count as ordinary objects: ignored ones, and ones applied as such.

    The first release applied every hook as an ordinary object. Such an object may be in use, or
    hold the only copy of a password, and an upgrade hook's delete policy would delete it.
    """
    ignored, ordinary, active = {}, {}, set()
    for manifest, hook in hooks:
        ref = ObjectRef.of(manifest.body)
        if _is_ignored(run, manifest):
            ignored[ref] = manifest, hook
            continue
        active.add(ref)
        was_ordinary = ref in entries and not entries[ref].hook
        if was_ordinary and hook.runs_on(UPGRADE) and ref.group_kind not in kinds.RUN_ONCE:
            ordinary[ref] = manifest, hook
            adopt = RunOption.ADOPT.spell(on_hub=run.request.driver.is_controller)
            run.report.warn(
                f"{manifest.origin}: {ref} was applied as an ordinary object, and stays one. "
                f"To make it a hook, which may delete it, release it and apply with {adopt}"
            )
    return {ref: pair for ref, pair in ignored.items() if ref not in active} | ordinary


def _is_ignored(run: RunContext, manifest: Manifest) -> bool:
    return read_settings(manifest.body, manifest.origin, run.spec.objects).policy == "ignore"


def _resolve(
    run: RunContext,
    manifest: Manifest,
    resource: Resource | None,
    settings: ObjectSettings,
    needs: ObjectDependencies,
    blanker: ValueBlanker,
) -> DesiredObject:
    ref, origin = ObjectRef.of(manifest.body), manifest.origin
    body = _normalized(ref, manifest, settings)
    masker, is_secret = secret_fields.masker_for(run.masker, origin), ref.group_kind == kinds.SECRET
    # Earlier releases digested `legacy`, which omits secret values but not what derives from them.
    legacy = _keys_only(body) if is_secret else blanker.without_values(body)
    public = body if origin.secret_free and not is_secret else legacy
    paths = _secret_paths(masker, ref, body)
    if paths and is_secret:
        public = with_metadata(legacy, {"labels": masker.mask_data(body["metadata"]["labels"])})
    elif paths:
        public = secret_fields.without_secrets(masker, body, public)
    legacy_digest = current = manifest_digest(ref, legacy, settings, run.bundle_id)
    if public is not legacy:
        masked = replace(settings, after_deployment=masker.mask_data(settings.after_deployment))
        current = manifest_digest(ref, public, masked, run.bundle_id)
    return DesiredObject(
        ref=ref,
        resource=resource,
        body=_with_keep_annotation(body, settings),
        origin=origin,
        settings=settings,
        needs=needs,
        digest=current,
        has_secrets=public is not body,
        secret_paths=paths,
        legacy_digest=legacy_digest if legacy_digest != current else "",
        legacy_digest_is_whole=legacy is body,
        shared_digest=digest(body) if settings.shared else "",
        wave=settings.wave,
    )


def _normalized(ref: ObjectRef, manifest: Manifest, settings: ObjectSettings) -> Json:
    body = normalize(ref, manifest, shared=settings.shared)
    is_retained = settings.retain_terminating and ref.group_kind in (kinds.JOB, kinds.POD)
    return _with_retain_finalizer(body) if is_retained else body


def _secret_paths(masker: Masker, ref: ObjectRef, body: Json) -> tuple[SecretPath, ...]:
    if ref.group_kind == kinds.SECRET:  # All else in it is secret anyway.
        body = {"metadata": {"labels": body["metadata"].get("labels", {})}}
    return secret_fields.secret_paths(masker, body) if masker.may_hold_secret(body) else ()


def manifest_digest(ref: ObjectRef, body: Json, settings: ObjectSettings, bundle: BundleId) -> str:
    """Digest a body together with those of its settings that differ from the defaults."""
    secret = ref.group_kind == kinds.SECRET
    handling = {
        "strategy": settings.strategy != "apply" and settings.strategy,
        "shared": settings.shared,
        "keep": settings.protected,
        "retainReplicas": settings.retain_replicas,
        "ignorePaths": settings.ignore_paths,
        "onCreate": sorted(settings.on_create),
        "afterDeployment": bool(settings.after_deployment) if secret else settings.after_deployment,
        "resourceGroup": bundle.kpt_id,
    }
    # An expired Job runs again when its digest changes, so only its manifest may count.
    unusual = {key: value for key, value in handling.items() if value and not _has_ttl(ref, body)}
    return digest([body, unusual] if unusual else body)


def _refuse_unknown_kind(
    run: RunContext, manifest: Manifest, manifests: list[Manifest], discovery: Discovery
) -> None:
    """Raise InputError for a kind that is not served, unless its API is only unavailable."""
    api_version, kind = manifest.body["apiVersion"], manifest.body["kind"]
    group, _, version = api_version.rpartition("/")
    if (group, version) in discovery.broken:
        return
    error = InputError(f"{manifest.origin}: the cluster has no kind {kind} in {api_version}")
    served, service = discovery.resources(), ObjectRef(*kinds.API_SERVICE, "", f"{version}.{group}")
    if run.verb.removes:
        error.remedy = RunOption.NO_HOOKS.suggest("That is a delete hook. To skip hooks, {use}.")
    elif elsewhere := [r.api_version for r in served if r.kind == kind]:
        error.remedy = f"The cluster serves {kind} as {' and '.join(elsewhere)}."
    elif advice := other_tools.import_remedy(group, kind):
        error.remedy = advice
    elif close := difflib.get_close_matches(kind, [r.kind for r in served if r.group == group], 1):
        error.remedy = f"Did you mean {close[0]}?"
    elif any(ObjectRef.of(other.body) == service for other in manifests):
        error.remedy = f"Its kinds are unknown until {service} runs. Apply that without them first."
    elif remedy := object_policy.missing_kind_remedy(manifest.body["metadata"]):
        error.remedy = remedy
    else:
        error.remedy = "Install its CustomResourceDefinition, or add that to the bundle."
    raise error


def _refuse_own_inventory(run: RunContext, declared: Mapping[ObjectRef, Manifest]) -> None:
    bundle_id = run.bundle_id
    own = [ObjectRef(*kinds.CONFIG_MAP, bundle_id.namespace, bundle_id.inventory)]
    if group := run.spec.resource_group:
        name = group.name or bundle_id.name
        own.append(ObjectRef(*kinds.RESOURCE_GROUP, bundle_id.namespace, name))
    for ref in declared.keys() & own:
        message = f"{declared[ref].origin}: this {ref.kind} is the bundle's own inventory"
        raise InputError(message, remedy="Remove it from the manifests.")


def _with_keep_annotation(body: Json, settings: ObjectSettings) -> Json:
    """Annotate an object that a rule protects, so that runs without the rule protect it too."""
    if settings.protected and not (settings.shared or object_policy.protection(body["metadata"])):
        return with_metadata(body, {"annotations": {object_policy.POLICY: "keep"}})
    return body


def _with_retain_finalizer(body: Json) -> Json:
    finalizers = body["metadata"].get("finalizers") or []
    if not isinstance(finalizers, list) or RETAIN in finalizers:
        return body
    return {**body, "metadata": {**body["metadata"], "finalizers": [*finalizers, RETAIN]}}


def _has_ttl(ref: ObjectRef, body: Json) -> bool:
    return ref.group_kind == kinds.JOB and dig(body, "spec", "ttlSecondsAfterFinished") is not None


def _keys_only(secret: Json) -> Json:
    """Reduce a Secret's data and annotations to keys. A digest of values would confirm guesses."""
    meta = {**secret["metadata"], "annotations": sorted(annotations_of(secret["metadata"]))}
    return {**secret, "metadata": meta, "data": sorted(secret.get("data", ()))}
