"""Rendering a bundle for its clusters: variables, overrides and the revision."""

import asyncio
import os
import re
from pathlib import Path

import pytest

from flotil import Bundle, InputError
from flotil.engine import Renderer, revision_of
from flotil.manifests import dump_yaml, manifests_from_objects
from flotil.sandbox import find_program
from flotil.sources.content import DataSource
from flotil.sources.loader import Loader
from flotil.sources.model import LoadResult, RenderTarget
from flotil.sources.session import ClusterRequiredError

MODES = pytest.mark.parametrize("mode", ["values", "text"])
WEB = {
    "apiVersion": "apps/v1",
    "kind": "Deployment",
    "metadata": {"name": "web", "labels": {"tier": "front"}},
    "spec": {"replicas": 1},
}
ROLE = {
    "apiVersion": "rbac.authorization.k8s.io/v1",
    "kind": "ClusterRole",
    "metadata": {"name": "web"},
}


def config(name="c", meta=None, **data):
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": name, **(meta or {})},
        "data": data,
    }


def secret(value):
    meta = {"name": "s", "annotations": {"last-applied": value}}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": meta, "stringData": {"key": value}}


def target(cluster="paris", namespace="shop", **variables):
    return RenderTarget(bundle="shop", namespace=namespace, cluster=cluster, vars=variables)


def bundle_of(*objects, **spec):
    return Bundle.from_text(dump_yaml(objects), name="shop", spec=spec)


async def renders(bundle, *targets):
    async with Loader() as loader:
        renderer = Renderer(bundle, loader)
        await renderer.prepare(list(targets))
        return await asyncio.gather(*map(renderer.render, targets), return_exceptions=True)


async def render(bundle, where=None):
    (result,) = await renders(bundle, where or target())
    if isinstance(result, Exception):
        raise result
    return result


def bodies(rendered):
    return [manifest.body for manifest in rendered.manifests]


async def test_nothing_is_substituted_by_default_and_a_label_stays_a_string():
    label, script = config(meta={"labels": {"n": "${N}"}}), config("script", run="cd ${HOME}")

    off = await render(bundle_of(label, script), target(OTHER="123"))
    assert (bodies(off), off.warnings) == ([label, script], ())
    with pytest.raises(InputError, match="N is set, but the bundle does not set `substitute`"):
        await render(bundle_of(label, script), target(N="123"))

    on = await render(bundle_of(label, substitute="values"), target(N="123"))
    assert (bodies(on)[0]["metadata"]["labels"], on.warnings) == ({"n": "123"}, ())
    with pytest.raises(InputError, match="a variable is not set: HOME"):
        await render(bundle_of(label, script, substitute="values"), target(N="123"))


@MODES
async def test_a_clusters_variables_win_and_an_object_may_opt_out(mode):
    opted = {"annotations": {"flotil.dev/substitute": "false"}}
    objects = config("a", x="${A}"), config("b", opted, x="${A} $$ ${@}"), config("${B}")
    bundle = bundle_of(*objects, substitute=mode, vars={"A": "spec", "B": "spec"})
    assert bodies(await render(bundle, target(B="cluster"))) == [
        config("a", x="spec"),
        config("b", x="${A} $$ ${@}"),
        config("cluster"),
    ]
    with pytest.raises(InputError, match=r"flotil\.dev/substitute: unknown value"):
        await render(bundle_of(config("b", {"annotations": {"flotil.dev/substitute": "off"}})))


@pytest.mark.parametrize(("mode", "line"), [("values", 1), ("text", 4)])
async def test_missing_variables_are_reported_across_files_and_clusters(
    mode, line, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("a.yaml").write_text(dump_yaml([config("${Z}")]))
    Path("b.yaml").write_text(dump_yaml([config("${B}-${A}")]))
    overrides = [{"clusters": {"names": ["c1"]}, "target": {"name": "x"}, "patch": {"a": "${P}"}}]
    bundle = Bundle.from_path(".", name="shop", spec={"substitute": mode, "overrides": overrides})
    targets = [target("c0", A="hidden"), *(target(f"c{n}", B="hidden") for n in range(1, 8))]
    with pytest.raises(InputError) as caught:
        await renders(bundle, *targets)
    assert caught.value.message == (
        f"4 variables are not set: A (b.yaml:{line}) for c1, c2, c3, c4, c5 and 2 more; "
        f"B (b.yaml:{line}) for c0; P (spec.overrides[0].patch) for c1; "
        f"Z (a.yaml:{line}) for all 8 clusters"
    )


async def test_numbers_come_from_text_mode_and_values_mode_says_so():
    web = WEB | {"spec": {"replicas": "${N}"}}
    assert bodies(await render(bundle_of(web, substitute="text"), target(N="1"))) == [WEB]
    with pytest.raises(InputError, match=r"spec\.replicas of Deployment/web is text"):
        await render(bundle_of(web, substitute="values"), target(N="1"))


async def test_text_mode_refuses_a_variable_that_clusterctl_would_leave_empty():
    with pytest.raises(InputError, match=r"a variable is not set: A \(<text>:7\)"):
        await render(bundle_of(config(a="${A:=x}", b="<${A}>"), substitute="text"))


@MODES
@pytest.mark.parametrize("value", ["hidden/x", "", "hidden\udcff"])
async def test_a_value_that_makes_a_name_invalid_is_refused_and_not_quoted(mode, value):
    with pytest.raises(InputError, match=r"^oslo: .*(metadata\.name|UTF-8)") as caught:
        await renders(
            bundle_of(config("${N}"), substitute=mode), target(N="a"), target("oslo", N=value)
        )
    assert "hidden" not in caught.value.message + caught.value.remedy


async def test_overrides_apply_by_cluster_in_order_and_fail_for_their_cluster_alone():
    def replicas(op, value):
        return {"op": op, "path": "/spec/replicas", "value": value}

    overrides = [
        {"target": {"namespace": "shop", "name": "web"}, "patch": {"spec": {"replicas": 2}}},
        {
            "clusters": {"names": ["paris"]},
            "target": {"labelSelector": "tier=front"},
            "patch": [replicas("test", 2), replicas("replace", 5)],
        },
        {"clusters": {"names": ["rome"]}, "target": {"name": "wbe"}, "patch": {"a": 1}},
    ]
    targets = target(), target("oslo"), target("rome"), target("bern", "other")
    paris, oslo, rome, bern = await renders(bundle_of(WEB, ROLE, overrides=overrides), *targets)
    assert bodies(paris) == [WEB | {"spec": {"replicas": 5}}, ROLE]
    assert bodies(oslo) == [WEB | {"spec": {"replicas": 2}}, ROLE]
    assert rome.message == "spec.overrides[2]: its target matches no object"
    assert rome.remedy == "Did you mean name web?"
    assert bern.message.startswith("spec.overrides[0]: ")
    assert paris.revision == oslo.revision
    assert paris.revision.partition(".")[0] == (await render(bundle_of(WEB, ROLE))).revision


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ({"metadata": {"name": "b"}}, ": changes the name of Deployment/shop/web"),
        ({"metadata": {"namespace": "b"}}, ": changes the namespace of"),
        ({"kind": "StatefulSet"}, ": changes the kind of"),
        ({"apiVersion": "v1"}, ": changes the API group of"),
        ({"metadata": None}, "once patched: the object has no metadata.name"),
        ({"metadata": {"labels": {"a": 1}}}, "once patched: metadata.labels.a is a number"),
        ([{"op": "replace", "path": "", "value": []}], "once patched: not a Kubernetes object"),
        ([{"op": "remove", "path": "/a"}], ".patch[0]: Deployment/shop/web (<text>:1): remove"),
        ({"apiVersion": "apps/v2", "metadata": {"namespace": "shop"}}, None),
    ],
)
async def test_an_override_leaves_the_same_valid_object(patch, message):
    bundle = bundle_of(WEB, overrides=[{"target": {"name": "web"}, "patch": patch}])
    if message is None:
        assert bodies(await render(bundle))[0]["apiVersion"] == "apps/v2"
    else:
        with pytest.raises(InputError, match=rf"^spec\.overrides\[0\].*{re.escape(message)}"):
            await render(bundle)


async def test_clusters_share_what_is_the_same_for_them():
    overrides = [
        {"clusters": {"names": ["c0"]}, "target": {"group": "apps"}, "patch": {"a": "${R}"}}
    ]
    spec = {"substitute": "values", "overrides": overrides, "labels": {"a": "b"}}
    targets = [target(f"c{n}", R="ab"[n % 2]) for n in range(200)]
    found = await renders(bundle_of(WEB, ROLE, config(r="${R}"), **spec), *targets)
    assert len(set(map(id, found))) == 3
    assert len({id(rendered.manifests[1]) for rendered in found}) == 1
    assert [bodies(rendered)[2]["data"]["r"] for rendered in found] == ["a", "b"] * 100
    assert bodies(found[0])[0]["a"] == "a"
    assert len({rendered.revision for rendered in found}) == 1


async def test_the_revision_follows_content_but_not_layout_or_secrets():
    async def revision(*objects):
        return (await render(bundle_of(*objects))).revision

    first = await revision(WEB, secret("one"))
    assert re.fullmatch("[0-9a-f]{12}", first)
    assert await revision(secret("two"), dict(reversed(WEB.items()))) == first
    assert await revision(WEB | {"spec": {}}, secret("one")) != first
    assert await revision(WEB, secret("one") | {"stringData": {"other": "one"}}) != first


def sensitive(*objects, secrets):
    manifests = manifests_from_objects(objects)
    ids = frozenset(map(id, manifests))
    return LoadResult(manifests=manifests, secrets=frozenset(secrets), sensitive=ids)


def test_decrypted_values_stay_out_of_the_revision():
    def revision(password, pin, image):
        body = config(url=f"db://u:{password}@h", pin=pin, image=image)
        return revision_of(sensitive(body, secrets={password, str(pin)}))

    assert (
        revision("first", 12, "v1") == revision("second", 34, "v1") != revision("first", 12, "v2")
    )


async def test_a_decrypted_value_is_not_substituted():
    class Decrypting(Loader):
        async def load(self, *_):
            return sensitive(config(password="a$$b${c}", region="${R}"), secrets={"a$$b${c}"})

    renderer = Renderer(bundle_of(substitute="values"), Decrypting())
    assert bodies(await renderer.render(target(R="eu"))) == [
        config(password="a$$b${c}", region="eu")
    ]


@MODES
async def test_objects_given_in_python_are_substituted_in_either_mode(mode):
    bundle = Bundle.from_objects([config(n="${N}")], name="shop", spec={"substitute": mode})
    assert bodies(await render(bundle, target(N="1"))) == [config(n="1")]


@MODES
async def test_a_charts_values_are_substituted_and_its_output_is_not(mode, tmp_path, monkeypatch):
    helm = find_program("kubernetes-helm", "helm")
    monkeypatch.setenv("PATH", f"{helm.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    Path("chart/templates").mkdir(parents=True)
    Path("chart/Chart.yaml").write_text("apiVersion: v2\nname: app\nversion: 1.0.0\n")
    template = config("app", region="{{ .Values.region }}", run="cd ${HOME}; echo $$")
    Path("chart/templates/all.yaml").write_text(dump_yaml([template]))
    Path("plain.yaml").write_text(dump_yaml([config(zone="${Z}")]))
    sources = [{"helm": {"chart": "chart", "values": {"region": "${R}"}}}, {"path": "plain.yaml"}]
    bundle = Bundle.from_path(name="shop", spec={"sources": sources, "substitute": mode})

    assert [body["data"] for body in bodies(await render(bundle, target(R="eu", Z="a")))] == [
        {"region": "eu", "run": "cd ${HOME}; echo $$"},
        {"zone": "a"},
    ]
    with pytest.raises(InputError, match=r"2 variables are not set: R \(.*\); Z \(plain\.yaml"):
        await render(bundle)


async def test_a_chart_that_needs_its_cluster_hides_no_other_missing_variable():
    class Asking(Loader):
        async def load(self, sources, target, expansion):
            if target.preflight and chart in sources:
                raise ClusterRequiredError("ask the cluster")
            return await super().load(sources, target, expansion)

    chart, bundle = DataSource(b"", "chart"), bundle_of(config("${N}"), substitute="values")
    async with Asking() as loader:
        renderer = Renderer(bundle._with_sources((chart, *bundle._sources)), loader)
        await renderer.prepare([target(N="a")])
        with pytest.raises(InputError, match="a variable is not set: N"):
            await renderer.prepare([target()])


async def test_the_remedy_for_an_unset_variable_names_no_flag_on_a_hub():
    with pytest.raises(InputError) as caught:
        await render(bundle_of(config("${N}"), substitute="values"))
    (suggestion,) = caught.value.suggestions
    assert "--var" in suggestion.cli
    assert "spec.vars" in suggestion.hub
    assert "--" not in suggestion.hub
