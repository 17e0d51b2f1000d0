"""Ask a local clone whether one commit contains another. Nothing is fetched or written."""

import os
from pathlib import Path

from flotil.errors import InputError
from flotil.sources import programs

_NO_FETCH = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "", "GIT_NO_REPLACE_OBJECTS": "1"}


async def contains(repository: Path, later: str, earlier: str) -> bool:
    """Whether Git knows both commits there, and `earlier` is an ancestor of `later`."""
    if not (later + earlier).isalnum():
        return False
    argv = "git", "merge-base", "--is-ancestor", earlier, later
    try:
        done = await programs.run(
            argv, name=str(repository), env={**os.environ, **_NO_FETCH}, cwd=repository
        )
    except (InputError, OSError):
        return False
    return done.status == 0
