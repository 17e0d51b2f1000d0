"""Limits on input, all far above what real manifests need. See docs/reference/input.md."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from flotil.errors import InputError

T = TypeVar("T")

MIB = 1 << 20

MAX_BYTES = 256 * MIB
"""The largest file, stream or download."""

MAX_DEPTH = 200
"""The deepest nesting of maps and lists. Code that recurses over a manifest can rely on it."""

TOO_DEEP = f"maps and lists are nested more than {MAX_DEPTH} deep"

VALUE_WEIGHT = 16
"""The bytes that each value copied by a YAML alias is charged, on top of its text."""

MAX_POOLED = 32 * MIB
"""The bytes that aliases may add to many files together, on top of four times their size."""


def alias_allowance(size: int) -> int:
    """Return the bytes that aliases may add to one stream of this size."""
    return 16 * MIB + 4 * size


@dataclass
class AliasBudget:
    left: int


_pool: ContextVar[AliasBudget] = ContextVar("alias_pool")


@contextmanager
def shared_alias_budget() -> Iterator[None]:
    """Make the files read in this block share one alias budget, as thousands could add up."""
    token = _pool.set(AliasBudget(MAX_POOLED))
    try:
        yield
    finally:
        _pool.reset(token)


def alias_pool(size: int) -> AliasBudget:
    """Return the shared budget, after adding the share of a stream of this size."""
    pool = _pool.get(None) or AliasBudget(MAX_POOLED)
    pool.left += 4 * size
    return pool


HUB_BYTES = 256 * MIB
"""The memory that a hub gives to one load of a Bundle's sources, as `reserve` estimates it."""

LOCAL_BYTES = 768 * MIB
"""The same for the command line and the library. Plain text of `MAX_BYTES` just fits."""

_PARSED_VALUE = 150
_STARTS_OF_VALUES = (b"\n", b"\r", b",", b":", b"- ", b"? ", b"[", b"{")


@dataclass
class Quota:
    tenant: str | None
    """It is None without a hub."""
    total: int = 0
    reserved: dict[Hashable, int] = field(default_factory=dict)


_quota: ContextVar[Quota | None] = ContextVar("quota", default=None)


def current_quota() -> Quota | None:
    """Return the quota of a hub's tenant, if one is in force."""
    quota = _quota.get()
    return quota if quota and quota.tenant is not None else None


@contextmanager
def quota_for(tenant: str | None) -> Iterator[None]:
    token = _quota.set(Quota(tenant))
    try:
        yield
    finally:
        _quota.reset(token)


def separate_quota() -> AbstractContextManager[None]:
    """Give a block a quota of its own, if what it reads is dropped or has been counted."""
    return quota_for(quota.tenant) if (quota := _quota.get()) else nullcontext()


def reserve(name: str, size: int, key: Hashable = None) -> None:
    """Count memory against the quota, or else on its own. Of one name and key, the most counts."""
    quota = _quota.get() or Quota(None)
    if size > (before := quota.reserved.get((name, key), 0)):
        quota.reserved[name, key] = size
        quota.total += size - before
    if quota.tenant is None and quota.total > LOCAL_BYTES:
        raise InputError(
            f"{name}: with this, the input needs more than the limit of {LOCAL_BYTES // MIB} MiB "
            "of memory",
            remedy="Check that this is the input you meant, or split it among several bundles.",
        )
    if quota.tenant is not None and quota.total > HUB_BYTES:
        raise InputError(
            f"{name}: with this, the sources need more than the limit of {HUB_BYTES // MIB} MiB "
            "of memory that a hub gives to one Bundle",
            remedy="Check that this is the input you meant, or split the Bundle.",
        )


def reserve_to_parse(name: str, data: bytes, key: Hashable = None) -> None:
    """Count the most that YAML or JSON can take once parsed, which its text quickly tells."""
    reserve(name, 3 * len(data) + _PARSED_VALUE * sum(map(data.count, _STARTS_OF_VALUES)), key)


def measure(value: Any) -> tuple[int, int]:
    """Return a value's approximate size in bytes, and its nesting depth."""
    weight = height = 0
    level = [value]
    while level:
        weight += VALUE_WEIGHT * len(level)
        below: list[Any] = []
        nested = False
        for item in level:
            if type(item) is str:
                weight += len(item)
            elif type(item) is dict:
                below += item
                below += item.values()
                nested = True
            elif type(item) is list:
                below += item
                nested = True
        height += nested
        level = below
    return weight, height


def check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{name}: larger than the limit of {MAX_BYTES // MIB} MiB",
            remedy="Check that this is the file you meant, or split it.",
        )


def out_of_memory(name: str) -> InputError:
    return InputError(
        f"{name}: too large for the memory that flotil may use",
        remedy="Check that this is the input you meant. Split the bundle, or allow more memory.",
    )


def within_memory(name: str, work: Callable[[], T]) -> T:
    """Turn MemoryError into InputError. Parsed input can take a hundred times its file's size."""
    try:
        return work()
    except MemoryError:
        pass  # Leaving the handler frees the partial result, which makes room for the error.
    raise out_of_memory(name)
