"""Existing objects are adopted, moved between bundles and released, and never recreated."""

import pytest

import flotil
from flotil import Action, events
from tests.support import objects as o
from tests.support.harness import actions, codes, failure, unique, when

SETTINGS = o.config_map("settings", a="1")


def labelled(manifest, **labels):
    return o.with_meta(manifest, labels=labels)


@pytest.mark.long
async def test_a_label_that_leaves_the_manifest_leaves_an_adopted_object(app, kube):
    kube.kubectl("apply", "-f", "-", stdin=labelled(SETTINGS, one="1", two="2"))
    uid = await kube.uid(SETTINGS)

    result = await app.apply(labelled(SETTINGS, one="1", two="2"), adopt=True)
    assert (result.stats.adopted, "kubectl apply" in result.warnings[0]) == (1, True)
    await app.assert_settled(labelled(SETTINGS, one="1", two="2"))

    await app.apply(labelled(SETTINGS, one="1"))
    meta = (await kube.get(SETTINGS))["metadata"]
    assert ("one" in meta["labels"], "two" in meta["labels"], meta["uid"]) == (True, False, uid)
    assert list(meta["annotations"]) == [app.id.key]


@pytest.mark.parametrize(
    ("arguments", "meta", "warning"),
    [
        (["apply"], {}, "kubectl apply"),
        (["apply", "--server-side"], {}, "kubectl apply"),
        (["create"], {}, None),
        (
            ["create", "--field-manager=helm"],
            {
                "annotations": {
                    "meta.helm.sh/release-name": "r",
                }
            },
            "helm uninstall",
        ),
        (
            ["apply", "--server-side", "--field-manager=kustomize-controller"],
            {"labels": {"kustomize.toolkit.fluxcd.io/name": "apps"}},
            "Flux Kustomization apps",
        ),
        (
            ["apply", "--field-manager=argocd-controller"],
            {"annotations": {"argocd.argoproj.io/tracking-id": "site:apps/Deployment:n/web"}},
            "Argo CD application site",
        ),
        (["apply", "--server-side", "--field-manager=argocd-controller"], {}, "Argo CD"),
    ],
    ids=["kubectl", "kubectl-ssa", "create", "helm", "flux", "argo", "argo-by-label"],
)
async def test_adoption_drops_the_old_tools_fields_as_previewed(
    app, kube, arguments, meta, warning
):
    if warning == "helm uninstall":  # Only a release that still exists is warned of.
        where = {"meta.helm.sh/release-namespace": app.namespace}
        meta = {"annotations": meta["annotations"] | where}
        await kube.create(o.with_meta(o.secret("release"), labels={"owner": "helm", "name": "r"}))
    old = o.with_meta(o.deployment("web", hostname="old"), **meta)
    old["spec"]["template"]["spec"]["containers"][0]["env"] = [{"name": "GONE", "value": "1"}]
    kube.kubectl(*arguments, "-f", "-", stdin=old)
    kube.kubectl("annotate", "deployment/web", "by=hand")
    web, uid = o.deployment("web"), await kube.uid(old)
    assert codes(await failure(app.apply(web))) == ["ownership-conflict"]

    plan = await app.plan(web, adopt=True)
    (change,) = plan.select(Action.ADOPT)
    assert {(f.op, f.path) for f in change.fields if f.path.startswith("spec")} == {
        ("remove", "spec.template.spec.hostname"),
        ("remove", "spec.template.spec.containers[name=app].env"),
    }
    assert warning in plan.warnings[0] if warning else not plan.warnings

    await app.apply(web, adopt=True)
    live = await kube.get(web)
    pod = live["spec"]["template"]["spec"]
    assert ("hostname" in pod, "env" in pod["containers"][0]) == (False, False)
    assert (live["metadata"]["uid"], live["metadata"]["annotations"]["by"]) == (uid, "hand")
    await app.assert_settled(web)

    explained = await flotil.explain("deploy/web", app.cluster, namespace=app.namespace)
    assert ([owner.adopted for owner in explained.owners], explained.other_owners) == ([True], ())
    await app.destroy()
    assert await kube.is_gone(web)


async def test_a_field_that_an_unknown_writer_set_goes_once_it_is_declared_and_dropped(app, kube):
    await kube.create(o.config_map("settings", a="1", b="2", theirs="3"))
    await app.apply(o.config_map("settings", a="1", b="2"), adopt=True)
    await app.apply(SETTINGS)
    assert (await kube.get(SETTINGS))["data"] == {"a": "1", "theirs": "3"}


async def test_adoption_accepts_a_change_that_clashes_with_the_old_fields(app, kube):
    def web(**variable):
        manifest = o.deployment("web")
        manifest["spec"]["template"]["spec"]["containers"][0]["env"] = [{"name": "A", **variable}]
        return manifest

    kube.kubectl("apply", "-f", "-", stdin=web(value="1"))
    changed = web(valueFrom={"fieldRef": {"fieldPath": "metadata.name"}})
    assert not (await app.plan(changed, adopt=True)).errors
    await app.apply(changed, adopt=True)
    await app.assert_settled(changed)


async def test_adoption_keeps_replicas_that_an_autoscaler_is_to_control(app, kube):
    kube.kubectl("apply", "-f", "-", stdin=o.deployment("web", 3))
    manifests = o.deployment("web", None), o.autoscaler("web")
    assert not (await app.plan(*manifests, adopt=True)).select(Action.ADOPT)[0].fields
    await app.apply(*manifests, adopt=True)
    assert (await kube.get(manifests[0]))["spec"]["replicas"] == 3


async def test_adopting_a_secret_prints_no_value_and_drops_its_last_applied_copy(app, kube):
    kube.kubectl("apply", "-f", "-", stdin=o.secret("login", password="old-hunter2"))
    login = o.secret("login", password="new-swordfish")
    said = repr(await app.plan(login, adopt=True)) + repr(await app.apply(login, adopt=True))
    assert "hunter2" not in said + repr((await kube.get(login))["metadata"])
    assert "swordfish" not in said


async def test_an_adopted_namespace_that_had_no_owner_is_still_never_deleted(app, kube):
    await app.apply(o.namespace(app.namespace), adopt=True)
    await app.destroy(delete_data=True)
    assert await kube.is_there(o.namespace(app.namespace))


async def test_taking_from_another_bundle_is_a_separate_choice(app, kube):
    blog, other = app.another("blog"), o.config_map("other")
    await app.apply(o.config_map("settings", a="1", b="2"), other)
    uid = await kube.uid(SETTINGS)
    refused = await failure(blog.apply(SETTINGS, adopt=True, adopt_from=["someone-else"]))
    assert f"--adopt-from {app.namespace}/shop" in refused.errors[0].remedy

    assert (await blog.apply(SETTINGS, adopt_from=["shop"])).stats.adopted == 1
    await blog.assert_settled(SETTINGS)
    assert codes(await failure(app.apply(SETTINGS, other))) == ["ownership-conflict"]
    await app.destroy()

    live = await kube.get(SETTINGS)
    assert (live["metadata"]["uid"], live["data"]) == (uid, {"a": "1"})
    assert not app.id.has_owner_label(live["metadata"])


async def test_an_object_taken_after_the_plan_is_not_taken_back(app, kube):
    await app.apply(SETTINGS)
    blog = app.another("blog").id

    def take():
        kube.kubectl("label", "configmap/settings", f"{blog.key}=true", f"{app.id.key}-")

    result = await failure(
        app.apply(o.config_map("settings", a="2"), on_event=when(events.Planned, take))
    )
    assert codes(result) == ["ownership-conflict"]
    assert (await kube.get(SETTINGS))["data"] == {"a": "1"}


@pytest.mark.long
async def test_release_keeps_every_field_and_adopting_again_drops_what_is_not_declared(app, kube):
    manifests = o.config_map("settings", a="1", b="2"), o.deployment("web"), o.claim("data")
    await app.apply(*manifests)
    before = [await kube.get(manifest) for manifest in manifests]
    pods = kube.kubectl("get", "pods", "-o", "name")

    assert (await app.release()).stats.released == 3
    assert await kube.is_gone(app.inventory)
    for manifest, old in zip(manifests, before, strict=True):
        live = await kube.get(manifest)
        assert (live.get("spec"), live.get("data")) == (old.get("spec"), old.get("data"))
        assert "flotil" not in repr(live["metadata"])

    await app.apply(SETTINGS, *manifests[1:], adopt=True)
    assert (await kube.get(SETTINGS))["data"] == {"a": "1"}
    assert kube.kubectl("get", "pods", "-o", "name") == pods
    await app.assert_settled(SETTINGS, *manifests[1:])


async def test_part_of_a_bundle_can_be_released(app, kube):
    await app.apply(SETTINGS, o.config_map("other"), o.secret("settings", k="v"))
    with pytest.raises(flotil.InputError, match="cm/typo"):
        await app.release(objects=["cm/typo"])
    assert (await app.release(objects=[])).objects == ()

    assert (await app.release(objects=["cm/settings"])).stats.released == 1
    assert {item.drift for item in (await app.status()).values()} == {flotil.Drift.IN_SYNC}
    assert (await app.destroy()).stats.deleted == 2
    assert await kube.is_there(SETTINGS)


@pytest.mark.long
@pytest.mark.parametrize("verb", ["annotate", "label"])
async def test_a_live_object_can_opt_out_and_in_again(app, kube, verb):
    await app.apply(SETTINGS)
    kube.kubectl(verb, "configmap/settings", "flotil.dev/managed=false")
    changed = o.config_map("settings", a="2")
    await app.assert_settled(changed)
    assert actions(await app.apply(changed)) == {"settings": "skip"}

    kube.kubectl(verb, "configmap/settings", "flotil.dev/managed-")
    assert (await app.apply(changed)).stats.updated == 1

    kube.kubectl(verb, "configmap/settings", "flotil.dev/managed=false")
    await app.destroy()
    assert actions(await app.apply(SETTINGS, adopt=True)) == {"settings": "skip"}
    assert (await kube.get(SETTINGS))["data"] == {"a": "2"}


async def test_no_more_is_destroyed_than_was_confirmed(app, kube):
    await app.apply(SETTINGS)
    plan = await flotil.plan_destroy(app.name, app.cluster, namespace=app.namespace)
    await app.apply(SETTINGS, o.config_map("newer"))
    assert codes(await failure(app.destroy(confirmed=plan))) == ["plan-changed"]
    assert await kube.is_there(SETTINGS)


async def test_explain_describes_objects_that_no_bundle_owns(app, kube):
    await kube.create(o.annotated(SETTINGS, {"meta.helm.sh/release-name": "cache"}))
    found = await flotil.explain(f"ConfigMap/{app.namespace}/settings", app.cluster)
    assert (found.owners, found.other_owners) == ((), ("Helm release cache",))
    assert found.managers == ("other",)
    with pytest.raises(flotil.ObjectNotFoundError):
        await flotil.explain(f"clusterroles/{unique()}", app.cluster)
    with pytest.raises(flotil.InputError):
        await flotil.explain("settings", app.cluster)
