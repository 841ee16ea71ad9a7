"""An index is replaced or restored under those who serve and write it."""

import shutil
from math import inf
from threading import current_thread

import pytest

from coordinator import Searcher
from latefleet import DamagedIndex, InvalidArgument, Unavailable
from latefleet.index import reader
from latefleet.index.reader import Index
from latefleet.index.updates import compaction
from latefleet.index.updates.cleanup import clean_up
from latefleet.index.updates.editor import Editor
from latefleet.storage.folder import Folder
from latefleet.storage.locations import open_store
from tests.support.changing import DIM, built, contents, document, hasten
from tests.support.fleet import Fleet
from tests.support.shards import tokens
from tests.support.stored_indexes import files_of
from tests.support.waiting import eventually

QUERY = tokens(6, DIM, 1000)


def found(target):
    return {hit.id: hit.text for hit in target.search(QUERY, 100).hits}


def copy_over(source, target):
    """As `cp -r`, but without rewriting a file that is mapped."""
    for name, content in files_of(source).items():
        open_store(target).write(name, content)


def move_into_place(source, target):
    shutil.rmtree(target.with_name("old"), ignore_errors=True)
    target.rename(target.with_name("old"))
    source.rename(target)


@pytest.fixture(params=["served", "in process"])
def live(request, tmp_path):
    built(tmp_path / "live")
    if request.param == "served":
        with Fleet(tmp_path / "live") as fleet:
            yield fleet.client
    else:
        yield Searcher.open(tmp_path / "live", 2)


@pytest.mark.parametrize("replace", [copy_over, move_into_place])
def test_a_write_goes_to_the_build_that_took_the_indexs_place(live, tmp_path, replace):
    replace(built(tmp_path / "new", 7), tmp_path / "live")
    assert live.upsert([document("a")]).documents == 8
    assert found(live) == contents(tmp_path / "live") and len(found(live)) == 8


def test_a_build_copied_into_a_later_generation_is_refused_and_kept(live, tmp_path, monkeypatch):
    root = tmp_path / "live"
    live.delete(["d0"])
    copy_over(built(tmp_path / "new", 7), root)
    hasten(monkeypatch)
    before = files_of(root)
    store, upsert = open_store(root), lambda: live.upsert([document("a")])
    for call in (upsert, lambda: Index.open(root), lambda: clean_up(store)):
        with pytest.raises(DamagedIndex, match=r"holds two indexes.*from 2 on"):
            call()
    assert files_of(root) == before and len(found(live)) == 39
    (root / f"manifests/{2:020}.json").unlink()
    assert upsert().documents == len(found(live)) == 8


def test_a_changed_copy_of_the_same_index_is_not_mixed_with_it(tmp_path):
    root, fork = built(tmp_path / "live"), tmp_path / "fork"
    shutil.copytree(root, fork)
    Editor(Index.open(fork)).delete(["d9"])
    for n in range(2):
        Editor(Index.open(root)).delete([f"d{n}"])
    copy_over(fork, root)
    with pytest.raises(DamagedIndex, match="holds two indexes"):
        Index.open(root)


def test_a_copy_whose_files_came_in_any_order_opens(tmp_path):
    own = Editor(Index.open(built(tmp_path / "live")))
    for n in range(4):
        own.delete([f"d{n}"])
    for name, content in reversed(files_of(tmp_path / "live").items()):
        if not name.endswith("03.json"):  # as where clean-up came between two syncs
            open_store(tmp_path / "copy").write(name, content)
    assert Editor(Index.open(tmp_path / "copy")).compact().generation == 6


@pytest.mark.parametrize("later_writes", [0, 2, 5])
def test_a_restored_copy_is_followed_and_never_mixed_with_what_it_replaced(
    live, tmp_path, later_writes
):
    root, backup = tmp_path / "live", tmp_path / "backup"
    live.delete(["d0"])
    shutil.copytree(root, backup)
    for n in range(2):
        live.upsert([document(f"lost{n}", n)])
    for n in range(later_writes):  # which use the same generation numbers, and then higher ones
        Editor(Index.open(backup)).upsert([document(f"kept{n}", n)])
    move_into_place(backup, root)
    if isinstance(live, Searcher):
        live.refresh()
    eventually(lambda: found(live) == contents(root))
    assert live.get(["lost0"]) == [None]
    assert live.upsert([document("new")]).generation == 3 + later_writes
    assert found(live) == contents(root) and len(found(live)) == 40 + later_writes
    eventually(lambda: sum(row.documents for row in live.status().shards) == 40 + later_writes)


def test_a_server_says_that_it_was_restored_and_refuses_a_generation_that_is_gone(tmp_path):
    root = built(tmp_path / "live")
    shutil.copytree(root, tmp_path / "backup")
    with Fleet(root) as fleet:
        written = fleet.client.delete(["d0"]).generation
        move_into_place(tmp_path / "backup", root)
        eventually(lambda: fleet.client.status().generation == 1)
        with pytest.raises(InvalidArgument, match="restored or replaced"):
            fleet.client.search(QUERY, min_generation=written)
        assert len(fleet.client.search_batch([QUERY], 100)[0].hits) == 40
        [line] = [line for line in fleet.log() if line["event"] == "index_replaced"]
        assert (line["generation"], line["was"]) == (1, 2)


def test_a_compaction_is_not_committed_to_the_index_that_replaced_its_own(tmp_path, monkeypatch):
    root, other, commit = built(tmp_path / "a"), built(tmp_path / "b", 7), compaction.commit_next
    for each in (root, other):
        Editor(Index.open(each)).delete(["d0"])
    monkeypatch.setattr(
        compaction, "commit_next", lambda *a, **k: (copy_over(other, root), commit(*a, **k))[1]
    )
    with pytest.raises(Unavailable, match="replaced"):
        Editor(Index.open(root)).compact()
    assert len(contents(root)) == 6


def test_a_new_generation_is_found_though_its_name_is_remembered_as_missing(tmp_path, monkeypatch):
    """As on NFS, where only listing the folder makes a client look again."""
    index = Index.open(built(tmp_path))
    Editor(index).delete(["d0"])
    exists = type(index.store).exists
    monkeypatch.setattr(
        type(index.store), "exists", lambda s, key: exists(s, key) and "02.json" not in key
    )
    assert index.newest().generation == 2


def test_a_write_that_a_remembered_name_misleads_takes_the_next_number(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_LISTED_SECONDS", inf)
    own = Editor(Index.open(built(tmp_path)))
    own.delete(["d0"])
    Editor(Index.open(tmp_path)).delete(["d1"])
    exists = Folder.exists
    monkeypatch.setattr(Folder, "exists", lambda s, key: exists(s, key) and "03.json" not in key)
    assert own.delete(["d2"]).generation == 4 and len(contents(tmp_path)) == 37


def test_writes_in_quick_succession_do_not_each_list_the_manifests(live, monkeypatch):
    monkeypatch.setattr(reader, "_LISTED_SECONDS", inf)
    live.upsert([document("a")])
    listers, keys = [], Folder.keys
    monkeypatch.setattr(
        Folder, "keys", lambda *given: (listers.append(current_thread().name), keys(*given))[1]
    )
    live.upsert([document("b")])
    live.delete(["a"])
    assert set(listers) <= {"follower", "lease"} and len(found(live)) == 41


@pytest.mark.parametrize("writes", [0, 2])
def test_two_indexes_are_told_apart_whatever_the_times_of_their_files(
    tmp_path, monkeypatch, writes
):
    """`chown -R` and `cp -al` change them all."""
    root, new = built(tmp_path / "live"), built(tmp_path / "new", 7)
    for each, count in ((root, 5), (new, writes)):
        for n in range(count):
            Editor(Index.open(each)).delete([f"d{n}"])
    copy_over(new, root)
    listed = Folder.list
    monkeypatch.setattr(
        Folder,
        "list",
        lambda *given: {
            key: entry._replace(modified=n)
            for n, (key, entry) in enumerate(sorted(listed(*given).items()))
        },
    )
    hasten(monkeypatch)
    with pytest.raises(DamagedIndex, match=f"holds two indexes.*from {writes + 2} on"):
        clean_up(open_store(root))
