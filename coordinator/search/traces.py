"""Adds shards' traces and the coordinator's own times into one trace."""

from operator import attrgetter
from time import perf_counter

from coordinator.search.merge import Round
from latefleet.api.results import RetrievalTrace, add_counters, add_traces

_USUAL_STAGES = 5  # that every Stopwatch has; any others come after them in a trace
_LATENCY = attrgetter("latency_ms")


class Stopwatch:
    """The coordinator's time on one request, in milliseconds by stage."""

    __slots__ = ("_last", "ms", "start")

    def __init__(self, start: float | None = None) -> None:
        """`start` is the `perf_counter` at which the request arrived, if that was earlier."""
        self._last = perf_counter()
        self.start = self._last if start is None else start
        queue = (self._last - self.start) * 1e3
        self.ms = {"queue": queue, "encode_query": 0.0, "fan_out": 0.0, "merge": 0.0, "fetch": 0.0}

    def lap(self, stage: str) -> None:
        now = perf_counter()
        self.ms[stage] = self.ms.get(stage, 0.0) + (now - self._last) * 1e3
        self._last = now


def aggregate(rounds: list[Round], shards: int, tokens: int, watch: Stopwatch) -> RetrievalTrace:
    """Counters are sums. Stages follow each round's slowest shard, and add up to the latency."""
    by_shard: dict[int, RetrievalTrace] = {}
    slowest = None
    for answers in rounds:
        traces = []
        for shard, result in answers.items():
            traces.append(result.trace)
            by_shard[shard] = add_traces(by_shard.get(shard), result.trace)
        if traces:
            slowest = add_traces(slowest, max(traces, key=_LATENCY))
    slowest = slowest or RetrievalTrace()

    ms = watch.ms
    stages = {
        "queue": ms["queue"],
        "encode_query": ms["encode_query"],
        "fan_out": ms["fan_out"] - slowest.latency_ms,
        **slowest.stages,
        "merge": ms["merge"],
        "fetch": ms["fetch"],
    }
    if len(ms) > _USUAL_STAGES:
        stages |= list(ms.items())[_USUAL_STAGES:]
    total = RetrievalTrace(tokens, stages=stages)
    for shard in range(shards):
        trace = by_shard.get(shard) or RetrievalTrace(tokens)  # an empty shard is not asked
        total.shards.append(trace)
        add_counters(total, trace)
    total.latency_ms = (perf_counter() - watch.start) * 1e3
    stages["unaccounted"] = total.latency_ms - sum(stages.values())
    return total
