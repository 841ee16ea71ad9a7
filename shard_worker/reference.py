"""The probe, gather, prune and rescore in plain NumPy, for testing the kernels."""

import numpy as np

from latefleet.codec.codebook import Codebook, Compressed
from latefleet.simd.dots import ROW_SCALE


def centroid_scores(codebook: Codebook, query: np.ndarray) -> np.ndarray:
    """float32 [ncentroids, query vectors]"""
    return (codebook.centroids / np.float32(ROW_SCALE)) @ (query @ codebook.rotation).T


def probe(scores: np.ndarray, ncells: int) -> np.ndarray:
    """The cells that are among some query vector's best `ncells`, ascending."""
    return np.unique(np.argsort(-scores, axis=0, kind="stable")[:ncells])


def gather(cells: np.ndarray, codes: np.ndarray, offsets: np.ndarray) -> tuple[int, np.ndarray]:
    """How many entries the cells' lists hold, and the rows among them."""
    hits = np.flatnonzero(np.isin(codes, cells))
    rows = np.searchsorted(offsets, hits, side="right") - 1
    return len(set(zip(codes[hits], rows, strict=True))), np.unique(rows)


def prune(
    scores: np.ndarray, codes: np.ndarray, offsets: np.ndarray, threshold: float = -1.0
) -> np.ndarray:
    """Each document's MaxSim on centroid scores alone; those below `threshold` count as 0."""
    return max_sim(np.where(scores >= threshold, scores, 0)[codes], offsets)


def rescore(
    codebook: Codebook, query: np.ndarray, stored: Compressed, offsets: np.ndarray
) -> np.ndarray:
    """Each document's score: float32 MaxSim over its stored vectors."""
    return max_sim(codebook.decompress(stored) @ query.T, offsets)


def max_sim(similarities: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """[vectors, query vectors] to float32 [documents]. A document with no vectors scores 0."""
    documents = np.split(similarities, offsets[1:-1]) if len(offsets) > 1 else []
    return np.array([d.max(axis=0).sum() if len(d) else 0 for d in documents], np.float32)
