"""Prune: walks the candidates from the best rough score down, for as long as one could win.

A candidate first gets MaxSim on centroid scores. If that is promising, the few tokens that hold
those maxima are decoded, which gives an estimate close to its true score. How far each cheap score
falls short of that estimate is learnt during the walk, so the depth follows the query's margins.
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
    read,
    splat,
    store,
    subtract_saturating,
    total,
    where_at_least,
)
from shard_worker.cpu.decode import prefetch_token, score_tokens
from shard_worker.cpu.keys import heapify, make_key, number_of, offer, pop, score_of
from shard_worker.cpu.probe import TABLE_SHIFT
from shard_worker.cpu.rescore import best_total
from shard_worker.cpu.scratch import CHUNK, Probe, Pruning, Query, Scoring
from shard_worker.cpu.tables import CODES, LENGTH, Documents, code_at
from shard_worker.plan import Plan

_NEAR_MAXIMUM = 4  # in table bytes, each about 0.004
_AHEAD = 4  # candidates between asking for a document's address and reading its codes


@kernel
def prune(
    documents: Documents,
    numbers: np.ndarray,
    query: Query,
    probed: Probe,
    rough: np.ndarray,
    scoring: Scoring,
    work: Pruning,
    keys: np.ndarray,
    count: int,
    scale: float,
    plan: Plan,
) -> int:
    """Writes a key with an estimate for each survivor, and counts them."""
    blocks = -(-count // LANES)
    threshold = min(255.0, max(0.0, np.ceil(plan.threshold * scale * ROW_SCALE / 2**TABLE_SHIFT)))
    queue = work.queue
    queued = _queue_best(rough, numbers, plan.max_pruned, queue)
    for at in range(min(_AHEAD, queued)):
        pop(queue, queued - at)

    work.gaps[:] = 0
    survivors = leaders = waiting = 0
    waiting_key = waiting_score = 0  # a survivor whose tokens are on their way from memory
    for at in range(min(queued, plan.max_pruned) + 1):
        key = score = picked = 0
        sure = survivors < plan.min_pruned
        goes_on = at < min(queued, plan.max_pruned)
        if goes_on:
            key = ~queue[queued - 1 - at]
            goes_on = sure or _could_win(score_of(key), work.gaps[0], work.heap, plan)
        if goes_on:
            _look_ahead(documents, queue, queued - at)
            document = documents.table[number_of(key)]
            score = _centroid_score(documents, document, probed, count, int(threshold), work.maxima)
            if score and (sure or _could_win(score, work.gaps[1], work.heap, plan)):
                tokens = scoring.tokens[at & 1]
                picked = _pick_tokens(documents, document, probed, count, work.maxima, tokens)
        if waiting:
            number = number_of(waiting_key)
            scoring.best[:blocks] = -(2**15)
            tokens = scoring.tokens[~at & 1, :waiting]
            score_tokens(documents, documents.table[number], tokens, query, blocks, scoring, 0)
            estimate = best_total(scoring, blocks)
            _note_gap(work.gaps[0], estimate - (score_of(waiting_key) << TABLE_SHIFT))
            _note_gap(work.gaps[1], estimate - (waiting_score << TABLE_SHIFT))
            keys[survivors] = make_key(estimate, number)
            leaders = offer(work.heap, leaders, plan.k, keys[survivors])
            survivors += 1
        if not goes_on:
            break
        waiting, waiting_key, waiting_score = picked, key, score
    return survivors


@inner
def _queue_best(rough: np.ndarray, numbers: np.ndarray, wanted: int, queue: np.ndarray) -> int:
    """A heap of at least the best `wanted` candidates, their keys inverted so the best is first."""
    scores = address_of(rough)
    runs = range(0, len(numbers), LANES)
    # The n-th best of some maxima is a lower bound on the n-th best of all.
    stride = max(1, len(runs) * LANES // (4 * wanted + 1)) * LANES
    found = 0
    for first in range(0, len(numbers), stride):
        peak = splat(0, np.int32)
        for run in range(first, min(first + stride, len(numbers)), LANES):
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
            position = run + lowest_bit(lanes)
            queue[queued] = ~make_key(rough[position], numbers[position])
            queued += 1
            lanes &= lanes - 1
    heapify(queue, queued)
    return queued


@inner
def _look_ahead(documents: Documents, queue: np.ndarray, remaining: int) -> None:
    """Sorts one more candidate into place, and asks for the memory of those that come next."""
    if remaining > _AHEAD:
        number = number_of(~pop(queue, remaining - _AHEAD))
        prefetch(address_of(documents.table[number]))
    if remaining > 1:
        document = documents.table[number_of(~queue[remaining - 2])]
        size = min(document[LENGTH] * documents.code_bytes, 1024)
        for line in range(document[CODES], document[CODES] + size + 63, 64):
            prefetch(line)


@inner
def _centroid_score(
    documents: Documents,
    document: np.ndarray,
    probed: Probe,
    count: int,
    threshold: int,
    maxima: np.ndarray,
) -> int:
    """In table bytes. Leaves each lane's maximum in `maxima`."""
    codes, code_bytes = document[CODES], documents.code_bytes
    score = 0
    for block in range(-(-count // LANES)):
        table, row_of = address_of(probed.table[block]), address_of(probed.row_of[block])
        best = splat(0, np.uint8)
        for token in range(document[LENGTH]):
            row = read(row_of + 4 * code_at(codes, token, code_bytes), np.int32)
            best = maximum(best, load(table + row * LANES, np.uint8))
        store(address_of(maxima[block]), best)
        score += total(where_at_least(best, splat(threshold, np.uint8), best, splat(0, np.uint8)))
    return score


@inner
def _pick_tokens(
    documents: Documents,
    document: np.ndarray,
    probed: Probe,
    count: int,
    maxima: np.ndarray,
    tokens: np.ndarray,
) -> int:
    """Lists, and starts to fetch, the tokens whose centroid is near some lane's maximum."""
    codes, code_bytes = document[CODES], documents.code_bytes
    picked = 0
    for block in range(-(-count // LANES)):
        table, row_of = address_of(probed.table[block]), address_of(probed.row_of[block])
        live = (1 << min(LANES, count - block * LANES)) - 1
        best = load(address_of(maxima[block]), np.uint8)
        least = subtract_saturating(best, splat(_NEAR_MAXIMUM, np.uint8))
        for token in range(document[LENGTH]):
            row = read(row_of + 4 * code_at(codes, token, code_bytes), np.int32)
            tokens[np.uint64(picked)] = token
            picked += (lanes_at_least(load(table + row * LANES, np.uint8), least) & live) != 0
            if picked == CHUNK:
                return picked
    for token in tokens[:picked]:
        prefetch_token(documents, document, token)
    return picked


@inner
def _note_gap(sums: np.ndarray, gap: int) -> None:
    sums[0] += 1
    sums[1] += gap
    sums[2] += float(gap) * gap


@inner
def _could_win(score: int, sums: np.ndarray, leaders: np.ndarray, plan: Plan) -> bool:
    """Whether a score in table bytes, plus a generous gap, reaches the k-th best estimate."""
    mean = sums[1] / sums[0]
    deviation = np.sqrt(max(0.0, sums[2] / sums[0] - mean * mean))
    return (score << TABLE_SHIFT) + mean + plan.caution * deviation >= score_of(leaders[0])
