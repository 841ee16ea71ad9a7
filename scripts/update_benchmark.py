"""Measures filters, writes and growth on copies of an index, and prints JSON.

    python scripts/update_benchmark.py INDEX --vectors FOLDER --queries Q.npz --parts filters writes

INDEX is a fresh build of the vectors FOLDER. Q.npz holds `ids` and `q` [queries, tokens, dim].
The part `sync` needs an index of text, and `tenant` one that `scale_benchmark.py documents` built.
Searches whose latencies are compared are interleaved, query by query.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
from bench.server import serving
from bench.timing import latency, recall
from bench.truth import exhaustive_top

from coordinator import Searcher
from latefleet import Client, Document, SearchResult
from latefleet.corpus.vectors import VectorsFolder
from latefleet.index.leases import staging_folder
from latefleet.index.reader import Index
from latefleet.index.rows import Rows
from latefleet.index.segment import pack_strings
from latefleet.index.segment_writer import DocumentBatch, SegmentCutter, SegmentWriter
from latefleet.index.updates.commits import commit_next
from latefleet.index.updates.editor import LocalEditor
from latefleet.index.writer import write_index

SELECTIVITIES = (0.0001, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.3, 0.5, 0.9, 1.0)
K = 10
Search = Callable[[np.ndarray], SearchResult]


def interleaved(searches: Mapping[Any, Search], queries: np.ndarray, rounds: int = 3) -> dict:
    """The p50 of each, in milliseconds. Each pass starts at another query, to keep caches cold."""
    seconds: dict[Any, list[float]] = {name: [] for name in searches}
    for at in range(rounds * len(queries)):
        for turn, (name, search) in enumerate(searches.items()):
            query, start = queries[(at + 17 * turn) % len(queries)], perf_counter()
            search(query)
            seconds[name].append(perf_counter() - start)
    return {name: median(times) * 1e3 for name, times in seconds.items()}


def ids_of(results: Iterable[SearchResult]) -> list[list[str]]:
    return [[hit.id for hit in result.hits] for result in results]


def add_metadata(location: Path) -> None:
    """Gives each document `u`, drawn evenly from 0 to 1."""
    index, random = Index.open(location), np.random.default_rng(0)

    def labelled(rows: Rows) -> DocumentBatch:
        draws = random.permutation(rows.count) / rows.count
        content, offsets = pack_strings([b'{"u":%.7f}' % draw for draw in draws])
        arrays = rows.arrays | {"metadata": content, "metadata_offsets": offsets}
        return DocumentBatch.of(Rows(arrays, index.codebook), 0, rows.count)

    with staging_folder(index.store, index.generation) as staging:
        batches = (labelled(index.rows(each)) for each in index.manifest.segments)
        writer = SegmentWriter(index.store, staging, index.codebook)
        made = tuple(writer.write_segments(batches, False, SegmentCutter()))
        following = index.generation + 1
        commit_next(index, lambda head: replace(head.manifest, segments=made, base=following))


def filters(location: Path, corpus: VectorsFolder, queries: np.ndarray) -> dict:
    """Recall is against an exhaustive search under the same filter. No filter is asked twice."""
    add_metadata(location)
    searcher, calls = Searcher.open(location), iter(range(10**9))

    def search(share: float | None, query: np.ndarray, **options: Any) -> SearchResult:
        condition = share and {"u": {"lt": share, "gte": -next(calls)}}
        return searcher.search(query, K, filter=condition, **options)

    report = {}
    for share in (None, *SELECTIVITIES):
        truth = ids_of(search(share, query, exhaustive=True) for query in queries)
        found = ids_of(search(share, query) for query in queries)
        assert list(map(len, found)) == list(map(len, truth))
        report[share] = {"hits": len(found[0]), "recall": recall(found, truth, K)}
    times = interleaved({share: partial(search, share) for share in report}, queries)
    return {
        str(share): figures | {"p50_ms": times[share], "ratio": times[share] / times[None]}
        for share, figures in report.items()
    }


def writes(location: Path, corpus: VectorsFolder, queries: np.ndarray) -> dict:
    """Each upsert rewrites a document with its own vectors, so a fresh build holds the same."""
    fresh = Searcher.open(location)
    picked = np.random.default_rng(0).permutation(corpus.documents)
    documents = documents_at(corpus, picked[:1000])
    others = shutil.copytree(location, location.with_name("served"))
    searcher = Searcher.open(location)
    report = {"in_process": upserts(searcher, documents)}
    times = interleaved({"fresh": fresh.search, "changed": searcher.search}, queries)
    report["in_process"] |= {"search_p50_ms": times, "ratio": times["changed"] / times["fresh"]}
    report["in_process"] |= deletes(searcher, corpus, picked[1000:4000], queries[0])
    with serving(str(others), 2) as server, Client(server.address) as client:
        before = interleaved({"": client.search}, queries)[""]
        report["grpc"] = upserts(client, documents)
        after = interleaved({"": client.search}, queries)[""]
        report["grpc"] |= {"search_p50_ms": [before, after], "ratio": after / before}
        report["grpc"] |= deletes(client, corpus, picked[1000:4000], queries[0])
    return report


def upserts(target: Searcher | Client, documents: Sequence[Document]) -> dict[str, Any]:
    """From the call until a search has returned the new version."""
    seconds = []
    for document in documents:
        start = perf_counter()
        target.upsert([document])
        hits = target.search(document.vectors[:32], K).hits
        seconds.append(perf_counter() - start)
        assert any(hit.id == document.id and hit.text == "upserted" for hit in hits)
    slow = {"max_ms": max(seconds) * 1e3, "over_100_ms": sum(each > 0.1 for each in seconds)}
    return {"upsert_until_found": latency(seconds) | slow}


def deletes(
    target: Searcher | Client, corpus: VectorsFolder, positions: np.ndarray, query: np.ndarray
) -> dict[str, Any]:
    ids, milliseconds = np.array(list(corpus.ids()))[positions].reshape(-1, 1000).tolist(), []
    for doomed in ids:
        start = perf_counter()
        assert target.delete(doomed).existed == 1000
        assert not target.search(query, ids=doomed[:10]).hits
        milliseconds.append((perf_counter() - start) * 1e3)
    return {"delete_1000_until_gone_ms": milliseconds}


def growth(location: Path, corpus: VectorsFolder, queries: np.ndarray) -> dict:
    """Recall is against exhaustive MaxSim over the uncompressed vectors."""
    documents, grown = documents_at(corpus, range(corpus.documents)), location.with_name("grown")
    write_index(grown, documents[:50], [each.vectors for each in documents[:50]])
    searcher, start = Searcher.open(grown), perf_counter()
    for first in range(50, len(documents), 25):
        searcher.upsert(documents[first : first + 25])
    report = {
        "seconds": perf_counter() - start,
        "trained_on": Index.open(grown).manifest.trained_on,
    }
    truth = [[documents[at].id for at in row] for row in exhaustive_top(corpus, queries, K)[0]]
    for name, target in (("fresh", Searcher.open(location)), ("grown", searcher)):
        report[f"{name}_recall"] = recall(ids_of(target.search_batch(queries, K)), truth, K)
    return report


def tenant(location: Path, corpus: VectorsFolder, queries: np.ndarray) -> dict:
    """Deletes a tenth of an index that `scale_benchmark.py documents` built."""
    with Searcher.open(location) as searcher:
        searcher.delete(filter={"tenant": "tenant-0001"})  # loads the kernels
        doomed, start = {"tenant": "tenant-0000"}, perf_counter()
        result = searcher.delete(filter=doomed)
        assert not searcher.search(queries[0], filter=doomed).hits
        return {
            "deleted": result.existed,
            "left": result.documents,
            "seconds": perf_counter() - start,
        }


def load(location: Path, corpus: VectorsFolder, queries: np.ndarray) -> dict:
    """Adds 100,000 short documents as fast as it may, and then sends the last tenth again."""
    starts = np.random.default_rng(0).integers(len(corpus.vectors) - 12, size=(100, 1000))
    editor, pending, seconds = LocalEditor(Index.open(location)), [], []
    for number in (*range(100), *range(90, 100)):
        batch = [
            Document(f"load-{number}-{at}", "", {"n": at}, corpus.vectors[start : start + 12])
            for at, start in enumerate(starts[number].tolist())
        ]
        start = perf_counter()
        editor.upsert(batch)
        seconds.append(perf_counter() - start)
        pending.append(sum(each.rows for each in editor.index.manifest.changes))
    editor.wait()
    return {
        "documents_a_second": starts.size / sum(seconds[:100]),
        "most_pending_rows": max(pending),
        "batch": latency(seconds[:100]),
        "unchanged_batch": latency(seconds[100:]),
        "segments": [each.documents for each in editor.index.manifest.segments],
    }


def sync(location: Path, corpus: VectorsFolder, queries: np.ndarray) -> dict:
    """Sends every document of an index of text again, as it is."""
    documents, editor = list(Searcher.open(location).scan()), LocalEditor(Index.open(location))
    start = perf_counter()
    for first in range(0, len(documents), 256):
        editor.upsert(documents[first : first + 256])
    assert not editor.index.manifest.changes
    return {"unchanged_documents_a_second": len(documents) / (perf_counter() - start)}


def documents_at(corpus: VectorsFolder, positions: Iterable[int]) -> list[Document]:
    ids, bounds = list(corpus.ids()), corpus.offsets
    return [
        Document(ids[at], "upserted", {}, corpus.vectors[bounds[at] : bounds[at + 1]])
        for at in positions
    ]


def main() -> None:
    parts = {part.__name__: part for part in (filters, writes, growth, load, sync, tenant)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("index", type=Path)
    parser.add_argument("--vectors", required=True)
    parser.add_argument("--queries", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts)[:-2])
    arguments = parser.parse_args()
    corpus, queries = VectorsFolder.open(arguments.vectors), np.load(arguments.queries)["q"]
    report = {}
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copytree(arguments.index, Path(folder, "index"))
            report[name] = parts[name](copy, corpus, queries)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
