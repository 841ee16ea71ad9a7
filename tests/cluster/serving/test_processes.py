import sys

import pytest

from cluster.runtime.nodes import Node
from cluster.serving.processes import choose_processes


@pytest.mark.parametrize(
    ("cores", "gibibytes", "gpus", "has_model", "device", "expected"),
    [
        (2, 64, 0, False, "auto", 1),
        (7, 64, 0, False, "auto", 1),
        (16, 64, 0, True, "auto", 4),
        (192, 512, 0, True, "auto", 8),
        (16, 16, 0, True, "auto", 2),
        (16, 16, 0, False, "auto", 4),
        (16, 1, 0, True, "auto", 1),
        (0, 64, 0, False, "auto", 1),
        (16, 64, 1, True, "auto", 1),
        (16, 64, 1, True, "cpu", 4),
        (16, 64, 1, False, "auto", 4),
    ],
)
def test_processes_follow_the_cores_and_memory(
    monkeypatch, cores, gibibytes, gpus, has_model, device, expected
):
    resources = {"CPU": cores, "memory": gibibytes * 2**30, "GPU": gpus}
    node = Node("127.0.0.1", resources, resources)
    for platform, processes in (("linux", expected), ("darwin", 1)):
        monkeypatch.setattr(sys, "platform", platform)
        assert choose_processes(node, has_model, device) == processes
