"""The JSON and the text of an import."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from flotil.manifests import Json
from flotil.output.text import Line, pluralize

if TYPE_CHECKING:
    from flotil.project.importers.report import ImportResult


def import_data(result: "ImportResult", *, written: bool) -> Json:
    return {
        "tool": result.tool,
        "out": str(result.out),
        "written": written,
        "files": list(result.files),
        "counts": result.counts,
        "apps": [
            {"name": a.name, "outcome": a.outcome, "clusters": [*a.clusters], "files": [*a.files]}
            for a in result.apps
        ],
        "findings": [
            {
                "severity": each.severity.value,
                "app": each.app or None,
                "cluster": each.cluster or None,
                "file": each.origin.file,
                "line": each.origin.line or None,
                "setting": each.setting,
                "message": each.problem,
                "remedy": each.remedy,
            }
            for each in result.findings
        ],
        "secrets": [
            {"cluster": each.cluster, "namespace": each.namespace or None, "name": each.name}
            for each in result.secrets
        ],
        "steps": [{"text": step.text, "commands": list(step.commands)} for step in result.steps],
    }


def import_lines(result: "ImportResult", *, written: bool) -> Iterator[Line]:
    files = f"{pluralize(len(result.files), 'file')} in {result.out}"
    if written:
        yield Line(f"Wrote {files}. This report is in {result.files[0]} there.", "bold")
    else:
        yield Line(f"An import would write {files}.", "bold")
    for text in result.report().splitlines()[1:]:
        yield Line(text.removeprefix("## "), "bold") if text.startswith("## ") else Line(text)
