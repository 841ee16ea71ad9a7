"""Writes and switches through real gRPC ports."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from latefleet import AsyncClient, Client, InvalidArgument, Unavailable
from latefleet.encoder.checkpoint import resolve
from latefleet.index.building import IndexSettings, create_index
from latefleet.index.reader import Index
from latefleet.index.updates.editor import Editor
from latefleet.index.updates.swap import switch_back, switch_to
from latefleet.v1 import indexing_pb2, indexing_pb2_grpc
from shard_worker.cache import ShardCache
from tests.support.changing import DIM, built, document
from tests.support.fleet import Fleet
from tests.support.shards import tokens
from tests.support.tiny_model import write_tiny_model
from tests.support.waiting import eventually

QUERY = tokens(6, DIM, 1000)


@contextmanager
def searching(client, query):
    """Yields the results of searches that go on meanwhile, none of which may fail."""
    results, done = [], threading.Event()

    def search():
        while not done.wait(0.005):
            results.append(client.search(query, 100))

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(search)
        try:
            yield results
        finally:
            done.set()
        running.result()
    generations = [result.generation for result in results]
    assert generations == sorted(generations)


def bases(fleet):
    return {member.views.key.base for each in fleet.members for member in each}


def base_of(location, generation):
    return Index.open(location, generation).manifest.base_digest


def test_a_client_reads_its_write_through_any_coordinator_and_replica(tmp_path, monkeypatch):
    monkeypatch.setattr("coordinator.updates.follower._POLL_SECONDS", {True: 3600})
    with Fleet(built(tmp_path), replicas=2) as one, Fleet(tmp_path, 3) as other:
        for n in range(6):
            written = one.client.upsert([document("new", 1000, n=n)])
            for _ in range(4):
                assert one.client.search(QUERY, 1).hits[0].metadata == {"n": n}
        # As a load balancer would send this client's next call elsewhere.
        one.client._calls._retrieval = other.client._calls._retrieval
        assert one.client.get(["new"])[0].metadata == {"n": 5}
        assert other.client.status().generation == written.generation
        with pytest.raises(InvalidArgument, match="min_generation is 99"):
            other.client.search(QUERY, min_generation=99)


def test_a_cluster_follows_writes_made_to_its_stored_index(s3):
    with Fleet(built(s3)) as fleet:
        Editor(Index.open(s3)).upsert([document("new", 1000)])
        eventually(lambda: fleet.client.search(QUERY, 1).hits[0].id == "new")
        eventually(lambda: sum(row.documents for row in fleet.client.status().shards) == 41)


def test_writes_are_served_while_shards_load_a_compaction(tmp_path, monkeypatch):
    with Fleet(built(tmp_path)) as fleet, searching(fleet.client, QUERY) as results:
        release, load = threading.Event(), ShardCache._load
        monkeypatch.setattr(ShardCache, "_load", lambda *given: release.wait(60) and load(*given))
        for n in range(3):
            fleet.client.upsert([document(f"new{n}", 1000)])
            Editor(Index.open(tmp_path)).compact()
        fleet.client.delete(["new1"])
        hits = fleet.client.search(QUERY, 100).hits
        assert [hit.id for hit in hits[:2]] == ["new0", "new2"]
        assert bases(fleet) == {base_of(tmp_path, 1)}
        release.set()
        compacted = fleet.client.compact()
        eventually(lambda: bases(fleet) == {base_of(tmp_path, compacted.generation)})
        assert compacted.segments == 1 and fleet.client.search(QUERY, 100).hits == hits
    assert {len(result.hits) for result in results} <= {40, 41, 42, 43}


def test_a_cluster_compacts_by_itself(tmp_path):
    with Fleet(built(tmp_path, 400), 1) as fleet:
        fleet.client.delete([f"d{n}" for n in range(10, 20_000)])
        eventually(lambda: Index.open(tmp_path).manifest.segments[0].documents == 10)


def test_a_cluster_switches_model_and_back_with_no_failed_search(tmp_path):
    for seed, name in enumerate("ab"):
        spec = resolve(str(write_tiny_model(tmp_path / f"model-{name}", seed=seed, dim=32 << seed)))
        create_index(tmp_path / name, IndexSettings(encoder=spec.to_json()), spec.dim)
    Editor(Index.open(tmp_path / "b")).upsert([{"id": "b", "text": "a toll bridge"}])
    served = tmp_path / "a"
    with Fleet(served) as fleet, searching(fleet.client, "river") as results:
        client = fleet.client
        assert client.search("river").hits == []
        since = client.upsert([{"id": "a", "text": "the river " * 20}]).generation
        before = client.search("river").hits
        switch_to(Index.open(served), Index.open(tmp_path / "b"), since, False)
        client.upsert([{"id": "late", "text": "water"}])
        assert {hit.id for hit in client.search("river").hits} == {"b", "late"}
        assert client.status().model.endswith("model-b")
        switch_back(Index.open(served), False)
        eventually(lambda: client.status().dim == 32)
        assert [hit for hit in client.search("river").hits if hit.id != "late"] == before
    assert all({"a", "b"} - {hit.id for hit in result.hits} for result in results)


def test_a_generation_that_cannot_load_leaves_the_last_one_serving(tmp_path, monkeypatch):
    with Fleet(built(tmp_path / "index")) as fleet:
        with monkeypatch.context() as patch:
            patch.setattr(Index, "newest", lambda index, known=None, **_: index)
            old = set(tmp_path.glob("index/segments/*/codes/c/0"))
            built(tmp_path / "index", 7, overwrite=True)
            [codes] = set(tmp_path.glob("index/segments/*/codes/c/0")) - old
            codes.write_bytes(bytes(reversed(codes.read_bytes())))
        with pytest.raises(Unavailable, match=r"generation 2 is stored, but not served.*checksum"):
            fleet.client.search(QUERY, min_generation=2)
        assert len(fleet.client.search(QUERY, 100).hits) == 40
        assert "cannot be followed" in fleet.client.status().advice
        assert "switch_failed" in [line["event"] for line in fleet.log()]
        switch_back(Index.open(tmp_path / "index"), False)
        eventually(lambda: fleet.client.status().generation == 3)


def test_the_async_client_writes_and_reranks(tmp_path):
    async def use(address):
        async with AsyncClient(address) as client:
            await client.upsert([document("new", 1000)])
            assert (await client.delete(["d1", "absent"])).existed == 1
            assert (await client.set_defaults({"ndocs": 17})).search_defaults == {"ndocs": 17}
            return await client.rerank(QUERY, ["d0", "d1", "new"])

    with Fleet(built(tmp_path, 400), 1) as fleet, Client(fleet.address) as other:
        result = asyncio.run(use(fleet.address))
        assert ([hit.id for hit in result.hits], result.unknown_ids) == (["new", "d0"], ["d1"])
        assert other.search(QUERY).trace.rescored_docs == 17


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"text": "t", "metadata_json": "{"}, "not valid JSON"),
        ({"text": "t", "metadata_json": "[" * 10**5}, "not valid JSON"),
        ({"text": "t", "metadata_json": '{"a": NaN}'}, "JSON cannot"),
        ({"vectors": {"values": [1]}}, "dim is missing"),
        ({}, "neither text nor vectors"),
    ],
)
def test_a_bad_message_is_an_invalid_argument(tmp_path, fields, message):
    request = indexing_pb2.UpsertRequest(documents=[{"id": "a", **fields}])
    with (
        Fleet(built(tmp_path, 1), 1) as fleet,
        pytest.raises(grpc.RpcError, match=message) as error,
    ):
        indexing_pb2_grpc.IndexingStub(fleet.channel).Upsert(request)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
