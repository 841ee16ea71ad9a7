"""Builds into a place that already holds an index, another build, or other files."""

import pytest

from cluster.build.scan import summary
from coordinator import Searcher
from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.index.manifest import WORK
from latefleet.index.reader import Index
from latefleet.index.writer import write_index
from latefleet.storage.folder import Folder
from tests.support.builds import (
    IDS,
    VECTORS,
    LocalWorkers,
    build,
    failing_at,
    interrupt,
    kill,
    stored,
)
from tests.support.stored_indexes import (
    assert_close,
    files_of,
    read_back,
    unit_vectors,
    write_vectors_folder,
)

pytestmark = pytest.mark.usefixtures("small_units")


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_finished_command_finds_the_index_up_to_date(texts, model, root, overwrite):
    first, before = build([texts], root, model=model), files_of(root)
    again = build([texts], root, failing_at(0, AssertionError), model=model, overwrite=overwrite)
    assert (first.up_to_date, again.up_to_date, again.documents) == (False, True, first.documents)
    assert files_of(root) == before
    with pytest.raises(InvalidArgument, match="already holds an index"):
        build([texts], root, model=model, pool=2)
    texts.write_text(texts.read_text().replace("river", "water"))
    with pytest.raises(InvalidArgument, match="already holds an index"):
        build([texts], root, model=model)


def test_overwriting_with_the_same_input_repairs_damage(folder, root):
    build([folder], root)
    whole = stored(root, manifests=False)
    next(root.glob("segments/*/codes/c/0")).write_bytes(b"")
    assert build([folder], root, overwrite=True).generation == 2
    assert whole.items() <= stored(root).items()


def test_overwriting_shows_the_old_index_until_the_commit(folder, tmp_path, root):
    build([folder], root)
    (root / "notes.txt").write_text("mine")
    old = files_of(root)
    other = write_vectors_folder(tmp_path / "other", unit_vectors([60] * 3, seed=1))
    with pytest.raises(InvalidArgument, match=r"already holds an index.*--overwrite"):
        build([other], root)
    assert files_of(root) == old
    interrupt([other], root, overwrite=True)
    seen = []
    watching = LocalWorkers(lambda _: seen.append(Index.open(root).documents))
    assert build([other], root, watching, overwrite=True).resumed
    assert set(seen) == {13}
    assert Index.open(root).documents == 3
    assert old.items() <= files_of(root).items()


def test_a_build_that_lost_the_first_commit_can_replace_the_winner(folder, root):
    def compete(finished):
        if finished == 1:
            write_index(root, [Document("other")], unit_vectors([9]))

    with pytest.raises(InvalidArgument, match=r"another writer committed.*--overwrite"):
        build([folder], root, LocalWorkers(compete))
    report = build([folder], root, overwrite=True)
    assert (report.resumed, report.generation, report.documents) == (True, 2, len(IDS))


def write_to(root, upserted, deleted):
    searcher = Searcher.open(root)
    searcher.upsert([{"id": upserted, "vectors": VECTORS[2]}])
    return searcher.delete([deleted]).generation


def present(root, *ids):
    return [document is not None for document in Searcher.open(root).get(ids)]


@pytest.mark.parametrize("detour", ["none", "a kill in the restart", "a mistake"])
def test_writes_during_a_rebuild_outlast_its_restart(folder, root, tmp_path, monkeypatch, detour):
    build([folder], root)
    interrupt([folder], root, overwrite=True, nbits=1)
    write_to(root, "new", "007")
    if detour == "a mistake":
        twice = write_vectors_folder(tmp_path / "twice", unit_vectors([3, 3]), "aa")
        with pytest.raises(InvalidArgument, match="duplicate id"):
            build([twice], root, overwrite=True)
    elif detour != "none":
        with monkeypatch.context() as patch:
            patch.setattr(Folder, "delete_tree", lambda *_: kill())
            interrupt([folder], root, overwrite=True, nbits=4)
    assert build([folder], root, overwrite=True, nbits=4).nbits == 4
    assert present(root, "new", "007", "NA") == [True, False, True]
    assert not (root / WORK).exists()


def test_since_keeps_later_writes_through_a_resume_and_must_be_a_generation(folder, root):
    build([folder], root)
    exported = write_to(root, "before", "007")
    newest = write_to(root, "after", "NA")
    for wrong in [{"since": 1}, *({"since": n, "overwrite": True} for n in (0, newest + 1))]:
        with pytest.raises(InvalidArgument, match="--since"):
            build([folder], root, **wrong)
    interrupt([folder], root, overwrite=True, since=exported)
    assert build([folder], root, overwrite=True).resumed
    assert present(root, "before", "007", "after", "NA") == [False, True, True, False]


def test_a_folder_or_file_that_is_not_ours_is_never_written(folder):
    before = files_of(folder)
    with pytest.raises(InvalidArgument, match="holds other files"):
        build([folder], folder, overwrite=True)
    with pytest.raises(InvalidArgument, match="is a file"):
        build([folder], folder / "ids.txt", overwrite=True)
    assert files_of(folder) == before


def test_a_second_build_is_refused_while_one_runs(folder, root):
    def compete(finished):
        with pytest.raises(InvalidArgument, match="another build is writing"):
            build([folder], root, overwrite=True, nbits=1)

    build([folder], root, LocalWorkers(compete), nbits=4)
    assert_close(read_back(Index.open(root))[1], VECTORS)


def test_writes_while_a_rebuild_first_compares_its_input_are_kept(
    folder, root, tmp_path, monkeypatch
):
    build([folder], root)
    other, read = write_vectors_folder(tmp_path / "other", VECTORS[::-1], IDS), summary.read_piece

    def read_slowly(piece, options):
        if not present(root, "new")[0]:
            write_to(root, "new", "007")
        return read(piece, options)

    monkeypatch.setattr(summary, "read_piece", read_slowly)
    build([other], root, overwrite=True)
    assert present(root, "new", "007", "NA") == [True, False, True]


@pytest.mark.parametrize("mine", ["segments/talks/a.txt", "codebooks/survey.pdf", "manifests/a"])
def test_a_folder_that_only_shares_a_name_with_ours_is_refused(folder, root, mine):
    Folder(root).write(mine, b"mine")
    with pytest.raises(InvalidArgument, match=f"other files, such as '{mine}'"):
        build([folder], root)
