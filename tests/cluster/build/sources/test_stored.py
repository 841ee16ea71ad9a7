"""Builds whose corpus is an index."""

import numpy as np
import pytest

from cluster.build import steps
from cluster.build.preview import preview_build
from cluster.build.sources import stored as stored_source
from coordinator import Searcher
from latefleet.api.errors import InvalidArgument
from latefleet.encoder.checkpoint import resolve
from latefleet.index import building
from latefleet.index.manifest import WORK
from latefleet.index.reader import Index
from tests.support.builds import IDS, LocalWorkers, build, failing_at, stored
from tests.support.stored_indexes import assert_close, unit_vectors
from tests.support.tiny_model import write_tiny_model

pytestmark = pytest.mark.usefixtures("small_units")


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(stored_source, "_MOST_IN_A_PART", 5)


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp("other"), dim=32))


def contents(root):
    with Searcher.open(root) as searcher:
        return {each.id: (each.text, each.metadata) for each in searcher.scan()}


def write(root, upserts=(), deletes=()):
    with Searcher.open(root) as searcher:
        searcher.upsert(upserts)
        searcher.delete(deletes)


def test_an_index_gives_the_bytes_that_its_corpus_does_with_its_own_settings(texts, model, root):
    build([texts], first := root.with_name("first"), model=model, nbits=4, pool=2)
    assert build([first], root, command=preview_build).documents == Index.open(first).documents
    build([first], root)
    assert stored(root, False) == stored(first, False)
    assert Index.open(root).encoder == resolve(model).to_json()


def test_a_rebuild_from_files_keeps_nbits_and_pooling_unless_told(folder, root):
    build([folder], root, nbits=4, pool=2)
    kept = build([folder], root, overwrite=True, seed=1)
    told = build([folder], root, overwrite=True, nbits=1, pool=1)
    assert (kept.nbits, kept.pool, told.nbits, told.pool) == (4, 2, 1, 1)


def test_an_index_changes_its_model_in_place_and_keeps_writes_from_before_and_meanwhile(
    texts, model, other_model, root
):
    build([texts], root, model=model)
    write(root, [{"id": "t3", "text": "a new river"}, {"id": "a", "text": "toll"}], ["t4"])

    def write_once(finished):
        if finished == 2:  # while it is being read
            write(root, [{"id": "b", "text": "bridge", "metadata": {"late": True}}], ["t20"])
        if steps.compress_units in workers.finished:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build([root], root, workers := LocalWorkers(write_once), model=other_model)
    write(root, [{"id": "c", "text": "water"}], ["a"])
    with Searcher.open(root) as searcher:
        searcher.compact()
    expected = contents(root)
    report = build([root], root, model=other_model)
    assert (report.resumed, report.dim) == (True, 32)
    assert contents(root) == expected
    assert Searcher.open(root).search("bridge", ids=["b"]).hits[0].metadata == {"late": True}


def test_writes_that_a_rebuild_from_the_index_took_in_are_still_guarded(texts, model, root):
    build([texts], root, model=model)
    write(root, [{"id": "a", "text": "toll"}], ["t4"])
    build([root], root, nbits=1)
    build([root], copy := root.with_name("copy"))
    for index in (root, copy):
        with pytest.raises(InvalidArgument, match="has taken upserts or deletes"):
            build([texts], index, model=model, overwrite=True)
    with pytest.raises(InvalidArgument, match="drop --since"):
        build([root], root, since=1)


def test_given_vectors_are_kept_with_the_same_model_and_replaced_by_text_with_another(
    texts, model, other_model, root, monkeypatch
):
    monkeypatch.setattr(building, "_MAX_RAW_VECTORS", 0)
    build([texts], root, model=model, nbits=4)
    vectors = unit_vectors([30, 9])
    given = [{"id": "both", "text": "river", "vectors": vectors[0]}]
    write(root, [*given, {"id": "bare", "vectors": vectors[1]}], ["t4"])
    for pool in (2, 1):  # the second shows that the first kept them uncompressed
        build([root], root, pool=pool)
        kept = Searcher.open(root).get(["both", "bare"], vectors=True)
        assert_close([each.vectors for each in kept], vectors)
    expected = contents(root)
    with pytest.raises(InvalidArgument, match="'bare' was given vectors and no text"):
        build([root], root, model=other_model)
    assert not (root / WORK).exists()
    report = build([root], root, model=other_model, skip_bad_rows=True)
    assert ["'bare'" in row["cause"] for row in report.skipped_rows] == [True]
    assert contents(root) == {id_: each for id_, each in expected.items() if id_ != "bare"}
    assert np.shape(Searcher.open(root).get(["both"], vectors=True)[0].vectors) == (4, 32)


def test_given_vectors_are_never_compressed_twice(folder, root, monkeypatch):
    build([folder], small := root.with_name("small"))
    assert build([small], root, nbits=4).documents == len(IDS)
    monkeypatch.setattr(building, "_MAX_RAW_VECTORS", 0)
    build([folder], large := root.with_name("large"))
    with pytest.raises(InvalidArgument, match="'NA' was given vectors that are kept only compr"):
        build([large], large, failing_at(9, AssertionError), nbits=4)
