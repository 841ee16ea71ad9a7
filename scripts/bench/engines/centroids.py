"""Centroids for the peers, and each vector's nearest, which would take them hours on a CPU.

The count, the sample and the rounds of k-means are those that all three peers use by default.
Every vector is compared with every centroid, as they do, but in int8.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from math import log2
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from latefleet.codec.assignment import Assigner
from latefleet.corpus.vectors import VectorsFolder
from latefleet.simd.dots import ROW_SCALE
from latefleet.simd.rotation import to_float32

from . import fingerprints

_ROUNDS, _BATCH = 4, 2**14


def save_centroids(vectors: Path, path: Path) -> None:
    """Writes `centroids`, and the vectors' sorted `fingerprints` with their `codes`."""
    corpus, random = VectorsFolder.open(vectors), np.random.default_rng(0)
    count = 2 ** int(log2(16 * len(corpus.vectors) ** 0.5))
    chosen = random.permutation(corpus.documents) <= 16 * (120 * corpus.documents) ** 0.5
    sample = to_float32(corpus.vectors[np.repeat(chosen, np.diff(corpus.offsets))])
    centroids = random.choice(sample, count, replace=False)
    for _ in range(_ROUNDS):
        members = (_nearest(sample, centroids), np.arange(len(sample)))
        sums = csr_array((np.ones(len(sample), np.float32), members), (count, len(sample))) @ sample
        is_empty = ~sums.any(axis=1)
        sums[is_empty] = random.choice(sample, is_empty.sum())
        centroids = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    keys, firsts = np.unique(fingerprints(corpus.vectors), return_index=True)
    codes = _nearest(corpus.vectors, centroids)[firsts]
    np.savez(path, centroids=centroids, fingerprints=keys, codes=codes)


def _nearest(vectors: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    rows = np.rint(centroids * ROW_SCALE).astype(np.int8)
    nearest = Assigner(rows, rows[:1], np.array([0, len(rows)]))  # one group, which has them all
    batches = np.split(np.asarray(vectors), range(_BATCH, len(vectors), _BATCH))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return np.concatenate(list(pool.map(lambda batch: nearest(to_float32(batch)), batches)))
