"""Runs the cascade on a GPU. Callers that arrive while it is busy share its next batch."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import torch

from latefleet.api.errors import InvalidArgument
from latefleet.api.traces import COLUMN, LATENCY
from latefleet.cuda.graphs import Graphs
from shard_worker.cascade import DeviceLost, TopDocs
from shard_worker.cuda.batcher import Batcher
from shard_worker.cuda.depths import (
    FIRST,
    GIVEN,
    MASK,
    TOKENS,
    USUAL_CELLS,
    Depths,
    K,
    Round,
    depths_of,
    rounds_of,
)
from shard_worker.cuda.device import Device
from shard_worker.cuda.kernels.masks import make_mask
from shard_worker.cuda.kernels.queries import LANES
from shard_worker.cuda.kernels.ranking import EMPTY, keys_of, unpack
from shard_worker.cuda.search import CudaSearch, Scored, Shape
from shard_worker.cuda.tables import Tables
from shard_worker.plan import Plan

MAX_BATCH = 256
# A graph saves kernel launches, which matter only while the GPU has little to do.
_GRAPH_BATCHES, _GRAPH_BLOCKS = (1, 4, 16, 64), (1, 2)
_USUAL_ROOM, _USUAL_K = USUAL_CELLS + 1, 1024
_FEW_VECTORS = 2**17  # scoring these costs no more than estimating and selecting
_MAX_MASKS = 64
_NO_ROUND = Round(0, 0)


class _Request(NamedTuple):
    shape: Shape
    queries: Sequence[np.ndarray]
    depths: np.ndarray
    allowed: np.ndarray | None
    given: Sequence[np.ndarray]  # rows, for each query or for none


class _Answer(NamedTuple):
    found: TopDocs
    is_unsure: np.ndarray

    @classmethod
    def joined(cls, answers: Sequence["_Answer"]) -> "_Answer":
        """Of batches that ran one after another, whose times add up."""
        if len(answers) == 1:
            return answers[0]
        found = TopDocs.joined([each.found for each in answers])
        found.traces[:, LATENCY:] = sum(each.found.traces[0, LATENCY:] for each in answers)
        return cls(found, np.concatenate([each.is_unsure for each in answers]))


class CudaBackend:
    def __init__(
        self, tables: Tables, rows: np.ndarray, device: Device, workspace: int, graphs: bool = True
    ) -> None:
        """`rows` has each ordinal's row in the shard. They are consecutive ones, in any order.

        A batch may use `workspace` bytes, and the CUDA graphs as many more.
        """
        self.tables, self.device, self.workspace = tables, device, workspace
        self._rows, self._first_row = rows, int(rows.min()) if len(rows) else 0
        self._ordinals = np.empty_like(rows)
        self._ordinals[rows - self._first_row] = np.arange(len(rows), dtype=rows.dtype)
        self._graphs: Graphs[CudaSearch] | None = Graphs(device, workspace) if graphs else None
        self._batcher: Batcher[_Request, _Answer] = Batcher()
        self._masks: dict[int, tuple[np.ndarray, torch.Tensor]] = {}  # by the id of the bitset
        most = self._most(Shape(Scored.SELECTED, 1, 1))
        with device.exclusive():
            self._device_rows = torch.tensor(rows, dtype=torch.int32, device=device.where)
            self._marks = tables.starts.new_zeros((most, max(1, len(rows))))

    def search(
        self, queries: Sequence[np.ndarray], plan: Plan, allowed: np.ndarray | None = None
    ) -> TopDocs:
        if plan.exhaustive or (plan.adaptive and self.tables.vectors <= _FEW_VECTORS):
            return self._ask(Scored.ALL, queries, plan, _NO_ROUND, allowed).found

        def ask(own: Sequence[np.ndarray], round_: Round) -> _Answer:
            scored = Scored.SELECTED if round_.ncells else Scored.ESTIMATED
            return self._ask(scored, own, plan, round_, allowed)

        first, *later = rounds_of(plan, len(self._rows), self.tables.vectors)
        found, is_unsure = ask(queries, first)
        [unsure] = is_unsure.nonzero()
        for round_ in later:
            if len(unsure):
                again, is_unsure = ask([queries[at] for at in unsure.tolist()], round_)
                found = found.replaced(unsure, again)
                found.traces[:, LATENCY:] = found.traces[unsure[0], LATENCY:]  # all of them wait
                unsure = unsure[is_unsure]
        return found

    def rescore(
        self, queries: Sequence[np.ndarray], rows: Sequence[np.ndarray], plan: Plan
    ) -> TopDocs:
        """Leaves out the rows that are not here."""
        return self._ask(
            Scored.GIVEN, queries, plan._replace(max_vectors=2**62), _NO_ROUND, None, rows
        ).found

    def warm(self) -> None:
        """Compiles every kernel and captures every graph, so that no request has to."""
        query = np.zeros((1, len(self.tables.rotation)), np.float32)
        for batch, blocks, scored in product(_GRAPH_BATCHES[::-1], _GRAPH_BLOCKS, Scored):
            shape = Shape(scored, blocks, _USUAL_ROOM)
            if (batch, blocks) == (1, 1) or self._bucket(shape, batch):
                depths = np.zeros((len(Depths._fields), batch), np.int64)
                given = np.zeros((batch, shape.room), np.int64) if scored is Scored.GIVEN else None
                with self.device.exclusive():
                    for _ in range(2):  # a shape is captured when it comes again
                        self._run(shape, [query] * batch, depths, given)
        with self.device.exclusive():
            make_mask(np.zeros(1, np.uint64), self._device_rows[:1] * 0, 0)

    def _ask(
        self,
        scored: Scored,
        queries: Sequence[np.ndarray],
        plan: Plan,
        round_: Round,
        allowed: np.ndarray | None,
        given: Sequence[np.ndarray] = (),
    ) -> _Answer:
        blocks = [-(-len(query) // LANES) for query in queries]
        if min(blocks) == max(blocks):
            room = max(_USUAL_ROOM, round_.ncells + 1, *map(len, given))
            shape = Shape(scored, max(1, blocks[0]), room)
            request = _Request(shape, queries, depths_of(plan, round_), allowed, given)
            return self._batcher.call(self._serve, request)
        order, answers = np.argsort(blocks, kind="stable"), []
        for alike in np.split(order, np.flatnonzero(np.diff(np.sort(blocks))) + 1):
            own = [queries[at] for at in alike], [given[at] for at in alike if given]
            answers.append(self._ask(scored, own[0], plan, round_, allowed, own[1]))
        (found, is_unsure), places = _Answer.joined(answers), order.argsort()
        return _Answer(found.take(places), is_unsure[places])

    def _serve(self, requests: list[_Request]) -> list[_Answer]:
        """Requests of one shape share a batch, whatever their plans and filters."""
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for at, request in enumerate(requests):
            alike[request.shape, request.depths[K, 0] > _USUAL_K].append(at)
        answers = {}
        with self.device.exclusive():
            for members in alike.values():
                (found, is_unsure), stop = self._search([requests[at] for at in members]), 0
                for at in members:
                    start, stop = stop, stop + len(requests[at].queries)
                    answers[at] = _Answer(found.part(start, stop), is_unsure[start:stop])
        return [answers[at] for at in range(len(requests))]

    def _search(self, requests: list[_Request]) -> _Answer:
        shape, queries = requests[0].shape, [q for each in requests for q in each.queries]
        depths, first, masks = np.empty((len(Depths._fields), len(queries)), np.int64), 0, []
        given = None
        try:
            for _, own, asked, allowed, _ in requests:
                columns = depths[:, first : (first := first + len(own))]
                columns[:] = asked
                if allowed is not None:
                    masks.append(self._mask(allowed))  # which must outlive the batch
                    columns[MASK] = masks[-1].data_ptr()
            if shape.scored is Scored.GIVEN:
                rows = [own for each in requests for own in each.given]
                given, depths[GIVEN] = self._given_keys(rows, shape.room)
            cuts = [*range(0, len(queries), self._most(shape)), len(queries)]
            return _Answer.joined(
                [
                    self._run(
                        shape, queries[a:b], depths[:, a:b], None if given is None else given[a:b]
                    )
                    for a, b in pairwise(cuts)
                ]
            )
        except BaseException as error:
            if isinstance(error, RuntimeError) and not self.device.works():
                raise DeviceLost(
                    f"the GPU has failed, until this process restarts: {error}"
                ) from error
            self._marks.zero_()  # the gather may have stopped halfway
            if isinstance(error, torch.OutOfMemoryError):
                raise InvalidArgument(
                    f"this search needs about {shape.query_bytes(self.tables) / 1e9:.2f} GB of GPU "
                    "memory for each query, which is not free; lower ncells or effort, or shorten "
                    "the query"
                ) from None
            raise

    def _run(
        self,
        shape: Shape,
        queries: list[np.ndarray],
        depths: np.ndarray,
        given: np.ndarray | None,
    ) -> _Answer:
        count, device, bucket = len(queries), self.device, self._bucket(shape, len(queries))
        batch, tokens = bucket or count, np.fromiter(map(len, queries), np.int64, count)
        ends = tokens.cumsum()
        vectors = device.staging(batch * shape.blocks * LANES, queries[0].shape[1])
        np.concatenate(queries, out=vectors.numpy()[: ends[-1]])
        padded = np.zeros((len(depths), batch + batch % 2), np.int64)
        padded[:, :count], padded[FIRST, :count], padded[TOKENS, :count] = (
            depths,
            ends - tokens,
            tokens,
        )
        inputs = [vectors, torch.from_numpy(padded)]
        if given is not None:
            inputs.append(torch.from_numpy(np.resize(given, (batch, shape.room))))

        work = partial(CudaSearch, self.tables, device, self._marks, shape)
        if bucket and self._graphs:
            search = self._graphs.run(shape, batch * shape.query_bytes(self.tables), work, inputs)
        else:
            search = work(*(each.to(device.where, non_blocking=True) for each in inputs))
        keys, counts, is_unsure, traces = search.read(count, int(depths[K].max()))

        is_hit = np.arange(keys.shape[1]) < counts[:, None]
        ordinals, scores = unpack(-np.sort(-np.where(is_hit, keys, EMPTY.value))[is_hit])
        traces[:, COLUMN["query_tokens"]] = tokens
        traces[:, LATENCY] = traces[0, LATENCY + 1 :].sum()
        hits = self._rows[ordinals].astype(np.int64), scores.astype(np.float64)
        return _Answer(TopDocs.counted(counts, *hits, np.full(count, -1.0), traces), is_unsure)

    def _most(self, shape: Shape) -> int:
        return max(1, min(self.workspace // shape.query_bytes(self.tables), MAX_BATCH))

    def _bucket(self, shape: Shape, count: int) -> int:
        """The size of the graph's batch that holds `count` queries, or 0 if there is none."""
        if not self._graphs or shape.blocks not in _GRAPH_BLOCKS or shape.room != _USUAL_ROOM:
            return 0
        bucket = next((each for each in _GRAPH_BATCHES if each >= count), 0)
        return bucket if bucket * shape.query_bytes(self.tables) <= self.workspace // 4 else 0

    def _mask(self, allowed: np.ndarray) -> torch.Tensor:
        held = self._masks.pop(id(allowed), None)
        held = held or (allowed, make_mask(allowed, self._device_rows, self._first_row))
        if len(self._masks) >= max(1, min(self.workspace // 16 // held[1].nbytes, _MAX_MASKS)):
            del self._masks[next(iter(self._masks))]
        self._masks[id(allowed)] = held
        return held[1]

    def _given_keys(self, rows: list[np.ndarray], room: int) -> tuple[np.ndarray, np.ndarray]:
        """int64 [queries, room], and how many of each row are in use."""
        own = np.concatenate(rows) - self._first_row
        is_here = (own >= 0) & (own < len(self._rows))
        owners = np.arange(len(rows)).repeat(list(map(len, rows)))[is_here]
        counts, keys = (
            np.bincount(owners, minlength=len(rows)),
            np.zeros((len(rows), room), np.int64),
        )
        keys[np.arange(room) < counts[:, None]] = keys_of(self._ordinals[own[is_here]])
        return keys, counts
