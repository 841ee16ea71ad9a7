"""Estimates what compression loses, on passages (runs of vectors) from all over the corpus."""

from dataclasses import dataclass

import numpy as np

from latefleet.codec.sampling import spread_sample

PASSAGES, PASSAGE_VECTORS = 512, 64
QUERY_EVERY, QUERY_VECTORS = 8, 16
K = 10
_TIE = 1e-3


@dataclass(frozen=True, slots=True)
class Quality:
    reconstruction_error: float  # the mean squared distance from a unit vector to its stored one
    sampled_recall: float | None  # of the top K; None if there are too few passages to rank


def passage_rows(first: int, size: int, total: int) -> np.ndarray:
    """The sampled passages that start in a block of `size` vectors, as [passages, vectors] rows.

    The block begins at vector `first` of `total`.
    """
    count = min(PASSAGES, -(-total // PASSAGE_VECTORS))
    starts = spread_sample(total, count, 0, first, first + size) - first
    return (starts[:, None] + np.arange(PASSAGE_VECTORS)) % max(1, size)


def measure(given: np.ndarray, stored: np.ndarray) -> Quality:
    """Both are float32 [passages, vectors, dim]. Some passages are held out, to be queries."""
    error = round(float(np.square(given - stored).sum(2).mean()), 4)
    is_query = np.arange(len(given)) % QUERY_EVERY == 0
    if (~is_query).sum() < 2 * K:
        return Quality(error, None)
    queries = given[is_query, :QUERY_VECTORS]
    true, found = (_maxsim(queries, each[~is_query]) for each in (given, stored))
    best = np.take_along_axis(true, np.argsort(-found)[:, :K], 1)
    return Quality(error, round(float((best >= np.sort(true)[:, [-K]] - _TIE).mean()), 3))


def _maxsim(queries: np.ndarray, passages: np.ndarray) -> np.ndarray:
    """[queries, passages]"""
    columns = np.ascontiguousarray(queries.reshape(-1, queries.shape[2]).T)
    best = np.stack([(passage @ columns).max(0) for passage in passages])
    return best.reshape(len(passages), *queries.shape[:2]).sum(2).T
