"""Tiny shards of random bytes, on CPU tensors."""

from typing import NamedTuple

import numpy as np
import torch

from latefleet.api.settings import SearchSettings
from latefleet.codec.codebook import Codebook, Compressed
from shard_worker import reference
from shard_worker.cuda.backend import CudaBackend
from shard_worker.cuda.device import Interpreter
from shard_worker.cuda.kernels.queries import LANES, prepare
from shard_worker.cuda.kernels.ranking import Ranked, keys_of
from shard_worker.cuda.tables import StoredVectors, Tables, make_tables
from shard_worker.plan import Size, make_plan

RAGGED = [3, 0, 1, 17, 8, 0, 9, 2, 5, 4, 7, 0]


class RandomShard(NamedTuple):
    codebook: Codebook
    stored: Compressed
    offsets: np.ndarray
    ordinals: np.ndarray  # by row
    tables: Tables

    def queries(self, *lengths):
        random = np.random.default_rng(1)
        return [unit(random, length, self.codebook.dim) for length in lengths]

    def prepared(self, queries):
        tokens, vectors = torch.tensor(list(map(len, queries))), np.concatenate(queries)
        firsts, blocks = tokens.cumsum(0) - tokens, -(-int(tokens.max()) // LANES)
        return prepare(torch.from_numpy(vectors), firsts, tokens, blocks, self.tables.rotation)

    def everything(self, batch=1):
        keys = torch.from_numpy(keys_of(np.arange(len(self.ordinals)))).repeat(batch, 1)
        return Ranked(keys, torch.full((batch,), keys.shape[1]))

    def by_ordinal(self, values):
        return values[np.argsort(self.ordinals)]

    def scores(self, query):
        return self.by_ordinal(reference.rescore(self.codebook, query, self.stored, self.offsets))

    def plan(self, **settings):
        """It runs the cascade, though so small a shard would be scored in full."""
        size = Size(len(self.ordinals), len(self.stored.codes), self.codebook.ncentroids, 1)
        return make_plan(SearchSettings(**settings), size)._replace(adaptive=False)

    def backend(self, device=None, workspace=2**28):
        """Its rows are the ordinals."""
        rows = np.arange(len(self.ordinals))
        return CudaBackend(self.tables, rows, device or Interpreter(), workspace)


def unit(random, *shape):
    vectors = random.standard_normal(shape, np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def random_codebook(dim=32, nbits=2, ncentroids=40, remainders=False):
    random = np.random.default_rng(0)
    centroids = np.rint(unit(random, ncentroids, dim) * 127).astype(np.int8)
    return Codebook(
        centroids=centroids,
        group_centres=centroids[:1],
        group_offsets=np.array([0, ncentroids]),
        rotation=np.linalg.qr(random.standard_normal((dim, dim)))[0].astype(np.float32),
        levels=np.sort(random.standard_normal(2**nbits, np.float32)),
        weights=np.linspace([0.6, 0], [1, 0.4 / dim**0.5], 256, axis=1, dtype=np.float32),
        centroid_remainders=random.integers(-128, 128, centroids.shape, np.int8)
        if remainders
        else None,
    )


def random_shard(lengths=RAGGED, copies=1, **codec):
    """With `copies`, every document appears that many times."""
    random, codebook, vectors = np.random.default_rng(2), random_codebook(**codec), sum(lengths)
    columns = (
        random.integers(codebook.ncentroids, size=vectors, dtype=np.int32),
        random.integers(256, size=(vectors, 2), dtype=np.uint8),
        random.integers(256, size=(vectors, codebook.residual_bytes), dtype=np.uint8),
    )
    stored = Compressed(*(np.concatenate([column] * copies) for column in columns))
    offsets = np.cumsum([0, *lengths * copies])
    ordinals = random.permutation(len(offsets) - 1).astype(np.int32)
    tensors = StoredVectors(*map(torch.from_numpy, stored))
    tables = make_tables(codebook, offsets, np.argsort(ordinals), tensors)
    return RandomShard(codebook, stored, offsets, ordinals, tables)
