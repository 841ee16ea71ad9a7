from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latefleet.api.filters import check_filter
from latefleet.api.results import Document
from latefleet.api.settings import SearchSettings
from latefleet.api.shard_results import Detail
from latefleet.api.specs import EVERYTHING, NO_FIELDS, Scope
from latefleet.api.traces import COLUMN, LATENCY
from latefleet.index import segment, segment_writer
from latefleet.index.derived import id_order, postings
from latefleet.index.metadata.indexing import ARRAYS
from latefleet.index.partition import split
from latefleet.index.reader import Index
from latefleet.index.writer import write_index
from shard_worker.cpu import tables
from shard_worker.shard import Shard
from tests.support.shards import tokens, trace

DIM = 48
DOCUMENTS = 600


def open_shard(folder, vectors, **options):
    numbers = np.random.default_rng(0).permutation(len(vectors))
    documents = [Document(f"d{n}", f"text {n}", {"n": int(n)}) for n in numbers]
    write_index(folder, documents, vectors, **options)
    index = Index.open(folder)
    return Shard(index, split(index, 1)[0])


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    lengths = np.random.default_rng(0).lognormal(3, 0.8, DOCUMENTS).astype(int)
    lengths[::97] = 0
    vectors = [tokens(length, DIM, seed) for seed, length in enumerate(lengths)]
    return open_shard(tmp_path_factory.mktemp("index"), vectors, segment_documents=250)


def query(seed, length=32):
    return tokens(length, DIM, 10_000 + seed)


def by_query(results):
    return [results.ids[start:stop] for start, stop in pairwise(results.offsets)]


def optional(values):
    return st.none() | values


@given(
    settings=st.builds(
        SearchSettings,
        k=st.sampled_from([1, 3, 10, 200, DOCUMENTS - 1, 10_000]),
        ncells=optional(st.sampled_from([1, 4, 10**6])),
        centroid_threshold=optional(st.sampled_from([-1, 0, 0.45, 1])),
        ndocs=optional(st.sampled_from([1, 50, 10**6])),
        max_vectors=optional(st.sampled_from([1, 900])),
        effort=st.sampled_from([0.01, 1, 100]),
    ),
    length=st.sampled_from([1, 32, 40, 200]),
    share=st.sampled_from([None, 0, 0.01, 0.5]),
)
def test_any_settings_give_enough_distinct_hits_with_true_scores(shard, settings, length, share):
    scope = EVERYTHING if share is None else Scope(check_filter({"n": {"lt": share * DOCUMENTS}}))
    everything = shard.search(query(0, length), SearchSettings(DOCUMENTS, exhaustive=True), scope)
    truth = dict(zip(everything.ids, everything.scores, strict=True))
    assert truth.keys() == {
        f"d{n}" for n in range(int(DOCUMENTS * (1 if share is None else share)))
    }

    result = shard.search(query(0, length), settings, scope)
    assert len(set(result.ids)) == len(result.ids) == min(settings.k, len(truth))
    assert result.scores.tolist() == [truth[id_] for id_ in result.ids]
    assert result.ids == sorted(result.ids, key=lambda id_: (-truth[id_], id_))


@pytest.mark.parametrize("length", [3, 32, 50])
def test_default_settings_keep_the_exhaustive_top_ten(shard, length):
    queries = [query(seed, length) for seed in range(30)]
    found = shard.search_batch(queries, SearchSettings())
    truth = shard.search_batch(queries, SearchSettings(exhaustive=True))
    kept = sum(len(set(a) & set(b)) for a, b in zip(by_query(found), by_query(truth), strict=True))
    assert kept >= 0.95 * 300
    assert found.traces[:, COLUMN["rescored_docs"]].max() < DOCUMENTS / 10


def test_opening_everything_equals_exhaustive(shard):
    wide = shard.search(query(1), SearchSettings(50, ncells=10**6, ndocs=DOCUMENTS))
    exhaustive = shard.search(query(1), SearchSettings(50, exhaustive=True))
    assert (wide.ids, list(wide.scores)) == (exhaustive.ids, list(exhaustive.scores))
    assert trace(exhaustive).vectors_rescored == shard.vectors
    distinct = [
        len(set(each.segment.codes[start:stop]))
        for each in shard.document_map.slices
        for start, stop in pairwise(each.offsets)
    ]
    assert trace(wide).token_hits == sum(distinct)


def test_given_settings_are_used_as_given(shard):
    counts = trace(shard.search(query(2), SearchSettings(ncells=2, ndocs=77)))
    assert counts.cells_probed <= 2 * counts.query_tokens == 64
    assert counts.candidate_docs >= counts.pruned_docs_kept >= counts.rescored_docs == 77
    assert counts.bytes_read == counts.vectors_rescored * (2 + 2 + DIM // 4)
    assert not counts.budget_reached


def test_the_vector_budget_holds_and_the_trace_says_so(shard):
    counts = trace(shard.search(query(2), SearchSettings(k=2, ndocs=100, max_vectors=1000)))
    assert counts.budget_reached
    assert 900 < counts.vectors_rescored <= 1000


def test_concurrent_searches_give_what_lone_ones_do(shard):
    def search(seed):
        result = shard.search(query(seed, 20 + seed), SearchSettings())
        return result.ids, result.scores.tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(search, [*range(40)] * 5)) == [search(s) for s in range(40)] * 5


def test_identical_documents_tie_by_id(tmp_path):
    shard = open_shard(tmp_path, [tokens(6, DIM, 0)] * 3000, segment_documents=1100)
    result = shard.search(query(0), SearchSettings())
    assert result.ids == sorted(f"d{n}" for n in range(3000))[:10]


def test_a_query_opposite_to_everything_gets_negative_scores(tmp_path):
    shard = open_shard(tmp_path, [np.eye(1, DIM, dtype=np.float32)])
    result = shard.search(-np.eye(1, DIM, dtype=np.float32), SearchSettings())
    assert result.scores == pytest.approx([-1], abs=0.01)


def test_a_query_of_zeros_scores_zero(shard):
    assert shard.search(np.zeros((3, DIM), np.float32), SearchSettings(k=2)).scores.tolist() == [
        0,
        0,
    ]


def test_an_empty_shard_finds_nothing(tmp_path):
    open_shard(tmp_path, [tokens(5, DIM, 0)])
    empty = Shard(Index.open(tmp_path), [])
    for exhaustive in (False, True):
        assert empty.search(query(0), SearchSettings(exhaustive=exhaustive)).ids == []
    assert empty.get(["d0"]).ids == []


def test_get_finds_documents_in_any_segment(shard):
    ids = [f"d{n}" for n in range(DOCUMENTS)]
    found = shard.get([*ids, "", "d1x", "z"])
    assert found.ids == ids
    assert found.contents.texts == [b"text %d" % n for n in range(DOCUMENTS)]
    assert found.contents.metadata == [b'{"n":%d}' % n for n in range(DOCUMENTS)]


@pytest.mark.parametrize("detail", list(Detail))
@pytest.mark.parametrize("settings", [SearchSettings(), SearchSettings(200, ncells=1)])
def test_a_large_batch_of_read_only_queries_gives_what_lone_ones_do(shard, settings, detail):
    queries = [query(seed, 1 + 3 * seed) for seed in range(50)]
    lone = [shard.search_batch([each], settings, detail=detail) for each in queries]
    views = [np.frombuffer(b"x" + each.tobytes(), np.float32, offset=1) for each in queries]
    batch = shard.search_batch([each.reshape(-1, DIM) for each in views], settings, detail=detail)
    assert by_query(batch) == [each.ids for each in lone]
    assert batch.scores.tolist() == [score for each in lone for score in each.scores]
    assert batch.traces[:, :LATENCY].tolist() == [list(r.traces[0, :LATENCY]) for r in lone]


def test_a_rescore_scores_each_querys_own_documents(shard):
    finalists = [(query(n), [f"d{at}" for at in range(n, 5 * n)]) for n in range(30)]
    everything = SearchSettings(DOCUMENTS, exhaustive=True)
    expected = [shard.search(each, everything, Scope(ids=tuple(ids))) for each, ids in finalists]
    found = shard.rescore(finalists)
    assert by_query(found) == [each.ids for each in expected]
    assert found.scores.tolist() == [score for each in expected for score in each.scores]


@given(
    after=st.sampled_from(["", "d", "d17", "d170x", "e"]),
    limit=st.sampled_from([1, 7, 250, 1000]),
    below=st.sampled_from([0, 9, 90, DOCUMENTS]),
)
def test_a_scan_gives_the_next_ids_in_scope_and_a_count_counts_them_all(shard, after, limit, below):
    scope, ids = Scope(check_filter({"n": {"lt": below}})), sorted(f"d{n}" for n in range(below))
    assert shard.scan(scope, after, limit, NO_FIELDS).ids == [n for n in ids if n > after][:limit]
    assert shard.count(scope) == below


def test_a_large_segment_stores_what_a_shard_would_otherwise_compute(tmp_path, monkeypatch):
    vectors = [tokens(9, DIM, seed) for seed in range(200)]
    small = open_shard(tmp_path / "small", vectors)
    monkeypatch.setattr(segment_writer, "FEW_DOCUMENTS", 0)
    monkeypatch.setattr(postings, "_MIN_VECTORS_PER_CELL", 0)
    open_shard(tmp_path / "large", vectors)
    for module, name in [(id_order, "sort_ids"), (tables, "invert"), (segment, "passage_rows")]:
        monkeypatch.delattr(module, name)
    index = Index.open(tmp_path / "large")
    large, scope = Shard(index, split(index, 1)[0]), Scope(check_filter({"n": {"gt": 20}}))
    assert set(ARRAYS) <= large.document_map.slices[0].segment.arrays.keys()
    assert large.get(["d7", "x"]).ids == ["d7"]
    found, expected = (each.search(query(0), SearchSettings(), scope) for each in (large, small))
    assert (found.ids, found.scores.tolist()) == (expected.ids, expected.scores.tolist())
