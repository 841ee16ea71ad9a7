"""Prune: visits candidates by descending rough score, until none could reach the top k.

A candidate first gets MaxSim on centroid scores. If that is promising, the few tokens behind those
maxima are decoded, which gives an estimate close to its true score, and it becomes a survivor. The
gaps from the two cheap scores to that estimate are measured along the way and decide when to stop.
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
    maximum,
    prefetch,
    splat,
    store,
    total,
    where_at_least,
)
from shard_worker.cpu.centroid_scores import centroid_score, pick_tokens
from shard_worker.cpu.decode import prefetch_token, score_tokens
from shard_worker.cpu.keys import heap_push, heapify, make_key, pop, row_of, score_of
from shard_worker.cpu.paging import will_need, will_need_codes, will_need_residuals
from shard_worker.cpu.probe import TABLE_SHIFT
from shard_worker.cpu.rescore import best_total
from shard_worker.cpu.scratch import CHUNK, Candidates, Probe, Pruning, Query, Scoring
from shard_worker.cpu.tables import CODES, LENGTH, Documents, offsets_address, pointers_of
from shard_worker.plan import Plan

_AHEAD = 4  # how many candidates ahead a document's pointers are prefetched
_COLD_AHEAD = 64  # the same, when they come from disk
_LARGEST_SHARE = 16  # one row counts for at most 1 / this of the budget, however long it is


@kernel
def prune(
    documents: Documents,
    query: Query,
    probed: Probe,
    candidates: Candidates,
    found: int,
    scoring: Scoring,
    work: Pruning,
    keys: np.ndarray,
    count: int,
    scale: float,
    plan: Plan,
    caution: float,
    cancelled: np.ndarray,
) -> tuple[int, float]:
    """Writes a key with an estimate for each survivor.

    Returns their count, and the standard deviation of estimate minus centroid score.
    """
    blocks, code_bytes = -(-count // LANES), documents.code_bytes
    threshold = int(min(255, max(0, np.ceil(plan.threshold * scale * ROW_SCALE / 2**TABLE_SHIFT))))
    queue = work.queue
    queued = _queue_best(candidates, found, plan.max_pruned, queue)
    ahead = _COLD_AHEAD if documents.is_cold else _AHEAD
    for at in range(min(ahead, queued)):
        _sort_next(documents, queue, queued - at)
    for at in range(min(ahead // 2, queued) if documents.is_cold else 0):
        document = pointers_of(documents, row_of(~queue[queued - 1 - at]))
        will_need_codes(documents, document)
        if at < plan.min_pruned:
            will_need_residuals(documents, document)

    work.gaps[:] = 0
    survivors = leaders = walked = waiting = 0
    waiting_key = waiting_score = 0  # the previous survivor, scored late so its prefetch can end
    for at in range(min(queued, plan.max_pruned) + 1):
        key = score = picked = 0
        is_required = survivors < plan.min_pruned
        is_examined = at < min(queued, plan.max_pruned) and not cancelled[0]
        if is_examined:
            key = ~queue[queued - 1 - at]
            is_examined = is_required or (
                walked < plan.max_pruned_vectors
                and _could_win(score_of(key), work.gaps[0], work.heap, caution)
            )
        if is_examined:
            upcoming = _look_ahead(documents, queue, queued - at, ahead)
            document = pointers_of(documents, row_of(key))
            walked += min(document[LENGTH], plan.max_pruned_vectors // _LARGEST_SHARE + 1)
            score = centroid_score(
                document, upcoming, code_bytes, probed, work, count, threshold, cancelled
            )
            if score and (is_required or _could_win(score, work.gaps[1], work.heap, caution)):
                picked = pick_tokens(
                    document, code_bytes, probed, work, count, work.tokens[at & 1], cancelled
                )
                if documents.is_cold:
                    will_need_residuals(documents, document)
                for token in work.tokens[at & 1, :picked]:
                    prefetch_token(documents, document, token)
        if waiting:
            row = row_of(waiting_key)
            scoring.best[:blocks] = -(2**15)
            survivor = pointers_of(documents, row)
            for first in range(0, waiting, CHUNK):
                if cancelled[0]:
                    break
                tokens = work.tokens[~at & 1, first : min(first + CHUNK, waiting)]
                score_tokens(documents, survivor, tokens, query, blocks, scoring, 0)
            estimate = best_total(scoring, blocks)
            _note_gap(work.gaps[0], estimate - (score_of(waiting_key) << TABLE_SHIFT))
            _note_gap(work.gaps[1], estimate - (waiting_score << TABLE_SHIFT))
            keys[survivors] = make_key(estimate, row)
            leaders = heap_push(work.heap, leaders, plan.k, keys[survivors])
            survivors += 1
        if not is_examined:
            break
        waiting, waiting_key, waiting_score = picked, key, score
    return survivors, _deviation(work.gaps[1])


@inner
def _queue_best(candidates: Candidates, count: int, wanted: int, queue: np.ndarray) -> int:
    """A heap of at least the best `wanted` candidates, their keys inverted so the best is first."""
    scores = address_of(candidates.rough)
    runs = range(0, count, LANES)
    # The n-th best of some maxima is a lower bound on the n-th best of all.
    stride = max(1, len(runs) * LANES // (4 * wanted + 1)) * LANES
    found = 0
    for first in range(0, count, stride):
        peak = splat(0, np.int32)
        for run in range(first, min(first + stride, count), LANES):
            peak = maximum(peak, load(scores + 4 * run, np.int32))
        store(address_of(queue) + found * LANES * 4, peak)
        found += 1
    least = 0
    for bit in range(21, -1, -1):
        trial = splat(least | 1 << bit, np.int32)
        reached = splat(0, np.int32)
        for at in range(found):
            peak = load(address_of(queue) + at * LANES * 4, np.int32)
            reached = where_at_least(peak, trial, reached + splat(1, np.int32), reached)
        least |= (total(reached) >= wanted) << bit

    queued = 0
    for run in runs:
        lanes = lanes_at_least(load(scores + 4 * run, np.int32), splat(max(least, 1), np.int32))
        while lanes:
            at = run + lowest_bit(lanes)
            queue[queued] = ~make_key(candidates.rough[at], candidates.rows[at])
            queued += 1
            lanes &= lanes - 1
    heapify(queue, queued)
    return queued


@inner
def _sort_next(documents: Documents, queue: np.ndarray, unsorted: int) -> None:
    """Sorts one more candidate into place, and asks for its offsets."""
    offsets = offsets_address(documents, row_of(~pop(queue, unsorted)))
    prefetch(offsets)
    if documents.is_cold:
        will_need(offsets, 16)


@inner
def _look_ahead(documents: Documents, queue: np.ndarray, remaining: int, ahead: int) -> int:
    """Prepares for later candidates. Returns the address of the next one's codes."""
    if remaining > ahead:
        _sort_next(documents, queue, remaining - ahead)
    if documents.is_cold and remaining > ahead // 2:
        row = row_of(~queue[remaining - 1 - ahead // 2])
        will_need_codes(documents, pointers_of(documents, row))
    return pointers_of(documents, row_of(~queue[max(0, remaining - 2)]))[CODES]


@inner
def _note_gap(sums: np.ndarray, gap: int) -> None:
    sums[0] += 1
    sums[1] += gap
    sums[2] += float(gap) * gap


@inner
def _could_win(score: int, sums: np.ndarray, leaders: np.ndarray, caution: float) -> bool:
    """Whether a cheap score, plus a cautious gap, reaches the k-th best estimate so far."""
    gap = sums[1] / sums[0] + caution * _deviation(sums)
    return (score << TABLE_SHIFT) + gap >= score_of(leaders[0])


@inner
def _deviation(sums: np.ndarray) -> float:
    count = max(sums[0], 1)
    return np.sqrt(max(0.0, sums[2] / count - (sums[1] / count) ** 2))
