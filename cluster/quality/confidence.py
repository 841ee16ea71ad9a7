"""How low the recall on other queries may be, given that on a sample."""

from collections.abc import Sequence
from math import ceil, sqrt
from statistics import NormalDist, fmean, pvariance

CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf(CONFIDENCE)


def lower_bound(shares: Sequence[float], k: int) -> float:
    """Wilson's bound on the mean of `shares`, each of `k` hits.

    A hard query loses several hits at once, so hits count only for as many independent trials as
    would give the variance seen.
    """
    mean, variance = fmean(shares), pvariance(shares)
    trials = len(shares) * (min(k, mean * (1 - mean) / variance) if variance else k)
    spread = _Z * sqrt(mean * (1 - mean) / trials + (_Z / (2 * trials)) ** 2)
    return (mean + _Z**2 / (2 * trials) - spread) / (1 + _Z**2 / trials)


def fewest_queries(recall: float, k: int) -> int:
    """With fewer, the bound is under `recall` even if no hit is lost."""
    return ceil(_Z**2 * recall / (1 - recall) / k)
