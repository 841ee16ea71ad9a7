"""The alerts, the dashboard and the Dockerfile, against the product and their validators."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client import generate_latest

from coordinator.processes.metrics import CombinedMetrics, as_lists
from coordinator.routing.fan_out import Retries
from coordinator.telemetry.metrics import Gauges, Metrics

INFRA = Path(__file__).resolve().parents[2] / "infra"
MONITORING = INFRA / "chart" / "monitoring"
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


def validate(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")
    finished = subprocess.run([program, *arguments], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr


def test_alerts_and_the_dashboard_use_only_metrics_that_exist():
    own = as_lists(Metrics(lambda: Gauges([1], 1, 0, False, Retries())).registry)
    exposed = generate_latest(CombinedMetrics(lambda: {0: own}, 2)).decode()
    text = " ".join([*QUERIES, (MONITORING / "alerts.yaml").read_text()])
    used = {
        re.sub("_(bucket|sum|count)$", "", name) for name in re.findall(r"lir_[a-z_]+(?<!_)", text)
    }
    assert len(used) > 5
    assert used <= set(re.findall(r"# TYPE (\w+)", exposed))


def test_promtool_accepts_the_alerts_and_the_dashboards_queries(tmp_path):
    rules = [
        {"record": f"r{n}", "expr": q.replace("$__rate_interval", "1m")}
        for n, q in enumerate(QUERIES)
    ]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "g", "rules": rules}]}))
    validate("promtool", "check", "rules", tmp_path / "rules.yaml")
    validate("promtool", "test", "rules", MONITORING / "alerts.test.yaml")


def test_hadolint_accepts_the_dockerfile():
    validate("hadolint", INFRA / "Dockerfile")
