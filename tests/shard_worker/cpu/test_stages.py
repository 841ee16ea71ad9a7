"""Each CPU stage against the NumPy reference."""

from collections import deque
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latefleet.api.settings import SearchSettings
from latefleet.api.traces import empty_traces
from latefleet.codec.clustering import train_codebook
from latefleet.simd.dots import ROW_SCALE
from shard_worker import cancellation, reference
from shard_worker.cpu.backend import CpuBackend
from shard_worker.cpu.keys import row_of
from shard_worker.cpu.outliers import NONE
from shard_worker.cpu.probe import TABLE_SHIFT, load_query
from shard_worker.cpu.scratch import CHUNK
from shard_worker.cpu.search import CANDIDATES, SURVIVORS, TOKEN_HITS, CpuSearch
from shard_worker.plan import Size, make_plan
from tests.support.shards import codebook_for, corpus, tokens, trace, unit

INTEGER_ERROR = 0.015
IN_USE = deque(maxlen=1)  # a search has only addresses, so its back end must be kept


def plan_for(document_map, **settings):
    codebook = document_map.codebook
    size = Size(
        document_map.rows,
        document_map.vectors,
        codebook.ncentroids,
        len(codebook.group_centres),
    )
    return make_plan(SearchSettings(**settings), size)


def started(backend, query, plan):
    """A search whose stages can be called one by one."""
    work = backend.borrow(-(-len(query) // 32))
    scale = load_query(query.ctypes.data, len(query), backend.cells, work.query)
    tables = backend.cells, backend.lists, (NONE, NONE), backend.documents
    state = cancellation.flag(), len(query), scale, empty_traces(), np.zeros(plan.k)
    return CpuSearch(*tables, work, plan, np.zeros(0, np.uint64), *state)


def probed(document_map, query, **settings):
    """A search that has probed with every group open, and its working memory."""
    plan = plan_for(document_map, **settings)._replace(
        ngroups=len(document_map.codebook.group_centres)
    )
    IN_USE.append(backend := CpuBackend(document_map))
    search = started(backend, query, plan)
    work = search.work
    search.probe()
    blocks = work.probed.cells[: -(-len(query) // 32)]
    return search, work, [cells[1 : 1 + cells[0]] for cells in blocks]


def assert_exact(data, document_map, query, k, **settings):
    found = CpuBackend(document_map).search([query], plan_for(document_map, k=k, **settings))
    expected = data.scores(query)
    best = sorted(expected.values(), reverse=True)[:k]
    tolerance = 2e-5 * len(query)
    assert found.scores == pytest.approx(best, abs=tolerance)
    assert found.scores == pytest.approx(
        [expected[id_] for id_ in document_map.ids(found.rows)], abs=tolerance
    )


@given(
    dim=st.sampled_from([1, 3, 20, 48, 96, 128, 130]),
    nbits=st.sampled_from([1, 2, 4]),
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=25),
    query_length=st.sampled_from([1, 5, 32, 33, 70, 140]),
    k=st.integers(1, 30),
    seed=st.integers(0, 1000),
)
def test_exhaustive_scores_match_the_reference(dim, nbits, lengths, query_length, k, seed):
    data = corpus(lengths, dim, nbits, seed)
    document_map = data.document_map(cuts=[len(lengths) // 2])
    assert_exact(data, document_map, tokens(query_length, dim, seed + 1), k, exhaustive=True)


@pytest.mark.parametrize(
    ("dim", "nbits", "norm"),
    [(2, 2, 1), (2, 1, 1.015), (4, 2, 1.015), (128, 1, 1), (384, 1, 1), (768, 1, 1), (768, 2, 1)],
)
def test_scores_are_exact_where_integers_are_coarsest(dim, nbits, norm):
    """Each query vector is a stored one, and has close rivals in its document."""
    random = np.random.default_rng(0)
    words = unit(random.standard_normal((40, dim)))[random.integers(40, size=2400)]
    vectors = unit(words + 0.5 * unit(random.standard_normal((2400, dim)))) * np.float32(norm)
    codebook = train_codebook(vectors, len(vectors), nbits, 0, 1)
    data = corpus([60] * 40, vectors=vectors, codebook=codebook)
    for k in (5, 40):
        assert_exact(data, data.document_map(), unit(vectors[k::75]), k, exhaustive=True)


@pytest.mark.parametrize("factor", [1e-12, 1e-3, 50.0, 1e12])
def test_a_query_of_any_length_scales_its_scores(factor):
    document_map = corpus([30] * 40).document_map()
    query = tokens(20, 128, 5) * np.linspace(0, 1, 20, dtype=np.float32)[:, None]
    queries = [query, query * np.float32(factor)]
    plain, scaled = CpuBackend(document_map).search(queries, plan_for(document_map)).split()
    assert scaled.rows.tolist() == plain.rows.tolist()
    assert np.array(scaled.scores) / factor == pytest.approx(plain.scores, rel=1e-5)


@pytest.mark.parametrize("settings", [{"exhaustive": True}, {}])
def test_a_document_longer_than_the_score_buffer_is_scored_whole(settings):
    data = corpus([10, 3 * CHUNK + 5, 7])
    query = unit(data.codebook.decompress(data.stored)[[20, CHUNK + 20, 3 * CHUNK + 14] * 13])
    assert_exact(data, data.document_map(), query, 1, **settings)


def test_centroid_ids_past_16_bits_are_searched():
    small = codebook_for(20, 2)
    filler = np.rint(tokens(2**16, 20, 9, noise=3) * ROW_SCALE).astype(np.int8)
    wide = replace(
        small,
        centroids=np.concatenate([filler, small.centroids]),
        group_centres=np.concatenate([filler[:1], small.group_centres]),
        group_offsets=np.concatenate([[0], small.group_offsets + len(filler)]),
    )
    data = corpus([25] * 30, 20, codebook=wide)
    assert (data.stored.codes >= 2**16).mean() > 0.5
    assert_exact(data, data.document_map(), tokens(32, 20, 3), 5, ndocs=30, ncells=wide.ncentroids)


@given(st.sampled_from([20, 128]), st.sampled_from([1, 7, 32, 45]), st.integers(1, 300))
def test_the_probe_opens_each_vectors_best_cells(dim, query_length, ncells):
    document_map, query = corpus([20] * 5, dim).document_map(), tokens(query_length, dim, ncells)
    _, _, blocks = probed(document_map, query, ncells=ncells)
    for first, cells in zip(range(0, query_length, 32), blocks, strict=True):
        scores = reference.centroid_scores(document_map.codebook, query[first : first + 32])
        nth_best = np.maximum(0, np.sort(scores, axis=0)[-ncells])
        assert ncells <= len(set(cells)) == len(cells) <= len(scores.T) * ncells
        assert set(np.flatnonzero((scores > nth_best + 2 * INTEGER_ERROR).any(1))) <= set(cells)
        if nth_best.min() > INTEGER_ERROR:
            assert (scores[cells] > nth_best - 2 * INTEGER_ERROR).any(axis=1).all()


@given(st.integers(0, 59), st.integers(1, 60), st.integers(1, 6), st.integers(1, 32))
def test_gather_finds_the_union_within_the_shards_ranges(start, count, ncells, query_length):
    data = corpus([0, 3, 30, 11] * 15)
    stop = min(60, start + count)
    document_map = data.document_map([20, 45], start, stop)
    search, work, [cells] = probed(document_map, tokens(query_length, 128, start), ncells=ncells)
    search.gather()
    offsets = data.offsets[start : stop + 1]
    codes = data.stored.codes[offsets[0] : offsets[-1]]
    hits, rows = reference.gather(cells, codes, offsets - offsets[0])
    assert sorted(work.candidates.rows[: len(rows)]) == rows.tolist()
    assert (search.trace[TOKEN_HITS], search.trace[CANDIDATES]) == (hits, len(rows))


@pytest.mark.parametrize("threshold", [0.3, 0.6, 0.85])
def test_the_prune_keeps_the_documents_with_a_centroid_above_the_threshold(threshold):
    data, query = corpus([12] * 80), tokens(6, 128, 2)
    document_map = data.document_map()
    settings = {"ncells": 5000, "ndocs": 80, "centroid_threshold": threshold}
    search, work, _ = probed(document_map, query, **settings)
    search.gather()
    search.prune()
    keys = work.keys[: int(search.trace[SURVIVORS])]
    kept = {data.ids[row_of.py_func(key)] for key in keys}
    scores = reference.centroid_scores(data.codebook, query)

    def above(limit):
        summed = reference.prune(scores, data.stored.codes, data.offsets, limit)
        return {data.ids[at] for at in np.flatnonzero(summed)}

    assert above(threshold + INTEGER_ERROR) <= kept <= above(threshold - INTEGER_ERROR)
    assert 0 < len(kept) < 80


def test_vectors_that_score_below_zero_with_most_centroids_still_rank_them():
    shift = np.eye(128, dtype=np.float32)[0]
    vectors = unit(tokens(4000, 128, 0) + shift)
    data = corpus([20] * 200, vectors=vectors, codebook=train_codebook(vectors, 4000, 2, 0, 1))
    query = unit(tokens(32, 128, 4) - 0.3 * shift)
    _, work, _ = probed(data.document_map(), query)
    table = work.probed.table[0, work.probed.table_rows[0]]
    scores = reference.centroid_scores(data.codebook, query)
    assert (scores < 0).mean() > 0.9
    assert min(np.corrcoef(table[:, lane], scores[:, lane])[0, 1] for lane in range(32)) > 0.97


def test_the_table_holds_the_centroid_scores():
    document_map, query = corpus([20] * 5).document_map(), tokens(32, 128, 4)
    search, work, _ = probed(document_map, query, centroid_threshold=0)
    table = work.probed.table[0, work.probed.table_rows[0]] + 0.5
    expected = np.maximum(0, reference.centroid_scores(document_map.codebook, query))
    assert np.abs(table * 2**TABLE_SHIFT / (search.scale * ROW_SCALE) - expected).max() < 0.02


@pytest.mark.parametrize("query_length", [4, 40])
@pytest.mark.parametrize(("start", "stop"), [(0, 450_000), (20_001, 70_003), (29_000, 37_000)])
def test_gather_gives_the_same_rough_scores_wherever_the_rows_lie(query_length, start, stop):
    """A crowd that fills a window, and rows far apart, with more than 16 bits to number them."""
    lengths = np.zeros(450_000, int)
    lengths[::2250], lengths[30_000:36_000], lengths[65_530:65_540] = 9, 3, 5
    query, held = tokens(query_length, 20, 3), np.flatnonzero(lengths[start:stop])
    spread = corpus(lengths, 20)
    first = np.count_nonzero(lengths[:start])
    packed = corpus(lengths[lengths > 0], 20).document_map([7], first, first + len(held))

    def rough_scores(document_map, ncells, rows):
        search, work, _ = probed(document_map, query, ncells=ncells)
        search.gather()
        found = slice(int(search.trace[CANDIDATES]))
        return sorted(
            zip(rows[work.candidates.rows[found]], work.candidates.rough[found], strict=True)
        )

    for ncells in (2, 500):
        expected = rough_scores(packed, ncells, held)
        assert (
            rough_scores(spread.document_map([], start, stop), ncells, np.arange(stop)) == expected
        )
        assert len(expected) > 20


def test_documents_that_differ_only_in_their_weights_are_not_taken_for_copies():
    data = corpus([3] * 60, vectors=np.tile(query := tokens(3, 128, 5), (60, 1)))
    data.ids.sort()
    data.stored.weights[:9, 0] += 9
    document_map = data.document_map()
    found = CpuBackend(document_map).search([query], plan_for(document_map))
    assert document_map.ids(found.rows) == data.ids[:10]


def test_one_long_document_leaves_the_default_budget_to_the_others():
    document_map = corpus([20] * 1000 + [20_000], dim=48).document_map()
    queries = [tokens(32, 48, 900 + seed) for seed in range(8)]
    found = CpuBackend(document_map).search(queries, plan_for(document_map)).split()
    assert all(each.rows[0] == 1000 for each in found)
    assert not any(trace(each).budget_reached for each in found)
    assert max(trace(each).rescored_docs for each in found) > 10


@pytest.mark.parametrize("spread", [0.06, 0.1, 0.2, 0.3])
def test_scores_are_exact_where_residuals_are_tiny(spread):
    words = tokens(3, 128, 1)[np.random.default_rng(0).integers(3, size=3000)]
    vectors = unit(words + spread * tokens(3000, 128, 2, noise=0.2))
    data = corpus([100] * 30, vectors=vectors, codebook=train_codebook(vectors, 3000, 2, 0, 1))
    for query in np.split(vectors[:320], 10):
        assert_exact(data, data.document_map(), query, 30, exhaustive=True)
