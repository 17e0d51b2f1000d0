"""The decorator that makes a public verb honour `notify`. It costs nothing where there is none."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeAlias, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Verb: TypeAlias = Callable[_P, Coroutine[Any, Any, _R]]


def through(
    runner: Callable[..., Awaitable[Any]], applies: Callable[[Any], object]
) -> Callable[[_Verb[_P, _R]], _Verb[_P, _R]]:
    """Call `runner(verb, subject, target, **options)` for a subject that `applies` accepts."""

    def decorate(verb: _Verb[_P, _R]) -> _Verb[_P, _R]:
        @functools.wraps(verb)
        async def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            bound = inspect.signature(verb).bind(*args, **kwargs)
            if not applies(bound.args[0]):
                return await verb(*args, **kwargs)
            result: _R = await runner(verb, *bound.args, **bound.kwargs)
            return result

        return call

    return decorate


def has_notify(bundle: Any) -> bool:
    """A bundle that is given by its name has no fields."""
    return not isinstance(bundle, str) and bool(bundle._spec.notify)
