"""Drift is repaired, what others rightly set is left alone, and an unchanged run writes nothing."""

import base64
import copy
import json

import pytest
import yaml

import flotil
from flotil import Action, Drift, FieldChange, Health, events
from tests.support import objects as o
from tests.support.harness import codes, eventually, failure, unique, when

REPLACE = {"flotil.dev/replace": "true"}
IMAGE = "spec.template.spec.containers[name=app].image"


def set_image(kube, image):
    kube.kubectl("set", "image", "deployment/web", f"app={image}")


async def scale(kube, manifest, replicas):
    patch = {"spec": {"replicas": replicas}}
    await kube.patch(manifest, patch, manager="kube-controller-manager", subresource="scale")


async def test_an_unchanged_run_reads_one_list_a_kind_and_makes_no_dry_run(app, kube):
    secrets = [o.secret(f"s-{index}", k="v") for index in range(20)]
    manifests = [*o.config_maps(40), o.deployment("a"), o.deployment("b"), *secrets]
    await app.apply(*manifests)
    async with kube.audit() as requests:
        await app.apply(*manifests, wait=False)
    assert requests.writes == requests.dry_runs == []
    assert len(requests.all) <= 8


async def test_the_preview_shows_fields_as_the_server_would_store_them(app):
    await app.apply(o.deployment("web"))
    changed = o.deployment("web", image="example.test/app:2")
    changed["spec"]["template"]["spec"]["containers"][0]["resources"] = {"limits": {"cpu": 0.5}}

    (change,) = (await app.plan(changed)).changes
    assert change.fields == (
        FieldChange("change", IMAGE, "example.test/app:1", "example.test/app:2"),
        FieldChange("add", IMAGE.replace("image", "resources.limits"), None, {"cpu": "500m"}),
    )
    await app.apply(changed)
    await app.assert_settled(changed)


@pytest.mark.parametrize(
    "edit",
    [
        ("patch", "configmap/settings", "-p", '{"data":{"key":"edited"}}'),
        ("patch", "configmap/settings", "-p", '{"data":{"key":null}}'),
        ("patch", "secret/login", "-p", '{"stringData":{"password":"edited"}}'),
        ("label", "deployment/web", "tier=edited", "--overwrite"),
        ("label", "deployment/web", "tier-"),
        ("scale", "deployment/web", "--replicas=2"),
        ("set", "image", "deployment/web", "app=example.test/edited"),
        ("delete", "configmap/settings"),
    ],
    ids=" ".join,
)
async def test_drift_is_reported_and_repaired(app, kube, edit):
    web = o.with_meta(o.deployment("web"), labels={"tier": "front"})
    manifests = o.config_map("settings"), o.secret("login", password="declared"), web
    await app.apply(*manifests)
    kube.kubectl(*edit)

    for status in (await app.status(), await app.status(*manifests)):
        assert sum(item.drift is not Drift.IN_SYNC for item in status.values()) == 1
    assert (await app.apply(*manifests)).stats.unchanged == 2
    await app.assert_settled(*manifests)
    assert {item.drift for item in (await app.status()).values()} == {Drift.IN_SYNC}


async def test_a_reordered_list_is_drift(app, kube):
    web = o.deployment("web")
    env = [{"name": "A", "value": "1"}, {"name": "B", "value": "$(A)"}]
    web["spec"]["template"]["spec"]["containers"][0]["env"] = env
    await app.apply(web)
    path = "/spec/template/spec/containers/0/env"
    await kube.patch(web, [{"op": "replace", "path": path, "value": env[::-1]}])
    assert (await app.apply(web)).stats.updated == 1


async def test_what_others_add_is_no_drift_and_what_we_drop_goes(app, kube):
    await app.apply(o.config_map("settings", a="1", b="2"), o.secret("login", a="1", b="2"))
    manifests = o.config_map("settings", a="1"), o.secret("login", a="1")
    await kube.patch(manifests[0], {"data": {"theirs": "3"}})

    await app.apply(*manifests)
    assert [set((await kube.get(m))["data"]) for m in manifests] == [{"a", "theirs"}, {"a"}]
    await kube.patch(manifests[0], {"data": {"theirs": "4"}})
    await app.assert_settled(*manifests)


async def test_owner_labels_that_kubectl_replace_removed_are_restored(app, kube):
    settings = o.config_map("settings")
    await app.apply(settings)
    kube.kubectl("replace", "-f", "-", stdin=settings)
    assert not (await app.plan(settings)).has_changes

    await app.apply(settings)
    await app.destroy()
    assert await kube.is_gone(settings)


async def test_an_update_does_not_bring_back_what_was_deleted_after_the_plan(app, kube):
    await app.apply(o.config_map("settings"))
    delete = when(events.Planned, lambda: kube.kubectl("delete", "configmap/settings"))
    result = await failure(app.apply(o.config_map("settings", key="new"), on_event=delete))
    assert result.errors[0].retryable
    assert await kube.is_gone(o.config_map("settings"))


async def test_moving_a_manifest_or_exporting_it_again_is_no_change(app, kube, tmp_path):
    def bundle(name, manifest):
        (tmp_path / name).write_text(yaml.safe_dump(manifest))
        return flotil.Bundle.from_path(tmp_path / name, name=app.name, namespace=app.namespace)

    settings = o.config_map("settings")
    await flotil.apply(bundle("one.yaml", settings), app.cluster)
    exported = await kube.get(settings)
    async with kube.audit() as requests:
        await flotil.apply(bundle("two.yaml", settings), app.cluster)
        await flotil.apply(bundle("three.yaml", exported), app.cluster)
    assert requests.writes == []


async def test_a_large_crd_applies_and_then_is_left_alone(app, group):
    fields = {f"f{n}": {"type": "string", "description": "d" * 500} for n in range(1000)}
    crd = o.crd(group, properties=fields)
    assert len(json.dumps(crd)) > 500_000
    await app.apply(crd)
    await app.assert_settled(crd)


@pytest.mark.parametrize("whose", ["ours", "theirs"])
async def test_replicas_under_an_autoscaler_stay_while_the_image_is_restored(app, kube, whose):
    web = o.deployment("web", replicas=1)
    manifests = [web, o.autoscaler("web")] if whose == "ours" else [web]
    await app.apply(*manifests)
    if whose == "theirs":
        await kube.create(o.autoscaler("web"))
    await scale(kube, web, 4)
    await app.assert_settled(*manifests)
    assert (await app.status())["web"].drift is Drift.IN_SYNC

    set_image(kube, "example.test/edited")
    await app.apply(*manifests)
    spec = (await kube.get(web))["spec"]
    assert (spec["replicas"], spec["template"]["spec"]["containers"][0]["image"]) == (
        4,
        "example.test/app:1",
    )

    if whose == "theirs":
        await kube.delete(o.autoscaler("web"))
    await app.apply(web)
    assert (await kube.get(web))["spec"]["replicas"] == 1


async def test_handing_replicas_to_a_new_autoscaler_does_not_scale_down(app, kube):
    await app.apply(o.deployment("web", replicas=3))
    manifests = o.deployment("web", replicas=None, image="example.test/app:2"), o.autoscaler("web")
    await app.apply(*manifests)
    assert (await kube.get(manifests[0]))["spec"]["replicas"] == 3
    await app.assert_settled(*manifests)


@pytest.mark.parametrize("placeholder", ["", "Cg==", None])
async def test_an_injected_ca_bundle_is_no_drift_and_survives(app, kube, admission, placeholder):
    hook = o.webhook(unique(), app.namespace, admission.client_config | {"caBundle": placeholder})
    injected = admission.client_config["caBundle"]
    await app.apply(hook)
    await kube.patch(
        hook, [{"op": "add", "path": "/webhooks/0/clientConfig/caBundle", "value": injected}]
    )
    await app.assert_settled(hook)

    hook["webhooks"][0]["timeoutSeconds"] = 3
    await app.apply(hook)
    assert (await kube.get(hook))["webhooks"][0]["clientConfig"]["caBundle"] == injected


@pytest.mark.parametrize(
    ("annotation", "value", "is_sent"),
    [
        ("cert-manager.io/inject-ca-from", "none", True),
        ("cert-manager.io/inject-ca-from", "shop/serving", False),
        ("service.beta.openshift.io/inject-cabundle", "false", True),
        ("service.beta.openshift.io/inject-cabundle", "true", False),
    ],
)
async def test_a_declared_ca_bundle_is_sent_unless_an_injector_is_on(
    app, kube, admission, annotation, value, is_sent
):
    hook = o.webhook(unique(), app.namespace, admission.client_config)
    await app.apply(o.annotated(hook, {annotation: value}))
    assert ("caBundle" in (await kube.get(hook))["webhooks"][0]["clientConfig"]) == is_sent


async def test_the_rules_of_an_aggregated_role_are_never_emptied(app, kube):
    label = {unique(): "true"}
    part = o.with_meta(o.role(unique(), ("", "pods", "get"), kind="ClusterRole"), labels=label)
    whole = o.role(unique(), kind="ClusterRole")
    whole["aggregationRule"] = {"clusterRoleSelectors": [{"matchLabels": label}]}
    await app.apply(part, whole)

    async def filled():
        return (await kube.get(whole))["rules"]

    await eventually(filled)
    await app.assert_settled(part, whole)

    stream = kube.client.watch(
        (await kube.address(whole))[0], fields=f"metadata.name={whole['metadata']['name']}"
    )
    await anext(stream)
    await app.apply(part, o.with_meta(whole, labels={"new": "label"}))
    written = (await anext(stream)).object
    await stream.aclose()
    assert (written["metadata"]["labels"]["new"], written["rules"]) == ("label", part["rules"])


@pytest.mark.parametrize("wait", [True, False])
async def test_an_expired_job_runs_again_only_when_it_changes(app, kube, wait):
    once = o.job("once", ttl=0)
    await app.apply(once, wait=wait)
    await eventually(lambda: kube.is_gone(once))
    await app.assert_settled(once)
    status = (await app.status())["once"]
    assert (status.health, status.drift) == (Health.CURRENT, Drift.IN_SYNC)

    assert (await app.apply(o.job("once", ttl=0, image="example.test/app:2"))).stats.created == 1


async def test_a_job_that_failed_and_expired_is_a_failure_and_runs_again(app, kube):
    doomed = o.job("doomed", ttl=0, simulate="fail")
    assert codes(await failure(app.apply(doomed))) == ["wait"]
    await eventually(lambda: kube.is_gone(doomed))
    assert (await app.status())["doomed"].health is Health.FAILED
    assert (await app.plan(doomed)).select(Action.CREATE)


@pytest.mark.parametrize(
    "path",
    [
        "/spec/template/spec/containers/0/image",
        '{.spec.template.spec.containers[?(@.name=="app")].image}',
        "spec.template.spec.containers[*].image",
    ],
)
async def test_an_ignored_path_keeps_its_live_value_through_updates(app, kube, path):
    def web(replicas):
        return o.annotated(o.deployment("web", replicas), {"flotil.dev/ignore-paths": path})

    await app.apply(web(1))
    set_image(kube, "example.test/edited")
    await app.assert_settled(web(1))

    await app.apply(web(2))
    spec = (await kube.get(web(2)))["spec"]
    assert (spec["replicas"], spec["template"]["spec"]["containers"][0]["image"]) == (
        2,
        "example.test/edited",
    )


def relabelled(manifest):
    manifest = copy.deepcopy(manifest)
    manifest["spec"]["selector"]["matchLabels"]["v"] = "2"
    manifest["spec"]["template"]["metadata"]["labels"]["v"] = "2"
    return manifest


@pytest.mark.parametrize(
    ("before", "after", "field"),
    [
        (o.job("x"), o.job("x", image="example.test/app:2"), IMAGE),
        (o.deployment("x"), relabelled(o.deployment("x")), "spec.selector"),
        (o.stateful_set("x"), relabelled(o.stateful_set("x")), "spec.selector"),
        (o.service("x"), o.service("x", clusterIP="None"), "spec.clusterIP"),
        (
            o.config_map("x") | {"immutable": True},
            o.config_map("x", key="new") | {"immutable": True},
            "data.key",
        ),
        (o.secret("x", k="v"), o.secret("x", k="v") | {"type": "example.test/t"}, "type"),
    ],
    ids=lambda value: value["kind"] if isinstance(value, dict) else "",
)
async def test_an_immutable_field_is_named_and_replacing_is_opt_in(app, kube, before, after, field):
    await app.apply(before)
    uid = await kube.uid(before)

    async with kube.audit() as requests:
        (error,) = (await failure(app.apply(after))).errors
    assert (error.code, requests.object_writes) == ("immutable-field", [])
    assert [each.code for each in (await app.history())[0].errors] == ["immutable-field"]
    assert field in error.detail
    assert len(error.detail) < 250

    after = o.annotated(after, REPLACE)
    assert (await app.plan(after)).select(Action.REPLACE)
    assert (await app.apply(after)).stats.replaced == 1
    assert await kube.uid(after) != uid
    await app.assert_settled(after)


@pytest.mark.parametrize(
    "spec",
    [
        {"ports": []},
        {"clusterIP": "None", "ports": [{"port": 0}]},
        {"clusterIP": "None", "ports": [{"port": 80, "name": "field is immutable"}]},
        {"clusterIP": "203.0.113.9"},
    ],
    ids=str,
)
async def test_an_invalid_manifest_never_replaces_the_live_object(app, kube, spec):
    await app.apply(o.annotated(o.service("web"), REPLACE))
    uid = await kube.uid(o.service("web"))
    await failure(app.apply(o.annotated(o.service("web", **spec), REPLACE)))
    assert await kube.uid(o.service("web")) == uid


async def test_a_claim_is_not_replaced_without_delete_data(app, kube):
    await app.apply(o.claim("data"))
    changed = o.annotated(o.claim("data", accessModes=["ReadWriteMany"]), REPLACE)
    assert "--delete-data" in str((await failure(app.apply(changed))).errors[0])
    assert await kube.is_there(changed)
    assert (await app.apply(changed, delete_data=True)).stats.replaced == 1


async def test_labels_and_the_default_namespace_are_injected(app, kube):
    role, script = o.role(unique(), kind="ClusterRole"), o.config_map("script", run="cd ${HOME}")
    bundle = flotil.Bundle.from_objects(
        [role, script], name="shop", namespace=app.namespace, labels={"team": "a"}
    )
    assert [m["metadata"].get("namespace") for m in await flotil.render(bundle)] == [
        None,
        app.namespace,
    ]
    await flotil.apply(bundle, app.cluster)
    assert [(await kube.get(m))["metadata"]["labels"]["team"] for m in (role, script)] == ["a", "a"]
    assert (await kube.get(script))["data"] == {"run": "cd ${HOME}"}


async def test_a_changed_secret_value_is_applied(app, kube):
    await app.apply(o.secret("login", password="first"))
    assert (await app.apply(o.secret("login", password="second"))).stats.updated == 1
    assert base64.b64decode((await kube.get(o.secret("login")))["data"]["password"]) == b"second"


@pytest.mark.parametrize(
    ("before", "key", "strategy"),
    [
        (o.deployment("x"), "strategy", "Recreate"),
        (o.stateful_set("x"), "updateStrategy", "OnDelete"),
    ],
    ids=["Deployment", "StatefulSet"],
)
async def test_a_workload_can_leave_the_default_rolling_strategy(app, kube, before, key, strategy):
    await app.apply(before)
    after = before | {"spec": before["spec"] | {key: {"type": strategy}}}
    plan = await app.plan(after)
    assert (plan.errors, plan.changes[0].fields[0].after) == ((), strategy)
    await app.apply(after)
    assert (await kube.get(after))["spec"][key] == {"type": strategy}
    await app.assert_settled(after)


async def test_of_repeated_variables_the_last_counts_unless_another_expands_them(app, kube):
    def web(*env):
        manifest = o.deployment("web")
        variables = [{"name": name, "value": value} for name, value in env]
        manifest["spec"]["template"]["spec"]["containers"][0]["env"] = variables
        return manifest

    await app.apply(web(("A", "1"), ("A", "2")))
    (container,) = (await kube.get(web()))["spec"]["template"]["spec"]["containers"]
    assert container["env"] == [{"name": "A", "value": "2"}]
    await app.apply(web(("A", "1"), ("B", "$(A)"), ("A", "2")))
    (container,) = (await kube.get(web()))["spec"]["template"]["spec"]["containers"]
    assert [variable["value"] for variable in container["env"]] == ["1", "$(A)", "2"]


async def test_exported_annotations_and_empty_placeholders_cause_no_write(app, kube):
    ports = [
        {"name": "tcp", "port": 53, "nodePort": None},
        {"name": "udp", "port": 53, "protocol": "UDP"},
    ]
    manifests = [
        o.annotated(o.deployment("web"), {"deployment.kubernetes.io/revision": "7"}),
        o.claim("data", volumeName=""),
        o.service("dns", type="NodePort", clusterIP="", ports=ports),
    ]
    await app.apply(*manifests)
    for manifest in manifests:
        await kube.patch(manifest, {"metadata": {"annotations": {"touched": "yes"}}})
    await app.assert_settled(*manifests)
