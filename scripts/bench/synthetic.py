"""Seeded synthetic corpora, stitched from real token vectors so that they keep real clusters.

A document is a run of spans from one real document and its neighbours. All its vectors drift one
way, and each also gets noise of its own, so that copies of a span are not near-duplicates.
"""

from pathlib import Path

import numba
import numpy as np
import torch

from latefleet.corpus.vectors import VectorsFolder

MEAN_LENGTH = 780
_LENGTH_SIGMA = 0.8  # of the logarithm: the median is about 570, the 99th percentile 3,600
_LENGTH_RANGE = (16, 16_384)
_SPAN_RANGE = (16, 96)
_TOPIC_DOCUMENTS = 8
_DRIFT, _NOISE = 0.25, 0.41  # lengths that leave a cosine of 0.9 with the source
_NOISE_POOL = 2**20  # a vector's noise is any window of this many numbers


def generate(source: VectorsFolder, folder: Path, vectors: int, seed: int = 0) -> None:
    """Write a vectors folder of about `vectors` float16 rows."""
    random = np.random.default_rng([seed, vectors])
    lengths = _lengths(random, max(1, round(vectors / MEAN_LENGTH)))
    real = torch.from_numpy(np.array(source.vectors)).float().numpy()
    topics = _topics(real, source.offsets)
    pool = random.standard_normal(_NOISE_POOL + source.dim, np.float32) / source.dim**0.5
    folder.mkdir(parents=True)
    np.save(folder / "lengths.npy", lengths)
    header = {"descr": "<f2", "fortran_order": False, "shape": (int(lengths.sum()), source.dim)}
    document = np.empty((lengths.max(), source.dim), np.float32)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # one document is too little work to share
    with (folder / "vectors.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        chosen = random.integers(len(topics), size=len(lengths))
        for length, topic in zip(lengths, chosen, strict=True):
            own_seed = random.integers(2**32)
            _stitch(real, source.offsets, topics[topic], pool, own_seed, document[:length])
            file.write(torch.from_numpy(document[:length]).half().numpy().data)
    torch.set_num_threads(threads)


def _lengths(random: np.random.Generator, documents: int) -> np.ndarray:
    lengths = random.lognormal(0, _LENGTH_SIGMA, documents)
    return np.rint(lengths * MEAN_LENGTH / lengths.mean()).clip(*_LENGTH_RANGE).astype(np.int64)


def _topics(real: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """[documents, _TOPIC_DOCUMENTS]: each document and those whose mean vectors are nearest."""
    means = np.stack([rows.mean(0) for rows in np.split(real, offsets[1:-1])])
    directions = torch.nn.functional.normalize(torch.from_numpy(means - means.mean(0)))
    return (directions @ directions.T).topk(min(_TOPIC_DOCUMENTS, len(means))).indices.numpy()


@numba.njit(fastmath=True)
def _stitch(
    real: np.ndarray,
    offsets: np.ndarray,
    topic: np.ndarray,
    pool: np.ndarray,
    seed: int,
    document: np.ndarray,
) -> None:
    np.random.seed(seed)
    dim = real.shape[1]
    drift = pool[np.random.randint(_NOISE_POOL) :][:dim] * np.float32(_DRIFT)
    row = stop = 0
    for vector in document:
        if row == stop:
            origin = topic[int(len(topic) * np.random.random() ** 2)]  # the nearest most often
            first, last = offsets[origin], offsets[origin + 1]
            span = min(np.random.randint(_SPAN_RANGE[0], _SPAN_RANGE[1] + 1), last - first)
            row = np.random.randint(first, last - span + 1)
            stop = row + span
        source, noise = real[row], pool[np.random.randint(_NOISE_POOL) :]
        squares = np.float32(0)
        for d in range(dim):
            value = source[d] + drift[d] + np.float32(_NOISE) * noise[d]
            vector[d] = value
            squares += value * value
        scale = np.float32(1) / np.sqrt(squares)
        for d in range(dim):
            vector[d] *= scale
        row += 1
