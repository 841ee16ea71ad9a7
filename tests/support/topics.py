"""A small synthetic corpus, sorted by topic: the hardest order for a sharded search."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from latefleet.api.results import Document
from latefleet.index.writer import write_index

DIM = 32
TOPICS = 20
METADATA = {
    "largest": 2**63 - 1,
    "past_doubles": 2**53 + 1,
    "whole_float": 1.0,
    "nested": {"list": [None, True, -0.1, "\u00e9\u4e16\x00"]},
}


@dataclass(frozen=True)
class Topics:
    index: Path
    documents: list[Document]
    words: np.ndarray  # [topics, words, dim]

    def query(self, topic: int) -> np.ndarray:
        return self.words[topic, :8].copy()

    def mixed(self, seed: int, tokens: int = 6) -> np.ndarray:
        """A query on many topics, so that scores are close and the cascade can err."""
        rng, words = np.random.default_rng(seed), self.words.reshape(-1, DIM)
        return _unit(rng.choice(words, tokens) + rng.normal(0, 0.1, (tokens, DIM)))


def write_topics(index: Path, documents: int = 600, text_bytes: int = 20) -> Topics:
    rng = np.random.default_rng(0)
    words = _unit(rng.normal(size=(TOPICS, 24, DIM)))
    stored, vectors = [], []
    for position, number in enumerate(rng.permutation(documents)):
        topic = position * TOPICS // documents
        tokens = words[topic, rng.integers(24, size=rng.integers(4, 14))]
        vectors.append(_unit(tokens + rng.normal(0, 0.08, tokens.shape)))
        text = f"topic {topic} text {number} ".ljust(text_bytes, "x")
        stored.append(Document(f"d{number}", text, METADATA if position % 2 else {}))
    write_index(index, stored, vectors, segment_documents=documents // 3 + 1)
    return Topics(index, stored, words)


def ranking(result) -> list[tuple[str, float]]:
    return [(hit.id, hit.score) for hit in result.hits]


def ids(api, query, **settings) -> list[str]:
    return [hit.id for hit in api.search(query, **settings).hits]


def _unit(vectors: np.ndarray) -> np.ndarray:
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)
