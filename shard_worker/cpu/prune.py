"""Prune: visits candidates by descending rough score, until none could reach the top k.

A candidate first gets MaxSim on centroid scores. If that is promising, the few tokens behind those
maxima are decoded, which gives an estimate close to its true score, and it becomes a survivor. The
gaps from the two cheap scores to that estimate are measured along the way and decide when to stop.
If the query turns out to be hard, the prune gives up, and the search runs again, deeper.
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
from shard_worker.cpu.keys import bucket_sort, heap_push, make_key, row_of, score_of
from shard_worker.cpu.outliers import list_outliers
from shard_worker.cpu.paging import will_need, will_need_codes, will_need_residuals
from shard_worker.cpu.probe import TABLE_SHIFT
from shard_worker.cpu.rescore import best_total
from shard_worker.cpu.scratch import CHUNK, Candidates, Probe, Pruning, Query, Scoring
from shard_worker.cpu.tables import CODES, LENGTH, Documents, offsets_address, pointers_of
from shard_worker.plan import Plan

_AHEAD = 4  # how many candidates ahead a row's codes are prefetched; its offsets, twice as many
_COLD_AHEAD = 32  # the same, when they come from disk
_FIRST_BYTES = 192  # of those codes; the rest are prefetched while the row before is scored
_JUDGED = 24  # survivors more than `min_strong`, after which too few strong ones make a query hard
_UPDATE_EVERY = 4  # survivors; the limits take a square root
_LARGEST_SHARE = 16  # one row counts for at most 1 / this of the budget, however long it is


@kernel
def prune(
    documents: Documents,
    query: Query,
    probed: Probe,
    candidates: Candidates,
    found: int,
    outliers: int,
    outlier_weight: int,
    scoring: Scoring,
    work: Pruning,
    keys: np.ndarray,
    count: int,
    scale: float,
    plan: Plan,
    cancelled: np.ndarray,
) -> tuple[int, float]:
    """Writes a key with an estimate for each survivor. Returns their count, and their margin.

    The queue starts with so many rows from the scan of `outliers`. Giving up leaves no survivor.
    """
    blocks, code_bytes, unit = -(-count // LANES), documents.code_bytes, scale * ROW_SCALE
    threshold = int(min(255, max(0, np.ceil(plan.threshold * unit / 2**TABLE_SHIFT))))
    queue = work.queue[: _queue_best(candidates, found, plan.max_pruned, outliers, work, keys)]
    # The best rough score outside the queue. A row in no opened cell scores 0.
    rest = score_of(queue[-1]) if len(queue) - outliers == plan.max_pruned > 0 else 0
    background = max(0, probed.background[0])
    weak = background + plan.weak * (query.perfect[0] * unit - background)
    ahead = _COLD_AHEAD if documents.is_cold else _AHEAD
    for at in range(-2 * ahead, 0):
        _look_ahead(documents, queue, at, ahead)
    for key in queue[: min(ahead, plan.min_pruned) if documents.is_cold else 0]:
        will_need_residuals(documents, pointers_of(documents, row_of(key)))

    work.gaps[:] = 0
    survivors = strong = leaders = walked = waiting = 0
    waiting_key = waiting_score = 0  # the previous survivor, scored late so its prefetch can end
    required, least_rough, least_score = outliers + plan.min_pruned, -np.inf, -np.inf
    judged = outliers + min(plan.min_pruned, plan.min_strong + _JUDGED)
    for at in range(len(queue) + 1):
        key = queue[at] if at < len(queue) else make_key(rest, 0)
        score = picked = 0
        could_win = score_of(key) >= least_rough
        has_budget = walked < plan.max_pruned_vectors or survivors < required
        is_examined = at < len(queue) and could_win and has_budget and not cancelled[0]
        if is_examined:
            upcoming = _look_ahead(documents, queue, at, ahead)
            document, tokens = pointers_of(documents, row_of(key)), work.tokens[at & 1]
            walked += min(document[LENGTH], plan.max_pruned_vectors // _LARGEST_SHARE + 1)
            score = centroid_score(
                document, upcoming, code_bytes, probed, work, count, threshold, cancelled
            )
            if score and score >= least_score:
                picked = pick_tokens(document, code_bytes, probed, work, count, tokens, cancelled)
                if at < outliers:
                    picked += list_outliers(document, outlier_weight, tokens[picked:])
                if documents.is_cold:
                    will_need_residuals(documents, document)
                for token in tokens[:picked]:
                    prefetch_token(documents, document, token)
        if waiting:
            row, tokens = row_of(waiting_key), work.tokens[~at & 1, :waiting]
            estimate = _estimate(documents, row, tokens, query, blocks, scoring, cancelled)
            if at > outliers:
                _note_gap(work.gaps[0], estimate - (score_of(waiting_key) << TABLE_SHIFT))
                _note_gap(work.gaps[1], estimate - (waiting_score << TABLE_SHIFT))
            keys[survivors] = make_key(estimate, row)
            leaders = heap_push(work.heap, leaders, plan.rank, keys[survivors])
            survivors, strong = survivors + 1, strong + (estimate >= weak)
            if survivors >= required and (survivors - required) % _UPDATE_EVERY == 0:
                kth = score_of(work.heap[0])
                least_rough = _least(kth, work.gaps[0], plan.caution)
                least_score = _least(kth, work.gaps[1], plan.caution)
            is_weak = survivors == judged and strong < plan.min_strong
            is_short = survivors == required and len(queue) < documents.rows and rest >= least_rough
            if plan.may_deepen and (is_weak or is_short or survivors > plan.max_survivors):
                return 0, 0.0
        if not is_examined:
            if plan.may_deepen and could_win and at < documents.rows:
                return 0, 0.0
            break
        waiting, waiting_key, waiting_score = picked, key, score
    return survivors, plan.margin * _deviation(work.gaps[1])


@inner
def _estimate(
    documents: Documents,
    row: int,
    tokens: np.ndarray,
    query: Query,
    blocks: int,
    scoring: Scoring,
    cancelled: np.ndarray,
) -> int:
    scoring.best[:blocks] = -(2**15)
    document = pointers_of(documents, row)
    for first in range(0, len(tokens), CHUNK):
        if cancelled[0]:
            break
        score_tokens(documents, document, tokens[first : first + CHUNK], query, blocks, scoring, 0)
    return best_total(scoring, blocks)


@inner
def _queue_best(
    candidates: Candidates, count: int, wanted: int, queued: int, work: Pruning, spare: np.ndarray
) -> int:
    """Appends to the queue the best `wanted` candidates that it lacks. Returns its new length."""
    least = max(1, _bound(candidates, count, wanted + queued, spare))
    for key in work.queue[:queued]:
        work.is_queued[row_of(key)] = True
    found = most = 0
    for run in range(0, count, LANES):
        scores = load(address_of(candidates.rough) + 4 * run, np.int32)
        lanes = lanes_at_least(scores, splat(least, np.int32))
        while lanes:
            at = np.uint64(run + lowest_bit(lanes))
            score, row = candidates.rough[at], candidates.rows[at]
            spare[np.uint64(found)], most = make_key(score, row), max(most, score)
            found += not (queued and work.is_queued[np.uint64(row)])
            lanes &= lanes - 1
    for key in work.queue[:queued]:
        work.is_queued[row_of(key)] = False
    bucket_sort(spare[:found], least, most, work.buckets, work.queue[queued:])
    return queued + min(found, wanted)


@inner
def _bound(candidates: Candidates, count: int, wanted: int, spare: np.ndarray) -> int:
    """A rough score that `wanted` candidates reach, and not many more."""
    scores = address_of(candidates.rough)
    runs = range(0, count, LANES)
    # The n-th best of some maxima is a lower bound on the n-th best of all.
    stride = max(1, len(runs) * LANES // (4 * wanted + 1)) * LANES
    found = 0
    for start in range(0, count, stride):
        peak = splat(0, np.int32)
        for run in range(start, min(start + stride, count), LANES):
            peak = maximum(peak, load(scores + 4 * run, np.int32))
        store(address_of(spare) + found * LANES * 4, peak)
        found += 1
    least = 0
    for bit in range(21, -1, -1):
        trial = splat(least | 1 << bit, np.int32)
        reached = splat(0, np.int32)
        for at in range(found):
            peak = load(address_of(spare) + at * LANES * 4, np.int32)
            reached = where_at_least(peak, trial, reached + splat(1, np.int32), reached)
        least |= (total(reached) >= wanted) << bit
    return least


@inner
def _look_ahead(documents: Documents, queue: np.ndarray, at: int, ahead: int) -> int:
    """Asks for what later candidates need. Returns the next one's codes not yet asked for."""
    if at + 2 * ahead < len(queue):
        offsets = offsets_address(documents, row_of(queue[np.uint64(at + 2 * ahead)]))
        prefetch(offsets)
        if documents.is_cold:
            will_need(offsets, 16)
    if not 0 <= at + ahead < len(queue):
        return address_of(queue)
    document = pointers_of(documents, row_of(queue[np.uint64(at + ahead)]))
    for line in range(0, _FIRST_BYTES, 64):
        prefetch(document[CODES] + line)
    if documents.is_cold:
        will_need_codes(documents, document)
    return pointers_of(documents, row_of(queue[np.uint64(max(0, at + 1))]))[CODES] + _FIRST_BYTES


@inner
def _note_gap(sums: np.ndarray, gap: int) -> None:
    sums[0] += 1
    sums[1] += gap
    sums[2] += float(gap) * gap


@inner
def _least(kth: int, sums: np.ndarray, caution: float) -> float:
    """The cheap score that a cautious gap would raise to the k-th best estimate."""
    return (kth - sums[1] / sums[0] - caution * _deviation(sums)) / 2**TABLE_SHIFT


@inner
def _deviation(sums: np.ndarray) -> float:
    count = max(sums[0], 1)
    return np.sqrt(max(0.0, sums[2] / count - (sums[1] / count) ** 2))
