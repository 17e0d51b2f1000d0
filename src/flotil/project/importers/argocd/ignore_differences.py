"""Translate `ignoreDifferences` into rules with `ignorePaths`."""

import json
import re

from flotil.errors import InputError
from flotil.manifests import Json
from flotil.manifests.paths import check_path
from flotil.project.importers.argocd.model import Findings
from flotil.project.importers.fields import Fields

_STRING = r""""[^"\\']*\""""
_STEP = re.compile(
    rf"""\s*(?:
      \.(?P<name>[A-Za-z_]\w*)
    | \.?\[\s*(?P<key>{_STRING})\s*\] | \.(?P<quoted>{_STRING})
    | \.?\[(?P<index>-?\d*)\]
    | \|\s*select\(\s*(?P<field>(?:\.\w+)+)\s*(?P<sign>[=!]=)\s*
        (?P<value>{_STRING}|-?\d+|true|false)\s*\)
    | \|(?=\s*\.)
    )\??""",
    re.VERBOSE,
)


def json_path(expression: str) -> str | None:
    """Translate a jq path of fields, indexes and `select` by one comparison, or return None."""
    path, at, text = "", 0, expression.strip()
    while at < len(text):
        if not (step := _STEP.match(text, at)):
            return None
        at = step.end()
        if step["name"]:
            path += f".{step['name']}"
        elif key := step["key"] or step["quoted"]:
            path += "." + re.sub(r"([^-\w/])", r"\\\1", json.loads(key, strict=False))
        elif step["index"] is not None:
            path += f"[{step['index'] or '*'}]"
        elif step["field"]:
            if not path.endswith("[*]"):
                return None
            path = f"{path[:-3]}[?(@{step['field']}{step['sign']}{step['value']})]"
    return path or None


def rules_for(entry: Fields, findings: Findings) -> list[Json]:
    """Return the rule for one entry, if it has a path that a Bundle can express."""
    target = {key: entry.text(key) for key in ("group", "kind", "namespace", "name")}
    paths = [pointer for pointer in entry.texts("jsonPointers") if _is_valid(pointer)]
    remedy = "Add the fields to ignorePaths as JSONPaths, or flotil overwrites those it declares."
    if len(paths) < len(entry.texts("jsonPointers")):
        findings.partial(entry, "jsonPointers", "One of these cannot be ignored.", remedy)
    for number, expression in enumerate(entry.texts("jqPathExpressions"), 1):
        if (path := json_path(expression)) and _is_valid(path):
            paths.append(path)
        else:
            problem = f"Expression {number} is more than a JSONPath can say."
            findings.partial(entry, "jqPathExpressions", problem, remedy)
    if entry.texts("managedFieldsManagers"):
        problem = "A Bundle ignores fields by their paths, and not by their managers."
        findings.partial(entry, "managedFieldsManagers", problem, remedy)
    if any(re.search(r"[*?\[]", target[key]) and target[key] != "*" for key in ("group", "kind")):
        findings.partial(entry, "kind", "A rule cannot match part of a group or kind.", remedy)
        return []
    # A rule without a group matches every group, where an entry without one matches the core.
    target = {key: text for key, text in target.items() if text != "*" and (text or key == "group")}
    rule = {"target": target} if target else {}
    return [{**rule, "ignorePaths": paths, "optional": True}] if paths else []


def _is_valid(path: str) -> bool:
    try:
        check_path(path, "")
    except InputError:
        return False
    return True
