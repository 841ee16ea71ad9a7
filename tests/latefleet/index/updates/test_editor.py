import errno
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from coordinator import Searcher
from latefleet import InvalidArgument, Unavailable
from latefleet.index import writer
from latefleet.index.history import generations
from latefleet.index.leases import Lease
from latefleet.index.reader import Index
from latefleet.index.updates import cleanup, compaction, policy, writes
from latefleet.index.updates.editor import Editor
from latefleet.index.verification import verify_index
from latefleet.storage.folder import Folder
from tests.support.changing import DIM, built, contents, created, document, hasten
from tests.support.shards import tokens
from tests.support.stored_indexes import files_of
from tests.support.tiny_model import write_tiny_model

ONE = tokens(1, DIM, 0)


def editor(location):
    return Editor(Index.open(location))


@pytest.fixture(params=["folder", "s3"])
def location(request, tmp_path):
    return tmp_path if request.param == "folder" else request.getfixturevalue("s3")


def test_writers_and_a_compactor_lose_none_of_each_others_commits(location):
    def write(name):
        own = editor(location)
        for n in range(12):
            own.upsert([document(f"{name}{n}", n)])
            own.compact() if name == "c" and n % 4 == 1 else own.delete([f"{name}{n - 6}"])

    built(location, 3)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(write, "abc"))
    kept = {f"{name}{n}" for name in "ab" for n in range(6, 12)} | {"d0", "d1", "d2"}
    assert contents(location).keys() == kept | {f"c{n}" for n in (3, *range(6, 12))}
    assert verify_index(location).damaged == {}


def test_a_write_stores_its_own_rows_and_few_files_gather(tmp_path):
    own = editor(built(tmp_path, 400))
    own.set_defaults({})  # the first commit on a base also stores its catalog
    before = files_of(tmp_path)
    own.upsert([document("d1", 77)])
    added = {name: content for name, content in files_of(tmp_path).items() if name not in before}
    assert sorted(name.partition("/")[0] for name in added) == ["changes", "manifests"]
    for n in range(100):
        own.upsert([document(f"new{n}", n)])
    assert len(own.index.manifest.changes) <= 7


def test_writes_during_a_compaction_outlast_it(tmp_path, monkeypatch):
    own, fold = editor(built(tmp_path, 5)), compaction.flush
    own.upsert([document("a", 1), document("b", 1)])

    def interrupted(*arguments):
        editor(tmp_path).upsert([document("a", 2), document("d0", 2)])
        editor(tmp_path).delete(["b", "d1"])
        return fold(*arguments)

    monkeypatch.setattr(compaction, "flush", interrupted)
    own.compact()
    expected = {"a": 2, "d0": 2, "d2": 2, "d3": 3, "d4": 4}
    assert contents(tmp_path) == {id_: f"version {n}" for id_, n in expected.items()}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"id": "x"}, "neither text nor vectors"),
        ({"id": "x", "text": "words"}, "no model to encode"),
        ({"id": "ok", "vectors": ONE}, "'ok' twice"),
        ({"id": 7, "vectors": ONE}, "id must be text"),
        ({"id": "", "vectors": ONE}, "id must be text"),
        ({"id": "\ud800", "vectors": ONE}, "not valid Unicode"),
        ({"id": "x", "vectors": ONE, "title": "t"}, "'title' is none of"),
        ({"id": "x", "vectors": ONE[0]}, "shape"),
        ({"id": "x", "vectors": [["a"]]}, "real numbers"),
        ({"id": "x", "vectors": np.eye(3)}, "dimension 3"),
        ({"id": "x", "vectors": 2 * ONE}, "'x'.*length 2"),
        ({"id": "x", "vectors": np.nan * ONE}, "NaN"),
        ({"id": "x", "vectors": ONE, "metadata": {"a": np.inf}}, "JSON cannot"),
        ({"id": "x", "vectors": ONE, "metadata": {1: 2}}, "JSON cannot"),
        ({"id": "x", "vectors": ONE, "metadata": {"a": [2**2000]}}, "1,024 bits"),
        ({"id": "x", "vectors": ONE, "metadata": []}, "must be an object"),
        ("x", "must be a dict"),
    ],
)
def test_one_bad_document_refuses_the_whole_batch(tmp_path, bad, message):
    own, before = editor(created(tmp_path)), files_of(tmp_path)
    with pytest.raises(InvalidArgument, match=message):
        own.upsert([document("ok"), bad])
    assert files_of(tmp_path) == before


def test_a_full_disk_changes_nothing_and_the_write_can_be_made_again(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    own = editor(built(tmp_path, 2))
    for step in ("write", "create"):
        with monkeypatch.context() as patch, pytest.raises(Unavailable, match="No space"):
            patch.setattr(Folder, step, full)
            own.upsert([document("a")])
    assert own.upsert([document("a")]).generation == 2


def test_clean_up_leaves_what_the_newest_generation_lists(location, monkeypatch):
    own = editor(built(location))
    own.upsert([document("d1", 99)])
    own.delete(["d2"])
    assert own.compact().freed_bytes == 0
    hasten(monkeypatch)
    assert own.compact().freed_bytes > 0
    index = Index.open(location)
    kept = {key for key in index.store.list() if not key.startswith(("manifests", "leases"))}
    assert kept == index.manifest.files().keys()
    assert generations(location) == [index.generation]
    assert len(contents(location)) == 39


def test_readers_that_fill_one_cache_at_once_do_not_disturb_each_other(s3):
    store = Index.open(built(s3, segment_documents=10)).store
    shutil.rmtree(store.folder)
    with ThreadPoolExecutor(6) as threads:
        assert [len(each) for each in threads.map(contents, [s3] * 6)] == [40] * 6


def test_a_node_drops_its_copies_of_objects_that_the_index_has_left(s3, monkeypatch):
    searcher = Searcher.open(built(s3))
    searcher.delete(["d0"])
    monkeypatch.setattr(cleanup, "_UNCACHED_SECONDS", -1)
    searcher.compact()
    index = Index.open(s3)
    assert set() < files_of(index.store.folder).keys() <= index.manifest.files().keys()


def test_clean_up_spares_a_users_files_in_the_indexs_folders(tmp_path, monkeypatch):
    hasten(monkeypatch)
    monkeypatch.setattr("latefleet.index.leases.LEASE_SECONDS", -1)
    own = editor(built(tmp_path))
    folders = ("changes", "segments", "segments/2024", "leases", "manifests")
    theirs = [tmp_path / folder / "notes.json" for folder in folders]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("1")
    own.delete(["d0"])
    assert own.compact().freed_bytes > 0 and all(path.exists() for path in theirs)


def test_a_lease_holds_its_generation_until_it_ends_or_expires(tmp_path, monkeypatch):
    hasten(monkeypatch)
    own = editor(built(tmp_path))
    own.delete(["d0"])
    with Lease(own.index.store, 1) as lease:
        lease.renew()
        own.compact()
        assert Searcher.open(tmp_path, generation=1).get(["d0"]) != [None]
        monkeypatch.setattr("latefleet.index.leases.LEASE_SECONDS", -1)
        own.compact()
        assert generations(tmp_path) == [3]


def test_clean_up_spares_a_commit_whose_lease_ends_as_it_looks(tmp_path, monkeypatch):
    hasten(monkeypatch, pending=10**6)
    own, commit, leased = editor(built(tmp_path)), compaction.commit_next, cleanup.live_leases
    own.delete(["d0"])
    waiting = []

    def commits_late(*arguments, insist):
        own.delete(["d1"])  # so that the compaction's files are older than the newest manifest
        waiting.append(arguments)
        return arguments[0]

    monkeypatch.setattr(compaction, "commit_next", commits_late)
    compaction.compact(own.index, True)
    monkeypatch.setattr(cleanup, "live_leases", lambda s: (commit(*waiting[0]), leased(s))[1])
    cleanup.clean_up(own.index.store)
    assert len(contents(tmp_path)) == 38 and verify_index(tmp_path).damaged == {}


def test_a_number_that_clean_up_freed_is_not_won_again(tmp_path, monkeypatch):
    hasten(monkeypatch)
    stale, applied = editor(built(tmp_path)), writes.grown

    def after_standing_still(*arguments):
        manifest = applied(*arguments)
        monkeypatch.setattr(writes, "grown", applied)
        editor(tmp_path).delete(["d0"])
        editor(tmp_path).compact()
        return manifest

    monkeypatch.setattr(writes, "grown", after_standing_still)
    with pytest.raises(Unavailable, match="stood still"):
        stale.upsert([document("a")])
    assert generations(tmp_path) == [3]
    assert stale.upsert([document("a")]).generation == 4


def test_an_empty_index_grows_through_codebooks_and_then_drops_its_raw_vectors(
    tmp_path, monkeypatch
):
    for module in ("policy", "retraining"):
        monkeypatch.setattr(f"latefleet.index.updates.{module}.STABLE_CODEBOOK_VECTORS", 2000)
    own, sizes = editor(created(tmp_path / "grown")), []
    documents = [document(n, n, 20) for n in range(200)]
    for start in range(0, 200, 10):
        own.upsert(documents[start : start + 10])
        own.maintain()
        sizes.append(own.index.codebook.ncentroids)
    assert sizes == sorted(sizes) and len(set(sizes)) > 4
    assert not any("raw" in each.group.arrays for each in own.index.manifest.segments)
    stored = Searcher.open(tmp_path / "grown").get([each.id for each in documents], vectors=True)
    cosines = [np.sum(a.vectors * b.vectors, 1) for a, b in zip(stored, documents, strict=True)]
    assert np.mean(cosines) > 0.98


def test_an_outgrown_index_of_compressed_vectors_asks_for_a_rebuild(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "keeps_raw", lambda vectors: False)
    own = editor(built(tmp_path, 5))
    own.upsert([document(n, n) for n in range(50)])
    result = own.compact()
    assert not result.renewed and "build it again" in result.advice


def test_an_outgrown_index_of_text_encodes_it_again(tmp_path, monkeypatch):
    from latefleet.encoder.cache import EncoderCache
    from latefleet.encoder.checkpoint import resolve

    spec = resolve(str(write_tiny_model(tmp_path / "model", dim=DIM)))
    own = editor(created(tmp_path / "index", encoder=spec.to_json(), pool=2, truncate=20))
    for module in ("policy", "retraining"):
        monkeypatch.setattr(f"latefleet.index.updates.{module}.STABLE_CODEBOOK_VECTORS", 1)
    texts = [{"id": str(n), "text": f"river {n} bridge {n * n} " * 9} for n in range(60)]
    own.upsert(texts[:5])
    first = own.index.manifest
    assert not policy.has_all_raw(first) and first.vectors <= 5 * 11
    own.upsert(texts[5:])
    assert not own.maintain().renewed and "`latefleet compact`" in own.maintain().advice
    load, encoded = EncoderCache(), []
    encode = (encoder := load(spec.to_json())).encode_passages
    monkeypatch.setattr(
        encoder, "encode_passages", lambda t, n: (encoded.extend(t), encode(t, n))[1]
    )
    assert Editor(own.index, load, reencode_limit=policy.AUTO_REENCODE_LIMIT).maintain().renewed
    assert sorted(encoded) == sorted(each["text"] for each in texts)
    own = editor(tmp_path / "index")
    assert own.index.codebook.ncentroids > 4 * first.codebook.arrays["centroids"].shape[0]
    assert contents(tmp_path / "index") == {each["id"]: each["text"] for each in texts}


def test_an_index_of_the_first_release_takes_writes(tmp_path, request):
    shutil.unpack_archive(request.path.parents[1] / "format-1.zip", tmp_path)
    searcher = Searcher.open(tmp_path / "index")
    searcher.upsert([{"id": "new", "vectors": np.eye(1, 10)}])
    searcher.delete(["d0"])
    searcher.compact()
    assert searcher.search(np.eye(1, 10), 1).hits[0].id == "new"
    assert contents(tmp_path / "index").keys() == {"d1", "d2", "d3", "d4", "new"}


def test_a_document_that_is_fetched_and_sent_back_cannot_lose_its_given_vectors(tmp_path):
    from latefleet.encoder.checkpoint import resolve

    spec = resolve(str(write_tiny_model(tmp_path / "model", dim=DIM)))
    searcher = Searcher.open(created(tmp_path / "index", encoder=spec.to_json()))
    searcher.upsert([document("given"), {"id": "encoded", "text": "a river"}])
    with pytest.raises(InvalidArgument, match="'given' was stored with vectors of its own"):
        searcher.upsert(searcher.get(["given"]))
    assert searcher.upsert(searcher.get(["given"], vectors=True) + searcher.get(["encoded"]))
    assert searcher.upsert([{"id": "given", "text": "another text"}]).existed == 1
