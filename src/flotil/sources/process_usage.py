"""Measure a running program with its children, on Linux.

Resource limits cannot do this job: Go reserves its memory in a way that they do not cover, and
they apply to each of Git's processes separately.
"""

import os
from contextlib import suppress
from pathlib import Path

_PAGE = os.sysconf("SC_PAGE_SIZE")
_TICKS = os.sysconf("SC_CLK_TCK")


def usage_of(pid: int) -> tuple[int, float]:
    """Return the bytes of memory that no file backs, and the seconds of CPU time so far."""
    pages = ticks = 0
    pending = [str(pid)]
    for each in pending:
        with suppress(OSError):  # It has ended, or this system has no /proc.
            folder = Path("/proc", each)
            _, resident, shared = map(int, (folder / "statm").read_bytes().split()[:3])
            pages += resident - shared
            ticks += sum(
                map(int, (folder / "stat").read_bytes().rpartition(b")")[2].split()[11:15])
            )
            for children in folder.glob("task/*/children"):  # Any thread may start a program.
                with suppress(OSError):
                    pending += children.read_text().split()
    return pages * _PAGE, ticks / _TICKS
