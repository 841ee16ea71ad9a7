"""Gives an index a new codebook, from its float16 vectors or by encoding its text again."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.codec.clustering import train_codebook
from latefleet.codec.sampling import sample_size
from latefleet.encoder.cache import LoadEncoder
from latefleet.encoder.passages import EncodedDocument
from latefleet.index.leases import staging_folder
from latefleet.index.lookup import live_masks
from latefleet.index.reader import Index
from latefleet.index.rows import Rows
from latefleet.index.segment_writer import DocumentBatch, SegmentCutter, SegmentWriter
from latefleet.index.updates import ingest
from latefleet.index.updates.policy import STABLE_CODEBOOK_VECTORS
from latefleet.index.updates.swap import Replay, swap_content

_BATCH = 256


def retrain(index: Index, load: LoadEncoder) -> Index:
    manifest, store = index.manifest, index.store
    sources = [(index.rows(record), live) for record, live in live_masks(index)]
    for rows, mask in sources:
        _check_source(rows, mask)
    seed, raw = manifest.build.get("seed", 0), manifest.vectors < STABLE_CODEBOOK_VECTORS
    sampled: dict[str, tuple[slice, np.ndarray]] = {}  # each id's rows of the sample, and passages
    sample: np.ndarray

    def stored(rows: Rows, position: int) -> ingest.PendingDocument:
        """A text that was encoded for the sample is not encoded again."""
        pending = ingest.from_storage(rows, position)
        if known := sampled.pop(pending.document.id, None):
            return pending._replace(encoded=EncodedDocument(sample[known[0]], known[1]))
        return pending

    def batches(share: float) -> Iterator[list[ingest.PendingDocument]]:
        """Yields evenly spaced documents that hold about `share` of the vectors."""
        documents = (
            stored(rows, position)
            for rows, mask in sources
            for position in _spread(np.flatnonzero(mask), share).tolist()
        )
        while batch := list(islice(documents, _BATCH)):
            yield ingest.with_vectors(batch, manifest, load)

    with staging_folder(store, index.generation) as staging:
        share = sample_size(manifest.vectors) / manifest.vectors
        with (staging / "sample").open("w+b") as file:
            count = 0
            for each in chain.from_iterable(batches(share)):
                assert each.encoded is not None
                vectors, passages = each.encoded
                sampled[each.document.id] = slice(count, count := count + len(vectors)), passages
                file.write(vectors.tobytes())
            file.write(np.eye(0 if count else 1, index.dim, dtype=np.float16).tobytes())
            file.flush()
            sample = np.memmap(file, np.float16, "r").reshape(-1, index.dim)
            codebook = train_codebook(sample, manifest.vectors, index.nbits, seed, 1)
        made = (ingest.make_rows(batch, codebook, raw) for batch in batches(1))
        writer = SegmentWriter(store, staging, codebook)
        whole = (DocumentBatch.of(rows, 0, rows.count) for rows in made)
        segments = tuple(writer.write_segments(whole, raw, SegmentCutter()))
        group = writer.write_codebook()
        content = replace(manifest, codebook=group, segments=segments, trained_on=manifest.vectors)
        content = replace(content, fit=0.0, strays=0)
        replay = Replay(index.generation, load=load)
        return swap_content(index, content, replay, keep_previous=False, epoch=manifest.epoch)


def _check_source(rows: Rows, live: np.ndarray) -> None:
    lacks_raw = np.diff(rows["raw_offsets"]) < np.diff(rows["offsets"])
    is_lost = live & (rows["given"] == 1) & lacks_raw
    if is_lost.any():
        raise InvalidArgument(
            f"the index needs a new codebook, but document {rows.ids[is_lost.argmax()]!r} was "
            "given as vectors, which are kept only compressed; build it again from a corpus that "
            "holds all of its documents"
        )


def _spread(positions: np.ndarray, share: float) -> np.ndarray:
    count = int(np.ceil(len(positions) * share))
    return positions[np.arange(count) * len(positions) // max(1, count)]
