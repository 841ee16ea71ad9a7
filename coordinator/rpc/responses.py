"""Writes an answer or a scan's page into its response, with few Python objects."""

from dataclasses import asdict

import numpy as np

from coordinator.scans.pages import StoredPage
from coordinator.search.answer import Answer
from coordinator.search.fetch import vectors_of
from latefleet import wire
from latefleet.api.specs import FieldSelection
from latefleet.api.traces import ALWAYS_SHOWN, COLUMNS, LATENCY
from latefleet.simd.target import brief_kernel, inner
from latefleet.v1 import retrieval_pb2


def _prefix(column: str) -> bytes:
    """The bytes that come before a column's number in a serialised RetrievalTrace."""
    if column in retrieval_pb2.RetrievalTrace.DESCRIPTOR.fields_by_name:
        sample = retrieval_pb2.RetrievalTrace(**{column: 1})  # type: ignore[arg-type]
        return sample.SerializeToString()[: -8 if column == "latency_ms" else -1]
    stage = retrieval_pb2.Stage(name=column, ms=1)
    return retrieval_pb2.RetrievalTrace(stages=[stage]).SerializeToString()[:-8]


# One row for each column, and a last for `shards`: the prefix's length, whether a zero is written
# in the search's own trace, and the prefix.
_SHARD = retrieval_pb2.RetrievalTrace(shards=[retrieval_pb2.RetrievalTrace()]).SerializeToString()
_PREFIXES = np.array(
    [
        [len(prefix), column in ALWAYS_SHOWN, *prefix.ljust(30, b"\0")]
        for column, prefix in [*((each, _prefix(each)) for each in COLUMNS), ("", _SHARD[:-1])]
    ],
    np.uint8,
)


def fill_response(response: retrieval_pb2.SearchResponse, answer: Answer, request_id: str) -> None:
    add = response.hits.add
    columns = answer.ids, answer.scores, answer.texts, answer.metadata, answer.passages
    for id_, score, text, metadata, passage in zip(*columns, strict=True):
        hit = add(id=id_, score=score, text=text, metadata_json=metadata)
        if passage:
            own = hit.passage
            own.start, own.end = passage.start, passage.end
            if not text or passage.text.encode() != text:
                own.text = passage.text
    for at, matches in enumerate(answer.matches):
        response.hits[at].matches.extend(retrieval_pb2.Match(**asdict(each)) for each in matches)
    if answer.shows_trace:
        response.trace.MergeFromString(_serialise(answer.traces, _PREFIXES, LATENCY).tobytes())
    response.generation, response.request_id = answer.generation, request_id
    if answer.missing_shards or answer.unknown_ids or answer.warnings:
        response.missing_shards.extend(answer.missing_shards)
        response.unknown_ids.extend(answer.unknown_ids)
        response.warnings.extend(answer.warnings)


def page_response(page: StoredPage, fields: FieldSelection) -> retrieval_pb2.ScanResponse:
    (hits, cursor, done), stored = page, page.hits.contents
    assert stored is not None
    response = retrieval_pb2.ScanResponse(
        cursor=str(cursor), done=done, generation=cursor.generation
    )
    add = response.documents.add
    columns = hits.ids, stored.texts, stored.metadata, vectors_of(stored, fields)
    for id_, text, metadata, vectors in zip(*columns, strict=True):
        document = add(id=id_, found=True, text=text, metadata_json=metadata)
        if vectors is not None:
            wire.fill_vectors(document.vectors, vectors)
    return response


@brief_kernel
def _serialise(traces: np.ndarray, prefixes: np.ndarray, counts: int) -> np.ndarray:
    """A RetrievalTrace. Setting its fields one by one would cost more than the rest of a merge."""
    out = np.empty(traces.size * (prefixes.shape[1] + 10), np.uint8)
    bits, end = traces.view(np.int64), 0
    for n, row in enumerate(traces):
        start = end = _put_prefix(out, end, prefixes[-1]) + 2 if n else end
        for column, value in enumerate(row):
            if value or (n == 0 and prefixes[column, 1]):
                end = _put_prefix(out, end, prefixes[column])
                if column < counts:
                    end = _put_varint(out, end, int(value))
                else:
                    for byte in range(8):
                        out[end + byte] = bits[n, column] >> 8 * byte
                    end += 8
        if n:  # the shard's length, as a varint of two bytes
            out[start - 2], out[start - 1] = (end - start) | 128, (end - start) >> 7
    return out[:end]


@inner
def _put_prefix(out: np.ndarray, at: int, prefix: np.ndarray) -> int:
    for byte in range(prefix[0]):
        out[at + byte] = prefix[2 + byte]
    return at + prefix[0]


@inner
def _put_varint(out: np.ndarray, at: int, value: int) -> int:
    while value >= 128:
        out[at], at, value = value | 128, at + 1, value >> 7
    out[at] = value
    return at + 1
