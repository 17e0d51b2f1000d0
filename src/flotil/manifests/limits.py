"""The limits on input. Each is far above real manifests and is stated in docs/input.md."""

from flotil.errors import InputError

MIB = 1 << 20

MAX_BYTES = 256 * MIB
"""The most that one file, stream or download may hold."""

MAX_DEPTH = 200
"""Maps and lists inside one another. Code that recurses over a manifest can rely on this."""

TOO_DEEP = f"maps and lists are nested more than {MAX_DEPTH} deep"

VALUE_WEIGHT = 16
"""What each copied value counts for in alias growth, in bytes, besides its text."""


def alias_allowance(size: int) -> int:
    """How many bytes the aliases in a stream of this size may add to it."""
    return 16 * MIB + 4 * size


def check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{name}: larger than the limit of {MAX_BYTES // MIB} MiB",
            remedy="Check that this is the file you meant, or split it.",
        )
