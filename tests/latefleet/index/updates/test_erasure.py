import json
import shutil
import threading
from pathlib import Path

import pytest
from typer.testing import CliRunner

from cluster.cli import app
from coordinator import Searcher
from latefleet import Document, InvalidArgument, Unavailable
from latefleet.index import leases, segment_writer
from latefleet.index.manifest import WORK
from latefleet.index.reader import Index
from latefleet.index.updates import cleanup, compaction, erasure
from latefleet.index.updates.editor import Editor
from latefleet.index.updates.erasure import erase
from latefleet.index.updates.retraining import retrain
from latefleet.index.verification import verify_index
from latefleet.index.writer import write_index
from latefleet.storage.locations import open_store
from tests.support.changing import built, contents, document
from tests.support.stored_indexes import files_of
from tests.support.waiting import eventually

MARK = "zqxjkv"


def editor(location):
    return Editor(Index.open(location))


def secret(n):
    return Document(f"{n}{MARK}", f"a {MARK}", {MARK: [MARK], "n": n}, document(n, n).vectors)


def holders(location):
    store = open_store(location)
    return [key for key in store.list() if MARK.encode() in store.read(key)]


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(erasure, "_POLL_SECONDS", 0.01)


def test_no_byte_of_an_erased_document_is_left_wherever_it_has_been(tmp_path, monkeypatch):
    monkeypatch.setattr(segment_writer, "FEW_DOCUMENTS", 0)  # so that derived arrays are stored
    documents = [secret(0), *(document(n, n, n=n) for n in range(20))]
    for overwrite in (False, True):
        write_index(tmp_path, documents, [d.vectors for d in documents], overwrite=overwrite)
    own, flush = editor(tmp_path), compaction.flush
    own.upsert([secret(1), secret(2), document("edited", secret=MARK)])
    own.compact()
    own.upsert([secret(2), secret(3)])
    own.update([{"id": "edited", "metadata": {"secret": None}}])
    own.delete([secret(n).id for n in range(5)])

    def beside_a_writer(*arguments):
        editor(tmp_path).upsert([document("kept", len(contents(tmp_path)), 99), documents[1]])
        return flush(*arguments)

    monkeypatch.setattr(compaction, "flush", beside_a_writer)
    monkeypatch.setattr(leases, "GRACE_SECONDS", 0)
    assert len(holders(tmp_path)) > 8
    erase(own.index)
    assert holders(tmp_path) == [] and len(contents(tmp_path)) == 22
    assert verify_index(tmp_path).damaged == {}


def test_the_ids_in_a_journal_of_format_1_are_erased(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "format-1-written.zip", tmp_path)
    monkeypatch.setattr(leases, "GRACE_SECONDS", 0)
    own = editor(tmp_path / "index")
    assert own.index.manifest.journal
    erase(own.index)
    assert [path.suffix for path in tmp_path.glob("index/changes/*") if path.suffix != ".json"] == [
        ".journal"
    ]


def test_erasing_waits_for_a_reader_and_says_so_if_it_stays(tmp_path, monkeypatch):
    own = editor(built(tmp_path, 3))
    own.upsert([secret(1)])
    own.delete([secret(1).id])
    monkeypatch.setattr(leases, "GRACE_SECONDS", 0)
    with leases.Lease(own.index.store, 2) as lease:
        lease.renew()
        with monkeypatch.context() as patch, pytest.raises(Unavailable, match="generation 2"):
            patch.setattr(erasure.time, "monotonic", iter(range(0, 10**9, 50)).__next__)
            erase(own.index)
        assert holders(tmp_path)
        erase(own.index, lease.close)
    assert holders(tmp_path) == []


def test_erasing_is_refused_beside_an_unfinished_build(tmp_path):
    (built(tmp_path, 3) / WORK).mkdir()
    with pytest.raises(InvalidArgument, match="unfinished build"):
        erase(Index.open(tmp_path))


def test_an_erased_document_leaves_a_bucket_and_every_nodes_cache(s3, tmp_path, monkeypatch):
    def cached(folder):
        return [name for name, content in files_of(folder).items() if MARK.encode() in content]

    documents = [secret(0), document("kept")]
    write_index(s3, documents, [each.vectors for each in documents])
    editor(s3).upsert([secret(1)])
    store = Searcher.open(s3).root.view.index.store
    another_node = shutil.copytree(store.folder, tmp_path / "cache")
    editor(s3).delete([secret(0).id, secret(1).id])
    monkeypatch.setattr(leases, "GRACE_SECONDS", 0)
    erase(Index.open(s3))
    assert holders(s3) == cached(store.folder) == [] and cached(another_node)
    monkeypatch.setattr(type(store), "folder", another_node)
    monkeypatch.setattr(cleanup, "_UNCACHED_SECONDS", 0.05)
    cleanup.keep_cache_trimmed(store, ended := threading.Event())
    try:
        eventually(lambda: not any(another_node.glob("segments/*")))
        eventually(lambda: not any(another_node.glob("changes/*.safetensors")))
    finally:
        ended.set()
    assert cached(another_node) == []


def test_the_commands_erase_and_then_copy_an_index(tmp_path, monkeypatch):
    own = editor(built(root := tmp_path / "index", 3))
    own.upsert([secret(1)])
    own.delete([secret(1).id])
    monkeypatch.setattr(leases, "GRACE_SECONDS", 0)
    erased, copied = (
        json.loads(CliRunner().invoke(app, [*map(str, words), "--json"]).stdout)
        for words in (["erase", root], ["snapshot", root, tmp_path / "copy"])
    )
    assert (copied["generation"], copied["documents"]) == (erased["generation"], 3)
    assert erased["freed_bytes"] > 0 and holders(tmp_path) == []


def test_a_retraining_that_began_before_the_delete_does_not_bring_it_back(tmp_path, monkeypatch):
    own = editor(built(tmp_path, 3))
    own.upsert([secret(1)])
    before = own.index
    own.delete([secret(1).id])
    monkeypatch.setattr(leases, "GRACE_SECONDS", 0)
    with leases.Lease(before.store, before.generation) as lease:
        lease.renew()

        def end_retraining():
            if Index.open(tmp_path).manifest.epoch == before.manifest.epoch:
                retrain(before, None)
                lease.close()

        erase(own.index, end_retraining)
    assert holders(tmp_path) == [] and len(contents(tmp_path)) == 3
