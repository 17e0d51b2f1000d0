"""A chart's release, capabilities and crds/, with the real Helm's answers where it can run."""

import asyncio
import base64
import json

import pytest

import flotil
from flotil.manifests import dump_yaml
from flotil.sources.loader import Loader
from flotil.sources.model import RenderTarget
from tests.safety.test_charts import job, only_if
from tests.sources.helm.support import chart, config_map, data_of, render, write
from tests.sources.helm.test_on_cluster import PASSWORD, assert_settled, bundle_of, site
from tests.support import objects as o
from tests.support.harness import actions, failure, unique

long = pytest.mark.long
STATE = 'printf "%d %t %t" .Release.Revision .Release.IsInstall .Release.IsUpgrade'
SHOWN = config_map("{{ .Chart.Name }}", state=STATE, size=".Values.size")
SCHEMA = job("schema-{{ .Release.Revision }}").replace(":1}", ":{{ .Values.size }}}")


def hook(name, events, **data):
    return config_map(f"{name}\n  annotations: {{helm.sh/hook: '{events}'}}", **data)


def source(name="c", **values):
    return {"helm": {"chart": name, "values": values}}


def with_spec(app, **spec):
    return flotil.Bundle.from_path(name=app.name, namespace=app.namespace, spec=spec)


async def data(app, name, key="state"):
    found = await app.kube.get(o.config_map(name))
    return found and found["data"][key]


@pytest.fixture
def helm(app, programs):
    where = ["--kubeconfig", app.kube.sandbox.kubeconfig, "-n", app.namespace]
    return lambda *arguments: programs.run("helm", *arguments, *where)


@pytest.fixture
def apply(app, tmp_path):
    return lambda *sources, **options: flotil.apply(
        bundle_of(app, tmp_path, *sources), app.cluster, **{"wait": False, **options}
    )


@pytest.fixture
def group():
    return f"{unique()}.example.test"


async def test_c47_the_revision_rises_with_the_content(app, tmp_path, apply):
    folder = chart(tmp_path / "c", {"templates/a.yaml": SHOWN, "templates/job.yaml": SCHEMA})
    chart(folder / "charts" / "sub", {"templates/deep/er/a.yaml": SHOWN})
    await apply(source(size=1))
    await assert_settled(app, bundle_of(app, tmp_path, source(size=1)))
    assert await data(app, "c") == "1 true false"

    plan = await flotil.plan(second := bundle_of(app, tmp_path, source(size=2)), app.cluster)
    await apply(source(size=2), expect=plan.digest)
    assert await app.listed() == {"c", "sub", "schema-2"}
    assert [await data(app, name) for name in ("c", "sub")] == ["2 false true"] * 2
    await assert_settled(app, second)


@long
async def test_c47_an_override_or_a_secret_is_a_change_and_drift_is_not(app, tmp_path):
    secret = dump_yaml([o.obj("v1", "Secret", "db", stringData={"key": "{{ .Values.key }}"})])
    folder = chart(tmp_path / "c", {"templates/a.yaml": SHOWN, "templates/b.yaml": secret})
    patch = {"target": {"kind": "ConfigMap"}, "patch": {"data": {"more": "x"}}}

    async def state(key, **spec):
        await flotil.apply(
            with_spec(app, sources=[source(str(folder), key=key)], **spec), app.cluster
        )
        return await data(app, "c")

    assert await state("one") == "1 true false"
    await app.kube.delete(o.secret("db"))
    assert await state("one") == "1 true false"
    assert await state("two") == "2 false true"
    assert await state("two", overrides=[patch]) == "3 false true"
    assert not any(each.digest for each in (await app.stored()).releases.values())
    await app.destroy()
    assert await state("two") == "1 true false"


@long
async def test_c47_a_failed_apply_keeps_its_revision_until_it_is_corrected(app, tmp_path, apply):
    chart(tmp_path / "c", {"templates/a.yaml": SHOWN, "templates/job.yaml": SCHEMA})
    for _ in range(2):
        await failure(apply(source(size=1, fail=True), wait=True))
        assert await data(app, "c") == "1 true false"
    await apply(source(size=1), wait=True)
    assert await data(app, "c") == "2 true false"
    await assert_settled(app, bundle_of(app, tmp_path, source(size=1)))


@long
@pytest.mark.parametrize(("size", "revision"), [(2, 2), (3, 3)])
async def test_c47_an_adopted_release_carries_on(app, tmp_path, helm, apply, size, revision):
    files = {"templates/a.yaml": SHOWN, "templates/job.yaml": SCHEMA}
    folder = chart(tmp_path / "c", files)
    helm("install", app.name, folder, "--set=size=1")
    helm("upgrade", app.name, folder, "--set=size=2")
    assert await data(app, "c") == "2 false true"
    await apply(source(size=size), adopt=True)
    assert await data(app, "c") == f"{revision} false true"
    await assert_settled(app, bundle_of(app, tmp_path, source(size=size)))


@long
@pytest.mark.parametrize("applies", [1, 2])
async def test_c47_what_the_last_release_applied_stays(app, tmp_path, apply, old_flotil, applies):
    files = {
        "templates/a.yaml": SHOWN,
        "templates/job.yaml": SCHEMA,
        "templates/secret.yaml": PASSWORD.replace("GUARD", ".Release.IsUpgrade"),
        "templates/hook.yaml": hook("both", "pre-install,pre-upgrade", state=STATE),
    }
    chart(tmp_path / "c", files)
    bundle = bundle_of(app, tmp_path, source(size=1))

    def apply_with_the_last_release():
        with old_flotil(
            "apply", "-b", tmp_path / "bundle.yaml", "--kubeconfig", app.kube.sandbox.kubeconfig
        ) as process:
            printed = process.stdout.read()
            assert process.wait() == 0, printed

    for _ in range(applies):
        await asyncio.to_thread(apply_with_the_last_release)
    async with app.kube.audit() as requests:
        await flotil.apply(bundle, app.cluster)
    # A run that writes the inventory asks who its user is, for the history.
    allowed = app.id.inventory, "selfsubjectreviews"
    assert [each for each in requests.writes if not any(name in each for name in allowed)] == []
    await apply(source(size=2))
    assert [await data(app, name) for name in ("c", "both")] == ["2 false true"] * 2


@long
async def test_templates_and_hooks_agree_for_each_release(app, tmp_path, apply):
    for name in "ab":
        files = {
            "templates/a.yaml": SHOWN,
            "templates/in.yaml": hook(f"{name}-in", "post-install", state=STATE),
            "templates/up.yaml": only_if(
                ".Release.IsUpgrade", hook(f"{name}-up", "pre-upgrade", state=STATE)
            ),
        }
        chart(tmp_path / name, files)

    async def states():
        return [await data(app, name) for name in ("a-in", "a-up", "b-in", "b-up")]

    await app.kube.create(o.config_map("a"))  # What is made by hand is no release.
    await apply(source("a"), adopt=True)
    await assert_settled(app, bundle_of(app, tmp_path, source("a")))
    await apply(source("a"), source("b"))
    assert await states() == ["1 true false", None, "1 true false", None]
    await apply(source("a"), source("b", size=2))
    assert await states() == ["1 true false", None, "1 true false", "2 false true"]


@long
async def test_a_release_is_forgotten_only_once_it_is_pruned(app, tmp_path, apply):
    chart(tmp_path / "c", {"templates/a.yaml": SHOWN, "templates/data.yaml": o.claim("data")})
    chart(tmp_path / "other", {"templates/a.yaml": job("a{{ .Values.fail }}")})
    for size in (1, 2):
        await apply(source(size=size))
    await failure(apply(source("other", fail=True), wait=True))
    await apply(source(size=2))
    assert await data(app, "c") == "2 false true"
    await apply(source("other"))
    assert await app.kube.is_there(o.claim("data"))
    await apply(source(size=2))
    assert await data(app, "c") == "1 true false"


@long
async def test_the_checksum_of_a_guarded_password_is_final_at_once(app, tmp_path, apply):
    checksum = 'include (print .Template.BasePath "/secret.yaml") . | sha256sum'
    files = {
        "templates/secret.yaml": PASSWORD.replace("GUARD", "$old") + "  user: YWRtaW4=",
        "templates/a.yaml": config_map("a", checksum=checksum, note='"the admin-user"'),
    }
    chart(tmp_path / "c", files)
    bundle = bundle_of(app, tmp_path, source())
    await apply(source(), expect=(await flotil.plan(bundle, app.cluster)).digest)
    await assert_settled(app, bundle)


@long
async def test_an_upgrade_that_needs_deleted_objects_gives_way(app, tmp_path, apply):
    template = PASSWORD.replace("GUARD", ".Release.IsUpgrade") + "  more: {{ .Values.x | b64enc }}"
    chart(tmp_path / "c", {"templates/secret.yaml": template})
    made = []
    for text in ("a", "a", "b"):
        await apply(source(x=text))
        made.append((await app.kube.get(o.secret(app.name)))["data"]["password"])
    assert len(set(made)) == 1
    await app.kube.delete(o.secret(app.name))
    await apply(source(x="b"))
    assert await app.kube.is_there(o.secret(app.name))


async def test_c46_crds_are_installed_once_and_existing_ones_stay(app, tmp_path, apply, group):
    new, there = o.crd(group), o.crd(group, "Gadget")
    app.kube.clean_up_later(new)
    await app.kube.create(there)
    before = await app.kube.uid(there)
    needs = [{"name": "sub", "version": "1.0.0", "alias": alias} for alias in "ab"]
    folder = chart(
        tmp_path / "c",
        {"crds/there.yaml": o.with_meta(there, labels={"a": "b"})},
        dependencies=needs,
    )
    chart(folder / "charts" / "sub", {"crds/new.yaml": new, "templates/a.yaml": SHOWN})
    await apply(source())
    assert await app.listed() == {"a", "b", f"widgets.{group}"}
    live = (await app.kube.get(there))["metadata"]
    assert (live["uid"], live.get("labels")) == (before, None)
    await assert_settled(app, bundle_of(app, tmp_path, source()))


@long
async def test_c46_a_hook_may_be_named_like_an_ordinary_object(app, tmp_path, apply):
    files = {
        "templates/a.yaml": SHOWN,
        "templates/early.yaml": hook("c", "pre-install,pre-upgrade", state="1", only="1"),
        "templates/late.yaml": hook("c", "post-install,post-delete", state="2"),
        "templates/job.yaml": job("j"),
        "templates/job-hook.yaml": job("j", "helm.sh/hook: 'pre-install,pre-upgrade'"),
        "templates/b.yaml": config_map("b", size=".Values.other"),
    }
    chart(tmp_path / "c", {**files, "templates/a.yaml": config_map("c", state="3")})
    for other in (1, 2):
        async with app.kube.audit() as requests:
            await apply(source(other=other))
        assert "delete configmaps/c" not in requests.writes
        assert requests.writes.count("patch configmaps/c") >= 2
        live = await app.kube.get(o.config_map("c"))
        assert live["data"] == {"state": "3"}
        for each in (live, await app.kube.get(o.job("j"))):
            assert "helm.sh/hook" not in each["metadata"]["annotations"]
        assert not any(entry.hook for entry in (await app.stored()).entries.values())
        await assert_settled(app, bundle_of(app, tmp_path, source(other=other)))
    await app.destroy()
    assert await app.kube.is_gone(o.config_map("c"))


async def test_c48_a_template_that_no_scan_finds_gets_true_inputs(app, tmp_path):
    hidden = base64.b64encode(b"{{ .Capabilities.KubeVersion.Version }}").decode()
    shown = config_map("a", md='tpl (.Files.Get "a.md") .', version=f'tpl (b64dec "{hidden}") .')
    chart(tmp_path / "c", {"templates/a.yaml": shown, "a.md": "{{ .Release.Namespace }}"})
    version = (await app.kube.client.request("GET", "/version"))["gitVersion"]
    found = data_of(await render(tmp_path, {"chart": "c"}, **site(app)))
    assert found["a"] == {"md": app.namespace, "version": version}


async def test_c49_the_api_versions_are_helms(app, tmp_path, helm):
    folder = chart(
        tmp_path / "c",
        {"templates/a.yaml": config_map("a", all="toJson .Capabilities.APIVersions")},
    )
    helm("install", "theirs", folder)
    ours = data_of(await render(tmp_path, {"chart": "c"}, **site(app)))["a"]["all"]
    # Other tests add and remove CRDs meanwhile.
    found = [
        {
            api
            for api in json.loads(text)
            if "." not in api or (".k8s.io/" in api and "x-k8s" not in api)
        }
        for text in (ours, await data(app, "a", "all"))
    ]
    assert found[0] == found[1] >= {"apps/v1/Scale", "v1/Eviction"}


@pytest.mark.parametrize("on_cluster", [False, True])
async def test_c49_the_crds_of_other_sources_are_served(app, tmp_path, group, on_cluster):
    kinds = ("Plain", "Charted", "Later", "Skipped")
    asked = {kind: f'.Capabilities.APIVersions.Has "{group}/v1/{kind}"' for kind in kinds}
    chart(
        tmp_path / "c",
        {"templates/a.yaml": config_map("a", **asked), "crds/a.yaml": o.crd(group, "Skipped")},
    )
    chart(tmp_path / "first", {"templates/crd.yaml": o.crd(group, "Charted")})
    write(tmp_path, {f"{kind}.yaml": o.crd(group, kind) for kind in ("Plain", "Later")})
    skipping = {"helm": {"chart": "c", "skipCRDs": True}}
    sources = {"path": "Plain.yaml"}, source("first"), skipping, {"path": "Later.yaml"}
    bundle = bundle_of(app, tmp_path, *sources)
    async with Loader() as loader:
        target = RenderTarget(bundle="app", **site(app) if on_cluster else {"namespace": None})
        bodies = [each.body for each in (await loader.load(bundle._sources, target)).manifests]
    assert len(bodies) == 4
    assert bodies[2]["data"] == {kind: str(kind != "Skipped").lower() for kind in kinds}


@long
async def test_a_release_may_have_a_namespace_of_its_own(app, tmp_path, apply):
    app.kube.clean_up_later(namespace := o.namespace(name := f"{app.namespace}-own"))
    chart(tmp_path / "c", {"templates/a.yaml": config_map("a", of=".Release.Namespace")})
    elsewhere = {"helm": {"chart": "c", "namespace": name}}
    await apply(elsewhere, create_namespace=True)
    placed = o.obj("v1", "ConfigMap", "a", name)
    assert (await app.kube.get(placed))["data"] == {"of": name}
    assert set(actions(await apply(elsewhere, create_namespace=True)).values()) == {"unchanged"}
    await app.destroy()
    assert (await app.kube.is_gone(placed), await app.kube.is_there(namespace)) == (True, True)
