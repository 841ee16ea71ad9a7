# mypy: disable-error-code="call-arg, var-annotated"
"""Self-attention in float32, for one head and one tile of packed tokens."""

from typing import Any

import numpy as np

from latefleet.encoder.cpu.functions import divide, exp2, floats, larger, row_at
from latefleet.encoder.cpu.products import CHANNELS, ROW, product_over_features, product_over_tokens
from latefleet.simd.target import inner
from latefleet.simd.vectors import LANES, address_of, load, splat, store, where_at_least

_LANE_NUMBERS = np.arange(LANES, dtype=np.int32)


def scratch_rows(max_tokens: int) -> int:
    """Rows for zeros, sums, and a window's scores, which may overrun by CHANNELS at each end."""
    return 4 * CHANNELS + max_tokens


@inner
def _exponentiate(first: int, stop: int) -> Any:
    """Softmax in base 2, in place and unnormalised. Returns the normalising factor."""
    highest = row_at(first)
    for at in range(first, stop, ROW):
        highest = larger(highest, row_at(at))
    total = floats(0.0)
    for at in range(first, stop, ROW):
        weight = exp2(row_at(at) - highest)
        total = total + weight
        store(at, weight)
    return divide(floats(1.0), total)


@inner
def attend(step: Any, tile: int, first: int, spans: np.ndarray, scratch: int) -> None:
    """Runs the head whose features start at `first`. The source has queries, keys, then values.

    `spans` is [tokens, 3]: where each token's window starts, stops being attended to, and ends.
    """
    head, tile_bytes = step.stride, step.source_rows * ROW
    queries = step.source + tile * tile_bytes + first * ROW
    keys = step.source + (step.outputs + first) * ROW
    values = keys + step.outputs * ROW
    target = step.target + (tile * step.target_rows + first) * ROW
    zeros, sums = scratch, scratch + CHANNELS * ROW
    for row in range(CHANNELS):
        store(zeros + row * ROW, floats(0.0))

    token = tile * LANES
    while token < min((tile + 1) * LANES, len(spans)):
        start, stop = spans[token, 0], spans[token, 1]
        aligned = start - start % CHANNELS
        scores = sums + (CHANNELS - aligned) * ROW  # a key's row is at scores + key * ROW
        for key in range(aligned, stop, CHANNELS):
            block = keys + key // LANES * tile_bytes + key % LANES * 4
            product_over_features(queries, block, head, zeros, scores + key * ROW)
        factor = _exponentiate(scores + start * ROW, scores + stop * ROW)

        for feature in range(0, head, CHANNELS):
            key, so_far = start, zeros
            while key < stop:
                count = min(stop - key, LANES - key % LANES)
                block = values + key // LANES * tile_bytes + feature * ROW + key % LANES * 4
                product_over_tokens(scores + key * ROW, block, count, so_far, sums)
                key, so_far = key + count, sums
            # Earlier lanes belong to earlier windows. Later windows overwrite theirs in turn.
            lanes, own = load(address_of(_LANE_NUMBERS), np.int32), splat(token % LANES, np.int32)
            for row in range(CHANNELS):
                at = target + (feature + row) * ROW
                store(at, where_at_least(lanes, own, row_at(sums + row * ROW) * factor, row_at(at)))
        token = spans[token, 2]
