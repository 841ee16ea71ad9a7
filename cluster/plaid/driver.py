"""An import from start to end: check everything, convert a segment at a time, commit."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cluster.plaid.collection import Collection
from cluster.plaid.conversion import Converter, Normaliser
from cluster.plaid.model import check_pairing, pin_model
from cluster.plaid.reader import PlaidChunk, PlaidIndex
from cluster.runtime.progress import Progress
from latefleet.api.errors import InvalidArgument, LatefleetError
from latefleet.api.results import Document
from latefleet.encoder.tokenization import Tokenizer
from latefleet.index.building import IndexSettings, check_replacement, check_target, commit_build
from latefleet.index.leases import staging_folder
from latefleet.index.segment import VECTOR_COLUMNS, pack_documents
from latefleet.index.segment_writer import DocumentBatch, SegmentCutter, SegmentWriter
from latefleet.storage.locations import open_store

_BATCH = 2**18  # vectors converted at once
_PREFIX_WORDS = 8  # nearly always enough to show that the model can read a passage
_MAX_FACTOR = 8  # a stored vector whose length is off by more than this factor is damaged


@dataclass(frozen=True, slots=True)
class ImportReport:
    index: str
    generation: int
    documents: int
    removed: int  # passages that colbert-ai had removed, and that are left out
    vectors: int
    segments: int
    dim: int
    nbits: int
    model: str | None
    seconds: float


class _Passage(NamedTuple):
    document: Document
    chunk: PlaidChunk
    start: int
    stop: int
    gaps: int  # how many passages before it were left without their vectors


class _PassageRun:
    """Neighbouring passages of one chunk. Their vectors are converted as they are written."""

    def __init__(self, converter: Converter, run: list[_Passage], start: int, stop: int) -> None:
        self._converter, passages = converter, run[start:stop]
        self._vectors = passages[0].chunk.vectors.between(passages[0].start, passages[-1].stop)
        documents = [each.document for each in passages]
        self._arrays = pack_documents(documents, (each.stop - each.start for each in passages))

    def __getitem__(self, name: str) -> np.ndarray:
        if name in VECTOR_COLUMNS:
            return self._converter.column(name, self._vectors)
        return self._arrays[name]


def import_index(
    folder: Path,
    collection_path: Path,
    location: str | Path,
    *,
    model: str | None = None,
    no_model: bool = False,
    overwrite: bool = False,
    since: int | None = None,
    discard_writes: bool = False,
    progress: Progress | None = None,
) -> ImportReport:
    """Convert the colbert-ai index in `folder`. Nothing is written until all input has passed."""
    started, progress = time.monotonic(), progress or Progress()
    if no_model and model is not None:
        raise InvalidArgument("--model and --no-model contradict each other; give one")
    try:
        store = open_store(location)
        newest = check_target(store, overwrite)
        since = check_replacement(store, newest, since, discard_writes)
        plaid = PlaidIndex.open(folder)
        spec = None if no_model else pin_model(plaid, model)
        settings = IndexSettings(
            plaid.nbits,
            truncate=plaid.count("doc_maxlen"),
            encoder=spec.to_json() if spec else None,
            pool=plaid.count("pool_factor") or 1,
        )
        with progress.stage("Checking the collection", "documents") as advance:
            collection = Collection(collection_path, plaid, advance)
        bounds = _check_vectors(plaid, progress)
        with progress.stage("Grouping the centroids"):
            converter = Converter(plaid, *bounds)
        if spec:
            with progress.stage("Checking the model"):
                stored = [converter.restore(plaid.passage(each)) for each in collection.sample]
                check_pairing(spec, settings.truncate, [*collection.sample.values()], stored)
        passages = _pair(plaid, collection, Tokenizer(spec) if spec else None)
        with staging_folder(store, newest) as staging:
            writer, segments = SegmentWriter(store, staging, converter.codebook, is_build=True), []
            batches = _batches(passages, converter)
            with progress.stage("Converting", "documents", collection.kept) as advance:
                for segment in writer.write_segments(batches, raw=False, cutter=SegmentCutter()):
                    segments.append(segment)
                    advance(segment.documents)
            content = settings, plaid.dim, writer.write_codebook(), segments
            manifest = commit_build(store, since, *content, discard_writes)
    except OSError as error:
        raise LatefleetError(f"cannot import into {location}: {error}") from error
    return ImportReport(
        index=store.location,
        generation=manifest.generation,
        documents=collection.kept,
        removed=collection.removed,
        vectors=sum(segment.vectors for segment in segments),
        segments=len(segments),
        dim=plaid.dim,
        nbits=plaid.nbits,
        model=spec.name if spec else None,
        seconds=round(time.monotonic() - started, 3),
    )


def _check_vectors(plaid: PlaidIndex, progress: Progress) -> tuple[float, float]:
    """Reads every chunk. Returns the smallest and largest factors that normalise a vector."""
    normaliser, least, most = Normaliser(plaid), np.inf, 0.0
    with progress.stage("Checking the index", "vectors", plaid.vectors) as advance:
        for chunk in plaid.chunks():
            for start in range(0, chunk.offsets[-1], _BATCH):
                factors = normaliser(chunk.vectors.between(start, start + _BATCH))
                least, most = min(least, factors.min()), max(most, factors.max())
                advance(len(factors))
    if least < 1 / _MAX_FACTOR or most > _MAX_FACTOR:
        raise InvalidArgument(
            f"{plaid.folder} holds vectors of length {1 / most:.3g} to {1 / least:.3g}, which "
            "should be near 1; check that all its files come from one index"
        )
    return float(least), float(most)


def _pair(
    plaid: PlaidIndex, collection: Collection, tokenizer: Tokenizer | None
) -> Iterator[_Passage]:
    """The passages that the index will hold, in order. An unreadable one gets no vectors."""
    places = ((chunk, *span) for chunk in plaid.chunks() for span in pairwise(chunk.offsets.data))
    gaps = 0
    for document, (chunk, start, stop) in zip(collection.documents(), places, strict=True):
        if document:
            is_kept = tokenizer is None or _is_readable(tokenizer, document.text)
            yield _Passage(document, chunk, start, stop if is_kept else start, gaps)
            gaps += not is_kept


def _is_readable(tokenizer: Tokenizer, text: str) -> bool:
    opening = " ".join(text.split(" ", _PREFIX_WORDS)[:_PREFIX_WORDS])
    return tokenizer.is_readable(opening) or tokenizer.is_readable(text)


def _batches(passages: Iterator[_Passage], converter: Converter) -> Iterator[DocumentBatch]:
    """Each batch's vectors are one slice of a chunk."""
    for _, members in groupby(passages, lambda each: (each.chunk, each.start // _BATCH, each.gaps)):
        run = list(members)
        lengths = [each.stop - each.start for each in run]
        yield DocumentBatch(lengths, partial(_PassageRun, converter, run))
