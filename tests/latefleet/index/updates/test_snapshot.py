import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.cli.target import target_status
from latefleet import DamagedIndex, InvalidArgument
from latefleet.index import leases
from latefleet.index.history import generations
from latefleet.index.reader import Index
from latefleet.index.updates import snapshot as snapshots
from latefleet.index.updates.editor import Editor
from latefleet.index.updates.snapshot import snapshot
from latefleet.index.updates.swap import switch_to
from latefleet.index.verification import verify_index
from tests.support.changing import built, contents, document, hasten
from tests.support.stored_indexes import files_of


def editor(location):
    return Editor(Index.open(location))


@pytest.fixture
def root(tmp_path):
    editor(built(tmp_path / "index", 10)).upsert([document("new", 5)])
    return tmp_path / "index"


def test_100_snapshots_during_writes_and_compactions_each_equal_one_generation(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(leases, "GRACE_SECONDS", 0)
    root, ended, turn = built(tmp_path / "index", 10), threading.Event(), threading.Semaphore(0)
    states, bases = {1: contents(root)}, set()

    def write():
        own, state, n = editor(root), states[1], 0
        while turn.acquire() and not ended.is_set():
            n, id_ = n + 1, f"d{n * 7 % 13}"
            if n % 8 == 0:
                own.compact()
            elif n % 3:
                own.upsert([document(id_, n)])
                state = state | {id_: f"version {n}"}
            else:
                own.delete([id_])
                state = {key: text for key, text in state.items() if key != id_}
            states.update(dict.fromkeys(range(max(states) + 1, own.index.generation + 1), state))

    taken = []
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(write)
        try:
            for n in range(100):
                turn.release()
                result = snapshot(root, copy := tmp_path / f"copy-{n // 10}")
                assert verify_index(copy).damaged == {}
                taken.append((result.generation, contents(copy)))
                bases.add(Index.open(copy).manifest.base)
        finally:
            ended.set()
            turn.release()
        writing.result()
    assert all(states[generation] == held for generation, held in taken) and len(bases) > 3


def test_a_snapshot_starts_again_if_clean_up_overtakes_it(root, tmp_path, monkeypatch):
    hasten(monkeypatch, pending=10**6)
    earlier = snapshots._earlier_snapshot

    def overtaken(*arguments):
        monkeypatch.setattr(snapshots, "_earlier_snapshot", earlier)
        editor(root).compact()
        return earlier(*arguments)

    monkeypatch.setattr(snapshots, "_earlier_snapshot", overtaken)
    assert snapshot(root, tmp_path / "copy").generation == 3
    assert contents(tmp_path / "copy") == contents(root)


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_a_repeated_snapshot_copies_only_what_is_new(root, tmp_path, request, monkeypatch, kind):
    hasten(monkeypatch)
    copy = tmp_path / "copy" if kind == "folder" else request.getfixturevalue("s3")
    first = snapshot(root, copy)
    assert first.copied_bytes > 0.7 * first.bytes and snapshot(root, copy).copied_bytes == 0
    editor(root).delete(["d0"])
    second = snapshot(root, copy)
    assert 0 < second.copied_bytes < first.copied_bytes / 4
    assert generations(copy) == [second.generation] and contents(copy) == contents(root)
    snapshot(copy, tmp_path / "back")
    shutil.rmtree(root)
    assert len(contents(tmp_path / "back")) == second.documents == 10


def test_a_snapshot_is_restored_by_serving_it_or_by_a_switch(root, tmp_path):
    built(root, 4, overwrite=True, since=1)
    snapshot(root, copy := tmp_path / "copy")
    assert len(list(copy.glob("codebooks/*"))) == 1
    editor(root).delete(["d0", "new"])
    switch_to(Index.open(root), Index.open(copy), None, True)
    assert contents(root) == contents(copy) and "new" in contents(root)
    assert editor(copy).delete(["d0"]).documents == 4 and verify_index(copy).damaged == {}


@pytest.mark.parametrize("name", ["changes/*", "segments/*/residuals/c/0/0", "codebooks/*/*.json"])
@pytest.mark.parametrize("damage", ["missing", "altered"])
def test_a_damaged_copy_fails_status_and_the_next_snapshot_mends_it(root, tmp_path, name, damage):
    snapshot(root, copy := tmp_path / "copy")
    path = next(copy.glob(name))
    path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(DamagedIndex, match=path.name):
        target_status(str(copy), {})
    assert verify_index(root).damaged == {}
    assert snapshot(root, copy).copied_bytes == path.stat().st_size
    assert target_status(str(copy), {}).documents == 11


def test_a_snapshot_overwrites_nothing_but_an_earlier_one(root, tmp_path):
    shutil.copytree(root, tmp_path / "earlier")
    snapshot(root, tmp_path / "written")
    editor(tmp_path / "written").delete(["d1"])
    editor(root).delete(["d0"])
    snapshot(root, tmp_path / "later")
    built(tmp_path / "other", 3)
    before = files_of(tmp_path)
    for source, place, message in [
        (root, tmp_path, "other files"),
        (root, root, "within the index"),
        (root, root / "copy", "within the index"),
        (root, tmp_path / "other", "another index"),
        (root, tmp_path / "written", "has been written to"),
        (tmp_path / "earlier", tmp_path / "later", "generation 3"),
        (tmp_path / "absent", tmp_path / "new", "there is no index"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            snapshot(source, place)
    assert files_of(tmp_path) == before
