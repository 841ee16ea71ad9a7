"""Makes the corpus and its queries from the phrases of a text, and a model if none was given."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from string import punctuation
from typing import Any

import numpy as np
from tokenizers import BertWordPieceTokenizer

from latefleet.corpus.documents import read_documents
from latefleet.encoder.checkpoint import locate, resolve
from latefleet.encoder.tokenization import Tokenizer
from tests.support.tiny_model import SPECIAL, write_tiny_model

from .parts import Figures, Setup

GROUPS = 100  # of documents, for filters
_PHRASE_WORDS, _MOST_PHRASES = 8, 16
_MOST_SOURCE_WORDS = 2_000_000
_WORD = re.compile(r"[^\W_]+[.,]?")  # so that, as in prose, few tokens are punctuation
_COLBERT_V2 = {"hidden": 768, "heads": 12, "layers": 12, "intermediate_size": 3072}
_TINY = {"hidden": 128, "heads": 2, "layers": 1}
_VOCABULARY = 30_522


def make(setup: Setup) -> Figures:
    """Query n is the first words of document n."""
    rows = read_documents([setup.text]) if setup.text else None
    texts = (row.document.text for row in rows) if rows else topics.values()
    words = list(
        islice((word for text in texts for word in _WORD.findall(text)), _MOST_SOURCE_WORDS)
    )
    write_lines(setup.folder / "corpus.jsonl", _documents(words, setup.documents))
    spec = resolve(setup.model or _write_model(setup, words))
    tokenizer = Tokenizer(spec, locate(spec, None))
    queries = (_query(each["text"], tokenizer) for each in read_corpus(setup, setup.queries))
    lines = ({"id": f"q{number}", "text": text} for number, text in enumerate(queries))
    write_lines(setup.folder / "queries.jsonl", lines)
    return {
        "model": spec.name,
        "weights": "given" if setup.model else "random",
        "source_words": len(words),
    }


def model_of(setup: Setup) -> str:
    return setup.passed["inputs"]["model"]


def read_corpus(setup: Setup, count: int) -> list[dict[str, Any]]:
    return _read_lines(setup.folder / "corpus.jsonl", count)


def read_queries(setup: Setup) -> list[str]:
    return [query["text"] for query in _read_lines(setup.folder / "queries.jsonl", setup.queries)]


def write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)
    return path


def _read_lines(path: Path, count: int) -> list[dict[str, Any]]:
    with path.open() as file:
        return list(map(json.loads, islice(file, count)))


def _documents(words: list[str], count: int) -> Iterator[dict[str, Any]]:
    random = np.random.default_rng(0)
    for number, phrases in enumerate(random.integers(2, _MOST_PHRASES + 1, count)):
        starts = random.integers(0, len(words), phrases).tolist()
        text = " ".join(word for start in starts for word in words[start : start + _PHRASE_WORDS])
        yield {"id": str(number), "text": text, "group": number % GROUPS}


def _query(text: str, tokenizer: Tokenizer) -> str:
    """It fills the model's query, since with random weights the padding's vectors are noise."""
    words = cycle(word.rstrip(".,") for word in text.split())
    query = next(words)
    room = len(tokenizer.query(query).ids)
    while len(tokenizer.query(longer := f"{query} {next(words)}").ids) == room:
        query = longer
    return query


def _write_model(setup: Setup, words: list[str]) -> Path:
    """A token's own embedding dominates its vector, so texts that share words score well."""
    tokenizer = BertWordPieceTokenizer()
    lines = (" ".join(words[start : start + 100]) for start in range(0, len(words), 100))
    tokenizer.train_from_iterator(
        lines,
        _VOCABULARY,
        special_tokens=SPECIAL,
        initial_alphabet=list(punctuation),
        show_progress=False,
    )
    folder = write_tiny_model(
        setup.folder / "model",
        dim=128,
        max_tokens=512,
        vocab_size=tokenizer.get_vocab_size(),
        **(_COLBERT_V2 if setup.device == "cuda" else _TINY),
    )
    BertWordPieceTokenizer(tokenizer.get_vocab()).save(str(folder / "tokenizer.json"))
    return folder
