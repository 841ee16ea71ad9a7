"""Builds and serves a real collection, and measures what default settings keep on its queries."""

import os
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from timeit import repeat

import numpy as np
from bench.collection import DOCUMENT_TOKENS, KINDS, QUERY_TOKENS, Collection
from bench.recall.measure import shares_kept
from bench.timing import time_calls, worst_twentieth

from coordinator import Searcher
from latefleet import Client, SearchResult
from latefleet.api.errors import InvalidArgument

from .commands import build
from .parts import Figures, Setup
from .served import measure_searches, serving_on_device

KS = (1, 10, 100)
_INDEX = "collection"
_LEAST_KEPT, _LEAST_IN_THE_WORST = 0.98, 0.8
_DELETED_HITS = 10  # of each query
_MOST_DELETED = 0.2  # of the documents
_LONE_QUERIES = 50


def build_collection(setup: Setup) -> Figures:
    corpus = _folder(setup) / "corpus.jsonl"
    return build(setup, corpus, setup.folder / _INDEX, "--truncate", DOCUMENT_TOKENS)


def search(setup: Setup) -> Figures:
    """Over gRPC, for each kind of query in turn."""
    with serving_on_device(setup, _INDEX, 1) as server, Client(server.address) as client:
        where = {"address": server.address, "coordinator": server.coordinator.pid}
        texts = query_texts(setup, "test")
        figures = {kind: measure_searches(setup, where, own) for kind, own in texts.items()}
        vectors = measure_searches(setup, where, client.encode(texts["sentences"]))
    return {"start_s": server.start_seconds, "text": figures, "sentences_as_vectors": vectors}


def recall(setup: Setup) -> Figures:
    """In process, as built, and again once each query's best documents are deleted."""
    index = shutil.copytree(setup.folder / _INDEX, setup.folder / "deleted", copy_function=os.link)
    with Searcher.open(index, device=setup.device) as searcher:
        queries = encoded_queries(setup, searcher, "test")
        built = {kind: _kept(searcher, own) for kind, own in queries.items()}
        most = _MOST_DELETED * searcher.count() / (len(queries) * _DELETED_HITS)
        queries = {kind: own[: max(1, int(most))] for kind, own in queries.items()}
        best = {
            hit.id
            for own in queries.values()
            for result in searcher.search_batch(own, _DELETED_HITS, exhaustive=True)
            for hit in result.hits
        }
        searcher.delete(best)
        deleted = {kind: _kept(searcher, own) for kind, own in queries.items()}
    rows = [row for each in (built, deleted) for own in each.values() for row in own]
    return {
        "as_built": built,
        "deleted_documents": len(best),
        "after_deleting": deleted,
        "checks": {
            "kept": all(row["kept"] >= _LEAST_KEPT for row in rows),
            "worst_twentieth": all(row["worst_twentieth"] >= _LEAST_IN_THE_WORST for row in rows),
        },
    }


def query_texts(setup: Setup, half: str) -> dict[str, list[str]]:
    """By kind. Another collection's queries are left out unless that one lies beside this."""
    collection, texts = Collection(_folder(setup).name, setup.folder, _folder(setup).parent), {}
    for kind in KINDS:
        try:
            texts[kind] = [text for _, text in collection.query_texts(f"{kind}-{half}")]
        except InvalidArgument:
            if kind != "foreign":
                raise
    return {kind: own[: setup.queries] for kind, own in texts.items() if own}


def encoded_queries(setup: Setup, searcher: Searcher, half: str) -> dict[str, list[np.ndarray]]:
    encode = partial(searcher.encode, query_maxlen=QUERY_TOKENS)
    return {kind: encode(own) for kind, own in query_texts(setup, half).items()}


def _kept(searcher: Searcher, queries: Sequence[np.ndarray]) -> list[Figures]:
    search = partial(searcher.search_batch, fields=[])
    best, rows = np.array(_scores(search(queries, max(KS), exhaustive=True))), []
    for k in KS:
        _, alone = time_calls(partial(searcher.search, k=k, fields=[]), queries[:_LONE_QUERIES])
        shares = shares_kept(_scores(search(queries, k)), best, k)
        seconds = min(repeat(partial(search, queries, k), number=1, repeat=2))
        kept = {"kept": shares.mean(), "worst_twentieth": worst_twentieth(shares)}
        speed = {"p50_ms": alone["p50_ms"], "queries_a_second": len(queries) / seconds}
        rows.append({"k": k, "queries": len(queries)} | kept | speed)
    return rows


def _scores(results: Sequence[SearchResult]) -> list[list[float]]:
    return [[hit.score for hit in result.hits] for result in results]


def _folder(setup: Setup) -> Path:
    assert setup.collection is not None
    return setup.collection.resolve()
