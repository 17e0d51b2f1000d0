"""The text of many bundles on many clusters, from hand-made results."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from flotil import events
from flotil.cli.project.progress import ProjectProgressPrinter
from flotil.cli.project.running import _warnings_of
from flotil.engine import Action, Drift, FieldChange
from flotil.fleet.change_groups import group_changes
from flotil.fleet.hub_state import read_hub_states
from flotil.fleet.model import FleetPlan, FleetResult, FleetStatus, Phase, PhaseChanged, StageStatus
from flotil.output.errors import warning_lines
from flotil.output.fleet.plan import block_lines
from flotil.output.project.plan import project_plan_blocks, project_plan_summary
from flotil.output.project.result import project_result_lines
from flotil.output.project.status import matrix_lines
from flotil.output.revisions import version_of
from flotil.project import ProjectPlan, ProjectResult
from flotil.readiness import Health
from flotil.sources.model import SourceRevision
from tests.cli.builders import change, ref, report, texts
from tests.cli.test_fleet_output import NAMES, dead, outcome, planned, status

COMMIT, DIGEST = "ab" * 20, f"sha256:{'c' * 64}"
BUNDLES = [f"app-{number}" for number in range(30)]


def bundle_plan(name, *clusters):
    groups = group_changes({each.cluster: each.plan for each in clusters if each.plan})
    return FleetPlan(bundle=name, clusters=clusters, groups=groups)


def test_a_plan_has_deletions_first_shared_changes_once_and_a_row_for_each_state():
    label = FieldChange("change", "chart", 1, 2)
    moved = {"handover": "x", "reason": "why"}
    apps = [
        bundle_plan(n, planned("a", change(Action.UPDATE, n, label)), planned("b"), dead("c"))
        for n in BUNDLES[:3]
    ]
    plan = ProjectPlan(
        project="shop",
        bundles=(
            *apps,
            bundle_plan("same", planned("a"), dead("c")),
            bundle_plan("giver", planned("a", change(Action.FORGET, "m", **moved))),
            bundle_plan("taker", planned("a", change(Action.ADOPT, "m", **moved))),
            bundle_plan("later", planned("a", deferred=True, reason="it needs db")),
        ),
        departed=(bundle_plan("old", planned("a", change(Action.DELETE, "x"))),),
    )
    lines = texts(block_lines(project_plan_blocks(plan), project_plan_summary(plan)))
    assert [line for line in lines if line] == [
        "old on a, no longer in the project:",
        "- delete ConfigMap/shop/x",
        "giver on a:",
        "> hand over ConfigMap/shop/m",
        "    why",
        "taker on a:",
        "> hand over ConfigMap/shop/m",
        "    why",
        "3 bundles (app-0, app-1, app-2) on a:",
        "~ the same change in 3 objects",
        "    ~ chart: 1 -> 2",
        "    in ConfigMap/shop/{app-0, app-1, app-2}",
        "BUNDLE      CLUSTERS  PLAN",
        "app-0       a         1 to update",
        "            b         unchanged",
        "app-1       a         1 to update",
        "            b         unchanged",
        "app-2       a         1 to update",
        "            b         unchanged",
        "giver       a         1 to hand over",
        "taker       a         1 to hand over",
        "later       a         known after apply: it needs db",
        "old (left)  a         1 to delete",
        "Unchanged: bundle same",
        "Unreachable, so not in this plan: c, for 4 bundles (app-0, app-1, app-2, same)",
        "project shop: changes to 6 of 8 bundles, on 1 of 3 clusters, 1 deletion, "
        "1 cluster unreachable",
    ]


@pytest.mark.parametrize(
    ("sources", "version"),
    [
        ([("repo/web ^1", f"1.2.3@{DIGEST}"), ("git (branch main)", COMMIT)], "1.2.3"),
        ([("git (semver ^1, tag v1.4)", COMMIT)], "v1.4"),
        ([("git (tag v2)", COMMIT), ("git (branch tag)", COMMIT)], "v2, abababa"),
        ([("oci://host:5000/web:v3", DIGEST)], "v3"),
        ([("oci://host/web:latest", DIGEST)], "sha256:ccccccc"),
        ([("https://host/a.yaml", DIGEST), ("Secret/a", "12@0b1d")], ""),
    ],
)
def test_a_version_is_a_charts_a_tag_or_a_commit(sources, version):
    assert version_of(SourceRevision(*each) for each in sources) == version


def deployed(name, version="6.5.0", **state):
    chart = SourceRevision("web", f"{version}@{DIGEST}")
    return outcome(name, status=replace(status(name, **state), sources=(chart,)))


def test_few_clusters_get_a_column_each():
    web = deployed("staging", "6.6.0", drift=Drift.DRIFTED), deployed("prod"), dead("dr")
    bundles = [
        FleetStatus(bundle="web", clusters=web),
        FleetStatus(bundle="db", clusters=(outcome("prod", status=status("prod")),)),
    ]
    lines = texts(matrix_lines("project shop", bundles))
    assert lines[:3] == [
        "BUNDLE  staging                    prod              dr",
        "web     r1 6.6.0 Current, drifted  r1 6.5.0 Current  Unreachable",
        "db      -                          r1 Current        -",
    ]
    assert (
        lines[-1] == "project shop, 2 bundles on 3 clusters: 1 Unreachable, 1 Current, drift in 1"
    )


def test_many_clusters_share_rows_within_80_columns_and_the_worst_come_first():
    odd = deployed("paris", "6.4.0", health=Health.FAILED), dead("oslo")
    clusters = (*map(deployed, NAMES[:100]), *odd)
    bundles = [FleetStatus(bundle=name, clusters=clusters) for name in BUNDLES]
    table = [line.text for line in matrix_lines("", bundles) if not line.prose]
    assert [line.split()[:5] for line in table[1:4]] == [
        ["app-0", "r1", "6.4.0", "Failed", "none"],
        ["Unreachable", "oslo"],
        ["r1", "6.5.0", "Current", "none", "edge-0,"],
    ]
    assert max(map(len, table)) <= 80
    assert len(table) < 100


def test_a_result_counts_each_bundle_by_its_worst_cluster():
    ready = [outcome(name, Phase.READY, reason="2 created") for name in NAMES[:50]]
    held = outcome("edge-0", Phase.PENDING, reason="db failed")
    result = ProjectResult(
        project="shop",
        bundles=(
            FleetResult(bundle="base", clusters=tuple(ready)),
            FleetResult(bundle="db", clusters=(dead("edge-0"), *ready[1:])),
            FleetResult(bundle="web", clusters=(held, *ready[1:])),
        ),
    )
    assert texts(project_result_lines(result)) == [
        "BUNDLE  CLUSTERS            OUTCOME",
        "base    all 50              Ready: 2 created",
        "db      edge-1 and 48 more  Ready: 2 created",
        "web     edge-0              Pending: db failed",
        "        edge-1 and 48 more  Ready: 2 created",
        "Unreachable: edge-0, for bundle db",
        "",
        "project shop, 3 bundles on 50 clusters: 1 pending, 1 ready, 1 unreachable (0.0s)",
    ]


def test_progress_counts_many_clusters_but_names_each_deletion_and_the_first_failure(monkeypatch):
    monkeypatch.setattr("flotil.cli.project.progress.WAIT_LINE_INTERVAL", 1e9)
    made = report()
    printer = ProjectProgressPrinter(made)
    for phase in (Phase.PENDING, Phase.APPLYING, Phase.READY):
        for bundle in BUNDLES:
            for cluster in NAMES[:20]:
                failed = (phase, bundle, cluster) == (Phase.READY, "app-29", "edge-3")
                entered = Phase.FAILED if failed else phase
                printer.on_event(PhaseChanged(bundle=bundle, cluster=cluster, phase=entered))
    printer.on_event(events.Deleted(bundle="app-1", cluster="edge-2", ref=ref("a")))
    lines = made.err.file.text.splitlines()
    assert len(lines) == 2 * 30 + 2
    assert lines[-3:] == [
        "app-29 on edge-3: Failed",
        "app-29: 19 ready, 1 failed",
        "app-1 on edge-2: ConfigMap/shop/a deleted",
    ]
    panel = texts(printer.panel_lines(10))
    assert (len(panel), panel[2].split()[0], panel[-1]) == (10, "app-29", "and 23 more")


async def test_a_hubs_bundles_that_are_not_ready_at_this_generation_are_noted():
    def item(name, ready, generation=1):
        condition = {"type": "Ready", "status": ready, "message": "it awaits approval"}
        return {
            "metadata": {"name": name, "namespace": "team", "generation": generation},
            "status": {"observedGeneration": 1, "conditions": [condition]},
        }

    class Hub:
        async def discover(self):
            return SimpleNamespace(find=lambda _, kind: kind if kind == "Bundle" else None)

        async def list(self, *_):
            others = item("fine", "True"), item("other", "False")
            return SimpleNamespace(items=[item("a", "False"), item("b", "True", 2), *others])

    fleet = SimpleNamespace(_registry=SimpleNamespace(client=Hub(), namespace=""))
    states = await read_hub_states(fleet, {"a", "b", "fine"})
    assert [each.ok for each in states] == [False, False, True]
    assert [note for each in states for note in each.notes] == [
        "On the hub, Bundle team/a is not ready: it awaits approval",
        "On the hub, Bundle team/b is not ready: it has not been reconciled",
    ]


def test_stages_that_bundles_share_are_listed_once():
    def staged(name, approval=""):
        stages = (
            StageStatus(name="first", clusters=("a",)),
            StageStatus(name="rest", clusters=("b",), approval=approval),
        )
        return replace(bundle_plan(name, planned("a", change(Action.CREATE, name))), stages=stages)

    plan = ProjectPlan(project="shop", bundles=(staged("x"), staged("y"), staged("z", "z/rest")))
    lines = texts(block_lines(project_plan_blocks(plan), ""))
    assert [line for line in lines if line.startswith("Stage")] == [
        "Stage first of 2 bundles (x, y): a",
        "Stage rest of 2 bundles (x, y): b",
        "Stage first of z: a",
        "Stage rest of z: b; needs approval (--approve z/rest)",
    ]


def test_a_shared_change_says_which_cluster_its_file_is_for():
    plans = (planned(n, change(Action.CREATE, "s", source=f"{n}.yaml")) for n in "ab")
    [group] = bundle_plan("db", *plans).groups
    assert [each.source for each in group.changes] == ["a.yaml on a"]


def test_a_warning_about_the_account_is_given_once_for_all_bundles_and_clusters():
    def warned(cluster):
        found = planned(cluster)
        return replace(found, plan=replace(found.plan, warnings=("this account is read-only",)))

    bundles = bundle_plan("db", warned("a"), warned("b")), bundle_plan("web", warned("a"))
    lines = warning_lines(_warnings_of(ProjectPlan(project="p", bundles=bundles)))
    assert texts(lines) == ["warning: a, b: this account is read-only"]
