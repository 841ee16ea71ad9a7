"""OpenTelemetry spans, made from a finished call's traces. Imported only when configured."""

import time
from collections.abc import Mapping, Sequence
from time import perf_counter

from opentelemetry import trace as otel
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from coordinator.search.answer import Answer
from latefleet.api.results import TRACE_COUNTERS, RetrievalTrace
from latefleet.api.traces import whole_trace
from latefleet.v1 import indexing_pb2

_WRITES = indexing_pb2.DESCRIPTOR.services_by_name["Indexing"].methods_by_name


class Spans:
    def __init__(self, protocol: str) -> None:
        """The other OTEL_ variables of this process say where and how to export."""
        resource = Resource.create({"service.name": "latefleet"})
        self._provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()))
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(protocol)))
        self._tracer = self._provider.get_tracer("latefleet")

    def record(
        self,
        method: str,
        metadata: Mapping[str, str],
        arrived: float,
        attributes: Mapping[str, str],
        answers: Sequence[Answer],
    ) -> None:
        """`arrived` is by `perf_counter`. A batch gets its own span alone."""
        start = time.time_ns() - round((perf_counter() - arrived) * 1e9)
        span = self._tracer.start_span(
            f"latefleet.v1.{'Indexing' if method in _WRITES else 'Retrieval'}/{method}",
            TraceContextTextMapPropagator().extract(metadata),
            otel.SpanKind.SERVER,
            {f"latefleet.{name}": value for name, value in attributes.items()},
            start_time=start,
        )
        if attributes["code"] != "OK":
            span.set_status(otel.StatusCode.ERROR, attributes["code"])
        if span.is_recording() and len(answers) == 1:
            self._describe(span, whole_trace(answers[0].traces), start)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()

    def _describe(self, parent: otel.Span, trace: RetrievalTrace, start: int) -> None:
        """A trace holds durations alone, so its stages are laid end to end."""
        parent.set_attributes({f"latefleet.{n}": getattr(trace, n) for n in TRACE_COUNTERS})
        context = otel.set_span_in_context(parent)
        for stage, ms in trace.stages.items():
            end = start + max(0, round(ms * 1e6))
            self._tracer.start_span(stage, context, start_time=start).end(end)
            for number, shard in enumerate(trace.shards if stage == "fan_out" else ()):
                span = self._tracer.start_span(f"shard {number}", context, start_time=start)
                span.set_attributes({f"latefleet.{n}": getattr(shard, n) for n in TRACE_COUNTERS})
                span.end(start + round(shard.latency_ms * 1e6))
            start = end


def _exporter(protocol: str) -> SpanExporter:
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()
