"""Count the CPU time and memory of programs, with all that they start. It needs Linux."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic

from bench.timing import BenchError

_PAGE_MB = os.sysconf("SC_PAGE_SIZE") / 2**20
_TICKS = os.sysconf("SC_CLK_TCK")
_SAMPLE_SECONDS = 0.1
_IDLE_CPU = 0.03
_FORKED_WITHOUT_EXEC = 0x40


class Processes:
    """Open it with `sampling`, which keeps the peaks up to date."""

    def __init__(self, *pids: int) -> None:
        self._pids = pids
        self._seen: set[Path] = set()
        self.peak = 0.0
        """The most MB resident at once. A program's files count once, however often it runs."""
        self.peak_of_sum = 0.0
        """The same with every process's resident size simply added up."""

    @contextlib.contextmanager
    def sampling(self) -> Iterator["Processes"]:
        stop = threading.Event()

        def sample() -> None:
            while not stop.wait(_SAMPLE_SECONDS):
                self._sample()

        thread = threading.Thread(target=sample)
        thread.start()
        try:
            yield self
        finally:
            stop.set()
            thread.join()

    def cpu(self) -> float:
        """Return the seconds so far, including those of children that have ended."""
        return sum(int(ticks) for _, stat in self._tree() for ticks in stat[11:15]) / _TICKS

    def open_files(self) -> int:
        found = 0
        for folder, _ in self._tree():
            with contextlib.suppress(OSError):
                found += len(list((folder / "fd").iterdir()))
        return found

    async def until(self, holds: Callable[[], object], failure: str, patience: float = 900) -> None:
        """Wait for a condition. A program that has ended is an error at once."""
        deadline = monotonic() + patience
        while not holds():
            if any(_stat(Path(f"/proc/{pid}"))[0] == "Z" for pid in self._pids):
                raise BenchError(f"{failure}, because a program has ended")
            if monotonic() > deadline:
                raise BenchError(f"{failure} within {patience:g} s")
            await asyncio.sleep(0.05)

    async def until_idle(self) -> None:
        """Wait until they have used almost no CPU for a second."""
        before, deadline = -1.0, monotonic() + 900
        while (now := self.cpu()) - before > _IDLE_CPU:
            if monotonic() > deadline:
                raise BenchError("the programs never became idle")
            before = now
            await asyncio.sleep(1)

    def _tree(self) -> Iterator[tuple[Path, list[str]]]:
        pending = [Path(f"/proc/{pid}") for pid in self._pids]
        for folder in pending:
            with contextlib.suppress(OSError):  # It has ended.
                yield folder, _stat(folder)
                # A child is listed under the thread that started it, and Go uses any.
                for thread in (folder / "task").iterdir():
                    with contextlib.suppress(OSError):
                        children = (thread / "children").read_text().split()
                        pending += (Path("/proc", child) for child in children)

    def _sample(self) -> None:
        tree, private, added, files = dict(self._tree()), 0, 0, dict[Path, int]()
        for folder, stat in tree.items():
            # Between fork and exec, a child shows all of its parent's memory as its own.
            if int(stat[6]) & _FORKED_WITHOUT_EXEC and folder not in self._seen:
                continue
            with contextlib.suppress(OSError):
                program = (folder / "exe").readlink()
                resident, shared = map(int, (folder / "statm").read_text().split()[1:3])
                private, added = private + resident - shared, added + resident
                files[program] = max(files.get(program, 0), shared)
        self._seen = set(tree)
        self.peak = max(self.peak, (private + sum(files.values())) * _PAGE_MB)
        self.peak_of_sum = max(self.peak_of_sum, added * _PAGE_MB)


def _stat(folder: Path) -> list[str]:
    return (folder / "stat").read_text().rpartition(")")[2].split()
