"""Apply one bundle to many clusters, with one plan, one rollout and one status.

To follow an apply, read `api.py`, `preparation.py`, `run.py`, `rollout.py` and `member_runner.py`,
in that order. The public names load on first use, so that a run on one cluster imports none.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flotil.fleet._public import *  # noqa: F403
else:
    # `from flotil.fleet import policy` calls this first, and must not load the whole package.
    _VERBS = (
        "render",
        "plan",
        "apply",
        "status",
        "destroy",
        "release",
        "rollback",
        "check_removed",
        "check",
        "history",
    )

    def __getattr__(name: str) -> object:
        if name == "__all__" or name[:1].isupper() or name.removeprefix("plan_") in _VERBS:
            public = import_module("flotil.fleet._public")
            if name == "__all__" or name in public.__all__:
                return getattr(public, name)
        raise AttributeError(f"module 'flotil.fleet' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
