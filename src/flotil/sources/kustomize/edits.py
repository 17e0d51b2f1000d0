"""Compute a kustomization with a Bundle's `build` settings in it. No file is changed."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from flotil.manifests import Json, dump_yaml, parse_documents
from flotil.sources.content import SourceTree
from flotil.sources.files import KUSTOMIZATIONS, check_folder, has_kustomization, read_file
from flotil.spec.globs import FileFilter
from flotil.spec.kustomize import BuildSpec, KustomizeEdits

_NOT_FOR_KUSTOMIZE = ("generate", "loadRestrictor", "enableHelm", "hooks")


def fields_of(edits: KustomizeEdits) -> Json:
    """Spell the settings as a kustomization does."""
    fields: Json = msgspec.json.decode(msgspec.json.encode(edits))
    for each in fields.get("patches", ()):
        if not isinstance(each["patch"], str):
            each["patch"] = dump_yaml([each["patch"]])
    if "transformers" in fields:
        fields["transformers"] = [dump_yaml([each]) for each in fields["transformers"]]
    return {key: value for key, value in fields.items() if key not in _NOT_FOR_KUSTOMIZE}


def edited_kustomization(
    folder: Path, tree: SourceTree, spec: BuildSpec, chosen: FileFilter
) -> dict[Path, bytes]:
    """Return the new content of the folder's kustomization by its path, unless nothing changes."""
    check_folder(folder, tree)
    fields = fields_of(spec)
    document: Any
    file = folder / next((x for x in KUSTOMIZATIONS if (folder / x).is_file()), KUSTOMIZATIONS[0])
    if has_kustomization(folder):
        if chosen:
            problem = "include and exclude cannot choose among the files of a kustomization"
            raise tree.error(file, problem, "Remove them. To leave objects out, use omit.")
        if not fields:
            return {}
        name = tree.name(file)
        document = next((value for value, _ in parse_documents(read_file(file, name), name)), {})
        if not isinstance(document, dict):
            raise tree.error(file, "not a kustomization: it is not a map")
    elif spec.generate:
        document = {"resources": list(_resources(folder, "", tree, chosen))}
    else:
        problem = "this folder has no kustomization.yaml"
        raise tree.error(folder, problem, "To build all that is in it, set `build.generate: true`.")
    for key, value in fields.items():
        # Kustomize ignores the case of keys.
        written = next((each for each in document if each.casefold() == key.casefold()), key)
        document[key] = _merged(key, document.pop(written, None), value)
    return {folder.resolve() / file.name: dump_yaml([document]).encode()}


def _merged(key: str, old: Any, new: Any) -> Any:
    if isinstance(new, str) or type(old) is not type(new):
        return new
    if isinstance(new, dict):
        return old | new
    merged = list(old)
    for entry in new:
        names = [each.get("name") if isinstance(each, dict) else None for each in merged]
        if key not in ("images", "replicas") or entry["name"] not in names:
            merged.append(entry)
            continue
        at = names.index(entry["name"])
        # A digest that stayed beside a new tag would win over it.
        stale = ("newTag", "digest") if entry.keys() & {"newTag", "digest"} else ()
        merged[at] = {k: v for k, v in merged[at].items() if k not in stale} | entry
    return merged


def _resources(folder: Path, prefix: str, tree: SourceTree, chosen: FileFilter) -> Iterator[str]:
    """List YAML files, and folders with a kustomization of their own, as Flux does."""
    try:
        with os.scandir(folder) as entries:
            is_folder = {each.name: each.is_dir(follow_symlinks=False) for each in entries}
    except OSError as error:
        raise tree.error(folder, f"cannot be read: {error.strerror}") from None
    for name in sorted(is_folder):
        path, relative = folder / name, prefix + name
        if name.startswith(".") or not (path.is_file() or chosen.enters(relative)):
            continue
        if is_folder[name] and not has_kustomization(path):
            yield from _resources(path, f"{relative}/", tree, chosen)
        elif is_folder[name]:
            if any(chosen.takes(f"{relative}/{x}") for x in KUSTOMIZATIONS if (path / x).exists()):
                yield f"./{relative}"
        elif name.endswith((".yaml", ".yml")) and chosen.takes(relative):
            yield f"./{relative}"
        elif tree.confined and not path.exists() and "." not in name:
            tree.locate(os.path.relpath(path, tree.locate("")))  # It may be a missing submodule.
