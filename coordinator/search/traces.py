"""Adds shards' traces and the coordinator's own times into one trace."""

from time import perf_counter

import numpy as np

from latefleet.api.traces import COLUMN, empty_traces
from latefleet.simd.target import brief_kernel

_NAMED = tuple(COLUMN[name] for name in ("query_tokens", "latency_ms", "fan_out", "unaccounted"))
_QUEUE = COLUMN["queue"]


class Stopwatch:
    """The coordinator's time on one request, as the stages of a row of a trace."""

    __slots__ = ("_last", "row", "start")

    def __init__(self, start: float | None = None) -> None:
        """`start` is the `perf_counter` at which the request arrived, if that was earlier."""
        self.row = empty_traces()
        self._last = perf_counter()
        self.start = self._last if start is None else start
        self.row[_QUEUE] = (self._last - self.start) * 1e3

    def lap(self, stage: str) -> None:
        now = perf_counter()
        self.row[COLUMN[stage]] += (now - self._last) * 1e3
        self._last = now

    def lap_as(self, batch: "Stopwatch") -> None:
        """Takes the stages of a batch that the request joined. The rest of the time was a wait."""
        self.lap("queue")
        self.row += batch.row
        self.row[_QUEUE] -= (batch._last - batch.start) * 1e3


def aggregate(rounds: np.ndarray, tokens: int, watch: Stopwatch) -> np.ndarray:
    """From one query's traces, [rounds, shards, columns]: its own row, then one for each shard.

    Counters are sums. Stages follow each round's slowest shard, and add up to the latency.
    """
    return _aggregate(rounds, tokens, watch.row, (perf_counter() - watch.start) * 1e3, _NAMED)


@brief_kernel
def _aggregate(
    rounds: np.ndarray, tokens: int, own: np.ndarray, latency: float, named: tuple[int, ...]
) -> np.ndarray:
    at_tokens, at_latency, at_fan_out, at_unaccounted = named
    rows = np.zeros((1 + rounds.shape[1], len(own)))
    total = rows[0]
    total += own
    for traces in rounds if rounds.shape[1] else rounds[:0]:
        for shard, trace in enumerate(traces):
            rows[1 + shard] += trace
            total[:at_latency] += trace[:at_latency]
        slowest = traces[traces[:, at_latency].argmax()]
        total[at_latency + 1 :] += slowest[at_latency + 1 :]
        total[at_fan_out] -= slowest[at_latency]
    rows[:, at_tokens], total[at_latency] = tokens, latency
    total[at_unaccounted] = latency - total[at_latency + 1 :].sum()
    return rows
