"""The order in which a replica's work starts."""

import asyncio
import random
from collections import Counter
from functools import partial

import pytest

from flotil.controller.runtime import load
from flotil.controller.runtime.controller import Controller
from flotil.controller.runtime.load import WorkerLimit
from flotil.controller.runtime.queue import Priority, PriorityQueue, QueueItem
from flotil.controller.settings import Timing

REPAIR, CHANGE, ROUTINE = Priority


@pytest.fixture(autouse=True)
def no_lag(monkeypatch):
    monkeypatch.setattr(load, "_TICK", 3600)


async def settle():
    for _ in range(6):
        await asyncio.sleep(0)


class Work:
    """Requests that run until the test ends them. A key is TENANT CLUSTER NAME."""

    def __init__(self, queue):
        self.queue, self.started, self.running = queue, [], {}

    def submit(self, key, priority=CHANGE):
        tenant, group, _ = key.split()
        run = partial(self._run, key)
        self.queue.submit(
            QueueItem(key=key, run=run, tenant=tenant, group=group, priority=priority)
        )

    def many(self, prefix, count, priority=CHANGE):
        for number in range(count):
            self.submit(f"{prefix} {number}", priority)

    def busy(self, part):
        return Counter(key.split()[part] for key in self.running)

    async def end(self, key=None):
        await settle()
        self.running[key or next(iter(self.running))].set()
        await settle()

    async def _run(self, key):
        assert key not in self.running
        self.started.append(key)
        self.running[key] = asyncio.Event()
        try:
            await self.running[key].wait()
        finally:
            del self.running[key]


async def test_a_repair_starts_while_every_worker_is_busy_even_if_its_key_was_waiting():
    async with PriorityQueue(4) as queue:
        work = Work(queue)
        work.many("a one", 100)
        work.many("a two", 100, ROUTINE)
        await settle()
        assert len(work.running) == 4
        work.submit("a two 99", REPAIR)
        work.submit("a two 99", ROUTINE)
        await settle()
        assert work.started[4:] == ["a two 99"]
        assert (queue.depth(REPAIR), queue.depth(CHANGE), queue.depth(ROUTINE)) == (0, 97, 98)


async def test_changes_go_before_routine_checks_but_do_not_starve_them():
    async with PriorityQueue(1) as queue:
        work = Work(queue)
        work.many("a routine", 50, ROUTINE)
        work.many("a change", 50)
        for _ in range(15):
            await work.end()
        assert [key.split()[1] for key in work.started] == (["change"] * 7 + ["routine"]) * 2


@pytest.mark.parametrize("priority", Priority)
async def test_a_tenant_with_much_work_gets_no_more_workers_than_one_with_little(priority):
    async with PriorityQueue(6) as queue:
        work = Work(queue)
        for cluster in range(50):
            work.many(f"big c{cluster}", 5, REPAIR if priority is REPAIR else CHANGE)
        await settle()
        work.many("small c0", 10, priority)
        for _ in range(3):
            await work.end()
        assert work.busy(0) == {"big": 3, "small": 3}


@pytest.mark.parametrize("priority", [REPAIR, CHANGE])
async def test_a_frozen_cluster_leaves_a_worker_and_soon_has_only_its_share(priority):
    async with PriorityQueue(8) as queue:
        work = Work(queue)
        work.many("a frozen", 100, priority)
        await settle()
        queue.limit.value = 4
        work.many("a healthy", 100, priority)
        await settle()
        assert work.busy(1) == {"frozen": 7, "healthy": 1}
        queue.limit.value = 8
        for key in work.started[:7]:
            queue.release_worker(key)
        await settle()
        assert work.busy(1) == {"frozen": 7 + 4, "healthy": 4}


@pytest.mark.parametrize("seed", range(5))
async def test_every_request_runs_unless_it_is_cancelled_and_no_key_runs_twice_at_once(seed):
    chance, wanted = random.Random(seed), {}
    async with PriorityQueue(3) as queue:
        work = Work(queue)
        for _ in range(300):
            key, step = " ".join(chance.choices("xy", k=3)), chance.random()
            if step < 0.6:
                work.submit(key, chance.choice(list(Priority)))
                wanted[key] = len(work.started)
            elif step < 0.7:
                queue.cancel(key)
                wanted.pop(key, None)
            elif step < 0.8:
                queue.release_worker(key)
            elif work.running:
                await work.end()
            await settle()
        while work.running:
            await work.end()
        assert all(key in work.started[since:] for key, since in wanted.items())
        assert not any(map(queue.depth, Priority))


async def test_a_later_check_is_made_urgent_by_a_repair_and_the_next_is_routine_again():
    seen = []

    async def reconcile(key):
        return 0 if len(seen) == 1 else None

    async with PriorityQueue(1, lambda priority, _: seen.append(priority)) as queue:
        runs = Controller(queue, "test", reconcile, Timing().retry_delay, requeue_priority=ROUTINE)
        runs.enqueue("key", 600, ROUTINE)
        runs.enqueue("key", 0, REPAIR)
        runs.enqueue("key", 0, CHANGE)
        while len(seen) < 2:
            await asyncio.sleep(0)
    assert seen == [REPAIR, ROUTINE]


def test_fewer_workers_are_used_while_the_loop_lags():
    limit, values = WorkerLimit(16, lambda: None), []
    for lag in [1] * 6 + [0] * 7:
        limit.record(lag)
        values.append(limit.value)
    assert values == [12, 9, 6, 4, 4, 4, 6, 8, 10, 12, 14, 16, 16]
