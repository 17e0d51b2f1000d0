"""What an object's annotations ask of flotil."""

import difflib
from dataclasses import dataclass

from flotil.engine.marks import annotations_of, labels_of
from flotil.errors import InputError
from flotil.manifests import Json, Origin
from flotil.manifests.paths import check_path

PREFIX = "flotil.dev/"
POLICY = PREFIX + "policy"
REPLACE = PREFIX + "replace"
IGNORE_PATHS = PREFIX + "ignore-paths"

_CHOICES = {POLICY: ("manage", "keep"), REPLACE: ("true", "false"), IGNORE_PATHS: ()}

# What each tool's users write to protect an object from deletion.
_PROTECTIONS = {
    POLICY: {"keep"},
    "helm.sh/resource-policy": {"keep"},
    "kustomize.toolkit.fluxcd.io/prune": {"disabled"},
    "argocd.argoproj.io/sync-options": {"prune=false", "delete=false"},
    "cli-utils.sigs.k8s.io/on-remove": {"keep"},
    "client.lifecycle.config.k8s.io/deletion": {"detach"},
}


@dataclass(frozen=True, slots=True)
class Settings:
    """How one object is handled."""

    policy: str = "manage"
    replace: bool = False
    ignore_paths: tuple[str, ...] = ()


def read_settings(meta: Json, origin: Origin) -> Settings:
    """A misspelt annotation is an error: ignoring a request to keep would delete the object."""
    ours = {key: value for key, value in annotations_of(meta).items() if key.startswith(PREFIX)}
    for key, value in ours.items():
        if key not in _CHOICES:
            raise InputError(f"{origin}: unknown annotation {key}", remedy=_suggest(key, *_CHOICES))
        if _CHOICES[key] and value not in _CHOICES[key]:
            raise InputError(
                f"{origin}: {key} cannot be {value!r}", remedy=_suggest(value or "", *_CHOICES[key])
            )
    lines = (ours.get(IGNORE_PATHS) or "").splitlines()
    paths = tuple(line.strip() for line in lines if line.strip())
    for path in paths:
        check_path(path, f"{origin}: {IGNORE_PATHS}")
    return Settings(
        policy="keep" if protection(meta) else "manage",
        replace=ours.get(REPLACE) == "true",
        ignore_paths=paths,
    )


def protection(meta: Json) -> str | None:
    """The annotation or label, ours or another tool's, that forbids deleting the object."""
    for found in (annotations_of(meta), labels_of(meta)):
        for key in found.keys() & _PROTECTIONS.keys():
            words = (found[key] or "").lower().replace(" ", "").split(",")
            if _PROTECTIONS[key].intersection(words):
                return f"{key}: {found[key]}"
    return None


def _suggest(typed: str, *choices: str) -> str:
    close = difflib.get_close_matches(typed.lower(), choices, n=1)
    return f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(choices)}."
