"""Histograms of every column of traces. One kernel call counts a search and all its shards."""

import threading
from collections.abc import Iterator

import numpy as np
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from latefleet.api.results import TRACE_COUNTERS
from latefleet.api.traces import ALWAYS_SHOWN, COLUMN, COLUMNS, LATENCY, STAGES
from latefleet.simd.target import brief_kernel

_MILLISECONDS = [step * 10.0**power for power in range(-1, 5) for step in (1, 2.5, 5)]
_COUNTS = [step * 10.0**power for power in range(1, 9) for step in (1, 2, 5)]
_BOUNDS = np.full((len(COLUMNS), len(_COUNTS) + 1), np.inf)  # each column's buckets' upper bounds
_BOUNDS[:LATENCY, : len(_COUNTS)], _BOUNDS[LATENCY:, : len(_MILLISECONDS)] = _COUNTS, _MILLISECONDS
_SHOWN = np.array([name in ALWAYS_SHOWN for name in COLUMNS])


class TraceHistograms:
    def __init__(self) -> None:
        # [1 + shards, columns, buckets + 1]: the count in each bucket, and then the sum
        self._table = np.zeros((0, len(COLUMNS), _BOUNDS.shape[1] + 1))
        self._lock = threading.Lock()
        self.observe(np.zeros((0, len(COLUMNS))))  # loads the kernel

    def observe(self, traces: np.ndarray) -> None:
        with self._lock:
            if (more := len(traces) - len(self._table)) > 0:
                self._table = np.pad(self._table, ((0, more), (0, 0), (0, 0)))
            _count(traces, self._table, _BOUNDS, _SHOWN, LATENCY)

    def collect(self) -> Iterator[HistogramMetricFamily]:
        with self._lock:
            table = self._table.copy()

        def add(family: HistogramMetricFamily, column: int, *labels: str) -> None:
            for row, (*counts, total) in enumerate(table[:, column].tolist()):
                if any(counts):
                    names = map(floatToGoString, _BOUNDS[column])
                    buckets = dict(zip(names, np.cumsum(counts).tolist(), strict=True))
                    shard = str(row - 1) if row else "all"
                    family.add_metric([*labels, shard], list(buckets.items()), total)

        times = HistogramMetricFamily("lir_latency_ms", "Time a search", labels=["stage", "shard"])
        add(times, LATENCY, "total")
        for stage in STAGES:
            add(times, COLUMN[stage], stage)
        yield times
        for name in TRACE_COUNTERS:
            family = HistogramMetricFamily(f"lir_{name}", f"The trace's {name}", labels=["shard"])
            add(family, COLUMN[name])
            yield family


@brief_kernel
def _count(
    traces: np.ndarray, table: np.ndarray, bounds: np.ndarray, shown: np.ndarray, latency: int
) -> None:
    for n, row in enumerate(traces):
        if row[latency]:  # or the shard was not asked
            for column, value in enumerate(row):
                if value or column < latency or (n == 0 and shown[column]):
                    table[n, column, np.searchsorted(bounds[column], value)] += 1
                    table[n, column, -1] += value
