"""Recognize the config management plugins that do nothing but run `kustomize build`."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from flotil.errors import InputError
from flotil.manifests import dig, parse_documents
from flotil.sources.files import read_content

CONFIG_MAP = "argocd-cmp-cm"
"""Argo CD's chart keeps its plugins here."""

_KIND = "ConfigManagementPlugin"
_KUSTOMIZE = re.compile(
    r"(?:(?:/bin/)?(?:ba)?sh -c )?kustomize build"
    r"(?: \./?| --enable-helm| --load-restrictor[ =]LoadRestrictions(?:None|RootOnly))*"
)


def commands_in(value: Any) -> Iterator[tuple[str, str]]:
    """Yield the name and the commands of each plugin in a document, a ConfigMap or chart values."""
    if isinstance(value, str) and _KIND in value:
        with suppress(InputError):
            documents = [each for each, _ in parse_documents(value.encode(errors="replace"), "")]
            yield from commands_in([each for each in documents if isinstance(each, dict)])
    elif isinstance(value, list):
        for each in value:
            yield from commands_in(each)
    elif isinstance(value, dict) and value.get("kind") == _KIND:
        version = dig(value, "spec", "version")
        name = f"{dig(value, 'metadata', 'name')}{f'-{version}' if version else ''}"
        yield name, _commands(value.get("spec"))
    elif isinstance(value, dict):
        plugins = dig(value, "cmp", "plugins")
        for name, spec in plugins.items() if isinstance(plugins, dict) else ():
            yield from commands_in({"kind": _KIND, "metadata": {"name": name}, "spec": spec})
        yield from commands_in(list(value.values()))


def _commands(spec: Any) -> str:
    lists = (dig(spec, step, key) for step in ("init", "generate") for key in ("command", "args"))
    words = (str(word) for each in lists if isinstance(each, list) for word in each)
    return re.sub(r"[ \t]+", " ", " ".join(words)).strip()


def commands_below(root: Path) -> list[tuple[str, str]]:
    """Find the plugins that the files of a repository define."""
    found: list[tuple[str, str]] = []
    for at, names, files in os.walk(root):
        names[:] = [name for name in names if not name.startswith(".")]
        for file in (Path(at, name) for name in files if name.endswith((".yaml", ".yml"))):
            with suppress(InputError):
                if b"generate:" in (data := read_content(file, str(file))):
                    found += commands_in([value for value, _ in parse_documents(data, str(file))])
    return found


def only_runs_kustomize(command: str) -> bool:
    return _KUSTOMIZE.fullmatch(command) is not None
