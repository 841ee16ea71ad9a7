"""The stages for one batch. Only its shape fixes the launches, so no stage waits for the GPU."""

from enum import Enum
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from latefleet.api.traces import COLUMN, empty_traces
from shard_worker.cascade import RESCORE, cascade
from shard_worker.cuda.depths import Depths
from shard_worker.cuda.device import Device
from shard_worker.cuda.kernels.gather import rough_scores
from shard_worker.cuda.kernels.probe import RUN, Tally, open_cells, score_centroids
from shard_worker.cuda.kernels.prune import centroid_max_sim
from shard_worker.cuda.kernels.queries import LANES, prepare
from shard_worker.cuda.kernels.ranking import Ranked, keep_best, thin
from shard_worker.cuda.kernels.rescore import max_sim
from shard_worker.cuda.kernels.select import Selected, select, select_all
from shard_worker.cuda.tables import Tables

_KEPT_TABLES = 2  # the prune computes a longer query's other tables again
_SHORTEST_MS = 1e-6  # a time of 0 marks a stage that did not run


class Scored(Enum):
    """Which documents a search scores."""

    SELECTED = "those that the cascade selects"
    ALL = "all that are allowed"
    GIVEN = "those that the caller chose"


class Shape(NamedTuple):
    """All that the launches depend on, besides the size of the batch."""

    scored: Scored
    blocks: int
    room: int  # for each query vector's cells and one more, or for the given documents

    @property
    def exhaustive(self) -> bool:
        return self.scored is Scored.ALL

    @property
    def shortlist(self) -> bool:
        return False

    def query_bytes(self, tables: Tables) -> int:
        """About the most working memory that each query of a batch takes."""
        (ncentroids, padded), documents = tables.centroids.shape, len(tables.lengths)
        size = self.blocks * LANES * padded * 8
        if self.scored is Scored.GIVEN:
            return size + self.room * 8
        size += documents * 16  # the keys, and their thinned copy
        if self.scored is Scored.ALL:
            return size
        size += (ncentroids + 256) * (min(self.blocks, _KEPT_TABLES + 1) * (2 * LANES + 2) + 1)
        size += LANES * (self.room * (32 + 8 * self.blocks) + 2 * min(self.room * RUN, ncentroids))
        return size + documents * 8  # the gather's marks


class CudaSearch:
    """Making one launches all its stages."""

    def __init__(
        self,
        tables: Tables,
        device: Device,
        marks: torch.Tensor,
        shape: Shape,
        vectors: torch.Tensor,
        depths: torch.Tensor,
        given: torch.Tensor | None = None,
    ) -> None:
        """`vectors` is float32 [batch * blocks * LANES, dim], and `given` is keys [batch, room].

        `depths` is int64 [fields, batch], or one wider if that aligns its rows to 16 bytes.
        """
        self._events = [(0, device.mark())]
        self.tables, self._device, self._marks, self.shape = tables, device, marks, shape
        self._batch = len(vectors) // (shape.blocks * LANES)
        self.depths = own = Depths(*depths[:, : self._batch].unbind())
        self._queries = prepare(vectors, own.first, own.tokens, shape.blocks, tables.rotation)
        self._counters: dict[str, torch.Tensor] = {}  # [batch] each, by their names in the trace
        if given is None:
            cascade(self, shape)
        else:
            self.ranked = Ranked(given, own.given)
            self.select()  # which takes them all, as their scores are equal
            self.rescore()
            self.end_stage(RESCORE)
        self._out = torch.stack([self.ranked.counts, *self._counters.values()], 1)
        self._columns = [COLUMN[name] for name in self._counters]

    def probe(self) -> None:
        tables, queries, ncells = self.tables, self._queries, self.depths.ncells
        is_open = ncells.new_zeros(
            (self._batch, len(tables.centroids) // 32 + 1), dtype=torch.int32
        )
        tally = Tally(is_open, torch.zeros_like(ncells), torch.zeros_like(ncells))
        self._kept, self._opened, room = [], [], self.shape.room
        for block in range(queries.blocks):
            scores = score_centroids(tables.centroids, queries, block)
            self._opened.append(
                open_cells(scores, queries, block, tables.lists, ncells, room, tally)
            )
            if block < _KEPT_TABLES:
                self._kept.append(scores.table)
            del scores  # before the next block's are made
        self._counters.update(cells_probed=tally.cells, token_hits=tally.entries)

    def gather(self) -> None:
        marks = self._marks[: self._batch]
        self.ranked = rough_scores(self.tables.lists, self._opened, self.depths.mask, marks)
        self._counters["candidate_docs"] = self.ranked.counts

    def prune(self) -> None:
        tables, queries, depths = self.tables, self._queries, self.depths
        ranked = keep_best(thin(self.ranked, depths.examined), depths.examined)
        thresholds = depths.threshold.view(torch.float64)
        for block in range(queries.blocks):
            is_kept = block < _KEPT_TABLES
            table = (
                self._kept[block]
                if is_kept
                else score_centroids(tables.centroids, queries, block).table
            )
            centroid_max_sim(tables, table, queries, block, ranked, thresholds)
            del table
        # A query that a CPU would deepen gets the most estimates that a CPU ever makes.
        is_usual = self._counters["cells_probed"] * LANES >= depths.usual_cells * queries.counts
        ranked = keep_best(ranked, torch.where(is_usual, depths.estimated, depths.max_estimated))
        max_sim(tables, queries, ranked, exact=False)
        self._counters["pruned_docs_kept"] = ranked.counts
        self.ranked = keep_best(ranked, depths.max_ndocs)

    def select(self) -> None:
        self._take(select(self.ranked, self.tables.lengths, self._queries, self.depths))

    def select_all(self) -> None:
        self._take(select_all(self.tables.lengths, self.depths))

    def rescore(self) -> None:
        ranked, k = self.ranked, self.depths.k
        max_sim(self.tables, self._queries, ranked, exact=True)
        self._counters["rescored_docs"] = ranked.counts
        self.ranked = keep_best(thin(ranked, k) if self.shape.exhaustive else ranked, k)

    def end_stage(self, stage: int) -> None:
        self._events.append((stage, self._device.mark()))

    def read(self, count: int, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Waits for the GPU. For the first `count` queries: their keys, their number, and traces.

        Every query's trace has the whole batch's stage times.
        """
        keys = self.ranked.keys[:count, :k].cpu().numpy()
        out, traces = self._out.cpu().numpy()[:count], empty_traces(count)
        traces[:, self._columns] = out[:, 1:]
        for (_, start), (stage, stop) in pairwise(self._events):
            traces[:, stage] = max(self._device.milliseconds(start, stop), _SHORTEST_MS)
        return keys, out[:, 0], traces

    def _take(self, selected: Selected) -> None:
        self.ranked, vectors, is_cut = selected
        self._counters.update(vectors_rescored=vectors, budget_reached=is_cut)
