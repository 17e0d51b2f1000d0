"""Match the `include` and `exclude` patterns of a source against relative paths."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache

from flotil.manifests.parsed_document import FieldPath
from flotil.spec.errors import FieldError

_MAX_ALTERNATIVES = 256
_BRACES = re.compile(r"\{([^{}]*)\}")


@dataclass(frozen=True)
class FileFilter:
    """Chooses files by their paths below a folder. An empty filter chooses all."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.include or self.exclude)

    def takes(self, file: str) -> bool:
        is_included = not self.include or any(matches(each, file) for each in self.include)
        return is_included and not any(matches(each, file) for each in self.exclude)

    def enters(self, folder: str) -> bool:
        """Whether any file below the folder is not excluded."""
        whole = (x for each in self.exclude for x in _alternatives(each) if x.endswith("/**"))
        return not any(matches(each[:-3], folder) for each in whole)


def check_glob(pattern: str, path: FieldPath) -> None:
    try:
        patterns = _alternatives(pattern)
    except ValueError as error:
        raise FieldError(path, str(error), "Write it like *.{yaml,yml}.") from None
    if any({"", ".", ".."} & {*each.split("/")} for each in patterns):
        remedy = "Write a path below the folder, like apps/*.yaml, or tests/** for a whole folder."
        raise FieldError(path, "can match no file", remedy)


def matches(pattern: str, path: str) -> bool:
    """`*` and `?` stay within one name, and `**` also crosses folders."""
    names = tuple(path.split("/"))
    return any(_matches(tuple(each.split("/")), names) for each in _alternatives(pattern))


def _matches(parts: tuple[str, ...], names: tuple[str, ...]) -> bool:
    """Track how many names the parts so far can consume, which takes no backtracking."""
    ends = {0}
    for number, part in enumerate(parts, 1):
        reached = {at for at in ends if part == "**" and number < len(parts)}
        for at in ends:
            last = len(names) if "**" in part else min(at + 1, len(names))
            spans = range(at + 1, last + 1)
            reached.update(end for end in spans if fnmatchcase("/".join(names[at:end]), part))
        ends = reached
    return len(names) in ends


@lru_cache(maxsize=256)
def _alternatives(pattern: str) -> tuple[str, ...]:
    pending, found = [pattern], []
    while pending:
        each = pending.pop()
        if group := _BRACES.search(each):
            pending += (
                each[: group.start()] + x + each[group.end() :] for x in group[1].split(",")
            )
        elif "{" in each or "}" in each:
            raise ValueError("has an unmatched brace")
        else:
            found.append(each)
        if len(pending) + len(found) > _MAX_ALTERNATIVES:
            raise ValueError(f"has more than {_MAX_ALTERNATIVES} alternatives")
    return tuple(found)
