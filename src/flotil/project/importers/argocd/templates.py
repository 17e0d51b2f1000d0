"""Fill in an ApplicationSet's templates, in either syntax. Helm evaluates Go templates and Sprig.

Templates and parameters reach Helm through a pipe, since either may hold a password.
"""

import base64
import json
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flotil.errors import InputError
from flotil.manifests import Json
from flotil.sources import programs

_ACTION = re.compile(r'\{\{(?:"(?:\\.|[^"\\])*"|`[^`]*`|[^"`])*?\}\}', re.DOTALL)
_OWN_FUNCTION = re.compile(
    r'"(?:\\.|[^"\\])*"|`[^`]*`|(?<![\w.$])(?:(?P<normalize>normalize)\b'
    r"|(?P<slugify>slugify)\b(?:\s+(?P<size>\d+))?(?:\s+(?P<smart>true|false)\b)?"
    r"|index(?P<texts>\s+\$?\.metadata\.(?:labels|annotations))(?=\s))"
)
_NORMALIZE = '(trimAll "-." (trunc 253 (regexReplaceAll "[^-a-z0-9.]" (lower .) "-")))'
_CHART = {
    "Chart.yaml": "apiVersion: v2\nname: t\nversion: 1.0.0\n",
    "templates/t.yaml": "results: [{{ range .Values.params }}"
    "{{ tpl $.Values.program (mustFromJson .) }}{{ end }}]\n",
}
# The rest of Helm's message may quote a parameter.
_CAUSE = re.compile(
    r'function "\w+" not defined|nil pointer evaluating interface \{\}\.\w+|unclosed action'
    r"|unexpected EOF|error calling (?!tpl|include)\w+|can't evaluate field \w+"
    r"|wrong type for value"
)


def normalize(name: str) -> str:
    """Make a name valid for Kubernetes, as Argo CD's function of this name does."""
    return re.sub("[^-a-z0-9.]", "-", name.lower())[:253].strip("-.")


@dataclass(frozen=True)
class Templates:
    """The template syntax of one ApplicationSet."""

    go: bool = False
    strict: bool = False
    """Whether a missing parameter is an error, as with `missingkey=error`."""

    async def fill(self, value: Any, params: Sequence[Json]) -> list[Any]:
        """Return `value` once for each set of parameters, with every key and string filled in."""
        if not self.go:
            return [_rewrite(value, _plain(each)) for each in params]
        texts: dict[str, int] = {}

        def collect(text: str) -> str:
            texts.setdefault(text, len(texts))
            return text

        _rewrite(value, collect)
        if not (texts and params):
            return [value for _ in params]
        rows = await _evaluate(list(texts), params)
        if self.strict and any("<no value>" in text for row in rows for text in row):
            raise InputError(
                "the template uses a parameter that a generator does not give",
                remedy="Give the parameter a value, or remove missingkey=error.",
            )
        return [_rewrite(value, dict(zip(texts, row, strict=True)).__getitem__) for row in rows]


def _rewrite(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_rewrite(key, change): _rewrite(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_rewrite(item, change) for item in value]
    return change(value) if isinstance(value, str) and "{{" in value else value


def _plain(params: Json) -> Callable[[str], str]:
    """A tag that names no text parameter stays as it is."""

    def tag(found: re.Match[str]) -> str:
        return text if isinstance(text := params.get(found[1].strip()), str) else found[0]

    return lambda text: re.sub(r"(?s)\{\{(.*?)\}\}", tag, text)


async def _evaluate(texts: list[str], params: Sequence[Json]) -> list[list[str]]:
    """Each result is encoded, because Helm would remove `<no value>`, which Argo CD keeps."""
    defined: dict[str, str] = {}
    for index, text in enumerate(texts):
        defined[f"t{index}"] = _ACTION.sub(lambda found: _for_helm(found[0], defined), text)
    program = "".join(f'{{{{ define "{k}" }}}}{v}{{{{ end }}}}' for k, v in defined.items())
    calls = (f'"{{{{ include "t{index}" . | b64enc }}}}",' for index in range(len(texts)))
    values = {"program": program + "".join(calls), "params": [json.dumps(p) for p in params]}
    with tempfile.TemporaryDirectory(prefix="flotil-") as folder:
        (Path(folder) / "templates").mkdir()
        for name, content in _CHART.items():
            (Path(folder) / name).write_text(content)
        env = {key: text for key, text in os.environ.items() if not key.startswith("HELM_")}
        done = await programs.run(
            ["helm", "template", "--values=-", "t", folder],
            name="goTemplate",
            env=env | {"KUBECONFIG": os.devnull, "HELM_NO_PLUGINS": "1"},
            stdin=json.dumps(values, ensure_ascii=False).encode(errors="replace"),
        )
    encoded = re.findall(rb'"([A-Za-z0-9+/=]*)"', done.stdout)
    if done.status or len(encoded) != len(texts) * len(params):
        cause = "".join(f": {each}" for each in _CAUSE.findall(done.stderr)[-1:])
        raise InputError(
            f"the Go template cannot be evaluated{cause}",
            remedy="Correct it, or import from the cluster, which has the generated Applications.",
        )
    results = [base64.b64decode(each).decode(errors="replace") for each in encoded]
    return [results[at : at + len(texts)] for at in range(0, len(results), len(texts))]


def _for_helm(action: str, defined: dict[str, str]) -> str:
    """Turn calls of the two functions that only Argo CD has into templates, added to `defined`."""

    def call(found: re.Match[str]) -> str:
        if found["texts"]:
            # A cluster's labels are a map of strings, in which a missing key gives "".
            return f"get{found['texts']}"
        if found["normalize"]:
            name, body = "normalize", f"{{{{ {_NORMALIZE} }}}}"
        elif found["slugify"]:
            size, smart = int(found["size"] or 50), found["smart"] != "false"
            name, body = f"slugify-{size}-{smart}", _slugify(size, smart=smart)
        else:
            return found[0]
        defined[name] = body
        return f'include "{name}"'

    return _OWN_FUNCTION.sub(call, action)


def _slugify(size: int, *, smart: bool) -> str:
    """A smart cut is made at the last hyphen that fits."""
    name = _NORMALIZE if smart else f"(trunc {size} {_NORMALIZE})"
    slug = f'(trimAll "-" (regexReplaceAll "[-.]+" {name} "-"))'
    words = f'(regexFind "^.{{0,{size}}}(-|$)" $s | trimSuffix "-")'
    return f"{{{{ $s := {slug} }}}}{{{{ {words} | default (trunc {size} $s) }}}}"
