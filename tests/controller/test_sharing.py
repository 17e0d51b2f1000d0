"""A commit concerns only the Bundles whose files it changes, and a bad rule only its own."""

import pytest

import flotil
from flotil.controller.bundle.pushes import follows, poll_now
from flotil.sources.remote.hosts import repository_of
from flotil.spec import spec_from_mapping
from tests.controller.projects import app, project_files, text
from tests.controller.world import settings, until_version, version_on, writes

GIT = "https://git.example.com/team/app"
MAIN, TAG = "refs/heads/main", "refs/tags/v1.0.0"


@pytest.mark.parametrize(
    "url",
    [
        "https://user:token@Git.example.com:8443/team/app.git/",
        "ssh://git@git.example.com:2222/team/app.git",
        "git@git.example.com:team/app.git",
    ],
)
def test_every_spelling_names_one_repository(url):
    assert repository_of(url) == repository_of(GIT) != repository_of(f"{GIT}2")


@pytest.mark.parametrize(
    ("fields", "moved_by"),
    [
        ({}, [None, MAIN]),
        ({"branch": "main"}, [None, MAIN]),
        ({"branch": "next"}, [None]),
        ({"tag": "v1.0.0"}, [None, TAG]),
        ({"semver": "^1"}, [None, TAG]),
        ({"commit": "a" * 40}, []),
        ({"url": f"{GIT}2"}, []),
    ],
)
def test_a_push_concerns_the_sources_that_follow_its_ref(fields, moved_by):
    [source] = spec_from_mapping({"sources": [{"git": {"url": GIT} | fields}]}).sources
    pushed = {repository_of(GIT)}
    found = [ref for ref in (None, MAIN, TAG) if follows(source, pushed, [ref] if ref else [])]
    assert found == moved_by


async def push(manager, git, files):
    commit = git.commit(files)
    assert not poll_now(manager._hub, [git.source["url"]], [MAIN], "another-tenant")
    assert poll_now(manager._hub, [git.source["url"]], [MAIN], git.world.namespace)
    return commit


async def statuses(*apps):
    return [(await each.targets())["one"]["status"] for each in apps]


@pytest.mark.long
async def test_bundles_share_a_fetch_and_only_the_changed_one_rolls_out(world, git):
    await world.register("one", world.one)
    first = git.commit({f"{name}/all.yaml": text(settings("1", name)) for name in "ab"})
    a, b = [await world.bundle(n, sources=[{"git": git.source, "path": n}]) for n in "ab"]
    async with git.controller() as manager, world.connect(world.hub) as hub:
        await a.until(number=1)
        await b.until(number=1)
        commit = await push(manager, git, {"a/all.yaml": text(settings("2", "a"))})
        await a.until(number=2, commit=commit)
        await b.until(number=1, commit=commit)
        await flotil.hub.wait(
            flotil.hub.Subject("Bundle", "b", world.namespace), hub, commit=commit
        )
        assert (git.fetches(), await version_on(world.one, "a")) == (2, "2")
    # A new replica reads the newest commit, and finds in it what the cluster has.
    async with git.controller() as manager:
        await world.one.delete(settings("1", "b"))
        await until_version(world.one, "1", "b")
        await b.until(number=1, commit=commit)
        assert [each["commit"] for each in await statuses(a, b)] == [commit, first]
        await push(manager, git, {"b/all.yaml": text(settings("2", "b"))})
        await b.until(number=2)
        assert await version_on(world.one, "b") == "2"


@pytest.mark.long
async def test_a_projects_commit_reaches_only_the_clusters_of_the_bundles_that_it_changes(
    world, git
):
    await world.register("one", world.one)
    needs_a = {"dependsOn": [{"name": "a"}]}
    files = app("a", settings("1", "a")) | app("b", settings("1", "b"), **needs_a)
    git.commit(project_files(world.namespace) | files)
    a, b, subject = (
        *map(world.app, "ab"),
        flotil.hub.Subject("Project", "platform", world.namespace),
    )
    async with git.controller() as manager, world.connect(world.hub) as hub:
        await (await git.project()).until()
        before = await statuses(a, b)
        async with world.requests(world.one) as asked:
            await flotil.hub.wait(subject, hub, commit=await push(manager, git, {"README": "new"}))
            assert (await statuses(a, b), writes(asked())) == (before, [])
        commit = await push(manager, git, app("b", settings("2", "b"), **needs_a))
        await flotil.hub.wait(subject, hub, commit=commit)
        assert await version_on(world.one, "b") == "2"
        assert (await statuses(a), git.fetches()) == (before[:1], 3)


@pytest.mark.long
async def test_a_rule_that_takes_too_much_memory_fails_only_its_bundle(world):
    def checking(name, rule):
        check = {"name": "c", "apiVersion": "v1", "kind": "ConfigMap", "names": [name]}
        checks = [check | {"cel": {"current": rule}}]
        return world.bundle(name, settings("1", name), readinessChecks=checks)

    await world.register("one", world.one)
    rule = "['aaaaaaaaaa']" + ".map(x, x + x + x + x + x + x)" * 12 + "[0].contains('b')"
    async with world.controller():
        bad = await checking("bad", rule)
        assert "limit of 256 MiB of memory" in (await bad.until_on("one", "Failed"))["message"]
        await (await checking("good", "kind == 'ConfigMap'")).until()
