"""`offset`, `min_score` and `group_by`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator import Searcher
from coordinator.search import paging
from latefleet import Document, InvalidArgument
from latefleet.api.filters import check_filter
from latefleet.api.specs import search_spec
from latefleet.index.writer import write_index
from tests.support.fleet import Fleet
from tests.support.topics import ids

SHALLOW = {"ncells": 1, "effort": 0.05}  # so that searches to different depths disagree
ODD = [1, "1", True, 1.0, "2025-03-01", "2025-03-01T10:00:00", ["x", "y"], ["y", "z"], None, {}]


@pytest.fixture(scope="module")
def searchers(topics):
    return {shards: Searcher.open(topics.index, shards) for shards in (1, 5)}


@pytest.fixture(scope="module")
def grouped(topics, tmp_path_factory):
    """The 400 documents nearest to topic 0 have one url, the next 100 another, and so on."""
    rng, query = np.random.default_rng(0), topics.query(0)
    urls = [*["big"] * 400, *["next"] * 100, *(f"u{n // 3}" for n in range(30))]
    documents = [Document(f"d{n}", "", {"url": url}) for n, url in enumerate(urls)]
    documents += [Document(f"odd{n}", "", {"odd": {"in": value}}) for n, value in enumerate(ODD)]
    noisy = [query + rng.normal(0, 0.02 + n / 1500, query.shape) for n in range(len(documents))]
    vectors = [(v / np.linalg.norm(v, axis=1, keepdims=True)).astype(np.float32) for v in noisy]
    write_index(index := tmp_path_factory.mktemp("grouped") / "index", documents, vectors)
    with Fleet(index, 3) as fleet:
        yield Searcher.open(index), fleet.client


def test_slices_of_deeper_searches_would_overlap(topics, searchers):
    def repeats(seed):
        pages = [ids(searchers[1], topics.mixed(seed), k=n + 5, **SHALLOW)[n:] for n in (0, 5, 10)]
        return len({id_ for page in pages for id_ in page}) < 15

    assert any(map(repeats, range(20)))


@given(st.integers(0, 1000), st.sampled_from([1, 5, 12]), st.sampled_from([1, 5]))
def test_pages_neither_repeat_nor_skip_a_hit(topics, searchers, seed, k, shards):
    query, searcher = topics.mixed(seed), searchers[shards]
    pages = [ids(searcher, query, k=k, offset=n * k, **SHALLOW) for n in range(5)]
    listed = [id_ for page in pages for id_ in page]
    assert len(set(listed)) == 5 * k and pages[0] == ids(searcher, query, k=k, **SHALLOW)
    assert (
        ids(searcher, query, k=k, offset=k + 3, use_cache=False, **SHALLOW) == listed[k + 3 :][:k]
    )


def test_the_next_page_repeats_no_search_unless_its_scope_differs(topics, monkeypatch):
    searcher, query = Searcher.open(topics.index), topics.mixed(3)

    def rescored(offset, **options):
        return searcher.search(query, offset=offset, **options).trace.rescored_docs

    assert rescored(20) > 0 == rescored(30) < rescored(30, use_cache=False)
    assert rescored(30, filter={"whole_float": 1}) > 0
    scoped = searcher.root.within(check_filter({"whole_float": 1}))
    assert all(scoped.search([query], search_spec(10, offset=30))[0].metadata)
    monkeypatch.setattr(paging, "_CACHE_BYTES", 0)
    assert rescored(60) > 0 < rescored(30)


def test_pages_reach_every_document_and_then_end(topics, searchers):
    query, searcher = topics.mixed(1), searchers[5]
    pages = [searcher.search(query, 70, offset=n, **SHALLOW).hits for n in range(0, 700, 70)]
    found = {hit.id: (hit.text, hit.metadata) for page in pages for hit in page}
    assert [len(page) for page in pages[-3:]] == [70, 40, 0]
    assert found == {each.id: (each.text, each.metadata) for each in topics.documents}
    exact = searcher.search(query, 40, exhaustive=True, explain=True).hits
    assert searcher.search(query, 10, offset=30, exhaustive=True, explain=True).hits == exact[30:]


@pytest.mark.parametrize("normalize", [False, True])
def test_min_score_keeps_a_hit_with_exactly_that_score(topics, searchers, normalize):
    query, searcher, options = (
        topics.mixed(2),
        searchers[5],
        {"normalize": normalize, "explain": True},
    )
    hits = searcher.search(query, **options).hits
    options["min_score"] = hits[3].score
    assert searcher.search(query, **options).hits == hits[:4]
    assert searcher.rerank(query, [hit.id for hit in hits], **options).hits == hits[:4]
    assert searcher.search(query, min_score=100).hits == []


@pytest.mark.parametrize(("k", "offset"), [(1, 0), (5, 0), (12, 0), (50, 0), (4, 4), (2, 11)])
def test_each_group_gives_its_best_hit_though_one_has_hundreds(topics, grouped, k, offset):
    query, filter_ = topics.query(0), {"url": {"exists": True}}
    best = {}
    for hit in grouped[0].search(query, 1000, exhaustive=True, filter=filter_).hits:
        best.setdefault(hit.metadata["url"], hit)
    expected = list(best.values())[offset : offset + k]
    for api in grouped:
        options = {"group_by": "url", "offset": offset, "filter": filter_}
        assert api.search(query, k, exhaustive=True, **options).hits == expected
        for result in api.search_batch([query, query], k, fields=["metadata.url"], **options):
            assert len({hit.metadata["url"] for hit in result.hits}) == len(expected)
        bare = api.search(query, k, exhaustive=True, fields=["text"], **options).hits
        assert [(hit.id, hit.metadata) for hit in bare] == [(hit.id, {}) for hit in expected]


def test_groups_go_by_exact_values_and_a_document_without_one_stands_alone(topics, grouped):
    odd = [f"odd{n}" for n in range(len(ODD))]
    for api in grouped:
        pages = [
            api.search(topics.query(0), 1, offset=n, ids=odd, group_by="odd.in") for n in range(9)
        ]
        values = [hit.metadata["odd"]["in"] for page in pages for hit in page.hits]
        assert len(values) == 8  # 1 and 1.0 are one group, and the two lists share a value
        [warning] = api.search(topics.query(0), group_by="uri").warnings
        assert "group_by had no effect" in warning


@pytest.mark.parametrize(
    "options",
    [
        {"offset": -1},
        {"offset": 1.5},
        {"offset": 99_991},
        {"offset": 991, "group_by": "url"},
        {"group_by": ""},
        {"group_by": ["url"]},
        {"min_score": float("nan")},
        {"min_score": "high"},
    ],
)
def test_a_bad_value_is_refused_by_name(topics, grouped, options):
    for api in grouped:
        with pytest.raises(InvalidArgument, match=next(iter(options))):
            api.search(topics.query(0), **options)
