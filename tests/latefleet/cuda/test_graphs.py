from unittest.mock import patch

import torch

from latefleet.cuda.graphs import Graphs
from latefleet.cuda.streams import HostStream


def test_graphs_past_the_budget_are_dropped_least_recently_used_first():
    stream, inputs = HostStream(), [torch.ones(1)]
    graphs = Graphs(stream, budget=5 * 2**29)
    with patch.object(stream, "capture", wraps=stream.capture) as capture:
        counts = []
        for key in "aabbaccabb":
            assert graphs.run(key, 2**30, torch.neg, inputs) == -1
            counts.append(capture.call_count)
    assert counts == [0, 1, 1, 2, 2, 2, 3, 3, 3, 4]


def test_a_capture_that_fails_is_logged_once_and_the_work_runs_plainly(caplog):
    stream = HostStream()
    graphs = Graphs(stream, budget=2**30)
    with patch.object(stream, "capture", side_effect=RuntimeError("it waits for the host")):
        results = [graphs.run("neg", 1, torch.neg, [torch.tensor(n)]).item() for n in range(4)]
    assert results == [0, -1, -2, -3]
    (record,) = caplog.records
    assert "without a CUDA graph" in record.message and "waits for the host" in record.message
