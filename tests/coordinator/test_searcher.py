import subprocess
import sys

import numpy as np
import pytest

from coordinator import Searcher
from latefleet import Document, InvalidArgument
from latefleet.encoder.spec import EncoderSpec
from latefleet.index.writer import write_index
from tests.support.topics import DIM, TOPICS, ranking


@pytest.fixture(scope="module")
def searchers(topics):
    return {shards: Searcher.open(topics.index, shards) for shards in (1, 2, 5)}


@pytest.mark.parametrize("k", [1, 10, 600])
def test_exhaustive_results_are_identical_on_1_2_and_5_shards(topics, searchers, k):
    queries = [topics.query(topic) for topic in range(TOPICS)]
    one, two, five = (
        [result.hits for result in searcher.search_batch(queries, k, exhaustive=True)]
        for searcher in searchers.values()
    )
    assert one == two == five
    assert {len(hits) for hits in one} == {k}


@pytest.mark.parametrize("options", [{}, {"ndocs": 20}])
def test_a_corpus_sorted_by_topic_loses_no_recall_to_sharding(topics, searchers, options):
    def recall(searcher):
        kept = 0
        for query in map(topics.query, range(TOPICS)):
            truth = {hit.id for hit in searcher.search(query, exhaustive=True).hits}
            kept += len(truth & {hit.id for hit in searcher.search(query, **options).hits})
        return kept / (10 * TOPICS)

    alone = recall(searchers[1])
    assert alone > 0.8
    assert min(recall(searchers[2]), recall(searchers[5])) >= alone - 0.01


@pytest.mark.usefixtures("two_rounds")
def test_finalists_of_many_shards_get_exact_scores_at_little_more_cost(topics):
    searchers = {shards: Searcher.open(topics.index, shards) for shards in (1, 5)}
    queries = [topics.words[:8, word] for word in range(20)]  # each of several topics
    alone, split = (searchers[shards].search_batch(queries) for shards in (1, 5))
    truths = searchers[1].search_batch(queries, 600, exhaustive=True)
    for result, truth in zip(split, truths, strict=True):
        assert set(ranking(result)) <= set(ranking(truth))
        assert min(result.trace.stages.values()) >= 0
    one, five = (sum(r.trace.vectors_rescored for r in results) for results in (alone, split))
    assert 0 < five <= 1.5 * one


@pytest.mark.parametrize("k", [7, 599, 600, 10_000])
def test_the_narrowest_settings_still_give_min_k_documents_hits(topics, searchers, k):
    hits = ranking(searchers[5].search(topics.query(3), k, ncells=1, ndocs=1, max_vectors=1))
    assert len(dict(hits)) == len(hits) == min(k, 600)
    assert hits == sorted(hits, key=lambda hit: (-hit[1], hit[0]))


def test_identical_documents_tie_by_id_with_some_shards_empty(tmp_path):
    vectors = np.eye(2, DIM, dtype=np.float32)
    write_index(tmp_path / "index", [Document(name) for name in "cab"], [vectors] * 3)
    searcher = Searcher.open(tmp_path / "index", shards=5)
    result = searcher.search(vectors, k=2)
    assert [hit.id for hit in result.hits] == ["a", "b"]
    assert len(result.trace.shards) == 5
    assert sorted(shard.documents for shard in searcher.status().shards) == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("f2", 1), ("f8", 1), (">f4", 1), ("f4", 300), ("f4", 1e-3), ("f4", 1e38), ("f8", 1e-25)],
)
def test_query_vectors_may_have_any_norm_and_float_type(topics, searchers, dtype, scale):
    query = topics.query(4).astype(np.float16).astype(np.float32)
    expected = searchers[2].search(query).hits
    hits = searchers[2].search(np.asfortranarray((query * scale).astype(dtype))).hits
    assert [hit.id for hit in hits] == [hit.id for hit in expected]
    assert [hit.score / scale for hit in hits] == pytest.approx(
        [hit.score for hit in expected], abs=1e-3
    )


def test_a_model_is_refused_for_an_index_that_records_none(topics):
    with pytest.raises(InvalidArgument, match="records no model"):
        Searcher.open(topics.index, model="anything")


def test_a_vector_search_loads_no_model_server_or_ray(tmp_path):
    vectors = np.eye(2, DIM, dtype=np.float32)
    absent = EncoderSpec("absent/model", None, "", DIM, 512).to_json()
    write_index(tmp_path / "index", [Document("a")], [vectors], encoder=absent)
    program = f"""
import sys, numpy, coordinator
result = coordinator.Searcher.open({str(tmp_path / "index")!r}).search(numpy.eye(2, {DIM}))
print(result.hits[0].id, *sorted({{"torch", "transformers", "ray", "grpc"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["a"]
