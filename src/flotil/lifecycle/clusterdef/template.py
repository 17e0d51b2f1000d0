"""Render a ClusterDef's template, and set up the engine's run for it.

No apply deletes the Cluster: a template must declare exactly one, and always the same one.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import msgspec

from flotil import engine
from flotil.engine import Action, Bundle, BundleError, Options, Plan, Rendered, Request, Run
from flotil.errors import InputError
from flotil.lifecycle import capi
from flotil.lifecycle.clusterdef.model import ClusterDefContext
from flotil.lifecycle.clusterdef.variables import TemplateVariables
from flotil.manifests import Manifest, ObjectRef, kinds, labels_of
from flotil.sources.loader import Loader
from flotil.sources.model import LoadResult, RenderTarget
from flotil.spec import BundleSpec, CustomGroup, DeletionGroup, PredefinedGroup, ResourceMatcher
from flotil.spec.sources import SourceSpec

_KEEPING = (Action.FORGET, Action.UNCHANGED, Action.SKIP)


def is_manifest_file(path: str) -> bool:
    return path.lower().endswith((".yaml", ".yml", ".json"))


def with_template_file(source: SourceSpec, file: str) -> SourceSpec:
    """Read only the template file by default, since its folder may hold other files."""
    remote = source.git or source.oci
    if remote is None or source.path or source.kustomize or source.helm:
        return source
    return (
        source
        if is_manifest_file(remote.path or "")
        else msgspec.structs.replace(source, path=file)
    )


async def render_template(
    renderer: engine.Renderer, target: RenderTarget, variables: TemplateVariables
) -> tuple[Rendered, Manifest]:
    """Return all the objects of a template, and the Cluster among them."""
    rendered = await engine.render_with_secrets(
        lambda values: renderer.render(replace(target, vars=dict(values))),
        variables.values,
        variables.hidden,
    )
    found = [m for m in rendered.manifests if ObjectRef.of(m.body).group_kind == capi.CLUSTER]
    if len(found) != 1:
        raise InputError(
            f"the template declares {len(found) or 'no'} Cluster API Clusters, and not one",
            remedy="To delete a cluster, delete its ClusterDef with `deletionPolicy: delete`.",
        )
    return rendered, found[0]


class ClusterTemplate:
    def __init__(self, ctx: ClusterDefContext, namespace: str, loader: Loader) -> None:
        file, definition = ctx.conventions.template_file, ctx.definition
        spec = BundleSpec(
            sources=tuple(with_template_file(each, file) for each in ctx.spec.sources),
            decryption=ctx.spec.decryption,
            substitute="text",
            revision_history_limit=0,  # A ClusterDef is never rolled back.
        )
        self._ctx, self._namespace, self._loader = ctx, namespace, loader
        self._bundle = Bundle._build((), definition.bundle, namespace, {}, spec, definition.folder)
        self._renderer = engine.Renderer(self._bundle, loader)
        self._render_run = Run(ctx.complete(Request(bundle=self._bundle)), ctx.cluster)

    async def missing_variables(
        self, values: Mapping[str, str], *, provisional: bool
    ) -> dict[str, str]:
        """Find the unset variables. With `provisional` values, the template need not parse."""
        async with self._render_run.deadline("reading the template"):
            await self._loader.resolve(self._bundle._sources)
            try:
                return await self._renderer.unset_variables(
                    self._bundle._sources, self._render_target(values)
                )
            except InputError:
                if not provisional:
                    raise
                return {}

    async def render(self, variables: TemplateVariables) -> tuple[Rendered, Manifest]:
        """Return all the objects, and the Cluster among them."""
        async with self._render_run.deadline("reading the template"):
            target = self._render_run.render_target
            rendered, declared = await render_template(self._renderer, target, variables)
        meta = dict(declared.body["metadata"])
        meta["namespace"] = meta.get("namespace") or self._namespace
        if labels := self._ctx.definition.fleet_labels:
            meta["labels"] = labels_of(meta) | labels
        cluster = Manifest({**declared.body, "metadata": meta}, declared.origin)
        manifests = [cluster if each is declared else each for each in rendered.manifests]
        secrets = rendered.secrets | variables.secrets
        self._ctx.masker.add(secrets)
        # The renderer's own digest would let anyone check a guess at a secret variable.
        sensitive = frozenset(map(id, manifests))
        loaded = LoadResult(manifests=manifests, secrets=secrets, sensitive=sensitive)
        revision = engine.revision_of(loaded)
        return replace(rendered, manifests=manifests, secrets=secrets, revision=revision), cluster

    def start(self, rendered: Rendered, cluster: Manifest) -> Run:
        """Start a run that does not wait, since provisioning takes too long to hold a lock."""
        ctx = self._ctx
        spec = msgspec.structs.replace(self._bundle._spec, deletion_groups=_cluster_first(cluster))
        options = Options(
            wait=False,
            adopt=ctx.spec.adopt,
            delete_data=ctx.spec.delete_data,
            allow_mass_delete=ctx.allow_mass_delete(rendered.revision),
        )
        review = partial(check_plan_keeps_cluster, ObjectRef.of(cluster.body))
        request = Request(bundle=replace(self._bundle, _spec=spec), options=options, review=review)
        return Run(ctx.complete(request), ctx.cluster, ctx.on_event)

    def _render_target(self, values: Mapping[str, str]) -> RenderTarget:
        return replace(self._render_run.render_target, vars=dict(values))


def check_plan_keeps_cluster(
    cluster: ObjectRef, plan: Plan, _: engine.Inventory
) -> BundleError | None:
    """Refuse a plan that would delete the Cluster, or make a second one beside it."""
    whole = (cluster, kinds.namespace_ref(cluster.namespace), kinds.crd_ref(capi.GROUP, "clusters"))
    for change in plan.changes:
        ref = change.ref
        if ref.group_kind == capi.CLUSTER and ref != cluster and change.action not in _KEEPING:
            problem = f"the template now declares {cluster}, but the ClusterDef made {ref}"
        elif ref in whole and change.action in (Action.DELETE, Action.REPLACE):
            problem = f"applying the template would delete {ref}"
        else:
            continue
        remedy = "Change it back. For another cluster, make another ClusterDef."
        return BundleError(plan.cluster, problem, remedy=remedy)
    return None


def _cluster_first(cluster: Manifest) -> tuple[DeletionGroup, ...]:
    """Delete the Cluster first. Providers need its templates, hosts and credentials until then."""
    matcher = ResourceMatcher(api_version=cluster.body["apiVersion"], kind="Cluster")
    rest = (
        PredefinedGroup(type="namespaced-resources"),
        PredefinedGroup(type="cluster-scoped-resources"),
        PredefinedGroup(type="crds"),
    )
    return (
        DeletionGroup(custom_resource_group=CustomGroup(resources=(matcher,))),
        *(DeletionGroup(predefined_resource_group=each) for each in rest),
    )
