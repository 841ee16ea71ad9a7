"""The stages for one batch. The plan fixes all tensor shapes, so no stage waits for the GPU."""

from bisect import bisect_left
from itertools import pairwise

import numpy as np
import torch

from latefleet.api.traces import COLUMN, LATENCY, empty_traces
from shard_worker.cascade import TopDocs
from shard_worker.cuda.device import Device
from shard_worker.cuda.gather import rough_scores
from shard_worker.cuda.probe import RUN, OpenedCells, open_cells, score_centroids
from shard_worker.cuda.prune import centroid_max_sim, table_threshold
from shard_worker.cuda.queries import LANES, prepare
from shard_worker.cuda.rescore import max_sim
from shard_worker.cuda.select import keep_best, select
from shard_worker.cuda.tables import Tables
from shard_worker.plan import Plan, after_probe

_KEPT_TABLES = 2  # the prune computes a longer query's other tables again
_SHORTEST_MS = 1e-6  # a time of 0 marks a stage that did not run


def prune_depths(plan: Plan) -> tuple[int, int]:
    """How many candidates get a centroid score, and how many of those usually get an estimate."""
    return 2 * plan.max_pruned, (plan.min_pruned + plan.max_pruned) // 2


def _usual_cells(plan: Plan) -> int:
    """The fewest cells that LANES vectors can open without `after_probe` deepening the plan."""
    counts, usual = range(LANES * plan.ncells), (plan.caution, plan.max_ndocs)
    return bisect_left(counts, True, key=lambda cells: after_probe(plan, cells, LANES) == usual)


def query_bytes(tables: Tables, blocks: int, plan: Plan) -> int:
    """About the most working memory that each query of a batch takes."""
    (ncentroids, padded), documents = tables.centroids.shape, len(tables.lengths)
    size = blocks * LANES * padded * 40 + documents * 56  # the query's copies, and ranking
    if plan.exhaustive:
        return size
    size += (ncentroids + 256) * (min(blocks, _KEPT_TABLES + 1) * (2 * LANES + 2) + 16)
    size += LANES * (plan.ncells * (48 + 12 * blocks) + 4 * min(plan.ncells * RUN, ncentroids))
    return size + documents * LANES * 4


class CudaSearch:
    def __init__(
        self,
        tables: Tables,
        device: Device,
        plan: Plan,
        rotated: torch.Tensor,
        allowed: torch.Tensor | None,
    ) -> None:
        """`rotated` is float64 [batch, lanes, padded]; `allowed` is a bool mask by ordinal."""
        self._marks = [(0, device.mark())]
        self._tables, self._device, self._plan = tables, device, plan
        self._queries = prepare(rotated)
        self._batch = len(rotated)
        self._counters: dict[str, torch.Tensor] = {}  # [batch] each, by their names in the trace
        ordinals = torch.arange(len(tables.lengths), dtype=torch.int32, device=rotated.device)
        self._allowed = ordinals if allowed is None else ordinals.masked_fill(~allowed, -1)

    def probe(self) -> None:
        centroids, ncells = self._tables.centroids, self._plan.ncells
        self._kept: list[torch.Tensor] = []
        self._opened: list[OpenedCells] = []
        self._is_open = centroids.new_zeros((self._batch, len(centroids) + 1), dtype=torch.bool)
        for block in self._queries.blocks:
            scores = score_centroids(centroids, block)
            self._opened.append(open_cells(scores, block, len(centroids), ncells))
            self._is_open.scatter_(1, self._opened[-1].cells.flatten(1), True)
            if len(self._kept) < _KEPT_TABLES:
                self._kept.append(scores.table)
            del scores  # before the next block's are made
        self._counters["cells_probed"] = self._is_open[:, :-1].sum(1)

    def gather(self) -> None:
        lists, documents = self._tables.lists, len(self._allowed)
        self._rough = rough_scores(lists, self._opened[0], documents)
        for opened in self._opened[1:]:
            self._rough += rough_scores(lists, opened, documents)
        self._candidates = self._allowed.expand_as(self._rough).masked_fill(self._rough == 0, -1)
        self._counters["token_hits"] = (self._is_open * lists.offsets.diff()).sum(1)
        self._counters["candidate_docs"] = (self._candidates >= 0).sum(1)

    def prune(self) -> None:
        tables, queries, plan = self._tables, self._queries, self._plan
        examined, estimated = prune_depths(plan)
        ordinals = keep_best(self._candidates, self._rough, examined, in_order=False).ordinals
        least = table_threshold(plan.threshold, queries.norms)
        scores = torch.zeros_like(ordinals)
        for at, block in enumerate(queries.blocks):
            is_kept = at < len(self._kept)
            table = self._kept[at] if is_kept else score_centroids(tables.centroids, block).table
            scores += centroid_max_sim(tables, table, ordinals, least)
            del table
        if plan.threshold > -1:
            ordinals = ordinals.masked_fill(scores == 0, -1)
        # A query that a CPU would deepen gets the most estimates that a CPU ever makes. For the
        # others those slots are empty, which costs next to nothing and keeps the shapes fixed.
        ordinals = keep_best(ordinals, scores, plan.max_pruned).ordinals
        cells = self._counters["cells_probed"][:, None]
        ordinals[:, estimated:].masked_fill_(
            cells * LANES >= _usual_cells(plan) * queries.counts, -1
        )
        estimates = max_sim(tables, queries, ordinals, exact=False)
        self._survivors = keep_best(ordinals, estimates, plan.max_ndocs)
        self._counters["pruned_docs_kept"] = (ordinals >= 0).sum(1)

    def select(self) -> None:
        selected = select(self._survivors, self._tables.lengths, self._queries, self._plan)
        self._selected = selected.ordinals
        self._counters["vectors_rescored"] = selected.vectors
        self._counters["budget_reached"] = selected.budget_reached

    def select_all(self) -> None:
        self._selected = self._allowed.expand(self._batch, -1)
        vectors = (self._tables.lengths * (self._allowed >= 0)).sum()
        self._counters["vectors_rescored"] = vectors.expand(self._batch)

    def rescore(self) -> None:
        scores = max_sim(self._tables, self._queries, self._selected, exact=True)
        best = keep_best(self._selected, scores, self._plan.k)
        self._counters["rescored_docs"] = (self._selected >= 0).sum(1)
        # float64 holds all of them exactly, so that one copy brings everything back.
        counters = [counter[:, None] for counter in self._counters.values()]
        self._out = torch.cat([columns.double() for columns in (*counters, *best)], 1)

    def end_stage(self, stage: int) -> None:
        self._marks.append((stage, self._device.mark()))

    def top_docs(self) -> TopDocs:
        """The only wait for the GPU. Every query's trace has the whole batch's stage times."""
        out, width = self._out.cpu().numpy(), len(self._counters)
        traces = empty_traces(self._batch)
        traces[:, [COLUMN[name] for name in self._counters]] = out[:, :width]
        for (_, start), (stage, stop) in pairwise(self._marks):
            traces[:, stage] = max(self._device.milliseconds(start, stop), _SHORTEST_MS)
        traces[:, LATENCY] = traces[0, LATENCY + 1 :].sum()
        ordinals, scores = np.hsplit(out[:, width:], 2)
        is_hit = ordinals >= 0
        offsets = np.cumulative_sum(is_hit.sum(1), include_initial=True)
        margins = np.full(self._batch, -1.0)
        return TopDocs(offsets, ordinals[is_hit].astype(np.int64), scores[is_hit], margins, traces)
