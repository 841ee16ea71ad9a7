"""A trace as a row of float64, so that the traces of a batch are added and sent as one array."""

import numpy as np

from latefleet.api.results import TRACE_COUNTERS, RetrievalTrace

SHARD_STAGES = (
    "filter",
    "centroid_probe",
    "gather_token_hits",
    "centroid_prune",
    "select_ndocs",
    "rescore",
    "host",
)
_BEFORE, _AFTER = ("queue", "encode_query", "fan_out"), ("merge", "fetch")
STAGES = (*_BEFORE, *SHARD_STAGES, *_AFTER, "encode_documents", "explain", "unaccounted")
COLUMNS = (*TRACE_COUNTERS, "budget_reached", "latency_ms", *STAGES)
COLUMN = {name: at for at, name in enumerate(COLUMNS)}
LATENCY = COLUMN["latency_ms"]  # the columns before it are counts, and those after it are stages
# A stage that took no time did not run, and is left out. A whole search always shows these.
ALWAYS_SHOWN = frozenset({*_BEFORE, *_AFTER, "unaccounted"})


def empty_traces(*shape: int) -> np.ndarray:
    return np.zeros((*shape, len(COLUMNS)))


def trace_of(row: list[float], shown: frozenset[str] = frozenset()) -> RetrievalTrace:
    times = zip(STAGES, row[LATENCY + 1 :], strict=True)
    stages = {stage: ms for stage, ms in times if ms or stage in shown}
    counters = map(int, row[: LATENCY - 1])
    return RetrievalTrace(*counters, row[LATENCY - 1] > 0, row[LATENCY], stages)  # type: ignore


def whole_trace(rows: np.ndarray) -> RetrievalTrace:
    """`rows` has the search's own row, and then one for each shard."""
    first, *others = rows.tolist()
    trace = trace_of(first, ALWAYS_SHOWN)
    trace.shards = [trace_of(row) for row in others]
    return trace
