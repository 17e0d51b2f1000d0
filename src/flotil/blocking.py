"""The verbs for callers that have no event loop.

Each takes the same arguments as the async function of the same name in `flotil`. Pass a cluster
from `flotil.connect` that is not open, because the call opens and closes it.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import ParamSpec, TypeVar

from flotil import api, engine, history_api

__all__ = [
    "apply",
    "check",
    "destroy",
    "explain",
    "history",
    "list_bundles",
    "plan",
    "plan_destroy",
    "plan_release",
    "plan_rollback",
    "release",
    "render",
    "rollback",
    "status",
]

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _blocking(verb: Callable[_P, Awaitable[_T]]) -> Callable[_P, _T]:
    @functools.wraps(verb)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        async def connected() -> _T:
            async with AsyncExitStack() as stack:
                for argument in (*args, *kwargs.values()):
                    if isinstance(argument, engine.Cluster):
                        await stack.enter_async_context(argument)
                return await verb(*args, **kwargs)

        return asyncio.run(connected())

    return call


apply = _blocking(api.apply)
check = _blocking(history_api.check)
destroy = _blocking(api.destroy)
explain = _blocking(engine.explain)
history = _blocking(history_api.history)
list_bundles = _blocking(engine.list_bundles)
plan = _blocking(api.plan)
plan_destroy = _blocking(api.plan_destroy)
plan_release = _blocking(api.plan_release)
plan_rollback = _blocking(api.plan_rollback)
release = _blocking(api.release)
render = _blocking(engine.render_bundle)
rollback = _blocking(api.rollback)
status = _blocking(api.status)
