"""Match paths and names in the three kinds of glob that Argo CD uses."""

import re
from fnmatch import fnmatchcase


def matches_text(pattern: str, text: str) -> bool:
    """Match a glob in which `*` crosses folders, and `{a,b}` gives alternatives."""
    if found := re.search(r"\{([^{}]*)\}", pattern):
        start, end = pattern[: found.start()], pattern[found.end() :]
        return any(matches_text(start + each + end, text) for each in found[1].split(","))
    return fnmatchcase(text, pattern)


def matches_folder(pattern: str, path: str) -> bool:
    """Match as Go's path.Match does, in which `*` stays in one folder."""
    wanted, parts = pattern.replace("[^", "[!").split("/"), path.split("/")
    return len(wanted) == len(parts) and all(map(fnmatchcase, parts, wanted))


def matches_pathspec(pattern: str, path: str) -> bool:
    """Match as `git ls-files` does, in which a folder stands for the files below it."""
    pattern = pattern.removeprefix("./")
    return fnmatchcase(path, pattern) or path.startswith(f"{pattern.rstrip('/')}/")
