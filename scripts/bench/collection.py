"""A collection's vectors, query sets and exact rankings (truth), cached on first use."""

import logging
import random
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from corpora.queries import misspelled, rare_words

from latefleet.api.errors import InvalidArgument
from latefleet.corpus.columns import Column, Schema
from latefleet.corpus.documents import read_documents
from latefleet.corpus.queries import read_qrels, read_queries
from latefleet.corpus.records import read_records
from latefleet.corpus.vectors import VectorsFolder
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder

DOCUMENT_TOKENS, QUERY_TOKENS = 300, 32  # where the ColBERTv2 paper cuts BEIR's texts
SHORT = "short"  # the set of one to three words from titles; the others are named by their qrels
KINDS = ("sentences", "keywords", "rare", "misspelled", "foreign")
HALVES = ("train", "test")  # KIND-train is for tuning, and KIND-test for reporting
SYNTHETIC = {
    "synthetic-1.2m": 1_200_000,
    "synthetic-12m": 12_000_000,
    "synthetic-120m": 120_000_000,
}
_SYNTHETIC_SOURCE = "scifact"
_SYNTHETIC_QUERIES = {"train": 100, "test": 64, SHORT: 64}
_SHORT_QUERIES = 300
_KIND_QUERIES = 400  # at most, in both halves
_LARGE = 5_000_000  # vectors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Collection:
    name: str
    cache: Path
    data: Path  # holds a BEIR folder for each real collection

    @property
    def synthetic(self) -> bool:
        return self.name in SYNTHETIC

    @property
    def depth(self) -> int:
        """How many results the truth holds for each query."""
        return 100 if SYNTHETIC.get(self.name, 0) > 10**8 else 1000

    @property
    def sample(self) -> int:
        """How many queries of a set are searched exhaustively on the stored vectors."""
        return 200 if len(VectorsFolder.open(self.vectors()).vectors) > _LARGE else 300

    def other(self, name: str) -> "Collection":
        return Collection(name, self.cache, self.data)

    def vectors(self) -> Path:
        return self._cached("vectors", self._generate if self.synthetic else self._encode_documents)

    def queries(self, query_set: str) -> Path:
        """An .npz of `ids` and `q`, float32 [queries, tokens, dim]."""
        make = self._borrow_queries if self.synthetic else self._encode_queries
        return self._cached(f"queries-{query_set}.npz", lambda path: make(query_set, path))

    def truth(self, query_set: str) -> Path:
        """An .npz of `positions` and `scores`, each [queries, depth], best first."""

        def make(path: Path) -> None:
            from .truth import exhaustive_top

            corpus, queries = VectorsFolder.open(self.vectors()), np.load(self.queries(query_set))
            positions, scores = exhaustive_top(corpus, queries["q"], self.depth)
            np.savez(path, positions=positions, scores=scores)

        return self._cached(f"truth-{query_set}.npz", make)

    def peer_centroids(self) -> Path:
        from .engines.centroids import save_centroids

        return self._cached("peer-centroids.npz", lambda path: save_centroids(self.vectors(), path))

    def document_texts(self) -> list[str]:
        return [row.document.text for row in read_documents([self._beir()])]

    def query_texts(self, query_set: str) -> list[tuple[str, str]]:
        """Pairs of id and text."""
        if query_set == SHORT:
            return [(text, text) for text in self._title_words()]
        kind, _, half = query_set.partition("-")
        if (qrels := self._beir() / "qrels" / f"{query_set}.tsv").exists():
            texts = read_queries(self._beir() / "queries.jsonl")
            return [(query, texts[query]) for query in read_qrels(qrels)]
        if kind not in KINDS or half not in HALVES:
            raise InvalidArgument(
                f"{qrels} is missing; name a file there, {SHORT}, or one of {', '.join(KINDS)} "
                "with -train or -test"
            )
        return [(text, text) for text in self._made(kind)[HALVES.index(half) :: 2]]

    def answers(self) -> list[str]:
        """The ids of the documents that are judged for the sentences."""
        judged = self._judged()
        return list(dict.fromkeys(id_ for text in _some(judged) for id_ in judged[text]))

    def _made(self, kind: str) -> list[str]:
        """Queries of a kind that the collection has no file for."""
        match kind:
            case "sentences":
                return _some(self._judged())
            case "keywords":  # unlike the words of a title, these need not have a good match
                return _some(_runs_of_words(list(self._judged()) * 2))
            case "rare":
                return _some(rare_words(("", text) for text in self.document_texts()))
            case "misspelled":
                both = [*self._made("sentences"), *self._made("keywords")]
                return _some(misspelled({text: {} for text in both}, random.Random(0)))
        return self.other("cranfield" if self.name == "scifact" else "scifact")._made("sentences")

    def _judged(self) -> dict[str, dict[str, int]]:
        """The judgments of all files, by the text of the query."""
        texts, files = read_queries(self._beir() / "queries.jsonl"), self._beir().glob("qrels/*")
        return {texts[id_]: own for file in sorted(files) for id_, own in read_qrels(file).items()}

    def _cached(self, name: str, make: Callable[[Path], None]) -> Path:
        return cached(self.cache / "collections" / self.name / name, make)

    def _beir(self) -> Path:
        folder = self.data / self.name
        if not (folder / "corpus.jsonl").exists():
            raise InvalidArgument(
                f"{folder} has no corpus.jsonl; put the collection there in BEIR's layout, "
                "or name its parent folder with --data"
            )
        return folder

    def _source(self) -> "Collection":
        return self.other(_SYNTHETIC_SOURCE)

    def _generate(self, folder: Path) -> None:
        from .synthetic import generate

        generate(VectorsFolder.open(self._source().vectors()), folder, SYNTHETIC[self.name])

    def _borrow_queries(self, query_set: str, path: Path) -> None:
        real, count = np.load(self._source().queries(query_set)), _SYNTHETIC_QUERIES.get(query_set)
        chosen = np.random.default_rng(0).permutation(len(real["ids"]))[:count]
        np.savez(path, ids=real["ids"][chosen], q=real["q"][chosen])

    def _encode_documents(self, folder: Path) -> None:
        documents = [row.document for row in read_documents([self._beir()])]
        encoded = _encoder().encode_documents([each.text for each in documents], DOCUMENT_TOKENS)
        folder.mkdir()
        np.save(folder / "vectors.npy", np.concatenate(encoded, dtype=np.float16))
        np.save(folder / "lengths.npy", [len(vectors) for vectors in encoded])
        (folder / "ids.txt").write_text("".join(f"{each.id}\n" for each in documents), "utf-8")

    def _encode_queries(self, query_set: str, path: Path) -> None:
        ids, texts = zip(*self.query_texts(query_set), strict=True)
        np.savez(path, ids=ids, q=_encoder().encode_queries(texts, QUERY_TOKENS))

    def _title_words(self) -> list[str]:
        schema = Schema((Column("title"),), headerless=())
        titles = [row.text("title") for row in read_records(self._beir() / "corpus.jsonl", schema)]
        return _runs_of_words(titles, _SHORT_QUERIES)


def cached(path: Path, make: Callable[[Path], None]) -> Path:
    """Makes a file or a folder, unless it is there."""
    if not path.exists():
        log.info("Making %s", path)
        partial = path.with_name(f"partial-{path.name}")
        shutil.rmtree(partial, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        make(partial)
        partial.rename(path)
    return path


def _some(texts: Iterable[str]) -> list[str]:
    distinct = sorted(set(texts))
    return random.Random(0).sample(distinct, min(len(distinct), _KIND_QUERIES))


def _runs_of_words(texts: list[str], most: int | None = None) -> list[str]:
    """One to three of the longer words of each text."""
    rng, runs = np.random.default_rng(0), []
    for position in rng.permutation(len(texts))[:most]:
        if words := [word for word in texts[position].split() if len(word) > 3]:
            count = rng.integers(1, 4)
            start = rng.integers(0, max(1, len(words) - count + 1))
            runs.append(" ".join(words[start : start + count]))
    return runs


@cache
def _encoder() -> Encoder:
    return Encoder(resolve())
