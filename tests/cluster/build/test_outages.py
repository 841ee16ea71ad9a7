"""Object storage that fails for a while: a real S3 server, behind a proxy that injects faults."""

import errno
import os
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cluster.build.resume import lock
from coordinator import Searcher
from latefleet import InvalidArgument, LatefleetError, Unavailable
from latefleet.corpus.documents import read_documents
from latefleet.index.reader import Index
from latefleet.index.verification import verify_index
from latefleet.storage import bucket
from latefleet.storage.checksums import FileRecord, checked_file
from latefleet.storage.locations import open_store
from tests.support.builds import VECTORS, LocalWorkers, build, stored
from tests.support.fleet import Fleet
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("small_units")
OUTAGES = [5, pytest.param(60, marks=pytest.mark.slow)]
NEW = {"id": "new", "text": "", "vectors": VECTORS[1]}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(bucket, "RETRY_SECONDS", -1, raising=False)


@pytest.mark.parametrize("seconds", OUTAGES)
def test_a_build_outlasts_an_outage(proxy, s3, folder, root, seconds):
    def break_once(finished):
        if finished == 3:
            proxy.fail(503, seconds=seconds)

    build([folder], s3, LocalWorkers(break_once))
    build([folder], root)
    assert proxy.failed
    assert stored(s3, manifests=False) == stored(root, manifests=False)


@pytest.mark.parametrize("seconds", OUTAGES)
def test_a_live_write_outlasts_an_outage_and_searches_go_on(proxy, s3, folder, seconds):
    build([folder], s3)
    with Fleet(s3, 1) as fleet, ThreadPoolExecutor() as pool:
        before = fleet.client.search(VECTORS[1]).hits
        proxy.fail(503, seconds=seconds)
        writing = pool.submit(fleet.client.upsert, [NEW])
        eventually(lambda: proxy.failed)
        assert fleet.client.search(VECTORS[1]).hits == before
        assert writing.result().generation == 2
        assert "new" in [hit.id for hit in fleet.client.search(VECTORS[1]).hits]


@pytest.mark.parametrize("fault", ["closed", "reset", 409])
def test_a_commit_that_gets_no_clear_answer_is_made_once(proxy, s3, folder, fault):
    build([folder], s3)
    searcher = Searcher.open(s3)
    proxy.fail(fault, "PUT .*manifests/", times=1)
    written = searcher.upsert([NEW])
    assert len(proxy.failed) == 1
    assert (written.generation, written.existed, Index.open(s3).generation) == (2, 0, 2)


def test_a_conflict_is_a_lost_race_only_if_another_has_won(proxy, s3):
    store = open_store(s3)
    proxy.fail(409, "PUT", times=3)
    assert store.create("key", b"first")
    assert not store.create("key", b"second")
    proxy.fail(409, "PUT")  # as Azure answers for a key that is taken
    assert not store.create("key", b"third")
    assert store.read("key") == b"first"


@pytest.mark.parametrize(
    ("fault", "matching"),
    [("cut", "GET"), ("closed", "POST .*uploadId"), ("reset", "POST .*delete"), (409, "PUT")],
)
def test_a_large_file_outlasts_a_broken_request(proxy, s3, tmp_path, monkeypatch, fault, matching):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    store, content = open_store(s3), os.urandom(6 * 2**20)
    (tmp_path / "file").write_bytes(content)
    assert not store.exists("key")
    proxy.fail(fault, matching, times=5 if fault == "cut" else 1)
    store.put("key", tmp_path / "file")
    assert store.fetch("key").read_bytes() == content
    store.delete(["key"])
    assert proxy.failed and not store.exists("key")


@pytest.mark.parametrize("matching", ["list-type", "GET .*manifests/0", "GET .*segments/"])
def test_an_outage_that_lasts_is_no_damage_and_names_its_code(
    proxy, s3, folder, impatient, matching
):
    build([folder], s3)
    proxy.fail(503, matching)
    for use in (Searcher.open, verify_index):
        with pytest.raises(Unavailable, match=r"503.*SlowDown: On demand") as failure:
            use(s3)
        assert "secret" not in str(failure.value)


@pytest.mark.parametrize("name", ["corpus.jsonl", "corpus.parquet"])
def test_a_corpus_outlasts_an_outage_and_is_not_blamed_for_one(proxy, s3, texts, name, request):
    pq.write_table(pa.table({"id": ["a"], "text": ["b"]}), texts.with_suffix(".parquet"))
    open_store(s3).put(name, texts.with_name(name))
    proxy.fail(503, "GET .*corpus", times=8)
    assert list(read_documents([f"{s3}/{name}"]))
    request.getfixturevalue("impatient")
    proxy.fail(503, "GET .*corpus")
    with pytest.raises(Unavailable, match="SlowDown"):
        list(read_documents([f"{s3}/{name}"]))


def test_a_fault_that_nobody_handles_is_unavailable_in_any_process(proxy, s3, impatient):
    proxy.fail(503)
    with pytest.raises(Unavailable) as failure:
        open_store(s3).read("key")
    copy = pickle.loads(pickle.dumps(failure.value))
    assert isinstance(copy, OSError) and str(copy).startswith(f"{s3}/key: ")


def test_a_disk_that_cannot_be_read_is_no_damage(tmp_path, monkeypatch):
    def away(*arguments):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    (tmp_path / "key").write_bytes(b"whole")
    monkeypatch.setattr(Path, "open", away)
    with pytest.raises(Unavailable, match="cannot be read"):
        checked_file(open_store(tmp_path), "key", FileRecord.of(b"whole"))


def test_a_mistake_is_not_waited_out(proxy, s3, folder, monkeypatch):
    monkeypatch.setattr(bucket.random, "uniform", lambda *_: pytest.fail("it paused"))
    with pytest.raises(FileNotFoundError, match="NoSuchBucket"):
        open_store("s3://absent/index").read("key")
    proxy.fail(501, "PUT")
    with pytest.raises(LatefleetError, match="NotImplemented"):
        build([folder], s3)
    proxy.heal()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(LatefleetError, match="SignatureDoesNotMatch"):
        build([folder], f"{s3}/other")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
        with pytest.raises(LatefleetError, match=address):
            build([folder], s3)


def test_a_lock_is_neither_lost_nor_taken_in_an_outage(proxy, s3, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.2)
    store = open_store(s3)

    def refuse_writes(note):
        proxy.fail(503, "PUT", seconds=4)

    with lock.lock_index(store, print) as check:
        with (
            pytest.raises(InvalidArgument, match="another build"),
            lock.lock_index(store, refuse_writes),
        ):
            pass
        check()
    assert proxy.failed and not store.list()


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_stores_agree_on_keys_and_first_bytes(s3, tmp_path, kind):
    store = open_store(s3 if kind == "bucket" else tmp_path)
    for key in ("a/3", "a/1", "a/2", "ab/0", "b/0"):
        store.write(key, b"" if key == "a/3" else b"content")
    assert store.keys("a") == ["a/1", "a/2", "a/3"]
    assert store.keys("a", after="a/1") == ["a/2", "a/3"]
    assert store.keys("a", after="a/3") == store.keys("absent") == []
    assert [store.read("a/1", n) for n in (0, 3, 99, None)] == [b"", b"con", *[b"content"] * 2]
    assert store.read("a/3", 3) == b""
    with pytest.raises(FileNotFoundError):
        store.read("a/4", 3)
