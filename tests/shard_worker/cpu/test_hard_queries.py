"""Queries whose best scores are weak or flat, or lie in vectors that no centroid is near."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latefleet.api.explanations import SELECT
from latefleet.index.derived import bitsets
from shard_worker.cpu import outliers
from shard_worker.cpu.backend import CpuBackend
from shard_worker.cpu.keys import row_of
from shard_worker.cpu.outliers import NONE, find_outliers, scan_outliers
from shard_worker.diagnosis import last_stage
from shard_worker.documents.document_map import DocumentMap
from shard_worker.plan import deeper
from tests.shard_worker.cpu.test_stages import plan_for, started
from tests.support.shards import corpus, tokens, trace, unit

DOCUMENTS, LENGTH = 3000, 20
RARE = range(7, DOCUMENTS, 150)  # the documents that hold a word of their own


@cache
def with_rare_words():
    random, vectors = np.random.default_rng(0), tokens(DOCUMENTS * LENGTH, 128, 1)
    words = unit(random.standard_normal((len(RARE), 128)))
    vectors[np.array(RARE) * LENGTH + 3] = words
    queries = unit(words[:, None] + 1.2 * unit(random.standard_normal((len(RARE), 32, 128))))
    return corpus([LENGTH] * DOCUMENTS, vectors=vectors), list(queries)


@pytest.mark.parametrize("k", [1, 10, 100])
def test_a_word_that_no_centroid_is_near_is_found(k):
    data, queries = with_rare_words()
    document_map = data.document_map([1001, 2000])
    found = CpuBackend(document_map).search(queries, plan_for(document_map, k=k))
    assert found.rows[::k].tolist() == list(RARE)


def test_such_a_word_is_found_in_recent_writes():
    data, queries = with_rare_words()
    whole = data.document_map([1001])
    loaded, added = (DocumentMap.of(data.codebook, [each]) for each in whole.slices)
    backend = CpuBackend(loaded)
    backend.search(queries[:1], plan_for(loaded, k=1))
    found = backend.extended(whole, added).search(queries, plan_for(whole, k=1))
    assert found.rows.tolist() == list(RARE)


def test_the_diagnosis_follows_a_search_that_went_deeper():
    data, queries = with_rare_words()
    backend, plan = CpuBackend(document_map := data.document_map()), plan_for(document_map, k=1)
    stages = [last_stage(backend, document_map, queries[n], plan, None, RARE[n]) for n in range(5)]
    assert stages == [SELECT] * 5


def test_a_query_goes_deeper_once_its_best_documents_are_deleted():
    query, vectors = tokens(32, 128, 2, noise=1.2), tokens(DOCUMENTS * LENGTH, 128, 1)
    vectors[: 12 * LENGTH] = np.resize(query, (12 * LENGTH, 128))
    document_map = corpus([LENGTH] * DOCUMENTS, vectors=vectors).document_map()
    backend, plan = CpuBackend(document_map), plan_for(document_map)
    left = bitsets.of(np.arange(12, DOCUMENTS), DOCUMENTS)
    easy, hard = backend.search([query], plan), backend.search([query], plan, left)
    assert trace(easy).cells_probed <= 32 * plan.ncells
    assert trace(hard).cells_probed > 1.5 * trace(easy).cells_probed
    best = backend.search([query], plan_for(document_map, exhaustive=True), left)
    assert len(set(hard.rows) & set(best.rows)) >= 9


@pytest.mark.parametrize("settings", [{"ncells": 4}, {"ndocs": 20}, {"effort": 0.25}])
def test_a_fixed_depth_or_a_low_effort_is_kept(settings):
    plan = plan_for(with_rare_words()[0].document_map(), **settings)
    assert deeper(plan, DOCUMENTS) == plan


@given(
    dim=st.sampled_from([20, 48, 128, 130]),
    nbits=st.sampled_from([1, 2, 4]),
    start=st.integers(0, 30),
    step=st.integers(1, 3),
    wanted=st.integers(1, 12),
)
def test_the_scan_takes_the_allowed_rows_whose_outliers_score_best(dim, nbits, start, step, wanted):
    data, query = corpus([0, 9, 70, 31] * 20, dim, nbits), tokens(5, dim, wanted)
    document_map, codebook = data.document_map([21, 50], start), data.codebook
    backend, table = CpuBackend(document_map), find_outliers(document_map)
    work = started(backend, query, plan_for(document_map)).work
    allowed = np.arange(0, document_map.rows, step)
    out, bits = np.zeros(wanted, np.int64), bitsets.of(allowed, document_map.rows)
    count = scan_outliers(backend.documents, (table, NONE), work.query, work.scan, 5, bits, out)

    weights = data.stored.weights
    centroids = codebook.weights[0, weights[:, :1]] * codebook.centroids[data.stored.codes] / 127
    scores = (codebook.decompress(data.stored) - centroids @ codebook.rotation.T) @ query.sum(0)
    scores[weights[:, 1] < table.least] = 0
    best = np.array([each.max(initial=0) for each in np.split(scores, data.offsets[1:-1])])[start:]
    rows, error = [row_of.py_func(key) for key in out[:count]], 0.1 * best.max()
    assert len(set(rows)) == count
    assert set(rows) <= set(allowed)
    least = best[rows].min() if count == wanted else 0
    assert best[np.setdiff1d(allowed, rows)].max() <= least + error


def test_only_the_newest_vectors_of_a_large_shard_are_scanned(monkeypatch):
    monkeypatch.setattr(outliers, "_NEWEST", 1500 * LENGTH)
    found = find_outliers(with_rare_words()[0].document_map([1001, 2000]))
    rows = found.rows[found.weights > 0]
    assert 1500 <= rows.min() < 1510
    assert set(rows) >= set(RARE[10:])


def test_the_farthest_vectors_are_kept_when_there_are_too_many_outliers(monkeypatch):
    monkeypatch.setattr(outliers, "MOST_OUTLIERS", 500)
    data, _ = with_rare_words()
    found, weights = find_outliers(data.document_map([1001, 2000])), data.stored.weights[:, 1]
    assert np.sum(weights >= found.least) == np.sum(found.weights > 0) <= 500
    assert np.sum(weights >= found.least - 1) > 500
    assert set(found.rows[found.weights > 0]) >= set(RARE)


def test_a_query_with_too_many_promising_candidates_goes_deeper():
    document_map, query = with_rare_words()[0].document_map(), tokens(32, 128, 2)
    backend, plan = CpuBackend(document_map), plan_for(document_map)._replace(min_strong=0)
    first = trace(backend.search([query], plan._replace(may_deepen=False)))
    for most, deepens in (first.pruned_docs_kept, False), (first.pruned_docs_kept - 1, True):
        final = trace(backend.search([query], plan._replace(max_survivors=most)))
        assert (final.cells_probed > first.cells_probed) == deepens


@pytest.mark.parametrize("k", [1, 3])
def test_fewer_than_ten_hits_are_the_first_of_the_ten(k):
    document_map = with_rare_words()[0].document_map()
    queries = [tokens(32, 128, seed, noise=1.2) for seed in range(20)]
    backend = CpuBackend(document_map)
    few, ten = (backend.search(queries, plan_for(document_map, k=each)) for each in (k, 10))
    assert few.rows.tolist() == ten.first(k).rows.tolist()
    assert [trace(each).rescored_docs for each in few.split()] == [
        trace(each).rescored_docs for each in ten.split()
    ]


@pytest.mark.parametrize(("rows", "effort"), [(40, 1), (100, 1), (300, 4)])
def test_a_hard_query_among_few_documents_still_has_a_margin(rows, effort, monkeypatch):
    monkeypatch.setattr(outliers, "_SHARE", 0.9)  # so that the scan finds every row
    data, queries = with_rare_words()
    document_map, allowed = data.document_map(), bitsets.of(np.arange(rows), DOCUMENTS)
    plan = plan_for(document_map, effort=effort)._replace(shortlist=True)
    assert CpuBackend(document_map).search(queries, plan, allowed).margins.min() > 0


def test_copies_that_only_the_scan_found_keep_their_places_in_a_tie():
    data, queries = with_rare_words()
    vectors, copies = data.codebook.decompress(data.stored), [0, RARE[0], 50, 100, 150]
    vectors.reshape(DOCUMENTS, LENGTH, 128)[copies] = np.split(vectors, DOCUMENTS)[RARE[0]]
    document_map = corpus([LENGTH] * DOCUMENTS, vectors=vectors).document_map()
    plan = deeper(plan_for(document_map, k=3), DOCUMENTS)
    plan = plan._replace(ncells=1, adaptive=False, min_ndocs=3, max_ndocs=3)
    rows = CpuBackend(document_map).search([queries[0][:1]], plan).rows.tolist()
    assert len(set(rows) & set(copies)) == 3
