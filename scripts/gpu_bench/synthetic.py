"""A synthetic shard on a device, with its queries and reference scores."""

from typing import Any, NamedTuple

import numpy as np
import torch

from latefleet.api.settings import SearchSettings
from latefleet.codec.codebook import Codebook, Compressed
from latefleet.simd.dots import ROW_SCALE
from shard_worker import reference
from shard_worker.cuda.backend import CudaBackend
from shard_worker.cuda.device import Device
from shard_worker.cuda.kernels.queries import LANES
from shard_worker.cuda.tables import LOAD_VECTORS, StoredVectors, Tables, make_tables
from shard_worker.plan import Plan, Size, make_plan

DIM, NBITS, K = 128, 2, 10
TOPIC_CELLS = 256
WORKSPACE = 2**31


class Synthetic(NamedTuple):
    codebook: Codebook
    offsets: np.ndarray
    tables: Tables

    def plan(self, **settings: Any) -> Plan:
        size = Size(len(self.offsets) - 1, int(self.offsets[-1]), self.codebook.ncentroids, 1)
        plan = make_plan(SearchSettings(k=K, **settings), size)
        return plan._replace(adaptive=False)  # so that a tiny shard goes through the stages too

    def backend(self, device: Device) -> CudaBackend:
        """Its rows are its ordinals."""
        rows = np.arange(len(self.offsets) - 1, dtype=np.int32)
        return CudaBackend(self.tables, rows, device, WORKSPACE)

    def document(self, ordinal: int) -> Compressed:
        vector_rows = slice(*self.offsets[ordinal : ordinal + 2].tolist())
        return Compressed(*(column[vector_rows].cpu().numpy() for column in self.tables.stored))

    def queries(self, count: int, length: int = LANES) -> list[np.ndarray]:
        """Each is noisy copies of one document's vectors."""
        random, queries = np.random.default_rng(1), []
        for ordinal in random.integers(len(self.offsets) - 1, size=count):
            vectors = random.choice(self.codebook.decompress(self.document(ordinal)), length)
            queries.append(unit(vectors + random.normal(0, 0.5 / DIM**0.5, vectors.shape)))
        return queries

    def error(self, query: np.ndarray, ordinals: list[int], scores: list[float]) -> float:
        """The furthest that these scores are from the reference."""
        expected = [
            reference.rescore(self.codebook, query, stored, np.array([0, len(stored.codes)]))[0]
            for stored in map(self.document, ordinals)
        ]
        return float(np.nan_to_num(np.abs(np.subtract(scores, expected)), nan=np.inf).max())


def unit(vectors: np.ndarray) -> np.ndarray:
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def make_shard(vectors: int, tokens: int, most_centroids: int, device: Device) -> Synthetic:
    """Even documents have exactly `tokens` vectors, and odd ones that many on average."""
    random, where = np.random.default_rng(0), device.where
    torch.manual_seed(0)
    lengths = random.integers(1, 2 * tokens, max(K, vectors // tokens))
    lengths[::2] = tokens
    offsets = np.cumsum([0, *lengths])
    vectors = int(offsets[-1])
    ncentroids = max(1, min(int(16 * vectors**0.5), vectors // 4, most_centroids))
    directions = unit(random.standard_normal((ncentroids, DIM), np.float32))
    centroids = np.rint(directions * ROW_SCALE).astype(np.int8)
    codebook = Codebook(
        centroids=centroids,
        group_centres=centroids[:1],
        group_offsets=np.array([0, ncentroids]),
        rotation=np.linalg.qr(random.standard_normal((DIM, DIM)))[0].astype(np.float32),
        levels=np.linspace(-1.5, 1.5, 2**NBITS, dtype=np.float32),
        weights=np.linspace([0.8, 0.03], [0.95, 0.05], 256, axis=1, dtype=np.float32),
    )
    stored = StoredVectors(
        torch.empty(vectors, dtype=torch.int32, device=where),
        torch.empty((vectors, 2), dtype=torch.uint8, device=where),
        torch.empty((vectors, codebook.residual_bytes), dtype=torch.uint8, device=where),
    )
    ends = torch.tensor(offsets[1:], device=where)
    topics = torch.randint(ncentroids, ends.shape, device=where)
    for start in range(0, vectors, LOAD_VECTORS):
        vector_rows = slice(start, min(start + LOAD_VECTORS, vectors))
        owners = torch.bucketize(
            torch.arange(start, vector_rows.stop, device=where), ends, right=True
        )
        # Half of a document's cells come from its topic, and half from a skewed global draw.
        coin, draw = torch.rand((2, len(owners)), device=where)
        topical = topics[owners] + (draw * TOPIC_CELLS).long()
        common = (draw * draw * ncentroids).long()
        stored.codes[vector_rows] = torch.where(coin < 0.5, topical, common) % ncentroids
        stored.weights[vector_rows].random_(256)
        stored.residuals[vector_rows].random_(256)
    rows = np.arange(len(lengths))
    return Synthetic(codebook, offsets, make_tables(codebook, offsets, rows, stored))
