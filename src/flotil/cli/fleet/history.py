"""Run `history` on a fleet or a project, and add it to the command's report."""

from collections.abc import Iterator, Mapping
from typing import Any

from flotil.cli.fleet import running
from flotil.cli.report import CommandReport
from flotil.engine import Bundle
from flotil.fleet.history_api import FleetHistory, HistoryOutcome, history
from flotil.fleet.model import Phase
from flotil.fleet.registry.fleet import Fleet
from flotil.manifests import Json
from flotil.output.fleet.documents import outcome_data
from flotil.output.history import history_data, history_lines
from flotil.output.text import Line, describe_clusters
from flotil.project import Project, history_api


def show_fleet_history(
    report: CommandReport,
    bundle: Bundle | str,
    fleet: Fleet,
    keywords: Mapping[str, Any],
    *,
    full: bool,
) -> None:
    found = running.on_fleet(report, fleet, lambda: history(bundle, fleet, **keywords))
    report.print(_lines(found, full))
    running.record(report, found)
    for each in found.clusters if report.json else ():
        report.add(each.cluster, _data(each).copy)


def show_project_history(
    report: CommandReport,
    project: Project,
    fleet: Fleet,
    keywords: Mapping[str, Any],
    *,
    full: bool,
) -> None:
    found = running.on_fleet(report, fleet, lambda: history_api.history(project, fleet, **keywords))
    # Each cluster's entry also has the records of all its bundles, as it has for one bundle.
    merged: dict[str, list[Json]] = {}
    documents = []
    for index, bundle in enumerate(found.bundles):
        report.print([*[Line()] * bool(index), Line(f"Bundle {bundle.bundle}", "cyan")])
        report.print(_lines(bundle, full))
        clusters = [{"name": c.cluster, "ok": c.ok, **_data(c)} for c in bundle.clusters]
        documents.append({"name": bundle.bundle, "ok": bundle.ok, "clusters": clusters})
        for each, data in zip(bundle.clusters, clusters, strict=True):
            records = ({"bundle": bundle.bundle, **record} for record in data["history"])
            merged.setdefault(each.cluster, []).extend(records)
            for error in each.errors:
                report.fail(error, each.cluster, bundle.bundle)
        running.warn(report, [(f"bundle {bundle.bundle}: {w}", None) for w in bundle.warnings])
    for cluster, runs in merged.items():
        runs.sort(key=lambda record: record["time"], reverse=True)
        report.add(cluster, {"history": runs}.copy)
    report.top_level |= {"project": found.project, "bundles": documents}
    running.raise_status(report, [each for bundle in found.bundles for each in bundle.clusters])


def _data(outcome: HistoryOutcome) -> Json:
    return outcome_data(outcome) | history_data(outcome.history)


def _lines(found: FleetHistory, full: bool) -> Iterator[Line]:
    histories = [each.history for each in found.clusters if each.history]
    yield from history_lines(histories, name_clusters=len(found.clusters) > 1, full=full)
    if absent := [each.cluster for each in found.select(Phase.ABSENT)]:
        yield Line(f"Bundle {found.bundle} is not on {describe_clusters(absent)}.", prose=True)
