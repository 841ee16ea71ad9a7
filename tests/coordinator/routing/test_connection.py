"""Streams to a shard that says nothing, as a frozen one does."""

import socket
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc
import pytest

from coordinator.routing.connection import Connection
from latefleet import Client, Unavailable
from shard_worker.rpc.secret import Secret
from tests.support.fleet import Fleet
from tests.support.waiting import eventually


@pytest.fixture
def connecting():
    """A connection, its stream that has not started, and a queue of what the stream delivers."""
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        connection = Connection(f"127.0.0.1:{frozen.getsockname()[1]}", Secret.make(tls=False))
        delivered = SimpleQueue()
        stream = connection.send(b"", lambda _, reply: delivered.put(reply))
        with frozen.accept()[0]:
            yield connection, stream, delivered
            connection.close()


def test_closing_fails_a_request_whose_stream_has_not_started(connecting):
    connection, _, delivered = connecting
    connection.close()
    assert isinstance(delivered.get(timeout=10), grpc.RpcError)


def test_a_stream_that_is_cancelled_before_it_starts_leaves_no_task(connecting):
    _, stream, _ = connecting
    stream.cancel()
    eventually(stream._exchange.done)


def test_closing_ends_the_streams_that_have_started(topics):
    with ThreadPoolExecutor(1) as threads, Fleet(topics.index, 1) as fleet:
        [[member]], [replica] = fleet.members, fleet.server._router._replicas.values()
        member.hold()
        once = Client(fleet.address, channel_options={"grpc.enable_retries": 0})
        waiting = threads.submit(once.search, topics.query(0), timeout=10)
        eventually(lambda: member.entered)
        del member.shard.search_batch
        fleet.client.search(topics.query(1))
        [idle] = replica._connection.idle
        replica._lose("it froze")
        with pytest.raises(Unavailable, match=r"^shard 0 "):
            waiting.result()
        assert idle.has_ended
        once.close()
