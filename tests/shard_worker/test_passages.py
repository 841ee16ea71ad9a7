"""A document of several passages is one hit, which scores as its best passage."""

import tempfile
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latefleet.api.filters import check_filter
from latefleet.api.settings import SearchSettings
from latefleet.api.shard_results import TO_THE_END, Detail
from latefleet.api.specs import EVERYTHING, FieldSelection, Scope
from latefleet.index.derived import bitsets
from shard_worker import reference
from shard_worker.cuda.device import Interpreter
from tests.support.interpreter import interpreted
from tests.support.passages import DIM, Library
from tests.support.shards import tokens


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Library(tmp_path_factory.mktemp("index"), [1, 3, 1, 40, 2, 1, 1, 7] * 12)


def best_passages(library, query):
    """Each id's best score, and that of each of its spans, by NumPy."""
    best = {}
    for id_, (stored, passages) in library.stored.items():
        passages = passages if len(passages) else np.array([[len(stored.codes), 0, TO_THE_END]])
        scores = reference.rescore(library.codebook, query, stored, np.cumsum([0, *passages[:, 0]]))
        best[id_] = scores.max(), dict(zip(map(tuple, passages[:, 1:]), scores, strict=True))
    return best


def assert_best(found, best):
    assert len(set(found.ids)) == len(found.ids)
    assert found.scores == pytest.approx([best[id_][0] for id_ in found.ids], abs=2e-4)
    spans = zip(found.ids, map(tuple, found.contents.spans), strict=True)
    assert found.scores == pytest.approx([best[id_][1][span] for id_, span in spans], abs=2e-4)
    assert found.scores.tolist() == sorted(found.scores, reverse=True)


@given(
    settings=st.builds(
        SearchSettings,
        k=st.sampled_from([1, 10, 200]),
        ncells=st.sampled_from([None, 1]),
        max_vectors=st.sampled_from([None, 1]),
        exhaustive=st.booleans(),
    ),
    shards=st.sampled_from([(0, 1), (1, 3)]),
    below=st.sampled_from([None, 0, 30]),
    detail=st.sampled_from([Detail.DOCUMENTS, Detail.ESTIMATES]),
    seed=st.integers(0, 3),
)
def test_hits_are_distinct_and_score_as_their_best_passage(
    library, settings, shards, below, detail, seed
):
    shard, query = library.shard(*shards), tokens(8, DIM, 9000 + seed)
    scope = EVERYTHING if below is None else Scope(check_filter({"n": {"lt": below}}))
    best = best_passages(library, query)
    found = shard.search_batch([query], settings, scope, Detail.DOCUMENTS)
    assert_best(found, best)
    assert len(found.ids) == min(settings.k, shard.count(scope))
    assert shard.search_batch([query], settings, scope, detail).ids == found.ids
    if settings.exhaustive:
        held = shard.scan(scope, "", 1000, FieldSelection(())).ids
        assert set(found.ids) == set(sorted(held, key=lambda id_: -best[id_][0])[: settings.k])


def test_a_document_with_all_the_best_passages_leaves_room_for_others(tmp_path):
    library = Library(tmp_path, [1] * 30 + [300], alike=True)
    query = library.codebook.decompress(library.stored["d30"][0])[:8]
    found = library.shard().search_batch([query], SearchSettings(), detail=Detail.DOCUMENTS)
    assert (found.ids[0], len(set(found.ids))) == ("d30", 10)
    assert found.contents.spans[0].tolist() == [0, 5]  # of equal passages, the first


def test_a_rescore_gives_each_documents_best_passage_and_only_its_text(library):
    query, ids = tokens(8, DIM, 1), ["d3", "d0", "d7", "d3", "absent"]
    found = library.shard().rescore([(query, ids), (query, [])], FieldSelection(("passage",)))
    assert_best(found, best_passages(library, query))
    assert (sorted(found.ids), found.offsets.tolist()) == (["d0", "d3", "d7"], [0, 3, 3])
    spans = zip(found.ids, found.contents.spans.tolist(), strict=True)
    expected = [library.texts[id_][start:end].encode() for id_, (start, end) in spans]
    assert (found.contents.passage_texts, set(found.contents.texts)) == (expected, {b""})


def after_writes(library, shard):
    """Replaces two documents with other numbers of passages, and deletes one."""
    shard = shard.with_writes([library.rows({"d1": 1, "new": 5}, deleted=["d3"])], 0, 1)
    return shard.with_writes([library.rows({"d0": 4, "new": 2})], 0, 1)


def test_written_and_deleted_documents_take_all_their_passages_with_them(tmp_path):
    library, query = Library(tmp_path, [1, 3, 1, 9, 2]), tokens(8, DIM, 2)
    shard = after_writes(library, library.shard())
    found = shard.search_batch([query], SearchSettings(), detail=Detail.DOCUMENTS)
    assert sorted(found.ids) == ["d0", "d1", "d2", "d4", "new"]
    assert_best(found, best_passages(library, query))
    assert shard.vectors == sum(len(stored.codes) for stored, _ in library.stored.values())


@pytest.mark.parametrize("share", [0.05, 0.5, 1])
def test_a_set_of_documents_has_exactly_their_rows(tmp_path, share):
    """The second segment has no passages, and the shard begins within the first."""
    shard = Library(tmp_path, [1, 3, 70, 2] * 10 + [1] * 42 + [5, 1] * 9).shard(1, 2)
    document_map = shard.document_map
    chosen = np.flatnonzero(np.random.default_rng(0).random(document_map.documents) < share)
    rows = document_map.selection(bitsets.of(chosen, document_map.documents)).rows
    assert bitsets.members(rows).tolist() == document_map.rows_of(chosen).tolist()


def test_a_search_or_a_report_lists_neither_the_matches_nor_the_deleted(tmp_path, monkeypatch):
    library = Library(tmp_path, [1] * 30 + [300], alike=True)
    query = library.codebook.decompress(library.stored["d30"][0])[:8]
    shard = after_writes(library, library.shard())
    monkeypatch.delattr(bitsets, "members")
    found = shard.search(query, SearchSettings(), Scope(check_filter({"n": {"gt": 5}})))
    assert (found.ids[0], len(set(found.ids))) == ("d30", 10)
    assert shard.vectors == sum(len(stored.codes) for stored, _ in library.stored.values())


@interpreted
def test_a_gpu_ranks_the_same_passages():
    with (
        tempfile.TemporaryDirectory() as folder,
        patch("shard_worker.backends.choose_device", return_value="cuda"),
        patch("shard_worker.cuda.device.Gpu", return_value=Interpreter(2**34)),
    ):
        library, query = Library(folder, [1, 3, 1, 9, 2]), tokens(8, DIM, 2)
        shard = after_writes(library, library.shard(device="cuda"))
        found = shard.search_batch([query], SearchSettings(3), detail=Detail.DOCUMENTS)
        best = best_passages(library, query)
        assert_best(found, best)
        assert found.ids == sorted(best, key=lambda id_: -best[id_][0])[:3]
