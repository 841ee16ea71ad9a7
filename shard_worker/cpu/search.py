"""The kernel that runs the cascade on each query of a batch, without the GIL."""

import time
from collections.abc import Callable
from functools import wraps
from hashlib import sha256
from inspect import getsource, isfunction
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload_method

from latefleet.api.traces import COLUMN, COLUMNS, LATENCY
from latefleet.simd.dots import ROW_SCALE
from latefleet.simd.target import Function, inner, kernel, with_fixed_types
from latefleet.simd.vectors import address_of
from shard_worker.cascade import RESCORE, cascade
from shard_worker.cpu.gather import gather
from shard_worker.cpu.keys import row_of, score_of
from shard_worker.cpu.outliers import Outliers, scan_outliers
from shard_worker.cpu.probe import load_query, probe
from shard_worker.cpu.prune import prune
from shard_worker.cpu.rescore import rescore
from shard_worker.cpu.scratch import Scratch
from shard_worker.cpu.select import select, select_all, select_given
from shard_worker.cpu.tables import Cells, Documents
from shard_worker.plan import Plan

TOKENS, CELLS, TOKEN_HITS = COLUMN["query_tokens"], COLUMN["cells_probed"], COLUMN["token_hits"]
CANDIDATES, SURVIVORS = COLUMN["candidate_docs"], COLUMN["pruned_docs_kept"]
SELECTED, VECTORS = COLUMN["rescored_docs"], COLUMN["vectors_rescored"]
BUDGET_REACHED, _COLUMNS = COLUMN["budget_reached"], len(COLUMNS)

_clock_gettime = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.intp))
_cascade = inner(cascade)


def _with_compiled_methods(cls: Any) -> Any:
    """Lets kernels call a named tuple's methods. They hide any tuple's fields of those names."""

    def register(name: str, method: Callable[..., Any]) -> None:
        @wraps(method)  # numba reads the signature
        def choose(self: Any, *_: Any) -> Any:
            return method if self.instance_class is cls else None

        options = {"_nrt": False, "forceinline": True, "error_model": "numpy"}
        overload_method(types.NamedTuple, name, jit_options=options, strict=False)(choose)

    for name, method in vars(cls).items():
        if isfunction(method) and not name.startswith("_"):
            register(name, method)
    return cls


def _tracking_imports(function: Function) -> Function:
    """Recompiles a kernel when what it takes from other folders changes."""
    imported = repr([getsource(cascade), COLUMNS])
    function.__qualname__ += "_" + sha256(imported.encode()).hexdigest()[:8]
    return function


@_with_compiled_methods
class CpuSearch(NamedTuple):
    """One query's search. A stage leaves its output in `work`, and its counts in `trace`."""

    cells: Cells
    lists: np.ndarray
    outliers: tuple[Outliers, Outliers]
    documents: Documents
    work: Scratch
    plan: Plan
    allowed: np.ndarray  # a bitset of rows, or empty for all
    cancelled: np.ndarray
    tokens: int
    scale: float  # of the query, which is in work.query
    trace: np.ndarray
    scores: np.ndarray  # receives those of the hits, whose rows go to work.keys

    def probe(self) -> None:
        work = self.work
        self.trace[CELLS] = probe(
            self.cells,
            work.query,
            work.probed,
            work.ranking,
            self.tokens,
            self.plan,
            self.cancelled,
        )

    def gather(self) -> None:
        work = self.work
        self.trace[TOKEN_HITS], self.trace[CANDIDATES] = gather(
            self.lists,
            work.probed,
            work.window,
            work.candidates,
            self.tokens,
            self.allowed,
            self.documents.is_cold,
            self.cancelled,
        )
        work.scan.found[0] = 0
        if self.plan.outliers:
            best = work.pruning.queue[: min(self.plan.outliers, self.documents.rows + 1)]
            work.scan.found[0] = scan_outliers(
                self.documents,
                self.outliers,
                work.query,
                work.scan,
                self.tokens,
                self.allowed,
                best,
            )

    def prune(self) -> None:
        work = self.work
        self.trace[SURVIVORS], work.margin[0] = prune(
            self.documents,
            work.query,
            work.probed,
            work.candidates,
            int(self.trace[CANDIDATES]),
            work.scan.found[0],
            self.outliers[1].least,
            work.scoring,
            work.pruning,
            work.keys,
            self.tokens,
            self.scale,
            self.plan,
            self.cancelled,
        )

    def select(self) -> None:
        work, trace = self.work, self.trace
        trace[SELECTED], trace[VECTORS], trace[BUDGET_REACHED] = select(
            self.documents,
            work.candidates,
            int(trace[CANDIDATES]),
            work.keys,
            work.pruning,
            int(trace[SURVIVORS]),
            work.margin[0],
            self.plan,
        )

    def select_all(self) -> None:
        self.trace[SELECTED], self.trace[VECTORS] = select_all(
            self.documents, self.work.keys, self.allowed
        )

    def rescore(self) -> None:
        work = self.work
        rescore(
            self.documents,
            work.query,
            work.scoring,
            work.keys,
            work.pruning.heap,
            int(self.trace[SELECTED]),
            self.tokens,
            self.scale,
            self.plan.k,
            self.scores,
            self.cancelled,
        )

    def end_stage(self, stage: int) -> None:
        self.trace[stage] = _lap(self.work.clock)
        self.trace[LATENCY] += self.trace[stage]


@with_fixed_types
@kernel
@_tracking_imports
def search_batch(
    cells: Cells,
    lists: np.ndarray,
    outliers: tuple[Outliers, Outliers],
    documents: Documents,
    work: Scratch,
    plan: Plan,
    queries: np.ndarray,
    given: np.ndarray,
    allowed: np.ndarray,
    cancelled: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The columns of `TopDocs`, which mean nothing if the search was cancelled.

    A row of `queries` has an address and a number of vectors. For a rescore it also has the
    number of that query's rows, which are the next in `given`.
    """
    is_rescore = queries.shape[1] > 2
    most = plan.max_ndocs if plan.shortlist else plan.k
    room = len(given) if is_rescore else len(queries) * min(most, documents.rows)
    offsets = np.zeros(len(queries) + 1, np.int64)
    rows, scores = np.empty(room, np.int64), np.empty(room)
    margins, traces = np.full(len(queries), -1.0), np.zeros((len(queries), _COLUMNS))
    for at in range(len(queries)):
        if cancelled[0]:
            break
        _lap(work.clock)
        trace, first, tokens = traces[at], offsets[at], queries[at, 1]
        trace[TOKENS], scale = tokens, load_query(queries[at, 0], tokens, cells, work.query)
        state = allowed, cancelled, tokens, scale, trace, scores[first:]
        search = CpuSearch(cells, lists, outliers, documents, work, plan, *state)
        if is_rescore:
            own, given = given[: queries[at, 2]], given[queries[at, 2] :]
            trace[SELECTED], trace[VECTORS] = select_given(documents, work.keys, own)
            search.rescore()
            search.end_stage(RESCORE)
        else:
            _cascade(search, plan)

        hits = int(trace[SELECTED])
        if plan.shortlist:
            unit = 1 / (scale * ROW_SCALE)
            margins[at] = work.margin[0] * unit
            trace[SELECTED] = trace[VECTORS] = 0
            for hit in range(hits):
                scores[first + hit] = score_of(work.keys[hit]) * unit
        else:
            hits = min(hits, plan.k)
        for hit in range(hits):
            rows[first + hit] = row_of(work.keys[hit])
        offsets[at + 1] = first + hits
    return offsets, rows[: offsets[-1]], scores[: offsets[-1]], margins, traces


@inner
def _lap(clock: np.ndarray) -> float:
    """The milliseconds since the last lap. Never 0, which marks a stage that did not run."""
    seconds, nanoseconds = clock[0], clock[1]
    _clock_gettime(time.CLOCK_MONOTONIC, address_of(clock))
    return max(1, (clock[0] - seconds) * 10**9 + clock[1] - nanoseconds) / 1e6
