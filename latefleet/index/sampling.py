"""Chooses the vectors that train a codebook."""

import numpy as np


def spread_sample(total: int, size: int, seed: int, start: int, stop: int) -> np.ndarray:
    """Of `size` rows drawn from `total`, the ones from `start` to `stop`, in order.

    One row is drawn from each of `size` equal stretches. A draw depends only on the seed and its
    stretch, so workers find their own parts of one sample however the rows are divided among them.
    """
    size = min(size, total)
    first = start * size // total
    last = min(size, stop * size // total + 1)
    whole, remainder = divmod(total, size)
    stretches = np.arange(first, last + 1, dtype=np.int64)
    bounds = stretches * whole + stretches * remainder // size
    draws = np.random.PCG64(seed).advance(first).random_raw(last - first)
    rows = bounds[:-1] + (draws % np.diff(bounds).astype(np.uint64)).astype(np.int64)
    return rows[(start <= rows) & (rows < stop)]
