# mypy: disable-error-code="call-arg, var-annotated"
"""Self-attention in float32, for one head and one tile of packed tokens."""

from typing import Any

import numpy as np

from latefleet.encoder.cpu.functions import divide, exp2, floats, larger, row_at
from latefleet.encoder.cpu.products import CHANNELS, ROW, product_over_features, product_over_tokens
from latefleet.simd.target import inner
from latefleet.simd.vectors import LANES, address_of, load, maximum, splat, store, where_at_least

_LANE_NUMBERS = np.arange(LANES, dtype=np.int32)
_HIDDEN = -1e30  # the score of a key that is out of reach


def scratch_rows(max_tokens: int) -> int:
    """Rows for zeros, sums, and a window's scores, which may overrun by CHANNELS at each end."""
    return 4 * CHANNELS + max_tokens


@inner
def _exponentiate(first: int, stop: int) -> Any:
    """Softmax in base 2, in place and unnormalised. Returns the normalising factor."""
    highest = floats(_HIDDEN)
    for at in range(first, stop, ROW):
        highest = larger(highest, row_at(at))
    total = zero = floats(0.0)
    for at in range(first, stop, ROW):
        # Exactly zero, since which hidden keys are visited depends on the token's place in a tile.
        weight = where_at_least(floats(_HIDDEN), row_at(at), zero, exp2(row_at(at) - highest))
        total = total + weight
        store(at, weight)
    return divide(floats(1.0), larger(total, floats(0.5)))  # the total is 0 if no key is in reach


@inner
def _hide_distant(scores: int, start: int, stop: int, tokens: Any, reach: int) -> None:
    for key in range(start, stop):
        distance = maximum(tokens - splat(key, np.int32), splat(key, np.int32) - tokens)
        at = scores + key * ROW
        store(at, where_at_least(splat(reach, np.int32), distance, row_at(at), floats(_HIDDEN)))


@inner
def attend(
    step: Any, base: int, tile_bytes: int, tile: int, first: int, spans: np.ndarray, scratch: int
) -> None:
    """Runs the head whose features start at `first`. The source has queries, keys, then values.

    `spans` is [tokens, 3]: where each token's window starts, stops being attended to, and ends.
    """
    head, lanes = step.stride, load(address_of(_LANE_NUMBERS), np.int32)
    queries = base + step.source + tile * tile_bytes + first * ROW
    keys = base + step.source + (step.outputs + first) * ROW
    values = keys + step.outputs * ROW
    target = base + step.target + tile * tile_bytes + first * ROW
    zeros, sums = scratch, scratch + CHANNELS * ROW
    for row in range(CHANNELS):
        store(zeros + row * ROW, floats(0.0))

    token = tile * LANES
    while token < min((tile + 1) * LANES, len(spans)):
        start = max(spans[token, 0], token - step.reach)
        stop = min(spans[token, 1], (tile + 1) * LANES + step.reach)
        aligned = start - start % CHANNELS
        scores = sums + (CHANNELS - aligned) * ROW  # a key's row is at scores + key * ROW
        for key in range(aligned, stop, CHANNELS):
            block = keys + key // LANES * tile_bytes + key % LANES * 4
            product_over_features(queries, block, head, zeros, scores + key * ROW)
        if spans[token, 2] - spans[token, 0] > step.reach:
            _hide_distant(scores, start, stop, lanes + splat(tile * LANES, np.int32), step.reach)
        factor = _exponentiate(scores + start * ROW, scores + stop * ROW)

        for feature in range(0, head, CHANNELS):
            key, so_far = start, zeros
            while key < stop:
                count = min(stop - key, LANES - key % LANES)
                block = values + key // LANES * tile_bytes + feature * ROW + key % LANES * 4
                product_over_tokens(scores + key * ROW, block, count, so_far, sums)
                key, so_far = key + count, sums
            # Earlier lanes belong to earlier windows. Later windows overwrite theirs in turn.
            own = splat(token % LANES, np.int32)
            for row in range(CHANNELS):
                at = target + (feature + row) * ROW
                mixed = row_at(so_far + row * ROW) * factor
                store(at, where_at_least(lanes, own, mixed, row_at(at)))
        token = spans[token, 2]
