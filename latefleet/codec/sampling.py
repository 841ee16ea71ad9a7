"""How many centroids a corpus gets, and which of its vectors train them."""

import numpy as np

MAX_CENTROIDS = 2**22
SAMPLE_PER_CENTROID = 32
SAMPLE_PER_GROUP = 96
ITERATIONS = 8
MOST_PICKS_AT_ONCE = 2**17  # a few seconds of k-means


def centroid_count(total_vectors: int) -> int:
    """16 times the square root, as in ColBERTv2; more past 2**24 vectors, to keep cells small."""
    wanted = 16 * total_vectors**0.5 * max(1, total_vectors / 2**24) ** 0.21
    if 2**16 < wanted < 1.25 * 2**16:  # a few more centroids are not worth wider codes
        wanted = 2**16
    return int(max(1, min(wanted, total_vectors // 4, MAX_CENTROIDS)))


def group_count(centroids: int) -> int:
    return max(1, min(int(centroids**0.5 * 6), centroids // 24))


def sample_size(total_vectors: int) -> int:
    return min(total_vectors, SAMPLE_PER_CENTROID * centroid_count(total_vectors))


def pick_count(size: int, total_vectors: int) -> int:
    """How many vectors are picked from a sample of `size` to train the group centres."""
    return min(size, SAMPLE_PER_GROUP * group_count(min(centroid_count(total_vectors), size)))


def group_rounds(picks: int, device: str) -> int:
    """How many k-means rounds run as separate steps across workers; 0 if one call is quick."""
    return ITERATIONS if picks > MOST_PICKS_AT_ONCE and device == "cpu" else 0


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
