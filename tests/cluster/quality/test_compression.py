import numpy as np
import pytest

from cluster.quality.compression import uncompressed_ranking
from latefleet import Hit, InvalidArgument


def test_only_documents_that_could_reach_the_top_are_encoded():
    stored = np.linspace(30, 10, 100)
    fresh, asked = stored + np.random.default_rng(0).normal(0.5, 0.3, 100), []
    hits = [Hit(f"d{n}", score, str(n), {}) for n, score in enumerate(stored)]

    def score_texts(texts):
        asked.extend(texts)
        return [fresh[int(text)] for text in texts]

    ranking = uncompressed_ranking(hits, score_texts, 10)
    assert list(ranking) == [f"d{n}" for n in np.argsort(-fresh)[:10]] != [h.id for h in hits[:10]]
    assert 10 < len(asked) <= 20
    with pytest.raises(InvalidArgument, match="no text"):
        uncompressed_ranking([Hit("a", 1.0, "", {})], score_texts, 10)
