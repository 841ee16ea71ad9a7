"""Seeded synthetic corpora, stitched from real token vectors so that they keep real clusters.

A document is a run of spans from one real document and its neighbours. All its vectors drift one
way, and each also gets noise of its own, so that copies of a span are not near-duplicates.
"""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numba
import numpy as np

from latefleet.corpus.vectors import VectorsFolder
from latefleet.simd.rotation import to_float32

MEAN_LENGTH = 780
_LENGTH_SIGMA = 0.8  # of the logarithm: the median is about 570, the 99th percentile 3,600
_LENGTH_RANGE = (16, 16_384)
_SPAN_RANGE = (16, 96)
_TOPIC_DOCUMENTS = 8
_DRIFT, _NOISE = 0.25, 0.41  # lengths that leave a cosine of 0.9 with the source
_NOISE_POOL = 2**20  # a vector's noise is any window of this many numbers
_BLOCK = 2**15


@dataclass(frozen=True)
class Stitched:
    """Like a float32 array [vectors, dim], whose rows are made when they are sliced."""

    real: np.ndarray
    pool: np.ndarray
    recipe: np.ndarray  # int32 [vectors, 3]: a real row, and where its drift and noise start
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.recipe), self.real.shape[1]

    def __getitem__(self, rows: slice) -> np.ndarray:
        vectors = to_float32(self.real.take(self.recipe[rows, 0], 0))
        _disturb(vectors, self.pool, self.recipe[rows])
        return vectors


def stitch(source: Path, lengths: np.ndarray, random: np.random.Generator) -> Stitched:
    """The vectors of documents with these lengths. `source` is a vectors folder."""
    real, topics, pool = _ingredients(source)
    chosen = topics[random.integers(len(topics), size=len(lengths))]
    recipe = _recipe(real.offsets, chosen, lengths, random.integers(2**32))
    return Stitched(np.asarray(real.vectors), pool, recipe)


def long_lengths(random: np.random.Generator, documents: int) -> np.ndarray:
    lengths = random.lognormal(0, _LENGTH_SIGMA, documents)
    return np.rint(lengths * MEAN_LENGTH / lengths.mean()).clip(*_LENGTH_RANGE).astype(np.int64)


def generate(source: VectorsFolder, folder: Path, vectors: int, seed: int = 0) -> None:
    """Write a vectors folder of about `vectors` float16 rows."""
    import torch  # NumPy converts to float16 ten times slower

    random = np.random.default_rng([seed, vectors])
    lengths = long_lengths(random, max(1, round(vectors / MEAN_LENGTH)))
    folder.mkdir(parents=True)
    np.save(folder / "lengths.npy", lengths)
    header = {"descr": "<f2", "fortran_order": False, "shape": (int(lengths.sum()), source.dim)}
    with (folder / "vectors.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for some in np.split(lengths, range(1024, len(lengths), 1024)):
            rows = stitch(Path(str(source.path)), some, random)
            for start in range(0, rows.shape[0], _BLOCK):
                file.write(torch.from_numpy(rows[start : start + _BLOCK]).half().numpy().data)


@lru_cache(maxsize=1)
def _ingredients(source: Path) -> tuple[VectorsFolder, np.ndarray, np.ndarray]:
    """The real vectors; each document with those whose mean vectors are nearest; and the noise."""
    real = VectorsFolder.open(source)
    documents = np.split(np.asarray(real.vectors), real.offsets[1:-1])
    means = np.stack([to_float32(rows).mean(0) for rows in documents])
    means -= means.mean(0)
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    topics = np.stack([np.argsort(-(means @ mean))[:_TOPIC_DOCUMENTS] for mean in means])
    pool = np.random.default_rng(0).standard_normal(_NOISE_POOL + real.dim, np.float32)
    return real, topics, pool / np.float32(real.dim**0.5)


@numba.njit(nogil=True)
def _recipe(offsets: np.ndarray, topics: np.ndarray, lengths: np.ndarray, seed: int) -> np.ndarray:
    np.random.seed(seed)
    recipe, at = np.empty((lengths.sum(), 3), np.int32), 0
    for topic, length in zip(topics, lengths):  # noqa: B905 (numba's zip has no `strict`)
        drift, row, stop = np.random.randint(_NOISE_POOL), 0, 0
        for _ in range(length):
            if row == stop:
                origin = topic[int(len(topic) * np.random.random() ** 2)]  # the nearest most often
                first, last = offsets[origin], offsets[origin + 1]
                span = min(np.random.randint(_SPAN_RANGE[0], _SPAN_RANGE[1] + 1), last - first)
                row = np.random.randint(first, last - span + 1)
                stop = row + span
            recipe[at, 0], recipe[at, 1], recipe[at, 2] = row, drift, np.random.randint(_NOISE_POOL)
            row, at = row + 1, at + 1
    return recipe


@numba.njit(nogil=True, fastmath=True)
def _disturb(vectors: np.ndarray, pool: np.ndarray, recipe: np.ndarray) -> None:
    for at in range(len(vectors)):
        vector, drift, noise = vectors[at], pool[recipe[at, 1] :], pool[recipe[at, 2] :]
        squares = np.float32(0)
        for d in range(len(vector)):
            vector[d] += np.float32(_DRIFT) * drift[d] + np.float32(_NOISE) * noise[d]
            squares += vector[d] * vector[d]
        scale = np.float32(1) / np.sqrt(squares)
        for d in range(len(vector)):
            vector[d] *= scale
