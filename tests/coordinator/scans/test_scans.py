"""`count`, `scan`, `update` and `delete` by filter, through each interface."""

import asyncio
import shutil
from itertools import islice

import pytest

from coordinator import Searcher
from coordinator.scans import generations, pages
from latefleet import AsyncClient, InvalidArgument
from latefleet.index import leases
from latefleet.index.updates.cleanup import clean_up
from latefleet.storage.locations import open_store
from shard_worker.documents import field_reader
from tests.support.fleet import Fleet
from tests.support.waiting import eventually
from tests.support.web import call

TAGGED = {"whole_float": 1}


@pytest.fixture(scope="module")
def fleet(topics):
    with Fleet(topics.index, 3, http=("127.0.0.1", 0)) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def documents(topics):
    return sorted(topics.documents, key=lambda document: document.id)


@pytest.fixture(params=["in process", "over gRPC"])
def changing(request, topics, tmp_path):
    index = shutil.copytree(topics.index, tmp_path / "index")
    with Searcher.open(index, 2) if request.param == "in process" else Fleet(index) as opened:
        yield getattr(opened, "client", opened)


@pytest.mark.parametrize("page_size", [37, 300, 1000])
def test_every_interface_counts_and_scans_the_same_documents(topics, fleet, documents, page_size):
    async def awaited():
        async with AsyncClient(fleet.address) as client:
            return await client.count(TAGGED), [
                d async for d in client.scan(TAGGED, page_size=page_size)
            ]

    tagged = [each for each in documents if each.metadata]
    assert asyncio.run(awaited()) == (300, tagged)
    for api in (Searcher.open(topics.index), fleet.client):
        assert (api.count(), api.count({}), api.count({"absent": 1})) == (600, 600, 0)
        assert list(api.scan(page_size=page_size)) == documents
        assert list(api.scan(TAGGED, page_size=page_size, after=tagged[9].id)) == tagged[10:]
        assert list(api.scan({"absent": 1})) == []
    body, found = {"filter": TAGGED, "limit": page_size, "fields": []}, []
    while not found or not found[-1]["done"]:
        found.append(call(fleet.url, "/v1/scan", body).json)
        body["cursor"] = found[-1]["cursor"]
    assert [d["id"] for page in found for d in page["documents"]] == [d.id for d in tagged]
    assert call(fleet.url, "/v1/count", {"filter": TAGGED}).json["count"] == 300


def test_a_scan_reads_only_its_fields_and_its_pages_are_bounded(fleet, documents, monkeypatch):
    [first] = islice(fleet.client.scan(TAGGED, fields=["metadata.whole_float"]), 1)
    assert (first.text, first.metadata, first.vectors) == ("", TAGGED, None)
    monkeypatch.setattr(pages, "PAGE_BYTES", 20_000)
    monkeypatch.setattr(field_reader, "_REPLY_BYTES", -60_000)
    assert 1 < len(call(fleet.url, "/v1/scan", {"vectors": True}).json["documents"]) < 30
    scanned = list(fleet.client.scan(vectors=True, after="d8"))
    stored = fleet.client.get([each.id for each in documents if each.id > "d8"], vectors=True)
    assert scanned == stored
    assert all((one.vectors == two.vectors).all() for one, two in zip(scanned, stored, strict=True))


def test_a_cursor_goes_on_in_another_layout_and_interface(topics, fleet, documents):
    scan = fleet.client.scan(page_size=50)
    read = list(islice(scan, 75))
    assert read + list(Searcher.open(topics.index, 2).scan(cursor=scan.cursor)) == documents
    for wrong in ("d1", scan.cursor + "f", scan.cursor + "ff", "1-0-0-"):
        with pytest.raises(InvalidArgument, match="cursor"):
            fleet.client.scan(cursor=wrong)


def test_a_scan_keeps_its_generation_through_compaction_and_clean_up(
    changing, documents, tmp_path, monkeypatch
):
    monkeypatch.setattr(leases, "GRACE_SECONDS", 0)
    monkeypatch.setattr(leases, "_RENEW_SECONDS", 0.05)
    scan, store = changing.scan(page_size=50), open_store(tmp_path / "index")
    read, cursor = list(islice(scan, 60)), scan.cursor
    assert changing.delete(filter=TAGGED).existed == 300
    eventually(lambda: 1 in [lease.generation for lease in leases.live_leases(store)])
    resumed = changing.scan(cursor=cursor, page_size=50)
    for n in range(2):
        changing.update([{"id": documents[-1].id, "metadata": {"n": n}}])
        changing.compact()
        clean_up(store)  # here, since a server's own runs in a process with the usual grace
        read += islice(scan, 100)
    assert read + list(scan) == documents and list(resumed) == documents[60:]
    assert scan.generation == 1 and changing.count() == 300
    clean_up(store)
    with pytest.raises(InvalidArgument, match=r"no longer kept.*after"):
        changing.scan(cursor=cursor)


def test_a_server_lets_go_of_an_abandoned_scan(topics, tmp_path, monkeypatch):
    monkeypatch.setattr(generations, "_SWEEP_SECONDS", 0.01)
    with Fleet(index := shutil.copytree(topics.index, tmp_path / "index"), 1) as fleet:
        cursor = fleet.client.scan(page_size=1, keep_seconds=0).cursor
        fleet.client.delete(["d1"])
        fleet.client.scan(cursor=cursor, page_size=1)
        [lease] = (index / "leases").iterdir()
        fleet.client.scan(cursor=cursor, page_size=1, keep_seconds=0.01)
        eventually(lambda: not lease.exists())


def test_an_update_merges_metadata_and_a_delete_needs_a_condition(changing, documents):
    id_ = next(each.id for each in documents if each.metadata)
    patch = {"largest": None, "past_doubles": None, "nested": {"list": None, "new": 1}}
    result = changing.update([{"id": id_, "metadata": patch}, {"id": "absent", "metadata": {}}])
    assert (result.existed, result.documents) == (1, 600)
    assert changing.get([id_])[0].metadata == {"whole_float": 1.0, "nested": {"new": 1}}
    for wrong in ({"id": id_}, {"id": id_, "metadata": {}, "text": "new"}):
        with pytest.raises(InvalidArgument, match="id and metadata"):
            changing.update([wrong])
    for wrong in ({}, {"filter": {}}, {"ids": [id_], "filter": TAGGED}):
        with pytest.raises(InvalidArgument, match="filter"):
            changing.delete(**wrong)
    assert changing.delete(filter={"nested.new": 1}).existed == 1 and changing.count() == 599


def test_the_server_refuses_a_delete_without_a_condition(fleet):
    for body in ({"filter": {}}, {"filter": TAGGED, "ids": ["d1"]}):
        assert call(fleet.url, "/v1/delete", body).error == (400, "INVALID_ARGUMENT")
