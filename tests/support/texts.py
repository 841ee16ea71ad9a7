"""A small index of texts, under a tiny model."""

import random
from pathlib import Path

from latefleet.api.results import Document
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder
from latefleet.index.writer import write_index
from tests.support.tiny_model import WORDS, write_tiny_model

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script> &amp; </p> bridge toll'
SPECIAL = [
    Document(
        "accents", "\U0001f600\U0001f468\u200d\U0001f467 Cafe\u0301, İ — R\u00cdVER wate\u0301r!"
    ),
    Document("long", "of the and " * 120 + "upload, " + "in for on " * 120),  # seven windows
    Document("<b>markup</b>", MARKUP, {"<i>key</i>": "<script>window.ran=1</script>"}),
    Document("7", "search index error", {"score": "its own", "largest": 2**63 - 1}),
]


def sentences(count: int, seed: int) -> list[str]:
    rng, words = random.Random(seed), WORDS.split()[:9]
    return [" ".join(rng.choices(words, k=rng.randint(3, 12))) for _ in range(count)]


def write_texts(folder: Path, count: int = 80) -> Path:
    """Only SPECIAL's documents have the rarer of the model's words."""
    spec = resolve(str(write_tiny_model(folder / "model")))
    plain = [Document(f"p{n}", text, {"n": n}) for n, text in enumerate(sentences(count, 0))]
    documents = SPECIAL + plain
    vectors = Encoder(spec).encode_documents([document.text for document in documents])
    write_index(folder / "index", documents, vectors, encoder=spec.to_json())
    return folder / "index"
