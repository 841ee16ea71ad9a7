"""Each loss is made by opening every other stage fully, so that only one can be to blame."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator import Searcher
from latefleet import InvalidArgument
from tests.support.fleet import Fleet
from tests.support.topics import ids

OPEN = {"ncells": 2**20, "ndocs": 600}


@pytest.fixture(scope="module")
def searchers(topics):
    return {shards: Searcher.open(topics.index, shards) for shards in (1, 2, 7)}


@pytest.fixture(scope="module", params=[1, 7, "cluster"])
def api(request, topics, searchers):
    if request.param == "cluster":
        with Fleet(topics.index) as fleet:
            yield fleet.client
    else:
        yield searchers[request.param]


def first_loss(api, queries, **settings):
    for query in queries:
        best, found = ids(api, query, exhaustive=True, k=settings["k"]), ids(api, query, **settings)
        if lost := [each for each in best if each not in found]:
            return query, lost[0], best.index(lost[0]) + 1
    raise AssertionError("nothing was lost")


@pytest.mark.parametrize(
    ("stage", "setting", "value", "shallower"),
    [
        ("probe", "ncells", 1, lambda fix: fix - 1),
        ("prune", "centroid_threshold", 0.8, lambda fix: fix + 0.01),
        ("select", "max_vectors", 1, lambda fix: int(fix / 1.05) - 1),
    ],
)
def test_the_stage_that_lost_a_document_is_named_with_the_least_that_finds_it(
    topics, api, stage, setting, value, shallower
):
    settings = {**OPEN, "k": 3, setting: value}
    query, lost, rank = first_loss(api, (topics.mixed(seed) for seed in range(300)), **settings)
    verdict = api.why(query, lost, **settings)
    assert (verdict.lost_at, verdict.rank, verdict.exhaustive_rank) == (stage, None, rank)
    assert list(verdict.fix) == [setting] and f"{setting}={verdict.fix[setting]} " in verdict.reason
    assert lost in ids(api, query, **settings | verdict.fix)
    assert lost not in ids(api, query, **settings | {setting: shallower(verdict.fix[setting])})


def test_a_document_that_scores_too_low_is_lost_by_rank(topics, api):
    query = topics.query(3)
    hits = api.search(query, 600, exhaustive=True, normalize=True).hits
    verdict = api.why(query, hits[14].id, normalize=True)
    assert (verdict.lost_at, verdict.exhaustive_rank, verdict.fix["k"]) == ("rank", 15, 15)
    assert verdict.score == hits[14].score
    verdict = api.why(query, hits[0].id)
    assert (verdict.lost_at, verdict.rank, verdict.exhaustive_rank, verdict.fix) == (None, 1, 1, {})


def test_only_the_limit_that_excludes_a_document_is_lifted(topics, api):
    query, plain = topics.query(3), {each.id for each in topics.documents if not each.metadata}
    lost = next(each for each in ids(api, query) if each in plain)
    excluding, allowing = ({"largest": {"exists": exists}} for exists in (True, False))
    for scope, fix in [
        ({"filter": excluding, "ids": [lost]}, {"filter": None}),
        ({"filter": allowing, "ids": []}, {"ids": None}),
        ({"filter": excluding, "ids": []}, {"filter": None, "ids": None}),
    ]:
        verdict = api.why(query, lost, **scope)
        assert (verdict.lost_at, verdict.fix) == ("filter", fix)
    with pytest.raises(InvalidArgument, match="no document 'absent'"):
        api.why(query, "absent")


@given(
    st.integers(0, 1000),
    st.sampled_from([1, 2, 7]),
    st.integers(1, 40),
    st.fixed_dictionaries(
        {"k": st.integers(1, 30)},
        optional={
            "ncells": st.integers(1, 3),
            "centroid_threshold": st.floats(0.5, 1),
            "ndocs": st.integers(1, 30),
            "max_vectors": st.integers(1, 300),
            "effort": st.floats(0.01, 0.2),
            "filter": st.just({"whole_float": 1}),
        },
    ),
)
def test_a_verdict_agrees_with_the_search_and_its_fix_always_works(
    topics, searchers, seed, shards, rank, settings
):
    searcher, query = searchers[shards], topics.mixed(seed)
    wanted = ids(searcher, query, k=rank, exhaustive=True)[-1]
    verdict = searcher.why(query, wanted, **settings)
    assert (
        (verdict.lost_at is None)
        == (wanted in ids(searcher, query, **settings))
        != bool(verdict.fix)
    )
    assert wanted in ids(searcher, query, **settings | verdict.fix)
    assert "exhaustive" not in verdict.fix


def test_written_documents_and_stored_defaults_are_followed(topics, tmp_path):
    searcher = Searcher.open(shutil.copytree(topics.index, tmp_path / "index"), 2)
    searcher.upsert([{"id": "new", "vectors": topics.query(0)}])
    assert searcher.why(topics.query(0), "new").rank == 1
    searcher.set_defaults({"ncells": 1, "ndocs": 601, "k": 3})
    query, lost, _ = first_loss(searcher, (topics.mixed(seed) for seed in range(300)), k=3)
    verdict = searcher.why(query, lost, k=3)
    assert verdict.lost_at == "probe" and lost in ids(searcher, query, k=3, **verdict.fix)
