"""The shipped alert rules and Grafana dashboard, as Prometheus's own tool reads them."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "monitoring/alerts.yaml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
PANELS = json.loads((ROOT / "monitoring/grafana.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
SHOP = 'namespace="team", bundle="shop"'
# For each alert, a series whose values are first harmless and then alarming.
CASES = {
    "FlotilNoLeader": ("flotil_leader", "1x300", "0x300"),
    "FlotilLeaseLost": ("flotil_lease_losses_total", "1x300", "0+1x300"),
    "FlotilRepairsDelayed": ('flotil_queue_oldest_seconds{priority="repair"}', "2x300", "40x300"),
    "FlotilBacklog": ('flotil_queue_oldest_seconds{priority="change"}', "40x300", "400x300"),
    "FlotilNotificationsFailing": (
        'flotil_notifications_total{result="failed"}',
        "3x300",
        "0+1x300",
    ),
    "FlotilClusterUnreachable": ('flotil_cluster_unreachable{cluster="a"}', "1x3", "1x300"),
    "FlotilBundleStalled": (f"flotil_rollout_stalled{{{SHOP}}}", "0x300", "1x300"),
    "FlotilBundleHeld": (f"flotil_rollout_held{{{SHOP}}}", "0x200 1x100", "1x300"),
    "FlotilDriftRecurring": (f"flotil_drift_repairs_total{{{SHOP}}}", "0x290 5x10", "0+1x300"),
}

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")


def promtool(folder, *command, document):
    file = folder / "input.yaml"
    file.write_text(yaml.safe_dump(document))
    done = subprocess.run(["promtool", *command, file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_metric_that_is_queried_is_a_documented_one():
    guide = (ROOT / "docs/guides/install-controller.md").read_text()
    text = " ".join([*QUERIES, *(rule["expr"] for rule in RULES)])
    queried = {name.removesuffix("_bucket") for name in re.findall(r"flotil_\w+", text)}
    assert queried
    assert queried <= set(re.findall(r"`(flotil_\w+)`", guide))


@needs_promtool
@pytest.mark.long
def test_each_alert_fires_for_its_trouble_and_not_before(tmp_path):
    assert list(CASES) == [rule["alert"] for rule in RULES]

    def case(alert, series, fires):
        count = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)'
        samples = [{"labels": "{}", "value": int(fires)}]
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [{"expr": count, "eval_time": "5h", "exp_samples": samples}],
        }

    tests = [
        case(alert, {series: values}, values == bad)
        for alert, (series, good, bad) in CASES.items()
        for values in (good, bad)
    ]
    held = (
        f"flotil_rollout_stalled{{{SHOP}}}",
        f'flotil_rollout_state{{{SHOP}, state="RolledBack"}}',
    )
    tests.append(case("FlotilBundleStalled", dict.fromkeys(held, "1x300"), fires=False))
    promtool(tmp_path, "test", "rules", document={"rule_files": [str(ALERTS)], "tests": tests})


@needs_promtool
def test_the_dashboards_queries_are_valid(tmp_path):
    rules = [{"record": f"query_{n}", "expr": query} for n, query in enumerate(QUERIES)]
    promtool(tmp_path, "check", "rules", document={"groups": [{"name": "panels", "rules": rules}]})
