"""The stages for one batch. Only its shape fixes the launches, so no stage waits for the GPU."""

from enum import Enum
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from latefleet.api.traces import COLUMN, empty_traces
from shard_worker.cascade import PRUNE, RESCORE, SELECT, cascade
from shard_worker.cuda.depths import Depths
from shard_worker.cuda.device import Device
from shard_worker.cuda.kernels.gather import rough_scores
from shard_worker.cuda.kernels.probe import RUN, Tally, open_cells, score_centroids
from shard_worker.cuda.kernels.prune import estimate
from shard_worker.cuda.kernels.queries import LANES, prepare, rounded
from shard_worker.cuda.kernels.ranking import Ranked, bound, keep_best, thin
from shard_worker.cuda.kernels.rescore import max_sim
from shard_worker.cuda.kernels.select import Selected, select, select_all
from shard_worker.cuda.tables import Tables

_PROMISING_SHARE = 4  # the best 1 in so many of the estimated candidates, by their rough scores
_SHORTEST_MS = 1e-6  # a time of 0 marks a stage that did not run


class Scored(Enum):
    """Which documents a search scores."""

    SELECTED = "those that the cascade selects"
    ESTIMATED = "the best by an estimate of all that are allowed"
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
        size = self.blocks * LANES * padded * 10
        if self.scored is Scored.GIVEN:
            return size + self.room * 8
        size += documents * 16  # the keys, and their thinned copy
        if self.scored is not Scored.SELECTED:
            return size
        size += (ncentroids + 256) * (2 * LANES + 3)
        size += LANES * (self.room * (32 + 8 * self.blocks) + 2 * min(self.room * RUN, ncentroids))
        return size + documents * 8  # the gather's marks


class Output(NamedTuple):
    keys: np.ndarray  # int64 [queries, k], in no order
    counts: np.ndarray  # the keys in use
    is_unsure: np.ndarray  # bool: a deeper round may find better hits
    traces: np.ndarray  # each has the whole batch's stage times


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
        if shape.scored in (Scored.SELECTED, Scored.ALL):
            cascade(self, shape)
        else:
            if given is None:
                self.ranked = select_all(tables.lengths, own).ranked
                self._counters["candidate_docs"] = self.ranked.counts
                self._estimate(torch.zeros_like(own.k))
                self.end_stage(PRUNE)
                self.select()
                self.end_stage(SELECT)
            else:
                self.ranked, self._margins = Ranked(given, own.given), self._queries.norms
                self.select()  # which takes them all, as their scores are equal
            self.rescore()
            self.end_stage(RESCORE)
        self._out = torch.stack([self.ranked.counts, self._is_unsure, *self._counters.values()], 1)
        self._columns = [COLUMN[name] for name in self._counters]

    def probe(self) -> None:
        tables, queries, ncells = self.tables, self._queries, self.depths.ncells
        is_open = ncells.new_zeros(
            (self._batch, len(tables.centroids) // 32 + 1), dtype=torch.int32
        )
        tally = Tally(is_open, torch.zeros_like(ncells), torch.zeros_like(ncells))
        self._opened, room = [], self.shape.room
        for block in range(queries.blocks):
            scores = score_centroids(tables.centroids, queries, block)
            self._opened.append(
                open_cells(scores, queries, block, tables.lists, ncells, room, tally)
            )
            del scores  # before the next block's are made
        self._counters.update(cells_probed=tally.cells, token_hits=tally.entries)

    def gather(self) -> None:
        marks = self._marks[: self._batch]
        self.ranked = rough_scores(self.tables.lists, self._opened, self.depths.mask, marks)
        self._counters["candidate_docs"] = self.ranked.counts

    def prune(self) -> None:
        self.ranked = thin(self.ranked, self.depths.estimated)
        self.ranked = keep_best(self.ranked, self.depths.estimated)
        self._estimate(bound(self.ranked, self.ranked.counts // _PROMISING_SHARE))

    def select(self) -> None:
        self._take(select(self.ranked, self.tables.lengths, self._margins, self.depths))

    def select_all(self) -> None:
        self._take(select_all(self.tables.lengths, self.depths))

    def rescore(self) -> None:
        ranked, k = self.ranked, self.depths.k
        max_sim(self.tables, self._queries, ranked)
        self._counters["rescored_docs"] = ranked.counts
        self.ranked = keep_best(thin(ranked, k) if self.shape.exhaustive else ranked, k)

    def end_stage(self, stage: int) -> None:
        self._events.append((stage, self._device.mark()))

    def read(self, count: int, k: int) -> Output:
        """Waits for the GPU, and reads the results of the first `count` queries."""
        out = torch.cat([self._out[:count], self.ranked.keys[:count, :k]], 1).cpu().numpy()
        width, traces = self._out.shape[1], empty_traces(count)
        traces[:, self._columns] = out[:, 2:width]
        for (_, start), (stage, stop) in pairwise(self._events):
            traces[:, stage] = max(self._device.milliseconds(start, stop), _SHORTEST_MS)
        return Output(out[:, width:], out[:, 0], out[:, 1] > 0, traces)

    def _estimate(self, promising: torch.Tensor) -> None:
        queries, depths = rounded(self._queries), self.depths
        thresholds = depths.threshold.view(torch.float64)
        dropped = estimate(self.tables, queries, self.ranked, thresholds, promising)
        self._counters["pruned_docs_kept"] = self.ranked.counts - dropped
        thinned = thin(self.ranked, depths.max_ndocs)
        self.ranked, self._margins = keep_best(thinned, depths.max_ndocs), queries.margins

    def _take(self, selected: Selected) -> None:
        self.ranked, vectors, is_cut, self._is_unsure = selected
        self._counters.update(vectors_rescored=vectors, budget_reached=is_cut)
