"""The step that reads a piece of the corpus, checks its rows, and saves them in batches."""

import json
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields

import numpy as np

from cluster.build.resume.workfolder import WorkFolder
from cluster.build.scan.batches import BatchWriter
from cluster.build.scan.corpus import Part, Piece
from cluster.build.scan.duplicates import id_hash
from cluster.build.scan.tokens import tokenizer
from latefleet.api.results import Document
from latefleet.codec.pooling import pool_vectors, pooled_count
from latefleet.corpus.lines import BadRow, Scan, refuse
from latefleet.encoder.spec import EncoderSpec
from latefleet.index.segment import stored_fields
from latefleet.storage.checksums import new_hash

BATCH_BYTES = 2**20
_DOCUMENT_BYTES = 32  # a document's overhead in a batch: its offsets and length
_VECTOR_BYTES = 8  # what a given vector counts as, so that a batch holds enough for a unit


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
    dim: int = 0  # that given vectors must have
    encodes: bool = True  # whether there is a model for the rows that have no vectors
    pool: int = 1  # for given vectors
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
    to_encode: int = 0  # of those
    rows: int = 0  # the vectors that were given
    vectors: int = 0  # the same after pooling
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
    result, id_hashes, counts, room = ReadResult(), array("Q"), [], BATCH_BYTES
    lengths = piece.parts[0].lengths()  # of vectors that are kept apart; then it is the only part
    if lengths is not None:
        result.rows = int(lengths.sum())
        result.vectors = int(pooled_count(lengths, options.pool).sum())
    batches = BatchWriter(work if options.save_batches else None, name, lengths, options.encodes)
    for document, stored in _rows(piece.parts, lengths, options, result):
        if (vectors := document.vectors) is not None:
            result.rows += len(vectors)
            vectors = pool_vectors(vectors.astype(np.float16), options.pool)
            result.vectors += len(vectors)
            room -= _VECTOR_BYTES * len(vectors)
        elif options.encodes:
            if options.estimate and result.to_encode % options.estimate.stride == 0:
                counts.append(_count(options.estimate, document.text))
            result.to_encode += 1
        id_hashes.append(id_hash(stored[0]))
        batches.add(stored, vectors)
        result.has_text |= bool(stored[1])
        result.bytes += (size := sum(map(len, stored)))
        if (room := room - size - _DOCUMENT_BYTES) <= 0 and not piece.is_one_batch:
            batches.end_batch()
            room = BATCH_BYTES
    batches.end_batch()
    result.batches, result.documents = batches.names, len(id_hashes)
    result.id_hashes = np.sort(np.array(id_hashes, np.uint64))
    result.counts = (np.mean(counts, 0) * result.to_encode).tolist() if counts else [0] * 5
    if work and options.save_batches and not result.is_stopped:
        saved_fields = {each.name: getattr(result, each.name) for each in fields(result)[:-1]}
        content = np.frombuffer(json.dumps(saved_fields).encode(), np.uint8)
        work.save(f"pieces/{name}.npz", {"summary": content, "id_hashes": result.id_hashes})
    return result


def _rows(
    parts: Iterable[Part], lengths: np.ndarray | None, options: ReadOptions, result: ReadResult
) -> Iterator[tuple[Document, tuple[bytes, bytes, bytes]]]:
    """Bad rows are noted and not raised, since only the driver knows their lines in the file."""

    def note(row: BadRow) -> None:
        result.faults.append((len(result.parts), row.line, row.cause))

    for part in parts:
        scan = Scan(note if options.skip_bad_rows else refuse, part.start, part.stop)
        digest, documents = new_hash(b"" if lengths is None else lengths.data), 0
        try:
            for row in part.rows(scan):
                document, documents = row.document, documents + 1
                if lengths is None and (cause := _fault(document, options)):
                    scan.reject(BadRow(row.path, row.line, cause))
                    continue
                stored = stored_fields(document)
                digest.update(b"%b\xff%b\xff%b\xff" % stored)  # 0xff is never part of UTF-8
                if document.vectors is not None:
                    digest.update(b"%d\xff%b" % (len(document.vectors), document.vectors.tobytes()))
                yield document, stored
        except BadRow as row:
            note(row)
            result.is_stopped = True
            return
        part.check_read(documents, lengths)
        result.parts.append((digest.hexdigest(), scan.lines))


def _fault(document: Document, options: ReadOptions) -> str | None:
    if (vectors := document.vectors) is None:
        if document.text and not options.encodes:
            return "it has no vectors, as earlier rows have; pass --model to encode its text"
    elif len(vectors) and vectors.shape[1] != options.dim:
        return (
            f"its vectors have dimension {vectors.shape[1]}, but the index will have "
            f"{options.dim}; encode all documents with one model, and name it with --model"
        )
    return None


def _count(estimate: TokenEstimate, text: str) -> tuple[int, ...]:
    """Counts tokens to encode, vectors, pooled vectors, unknown tokens, and tokens checked."""
    [document], unknown = tokenizer(estimate.spec).split_all([text], estimate.truncate)
    tokens = sum(len(window.ids) for window in document.windows)
    return tokens, document.count(), document.count(estimate.pool), *unknown
