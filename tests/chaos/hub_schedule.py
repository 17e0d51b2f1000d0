"""One seeded schedule on a hub: a tenant's releases, which go to a canary and then to the rest.

The tenant has a Bundle or a Project. It edits in mid-run, approves, and may roll back. At the end
it deletes what it made. Each object names its release, so the relay can judge every write.
"""

import asyncio
import json
import random
import re
import time
from dataclasses import dataclass, field

from flotil.controller.bundle.resources import BUNDLES, TARGETS
from flotil.controller.project.resources import PROJECTS
from flotil.spec.rollback_request import RollbackRequest
from tests.chaos.member import BUNDLE, KEPT, Member, Violation, check_for_secrets
from tests.chaos.weather import Weather, status
from tests.controller import projects
from tests.support import objects, servers

PLANTED = "planted-x"
"""Every Secret's value starts with this. With nine bytes, its base64 starts the value's too."""
STORIES = {"releases": 3, "stale approval": 2, "rollback": 3, "bad release": 2}
SOAK = 2
PATIENCE = 300
_RELEASE = re.compile(r'"release-(\d+)"')
_EXTRA = objects.config_map("extra")


@dataclass
class Release:
    number: int
    manifests: list
    is_bad: bool
    is_approved: bool
    on_canary: dict = field(default_factory=dict)
    """When each of its objects was first sent to the canary, unless the server refused it."""

    def objection(self, soak):
        """Why the second stage may not have it yet."""
        if lacking := {m["metadata"]["name"] for m in self.manifests} - self.on_canary.keys():
            return f"the canary lacks {sorted(lacking)}"
        if self.is_bad:
            return "it fails on the canary"
        # A status gives the start of a soak in whole seconds.
        if soak and time.monotonic() - max(self.on_canary.values()) < soak - 1:
            return "it has not soaked"
        return "" if self.is_approved else "nobody approved it"


class HubSchedule:
    def __init__(self, seed, world, arena):
        self._world, self._arena, self._tally = world, arena, arena.tally
        self._seed, self._chance = seed, random.Random(seed)
        chance = self._chance
        (self._story,) = chance.choices(list(STORIES), list(STORIES.values()))
        self._is_project = chance.random() < 0.3
        self._needs_approval = self._story == "stale approval" or chance.random() < 0.5
        self._soak = SOAK if chance.random() < 0.25 else 0
        self._rate = chance.choice((0, 0.05, 0.15))
        self._members = [
            Member("canary", world.one.client, world.namespace),
            Member("rest", world.two.client, world.namespace),
        ]
        self._bundle = self._subject = world.app(BUNDLE)
        self._releases, self._broken, self._given = [], [], set()
        self._writes, self._refusals = 0, 0
        self._has_extra = self._is_project
        self._is_undoing = self._extra_may_go = False
        self._weather = Weather(seed, self._rate, self._tally, self._before, self._around)
        self.history = [
            f"{self._story} in {world.namespace}: project={self._is_project}, rate={self._rate}, "
            f"approval={self._needs_approval}, soak={self._soak}"
        ]

    async def play(self):
        with self._arena.lane(self._weather) as address:
            try:
                for index, member in enumerate(self._members, 1):
                    await self._world.register(member.name, server=f"{address}/{index}")
                await self._tell_story()
                await self._remove()
            finally:
                await self._clean_up()
        self._tally[f"story: {self._story}"] += 1
        self._tally["Project" if self._is_project else "Bundle"] += 1

    async def _tell_story(self):
        chance = self._chance
        good = await self._publish()
        if chance.random() < 0.4:
            await self._some_writes()
            good = await self._publish()
        rollout = (await self._settle(good))["rolloutId"]
        match self._story:
            case "releases":
                for _ in range(chance.randint(1, 2)):
                    good = await self._publish()
                    await self._some_writes()
                await self._settle(good)
            case "stale approval":
                await self._approve_too_late()
                good = self._releases[-1]
            case "rollback":
                await self._roll_back(good, rollout)
            case "bad release":
                await self._publish(is_bad=True)
                await self._settle(good, "RolledBack")
        is_held = self._story in ("rollback", "bad release")
        if chance.random() < 0.5:
            await self._drift(good)
            await self._settle(good, "RolledBack" if is_held else "Ready")
        if is_held and chance.random() < 0.4:
            await self._settle(await self._publish())
        elif self._is_project and not is_held:
            await self._drop_extra()
        if chance.random() < 0.3:
            await self._publish()
            await self._some_writes()

    async def _publish(self, *, is_bad=False):
        chance, number = self._chance, len(self._releases) + 1
        mark = f"release-{number}"
        manifests = [objects.config_map(name, key=mark) for name in ("settings", f"only-{number}")]
        password = f"{PLANTED}{chance.getrandbits(64):x}"
        others = [objects.secret("password", password=password)]
        if chance.random() < 0.4:
            kept = objects.config_map(f"{KEPT}{number}")
            others.append(objects.annotated(kept, {"flotil.dev/policy": "keep"}))
        if is_bad:
            others.append(objects.job(f"job-{number}", simulate="fail"))
        elif chance.random() < 0.3:
            self._refusals = 1
        manifests += [objects.annotated(each, {"example.test/of": mark}) for each in others]
        self._releases.append(Release(number, manifests, is_bad, not self._needs_approval))
        self.history.append(f"publish {mark}" + " which fails" * is_bad)
        canary = {"clusters": {"names": ["canary"]}} | ({"soak": f"{SOAK}s"} if self._soak else {})
        stages = [canary, {"name": "rest", "approval": self._needs_approval}]
        # Without the interval, only watches and retries can make it converge.
        spec = {"rollout": {"stages": stages, "onFailure": "rollback" if is_bad else "halt"}}
        spec["interval"] = "1h"
        if self._is_project:
            await self._commit(projects.app(BUNDLE, *manifests, **spec))
        else:
            if number > 1:  # Or the fix of a bad release could be rolled back for a passing fault.
                await self._bundle.change(**spec)
            await self._bundle.publish(*manifests)
            if number == 1:
                await self._world.bundle(BUNDLE, **spec)
        return self._releases[-1]

    async def _commit(self, files=None, without=()):
        world = self._world
        if self._subject is not self._bundle:
            commit = await asyncio.to_thread(self._git.commit, files, without)
            await self._subject.annotate("reconcile", commit)
            return
        folder = self._arena.folder / "git" / world.namespace
        repository = await asyncio.to_thread(servers.Repository, folder)
        self._git = projects.GitHost(world, self._arena.git, repository)
        self._git.source["url"] = f"{self._arena.git.url}/{world.namespace}"
        files |= projects.project_files(world.namespace) | projects.app("extra", _EXTRA)
        await asyncio.to_thread(self._git.commit, files)
        await world.put(objects.secret("login", **servers.login()))
        self._subject = await self._git.project(interval="1h")

    async def _some_writes(self):
        """Let the newest release get a few writes far, or as far as it can go by itself."""
        due, newest = self._writes + self._chance.randint(1, 10), self._releases[-1]

        async def is_early():
            is_through = len(newest.on_canary) == len(newest.manifests)
            return "" if self._writes >= due or is_through else "no release reaches the canary"

        await self._await(is_early, pause=0.03)
        self._tally["edit in mid-run"] += 1

    async def _approve_too_late(self):
        """A token is given just as another release replaces the one that it was offered for."""
        offered, tokens = await self._publish(), []

        async def is_unasked():
            if await self._members[0].lacks(offered.manifests):
                return "the canary lacks the release"
            tokens[:] = self._new_tokens(await self._status())
            return "" if tokens else "no approval is asked for"

        await self._await(is_unasked)
        newer = await self._publish()
        if self._chance.random() < 0.5:
            await self._some_writes()
        offered.is_approved = True
        await self._approve(tokens)
        await self._settle(newer)

    async def _roll_back(self, good, before):
        bad, seen = await self._publish(), []
        if self._chance.random() < 0.5:
            await self._settle(bad)
        else:
            await self._some_writes()

        async def is_unseen():
            seen[:] = [(await self._status()).get("rolloutId", before)]
            return "the status has no new rollout" if seen == [before] else ""

        await self._await(is_unseen)
        self._is_undoing = True
        self.history.append(f"roll back {seen[0]}")
        request = RollbackRequest(bundles={BUNDLE: seen[0]})
        await self._subject.annotate("rollback", request.as_annotation())
        await self._settle(good, "RolledBack")
        self._is_undoing = False

    async def _drift(self, release):
        if self._chance.random() < 0.5:
            self._weather.break_watches()
        for member in self._members:
            act = self._chance.choice((member.rival_edits, member.rival_deletes))
            name = self._chance.choice(("settings", f"only-{release.number}"))
            self.history.append(f"on {member.name}: {act.__name__} {name}")
            self._tally["rival write"] += 1
            await act(name)

    async def _drop_extra(self):
        self.history.append("remove the bundle extra from the project")
        await self._commit(without=["bundles/extra.yaml"])

        async def is_there():
            if tokens := self._new_tokens(await self._status(self._subject)):
                self._extra_may_go = True
                await self._approve(tokens)
            gone = [await each.is_gone(_EXTRA) for each in (self._world.one, self._world.two)]
            return "" if all(gone) else "the departed bundle is still there"

        await self._await(is_there)
        self._has_extra = False
        self._tally["departed bundle"] += 1

    async def _remove(self):
        self.history.append("delete it")
        self._is_undoing = self._extra_may_go = True
        hub = self._world.hub
        await hub.delete(self._subject.manifest)

        async def remains():
            for resource in (PROJECTS, BUNDLES, TARGETS):
                if (await hub.client.list(resource, hub.namespace)).items:
                    return f"a {resource.kind} remains on the hub"
            for member in self._members:
                left = (await member.everything()).keys() - {"kube-root-ca.crt"}
                if left := [n for n in left - member.untouchable.keys() if not n.startswith(KEPT)]:
                    return f"{sorted(left)} remain on {member.name}"
            return ""

        await self._await(remains)
        for member in self._members:
            await member.check()
        check_for_secrets(await self._world.all_that_is_said(), [PLANTED])

    async def _status(self, of=None):
        """It is empty while there is no such object, or the status is of an older spec."""
        of = of or self._bundle
        live = await self._world.hub.get(of.manifest) or {}
        found = live.get("status", {})
        if not found or found.get("observedGeneration") != live["metadata"]["generation"]:
            return {}
        return found | {"reason": found["conditions"][0]["reason"]}

    def _new_tokens(self, found):
        return sorted({each["token"] for each in found.get("awaiting", [])} - self._given)

    async def _approve(self, tokens):
        self._given.update(tokens)
        self.history.append(f"approve {tokens}")
        self._tally["approval"] += 1
        await self._subject.annotate("approve", ",".join(tokens))

    async def _settle(self, release, reason="Ready"):
        """Approve what is asked, until the members have just this release. Gives the status."""
        declared, found = {each["metadata"]["name"] for each in release.manifests}, {}

        async def differs():
            nonlocal found
            found = await self._status()
            if reason == "Ready" and self._new_tokens(found):
                # The canary gets a release after the status has dropped the older one's token.
                is_next = len(release.on_canary) == len(release.manifests)
                if is_next and (tokens := self._new_tokens(await self._status())):
                    release.is_approved = True
                    await self._approve(tokens)
            if found.get("reason") != reason:
                return f"it is not {reason}"
            for member in self._members:
                member.disturbed = set()
                if lacking := await member.lacks(release.manifests):
                    return f"{member.name} lacks {lacking}"
                try:
                    ours = await member.check()
                except Violation as violation:
                    # A run may prune between the two reads, and a woken one records afterwards.
                    if str(violation).startswith("unrecorded"):
                        return str(violation)
                    raise
                check_for_secrets(member.stored, [PLANTED])
                if left := [name for name in ours.keys() - declared if not name.startswith(KEPT)]:
                    return f"{member.name} still has {left}"
            for each in (self._world.one, self._world.two) if self._has_extra else ():
                if await each.is_gone(_EXTRA):
                    return "the project's other bundle is missing"
            found = await self._status()
            return "" if found.get("reason") == reason else f"it is no longer {reason}"

        await self._await(differs)
        self.history.append(f"{reason} at release-{release.number}, in {found['rolloutId']}")
        return found

    async def _await(self, obstacle, pause=0.5):
        """Wait until `obstacle` gives nothing. Any broken promise ends the wait."""
        deadline = time.monotonic() + PATIENCE
        while True:
            why = await obstacle()
            for broken in (self._broken, self._arena.complaints):
                if broken:
                    raise Violation(broken.pop(0))
            if not why:
                return
            if time.monotonic() > deadline:
                said = [await self._status(each) for each in {self._bundle, self._subject}]
                said += [
                    [t["spec"], t.get("status")] for t in (await self._bundle.targets()).values()
                ]
                raise Violation("\n  ".join([f"unconverged: {why}", *map(json.dumps, said)]))
            await asyncio.sleep(pause)

    async def _before(self, request, index):
        """Judge a write to a member when it is asked for, whatever its fate."""
        member, name = self._members[index - 1], request.path.rpartition("/")[2]
        body = await request.text()
        self._writes += 1
        self._arena.count_write()
        if "/secrets" not in request.path:
            self._arena.listen(body)
        if request.method == "DELETE":
            await self._before_delete(member, name)
        release = self._release_in(request, body) if member.name == "rest" else None
        if release and (why := release.objection(self._soak)):
            self._broken.append(f"early: the rest got release-{release.number}, but {why}")

    async def _before_delete(self, member, name):
        if name.startswith(KEPT) or (name == "extra" and not self._extra_may_go):
            self._broken.append(f"deleted: {name} on {member.name} was to be kept")
        if not name.startswith("only-"):
            return
        number = int(name.removeprefix("only-"))
        may_prune = self._is_undoing or any(not r.objection(0) for r in self._releases[number:])
        if member.name == "rest" and not may_prune:
            self._broken.append(f"early: {name} was pruned on the rest for no admitted release")
        # A rollback would need the name again.
        is_free = self._story in ("releases", "stale approval") and name not in member.untouchable
        if is_free and random.Random(f"{self._seed}{member.name}{name}").random() < 0.4:
            self.history.append(f"  before DELETE on {member.name}: rival_replaces {name}")
            self._tally["rival write"] += 1
            acting = asyncio.ensure_future(member.rival_replaces(name))
            self._weather.in_flight.add(acting)
            await asyncio.shield(acting)

    async def _around(self, request, index, forward):
        body, name = await request.text(), request.path.rpartition("/")[2]
        if self._refusals and name == "password" and request.method == "PATCH":
            self._refusals -= 1
            self._tally["Secret refused"] += 1
            return status(400, "BadRequest", f"a webhook denied {_values_in(body)}")
        release = self._release_in(request, body) if index == 1 else None
        is_first = release and name not in release.on_canary
        if is_first:
            release.on_canary[name] = time.monotonic()
        response = await forward()
        if is_first and response.status >= 400:
            del release.on_canary[name]
        return response

    def _release_in(self, request, body):
        is_apply = "apply-patch" in request.content_type and "/flotil-" not in request.path
        found = is_apply and _RELEASE.search(body)
        return self._releases[int(found[1]) - 1] if found else None

    async def _clean_up(self):
        """Leave the replicas no work, even after a broken promise."""
        hub = self._world.hub
        await hub.client.request("DELETE", f"/api/v1/namespaces/{hub.namespace}/secrets")
        for resource in (PROJECTS, BUNDLES):
            for item in (await hub.client.list(resource, hub.namespace)).items:
                await hub.client.delete(resource, hub.namespace, item["metadata"]["name"])


def _values_in(body):
    secret = json.loads(body)
    return secret.get("stringData") or secret.get("data")
