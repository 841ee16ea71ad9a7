"""What clean-up removes follows from manifests and leases alone, and it needs no free space."""

import errno
import os
import shutil
import subprocess
import sys
import threading

import pytest

from coordinator import Searcher
from latefleet import Unavailable
from latefleet.index import leases
from latefleet.index.history import generations
from latefleet.index.reader import Index
from latefleet.index.updates import compaction, policy
from latefleet.index.updates.cleanup import clean_up
from latefleet.index.updates.editor import Editor
from latefleet.index.verification import verify_index
from tests.support.changing import built, contents, document, hasten
from tests.support.stored_indexes import files_of


def before_the_commit(monkeypatch, meanwhile):
    commit = compaction.commit_next
    monkeypatch.setattr(
        compaction, "commit_next", lambda *a, **k: (meanwhile(), commit(*a, **k))[1]
    )


def limit_disk(monkeypatch, folder, room):
    """Files fail to sync once `folder` has grown by `room` bytes."""

    def used():
        return sum(map(len, files_of(folder).values()))

    def fsync(descriptor):
        if used() > limit and os.path.isfile(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, "No space left on device")

    limit = used() + room
    monkeypatch.setattr(os, "fsync", fsync)


def test_linking_an_index_during_a_compaction_costs_it_no_file(tmp_path, monkeypatch):
    hasten(monkeypatch, pending=10**6)
    own = Editor(Index.open(root := built(tmp_path / "index")))
    own.delete(["d0"])

    def snapshot():
        shutil.copytree(root, tmp_path / "snap", copy_function=os.link)
        for manifest in root.glob("manifests/*"):  # as if they were the last to be linked
            manifest.chmod(0o644)
        clean_up(own.index.store)

    before_the_commit(monkeypatch, snapshot)
    own.compact()
    assert len(contents(root)) == 39 and verify_index(root).damaged == {}
    assert len(contents(tmp_path / "snap")) == 39


def test_file_times_neither_hasten_nor_delay_clean_up(tmp_path, monkeypatch):
    own = Editor(Index.open(built(tmp_path)))
    own.delete(["d0"])
    own.compact()
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, 0))
    assert clean_up(own.index.store) == 0
    recorded = own.index.manifest.committed
    monkeypatch.setattr("time.time", lambda: recorded + leases.GRACE_SECONDS + 1)
    assert clean_up(own.index.store) > 0 and generations(tmp_path) == [3]


def test_a_commit_is_refused_if_its_files_have_gone(tmp_path, monkeypatch):
    own = Editor(Index.open(built(tmp_path)))
    own.delete(["d0"])
    before_the_commit(monkeypatch, lambda: next(tmp_path.glob("segments/*-*/codes/c/0")).unlink())
    with pytest.raises(Unavailable, match="codes/c/0 was removed before its commit"):
        own.compact()
    assert generations(tmp_path) == [1, 2] and len(contents(tmp_path)) == 39


@pytest.mark.parametrize("call", ["upsert", "compact"])
def test_a_disk_that_old_generations_filled_recovers(tmp_path, monkeypatch, call):
    own = Editor(Index.open(built(tmp_path)))
    for n in range(4):
        own.delete([f"d{n}"])
        own.compact()
    own.delete(["d4"])
    limit_disk(monkeypatch, tmp_path, 0)
    change = own.compact if call == "compact" else lambda: own.upsert([document("d5", 99)])
    with pytest.raises(Unavailable, match="No space"):
        change()
    hasten(monkeypatch)
    assert change().generation == 11 and len(contents(tmp_path)) == 35


@pytest.mark.parametrize("call", ["upsert", "compact"])
def test_a_change_that_fills_the_disk_takes_its_files_back(tmp_path, monkeypatch, call):
    own = Editor(Index.open(built(tmp_path)))
    own.delete(["d0"])
    before = files_of(tmp_path)
    for room in range(0, 10**6, 1500):
        with monkeypatch.context() as patch:
            limit_disk(patch, tmp_path, room)
            try:
                own.compact() if call == "compact" else own.upsert([document("a", length=50)])
                break
            except Unavailable:
                left = files_of(tmp_path).keys() - before.keys()
                assert all(name.startswith("changes/") for name in left)
                assert call == "compact" or not left
    assert room and own.index.generation == 3


def test_what_a_killed_writer_left_goes_when_its_lease_ends(tmp_path, monkeypatch):
    own = Editor(Index.open(built(tmp_path)))
    own.delete(["d0"])
    before = files_of(tmp_path).keys()
    program = (
        "import os, sys; from latefleet.index.reader import Index; "
        "from latefleet.index.updates import compaction; "
        "compaction.journal.with_writes = lambda *given: os._exit(9); "
        "compaction.compact(Index.open(sys.argv[1]), True)"
    )
    assert subprocess.call([sys.executable, "-c", program, tmp_path]) == 9
    assert clean_up(own.index.store) == 0 and list(tmp_path.glob(".staging-*"))
    monkeypatch.setattr(leases, "LEASE_SECONDS", -1)
    assert clean_up(own.index.store) > 0 and not list(tmp_path.glob(".staging-*"))
    assert files_of(tmp_path).keys() == before


def test_a_local_write_does_not_wait_for_the_compaction_that_it_makes_due(tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "_PENDING_VECTORS", (10, 10))
    release, writer = threading.Event(), threading.current_thread()
    before_the_commit(monkeypatch, lambda: threading.current_thread() is writer or release.wait(60))
    with Searcher.open(built(tmp_path)) as searcher:
        for n in range(3):
            searcher.upsert([document(f"new{n}", n, 20)])
        assert Index.open(tmp_path).manifest.base == 1 and searcher.status().documents == 43
        release.set()
    assert not Index.open(tmp_path).manifest.changes
    assert searcher.delete(["d0"]).documents == len(contents(tmp_path)) == 42


def test_a_process_that_ends_finishes_its_compaction(tmp_path):
    program = (
        "import sys; from coordinator import Searcher; "
        "Searcher.open(sys.argv[1]).delete([f'd{n}' for n in range(10, 20_000)])"
    )
    subprocess.check_call([sys.executable, "-c", program, built(tmp_path)])
    assert Index.open(tmp_path).manifest.segments[0].documents == 10


def test_a_small_write_to_a_large_index_never_waits_for_a_codebook(tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "_QUICK_VECTORS", 0)
    own = Editor(Index.open(built(tmp_path, 4)))
    first = own.index.manifest.codebook
    for n in range(20):
        own.upsert([document(f"new{n}", n)])
    assert own.index.manifest.codebook == first
    own.upsert([document(f"many{n}", n) for n in range(20)])
    assert own.index.manifest.codebook != first
