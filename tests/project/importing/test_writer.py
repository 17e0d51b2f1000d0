"""The writer gives each cluster what its reader found, and writes all of a project or nothing."""

import copy
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from flotil.errors import InputError
from flotil.manifests import Origin, parse_documents
from flotil.project.documents import format_document
from flotil.project.importers.api import write_project
from flotil.project.importers.folding import fold
from flotil.project.importers.model import (
    App,
    Finding,
    Imported,
    ImportedCluster,
    ImportRequest,
    NewFile,
    Phase,
    Severity,
    Step,
)
from flotil.project.importers.secret_values import SecretFinder
from flotil.sources.helm.values import merge
from tests.project.importing.support import assert_hidden
from tests.support import objects as o

CHART = {"chart": "oci://registry.example.test/web"}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def app(name="web", cluster="a", *, helm=None, after=(), **spec):
    spec = {
        "sources": [{"helm": CHART | (helm or {})}],
        "dependsOn": [{"name": n} for n in after],
        **spec,
    }
    return App(name=name, cluster=cluster, spec=spec, origin=Origin("in.yaml", 3), rendered=[])


async def written(*apps, request=None, out="out", **rest):
    clusters = [ImportedCluster(name) for name in sorted({each.cluster for each in apps})]
    found = Imported(clusters=clusters, apps=list(apps), **rest)
    return await write_project("flux", request or ImportRequest(offline=True), found, Path(out))


def spec_of(name):
    return yaml.safe_load(Path(f"out/apps/{name}/bundle.yaml").read_text())["spec"]


VALUES = st.dictionaries(
    st.sampled_from("xy"),
    st.sampled_from([0, 1, True, None, [1], {}, {"x": 1}, {"x": 2}, {"x": 1, "y": {"x": None}}]),
)
FILES = {Path("/one.yaml"): {"x": {"x": 5, "z": 5}}, Path("/two.yaml"): {"x": 6, "y": {"z": 6}}}
OBJECTS = {"first": {"x": {"x": 7}}, "second": {"y": 8}}
CHARTS = st.fixed_dictionaries(
    {
        "version": st.sampled_from(["1.0.0", "2.0.0"]),
        "skipCRDs": st.sampled_from([False, False, False, True]),
        "valuesFiles": st.lists(st.sampled_from(list(FILES)), max_size=2),
        "valuesFrom": st.lists(st.sampled_from([{"name": name} for name in OBJECTS]), max_size=1),
        "values": VALUES,
    }
)


def merged_values(helm, cluster):
    values = {}
    own = [each for each in helm.get("clusterValues", ()) if cluster in each["clusters"]["names"]]
    for layer in (helm, *own):
        for file in layer.get("valuesFiles", ()):
            values = merge(values, FILES.get(file) or yaml.safe_load(file.content))
        for reference in layer.get("valuesFrom", ()):
            values = merge(values, OBJECTS[reference["name"]])
        values = merge(values, layer.get("values", {}))
    return yaml.safe_dump(values)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(CHARTS, min_size=1, max_size=3))
def test_one_bundle_gives_each_cluster_its_own_chart_and_values(charts):
    apps = [app(cluster=str(at), helm=copy.deepcopy(each)) for at, each in enumerate(charts)]
    [bundle], clusters = fold(apps, [ImportedCluster(each.cluster) for each in apps])
    for cluster, wanted in zip(clusters, charts, strict=True):
        [helm] = [
            source["helm"]
            for source in bundle.spec["sources"]
            if cluster.name in source.get("clusters", {"names": [cluster.name]})["names"]
        ]
        assert cluster.vars.get(helm["version"][2:-1], helm["version"]) == wanted["version"]
        assert helm["skipCRDs"] == wanted["skipCRDs"]
        assert merged_values(helm, cluster.name) == merged_values(wanted, cluster.name)


TEXT = st.text("a1 :#\n\t'\"{-$\x85é", max_size=6) | st.sampled_from(["no", "1.10", "x" * 120])
DATA = st.recursive(
    TEXT | st.sampled_from([None, True, 1, 1e-7]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(DATA)
def test_a_written_document_reads_back_the_same(value):
    spec = {"sources": [{"helm": {"values": value}}], "last": value}
    [(found, _)] = parse_documents(format_document("Bundle", "a", spec).encode(), "file")
    assert found["spec"] == spec


async def test_paths_that_differ_by_cluster_become_one_variable():
    await written(*(app(cluster=c, sources=[{"kustomize": Path("web", c, "all")}]) for c in "ab"))
    assert spec_of("web") == {"sources": [{"kustomize": "../../../web/${FLEET_CLUSTER}/all"}]}
    clusters = yaml.safe_load(Path("out/fleet.yaml").read_text())["spec"]["clusters"]
    assert [each["vars"] for each in clusters] == [{"FLEET_CLUSTER": name} for name in "ab"]


async def test_a_release_in_a_namespace_for_each_environment_keeps_its_secret_there():
    result = await written(
        *(app(cluster=c, namespace=c, helm={"values": {"password": c * 9}}) for c in "ab")
    )
    charts = [source["helm"] for source in spec_of("web")["sources"]]
    assert [(c["namespace"], c["valuesFrom"][0]["namespace"]) for c in charts] == [
        ("a", "a"),
        ("b", "b"),
    ]
    assert [each.namespace for each in result.secrets] == ["a", "b"]


async def test_no_cluster_loses_a_dependency_that_another_lacks():
    await written(app("db"), app(after=["db"]), app(cluster="b"), app("x", after=["gone"]))
    assert spec_of("web-a")["dependsOn"] == [{"name": "db"}]
    assert spec_of("web-b")["sources"][0]["helm"]["releaseName"] == "web"
    assert "in.yaml:3: dependsOn (x on a): It waits for gone" in Path("out/IMPORT.md").read_text()


RENDERED = [
    o.obj("v1", "Secret", "login", stringData={"config": "seed = unremarkable\nhost = db.shop"}),
    o.config_map("settings", host="db.shop"),
    o.obj("v1", "Pod", "p", spec={"containers": [{"env": [{"name": "DB_PASS", "value": "v"}]}]}),
]


@pytest.mark.parametrize(
    ("values", "is_secret"),
    [
        ({"seed": "unremarkable"}, True),
        ({"anything": "v"}, True),
        ({"adminPassword": 1234}, True),
        ({"minio": {"secretKey": "words"}}, True),
        ({"env": [{"name": "API_TOKEN", "value": "abc"}]}, True),
        ({"url": "postgres://app:pw@db/shop"}, True),
        ({"args": ["--db-password=abcdef"]}, True),
        ({"tls": "-----BEGIN EC PRIVATE KEY-----\nabc"}, True),
        ({"cookieKey": "8f14e45fceea167a5a36dedd4bea2543"}, True),
        ({"host": "db.shop"}, False),
        ({"existingSecret": "other", "secretName": "other", "passwordKey": "password"}, False),
        ({"secret": "login", "secretKeyRef": {"key": "token"}}, False),
        ({"imagePullSecrets": ["regcred"], "usePassword": "yes", "tokenTTL": 60}, False),
        ({"password": "", "token": False, "apiKey": "${KEY}"}, False),
        ({"tag": "8f14e45fceea167a5a36dedd4bea2543", "url": "ssh://git@host/a.git"}, False),
    ],
)
def test_which_values_are_secret(values, is_secret):
    assert bool(SecretFinder(rendered=RENDERED).paths(values)) == is_secret


async def test_secrets_move_to_secrets_that_only_a_pipe_carries():
    helm = {"chart": "web", "repo": "https://me:from%2Fa-url@example.test"}
    values = {"db": {"password": "from-values", "port": 1}}
    variables = {"API_TOKEN": "from-vars", "SIZE": "1"}
    result = await written(app(helm=helm | {"values": values}, substitute="values", vars=variables))
    assert_hidden("out", repr(result), "a-url", "from-values", "from-vars")
    assert [each["stringData"] for each in result.secret_manifests("a")] == [
        {"values.yaml": "db:\n  password: from-values\n"},
        {"username": "me", "password": "from/a-url"},
        {"API_TOKEN": "from-vars"},
    ]
    assert Path("out/apps/web/values.yaml").read_text() == "db:\n  port: 1\n"
    assert result.steps[0].commands[0].endswith(" | kubectl apply --server-side -f -")


SECRET = yaml.safe_dump(o.obj("v1", "Secret", "s", stringData={"word": "in-the-clear"}))


@pytest.mark.parametrize(
    "spec",
    [
        {"sources": [{"path": NewFile("a.yaml", SECRET.encode())}]},
        {"sources": [{"kustomize": Path("k"), "build": {"patches": [{"patch": SECRET}]}}]},
        {"overrides": [{"target": {"kind": "A"}, "patch": {"spec": {"password": "in-the-clear"}}}]},
        {"timeout": "soon"},
    ],
)
async def test_an_app_that_cannot_be_written_is_left_to_the_old_tool(spec):
    steps = [Step(Phase.RETIRE, "Retire.", (f"forget {name}",), name) for name in ("bad", "web")]
    result = await written(app("bad", **spec), app(), steps=steps)
    assert result.counts == {"whole": 1, "partial": 0, "skipped": 1}
    assert [step.commands for step in result.steps if step.text == "Retire."] == [("forget web",)]
    assert_hidden("out", "", "in-the-clear")


async def test_steps_name_the_contexts_that_the_user_gave():
    steps = [Step(Phase.STOP, "Stop.", (ImportedCluster(c).command("kubectl", "x"),)) for c in "ab"]
    request = ImportRequest(clusters={"a": "b", "b": "my context"})
    skipped = Finding(Origin("in.yaml"), "", "No.", "", "web", Severity.SKIPPED, "c")
    result = await written(
        app(), app(cluster="b"), request=request, steps=steps, findings=[skipped]
    )
    assert result.steps[1].commands == ("kubectl --context=b x", "kubectl '--context=my context' x")
    assert result.apps[0].outcome == "partial"


@pytest.mark.parametrize("existing", ["out/apps/web/bundle.yaml", "out/apps", "out"])
async def test_nothing_is_written_if_a_file_is_in_the_way(existing):
    Path(existing).parent.mkdir(parents=True, exist_ok=True)
    Path(existing).write_text("mine")
    before = set(Path().rglob("*"))
    with pytest.raises(InputError, match="out"):
        await written(app("db"), app())
    assert (set(Path().rglob("*")), Path(existing).read_text()) == (before, "mine")


@pytest.mark.parametrize(("source", "out"), [("deploy", "deploy/new"), ("apps/web", ".")])
async def test_a_project_is_not_written_into_one_of_its_sources(source, out):
    with pytest.raises(InputError, match="would read the project's own files"):
        await written(app(sources=[{"path": Path(source)}]), out=out)


async def test_nothing_is_written_through_a_link_to_another_folder():
    for name in ("out", "elsewhere"):
        Path(name).mkdir()
    Path("out/apps").symlink_to("../elsewhere")
    with pytest.raises(InputError, match="out/apps is a link"):
        await written(app())
    assert not list(Path("elsewhere").iterdir())


async def test_only_imports_of_the_same_bundles_share_a_default_name():
    names = []
    for at, each in enumerate([app(), app(), app("db"), app(namespace="other")]):
        await written(each, out=f"{at}/platform")
        names += [
            yaml.safe_load(Path(f"{at}/platform/flotil.yaml").read_text())["metadata"]["name"]
        ]
    assert names[0] == names[1]
    assert len(set(names)) == 3
    assert names[0].startswith("platform-")


async def test_the_steps_do_not_repeat_a_login_from_the_command_line():
    request = ImportRequest(repos={"https://me:from-a-flag@example.test/a": Path("a")})
    result = await written(app(helm={"values": {"password": "from-values"}}), request=request)
    assert "--repo=https://example.test/a=a " in result.report()
