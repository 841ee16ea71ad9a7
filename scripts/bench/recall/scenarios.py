"""The indexes on which recall is measured: as built, with a long document, and after drift.

Each is made once, beside the built index, together with its queries' exhaustive hits.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from coordinator import Searcher
from latefleet import Document
from latefleet.api.errors import LatefleetError
from latefleet.corpus.vectors import VectorsFolder, normalized
from latefleet.encoder.passages import NO_PASSAGES, EncodedDocument
from latefleet.index.building import IndexSettings, create_index
from latefleet.index.reader import Index
from latefleet.index.updates import ingest, planning, writes
from latefleet.index.updates.commits import IN_PROCESS
from latefleet.index.updates.editor import Editor

from ..builds import Build
from ..collection import HALVES, Collection, cached
from ..timing import load_queries
from .measure import save_exhaustive

SCENARIOS = ("built", "long", "drift")

_LONG_ID, _LONG_VECTORS = "a long document", 100_000
_SPAN_VECTORS, _PASSAGE_VECTORS = 50, 200
_DRIFTS = {"scifact": "cranfield"}  # whose documents are upserted into whose
_OLD_DOCUMENTS, _NEW_DOCUMENTS = 850, 300
# The synthetic vocabulary. Two uses of a word have a cosine of 0.8.
_WORDS, _WORD_NOISE, _DOCUMENT_WORDS, _QUERY_WORDS, _QUERIES = 5000, 0.5, 200, 8, 200

Case = dict[str, Any]


@dataclass(frozen=True)
class Scenarios:
    """Each public method yields cases for `measure.py`, which lack only k."""

    collection: Collection
    build: Build
    query_sets: Sequence[str]

    def built(self) -> Iterator[Case]:
        for query_set in self.query_sets:
            yield self._searched("as built", self.build.index, query_set)

    def long(self) -> Iterator[Case]:
        for form in ("vectors", "passages"):
            add = partial(self._add_long_document, form == "passages")
            index = cached(self.build.folder / f"long-{form}", add) / "index"
            for case in self.built():
                make = partial(_rank_long_document, index, case["exhaustive"])
                yield _case(f"long {form}, stitched", index, case["label"]["query_set"], make)

    def drift(self) -> Iterator[Case]:
        if self.collection.name not in _DRIFTS:
            return
        for scenario, index in self._drifted("drift", self._answers):
            for query_set in self.query_sets:
                yield self._searched(scenario, index, query_set)
        documents, queries = _new_vocabulary(VectorsFolder.open(self.collection.vectors()).dim)
        for scenario, index in self._drifted("synthetic drift", lambda: documents):
            for half, own in zip(HALVES, np.split(queries, 2), strict=True):
                make = partial(save_exhaustive, index, own, self.collection.depth)
                yield _case(scenario, index, f"synthetic-{half}", make)

    def _searched(self, scenario: str, index: Path, query_set: str) -> Case:
        def make(path: Path) -> None:
            queries = load_queries(self.collection.queries(query_set))
            save_exhaustive(index, queries[: self.collection.sample], self.collection.depth, path)

        return _case(scenario, index, query_set, make)

    def _add_long_document(self, has_passages: bool, folder: Path) -> None:
        """Its spans come from all over the collection, so every query finds much in it."""
        shutil.copytree(self.build.index, folder / "index", copy_function=os.link)
        real = VectorsFolder.open(self.collection.vectors()).vectors
        random = np.random.default_rng(0)
        starts = random.integers(len(real) - _SPAN_VECTORS, size=_LONG_VECTORS // _SPAN_VECTORS)
        vectors = np.concatenate([real[start : start + _SPAN_VECTORS] for start in starts])
        cuts = range(_LONG_VECTORS // _PASSAGE_VECTORS)
        table = np.array([(_PASSAGE_VECTORS, at, at + 1) for at in cuts], np.int32)
        encoded = EncodedDocument(vectors, table if has_passages else NO_PASSAGES)
        # Only text is cut into passages by an upsert, so this goes below it.
        document = Document(_LONG_ID, "." * len(table))
        pending = ingest.PendingDocument(document, encoded, given=not has_passages)

        def plan(head: Index) -> planning.Change:
            rows = ingest.make_rows([pending], head.codebook, all_raw=False)
            return planning.Change(head, rows, {}, [_LONG_ID])

        index = Index.open(folder / "index")
        Editor(writes.write(index, plan(index), plan, IN_PROCESS)[0]).maintain()

    def _answers(self) -> list[Document]:
        """Documents that answer the collection's sentences."""
        documents = {each.id: each for each in _documents(self.collection)}
        return [documents[id_] for id_ in self.collection.answers()[:_NEW_DOCUMENTS]]

    def _drifted(self, name: str, new: Callable[[], list[Document]]) -> Iterator[tuple[str, Path]]:
        """The index keeps its raw vectors, so that the renewal need not encode text again."""

        def make(folder: Path) -> None:
            old = _documents(self.collection.other(_DRIFTS[self.collection.name]))[:_OLD_DOCUMENTS]
            index, settings = folder / "before" / "index", IndexSettings(self.build.nbits, 0)
            create_index(index, settings, old[0].vectors.shape[1])
            editor = Editor(Index.open(index))
            editor.upsert(Document(f"old-{each.id}", vectors=each.vectors) for each in old)
            editor.maintain()
            epoch, after = editor.index.manifest.epoch, folder / "after" / "index"
            shutil.copytree(index, after, copy_function=os.link)
            editor.upsert(new())
            with Searcher.open(after) as searcher:
                searcher.upsert(new())
            if Index.open(after).manifest.epoch == epoch:
                raise LatefleetError(f"the {name} did not renew the codebook")

        folder = cached(self.build.folder / name.replace(" ", "-"), make)
        for state in ("before", "after"):
            yield f"{name}, {state} renewal", folder / state / "index"


def _case(scenario: str, index: Path, query_set: str, make: Callable[[Path], None]) -> Case:
    exhaustive = cached(index.with_name(f"exhaustive-{query_set}.npz"), make)
    label = {"scenario": scenario, "query_set": query_set}
    return {"label": label, "index": index, "exhaustive": exhaustive}


def _rank_long_document(index: Path, without: Path, path: Path) -> None:
    """The other documents' scores have not changed, so only this one is scored."""
    searcher, known = Searcher.open(index), np.load(without)
    own = [searcher.rerank(query, [_LONG_ID]).hits[0].score for query in known["q"]]
    scores = np.column_stack((known["scores"], own))
    ids = np.column_stack((known["ids"], [_LONG_ID] * len(own)))
    best = partial(np.take_along_axis, indices=np.argsort(-scores)[:, :-1], axis=1)
    np.savez(path, q=known["q"], ids=best(ids), scores=best(scores))


def _documents(collection: Collection) -> list[Document]:
    folder = VectorsFolder.open(collection.vectors())
    pairs = zip(folder.ids(), folder.matrices(), strict=True)
    return [Document(id_, vectors=vectors) for id_, vectors in pairs]


def _new_vocabulary(dim: int) -> tuple[list[Document], np.ndarray]:
    """Documents of random directions with Zipf's frequencies, and queries from their words."""
    random = np.random.default_rng(0)
    words, weights = normalized(random.normal(size=(_WORDS, dim))), 1 / np.arange(1, _WORDS + 1)

    def use(chosen: np.ndarray) -> np.ndarray:
        noise = normalized(random.normal(size=(len(chosen), dim)))
        return normalized(words[chosen] + _WORD_NOISE * noise)

    texts = random.choice(_WORDS, (_NEW_DOCUMENTS, _DOCUMENT_WORDS), p=weights / weights.sum())
    documents = [Document(f"new-{n}", vectors=use(text)) for n, text in enumerate(texts)]
    asked = [random.choice(text, _QUERY_WORDS) for text in random.choice(texts, 2 * _QUERIES)]
    return documents, np.stack([use(np.resize(chosen, 32)) for chosen in asked])
