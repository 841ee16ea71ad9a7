"""Runs the cascade on a GPU. Callers that arrive while it is busy share its next batch."""

import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
import triton

from latefleet.api.errors import InvalidArgument
from latefleet.api.traces import COLUMN
from latefleet.cuda.graphs import Graphs
from shard_worker.cascade import DeviceLost, TopDocs, cascade
from shard_worker.cuda.device import Device
from shard_worker.cuda.queries import count_blocks, rotate
from shard_worker.cuda.search import CudaSearch, query_bytes
from shard_worker.cuda.tables import Tables
from shard_worker.plan import Plan

MAX_BATCH = 256
_GRAPH_BLOCKS = 4  # longer queries are rare, and their graphs large
# Shared by a process's shards: one that synchronised the GPU would abort another's graph capture.
_GPU_LOCK = threading.Lock()


class _Request(NamedTuple):
    queries: Sequence[np.ndarray]
    plan: Plan
    allowed: np.ndarray | None
    answer: Future[list[TopDocs]]


class CudaBackend:
    def __init__(self, tables: Tables, device: Device, workspace: int) -> None:
        """A batch may use `workspace` bytes, and the cached CUDA graphs as many more."""
        self.tables = tables
        self._device, self._workspace = device, workspace
        self._graphs: Graphs[CudaSearch] = Graphs(device, workspace)
        self._waiting: deque[_Request] = deque()
        # One thread makes every launch: streams, captures and library handles belong to a thread.
        self._thread = ThreadPoolExecutor(1, "cuda")
        with _GPU_LOCK:
            self._thread.submit(device.enter).result()

    def search(
        self, queries: Sequence[np.ndarray], plan: Plan, allowed: np.ndarray | None = None
    ) -> TopDocs:
        """`allowed` is a bool mask by ordinal, and the hits' rows are ordinals too."""
        if len(self.tables.lengths):
            request = _Request(queries, plan, allowed, Future())
            self._waiting.append(request)
            self._thread.submit(self._serve_waiting)
            found = TopDocs.joined(request.answer.result())
        else:
            found = TopDocs.joined([TopDocs.unscored([]) for _ in queries])
        found.traces[:, COLUMN["query_tokens"]] = [len(query) for query in queries]
        return found

    def _serve_waiting(self) -> None:
        alike = defaultdict(list)
        for _ in range(len(self._waiting)):
            request = self._waiting.popleft()
            alike[request.plan, id(request.allowed)].append(request)
        with _GPU_LOCK:
            for requests in alike.values():
                self._serve(requests)

    def _serve(self, requests: list[_Request]) -> None:
        queries = [query for request in requests for query in request.queries]
        try:
            found = iter(self._search(queries, requests[0].plan, requests[0].allowed))
        except Exception as error:
            if len(requests) == 1:
                requests[0].answer.set_exception(error)
                return
        else:
            for request in requests:
                request.answer.set_result([next(found) for _ in request.queries])
            return
        for request in requests:  # so that only the caller at fault sees the error
            self._serve([request])

    def _search(
        self, queries: list[np.ndarray], plan: Plan, allowed: np.ndarray | None
    ) -> list[TopDocs]:
        by_blocks = defaultdict(list)
        for at, query in enumerate(queries):
            by_blocks[count_blocks(query)].append(at)
        results: dict[int, TopDocs] = {}
        for blocks, members in by_blocks.items():
            size = query_bytes(self.tables, blocks, plan)
            most = max(1, min(self._workspace // size, MAX_BATCH))
            for first in range(0, len(members), most):
                batch = members[first : first + most]
                found = self._run([queries[at] for at in batch], size, plan, allowed)
                results.update(zip(batch, found, strict=True))
        return [results[at] for at in range(len(queries))]

    def _run(
        self, queries: list[np.ndarray], size: int, plan: Plan, allowed: np.ndarray | None
    ) -> list[TopDocs]:
        def work(rotated: torch.Tensor, mask: torch.Tensor | None = None) -> CudaSearch:
            search = CudaSearch(tables, device, plan, rotated, mask)
            cascade(search, plan)
            return search

        tables, device = self.tables, self._device
        masks = [] if allowed is None else [torch.from_numpy(np.array(allowed, bool))]
        bucket = triton.next_power_of_2(len(queries))
        # A graph saves kernel launches, which matter only for small batches.
        is_small = bucket * size <= self._workspace // 4 and not plan.exhaustive
        try:
            if is_small and count_blocks(queries[0]) <= _GRAPH_BLOCKS:
                inputs = [rotate(queries, bucket, tables.rotation), *masks]
                search = self._graphs.run(plan, bucket * size, work, inputs)
            else:
                inputs = [rotate(queries, len(queries), tables.rotation), *masks]
                search = work(*(tensor.to(device.where) for tensor in inputs))
            return search.top_docs().split()[: len(queries)]
        except torch.OutOfMemoryError:
            raise InvalidArgument(
                f"this search needs about {len(queries) * size / 1e9:.2f} GB of GPU memory, which "
                "is not free; lower ncells or effort, or shorten the query"
            ) from None
        except RuntimeError as error:
            if device.works():
                raise
            raise DeviceLost(f"the GPU has failed, until this process restarts: {error}") from error
