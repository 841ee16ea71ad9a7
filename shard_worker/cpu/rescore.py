"""Rescore: MaxSim over all of a document's vectors.

Integers find the few tokens that can hold a query vector's maximum, and float32 scores those.
"""

import numpy as np

from latefleet.simd.dots import ROW_SCALE
from latefleet.simd.target import inner, kernel
from latefleet.simd.vectors import (
    LANES,
    address_of,
    lanes_at_least,
    load,
    lowest_bit,
    prefetch,
    splat,
    subtract_saturating,
    total,
)
from shard_worker.cpu.decode import decode_vector, prefetch_token, score_tokens
from shard_worker.cpu.keys import heap_push, make_key, row_of, score_of, sort_best_first
from shard_worker.cpu.paging import will_need_codes, will_need_residuals
from shard_worker.cpu.scratch import CHUNK, Query, Scoring
from shard_worker.cpu.tables import LENGTH, Documents, Pointers, pointers_of
from shard_worker.cpu.ties import order_ties

# In units of documents.noise.
_TOKEN_WINDOW = 8  # 5.7 standard deviations of the difference of two scores
_LANE_SLACK = 5  # enough even if every query vector's error has the same sign
_AHEAD = 16  # tokens
_ROWS_AHEAD = 2
_COLD_AHEAD = 32  # rows, when they come from disk


@kernel
def rescore(
    documents: Documents,
    query: Query,
    work: Scoring,
    keys: np.ndarray,
    heap: np.ndarray,
    selected: int,
    count: int,
    scale: float,
    k: int,
    scores: np.ndarray,
    cancelled: np.ndarray,
) -> None:
    """Puts the best k of keys[:selected] first, and writes their `scores`."""
    blocks = -(-count // LANES)
    size, contenders, asked, slack = 0, 0, 0, count * _LANE_SLACK * documents.noise
    for at in range(selected):
        if cancelled[0]:
            break
        while documents.is_cold and asked < min(at + _COLD_AHEAD, selected):
            document = pointers_of(documents, row_of(keys[asked]))
            will_need_codes(documents, document)
            will_need_residuals(documents, document)
            asked += 1
        row = row_of(keys[at])
        document = pointers_of(documents, row)
        later = pointers_of(documents, row_of(keys[min(at + 3 * _ROWS_AHEAD, selected - 1)]))
        for address in later[:LENGTH]:
            prefetch(address)
        upcoming = pointers_of(documents, row_of(keys[min(at + _ROWS_AHEAD, selected - 1)]))
        for token in range(min(_AHEAD, upcoming[LENGTH])):
            prefetch_token(documents, upcoming, token)

        work.best[:blocks] = -(2**15) if document[LENGTH] else 0
        for first in range(0, document[LENGTH], CHUNK):
            if cancelled[0]:
                break
            _score_chunk(documents, document, first, query, blocks, work)
        ceiling = (best_total(work, blocks) + slack) / (scale * ROW_SCALE)
        if size < k or ceiling >= _as_score(score_of(heap[0])):
            score = _exact_score(documents, document, query, count, work, cancelled)
            key = make_key(_as_integer(score), row)
            size = heap_push(heap, size, k, key)
            if score_of(key) >= score_of(heap[0]):  # a tie with the k-th may win by its id
                keys[contenders] = key
                contenders += 1

    sort_best_first(keys, contenders)
    order_ties(documents, keys, contenders, k)
    for at in range(size):
        scores[at] = _as_score(score_of(keys[at]))


@inner
def best_total(work: Scoring, blocks: int) -> int:
    summed = 0
    for block in range(blocks):
        summed += total(load(address_of(work.best[block]), np.int16))
    return summed


@inner
def _score_chunk(
    documents: Documents, document: Pointers, first: int, query: Query, blocks: int, work: Scoring
) -> None:
    tokens = work.tokens[0, : min(CHUNK, document[LENGTH] - first)]
    for at in range(len(tokens)):
        tokens[at] = first + at
    score_tokens(documents, document, tokens, query, blocks, work, _AHEAD)


@inner
def _exact_score(
    documents: Documents,
    document: Pointers,
    query: Query,
    count: int,
    work: Scoring,
    cancelled: np.ndarray,
) -> float:
    """Needs work.best for the whole document. A document with no vectors scores 0."""
    blocks, width = -(-count // LANES), query.rotated.shape[1]
    vector = address_of(work.vector)
    window = splat(min(_TOKEN_WINDOW * documents.noise, 2**15 - 1), np.int16)
    work.exact[:count] = -np.inf if document[LENGTH] else 0
    for first in range(0, document[LENGTH], CHUNK):
        if cancelled[0]:
            break
        if document[LENGTH] > CHUNK:
            _score_chunk(documents, document, first, query, blocks, work)
        for block in range(blocks):
            live = (1 << min(LANES, count - block * LANES)) - 1
            best = load(address_of(work.best[block]), np.int16)
            least = subtract_saturating(best, window)
            scores = address_of(work.scores[block])
            close, found = work.tokens[1], 0
            for at in range(min(CHUNK, document[LENGTH] - first)):
                close[found] = at
                lanes = lanes_at_least(load(scores + at * LANES * 2, np.int16), least) & live
                found += lanes != 0
            for at in close[:found]:
                decode_vector(documents, document, first + at, vector)
                lanes = lanes_at_least(load(scores + at * LANES * 2, np.int16), least) & live
                while lanes:
                    lane = block * LANES + lowest_bit(lanes)
                    score = _dot(vector, address_of(query.rotated) + lane * width * 4, width)
                    work.exact[lane] = max(work.exact[lane], score)
                    lanes &= lanes - 1
    summed = 0.0
    for lane in range(count):
        summed += work.exact[lane]
    return summed


@inner
def _dot(left: int, right: int, width: int) -> float:
    sums = splat(0, np.float32)
    for at in range(0, width * 4, LANES * 4):
        sums = sums + load(left + at, np.float32) * load(right + at, np.float32)
    return total(sums)


@inner
def _as_integer(score: float) -> int:
    """The bits of a float32, arranged so that integers order as the floats do."""
    bits = np.int64(np.float32(score).view(np.int32))
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)  # type: ignore[return-value]


@inner
def _as_score(ordered: int) -> float:
    return np.int32(ordered ^ ((ordered >> 31) & 0x7FFFFFFF)).view(np.float32)  # type: ignore[return-value]
