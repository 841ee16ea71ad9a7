"""The whole cascade on CPU tensors."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch
import triton
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from latefleet.api.errors import InvalidArgument
from latefleet.api.settings import SearchSettings
from latefleet.api.traces import LATENCY, empty_traces
from latefleet.index.derived.bitsets import of_mask
from shard_worker import reference
from shard_worker.cascade import DeviceLost
from shard_worker.cuda import backend as backends
from shard_worker.cuda.depths import Round, rounds_of
from shard_worker.cuda.device import Interpreter
from shard_worker.cuda.search import Output, Scored, Shape
from shard_worker.plan import Size, make_plan
from tests.support.gpu_shards import RAGGED, random_shard
from tests.support.interpreter import interpreted
from tests.support.shards import trace

STAGES = ["centroid_probe", "gather_token_hits", "centroid_prune", "select_ndocs", "rescore"]


def assert_best(found, scores, among, k):
    """The best k of the ordinals `among`, ties by ordinal."""
    among = np.sort(among)
    best = among[np.argsort(-scores[among].round(5), kind="stable")][:k]
    assert_array_equal(found.rows, best)
    assert_allclose(found.scores, scores[best], atol=1e-4)


@pytest.mark.parametrize("masked", [False, True])
@interpreted
def test_counters_and_hits_match_the_reference(masked):
    shard = random_shard(ncentroids=200)
    queries, allowed = shard.queries(3, 70, 6), np.arange(12) % 3 > 0 if masked else None
    lengths = shard.by_ordinal(np.array(RAGGED))
    plan = shard.plan(k=3, ncells=2, ndocs=12)
    results = shard.backend().search(queries, plan, of_mask(allowed) if masked else None)
    for query, found in zip(queries, results.split(), strict=True):
        cells = reference.probe(reference.centroid_scores(shard.codebook, query), 2)
        hits, rows = reference.gather(cells, shard.stored.codes, shard.offsets)
        ordinals = [n for n in shard.ordinals[rows] if not masked or allowed[n]]
        assert ordinals
        assert_best(found, shard.scores(query), ordinals, 3)
        expected = {
            "query_tokens": len(query),
            "cells_probed": len(cells),
            "token_hits": hits,
            "candidate_docs": len(ordinals),
            "pruned_docs_kept": len(ordinals),
            "rescored_docs": len(ordinals),
            "vectors_rescored": lengths[ordinals].sum(),
            "budget_reached": False,
        }
        assert_equal({name: getattr(trace(found), name) for name in expected}, expected)
        assert_equal(list(trace(found).stages), STAGES)
        assert min(trace(found).stages.values()) > 0


@interpreted
def test_an_exhaustive_search_ranks_every_allowed_document():
    shard = random_shard()
    [query], backend, plan = shard.queries(5), shard.backend(), shard.plan(k=12, exhaustive=True)
    for allowed in (np.ones(12, bool), np.arange(12) > 6, np.zeros(12, bool)):
        found = backend.search([query], plan, of_mask(allowed))
        assert_best(found, shard.scores(query), np.flatnonzero(allowed), 12)
        assert_equal(trace(found).rescored_docs, allowed.sum())
        assert_equal(trace(found).vectors_rescored, shard.by_ordinal(np.array(RAGGED)) @ allowed)


@interpreted
def test_ties_go_by_ordinal_at_every_cut():
    shard = random_shard([4], copies=40)
    plan = shard.plan(k=3)._replace(min_pruned=4, max_pruned=8, min_ndocs=3, max_ndocs=4)
    # The interpreter multiplies with BLAS, which rounds a row by its place in the tile.
    with patch("numpy.matmul", lambda a, b, dtype: (a.astype(float) @ b).astype(dtype)):
        found = shard.backend().search(shard.queries(4), plan, of_mask(np.arange(40) != 1))
    assert_equal(found.rows, [0, 2, 3])
    assert trace(found).pruned_docs_kept < trace(found).candidate_docs == 39


@interpreted
def test_ndocs_and_the_budget_bound_the_rescore_but_never_below_k():
    shard = random_shard([4] * 12)
    backend, queries = shard.backend(), shard.queries(4)
    for budget, expected in [(None, (7, 28, False)), (22, (5, 20, True)), (1, (2, 8, True))]:
        found = backend.search(queries, shard.plan(k=2, ndocs=7, max_vectors=budget))
        counts = trace(found)
        assert_equal(
            (counts.rescored_docs, counts.vectors_rescored, counts.budget_reached), expected
        )
        assert_best(found, shard.scores(queries[0]), np.arange(12), 2)


@interpreted
def test_documents_with_no_centroid_above_the_threshold_are_pruned():
    shard = random_shard()
    [query] = shard.queries(2)
    scores = reference.centroid_scores(shard.codebook, query)
    kept = shard.ordinals[reference.prune(scores, shard.stored.codes, shard.offsets, 0.3) > 0]
    found = shard.backend().search([query], shard.plan(k=12, centroid_threshold=0.3))
    assert 0 < len(kept) == trace(found).pruned_docs_kept < trace(found).candidate_docs
    assert_best(found, shard.scores(query), kept, 12)


@pytest.mark.parametrize("lengths", [[], [0, 0]])
@interpreted
def test_a_shard_with_no_vectors_has_no_candidates(lengths):
    shard = random_shard(lengths)
    found = shard.backend().search(shard.queries(3), shard.plan())
    assert_equal((found.rows, trace(found).query_tokens, trace(found).token_hits), ([], 3, 0))


@interpreted
def test_a_small_shard_is_scored_in_full_unless_the_caller_fixed_a_depth():
    shard = random_shard()
    [query], backend = shard.queries(4), shard.backend()
    found = backend.search([query], shard.plan(k=12)._replace(adaptive=True))
    assert_best(found, shard.scores(query), np.arange(12), 12)
    assert_equal(list(trace(found).stages), STAGES[-2:])


@pytest.mark.triton
def test_default_rounds_deepen_until_they_cover_the_shard_and_fixed_depths_do_not():
    def rounds(documents, **settings):
        size = Size(documents, 100 * documents, 2**16, 700)
        return rounds_of(make_plan(SearchSettings(**settings), size), *size[:2])

    assert rounds(5_000) == (Round(0, 5_000),)
    assert rounds(20_000) == (Round(64, 2_621), Round(0, 20_000))
    first, second, _, last = rounds(10**7)
    assert (last.estimated, last.ncells) == (64 * first.estimated, 511) > second[::-1]
    assert [each.ncells for each in rounds(10**7, ncells=2)] == [2]


@interpreted
def test_given_rows_are_scored_and_those_of_other_tables_are_left_out():
    shard = random_shard()
    queries, plan = shard.queries(4, 40, 2), shard.plan(k=12, exhaustive=True, max_vectors=1)
    rows = [np.array(own, np.int64) for own in ([7, 12, 0, 3], [5], [])]
    found = shard.backend().rescore(queries, rows, plan)
    for query, own, each in zip(queries, rows, found.split(), strict=True):
        assert_best(each, shard.scores(query), own[own < 12], 12)
        assert_equal(
            trace(each).vectors_rescored, shard.by_ordinal(np.array(RAGGED))[each.rows].sum()
        )


@interpreted
def test_after_warming_no_k_effort_filter_or_small_batch_needs_a_new_graph():
    shard, device = random_shard(), Interpreter()
    backend, queries = shard.backend(device, 2**31), shard.queries(5, 9, 2)
    full = shard.by_ordinal(np.array(RAGGED)) > 0
    with patch.object(device, "capture", wraps=device.capture) as capture:
        with (
            patch.object(triton.runtime.KernelInterface, "__getitem__"),
            patch.object(backends.CudaSearch, "read", lambda _, count, k: nothing(count)),
        ):
            backend.warm()
        warmed = capture.call_count
        for turn, settings in enumerate([{"k": 2, "ncells": 40}, {"k": 7, "effort": 9}]):
            allowed, plan = np.arange(12) % 3 != turn, shard.plan(**settings)
            found = backend.search(queries[2 * turn :], plan, of_mask(allowed))
            for query, each in zip(queries[2 * turn :], found.split(), strict=True):
                assert_best(each, shard.scores(query), np.flatnonzero(allowed & full), plan.k)
        assert_equal((capture.call_count, warmed), (32, 32))


def nothing(count):
    none = np.zeros(count, np.int64)
    return Output(np.zeros((count, 0), np.int64), none, none > 0, empty_traces(count))


def waiting_together(backend, searches):
    """Makes the calls while the back end is busy, and returns their futures."""
    batcher, busy, is_taken = backend._batcher, threading.Event(), threading.Event()

    def block(_):
        is_taken.set()
        return [busy.wait()]

    with ThreadPoolExecutor(len(searches) + 1) as callers:
        callers.submit(batcher.call, block, None)
        is_taken.wait()
        calls = [callers.submit(backend.search, *each) for each in searches]
        while len(batcher.waiting) < len(calls):
            busy.wait(0.001)
        busy.set()
    return calls


@interpreted
def test_waiting_callers_share_a_batch_whatever_their_plans_and_filters():
    shard = random_shard()
    backend, queries, odd = shard.backend(), shard.queries(3, 4, 5), np.arange(12) % 2 > 0
    searches = [
        (queries[:1], shard.plan(k=2, ncells=1), None),
        (queries[1:], shard.plan(k=5, ndocs=9), of_mask(odd)),
    ]
    with patch.object(backends, "CudaSearch", wraps=backends.CudaSearch) as search:
        calls = waiting_together(backend, searches)
    assert_equal(search.call_count, 1)
    for call, each in zip(calls, searches, strict=True):
        found, alone = call.result(), backend.search(*each)
        assert_equal((found[:2], found.traces[:, :LATENCY]), (alone[:2], alone.traces[:, :LATENCY]))


@interpreted
def test_a_failure_stays_with_its_caller_and_leaves_no_marks():
    shard = random_shard()
    backend, plan = shard.backend(), shard.plan(k=2, exhaustive=True)
    queries, search = shard.queries(3, 4, 40), backends.CudaSearch

    def start(tables, device, marks, shape, *inputs):
        if shape.blocks > 1:
            marks.fill_(1)
            raise torch.OutOfMemoryError
        return search(tables, device, marks, shape, *inputs)

    with patch.object(backends, "CudaSearch", start):
        *calls, failed = waiting_together(backend, [([query], plan) for query in queries])
    with pytest.raises(InvalidArgument, match="GPU memory"):
        failed.result()
    assert not backend._marks.any()
    for query, call in zip(queries, calls, strict=False):
        assert_best(call.result(), shard.scores(query), np.arange(12), 2)


@interpreted
def test_a_batch_too_large_for_the_workspace_is_split():
    shard = random_shard()
    queries, plan = shard.queries(3, 4, 5), shard.plan(k=2, exhaustive=True)
    backend = shard.backend(workspace=2 * Shape(Scored.ALL, 1, 0).query_bytes(shard.tables))
    with patch.object(backends, "CudaSearch", wraps=backends.CudaSearch) as search:
        results = backend.search(queries, plan)
    assert_equal([len(call.args[4]) // 32 for call in search.call_args_list], [2, 1])
    for query, found in zip(queries, results.split(), strict=True):
        assert_best(found, shard.scores(query), np.arange(12), 2)


@pytest.mark.triton
@pytest.mark.parametrize(("works", "raised"), [(True, RuntimeError), (False, DeviceLost)])
def test_an_error_that_lasts_is_told_from_one_that_passes(works, raised):
    shard, device = random_shard(), Interpreter()
    with (
        patch.object(device, "works", return_value=works),
        patch.object(backends, "CudaSearch", side_effect=RuntimeError("an illegal address")),
        pytest.raises(raised, match="an illegal address"),
    ):
        shard.backend(device).search(shard.queries(3), shard.plan())
