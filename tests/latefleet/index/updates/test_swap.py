import numpy as np
import pytest

from coordinator import Searcher
from latefleet import InvalidArgument
from latefleet.encoder.checkpoint import resolve
from latefleet.index import writer
from latefleet.index.building import IndexSettings, create_index
from latefleet.index.manifest import WORK
from latefleet.index.reader import Index
from latefleet.index.updates.editor import Editor
from latefleet.index.updates.swap import switch_back, switch_to
from latefleet.index.verification import verify_index
from tests.support.changing import DIM, built, contents, created, document, hasten
from tests.support.tiny_model import write_tiny_model


def editor(location):
    return Editor(Index.open(location))


def versions(location):
    return {id_: int(text.split()[1]) for id_, text in contents(location).items()}


@pytest.fixture(autouse=True)
def without_raw_vectors(monkeypatch):
    monkeypatch.setattr(writer, "keeps_raw", lambda vectors: False)


def rebuild(location, monkeypatch, meanwhile, count=4):
    commit = writer.commit_build
    with monkeypatch.context() as patch:
        patch.setattr(writer, "commit_build", lambda *given: (meanwhile(), commit(*given)))
        built(location, count, nbits=4, overwrite=True, since=Index.open(location).generation)


@pytest.mark.parametrize("compacts", [False, True])
def test_a_rebuild_keeps_the_writes_made_while_it_ran(tmp_path, monkeypatch, compacts):
    own = editor(built(tmp_path, 3))
    own.upsert([document("before", 9), document("d2", 9)])

    def meanwhile():
        (tmp_path / WORK).mkdir()
        own.upsert([document("d0", 7), document("new", 8)])
        own.delete(["d1", "d3"])  # which only the new corpus has
        if compacts:
            own.compact()

    rebuild(tmp_path, monkeypatch, meanwhile)
    assert versions(tmp_path) == {"d0": 7, "d2": 2, "new": 8}
    [new] = Searcher.open(tmp_path).get(["new"], vectors=True)
    assert np.sum(new.vectors * document("new", 8).vectors, axis=1).min() > 0.98


def test_switching_back_keeps_the_writes_since_and_outlasts_clean_up(tmp_path, monkeypatch):
    hasten(monkeypatch)
    own = editor(built(tmp_path, 2))
    own.upsert([document("old", 5)])
    built(tmp_path, 4, nbits=4, overwrite=True, discard_writes=True)
    own.compact()
    own.upsert([document("since", 6)])
    own.delete(["d0"])
    own.compact()
    assert switch_back(Index.open(tmp_path), False).nbits == 2
    own.maintain()
    assert versions(tmp_path) == {"d1": 1, "old": 5, "since": 6}
    assert switch_back(Index.open(tmp_path), False).nbits == 4
    assert versions(tmp_path) == {"d1": 1, "d2": 2, "d3": 3, "since": 6}
    own.compact(drop_previous=True)
    assert verify_index(tmp_path).damaged == {}
    assert len(list(tmp_path.glob("codebooks/*"))) == 1
    with pytest.raises(InvalidArgument, match="nothing to switch back to"):
        switch_back(Index.open(tmp_path), False)


def test_a_write_that_cannot_be_carried_over_stops_the_switch(tmp_path, caplog):
    other, own = Index.open(built(tmp_path / "other", 2)), editor(built(tmp_path / "index", 3))
    own.upsert([document("since", 6)])
    own.compact()
    with pytest.raises(InvalidArgument, match=r"'since' was written in generation 2.*--discard"):
        switch_to(own.index, other, 1, False)
    assert "since" in contents(tmp_path / "index")
    assert switch_to(own.index, other, 1, True).documents == 2
    assert "discarded the upsert of 'since'" in caplog.text


@pytest.mark.parametrize("damaged", ["manifests/*2.json", "changes/*", "segments/*/codes/c/0"])
def test_a_rebuild_replaces_a_damaged_index_unless_that_loses_writes(
    tmp_path, monkeypatch, damaged
):
    def write_and_damage():
        editor(tmp_path).upsert([document("new", 5)])
        max(tmp_path.glob("changes/*"), key=lambda path: path.stat().st_mtime_ns).write_bytes(b"")

    editor(built(tmp_path, 2)).delete(["d0"])
    next(tmp_path.glob(damaged)).write_bytes(b"")
    built(tmp_path, 3, overwrite=True, since=2)
    assert versions(tmp_path) == {"d0": 0, "d1": 1, "d2": 2}
    with pytest.raises(InvalidArgument, match="since generation 3 cannot be carried over"):
        rebuild(tmp_path, monkeypatch, write_and_damage)


def test_a_switch_to_another_model_encodes_later_writes_again(tmp_path):
    for seed, name in enumerate("ab"):
        spec = resolve(
            str(write_tiny_model(tmp_path / f"model-{name}", seed=seed, dim=DIM << seed))
        )
        create_index(tmp_path / name, IndexSettings(encoder=spec.to_json()), spec.dim)
        editor(tmp_path / name).upsert([{"id": name, "text": "the toll of a bridge " * 9}])
    since = Index.open(tmp_path / "a").generation
    editor(tmp_path / "a").upsert([{"id": "late", "text": "river water", "metadata": {"n": 1}}])
    indexes = Index.open(tmp_path / "a"), Index.open(tmp_path / "b")
    with pytest.raises(InvalidArgument, match="--since"):
        switch_to(*indexes, None, False)
    switch_to(*indexes, since, False)
    (tmp_path / "b").rename(tmp_path / "gone")
    searcher = Searcher.open(tmp_path / "a")
    hits = searcher.search("river water").hits
    assert {hit.id: hit.metadata for hit in hits} == {"late": {"n": 1}, "b": {}}
    [fresh] = searcher.rerank("river water", texts=["river water"]).hits
    assert next(h.score for h in hits if h.id == "late") == pytest.approx(fresh.score, rel=0.1)


def test_an_index_that_was_never_written_to_switches_without_since(tmp_path):
    other = built(tmp_path / "other", 3)
    editor(other).delete(["d0"])
    switch_to(Index.open(created(tmp_path / "index")), Index.open(other), None, False)
    assert versions(tmp_path / "index") == {"d1": 1, "d2": 2}


@pytest.mark.parametrize("compacts", [False, True])
def test_a_switch_replays_an_update_onto_the_new_contents_own_vectors(tmp_path, compacts):
    other, own = Index.open(built(tmp_path / "other", 9, nbits=1)), editor(built(tmp_path / "a", 3))
    own.update([{"id": "d1", "metadata": {"tag": "new"}}])
    own.compact() if compacts else None
    switch_to(own.index, other, 1, False)
    [found] = Searcher.open(tmp_path / "a").get(["d1"])
    assert found.metadata == {"n": 1, "tag": "new"} and len(contents(tmp_path / "a")) == 9


@pytest.mark.parametrize("compacts", [False, True])
def test_a_switch_replays_an_upsert_that_changed_nothing_in_the_old_content(tmp_path, compacts):
    spec, wanted = resolve(str(write_tiny_model(tmp_path / "model", dim=DIM))), {"a": "a", "b": "b"}
    for name, texts in (("old", wanted), ("new", {"a": "a", "b": "a river"})):
        create_index(tmp_path / name, IndexSettings(encoder=spec.to_json()), DIM)
        editor(tmp_path / name).upsert([{"id": id_, "text": text} for id_, text in texts.items()])
    own = editor(tmp_path / "old")
    since = own.index.generation
    own.upsert([{"id": id_, "text": text} for id_, text in wanted.items()])
    own.compact() if compacts else None
    switched = switch_to(own.index, Index.open(tmp_path / "new"), since, False)
    assert contents(tmp_path / "old") == wanted and switched.manifest.changes[0].rows == 1
