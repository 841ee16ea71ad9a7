import http.client
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families

from coordinator.telemetry import observer, spans
from latefleet import InvalidArgument, LatefleetError, wire
from latefleet.api.specs import search_spec
from latefleet.v1 import retrieval_pb2_grpc
from tests.support.fleet import Fleet
from tests.support.topics import DIM

ONES = np.ones((2, DIM), np.float32)


def scrape(address):
    connection = http.client.HTTPConnection(address)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    connection.close()
    return {
        (each.name, *(value for _, value in sorted(each.labels.items()))): each.value
        for family in families
        for each in family.samples
    }


def test_metrics_add_up_to_the_traces(topics):
    with Fleet(topics.index, replicas=2, metrics=("127.0.0.1", 0)) as fleet:
        traces = [fleet.client.search(topics.query(n)).trace for n in range(3)]
        with pytest.raises(InvalidArgument):
            fleet.client.search(ONES[:, :3])
        seen = scrape(fleet.report.metrics_address)
    assert seen["lir_latency_ms_count", "all", "total"] == 3
    assert seen["lir_latency_ms_sum", "1", "rescore"] == pytest.approx(
        sum(trace.shards[1].stages["rescore"] for trace in traces)
    )
    for name in ("candidate_docs", "vectors_rescored"):
        assert seen[f"lir_{name}_sum", "all"] == sum(getattr(trace, name) for trace in traces)
    assert seen["lir_requests_total", "OK", "Search"] == 3
    assert seen["lir_requests_total", "INVALID_ARGUMENT", "Search"] == 1
    assert seen["lir_replicas_ready", "0"] == seen["lir_replicas_wanted",] == 2


def test_a_callers_request_id_comes_back_and_is_logged_as_text(topics):
    given = 'a"b\\n{}'
    with Fleet(topics.index, log_requests=True) as fleet:
        search = retrieval_pb2_grpc.RetrievalStub(fleet.channel).Search
        request = wire.encode_search(ONES, search_spec(10))
        reply, call = search.with_call(request, metadata=[("x-request-id", given)])
        made = fleet.client.search(ONES).request_id
        assert reply.request_id == dict(call.trailing_metadata())["x-request-id"] == given
        assert [line["request_id"] for line in fleet.log()] == [given, made]


def test_by_default_only_faults_and_heavy_queries_are_logged(topics, monkeypatch):
    with Fleet(topics.index) as fleet:
        light = fleet.client.search(ONES)
        monkeypatch.setattr(observer, "HEAVY_VECTORS", light.trace.vectors_rescored)
        fleet.client.search(ONES)
        heavy = fleet.client.search(ONES, exhaustive=True)
        monkeypatch.setattr("coordinator.search.root.aggregate", lambda *_: 1 / 0)
        with pytest.raises(LatefleetError, match="see request") as raised:
            fleet.client.search(ONES)
        warning, error = fleet.log()
    assert (warning["level"], warning["request_id"]) == ("warning", heavy.request_id)
    assert warning["trace"]["shards"][1]["stages"] == heavy.trace.shards[1].stages
    assert error["request_id"] in str(raised.value)
    assert "ZeroDivisionError" in error["error"]


def test_spans_join_the_callers_and_are_exported_only_when_configured(topics, monkeypatch):
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    assert observer._configured_spans() is None
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv(
            "OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.server_port}"
        )
        tracer = TracerProvider().get_tracer("caller")
        with Fleet(topics.index) as fleet, tracer.start_as_current_span("caller") as caller:
            result = fleet.client.search(ONES)
        collector.shutdown()
    by_name, context = {span.name: span for span in spans}, caller.get_span_context()
    root = by_name.pop("latefleet.v1.Retrieval/Search")
    assert {int.from_bytes(span.trace_id) for span in spans} == {context.trace_id}
    assert int.from_bytes(root.parent_span_id) == context.span_id
    assert by_name.keys() == {*result.trace.stages, "shard 0", "shard 1"}
    assert {span.parent_span_id for span in by_name.values()} == {root.span_id}


def test_a_writes_span_names_the_service_that_took_it(monkeypatch):
    monkeypatch.setattr(spans, "_exporter", lambda protocol: exporter)
    exporter = InMemorySpanExporter()
    recorder = spans.Spans("grpc")
    for method in ("Upsert", "Get"):
        recorder.record(method, {}, 0.0, {"code": "OK"}, ())
    recorder.close()
    names = [span.name for span in exporter.get_finished_spans()]
    assert names == ["latefleet.v1.Indexing/Upsert", "latefleet.v1.Retrieval/Get"]
