"""Adoption warns of a tool only while it is there, and its objects get a pointer to `import`."""

import pytest

from flotil.engine.ownership import other_tools
from flotil.errors import InputError
from tests.support import objects as o
from tests.support.harness import eventually, unique

pytestmark = pytest.mark.long


async def warnings_of(app, manifest):
    return " ".join((await app.plan(manifest, adopt=True)).warnings)


async def test_a_helm_release_is_warned_of_only_while_its_record_exists(app, kube):
    marks = {"meta.helm.sh/release-name": "old", "meta.helm.sh/release-namespace": kube.namespace}
    await kube.create(o.annotated(manifest := o.config_map("web"), marks))
    assert await warnings_of(app, manifest) == ""
    await kube.create(o.with_meta(o.secret("record"), labels={"owner": "helm", "name": "old"}))
    assert "Helm release old still lists" in await warnings_of(app, manifest)


async def test_a_kustomization_is_warned_of_only_while_it_would_act(app, kube, group, monkeypatch):
    # The real CRD would change what other tests find on this cluster.
    monkeypatch.setitem(other_tools._OWNER_KINDS, "Flux Kustomization", (group, "Widget"))
    marks = {"name": "old", "namespace": kube.namespace}
    labels = {f"kustomize.toolkit.fluxcd.io/{key}": value for key, value in marks.items()}
    await kube.create(o.with_meta(manifest := o.config_map("web"), labels=labels))
    assert "old is not on this cluster" in await warnings_of(app, manifest)
    kube.clean_up_later(o.crd(group))
    await kube.create(o.crd(group))
    await kube.create(owner := o.widget(group, "old", suspend=False))

    async def is_warned():
        return "old will take back" in await warnings_of(app, manifest)

    await eventually(is_warned)
    await kube.patch(owner, {"spec": {"suspend": True}})
    assert "old is suspended" in await warnings_of(app, manifest)
    await kube.delete(owner)
    assert await warnings_of(app, manifest) == ""


async def test_an_object_of_flux_that_the_cluster_does_not_serve_suggests_import(app):
    with pytest.raises(InputError, match="has no kind HelmRelease") as raised:
        await app.plan(o.obj(f"{unique()}.toolkit.fluxcd.io/v2", "HelmRelease", "web"))
    assert "`flotil import flux PATH --out DIR`" in raised.value.remedy
    assert "import argocd" in other_tools.import_remedy("argoproj.io", "Application").cli
    assert other_tools.import_remedy("argoproj.io", "Rollout") is None
