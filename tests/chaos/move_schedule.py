"""One seeded schedule of a move or a pivot: a few faulty runs and aborts, then one clean run.

The end must be that of an undisturbed run or, after an abort, the state before the first one.
"""

import asyncio
import base64
import contextlib
import itertools
import json
import random

import flotil
from flotil import lifecycle
from flotil.kube import ApiError
from tests.chaos import runners
from tests.chaos.arena import Arena, kubeconfig
from tests.chaos.member import Violation, check_for_secrets
from tests.chaos.weather import Weather, status
from tests.lifecycle import capi, test_move_interruptions, test_pivot
from tests.lifecycle.world import ClusterPair
from tests.support import objects
from tests.support.harness import Kube

ENDINGS = {"runs on": 3, "cut off": 12, "SIGKILL": 1, "frozen": 3}
TIMEOUT = 300
_MOVED = ("clusters", "machines", "baremetalhosts", "secrets", "pools")


class MoveArena(Arena):
    """The first server is the source, and the second the target."""

    @contextlib.asynccontextmanager
    async def opened(self):
        sandbox = self.sandbox
        source, target = (
            flotil.connect(kubeconfig=sandbox.kubeconfig, context=c) for c in sandbox.contexts[:2]
        )
        async with super().opened(), source, target:
            kubes = [Kube(client, sandbox, "default") for client in self.clients]
            await asyncio.gather(*map(_prepare, kubes))
            self.pair, self._calm = ClusterPair(sandbox, source, target, kubes), {}
            yield self

    async def schedule(self, seed):
        return MoveSchedule(seed, self)

    async def calm_end(self, verb):
        """The state that an undisturbed run leaves, and how many writes it makes."""
        if verb not in self._calm:
            self._calm[verb] = asyncio.ensure_future(MoveSchedule(0, self, verb).play_calmly())
        return await self._calm[verb]


async def _prepare(kube):
    site = [capi.simple_crd(capi.SITE, kind) for kind in ("Definition", "Pool")]
    await capi.install_crds(kube, [*capi.real_crds(), *site])
    await capi.await_collector(kube)


class MoveSchedule:
    def __init__(self, seed, arena, verb=None):
        self._seed, self._chance = seed, random.Random(seed)
        self._arena, self._tally = arena, arena.tally
        self._verb = verb or ("move", "pivot")[seed % 2]
        self._secret = capi.secret("a-host-bmc" if self._verb == "move" else "a-kubeconfig")
        self._said, self._broken, self.history = [], [], []
        self._edits, self._edited, self._editing = itertools.count(), None, asyncio.Lock()
        self._writes = 0

    async def play_calmly(self):
        await self._set_up()
        if errors := await self._clean_run(abort=False):
            raise Violation(f"unconverged: an undisturbed {self._verb} failed: {errors[0]}")
        await self._check()
        return await self._state(), self._writes

    async def play(self):
        chance = self._chance
        done, writes = await self._arena.calm_end(self._verb)
        await self._set_up()
        before = await self._state(is_back=True)
        for number in range(chance.randint(1, 3)):
            abort = bool(number) and chance.random() < 0.3
            last_write = chance.randint(1, writes // 3 if number else writes)
            await self._faulty_run(f"{self._seed}/{number}", abort, last_write)
        # An abort that has begun must be finished. One that comes too late is refused.
        abort = chance.random() < 0.4
        errors = await self._clean_run(abort=abort)
        if not abort and errors and "abort" in errors[0] and "is unfinished" in errors[0]:
            errors = await self._clean_run(abort=True) or await self._clean_run(abort=False)
        elif abort and errors and "has begun to delete" in errors[0]:
            errors, abort = await self._clean_run(abort=False), False
        if errors:
            raise Violation(f"unconverged: a clean run failed: {errors[0]}")
        await self._check()
        is_back = abort and await self._stage.here.is_there(capi.cluster("a"))
        await self._undo_edit(self._stage.here if is_back else self._stage.there)
        if difference := _difference(
            await self._state(is_back=is_back), before if is_back else done
        ):
            raise Violation(f"unconverged: {difference}")
        self._tally[f"{self._verb} {'aborted' if is_back else 'finished'}"] += 1

    async def _set_up(self):
        builder = test_move_interruptions if self._verb == "move" else test_pivot
        stage = self._stage = await builder.staged(self._arena.pair)
        # These two stay, although the garbage collector would take the first with its owner.
        self._dependent = capi.owned(objects.role("dependent"), stage.manifests[0])
        self._neighbours = [capi.cluster("b"), capi.secret("b-ca")]
        await stage.here.add(self._dependent, *self._neighbours)
        self._versions = await stage.here.versions(self._neighbours)
        self._planted = [capi.PASSWORD, self._arena.pair.target._config.token]
        self.history.append(f"{self._verb} in {stage.namespace}")

    async def _state(self, *, is_back=False):
        if self._verb == "move":
            return await test_move_interruptions.state(self._stage)
        # An abort puts back the values of fields, but not their managers.
        is_installed = await self._stage.there.is_there(objects.config_map("installed"))
        return repr(await test_pivot.state(self._stage, managers=is_installed or not is_back))

    @contextlib.contextmanager
    def _lane(self, weather):
        with self._arena.lane(weather) as address:
            file = self._arena.folder / f"{address.rpartition('/')[2]}.kubeconfig"
            namespaces = dict.fromkeys(("source", "target"), self._stage.namespace)
            file.write_text(json.dumps(kubeconfig(address, namespaces)))
            yield file

    async def _call(self, file, abort):
        """Gives the run's errors, of which there is at most one."""
        options = {"timeout": TIMEOUT, "on_progress": lambda each: self._said.append(repr(each))}
        source, target = (flotil.connect(kubeconfig=file, context=c) for c in ("source", "target"))
        try:
            async with source, target:
                if self._verb == "move":
                    verb = lifecycle.abort_move if abort else lifecycle.move_clusters
                    result = await verb(source, target, cluster="a", **options)
                elif abort:
                    result = await lifecycle.abort_pivot(source, "a", target=target, **options)
                else:
                    options["recipe"] = "configmap/recipe"
                    result = await lifecycle.pivot_cluster(source, "a", target=target, **options)
        except flotil.FlotilError as error:
            self._said.append(f"{error} {error.remedy}")
            return [str(error)]
        self._said.append(repr(result))
        return []

    async def _clean_run(self, *, abort):
        async def count(*_):
            self._writes += 1

        self.history.append(f"clean {'abort' if abort else 'run'}")
        with self._lane(Weather("", 0, self._tally, count, self._around)) as file:
            errors = await self._call(file, abort)
        self.history += [f"  {error}" for error in errors]
        return errors

    async def _faulty_run(self, seed, abort, last_write):
        chance = self._chance
        (ending,) = chance.choices(list(ENDINGS), list(ENDINGS.values()))
        rate, rivalry = chance.choice((0, 0.05, 0.15, 0.3)), chance.choice((0, 0.15))
        overtaker_aborts, refusals = chance.random() < 0.4, int(chance.random() < 0.15)
        what = "abort" if abort else "run"
        self.history.append(f"{what}, {rate=}, {rivalry=}, {ending} at {last_write}")
        writes, reached, rival = 0, asyncio.Event(), random.Random(seed)
        name, contested = self._secret["metadata"]["name"], set()

        async def meddle(request, index):
            nonlocal writes
            writes += 1
            is_last_moment = request.method == "DELETE" and request.path.endswith(f"/{name}")
            if rivalry and (rival.random() < rivalry or (is_last_moment and not contested)):
                contested.update([name] * is_last_moment)
                weather.in_flight.add(editing := asyncio.ensure_future(self._edit()))
                await asyncio.shield(editing)
            if writes == last_write and ending != "runs on":
                self.history.append(f"  at {request.method} {request.path}")
                reached.set()
            if reached.is_set() and ending == "frozen":
                await weather.thawed.wait()

        async def around(request, index, forward):
            nonlocal refusals
            if refusals and request.method == "POST" and request.path.endswith("/secrets"):
                refusals -= 1
                self._tally["Secret refused"] += 1
                return status(400, "BadRequest", f"no: {(await request.json()).get('data')}")
            return await self._around(request, index, forward)

        async def overtake():
            self.history.append("meanwhile:")
            await self._clean_run(abort=overtaker_aborts)

        weather = Weather(seed, rate, self._tally, meddle, around)
        with self._lane(weather) as file:
            if ending in ("runs on", "cut off"):
                errors = await runners.run_here(self._call(file, abort), weather, reached)
                self.history += [f"  {error}" for error in errors]
            else:
                command = [self._verb, "--kubeconfig", file, "--context", "source"]
                command += ["--to-context", "target", "--cluster", "a"]
                if abort:
                    command.append("--abort")
                elif self._verb == "pivot":
                    command += ["--recipe", "configmap/recipe"]
                meanwhile = overtake if ending == "frozen" else None
                self._said.append(await runners.run_apart(command, weather, reached, meanwhile))
            weather.cut = True
            await weather.settled()
        self._tally[ending if reached.is_set() else "runs on"] += 1
        self._tally[f"faulty {self._verb}{' --abort' * abort}"] += 1
        await self._check()

    async def _edit(self):
        """Someone changes a Secret on the source. If the server takes that, it must not be lost."""
        async with self._editing:
            value = base64.b64encode(f"edit number {next(self._edits)}".encode()).decode()
            with contextlib.suppress(ApiError):
                if await self._stage.here.patch(self._secret, {"data": {"edit": value}}):
                    self._edited = value
                    self._tally["edit in mid-run"] += 1

    async def _undo_edit(self, site):
        live = await site.get(self._secret)
        if (found := live and live["data"].get("edit")) != self._edited:
            raise Violation(f"lost: the Secret has the edit {found}, and not {self._edited}")
        await site.patch(self._secret, {"data": {"edit": None}})

    async def _around(self, request, index, forward):
        """Look at both servers after each write, before the run learns of its outcome."""
        stage, write = self._stage, f"{request.method} {request.path}"
        if "/secrets" not in request.path:
            try:
                check_for_secrets(await request.text(), self._planted)
            except Violation as violation:
                self._broken.append(str(violation))
        response = await forward()
        try:
            await stage.assert_not_active_on_both(write)
        except AssertionError:
            self._broken.append(f"early: a cluster or host is active on both sides after {write}")
        if request.method == "DELETE" and request.path.split("/")[-2] in _MOVED:
            name = request.path.rpartition("/")[2]
            for manifest in (each for each in stage.manifests if each["metadata"]["name"] == name):
                if await stage.here.is_gone(manifest) and await stage.there.is_gone(manifest):
                    self._broken.append(f"deleted: {name} is on neither side after {write}")
        return response

    async def _check(self):
        if self._broken:
            raise Violation(self._broken[0])
        here = self._stage.here
        if await here.versions(self._neighbours) != self._versions:
            raise Violation("overwritten: the other cluster's objects have changed or are gone")
        if not await here.is_there(self._dependent):
            raise Violation("deleted: a Role went with its owner")
        journals = [await site.journals() for site in (here, self._stage.there)]
        check_for_secrets("\n".join([*self._said, repr(journals)]), self._planted)


def _difference(found, wanted):
    if found == wanted:
        return ""
    pairs = itertools.zip_longest(found, wanted)
    start = max(0, next(at for at, (one, other) in enumerate(pairs) if one != other) - 100)
    return f"found ...{found[start : start + 400]}\n  but not ...{wanted[start : start + 400]}"
