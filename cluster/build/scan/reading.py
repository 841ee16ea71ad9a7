"""The steps that read a piece of the corpus, save its documents in batches, and count tokens."""

import json
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from cluster.build.resume.workfolder import WorkFolder
from cluster.build.scan.corpus import Part, Piece
from cluster.build.scan.duplicates import id_hash
from latefleet.codec.pooling import pooled_count
from latefleet.corpus.documents import Row
from latefleet.corpus.lines import BadRow, Scan, refuse
from latefleet.encoder.spec import EncoderSpec
from latefleet.index.segment import Strings, pack_fields, pack_passages, stored_fields
from latefleet.storage.checksums import new_hash

if TYPE_CHECKING:
    from latefleet.encoder.tokenization import Tokenizer

BATCH_BYTES = 2**20
_DOCUMENT_BYTES = 32  # a document's overhead in a batch: its offsets and length


@dataclass(frozen=True, slots=True)
class TokenEstimate:
    """Asks a dry run to estimate tokens and vectors from every `stride`th document."""

    spec: EncoderSpec
    truncate: int | None
    pool: int
    stride: int


@dataclass(frozen=True, slots=True)
class ReadOptions:
    skip_bad_rows: bool
    work: WorkFolder | None = None  # where the results of pieces already read are saved
    save_batches: bool = False  # whether to save the documents and the result in `work`
    estimate: TokenEstimate | None = None


@dataclass(slots=True)
class ReadResult:
    """What reading a piece found. Line numbers count from the start of each file range."""

    parts: list[tuple[str, int]] = field(default_factory=list)  # each one's digest and lines
    faults: list[tuple[int, int, str]] = field(default_factory=list)  # part, line, cause
    is_stopped: bool = False  # whether the last fault ended the reading
    batches: list[str] = field(default_factory=list)
    documents: int = 0
    rows: int = 0  # the vectors that were given
    has_text: bool = False
    bytes: int = 0  # of ids, text and metadata
    counts: list[float] = field(default_factory=list)  # estimated; as `_count` gives them
    id_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # ascending


def read_if_visible(piece: Piece, options: ReadOptions) -> ReadResult | None:
    """None if this node does not see the files that the driver does."""
    return read_piece(piece, options) if all(part.is_visible() for part in piece.parts) else None


def read_piece(piece: Piece, options: ReadOptions) -> ReadResult:
    work, name = options.work, piece.name
    if work and work.has(f"pieces/{name}.npz"):
        saved = work.load(f"pieces/{name}.npz")
        return ReadResult(**json.loads(saved["summary"].tobytes()), id_hashes=saved["id_hashes"])
    result, id_hashes, counts = ReadResult(), array("Q"), []
    batch: list[tuple[bytes, bytes, bytes]] = []
    room = BATCH_BYTES
    lengths = piece.parts[0].lengths()  # given vectors come one part to a piece

    def end_batch() -> None:
        if work and options.save_batches and batch:
            result.batches.append(f"{name}-{len(result.batches)}")
            work.save(batch_file(result.batches[-1]), pack_fields(batch))
            if lengths is not None:
                own = lengths[len(id_hashes) - len(batch) : len(id_hashes)]
                work.save(lengths_file(result.batches[-1]), {"lengths": own})
        batch.clear()

    for row, stored in _rows(piece.parts, lengths, options.skip_bad_rows, result):
        if options.estimate and len(id_hashes) % options.estimate.stride == 0:
            counts.append(_count(options.estimate, row.document.text))
        id_hashes.append(id_hash(stored[0]))
        batch.append(stored)
        result.has_text |= bool(stored[1])
        result.bytes += (size := sum(map(len, stored)))
        if (room := room - size - _DOCUMENT_BYTES) <= 0 and not piece.is_one_batch:
            end_batch()
            room = BATCH_BYTES
    end_batch()
    result.id_hashes, result.documents = np.sort(np.array(id_hashes, np.uint64)), len(id_hashes)
    result.rows = 0 if lengths is None else int(lengths.sum())
    result.counts = (np.mean(counts, 0) * len(id_hashes)).tolist() if counts else [0] * 5
    if work and options.save_batches and not result.is_stopped:
        saved_fields = {each.name: getattr(result, each.name) for each in fields(result)[:-1]}
        content = np.frombuffer(json.dumps(saved_fields).encode(), np.uint8)
        work.save(f"pieces/{name}.npz", {"summary": content, "id_hashes": result.id_hashes})
    return result


def count_batch(
    work: WorkFolder, batch: str, spec: EncoderSpec, truncate: int | None, pool: int
) -> dict[str, np.ndarray]:
    """Saves and returns each document's vector counts and passages, and [unknown, all] tokens."""
    if work.has(lengths_file(batch)):
        return work.load(lengths_file(batch))
    arrays = work.load(batch_file(batch))
    texts = Strings(arrays, "text").between(0, len(arrays["text_offsets"]) - 1)
    documents = [tokenizer(spec).split(text, truncate) for text in texts]
    counted = {
        "lengths": np.array([document.count() for document in documents], np.int32),
        "vectors": np.array([document.count(pool) for document in documents], np.int32),
        "unknown": np.sum([tokenizer(spec).count_unknown(text, truncate) for text in texts], 0),
        **pack_passages([document.pooled_passages(pool) for document in documents]),
    }
    work.save(lengths_file(batch), counted)
    return counted


def pooled_lengths(counted: dict[str, np.ndarray], pool: int) -> np.ndarray:
    """Each document's number of vectors after pooling, from a batch's lengths file."""
    return counted.get("vectors", pooled_count(counted["lengths"], pool))


def batch_file(batch: str) -> str:
    return f"batches/{batch}.npz"


def lengths_file(batch: str) -> str:
    return f"batches/{batch}.lengths.npz"


@lru_cache(maxsize=1)
def tokenizer(spec: EncoderSpec) -> "Tokenizer":
    from latefleet.encoder.tokenization import Tokenizer

    return Tokenizer(spec)


def _rows(
    parts: Iterable[Part], lengths: np.ndarray | None, skip_bad_rows: bool, result: ReadResult
) -> Iterator[tuple[Row, tuple[bytes, bytes, bytes]]]:
    """Bad rows are noted and not raised, since only the driver knows their lines in the file."""

    def note(row: BadRow) -> None:
        result.faults.append((len(result.parts), row.line, row.cause))

    for part in parts:
        scan = Scan(note if skip_bad_rows else refuse, part.start, part.stop)
        digest, documents = new_hash(b"" if lengths is None else lengths.data), 0
        try:
            for row in part.rows(scan):
                documents += 1
                stored = stored_fields(row.document)
                digest.update(b"%b\xff%b\xff%b\xff" % stored)  # 0xff is never part of UTF-8
                yield row, stored
        except BadRow as row:
            note(row)
            result.is_stopped = True
            return
        part.check_read(documents, lengths)
        result.parts.append((digest.hexdigest(), scan.lines))


def _count(estimate: TokenEstimate, text: str) -> tuple[int, ...]:
    """Counts tokens to encode, vectors, pooled vectors, unknown tokens, and tokens checked."""
    document = tokenizer(estimate.spec).split(text, estimate.truncate)
    tokens = sum(len(window.ids) for window in document.windows)
    unknown = tokenizer(estimate.spec).count_unknown(text, estimate.truncate)
    return tokens, document.count(), document.count(estimate.pool), *unknown
