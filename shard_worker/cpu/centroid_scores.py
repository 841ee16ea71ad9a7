"""MaxSim of one document on centroid scores alone, and the tokens behind those maxima."""

from typing import Any

import numpy as np

from latefleet.simd.target import inner
from latefleet.simd.vectors import (
    LANES,
    address_of,
    lanes_at_least,
    load,
    maximum,
    prefetch,
    read,
    splat,
    store,
    subtract_saturating,
    total,
    where_at_least,
)
from shard_worker.cpu.scratch import RUN, Probe, Pruning
from shard_worker.cpu.tables import CODES, LENGTH, Pointers, code_at

_NEAR_MAXIMUM = 2  # in units of the probe's table, each a score of about 0.004


@inner
def centroid_score(
    document: Pointers,
    upcoming: int,
    code_bytes: int,
    probed: Probe,
    work: Pruning,
    count: int,
    threshold: int,
    cancelled: np.ndarray,
) -> int:
    """The score, in units of the probe's table. Also prefetches the codes at `upcoming`."""
    score, blocks = 0, -(-count // LANES)
    stride = _peaks_stride(document, blocks, work)
    for block in range(blocks):
        if cancelled[0]:
            return 0
        table, table_rows = address_of(probed.table[block]), address_of(probed.table_rows[block])
        peaks = address_of(work.peaks) + block * stride
        if code_bytes == 2:  # as a constant, so that the loop does not branch
            best = _maxima(document, upcoming, 2, table, table_rows, peaks)
        else:
            best = _maxima(document, upcoming, 4, table, table_rows, peaks)
        store(address_of(work.maxima[block]), best)
        score += total(where_at_least(best, splat(threshold, np.uint8), best, splat(0, np.uint8)))
    return score


@inner
def _peaks_stride(document: Pointers, blocks: int, work: Pruning) -> int:
    """Bytes from one block's peaks to the next's; 0 if there is no room to keep them all."""
    runs = document[LENGTH] // RUN + 1
    return runs * LANES if blocks * runs <= len(work.peaks) else 0


@inner
def _maxima(
    document: Pointers, upcoming: int, code_bytes: int, table: int, table_rows: int, peaks: int
) -> Any:
    """Each lane's best centroid score. Writes the best of each run of tokens to `peaks`."""
    codes, length = document[CODES], document[LENGTH]
    best = splat(0, np.uint8)
    for run in range(length // RUN):
        prefetch(upcoming + run * RUN * code_bytes)
        peak = splat(0, np.uint8)
        for token in range(RUN):
            peak = maximum(
                peak, _scores_of_token(table, table_rows, codes, run * RUN + token, code_bytes)
            )
        store(peaks + run * LANES, peak)
        best = maximum(best, peak)
    peak = splat(0, np.uint8)
    for token in range(length - length % RUN, length):
        peak = maximum(peak, _scores_of_token(table, table_rows, codes, token, code_bytes))
    store(peaks + length // RUN * LANES, peak)
    return maximum(best, peak)


@inner
def pick_tokens(
    document: Pointers,
    code_bytes: int,
    probed: Probe,
    work: Pruning,
    count: int,
    tokens: np.ndarray,
    cancelled: np.ndarray,
) -> int:
    """After centroid_score: lists the tokens whose centroid is near some lane's maximum."""
    codes, length = document[CODES], document[LENGTH]
    picked, blocks = 0, -(-count // LANES)
    stride = _peaks_stride(document, blocks, work)
    for block in range(blocks):
        if cancelled[0]:
            break
        table, table_rows = address_of(probed.table[block]), address_of(probed.table_rows[block])
        peaks, earlier = address_of(work.peaks) + block * stride, picked
        if not stride:
            _maxima(document, codes, code_bytes, table, table_rows, peaks)
        live = (1 << min(LANES, count - block * LANES)) - 1
        best = load(address_of(work.maxima[block]), np.uint8)
        least = subtract_saturating(best, splat(_NEAR_MAXIMUM, np.uint8))
        runs = 0
        for run in range(-(-length // RUN)):
            work.runs[np.uint64(runs)] = run
            runs += (lanes_at_least(load(peaks + run * LANES, np.uint8), least) & live) != 0
        for run in work.runs[:runs]:
            for token in range(run * RUN, min((run + 1) * RUN, length)):
                tokens[np.uint64(picked)] = token
                row = _scores_of_token(table, table_rows, codes, token, code_bytes)
                picked += (lanes_at_least(row, least) & live) != 0
        if blocks > 1:
            picked = _drop_repeats(tokens, earlier, picked, work.listed)
    for at in range(picked if blocks > 1 else 0):
        work.listed[tokens[at]] = False
    return picked


@inner
def _drop_repeats(tokens: np.ndarray, start: int, stop: int, listed: np.ndarray) -> int:
    """Keeps those of tokens[start:stop] that no earlier block listed. Returns their new end."""
    end = start
    for at in range(start, stop):
        token = tokens[end] = tokens[at]
        end += not listed[token]
        listed[token] = True
    return end


@inner
def _scores_of_token(table: int, table_rows: int, codes: int, token: int, code_bytes: int) -> Any:
    row = read(table_rows + 4 * code_at(codes, token, code_bytes), np.int32)
    return load(table + row * LANES, np.uint8)
