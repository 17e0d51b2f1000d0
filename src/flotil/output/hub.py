"""The text and JSON of the actions on a hub."""

from collections.abc import Iterable, Iterator, Sequence

from flotil.hub import AwaitedApproval, ClusterPlan, ClusterReport, Preview, Report, Subject
from flotil.manifests import Json
from flotil.output.text import Line, Style, describe_clusters, pluralize, table_lines
from flotil.spec.plan_summary import PlanSummary

_SIGNS: dict[str, tuple[str, Style]] = {
    "delete": ("-", "red"),
    "prune": ("-", "red"),
    "replace": ("!", "red"),
    "create": ("+", "green"),
    "update": ("~", "yellow"),
}
_DETAILS: dict[str, Style] = {"+": "green", "-": "red", "~": "yellow"}
_MAX_ROWS = 20


def preview_lines(preview: Preview) -> Iterator[Line]:
    for approval in preview.approvals:
        yield from _approval_lines(approval)
    for bundle in dict.fromkeys(each.bundle for each in preview.plans):
        yield Line(f"Bundle {bundle}", "bold")
        yield from _grouped_lines(each for each in preview.plans if each.bundle == bundle)
    if any(each.plans for each in preview.approvals):
        text = "These plans are the controller's, so they need no access to the clusters."
        yield Line(f"{text} Secret values are hidden.", "dim", prose=True)
    yield from (Line(text, "bold", prose=True) for text in preview.effects)
    yield from (Line(text, prose=True) for text in preview.notes)


def _approval_lines(approval: AwaitedApproval) -> Iterator[Line]:
    commit = f", commit {approval.commit[:7]}" if approval.commit else ""
    revision = f" (revision {approval.revision}{commit})" if approval.revision else ""
    yield Line(f"Bundle {approval.bundle}: {approval.action}{revision}", "bold", prose=True)
    yield Line(f"Token {approval.token}", "dim")
    yield from _grouped_lines(approval.plans)


def _grouped_lines(plans: Iterable[ClusterPlan]) -> Iterator[Line]:
    groups: dict[tuple[Line, ...], list[str]] = {}
    for each in plans:
        groups.setdefault(tuple(_plan_lines(each.plan)), []).append(each.cluster)
    for (summary, *lines), names in groups.items():
        yield Line()
        yield summary._replace(text=f"{describe_clusters(names)}: {summary.text}")
        yield from lines
    yield Line()


def _plan_lines(plan: PlanSummary | None) -> Iterator[Line]:
    if plan is None or not plan.summary:
        why = "could not make a plan" if plan else "has published no plan yet"
        text = f"the controller {why}, so what would change there cannot be shown"
        yield Line(text, "yellow", prose=True)
    else:
        yield Line(plan.summary, "bold")
    for change in plan.changes if plan else ():
        sign, style = _SIGNS.get(change.action, ("=", "cyan"))
        yield Line(f"{sign} {change.action} {change.object}", style)
        yield from (Line(f"    {text}", _DETAILS.get(text[:1], "")) for text in change.details)
    if plan and plan.omitted:
        yield Line(f"... and {pluralize(plan.omitted, 'more change')}, not shown", "yellow")
    yield from (Line(f"error: {text}", "red", prose=True) for text in (plan.errors if plan else ()))


def report_lines(report: Report, *, with_clusters: bool) -> Iterator[Line]:
    if with_clusters:
        yield from _cluster_lines(report.clusters, report.subject.kind == "Project")
    commit = f" at commit {report.commit[:7]}" if report.commit and report.reason == "Ready" else ""
    yield Line(f"{report.subject}: {report.reason}{commit}: {report.message}", "bold", prose=True)


def _cluster_lines(clusters: Sequence[ClusterReport], with_bundle: bool) -> Iterator[Line]:
    shown = clusters
    if len(clusters) > _MAX_ROWS:
        shown = [each for each in clusters if each.phase != "Ready"][:_MAX_ROWS]
    rows = [
        (e.bundle * with_bundle, e.cluster, e.phase, e.revision, e.commit[:7], e.message[:80])
        for e in shown
    ]
    yield from table_lines(("BUNDLE", "CLUSTER", "PHASE", "REVISION", "COMMIT", "MESSAGE"), rows)
    if shown and (rest := len(clusters) - len(shown)):
        yield Line(f"... and {rest} more, which -o json lists", "dim")


def subject_data(subject: Subject) -> Json:
    return {"subject": {"kind": subject.kind, "name": subject.name, "namespace": subject.namespace}}


def preview_data(preview: Preview) -> Json:
    return {
        **subject_data(preview.subject),
        "digest": preview.digest,
        "effects": list(preview.effects),
        "notes": list(preview.notes),
        "plans": [
            {"bundle": each.bundle, "cluster": each.cluster, "plan": _plan_data(each.plan)}
            for each in preview.plans
        ],
        "approvals": [
            {
                "token": each.token,
                "action": each.action,
                "bundle": each.bundle,
                "stage": each.stage or None,
                "revision": each.revision or None,
                "commit": each.commit or None,
                "plans": [{"cluster": p.cluster, "plan": _plan_data(p.plan)} for p in each.plans],
            }
            for each in preview.approvals
        ],
    }


def _plan_data(plan: PlanSummary | None) -> Json | None:
    if plan is None:
        return None
    return {
        "verb": plan.verb,
        "summary": plan.summary or None,
        "changes": [
            {"action": each.action, "object": each.object, "details": list(each.details)}
            for each in plan.changes
        ],
        "omitted": plan.omitted,
        "errors": list(plan.errors),
    }


def report_data(report: Report) -> Json:
    return {
        **subject_data(report.subject),
        "state": {
            "reason": report.reason,
            "message": report.message,
            "commit": report.commit or None,
            "targets": [
                {
                    "bundle": each.bundle,
                    "cluster": each.cluster,
                    "phase": each.phase,
                    "revision": each.revision or None,
                    "commit": each.commit or None,
                    "message": each.message,
                }
                for each in report.clusters
            ],
        },
    }
