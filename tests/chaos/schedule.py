"""One seeded schedule: a few faulty rollouts over two clusters, then one clean run.

Some go on to a bad release, and to rollbacks of it that meet the same faults.

The first cluster is the canary. Each revision declares other ConfigMaps, a Secret with a planted
value, an object to be kept and sometimes a Job, which sometimes fails.
"""

import asyncio
import json
import random

from tests.chaos import runners
from tests.chaos.member import BUNDLE, KEPT, Violation, check_for_secrets
from tests.chaos.weather import Weather
from tests.support import objects

NAMES = tuple(f"cm-{index}" for index in range(6))
ENDINGS = {"runs on": 10, "cut off": 8, "SIGKILL": 1, "frozen": 1}
VERBS = {"apply": 12, "apply --rollback-on-failure": 3, "rollback": 2, "destroy": 3}
TIMEOUT = 120


class Schedule:
    def __init__(self, seed, members, lanes, folder, tally):
        """`lanes.open(weather)` gives a Fleet file whose requests pass through that weather."""
        self._seed, self._chance = seed, random.Random(seed)
        self._members, self._lanes, self._folder, self._tally = members, lanes, folder, tally
        self._revisions = 0
        self._planted, self._said = [], []
        self._broken = []
        self.history = []

    async def play(self):
        if self._chance.random() < 0.7:
            await self._clean_run("apply")
        for number in range(self._chance.randint(1, 3)):
            (verb,) = self._chance.choices(list(VERBS), list(VERBS.values()))
            await self._faulty_run(f"{self._seed}/{number}", verb, self._chance.choice((0, 0.3)))
        good = await self._clean_run("apply")
        if self._chance.random() < 0.35:
            await self._undo_a_release(good)
        if self._chance.random() < 0.3:
            await self._clean_run("destroy")

    async def _undo_a_release(self, good):
        """However often a rollback is cut short, one more ends at the good revision."""
        if self._chance.random() < 0.5:
            await self._clean_run("apply")
        else:
            file, _ = self._next_revision(clean=True, broken=True)
            self.history.append(f"apply {file.name}, which fails on the canary")
            restarts = self._lanes.restarts
            with self._lanes.open(self._weather("", 0, "bad", ())) as fleet:
                await runners.call("apply", file, fleet, self._said, TIMEOUT)
            if self._met_a_restart(restarts):
                return  # It may have written nothing, and then `good` is what a rollback undoes.
        for number in range(self._chance.randint(1, 2)):
            await self._faulty_run(f"{self._seed}/undo/{number}", "rollback", 0)
        await self._clean_run("rollback", good)

    def _next_revision(self, *, clean, broken=False):
        chance, self._revisions = self._chance, self._revisions + 1
        # A clean run must be able to succeed, so it stays off the rival's names.
        taken = {name for member in self._members for name in member.untouchable}
        names = [name for name in chance.sample(NAMES, 3) if not (clean and name in taken)]
        manifests = [objects.config_map(name, key=chance.choice("ab")) for name in names]
        self._planted.append(f"planted-{chance.getrandbits(64):x}")
        manifests.append(objects.secret("login", password=self._planted[-1]))
        if chance.random() < 0.5:
            # Once it is left out it is released, and declaring it again would take --adopt.
            kept = objects.config_map(f"{KEPT}{self._revisions}")
            manifests.append(objects.annotated(kept, {"flotil.dev/policy": "keep"}))
        if broken or chance.random() < 0.2:
            fate = "fail" if broken or (not clean and chance.random() < 0.5) else None
            manifests.append(objects.job(f"job-{self._revisions}", simulate=fate))
        stem = self._folder / f"revision-{self._revisions}"
        stem.with_suffix(".json").write_text("\n".join(map(json.dumps, manifests)))
        stages = [{"clusters": {"names": [self._members[0].name]}}, {}]
        spec = {"sources": [{"path": f"{stem.name}.json"}], "rollout": {"stages": stages}}
        bundle = {"apiVersion": "flotil.dev/v1alpha1", "kind": "Bundle", "spec": spec}
        stem.with_suffix(".yaml").write_text(json.dumps(bundle | {"metadata": {"name": BUNDLE}}))
        return stem.with_suffix(".yaml"), manifests

    def _weather(self, seed, rate, verb, manifests, meddle=None):
        """Weather that also looks at the canary when the run first writes to the other cluster."""
        canary, opened = self._members[0], []
        for member in self._members:
            member.disturbed = set()

        async def before_write(request, index):
            if index and verb.startswith("apply") and not opened:
                opened.append(asyncio.ensure_future(canary.lacks(manifests)))
                lacking = await asyncio.shield(opened[0])
                if lacking and not weather.overtaken:
                    self._broken.append(f"early: the second stage opened without {lacking}")
            if meddle:
                await meddle(request, self._members[index])

        weather = Weather(seed, rate, self._tally, before_write)
        return weather

    async def _faulty_run(self, seed, verb, rivalry):
        chance = self._chance
        (ending,) = chance.choices(list(ENDINGS), list(ENDINGS.values()))
        if ending == "frozen" and "undo" in seed:
            ending = "SIGKILL"  # The run that overtakes a frozen one would be another release.
        rate = chance.choice((0, 0.05, 0.15, 0.3))
        last_write, writes, reached = chance.randint(1, 12), 0, asyncio.Event()
        file, manifests = self._next_revision(clean=False)
        self.history.append(f"{verb} {file.name}, {rate=}, {rivalry=}, {ending} at {last_write}")

        async def meddle(request, member):
            nonlocal writes
            name = request.path.rpartition("/")[2]
            rival = random.Random(f"{seed}{member.name}{request.method}{name}")
            if name in NAMES and name not in member.disturbed and rival.random() < rivalry:
                acts = (member.rival_replaces, member.rival_replaces, member.rival_edits)
                act = rival.choice((*acts, member.rival_deletes))
                self.history.append(f"  before {request.method}: {act.__name__} {name}")
                self._tally["rival write"] += 1
                acting = asyncio.ensure_future(act(name))
                weather.in_flight.add(acting)
                await asyncio.shield(acting)
            writes += 1
            if writes == last_write and ending != "runs on":
                reached.set()
            if reached.is_set() and ending == "frozen":
                await weather.thawed.wait()

        weather = self._weather(seed, rate, verb, manifests, meddle)
        with self._lanes.open(weather) as fleet:
            if ending in ("runs on", "cut off"):
                run = runners.call(verb, file, fleet, self._said, TIMEOUT)
                errors = await runners.run_here(run, weather, reached)
                self.history += [f"  {error}" for error in errors]
            else:
                command = *verb.split(), "-b", file, "--fleet", fleet, "--timeout", f"{TIMEOUT}s"
                meanwhile = self._overtake if ending == "frozen" else None
                self._said.append(await runners.run_apart(command, weather, reached, meanwhile))
            weather.cut = True
            await weather.settled()
        self._tally[ending if reached.is_set() else "runs on"] += 1
        self._tally[f"faulty {verb}"] += 1
        await self._check()

    async def _overtake(self):
        """Another run takes the frozen one's lock, and rolls out another revision."""
        file, _ = self._next_revision(clean=False)
        self.history.append(f"  meanwhile: apply {file.name}")
        with self._lanes.open(self._weather("", 0, "overtake", ())) as fleet:
            await runners.call("apply", file, fleet, self._said, TIMEOUT)

    async def _clean_run(self, verb, revision=None):
        """Gives the revision that it leaves, which for a rollback must be the one given."""
        file, manifests = revision = revision or self._next_revision(clean=True)
        self.history.append(f"clean {verb} {file.name}")
        restarts = self._lanes.restarts
        with self._lanes.open(self._weather("", 0, verb, manifests)) as fleet:
            errors = await runners.call(verb, file, fleet, self._said, TIMEOUT)
        if errors and self._met_a_restart(restarts):
            self._tally["clean run met a restart"] += 1  # So it was not a clean one.
            await self._check()
            return await self._clean_run(verb, revision)
        if errors:
            raise Violation(f"unconverged: a clean {verb} failed: {errors[0]}")
        manifests = [] if verb == "destroy" else manifests
        declared = {manifest["metadata"]["name"] for manifest in manifests}
        for member, ours in zip(self._members, await self._check(), strict=True):
            wrong = [*await member.lacks(manifests), *(ours.keys() - declared)]
            if wrong:
                raise Violation(f"unconverged: {wrong} on {member.name}")
        self._tally[f"clean {verb}"] += 1
        return revision

    def _met_a_restart(self, restarts_before):
        return self._lanes.restarts != restarts_before or restarts_before % 2

    async def _check(self):
        await self._lanes.servers_are_up()
        ours = [await member.check() for member in self._members]
        if self._broken:
            raise Violation(self._broken[0])
        said = "\n".join([*self._said, *(member.stored for member in self._members)])
        check_for_secrets(said, self._planted)
        return ours
