"""The gather's time, as documents far from the queries are added, and as segments multiply."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from coordinator import Searcher
from latefleet import Document
from latefleet.index.building import IndexSettings, commit_build
from latefleet.index.history import generations
from latefleet.index.leases import staging_folder
from latefleet.index.reader import Index
from latefleet.index.segment import VECTOR_COLUMNS, pack_documents
from latefleet.index.segment_writer import DocumentBatch, SegmentCutter, SegmentWriter
from latefleet.storage.locations import open_store
from shard_worker import reference

from .corpora import build_once

_FAR_SHARE = 0.05  # of the cells: those that the queries come least near
_FAR_LENGTH, _BATCH = 12, 2**15
_ROUNDS = 5


def run(
    folder: Path,
    real: Path,
    queries: np.ndarray,
    far: int,
    segments: int,
    base: Path | None = None,
) -> Iterator[dict[str, Any]]:
    if base is None:
        yield build_once([real], base := folder / "gather-base")
    source = Index.open(base)
    own = [
        batch
        for rows in map(source.rows, source.manifest.segments)
        for batch in DocumentBatch.chosen(rows, np.ones(rows.count, bool))
    ]
    cases = {
        "base": base,
        f"{far:,} far documents added": _rewritten(
            source,
            folder / f"{base.name}-far-{far}",
            (batch for part in (own, _far_documents(source, queries, far)) for batch in part),
            SegmentCutter(),
        ),
        f"about {segments} segments": _rewritten(
            source,
            folder / f"{base.name}-segments-{segments}",
            own,
            SegmentCutter(max_documents=max(1, source.documents // segments)),
        ),
    }
    searchers = {name: Searcher.open(path) for name, path in cases.items()}
    traces: dict[str, list[Any]] = {name: [] for name in cases}
    for _ in range(_ROUNDS):  # in turns, so that a busy moment costs each the same
        for name, searcher in searchers.items():
            traces[name] += [searcher.search(query).trace for query in queries]
    gathers = {name: median(t.stages["gather_token_hits"] for t in traces[name]) for name in cases}
    for name, index in zip(cases, map(Index.open, cases.values()), strict=True):
        yield {
            "case": name,
            "documents": index.documents,
            "segments": len(index.manifest.segments),
            "gather_ms": gathers[name],
            "times_base_gather": gathers[name] / gathers["base"],
            "search_ms": median(trace.latency_ms for trace in traces[name]),
            "token_hits": median(trace.token_hits for trace in traces[name]),
            "times_base_bytes": index.bytes / source.bytes,
        }


def _far_documents(index: Index, queries: np.ndarray, count: int) -> Iterator[DocumentBatch]:
    """Each is a new random draw of stored vectors, from the cells that are far from every query."""
    codebook, random = index.codebook, np.random.default_rng(0)
    ranks = np.full(codebook.ncentroids, codebook.ncentroids)  # the best, among any vector's cells
    for query in queries:
        scores = reference.centroid_scores(codebook, query.astype(np.float32))
        ranks = np.minimum(ranks, (-scores).argsort(0).argsort(0).min(1))
    arrays = index.segment(index.manifest.segments[0].name).arrays
    pool = np.flatnonzero((ranks >= np.quantile(ranks, 1 - _FAR_SHARE))[arrays["codes"]])

    for first in range(0, count, _BATCH):

        def make(start: int, stop: int, first: int = first) -> dict[str, np.ndarray]:
            documents = [Document(f"far-{first + number}") for number in range(start, stop)]
            rows = random.choice(pool, len(documents) * _FAR_LENGTH)
            vectors = {column: arrays[column][rows] for column in VECTOR_COLUMNS}
            return pack_documents(documents, [_FAR_LENGTH] * len(documents)) | vectors

        yield DocumentBatch([_FAR_LENGTH] * min(_BATCH, count - first), make)


def _rewritten(
    source: Index, location: Path, batches: Iterable[DocumentBatch], cutter: SegmentCutter
) -> Path:
    """An index of these documents with the source's codebook, unless it is already there."""
    if not generations(store := open_store(location)):
        with staging_folder(store, 0) as staging:
            writer = SegmentWriter(store, staging, source.codebook, is_build=True)
            segments = list(writer.write_segments(batches, False, cutter))
            settings = IndexSettings(source.nbits)
            commit_build(store, 0, settings, source.dim, writer.write_codebook(), segments)
    return location
