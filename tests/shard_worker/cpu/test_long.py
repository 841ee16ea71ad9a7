"""A long query on a long document."""

import tracemalloc

import numpy as np
import pytest

from latefleet.api.errors import DeadlineExceeded
from latefleet.api.traces import COLUMN
from shard_worker import cancellation
from shard_worker.cpu import scratch
from shard_worker.cpu.backend import CpuBackend
from tests.shard_worker.cpu.test_stages import plan_for, started
from tests.support.shards import corpus, tokens


def test_working_memory_does_not_grow_with_query_times_document():
    backend = CpuBackend(corpus([10], 20).document_map())

    def allocated(longest):
        tracemalloc.start()
        scratch.make_scratch(backend.cells, scratch.Capacity(1, longest), 256)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    assert allocated(10**6) - allocated(10) < 32 * 10**6


def test_peaks_that_are_made_twice_give_the_same_estimates(monkeypatch):
    document_map, query = corpus([5, 3000, 40, 700, 9] * 3, 20).document_map(), tokens(200, 20, 7)
    plan = plan_for(document_map, k=15)._replace(shortlist=True)
    kept = CpuBackend(document_map).search([query], plan)
    exact = CpuBackend(document_map).search([query], plan_for(document_map, k=15, exhaustive=True))
    assert sorted(kept.scores) == pytest.approx(sorted(exact.scores), rel=0.05)
    monkeypatch.setattr(scratch, "KEPT_PEAKS", 0)
    again = CpuBackend(document_map).search([query], plan)
    np.testing.assert_equal((again.rows, again.scores), (kept.rows, kept.scores))


@pytest.fixture
def flag():
    yield cancellation.renew()
    cancellation.renew()


@pytest.mark.parametrize(
    ("done", "counter"), [(0, "cells_probed"), (1, "candidate_docs"), (2, "pruned_docs_kept")]
)
def test_every_stage_stops_once_the_search_is_cancelled(flag, done, counter):
    document_map, query = corpus([30] * 20, 20).document_map(), tokens(70, 20, 1)
    backend, plan = CpuBackend(document_map), plan_for(document_map)
    before = backend.search([query], plan)
    search = started(backend, query, plan)
    for at, stage in enumerate((search.probe, search.gather, search.prune)):
        flag.fill(at >= done)
        stage()
    assert search.trace[COLUMN[counter]] == 0 < before.traces[0, COLUMN[counter]]
    with pytest.raises(DeadlineExceeded):
        backend.search([query], plan)
    flag.fill(0)
    assert backend.search([query], plan).scores.tolist() == before.scores.tolist()
