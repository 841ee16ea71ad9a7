"""The chart's own pods, killed under load."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support.topics import TOPICS, write_topics

NAMESPACES = "unshare --map-root-user --net --pid --mount-proc --kill-child ip link set lo up"


@pytest.mark.ci
@pytest.mark.ray
def test_no_search_or_write_is_lost_with_the_head_or_a_coordinator(manifests, tmp_path):
    if not shutil.which("unshare") or subprocess.run(NAMESPACES.split()).returncode:
        pytest.skip("needs network namespaces, and ip")
    topics, queries = write_topics(tmp_path / "index"), tmp_path / "queries.npz"
    np.savez(queries, ids=[str(n) for n in range(TOPICS)], q=topics.words[:, :8].astype("f4"))
    script, names = manifests.REPOSITORY / "scripts/kubernetes_drill.py", ["head", "coordinator"]
    brief = ["--untimed", "--head-away-seconds=3", "--logs", tmp_path, "--drills", *names]
    command = [sys.executable, script, topics.index, "--queries", queries, *brief]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    drills = {each["drill"]: each for each in map(json.loads, finished.stdout.splitlines())}
    for name in names:
        assert drills[name]["searches"] > 10 and drills[name]["writes"] > 0
        assert [drills[name][count] for count in ("failed", "wrong", "lost")] == [0, 0, 0]
