"""Traces are serialised and counted by kernels. The libraries say what is right."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import Histogram

from coordinator.rpc.responses import fill_response
from coordinator.search.answer import Answer
from coordinator.telemetry import histograms
from latefleet import wire
from latefleet.api.traces import LATENCY, STAGES, whole_trace
from latefleet.v1 import retrieval_pb2

counts = st.lists(st.integers(0, 2**53) | st.integers(0, 200), min_size=LATENCY, max_size=LATENCY)
times = st.just(0.0) | st.floats(-1, 10**6, allow_subnormal=False) | st.sampled_from([0.1, 2.5])
rows = st.tuples(counts, st.lists(times, min_size=len(STAGES) + 1, max_size=len(STAGES) + 1))
traces = st.lists(rows.map(lambda row: row[0] + row[1]), min_size=1, max_size=4).map(np.array)


@given(traces, st.text(max_size=5))
def test_a_response_reads_back_as_the_result_in_process(trace, text):
    metadata = [b'{"a":"\xc3\xa9"}']
    answer = Answer(
        [text], [1.5], [text.encode()], metadata, np.zeros(1), trace, [None], 7, [2], [text]
    )
    fill_response(response := retrieval_pb2.SearchResponse(), answer, "")
    sent = retrieval_pb2.SearchResponse.FromString(response.SerializeToString())
    assert wire.decode_result(sent) == answer.result()


@given(st.lists(traces, min_size=1, max_size=3))
def test_histograms_count_as_those_of_the_prometheus_client_do(searches):
    labels, buckets = ["stage", "shard"], histograms._MILLISECONDS
    ours = histograms.TraceHistograms()
    theirs = Histogram("lir_latency_ms", "", labels, registry=None, buckets=buckets)
    for rows in searches:
        ours.observe(rows)
        trace = whole_trace(rows)
        for shard, each in [("all", trace), *enumerate(trace.shards)]:
            for stage, ms in {"total": each.latency_ms, **each.stages}.items():
                if each.latency_ms:
                    theirs.labels(stage, shard).observe(ms)

    def samples(family):
        kept = (each for each in family.samples if not each.name.endswith("_created"))
        return {(each.name, *sorted(each.labels.items())): each.value for each in kept}

    assert samples(next(ours.collect())) == samples(theirs.collect()[0])
