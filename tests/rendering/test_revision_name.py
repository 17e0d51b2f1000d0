"""What a revision's name covers, and the Git commit that is shown beside it."""

import os
import subprocess

import pytest

from flotil import Bundle
from flotil.engine import Renderer
from flotil.engine.render.revision import has_same_sources, with_commit
from flotil.sources.inputs import SpecSource
from flotil.sources.loader import Loader
from flotil.sources.model import RenderTarget, SourceAccess
from flotil.spec.base import SecretRef
from flotil.spec.sources import SourceSpec
from tests.support import objects

MANIFESTS = objects.config_map("c", tag="${TAG}"), objects.secret("s", pin="${PIN}")
ON_CONFIG = {"target": {"kind": "ConfigMap"}, "patch": {"data": {"more": "1"}}}


async def render(bundle, own=None, run=None):
    variables = {**(own or {}), **(run or {})}
    target = RenderTarget(
        bundle="shop", namespace="shop", cluster="paris", vars=variables, run_vars=run or {}
    )
    async with Loader() as loader:
        return await Renderer(bundle, loader).render(target)


async def name(own=None, run=None, **spec):
    spec = {"substitute": "values", "vars": {"TAG": "v1", "PIN": "1234"}} | spec
    return (await render(Bundle.from_objects(MANIFESTS, name="shop", spec=spec), own, run)).revision


@pytest.mark.parametrize(
    ("change", "is_new"),
    [
        ({"vars": {"TAG": "v2", "PIN": "1234"}}, True),
        ({"run": {"TAG": "v2"}}, True),
        ({"labels": {"team": "shop"}}, True),
        ({"overrides": [ON_CONFIG]}, True),
        ({"run": {"TAG": "v1", "UNUSED": "x"}}, False),
        ({"own": {"TAG": "v2"}}, False),
        ({"overrides": [ON_CONFIG | {"clusters": {"names": ["paris"]}}]}, False),
        ({"run": {"PIN": "9876"}}, False),
        ({"overrides": [{"target": {"name": "s"}, "patch": {"stringData": {"a": "b"}}}]}, False),
    ],
)
async def test_the_name_covers_what_every_cluster_gets_but_no_secret(change, is_new):
    usual, changed = await name(), await name(**change)
    assert (changed != usual) is is_new
    assert has_same_sources(changed, usual)


async def test_a_variable_that_a_patch_puts_in_a_secret_is_left_out():
    patch = [{"op": "add", "path": "/stringData/tag", "value": "${TAG}"}]
    overrides = [{"target": {"kind": "Secret"}, "patch": patch}]
    assert len({await name(run={"TAG": tag}, overrides=overrides) for tag in ("a", "b")}) == 1


class Checkout:
    def __init__(self, root):
        self.root = root
        (root / "app").mkdir()
        (root / "app" / "a.yaml").write_text(
            "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}"
        )
        (root / "values").write_text("1")
        (root / ".gitignore").write_text("/build\n")
        self.git("init", "-q")
        self.git("add", ".")
        self.git("-c", "user.name=t", "-c", "user.email=t@example.test", "commit", "-qm", "first")
        self.commit = self.git("rev-parse", "HEAD")

    def git(self, *arguments):
        return subprocess.check_output(["git", *arguments], cwd=self.root, text=True).strip()

    async def describe(self, path="app"):
        found = await with_commit(await render(Bundle.from_path(self.root / path, name="shop")))
        return found.commit, found.dirty


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    (tmp_path / "repo").mkdir()
    return Checkout(tmp_path / "repo")


@pytest.mark.long
@pytest.mark.parametrize(
    ("written", "path", "dirty"),
    [
        ("plan.txt", "app", False),
        ("values", "app", True),
        ("app/b.yaml", "app", True),
        ("app/b.yaml", "app/a.yaml", False),
        ("build/b.yaml", "build", True),
    ],
)
async def test_a_tree_is_dirty_if_the_commit_may_not_give_it(checkout, written, path, dirty):
    (checkout.root / written).parent.mkdir(exist_ok=True)
    (checkout.root / written).write_text("{apiVersion: v1, kind: ConfigMap, metadata: {name: b}}")
    assert await checkout.describe(path) == (checkout.commit, dirty)


@pytest.mark.long
async def test_no_program_that_the_repository_names_is_run(checkout, tmp_path):
    marker, program = tmp_path / "ran", tmp_path / "post-index-change"
    program.write_text(f"#!/bin/sh\ntouch {marker}\ncat\n")
    program.chmod(0o755)
    (checkout.root / ".git/info").mkdir(exist_ok=True)
    (checkout.root / ".git/info/attributes").write_text("*.yaml filter=a=b.c\nvalues filter=p\n")
    for key in ("core.fsmonitor", "core.pager", "filter.a=b.c.clean", "filter.p.process"):
        checkout.git("config", key, str(program))
    checkout.git("config", "filter.p.required", "true")
    checkout.git("config", "core.hooksPath", str(tmp_path))
    for file in ("app/a.yaml", "values"):
        os.utime(checkout.root / file, (1, 1))  # Git must now read them to compare.
    index = (checkout.root / ".git/index").read_bytes()
    assert await checkout.describe() == (checkout.commit, False)
    assert not marker.exists()
    assert (checkout.root / ".git/index").read_bytes() == index


@pytest.mark.long
async def test_there_is_no_commit_without_git_or_in_a_damaged_repository(checkout, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(checkout.root))
        assert await checkout.describe() == ("", False)
    (checkout.root / ".git/HEAD").write_text("nonsense")
    assert await checkout.describe() == ("", False)


@pytest.mark.long
async def test_a_hub_does_not_look_at_its_own_folder(checkout):
    sources = [SpecSource(SourceSpec(config_map=SecretRef(name="a")), checkout.root)]
    for local, commit in ((True, checkout.commit), (False, "")):
        async with Loader(SourceAccess(local=local)) as loader:
            assert (await loader.work_tree(sources).describe()).commit == commit
