"""A repeated text is encoded once, and finds what it would find without the cache."""

import pytest

from coordinator import Searcher
from coordinator.search.call import Call
from latefleet.api.filters import parse_filter
from latefleet.api.specs import search_spec
from latefleet.encoder.batching import QueryBatcher

QUERY = "river water of the bridge"


@pytest.fixture
def encoded(monkeypatch):
    seen, encode = [], QueryBatcher.submit
    monkeypatch.setattr(QueryBatcher, "submit", lambda *a: seen.append(a[1:]) or encode(*a))
    return seen


def test_a_repeated_text_is_encoded_once_for_each_length(texts, encoded):
    searcher = Searcher.open(texts)
    cases = [{}, {"query_maxlen": 5}, {"normalize": True, "explain": True}] * 2
    cached = [searcher.search(QUERY, **options).hits for options in cases]
    assert encoded == [(QUERY, None), (QUERY, 5)]
    assert cached == [searcher.search(QUERY, use_cache=False, **options).hits for options in cases]
    assert len(encoded) == 2 + len(cases)


@pytest.mark.parametrize(("query", "first"), [(QUERY, {"use_cache": False}), (QUERY * 10, {})])
def test_long_texts_and_those_that_opt_out_are_not_kept(texts, encoded, query, first):
    searcher = Searcher.open(texts)
    searcher.search(query, **first)
    searcher.search(query)
    assert len(encoded) == 2


def test_callers_with_different_scopes_share_no_entry(texts, encoded):
    root = Searcher.open(texts).root
    for scope in [None, '{"tenant": "a"}', '{"tenant": "b"}'] * 2:
        root.search([QUERY], search_spec(10), Call(scope=scope and parse_filter(scope)))
    assert len(encoded) == 3


def test_changing_the_vectors_that_encode_returns_leaves_the_cache_alone(texts):
    searcher = Searcher.open(texts)
    before = searcher.search(QUERY).hits
    searcher.encode([QUERY])[0][:] = 0
    assert searcher.search(QUERY).hits == before
