"""A dry run: reads the corpus, writes nothing, and reports faults and the projected cost."""

from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from cluster.build.model import check_encodable, unknown_share
from cluster.build.request import Replacement, resolve_request
from cluster.build.sample import ENCODED_SAMPLE_VECTORS
from cluster.build.scan.corpus import Source
from cluster.build.scan.duplicates import describe_duplicate
from cluster.build.scan.reading import TokenEstimate
from cluster.build.scan.summary import scan_corpus
from cluster.build.workers import StartWorkers, choose_workers, lazy_workers
from cluster.runtime.progress import Progress
from cluster.runtime.startup import address_of_job
from cluster.sizing import build_core_seconds, index_size
from latefleet.codec.sampling import sample_size
from latefleet.cores import usable_cores
from latefleet.corpus.documents import Columns
from latefleet.index.segment import MAX_SEGMENT_VECTORS
from latefleet.storage.locations import open_store

COUNTED_BYTES = 2**24  # a larger corpus is sampled, so that about this much is tokenised
_START_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Preview:
    documents: int
    tokens: int | None  # that the model reads; None for vectors
    vectors: int
    unknown_tokens: float | None  # as a share of all tokens
    counts_are_exact: bool
    bad_rows: list[dict[str, Any]]
    duplicate_ids: list[dict[str, str]]
    index_bytes: int
    peak_disk_bytes: int
    worker_memory_bytes: int
    serving_memory_bytes: int
    core_seconds: int
    seconds: int | None  # on this machine's cores; None for a cluster


def preview_build(
    source: Source,
    location: str | Path,
    *,
    model: str | None = None,
    nbits: int | None = None,
    truncate: int | None = None,
    pool: int | None = None,
    columns: Columns | None = None,
    overwrite: bool = False,
    since: int | None = None,
    discard_writes: bool = False,
    ray_address: str | None = None,
    progress: Progress | None = None,
    start_workers: StartWorkers | None = None,
) -> Preview:
    progress = progress or Progress()
    request = resolve_request(
        source,
        open_store(location),
        Replacement(overwrite, since, discard_writes),
        model=model,
        nbits=nbits,
        pool=pool,
        truncate=truncate,
        seed=0,
        columns=columns,
        skip_bad_rows=True,
    )
    corpus, pinned, settings = request.corpus, request.model, request.settings
    counted = 1 if corpus.stream else COUNTED_BYTES  # a stream's size is in parts
    stride = max(1, ceil(corpus.size / counted)) if pinned.encodes else 1
    spec = pinned.spec if pinned.encodes else None
    estimate = TokenEstimate(spec, truncate, settings.pool, stride) if spec else None
    options = replace(request.read_options, estimate=estimate)
    with lazy_workers(
        start_workers or choose_workers(ray_address, "cpu", progress), pinned
    ) as get_workers:
        summary = scan_corpus(corpus, options, get_workers, progress, "bad row")
    summary.check_not_empty()
    duplicates = list(summary.duplicates())
    for duplicate in duplicates:
        progress.note(describe_duplicate(*duplicate))
    counts = np.sum([each.counts for each in summary.results], 0)
    tokens, rows, vectors, *unknown = map(round, counts)
    vectors += summary.vectors
    check_encodable(vectors)

    documents, raw = summary.documents, 2 * pinned.dim
    text = summary.bytes // documents if summary.has_text else 0
    stored = index_size(documents, vectors / documents, settings.nbits, pinned.dim, text)
    sample = raw * sample_size(vectors)
    kept = max(sample, raw * min(vectors, ENCODED_SAMPLE_VECTORS)) if pinned.encodes else 0
    kept += 0 if corpus.given else raw * summary.vectors  # vectors in rows wait in their batches
    units = stored.bytes * min(1, MAX_SEGMENT_VECTORS / vectors)  # files awaiting assembly
    core_seconds = build_core_seconds(rows, True) + build_core_seconds(summary.rows, False)
    is_local = (ray_address or address_of_job()) is None
    return Preview(
        documents=documents,
        tokens=tokens if pinned.encodes else None,
        vectors=vectors,
        unknown_tokens=unknown_share(*unknown) if pinned.encodes else None,
        counts_are_exact=stride == 1,
        bad_rows=summary.bad_rows_as_json(),
        duplicate_ids=[dict(zip(("id", "first", "again"), d, strict=True)) for d in duplicates],
        index_bytes=stored.bytes,
        peak_disk_bytes=ceil(max(summary.bytes + kept + sample, stored.bytes + units)),
        worker_memory_bytes=pinned.worker_bytes,
        serving_memory_bytes=stored.replica_bytes(),
        core_seconds=ceil(core_seconds),
        seconds=ceil(_START_SECONDS + core_seconds / usable_cores()) if is_local else None,
    )
