"""Converts the messages between a coordinator and a shard. Each carries a batch, as arrays."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from latefleet.api.shard_results import Contents, ShardResults
from latefleet.api.specs import FieldSelection
from latefleet.api.traces import COLUMNS
from latefleet.v1 import retrieval_pb2, shard_pb2

_INT32 = np.dtype("<i4")


def fill_matrices(message: shard_pb2.Matrices, matrices: Sequence[np.ndarray]) -> None:
    """They are C-contiguous float32."""
    message.dim = max(each.shape[1] for each in matrices)
    message.data = b"".join(matrices)  # type: ignore[arg-type]
    message.tokens[:] = map(len, matrices)


def decode_matrices(message: shard_pb2.Matrices) -> list[np.ndarray]:
    # This copies, because numba compiles its kernels again for read-only arrays.
    bounds = list(accumulate(message.tokens, initial=0))
    rows = np.frombuffer(bytearray(message.data), "<f4").reshape(bounds[-1], message.dim)
    return [rows[start:stop] for start, stop in pairwise(bounds)]


def fill_selection(message: shard_pb2.FieldSelection, selection: FieldSelection) -> None:
    message.vectors, message.unbounded = selection.vectors, selection.unbounded
    message.only_given = selection.only_given
    if selection.fields is not None:
        message.fields.CopyFrom(retrieval_pb2.Strings(values=selection.fields))


def decode_selection(message: shard_pb2.FieldSelection) -> FieldSelection:
    chosen = tuple(message.fields.values) if message.HasField("fields") else None
    return FieldSelection(chosen, message.vectors, message.unbounded, message.only_given)


def encode_shard_results(results: ShardResults) -> shard_pb2.ShardReply:
    reply = shard_pb2.ShardReply(
        offsets=results.offsets.tobytes(),
        ids=results.ids,
        scores=results.scores.tobytes(),
        margins=results.margins.tobytes(),
        traces=results.traces.tobytes(),
        last_stage=results.last_stage,
    )
    if contents := results.contents:
        reply.sizes, reply.loaded = contents.sizes.tobytes(), contents.loaded.tobytes()
        reply.texts.extend(contents.texts)
        reply.metadata.extend(contents.metadata)
        reply.passage_texts.extend(contents.passage_texts)
        if contents.spans is not None:
            reply.spans = contents.spans.astype(_INT32, copy=False).tobytes()
        if contents.vectors:
            reply.passages.extend(each.astype(_INT32).tobytes() for each in contents.passages)
            fill_matrices(reply.vectors, [np.ascontiguousarray(v, "<f4") for v in contents.vectors])
    if results.field_types:
        reply.known_fields.extend(results.known_fields)
        for name, types in results.field_types.items():
            reply.field_types[name].values.extend(types)
    return reply


def decode_shard_results(reply: shard_pb2.ShardReply) -> ShardResults:
    results = ShardResults(
        np.frombuffer(reply.offsets, np.int64),
        reply.ids[:],
        np.frombuffer(reply.scores),
        np.frombuffer(reply.margins),
        np.frombuffer(reply.traces).reshape(-1, len(COLUMNS)),
        last_stage=reply.last_stage,
    )
    if reply.HasField("sizes"):
        results.contents = Contents(
            np.frombuffer(reply.sizes, np.int64),
            np.frombuffer(reply.loaded, bool),
            reply.texts[:],
            reply.metadata[:],
            decode_matrices(reply.vectors) if reply.HasField("vectors") else (),
            np.frombuffer(reply.spans, _INT32).reshape(-1, 2) if reply.HasField("spans") else None,
            reply.passage_texts[:],
            [np.frombuffer(each, _INT32).reshape(-1, 3) for each in reply.passages],
        )
    if types := reply.field_types:
        results.field_types = {name: types[name].values for name in types}
        results.known_fields = reply.known_fields
    return results
