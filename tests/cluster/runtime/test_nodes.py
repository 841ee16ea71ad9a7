import re
from pathlib import Path

from cluster.runtime import nodes
from cluster.runtime.nodes import Node, survey_nodes

ROOT = Path(__file__).parents[3]
FOLDERS = ["cluster", "coordinator", "shard_worker", "latefleet", "scripts", "examples"]


def test_one_module_surveys_the_nodes_and_touches_rays_private_api():
    private = re.compile(r"\bray(\.\w+)*(\.| import )_[a-z]|\bray\.nodes\(")
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    users = [path for path in paths if private.search(path.read_text(encoding="utf-8"))]
    assert users == [ROOT / "cluster" / "runtime" / "nodes.py"]


def test_the_survey_leaves_out_nodes_that_are_dead_or_have_yet_to_report(monkeypatch):
    listed = [
        {"NodeID": name, "Alive": name != "dead", "NodeManagerAddress": "::1", "Resources": total}
        for name, total in {"up": {"CPU": 4}, "dead": {"CPU": 8}, "new": {"CPU": 2}}.items()
    ]
    free = {"up": {"CPU": 1}, "dead": {"CPU": 8}}
    monkeypatch.setattr(nodes.ray, "nodes", lambda: listed)
    monkeypatch.setattr(nodes, "available_resources_per_node", lambda: free)
    assert survey_nodes() == {"up": Node("::1", total={"CPU": 4}, free={"CPU": 1})}
