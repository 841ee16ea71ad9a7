"""Exhaustive MaxSim over uncompressed vectors, sharing no code with the engines it judges.

Every document is scored in bfloat16, where the processor has it. All those within a margin of the
cut are then ranked in float32, and the margin is checked against the errors seen.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numba
import numpy as np
import torch

from latefleet.corpus.vectors import VectorsFolder

_MARGIN_PER_QUERY_VECTOR = 0.006
_TASK_VECTORS = 2**15
_BLOCK_VECTORS = 1024  # one shape for every product, so that oneDNN compiles one kernel
_BLOCK_QUERIES = 32


def exhaustive_top(
    corpus: VectorsFolder, queries: np.ndarray, depth: int
) -> tuple[np.ndarray, np.ndarray]:
    """The positions and scores, each [queries, depth], of the best for queries [n, tokens, dim]."""
    depth = min(depth, corpus.documents)
    margin = _MARGIN_PER_QUERY_VECTOR * queries.shape[1]
    marks = np.searchsorted(corpus.offsets, np.arange(0, corpus.offsets[-1], _TASK_VECTORS))
    tasks = list(pairwise(np.union1d(marks, [corpus.documents])))
    cores = len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        rough = np.concatenate(list(pool.map(lambda task: _rough(corpus, queries, *task), tasks)))
        shortlist = rough >= np.partition(rough, -depth, axis=0)[-depth] - margin
        exact = np.concatenate(
            list(pool.map(lambda task: _exact(corpus, queries, shortlist, *task), tasks))
        )
    error = np.abs(exact - rough)[shortlist].max()
    assert error < margin / 2, f"rough scores are off by {error}, too much for the margin"
    positions = np.argsort(-exact.T, axis=1, kind="stable")[:, :depth]
    return positions, np.take_along_axis(exact.T, positions, axis=1)


def _rough(corpus: VectorsFolder, queries: np.ndarray, start: int, stop: int) -> np.ndarray:
    """[documents, queries]"""
    fast = torch.cpu.get_capabilities().get("avx512_bf16")
    real, bits = (torch.bfloat16, torch.int16) if fast else (torch.float32, torch.int32)
    offsets = corpus.offsets[start : stop + 1]
    owners = np.repeat(np.arange(stop - start), np.diff(offsets))
    vectors = torch.zeros(len(owners) + -len(owners) % _BLOCK_VECTORS, corpus.dim, dtype=real)
    vectors[: len(owners)] = torch.from_numpy(np.array(corpus.vectors[offsets[0] : offsets[-1]]))
    scores = []
    for group in torch.from_numpy(queries).split(_BLOCK_QUERIES):
        columns = group.flatten(0, 1).T.to(real).contiguous()
        products = torch.empty(_BLOCK_VECTORS, columns.shape[1], dtype=real)
        best = torch.full((stop - start, columns.shape[1]), -2.0, dtype=real)
        product_bits, best_bits = products.view(bits).numpy(), best.view(bits).numpy()
        for row in range(0, len(owners), _BLOCK_VECTORS):
            torch.mm(vectors[row : row + _BLOCK_VECTORS], columns, out=products)
            _keep_best(product_bits, owners[row : row + _BLOCK_VECTORS], best_bits)
        scores.append(best.float().unflatten(1, group.shape[:2]).sum(2))
    return torch.cat(scores, dim=1).numpy()


@numba.njit(nogil=True)
def _keep_best(products: np.ndarray, owners: np.ndarray, best: np.ndarray) -> None:
    """A maximum of floats by their bits: these order as integers, in reverse when both negative."""
    for row, owner in enumerate(owners):
        new, old = products[row], best[owner]
        for column in range(len(new)):
            low, high = min(new[column], old[column]), max(new[column], old[column])
            old[column] = high if high >= 0 else low


def _exact(
    corpus: VectorsFolder, queries: np.ndarray, shortlist: np.ndarray, start: int, stop: int
) -> np.ndarray:
    """[documents, queries], and minus infinity off the shortlist."""
    scores = np.full((stop - start, len(queries)), -np.inf, np.float32)
    for position in start + np.flatnonzero(shortlist[start:stop].any(axis=1)):
        rows = np.array(corpus.vectors[corpus.offsets[position] : corpus.offsets[position + 1]])
        document = torch.from_numpy(rows).float()
        chosen = np.flatnonzero(shortlist[position])
        products = document @ torch.from_numpy(queries[chosen]).flatten(0, 1).T
        best = products.amax(0).unflatten(0, (len(chosen), -1))
        scores[position - start, chosen] = best.sum(1).numpy()
    return scores
