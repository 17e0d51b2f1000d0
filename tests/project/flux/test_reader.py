"""What each of Flux's settings becomes, and what is reported."""

from pathlib import Path

import pytest
import yaml

from flotil.errors import InputError
from flotil.manifests import ObjectRef
from flotil.project.importers.api import write_project
from flotil.project.importers.fields import Fields
from flotil.project.importers.flux import cluster, read, reader
from flotil.project.importers.flux.model import FluxObject, Installation
from flotil.project.importers.model import ImportedCluster, ImportRequest, Phase, Severity
from tests.project.flux.support import HELM, kustomization, obj, release, source, write_objects
from tests.support.servers import FakeShelf

GIT = source("GitRepository", "flux-system", url="https://git.invalid/a", ref={"tag": "v1"})
CHARTS = source("HelmRepository", "charts", url="https://charts.invalid/", secretRef={"name": "in"})
MAP = [obj("v1", "ConfigMap", "a", "shop")]


@pytest.fixture
def translated(monkeypatch):
    """Translate objects as a cluster would hold them, which needs no program."""

    async def translate(*objects, parents=()):
        flux = Installation(ImportedCluster("one"))
        for body in (GIT, CHARTS, *objects):
            ref = ObjectRef.of(body)
            flux.objects[ref] = FluxObject(ref, Fields(body, str(ref)))
        named = {ref.name: each for ref, each in flux.objects.items()}
        for child, parent in parents:
            named[child].parent = named[parent]

        async def installations(_):
            return [flux], []

        monkeypatch.setattr(reader, "read_repository", installations)
        return await read(ImportRequest(path=Path()))

    return translate


def problems(found):
    return [
        (x.app, x.setting, x.severity.value)
        for x in found.findings
        if x.severity is not Severity.NOTE
    ]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"prune": None, "deletionPolicy": None, "objects": [{"wait": False}]}),
        ({"prune": False}, {"prune": False, "deletionPolicy": "orphan"}),
        ({"prune": False, "deletionPolicy": "Delete"}, {"prune": False, "deletionPolicy": None}),
        ({"deletionPolicy": "Orphan"}, {"prune": None, "deletionPolicy": "orphan"}),
        ({"deletionPolicy": "orphaned"}, {"deletionPolicy": "orphan"}),
        ({"wait": True, "force": True}, {"objects": [{"replace": True}]}),
        ({"suspend": True, "timeout": "9m"}, {"suspend": True, "timeout": "9m"}),
        ({"serviceAccountName": "ci"}, {"serviceAccountName": "ci", "namespace": "flux-system"}),
        (
            {"decryption": {"provider": "sops", "secretRef": {"name": "age"}}},
            {"decryption": {"secretRef": {"name": "age"}}},
        ),
    ],
)
async def test_a_kustomizations_settings(translated, given, expected):
    found = await translated(kustomization("a", "./a", **given))
    assert {key: found.apps[0].spec.get(key) for key in expected} == expected
    assert problems(found) == []


async def test_a_health_check_on_another_object_is_a_readiness_check(translated):
    database = {"apiVersion": "db.test/v1", "kind": "Database"}
    found = await translated(
        kustomization(
            "a",
            "./a",
            healthChecks=[database | {"name": "main", "namespace": "db"}],
            healthCheckExprs=[database | {"current": "status.up"}],
        )
    )
    assert found.apps[0].spec["readinessChecks"] == [
        database
        | {
            "name": "Database/db/main",
            "namespace": "db",
            "names": ["main"],
            "cel": {"current": "status.up"},
        }
    ]


REPLICAS = {"paths": ["/spec/replicas"], "target": {"kind": "(Deployment|StatefulSet)"}}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"releaseName": None, "upgradeCRDs": False, "drift": "report", "rollout": None}),
        ({"targetNamespace": "x"}, {"releaseName": "x-web", "namespace": "x"}),
        ({"targetNamespace": "x" * 60}, {"releaseName": "x" * 40 + "-64ef4bf0f52b"}),
        ({"install": {"crds": "Skip"}}, {"skipCRDs": True}),
        ({"test": {"enable": True, "timeout": "9m"}}, {"tests": True, "timeout": "9m"}),
        ({"test": {"enable": False, "ignoreFailures": True}}, {"tests": None}),
        (
            {"install": {"crds": "Skip"}, "upgrade": {"crds": "CreateReplace"}},
            {"skipCRDs": None, "upgradeCRDs": None},
        ),
        ({"upgrade": {"remediation": {"retries": 1}}}, {"rollout": {"onFailure": "rollback"}}),
        (
            {"upgrade": {"remediation": {"retries": 1}, "strategy": {"name": "RetryOnFailure"}}},
            {"rollout": None},
        ),
        (
            {"maxHistory": 3, "upgrade": {"timeout": "1h"}},
            {"revisionHistoryLimit": 3, "timeout": "1h"},
        ),
        (
            {"driftDetection": {"mode": "enabled", "ignore": [REPLICAS]}},
            {
                "drift": None,
                "objects": [
                    {"target": {"kind": kind}, "optional": True, "ignorePaths": ["/spec/replicas"]}
                    for kind in ("Deployment", "StatefulSet")
                ],
            },
        ),
        (
            {"valuesFrom": [{"kind": "Secret", "name": "s", "valuesKey": "k", "targetPath": "a"}]},
            {
                "valuesFrom": [
                    {"kind": "Secret", "name": "s", "key": "k", "targetPath": "a", "set": True}
                ]
            },
        ),
    ],
)
async def test_a_releases_settings(translated, given, expected):
    found = await translated(release("web", **given))
    fields = found.apps[0].spec["sources"][0]["helm"] | found.apps[0].spec
    assert {key: fields.get(key) for key in expected} == expected
    assert problems(found) == []


async def test_a_bundle_is_in_the_namespace_of_its_login_and_reads_values_from_their_own(
    translated,
):
    reference = {"kind": "HelmRepository", "name": "charts", "namespace": "flux-system"}
    chart = {"spec": {"chart": "web", "version": "1.x", "sourceRef": reference}}
    values = {"kind": "Secret", "name": "values"}
    [app] = (await translated(release("web", chart=chart, valuesFrom=[values]))).apps
    assert app.spec["namespace"] == "flux-system"
    assert app.spec["sources"][0]["helm"] == {
        "chart": "web",
        "repo": "https://charts.invalid",
        "version": "1.x",
        "secretRef": {"name": "in"},
        "namespace": "shop",
        "upgradeCRDs": False,
        "valuesFrom": [values | {"namespace": "shop"}],
    }


async def test_what_has_no_counterpart_is_reported_and_stays_with_flux(translated):
    keyless = source(
        "OCIRepository", "oci", "shop", url="oci://r.invalid/a", verify={"provider": "cosign"}
    )
    found = await translated(
        kustomization("root", "./", prune=False),
        kustomization("far", "./a", kubeConfig={"secretRef": {"name": "far"}}),
        kustomization("next", "./a", dependsOn=[{"name": "far"}, {"name": "absent"}]),
        keyless,
        release(
            "web",
            chartRef={"kind": "OCIRepository", "name": "oci"},
            unheardOf=1,
            storageNamespace="records",
        ),
        release("typo", timeout=5),
        parents=[("web", "root")],
    )
    assert sorted(problems(found)) == [
        ("far", "spec.kubeConfig", "skipped"),
        ("next", "spec.dependsOn", "partial"),
        ("next", "spec.dependsOn[1].name", "partial"),
        ("typo", "spec", "skipped"),
        ("web", "spec.unheardOf", "partial"),
        ("web", "spec.verify", "partial"),
    ]
    assert found.apps[-1].spec["deletionPolicy"] == "orphan"  # Its parent does not prune.
    commands = [(step.phase, each) for step in found.steps for each in step.commands]
    assert "/root " in commands[0][1]
    assert not any(
        word in each for _, each in commands for word in ("/far ", "/typo ", "uninstall")
    )
    [removal] = (x for phase, x in commands if phase is Phase.RETIRE and "/web " in x)
    assert [part.split()[2] for part in removal.split(" && ")] == ["patch", "delete", "delete"]
    assert removal.endswith("secrets -n records -l owner=helm,name=web")


async def test_tests_that_may_fail_do_not_become_a_gate(translated):
    found = await translated(release("web", test={"enable": True, "ignoreFailures": True}))
    assert "tests" not in found.apps[0].spec["sources"][0]["helm"]
    assert problems(found) == [("web", "spec.test.enable", "partial")]


async def test_flux_stays_for_an_app_that_the_writer_leaves_out(translated, tmp_path):
    secret = yaml.safe_dump(obj("v1", "Secret", "s", "shop") | {"stringData": {"a": "b"}})
    found = await translated(
        kustomization("good", "./a"), kustomization("bad", "./b", patches=[{"patch": secret}])
    )
    assert "uninstall" in repr(found.steps)
    result = await write_project("flux", ImportRequest(offline=True), found, tmp_path / "out")
    commands = [each for step in result.steps for each in step.commands]
    assert any("/good " in each for each in commands)
    assert not any("/bad " in each or " uninstall " in each for each in commands)


async def test_what_waited_for_a_kustomization_waits_for_its_releases(translated):
    found = await translated(
        kustomization("base", "./a"),
        kustomization("operators", "./b", dependsOn=[{"name": "base"}]),
        kustomization("shop", "./c", dependsOn=[{"name": "operators"}, {"name": "base"}]),
        release("issuer"),
        parents=[("issuer", "operators")],
    )
    assert {x.name: [y["name"] for y in x.spec.get("dependsOn", ())] for x in found.apps} == {
        "base": [],
        "operators": ["base"],
        "issuer": ["base"],
        "shop": ["issuer", "operators"],
    }


async def test_a_secret_that_flux_put_into_a_live_objects_variables_is_read_again(translated):
    secret = {"substituteFrom": [{"kind": "Secret", "name": "s"}]}
    parent, child, leaf = (
        FluxObject(ObjectRef.of(body), Fields(body, ""))
        for body in (
            kustomization("a", "./a", postBuild=secret),
            kustomization("b", "./b", postBuild={"substitute": {"HOST": "www.hunter2"}}),
            release("c", values={"host": "www.hunter2"}),
        )
    )
    child.parent, leaf.parent = parent, child
    flux = Installation(ImportedCluster("one"), {each.ref: each for each in (parent, child, leaf)})
    flux.objects[ObjectRef.of(GIT)] = FluxObject(ObjectRef.of(GIT), Fields(GIT, ""))
    await cluster._hide_secrets(parent, flux, FakeShelf(s={"ZONE": "hunter2"}))
    spec = reader._translate(flux, None, []).bundles[child].spec
    assert (spec["vars"], spec["varsFrom"]) == ({"HOST": "www.${ZONE}"}, secret["substituteFrom"])
    await cluster._hide_secrets(child, flux, FakeShelf())
    assert flux.secrets[leaf] == {"hunter2"}


@pytest.mark.long
@pytest.mark.usefixtures("on_path", "home")
class TestRepositories:
    async def imported(self, files, **options):
        return await read(ImportRequest(path=write_objects(Path("repo"), files), **options))

    async def test_a_misspelt_kind_is_named_with_its_line(self):
        misspelt = kustomization("a", "./a") | {"kind": "kustomization"}
        with pytest.raises(InputError, match=r"a\.yaml:\d+: kind: must be Kustomization"):
            await self.imported({"a.yaml": [misspelt]})

    async def test_an_artifact_generator_and_the_operators_root_are_followed(self):
        artifact = {"kind": "ExternalArtifact", "name": "made"}
        generator = {
            "sources": [{"alias": "git", "kind": "GitRepository", "name": "flux-system"}],
            "artifacts": [
                {"name": "made", "copy": [{"from": "@git/apps/a/**", "to": "@artifact/a/"}]}
            ],
        }
        sync = {"sync": {"url": "https://git.invalid/a", "path": "start"}}
        found = await self.imported(
            {
                "start/all.yaml": [
                    kustomization("a", "./a", sourceRef=artifact),
                    obj(
                        "source.extensions.fluxcd.io/v1beta1",
                        "ArtifactGenerator",
                        "g",
                        "flux-system",
                        spec=generator,
                    ),
                    obj(
                        "fluxcd.controlplane.io/v1",
                        "FluxInstance",
                        "flux",
                        "flux-system",
                        spec=sync,
                    ),
                ],
                "apps/a/a.yaml": MAP,
                "archive/old.yaml": [release("old")],
            }
        )
        assert [x.spec["sources"][0]["kustomize"] for x in found.apps] == [Path("repo/apps/a")]
        assert "repo/archive/old.yaml:1" in [str(each.origin) for each in found.findings]
        assert "reconcile=disabled" in found.steps[0].commands[0]

    async def test_a_remote_base_is_not_fetched_and_hides_no_release(self):
        remote = {"resources": ["https://git.invalid/base?ref=v1", "web.yaml"]}
        found = await self.imported(
            {
                "clusters/a/a.yaml": [kustomization("a", "./a")],
                "a/kustomization.yaml": remote,
                "a/web.yaml": [release("web")],
            }
        )
        assert [each.name for each in found.apps] == ["a", "web"]
        assert found.apps[0].spec["sources"][0]["omit"] == [{"group": HELM}]

    async def test_bad_input_gets_a_file_and_line(self):
        files = {
            "clusters/a/a.yaml": [kustomization("a", "./a"), kustomization("b", "./absent")],
            "a/a.yaml": "kind: ConfigMap\nmetadata: {name: [}\n",
        }
        first, second = (await self.imported(files)).findings
        assert "repo/a/a.yaml:2" in first.problem
        assert (str(second.origin), second.setting) == ("repo/clusters/a/a.yaml:22", "spec.path")
        with pytest.raises(InputError, match="no cluster b"):
            await self.imported(files, environments=("b",))
        with pytest.raises(InputError, match=r"clusters/a/a.yaml:2"):
            await self.imported({"clusters/a/a.yaml": f"apiVersion: {HELM}/v2\nkind: [}}"})
