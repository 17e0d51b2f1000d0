"""Find what Flux leaves out of a folder that has no kustomization, as `.sourceignore` says."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from flotil.sources.files import has_kustomization, read_content
from flotil.spec.globs import matches

_DEFAULTS = "appveyor.yml\ncloudbuild.yaml\ncodeship-services.yml\ncodeship-steps.yml"


def ignored_below(folder: Path, root: Path, extra: str | None) -> list[str]:
    """Return globs for `exclude`. `extra` is a source's `ignore`, which replaces the defaults."""
    last = [(root, line) for line in (extra or "").splitlines()]

    def visit(current: Path, rules: list[tuple[Path, str]]) -> Iterator[str]:
        rules = rules + _rules_in(current)
        for name in sorted(os.listdir(current)):  # noqa: PTH208
            path = current / name
            is_folder = path.is_dir() and not path.is_symlink()
            if name.startswith(".") or not (is_folder or name.endswith((".yaml", ".yml"))):
                continue
            if is_folder and not has_kustomization(path):
                yield from visit(path, rules)
            elif _is_ignored(path, rules + last):
                yield glob.escape(path.relative_to(folder).as_posix()) + "/**" * is_folder

    rules = [(root, line) for line in _DEFAULTS.splitlines() if extra is None]
    above = [each for each in reversed(folder.parents) if each.is_relative_to(root)]
    return list(visit(folder, rules + [rule for each in above for rule in _rules_in(each)]))


def _rules_in(folder: Path) -> list[tuple[Path, str]]:
    file = folder / ".sourceignore"
    text = read_content(file, str(file)).decode(errors="replace") if file.is_file() else ""
    return [(folder, line) for line in text.splitlines()]


def _is_ignored(path: Path, rules: list[tuple[Path, str]]) -> bool:
    """The last rule that matches the path, or a folder above it, decides."""
    for base, line in reversed(rules):
        pattern = line.strip().removeprefix("!")
        if not pattern.strip("/") or pattern.startswith("#") or "{" in pattern or "}" in pattern:
            continue
        names = path.relative_to(base).parts
        count = len(names) - (pattern.endswith("/") and not path.is_dir())
        pattern = pattern.strip("/") if "/" in pattern.rstrip("/") else f"**/{pattern.rstrip('/')}"
        if any(matches(pattern, "/".join(names[: end + 1])) for end in range(count)):
            return not line.strip().startswith("!")
    return False
