"""What replacing an index's content does to its earlier writes and its stored settings."""

import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from cluster.cli import app
from coordinator import Searcher
from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.index.reader import Index
from latefleet.index.updates.swap import switch_back, switch_to
from latefleet.index.writer import write_index
from tests.support.builds import IDS, VECTORS, build, failing_at, interrupt
from tests.support.stored_indexes import files_of

pytestmark = pytest.mark.usefixtures("small_units")
REFUSAL = r"upserts or deletes.*--since.*--discard-writes"
TUNED = {"k": 3, "effort": 2.0}


def write(root, **options):
    write_index(root, list(map(Document, IDS)), VECTORS, **options)
    return root


@pytest.fixture(params=["build", "write_index", "switch"])
def overwrite(request, folder, root, tmp_path_factory):
    """Each way to give `root`, which this makes, its first content again."""

    def run(since=None, discard_writes=False, nbits=2):
        options = {"overwrite": True, "since": since, "discard_writes": discard_writes}
        if request.param == "build":
            build([folder], root, nbits=nbits, **options)
        elif request.param == "write_index":
            write(root, nbits=nbits, **options)
        else:
            other = Index.open(write(tmp_path_factory.mktemp("other"), nbits=nbits))
            switch_to(Index.open(root), other, since, discard_writes)

    write(root)
    return run


def delete(root, id_):
    return Searcher.open(root).delete([id_]).generation


def absent(root):
    return {id_ for id_, found in zip(IDS, Searcher.open(root).get(IDS), strict=True) if not found}


@pytest.mark.parametrize("compacts", [False, True])
def test_writes_are_refused_until_a_replacement_has_settled_them(root, overwrite, compacts):
    def assert_refused():
        if compacts:
            Searcher.open(root).compact()
        before = files_of(root)
        with pytest.raises(InvalidArgument, match=REFUSAL):
            overwrite()
        assert files_of(root) == before

    exported = delete(root, "007")
    delete(root, "NA")
    assert_refused()
    overwrite(since=exported)
    assert absent(root) == {"NA"}
    assert_refused()  # that delete was carried over, and the corpus still lacks it
    overwrite(discard_writes=True)
    assert absent(root) == set()
    overwrite(nbits=4)
    switch_back(Index.open(root), False)
    overwrite(since=delete(root, "d0"))
    overwrite(nbits=1)
    assert Index.open(root).nbits == 1


def test_writes_that_switching_back_restores_count_again(root, overwrite):
    delete(root, "007")
    overwrite(discard_writes=True)
    switch_back(Index.open(root), False)
    with pytest.raises(InvalidArgument, match=REFUSAL):
        overwrite()


def test_writes_that_came_with_a_switch_count(root, tmp_path, overwrite):
    delete(write(tmp_path / "other"), "007")
    switch_to(Index.open(root), Index.open(tmp_path / "other"), None, False)
    with pytest.raises(InvalidArgument, match=REFUSAL):
        overwrite()


@pytest.mark.parametrize("by_switch", [False, True])
def test_the_same_corpus_discards_upserts_that_left_no_changes(folder, root, tmp_path, by_switch):
    """A new codebook and a switch both fold them in, and begin an epoch as a build does."""
    build([folder], root)
    written = shutil.copytree(root, tmp_path / "other") if by_switch else root
    vectors = np.concatenate(VECTORS)[: 2 if by_switch else None]
    with Searcher.open(written) as searcher:
        searcher.upsert([Document("007", "upserted", vectors=vectors)])
    if by_switch:
        switch_to(Index.open(root), Index.open(written), None, False)
    assert not Index.open(root).manifest.changes
    build([folder], root, overwrite=True, discard_writes=True)
    assert not Searcher.open(root).get(["007"])[0].text


def test_writes_that_are_too_damaged_to_read_count(root, overwrite):
    delete(root, "007")
    (root / Index.open(root).manifest.changes[0].path).write_bytes(b"")
    with pytest.raises(InvalidArgument, match=r"too damaged to tell.*--discard-writes"):
        overwrite()


def test_a_refusal_comes_before_any_work_and_in_a_dry_run(folder, root):
    delete(write(root), "007")
    with pytest.raises(InvalidArgument, match=REFUSAL):
        build([folder / "absent"], root, failing_at(0, AssertionError), overwrite=True)
    command = f"build {folder} --index {root} --overwrite --dry-run"
    assert "--discard-writes" in str(CliRunner().invoke(app, command).exception)
    for flag in ("--since 1", "--discard-writes"):
        assert CliRunner().invoke(app, f"{command} {flag}").exit_code == 0


def test_a_resumed_build_keeps_later_writes_and_discards_only_if_told_again(folder, root):
    delete(write(root), "007")
    interrupt([folder], root, overwrite=True, discard_writes=True)
    delete(root, "NA")
    with pytest.raises(InvalidArgument, match=REFUSAL):
        build([folder], root, overwrite=True)
    assert build([folder], root, overwrite=True, discard_writes=True).resumed
    assert absent(root) == {"NA"}


def test_stored_settings_are_kept_for_like_vectors_and_else_named(root, overwrite, caplog):
    Searcher.open(root).set_defaults(TUNED)
    overwrite()
    assert Index.open(root).manifest.search_defaults == TUNED
    assert "dropped" not in caplog.text
    overwrite(nbits=4)
    assert Index.open(root).manifest.search_defaults == {"k": 3}
    assert "dropped the stored search settings effort=2.0" in caplog.text
    assert switch_back(Index.open(root), False).manifest.search_defaults == TUNED


def test_a_switch_prefers_the_settings_of_the_new_content_and_says_so(root, tmp_path, caplog):
    Searcher.open(write(root)).set_defaults(TUNED)
    Searcher.open(write(tmp_path / "other")).set_defaults({"ndocs": 9})
    switched = switch_to(Index.open(root), Index.open(tmp_path / "other"), None, False)
    assert switched.manifest.search_defaults == {"ndocs": 9}
    assert "k=3, effort=2.0, because the new content has settings of its own" in caplog.text


def test_a_rebuild_that_names_no_model_does_not_change_to_the_default_one(texts, root, model):
    build([texts], root, model=model)
    with pytest.raises(InvalidArgument, match=r"uses the model .*--model"):
        build([texts], root, overwrite=True)
