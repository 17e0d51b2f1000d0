"""Render a `helm` source. flotil fetches the chart, and `helm template` renders it.

No Helm release is created. The objects belong to the bundle, like any others.
"""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial

from flotil.errors import InputError
from flotil.manifests import Manifest, ObjectRef, annotations_of, dump_yaml, kinds
from flotil.sources.ciphertext import check_decrypted
from flotil.sources.concurrency import IdentityKey, run_in_thread
from flotil.sources.content import SourceTree
from flotil.sources.helm.cluster_render import ChartResult, render_for_cluster
from flotil.sources.helm.command import HelmInput
from flotil.sources.helm.empty_parts import blank_values, empty_parts
from flotil.sources.helm.features import CLUSTER_FEATURES, TemplateFeature, combined, features_of
from flotil.sources.helm.generated_fields import with_values
from flotil.sources.helm.generated_values import ReusedValues, hash_inputs, reuse_generated_values
from flotil.sources.helm.post_render import post_render
from flotil.sources.helm.preflight import check_can_render
from flotil.sources.helm.renderer import features_by_file
from flotil.sources.helm.resolver import resolve_chart
from flotil.sources.helm.secret_fields import mark_generated, secret_values
from flotil.sources.helm.values import (
    entries,
    likely_secrets,
    read_values_file,
    values_for,
)
from flotil.sources.kustomize.edits import fields_of
from flotil.sources.model import EmptyInput, LoadResult, ReleaseId, ReleaseState, SourceRevision
from flotil.sources.session import ClusterRequiredError, SourceContext
from flotil.spec.annotations import PREFIX
from flotil.spec.base import SUBDOMAIN
from flotil.spec.helm import MAX_RELEASE_NAME, HelmSpec
from flotil.util.derivation import scalars

_ONLY_APPLY_KEEPS = ". Only `flotil apply` keeps such a value."


async def resolve(
    spec: HelmSpec, tree: SourceTree | None, context: SourceContext
) -> tuple[SourceRevision, ...]:
    """Fetch the chart and read the values for all clusters, so that their revisions are fixed."""
    chart, revision = await resolve_chart(spec, tree, context)
    revisions = [revision]
    for layer in spec.layers:
        for path in layer.values_files:
            await read_values_file(path, chart, tree, context)
        for each in layer.values_from:
            # If an object is for some clusters only, its absence fails only those clusters.
            optional = each.optional or layer is not spec
            with suppress(ClusterRequiredError):
                revisions.append((await context.referenced_object(each, optional=optional))[1])
    return tuple(dict.fromkeys(revisions))


async def render(spec: HelmSpec, tree: SourceTree | None, context: SourceContext) -> LoadResult:
    """Render the chart. Variables are substituted in the values only, so that scripts survive."""
    target = context.target
    assert target
    chart, revision = await resolve_chart(spec, tree, context)
    if spec.digest_in_version:
        chart = await context.once.in_thread(("helm digest", chart), chart.with_digest_in_version)
    release = spec.release_name or target.bundle
    if len(release) > MAX_RELEASE_NAME or not re.fullmatch(SUBDOMAIN, release):
        raise InputError(
            f"{chart.label}: the bundle's name cannot be the name of a Helm release",
            remedy=f"Set releaseName, to at most {MAX_RELEASE_NAME} characters.",
        )
    values = await values_for(spec, chart, tree, context)
    # `tpl` may be given keys as well as values.
    in_values = (features_of(x.encode(errors="replace")) for x in scalars(values.merged, keys=True))
    target = replace(target, namespace=spec.namespace or target.namespace)
    name = ReleaseId(target.namespace or "default", release, chart.name, chart.label)
    features, state = (
        combined([*(await features_by_file(chart, context)).values(), *in_values]),
        ReleaseState(),
    )
    if target.release:
        can_tell = TemplateFeature.UPGRADE in features
        inputs = hash_inputs(chart, values.merged, release, name.namespace) if can_tell else ""
        state = await target.release(name, inputs)
    given = HelmInput(
        chart=chart,
        release=release,
        namespace=name.namespace,
        revision=state.revision,
        upgrade=state.upgrade,
        skip_crds=spec.skip_crds,
        skip_schema=spec.skip_schema_validation,
        tests=spec.tests,
        values=dump_yaml([values.merged]).encode(),
        features=features,
        secrets=frozenset(values.secrets | likely_secrets(values.merged)),
        public_words=" ".join([release, *(key for key, _ in entries(values.merged))]),
    )
    steps = [(fields_of(each), each.hooks) for each in spec.post_renderers]
    if target.substitute:
        where = f"the postRenderers of {chart.label}"
        steps = [(target.substitute(fields, where), hooks) for fields, hooks in steps]
    if target.preflight and given.features & CLUSTER_FEATURES:
        # Values that all clusters share need no trial: they fail on the first, before any write.
        if target.trial or spec.cluster_values or (target.substitute and target.vars):
            await check_can_render(given, context)
        raise ClusterRequiredError(f"{chart.label}: its render depends on the cluster")
    result = await render_for_cluster(given, target, context)
    revisions = (revision, *dict.fromkeys(values.revisions))
    renders = tuple(each for _, each in result.renders)
    kept = await reuse_generated_values(result, chart, values.merged, release, target)
    kept = kept or ReusedValues(warnings=_offline_warnings(result))

    async def load() -> LoadResult:
        warnings = [*(text for each in renders for text in each.warnings), *kept.warnings]
        empty = await context.once.in_thread(("helm empty", chart), lambda: empty_parts(chart))
        empty += tuple(blank_values(chart, values.blank))
        if not (result.manifests or result.withheld):
            warnings.append(problem := f"{chart.label}: the chart renders no objects")
            empty += (EmptyInput.whole(problem),)
        placed = partial(_in_release, name.key, spec)
        manifests = with_values(result.manifests, kept.fields, kept.values)
        secrets = await secret_values(result, values, context)
        secrets |= mark_generated(given, kept.values.values())
        withheld = list(result.withheld)
        for index, (fields, hooks) in enumerate(steps):
            step, hidden = f"{chart.label}: postRenderers[{index}]", secrets | given.secrets
            every, count = [*manifests, *withheld], len(manifests)
            done = await post_render(every, fields, step, context, hooks=hooks, secrets=hidden)
            manifests, withheld = (list(filter(None, x)) for x in (done[:count], done[count:]))
        manifests = list(map(placed, manifests))
        await run_in_thread(lambda: check_decrypted(manifests))
        templated = frozenset(map(id, manifests))
        return LoadResult(
            manifests=manifests,
            revisions=revisions,
            secrets=secrets,
            warnings=tuple(dict.fromkeys(warnings)),
            sensitive=templated if secrets else frozenset(),
            templated=templated,
            withheld=tuple(map(placed, withheld)),
            empty=empty,
            generated=kept.records,
            single_use=result.looked_up,
        )

    objects = len(result.manifests), *map(IdentityKey, result.withheld)
    key = "helm loaded", renders, objects, revisions, frozenset(values.secrets), tuple(values.blank)
    settings = kept.key, spec.namespace, spec.upgrade_crds, repr(steps)
    return await context.once((*key, *settings), load, bypass=result.looked_up)


def _in_release(key: str, spec: HelmSpec, manifest: Manifest) -> Manifest:
    """Name the object's release. The engine takes a namespace off what is cluster-scoped."""
    body, ref = manifest.body, ObjectRef.of(manifest.body)
    if manifest.origin.from_crds and not spec.upgrade_crds:
        marks = {f"{PREFIX}policy": "immutable", **annotations_of(body["metadata"])}
        body = {**body, "metadata": {**body["metadata"], "annotations": marks}}
    if (
        (namespace := spec.namespace)
        and not ref.namespace
        and ref.group_kind not in kinds.CLUSTER_SCOPED
    ):
        body = {**body, "metadata": {**body["metadata"], "namespace": namespace}}
    return Manifest(body, replace(manifest.origin, release=key))


def _offline_warnings(result: ChartResult) -> tuple[str, ...]:
    """Warn about random fields when there is no cluster, and so no stored values to reuse."""
    warnings = []
    for given, found in result.renders:
        # With no cluster to ask, a password that a lookup guards looks like any other.
        unsure = TemplateFeature.LOOKUP in given.features and not given.capabilities.version
        end = ", at least with no cluster for lookup to ask" if unsure else _ONLY_APPLY_KEEPS
        warnings += [text + end for text in found.unstable]
    return tuple(warnings)
