"""What a Bundle does to a source from outside: globs, omit, build, postRenderers and varsFrom."""

import json
import subprocess
from pathlib import Path

import pytest

import flotil
from flotil.engine import Renderer
from flotil.errors import InputError
from flotil.manifests import parse_documents
from flotil.sources.helm.set_values import parse_value, with_value
from flotil.sources.model import SourceAccess
from flotil.spec.globs import matches
from tests.sources.helm.support import chart, write
from tests.sources.helpers import SITE, Age, loaded, loader, manifest, names_in, refused
from tests.support.servers import Repository

pytestmark = pytest.mark.usefixtures("home")
USER = SourceAccess()
WEB = """\
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec: {template: {spec: {containers: [{name: web, image: web}]}}}
"""


def maps(*paths):
    write(Path(), {each: manifest(Path(each).stem).decode() for each in paths})


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        ("*.yaml", "a.yaml", "x/a.yaml a.yml"),
        ("**/*.yaml", "a.yaml x/y/a.yaml", "x/a.yml"),
        ("**.{yaml,yml}", "a.yml x/y/a.yaml", "x/a.json"),
        ("*/**", "x/a x/y/a", "a"),
        ("x/**/[ab]?", "x/a1 x/y/z/b2", "x/c1 y/a1 x/a"),
    ],
)
def test_globs(pattern, matching, others):
    paths = [*matching.split(), *others.split()]
    assert [each for each in paths if matches(pattern, each)] == matching.split()


async def test_globs_choose_files_and_skip_the_kustomizations_they_exclude():
    maps("top/a.yaml", "top/b.yml", "top/sub/c.yaml")
    write(Path("top/sub"), {"kustomization.yaml": "resources: [c.yaml]"})
    top = {"path": "top", "exclude": ["*/**"]}
    assert names_in(await loaded(top, USER)) == ["a", "b"]
    assert names_in(await loaded({"path": "top", "include": ["**/c.*"]}, USER)) == ["c"]
    assert "include and exclude" in (await refused(top | {"include": ["z*"]}, USER)).message


async def test_omit_leaves_objects_out_and_must_match():
    maps("top/a.yaml", "top/b.yaml")
    source = {
        "path": "top",
        "omit": [{"name": "a", "namespace": "shop"}],
        "annotations": {"k": "v"},
    }
    [left] = (await loaded(source, USER)).manifests
    assert left.body["metadata"] == {"name": "b", "annotations": {"k": "v"}}
    typo = {"kind": "Configmap"}
    assert "omit[0]" in (await refused(source | {"omit": [typo]}, USER)).message
    assert len((await loaded(source | {"omit": [typo | {"optional": True}]}, USER)).manifests) == 2
    assert (await loaded(source | {"omit": [{"kind": "ConfigMap"}]}, USER)).empty


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ({"path": "a", "build": {"namespace": "x"}}, "build: needs kustomize"),
        ({"kustomize": "a", "include": ["*"]}, "include: is only for a folder"),
        ({"path": "a", "exclude": ["tests/"]}, "can match no file"),
        ({"path": "a", "exclude": ["{a"]}, "unmatched brace"),
        ({"path": "a", "omit": [{"optional": True}]}, r"omit\[0\]: is empty"),
        ({"kustomize": "a", "build": {"patches": [{"patch": [{}]}]}}, "needs a target"),
        ({"helm": {"chart": "a", "postRenderers": [{}]}}, "changes nothing"),
        (
            {"helm": {"chart": "a", "postRenderers": [{"transformers": [{"kind": "Exec"}]}]}},
            "not a built-in transformer",
        ),
    ],
)
def test_a_setting_that_could_not_be_honoured_is_refused(source, problem):
    with pytest.raises(InputError, match=problem):
        flotil.Bundle.from_objects([], name="shop", spec={"sources": [source]})


async def rendered(spec, access=USER, **objects):
    bundle = flotil.Bundle.from_objects([], name="shop", spec=spec)
    async with loader(access, **objects) as opened:
        renderer = Renderer(bundle, opened)
        return await renderer.render(SITE), await renderer.resolve([SITE])


async def test_variables_from_a_secret_are_masked_lose_to_vars_and_count_as_a_source():
    write(Path(), {"a.yaml": manifest("a").decode() + "data: {x: '${X}', z: '${Y}'}"})
    found = [{"kind": "Secret", "name": "v"}, {"kind": "Secret", "name": "no", "optional": True}]
    spec = {"sources": [{"path": "a.yaml"}], "varsFrom": found, "vars": {"Y": "own"}}
    text = spec | {"substitute": "text"}
    one, resolved = await rendered(text, v={"X": "hunter2\n", "Y": "theirs"})
    other, _ = await rendered(text, v={"X": "hunter3"})
    assert one.manifests[0].body["data"] == {"x": "hunter2", "z": "own"}
    assert "hunter2" in one.secrets
    assert one.revision == other.revision
    assert [each.source for each in resolved] == ["Secret/team/v", "Secret/no"]
    assert one.sources == resolved
    with pytest.raises(InputError, match="`varsFrom` but not `substitute`"):
        await rendered(spec, v={})
    with pytest.raises(InputError, match="reads only from its own namespace, team"):
        await rendered(text | {"varsFrom": [found[0] | {"namespace": "other"}]}, v={"X": "1"})


@pytest.mark.long
@pytest.mark.usefixtures("on_path")
class TestWithPrograms:
    async def test_build_is_what_kustomize_edit_gives_and_changes_no_file(self):
        own = "resources: [web.yaml]\nnamePrefix: old-\nimages: [{name: web, newTag: '1'}]"
        part = {"kind": "Component", "commonAnnotations": {"part": "yes"}}
        files = {"top/web.yaml": WEB, "top/kustomization.yaml": own}
        write(Path(), files | {"part/kustomization.yaml": part})
        patch = {"patch": [{"op": "add", "path": "/spec/paused", "value": True}]}
        build = {
            "namespace": "shop",
            "namePrefix": "new-",
            "components": ["../part"],
            "images": [{"name": "web", "newTag": "2"}],
            "replicas": [{"name": "web", "count": 0}],
            "patches": [patch | {"target": {"kind": "Deployment"}}],
        }
        found = await loaded({"kustomize": "top", "build": build}, USER)
        assert Path("top/kustomization.yaml").read_text() == own
        for edit in (
            ["set", "namespace", "shop"],
            ["set", "nameprefix", "new-"],
            ["add", "component", "../part"],
            ["set", "image", "web:2"],
            ["set", "replicas", "web=0"],
            ["add", "patch", "--kind=Deployment", f"--patch={json.dumps(patch['patch'])}"],
        ):
            subprocess.run(["kustomize", "edit", *edit], cwd="top", check=True)
        [(built, _)] = parse_documents(subprocess.check_output(["kustomize", "build", "top"]), "")
        assert [each.body for each in found.manifests] == [built]

    async def test_a_generated_kustomization_decrypts_and_reads_outside_only_if_told(self, tools):
        age = Age(tools)
        hidden = manifest("hidden").decode() + "data: {token: hunter2}"
        maps("top/a.yaml", "top/sub/unlisted.yaml", "top/tests/t.yaml")
        sub = {
            "resources": ["../../hidden.yaml"],
            "configMapGenerator": [{"name": "g", "files": ["../../notes.txt"]}],
            "generatorOptions": {"disableNameSuffixHash": True},
        }
        encrypted = age.encrypt(hidden, "--encrypted-regex=^data$")
        write(
            Path(), {"top/sub/kustomization.yaml": sub, "hidden.yaml": encrypted, "notes.txt": "n"}
        )
        source = {"kustomize": "top", "exclude": ["tests/**"], "build": {"generate": True}}
        assert "is not in or below" in (await refused(source, USER, keys=age.secret)).message
        source["build"]["loadRestrictor"] = "none"
        found = await loaded(source, USER, keys=age.secret)
        data = {each.body["metadata"]["name"]: each.body.get("data") for each in found.manifests}
        assert data == {"a": None, "g": {"notes.txt": "n"}, "hidden": {"token": "hunter2"}}
        assert "hunter2" in found.secrets

    async def test_build_reaches_nothing_outside_a_fetched_source(self, tmp_path):
        outside = write(tmp_path, {"outside.txt": "hunter2"}) / "outside.txt"
        generator = {"configMapGenerator": [{"name": "g", "files": [str(outside)]}]}
        repo = Repository(tmp_path / "repo")
        repo.commit({"top/kustomization.yaml": json.dumps(generator)})
        source = {"git": {"url": "./repo"}, "kustomize": "top"}
        for build, problem in (
            ({"loadRestrictor": "none"}, "is not in or below"),
            ({"components": ["../.."]}, "leaves the source"),
        ):
            assert problem in (await refused(source | {"build": build}, USER)).message

    async def test_helm_charts_are_built_only_where_hosts_are_not_limited(self):
        write(chart(Path("top/charts/web")), {"values.yaml": "{}"})
        write(
            Path("top"),
            {"kustomization.yaml": {"helmCharts": [{"name": "web", "releaseName": "r"}]}},
        )
        source = {"kustomize": "top", "build": {"enableHelm": True}}
        assert names_in(await loaded(source, USER)) == ["r-web"]
        assert "not allowed here" in (await refused(source, SourceAccess(hosts=()))).message

    async def test_post_renderers_run_in_order_and_leave_hooks_and_crds_alone(self):
        hook = WEB.replace("{name: web}", "{name: web, annotations: {helm.sh/hook: pre-install}}")
        files = {"templates/web.yaml": WEB, "templates/hook.yaml": hook}
        files |= {"templates/gone.yaml": manifest("gone").decode()}
        chart(Path("web"), files | {"crds/c.yaml": manifest("crd").decode()})
        gone = {"$patch": "delete", "apiVersion": "v1", "kind": "ConfigMap"}
        steps = [
            {
                "namePrefix": "${P}-",
                "images": [{"name": "web", "newTag": "2"}],
                "patches": [{"patch": gone | {"metadata": {"name": "gone"}}}],
            },
            {"labels": [{"pairs": {"a": "b"}}], "hooks": True},
        ]
        source = {"helm": {"chart": "web", "postRenderers": steps}}
        found, _ = await rendered({"sources": [source], "substitute": "values", "vars": {"P": "x"}})
        seen = {Path(each.origin.file).stem: each.body for each in found.manifests}
        assert {name: body["metadata"] for name, body in seen.items()} == {
            "c": {"name": "crd"},
            "web": {"name": "x-web", "labels": {"a": "b"}},
            "hook": {
                "name": "web",
                "labels": {"a": "b"},
                "annotations": {"helm.sh/hook": "pre-install"},
            },
        }
        assert seen["web"]["spec"]["template"]["spec"]["containers"][0]["image"] == "web:2"

    async def test_a_transformer_reads_no_file(self, tmp_path):
        chart(Path("web"))
        path = write(tmp_path, {"outside.txt": "hunter2"}) / "outside.txt"
        config = {"apiVersion": "builtin", "kind": "PatchTransformer", "metadata": {"name": "p"}}
        steps = [{"transformers": [config | {"path": str(path)}]}]
        error = await refused({"helm": {"chart": "web", "postRenderers": steps}}, USER)
        assert "postRenderers[0]" in error.message

    async def test_set_means_what_it_does_to_helm(self):
        chart(Path("web"))
        texts = ["true", "12", "012", "1.5", "{a,2}", r"a\,b", "-3"]
        expected = {}
        for at, text in enumerate(texts):
            expected = with_value(expected, f"a.list[{at + 1}].v", parse_value(text))
        flags = [f"--set=a.list[{at + 1}].v={text}" for at, text in enumerate(texts)]
        [(real, _)] = parse_documents(
            subprocess.check_output(["helm", "template", "web", *flags]), ""
        )
        assert json.loads(real["data"]["given"]) == expected
        reference = {"kind": "Secret", "name": "s", "key": "k", "targetPath": "a[0].v", "set": True}
        helm = {"chart": "web", "values": {"a": [{"n": 1}]}, "valuesFrom": [reference]}
        [found] = (await loaded({"helm": helm}, USER, s={"k": "true"})).manifests
        assert json.loads(found.body["data"]["given"]) == {"a": [{"n": 1, "v": True}]}
