"""The public port: where a call runs, what it must hold, and its certificates and probes."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from coordinator.rpc.access import Access, Pems
from coordinator.rpc.admission import Gate, RequestPool
from coordinator.rpc.port import Port
from coordinator.search.root import RootSearcher
from latefleet.api.addresses import split_address
from latefleet.encoder.batching import QueryBatcher
from shard_worker.rpc.secret import self_signed
from tests.support.fleet import Fleet
from tests.support.topics import DIM
from tests.support.waiting import eventually

ONES = np.ones((2, DIM), np.float32)
SEARCH = "/latefleet.v1.Retrieval/Search"


@pytest.fixture(scope="module")
def fleet(topics):
    with Fleet(topics.index, 1) as fleet:
        yield fleet


@pytest.mark.parametrize(
    ("query", "options", "is_on_loop"),
    [
        (ONES, {}, True),
        (ONES, {"k": 100, "filter": {"n": 1}, "fields": [], "effort": 2}, True),
        (ONES, {"k": 101}, False),
        (ONES, {"explain": True}, False),
        (ONES, {"min_generation": 1}, False),
        (ONES, {"filter": {"n": {"in": list(range(500))}}}, False),
        (np.ones((600, DIM), np.float32), {}, False),
    ],
)
def test_only_small_searches_run_on_the_event_loop(fleet, monkeypatch, query, options, is_on_loop):
    threads, search = [], RootSearcher.search

    def noting(*arguments):
        threads.append(threading.current_thread().name)
        return search(*arguments)

    monkeypatch.setattr(RootSearcher, "search", noting)
    assert fleet.client.search(query, **options).generation == 1
    assert [name == "grpc" for name in threads] == [is_on_loop]


def test_short_texts_wait_for_the_encoder_on_the_event_loop_and_leave_it_free(texts, monkeypatch):
    threads, submit, gate = [], QueryBatcher.submit, threading.Event()

    def noting(*arguments):
        threads.append(threading.current_thread().name)
        return submit(*arguments)

    monkeypatch.setattr(QueryBatcher, "submit", noting)
    queries = ["river", "the toll bridge", "water".ljust(1001)]
    with Fleet(texts, 1) as fleet, ThreadPoolExecutor(3) as callers:
        expected = [fleet.client.search(query).hits for query in fleet.client.encode(queries)]
        fleet.server._router.view.encoding.loaded._model._leader.submit(gate.wait, 30)
        found = [callers.submit(fleet.client.search, query) for query in queries]
        eventually(lambda: len(threads) == 3)
        assert fleet.healthy()
        gate.set()
        assert [each.result().hits for each in found] == expected
    assert threads.count("grpc") == 2


@pytest.mark.parametrize("method", [SEARCH, "/latefleet.v1.Indexing/Upsert"])
@pytest.mark.parametrize("messages", [[], [b"\xff\xff"]])
def test_a_missing_or_malformed_request_is_refused_and_frees_its_slot(fleet, method, messages):
    with pytest.raises(grpc.RpcError) as raised:
        fleet.channel.stream_unary(method)(iter(messages), timeout=30)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert fleet.server._threads.held == fleet.server._write_threads.held == 0


def test_callers_that_leave_before_they_send_free_their_slots_and_their_places(topics):
    def never():
        done.wait(60)
        yield b""

    done = threading.Event()
    with Fleet(topics.index, 1, max_concurrent=2) as fleet:
        calls = [fleet.channel.stream_unary(SEARCH).future(never()) for _ in range(5)]
        eventually(lambda: fleet.server._threads.held == 5)
        for call in reversed(calls):
            call.cancel()
        eventually(lambda: fleet.server._threads.held == 0)
        done.set()
        assert len(fleet.client.search(ONES, timeout=30).hits) == 10


def is_serving(channel):
    with channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 30)
    return reply.status == reply.SERVING


def test_new_connections_get_the_new_certificate_and_probes_need_none():
    def trusting(certificate):
        address = f"localhost:{split_address(port.address)[1]}"
        own = [("grpc.use_local_subchannel_pool", 1)]
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(certificate), own)

    with socket.create_server(("127.0.0.1", 0)) as free:
        probes = free.getsockname()[1]
    old, new = self_signed("localhost"), self_signed("localhost")
    tls = SimpleNamespace(pems=Pems(*old, None))
    gate = Gate(Access(), RequestPool(1, 1), RequestPool(1, 1), print)
    port = Port(("127.0.0.1", 0), {}, gate, tls, 256, shared=False)
    port.start()
    try:
        port.serve_health("127.0.0.1", probes)
        assert is_serving(trusting(old[0]))
        tls.pems = Pems(*new, None)
        assert is_serving(trusting(new[0]))
        with pytest.raises(grpc.RpcError):
            is_serving(trusting(old[0]))
        assert is_serving(grpc.insecure_channel(f"127.0.0.1:{probes}"))
        port.set_ready(False)
        assert not is_serving(grpc.insecure_channel(f"127.0.0.1:{probes}"))
    finally:
        port.stop(1, lambda: 0)
