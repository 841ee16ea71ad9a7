import sys
from math import inf

import pytest

from cluster.runtime.nodes import Node
from cluster.serving.processes import choose_processes


@pytest.mark.parametrize(
    ("cores", "gibibytes", "gpu_bytes", "has_model", "expected"),
    [
        (2, 64, inf, False, 1),
        (7, 64, inf, False, 1),
        (16, 64, inf, True, 4),
        (192, 512, inf, True, 8),
        (16, 16, inf, True, 2),
        (16, 16, inf, False, 4),
        (16, 1, inf, True, 1),
        (0, 64, inf, False, 1),
        (16, 64, 16e9, True, 1),
        (16, 64, 85e9, True, 4),
        (192, 512, 85e9, True, 4),
        (16, 64, 16e9, False, 4),
    ],
)
def test_processes_follow_the_cores_and_memory(
    monkeypatch, cores, gibibytes, gpu_bytes, has_model, expected
):
    resources = {"CPU": cores, "memory": gibibytes * 2**30}
    node = Node("127.0.0.1", resources, resources)
    for platform, processes in (("linux", expected), ("darwin", 1)):
        monkeypatch.setattr(sys, "platform", platform)
        assert choose_processes(node, has_model, gpu_bytes) == processes
