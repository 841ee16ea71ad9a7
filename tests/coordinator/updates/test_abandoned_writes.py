"""A write that its caller gave up on never lands after that caller's next one."""

import asyncio
from contextlib import suppress

import grpc
import pytest

from latefleet import AsyncClient, DeadlineExceeded
from latefleet.index.reader import Index
from latefleet.v1 import indexing_pb2, indexing_pb2_grpc
from latefleet.wire import encode_upsert
from tests.support.changing import built, contents, document, held_upsert
from tests.support.fleet import Fleet


def test_an_upsert_that_timed_out_does_not_undo_the_next_delete(tmp_path):
    with Fleet(built(tmp_path, 3), 1) as fleet, held_upsert():
        with pytest.raises(DeadlineExceeded):
            fleet.client.upsert([document("a")], timeout=0.3)
        fleet.client.delete(["a"])
    assert "a" not in contents(tmp_path)


def test_nor_does_one_from_a_plain_grpc_client(tmp_path):
    with Fleet(built(tmp_path, 3), 1) as fleet, held_upsert():
        stub = indexing_pb2_grpc.IndexingStub(fleet.channel)
        with pytest.raises(grpc.RpcError, match="DEADLINE"):
            stub.Upsert(encode_upsert([document("a")]), timeout=0.3)
        stub.Delete(indexing_pb2.DeleteRequest(ids=["a"]))
    assert "a" not in contents(tmp_path)


def test_nor_does_one_whose_task_was_cancelled(tmp_path):
    async def use(address):
        async with AsyncClient(address) as client:
            with suppress(TimeoutError):
                await asyncio.wait_for(client.upsert([document("a")]), 0.3)
            await client.delete(["a"])

    with Fleet(built(tmp_path, 3), 1) as fleet, held_upsert():
        asyncio.run(use(fleet.address))
    assert "a" not in contents(tmp_path) and len(Index.open(tmp_path).manifest.abandoned) == 1


def test_nor_does_one_that_the_network_delivers_late_to_another_coordinator(tmp_path):
    late = []

    def delayed(request, **options):
        late.append(request)
        return upsert(request, timeout=1e-9)

    with Fleet(built(tmp_path, 3), 1) as one, Fleet(tmp_path, 1) as other:
        upsert, one.client._calls._indexing.Upsert = one.client._calls._indexing.Upsert, delayed
        with pytest.raises(DeadlineExceeded):
            one.client.upsert([document("a")])
        one.client.delete([])
        one.client.delete(["a"])
        one.client.compact()
        with pytest.raises(grpc.RpcError, match="gave up on the write"):
            indexing_pb2_grpc.IndexingStub(other.channel).Upsert(late[0])
    assert "a" not in contents(tmp_path)
