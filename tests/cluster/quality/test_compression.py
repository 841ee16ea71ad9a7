import numpy as np
import pytest

from cluster.quality.compression import compression_recall, uncompressed_scores
from coordinator import Searcher
from latefleet import Hit, InvalidArgument
from tests.support.texts import write_texts


def test_only_documents_that_could_reach_the_top_are_encoded():
    stored = np.linspace(30, 10, 100)
    fresh = stored + np.random.default_rng(0).normal(0.5, 0.3, 100)
    hits = [Hit(str(n), score, "", {}) for n, score in enumerate(stored)]
    scores = uncompressed_scores(hits, lambda some: {h.id: fresh[int(h.id)] for h in some}, 10)
    best = sorted(scores, key=scores.get, reverse=True)[:10]
    assert best == [str(n) for n in np.argsort(-fresh)[:10]] != [hit.id for hit in hits[:10]]
    assert 10 < len(scores) <= 20


def test_documents_given_as_vectors_are_not_counted_as_lost(tmp_path):
    searcher = Searcher.open(write_texts(tmp_path))
    [query] = searcher.encode(["river water upload"])
    before = compression_recall(searcher, {"q": query}, 1)
    searcher.upsert([{"id": f"v{n}", "text": "toll " * n, "vectors": query} for n in range(8)])
    assert compression_recall(searcher, {"q": query}, 1) == before > 0.5
    searcher.delete(hit.id for hit in searcher.search(query, 100).hits if hit.id[0] != "v")
    with pytest.raises(InvalidArgument, match="no text"):
        compression_recall(searcher, {"q": query}, 1)
