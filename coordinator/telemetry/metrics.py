"""Prometheus metrics, on a port of their own."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    start_http_server,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from coordinator.routing.fan_out import Retries
from coordinator.search.answer import Answer
from coordinator.telemetry.histograms import TraceHistograms
from latefleet.api.addresses import join_address
from latefleet.api.errors import InvalidArgument
from latefleet.api.traces import COLUMN

_SHARES = [0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 1]


class Gauges(NamedTuple):
    """What is read from the coordinator at each scrape."""

    ready: list[int]  # replicas, by shard
    wanted: int
    held: int  # requests that run or wait
    is_stale: bool
    retries: Retries
    is_flooded: bool = False


class Metrics(Collector):
    def __init__(self, gauges: Callable[[], Gauges]) -> None:
        self._gauges, self._traces = gauges, TraceHistograms()
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"lir_{name}", about, labels, registry=registry)

        self._requests = cache(counter("requests", "Calls that ended", "method", "code").labels)
        self._partial = counter("partial_results", "Results that lack a shard")
        self._budget = counter("budget_reached", "Searches that max_vectors cut short")
        self._audited = Histogram(
            "lir_audit_recall",
            "Of searches repeated exhaustively",
            registry=registry,
            buckets=_SHARES,
        )
        self._unaudited = counter("audits_skipped", "Searches that were sampled but not audited")

    @property
    def registry(self) -> CollectorRegistry:
        return self._registry

    def serve(self, host: str, port: int, shown: Collector) -> str:
        registry = CollectorRegistry(auto_describe=True)
        registry.register(shown)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise InvalidArgument(
                f"cannot listen on {join_address(host, port)}: {error}; change --metrics"
            ) from None
        return join_address(host, self._server.server_port)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def count(self, method: str, code: str) -> None:
        self._requests(method, code).inc()

    def observe(self, answer: Answer) -> None:
        self._traces.observe(answer.traces)
        if answer.missing_shards:
            self._partial.inc()
        if answer.traces[0, COLUMN["budget_reached"]]:
            self._budget.inc()

    def audited(self, recall: float | None) -> None:
        self._unaudited.inc() if recall is None else self._audited.observe(recall)

    def collect(self) -> Iterator[Metric]:
        yield from self._traces.collect()
        gauges = self._gauges()
        ready = GaugeMetricFamily("lir_replicas_ready", "Replicas that answer", labels=["shard"])
        for shard, count in enumerate(gauges.ready):
            ready.add_metric([str(shard)], count)
        yield ready
        yield GaugeMetricFamily("lir_replicas_wanted", "For each shard", gauges.wanted)
        yield GaugeMetricFamily("lir_requests_held", "Requests that run or wait", gauges.held)
        yield GaugeMetricFamily("lir_index_stale", "1 if it cannot be followed", gauges.is_stale)
        yield GaugeMetricFamily("lir_flooded", "1 during a flood", gauges.is_flooded)
        for name, cause in (("hedges", "was slow"), ("failovers", "failed")):
            about = f"Requests repeated because a replica {cause}"
            yield CounterMetricFamily(f"lir_{name}", about, getattr(gauges.retries, name))
