"""Lets query vectors have any norm, though shards square them in float32."""

from math import frexp

import numpy as np

_SMALLEST, _LARGEST = 1e-8, 1e12  # sums of squares that are passed on as they are


def bring_into_range(query: np.ndarray) -> tuple[np.ndarray, float]:
    """A query to search instead, and the factor that restores its scores.

    The factor is a power of two, so that neither step rounds.
    """
    if _SMALLEST < float(np.vdot(query, query)) < _LARGEST:
        return query, 1.0
    _, exponent = frexp(np.abs(query).max())
    return np.ldexp(query, -exponent), 2.0**exponent
