"""Every drill, briefly, on a Ray cluster of four nodes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.topics import TOPICS, write_topics

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "drills.py"
NAMESPACES = (
    "unshare --map-root-user --net --pid --mount-proc --kill-child ip link add lab type bridge"
)


@pytest.mark.ci
@pytest.mark.ray
def test_no_search_fails_or_is_wrong_through_scaling_and_faults(tmp_path):
    if not shutil.which("unshare") or subprocess.run(NAMESPACES.split()).returncode:
        pytest.skip("needs network namespaces, and ip")
    topics, queries = write_topics(tmp_path / "index"), tmp_path / "queries.npz"
    np.savez(queries, ids=[str(n) for n in range(TOPICS)], q=topics.words[:, :8].astype("f4"))
    brief = ["--untimed", "--overload-seconds", "2", "--overload-k", "300", "--soak-seconds", "1"]
    command = [sys.executable, SCRIPT, topics.index, "--queries", queries, *brief]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    drills = {each["drill"]: each for each in map(json.loads, finished.stdout.splitlines())}
    assert len(drills) == 12
    for name in ("scale", "kill", "freeze", "remove_node", "partition"):
        assert drills[name]["searches"] > 10
        assert (drills[name]["failed"], drills[name]["wrong"]) == (0, 0)
