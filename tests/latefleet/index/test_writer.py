import os
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator import Searcher
from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.codec.sampling import spread_sample
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder
from latefleet.index.derived import postings
from latefleet.index.history import commit
from latefleet.index.reader import Index
from latefleet.index.segment_writer import SegmentCutter
from latefleet.index.verification import verify_index
from latefleet.index.writer import write_index
from latefleet.storage.locations import open_store
from tests.support.stored_indexes import assert_close, files_of, numbered, read_back, unit_vectors
from tests.support.tiny_model import write_tiny_model

metadata = st.dictionaries(st.text(max_size=4), st.none() | st.integers() | st.text(), max_size=2)


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.builds(Document, st.text(min_size=1), st.text(), metadata), st.integers(0, 9)),
        min_size=1,
        max_size=8,
        unique_by=lambda pair: pair[0].id,
    ).filter(lambda pairs: any(length for _, length in pairs)),
    st.integers(3, 8),
)
def test_documents_come_back_as_written(tmp_path_factory, pairs, segment_documents):
    root = tmp_path_factory.mktemp("index")
    documents, lengths = map(list, zip(*pairs, strict=True))
    vectors = unit_vectors(lengths)
    write_index(root, documents, vectors, nbits=4, segment_documents=segment_documents)
    stored_documents, stored_vectors = read_back(Index.open(root))
    assert stored_documents == documents
    assert_close(stored_vectors, vectors)


def test_zarr_reads_every_array_even_empty_or_all_zero_ones(tmp_path):
    write_index(tmp_path, numbered(3), unit_vectors([1, 0, 0]), segment_documents=2)
    manifest = Index.open(tmp_path).manifest
    seen = []
    for group in (manifest.codebook, *(segment.group for segment in manifest.segments)):
        opened = zarr.open_group(tmp_path / group.path, mode="r", zarr_format=3)
        assert sorted(opened.array_keys()) == sorted(group.arrays)
        for name, mapped in group.map_arrays(open_store(tmp_path)).items():
            np.testing.assert_array_equal(opened[name][...], mapped, strict=True)
            assert opened[name].compressors == ()
            assert not mapped.flags.writeable
            seen.append(mapped)
    assert any(array.size == 0 for array in seen)
    assert any(array.size and not array.any() for array in seen)


def test_cell_lists_name_the_documents_with_a_vector_in_each_cell(tmp_path, monkeypatch):
    monkeypatch.setattr(postings, "_MIN_VECTORS_PER_CELL", 0)
    write_index(tmp_path, numbered(30), unit_vectors([7] * 30), segment_documents=20)
    index = Index.open(tmp_path)
    for record in index.manifest.segments:
        segment = index.segment(record.name)
        lists = np.split(segment.arrays["cell_documents"], segment.arrays["cell_offsets"][1:-1])
        assert len(lists) == index.codebook.ncentroids
        for cell, members in enumerate(lists):
            assert list(members) == sorted(set(np.flatnonzero(segment.codes == cell) // 7))


def test_the_same_seed_gives_the_same_bytes_and_the_manifest_lists_them_all(tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        write_index(tmp_path / name, numbered(20), unit_vectors([5] * 20), seed=seed)
    assert files_of(tmp_path / "a") == files_of(tmp_path / "b") != files_of(tmp_path / "c")
    assert Index.open(tmp_path / "a").bytes == sum(map(len, files_of(tmp_path / "a").values()))


def test_overwriting_adds_a_generation_and_keeps_the_older_one(tmp_path):
    write_index(tmp_path, numbered(3), unit_vectors([4] * 3))
    with pytest.raises(InvalidArgument, match="already holds an index"):
        write_index(tmp_path, numbered(5), unit_vectors([4] * 5))
    opened_before = Index.open(tmp_path)
    write_index(tmp_path, numbered(5), unit_vectors([4] * 5, dim=8), nbits=1, overwrite=True)
    newest = Index.open(tmp_path)
    assert (newest.generation, newest.documents, newest.dim, newest.nbits) == (2, 5, 8, 1)
    assert read_back(opened_before)[0] == read_back(Index.open(tmp_path, 1))[0] == numbered(3)
    with pytest.raises(InvalidArgument, match="no generation 3"):
        Index.open(tmp_path, 3)


def test_writing_the_same_index_again_repairs_it(tmp_path):
    write_index(tmp_path, numbered(3), unit_vectors([4] * 3))
    next(tmp_path.glob("segments/*/codes/c/0")).write_bytes(b"broken")
    write_index(tmp_path, numbered(3), unit_vectors([4] * 3), overwrite=True)
    assert verify_index(tmp_path).damaged == {}


def test_only_one_writer_wins_a_generation(tmp_path):
    write_index(tmp_path / "index", numbered(3), unit_vectors([4] * 3))
    index, before = Index.open(tmp_path / "index"), files_of(tmp_path / "index")
    assert not commit(index.store, replace(index.manifest, segments=()), 0)
    assert files_of(tmp_path / "index") == before


def test_every_file_and_folder_is_synced_before_the_commit(tmp_path, monkeypatch, request):
    synced, at_commit = set(), set()
    link = os.link

    def watched_link(source, target):
        if Path(target).parent.name == "manifests":
            at_commit.update(synced)
        link(source, target)

    def fsync(descriptor):
        synced.add(os.fstat(descriptor).st_ino)
        # While it is open, no later file can be given its inode.
        request.addfinalizer(partial(os.close, os.dup(descriptor)))

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(os, "link", watched_link)
    write_index(tmp_path, numbered(3), unit_vectors([4] * 3))
    late = [path for path in tmp_path.rglob("*") if path.stat().st_ino not in at_commit]
    assert late == [tmp_path / "manifests"]
    assert late[0].stat().st_ino in synced


@pytest.mark.parametrize(
    ("documents", "vectors", "options", "message"),
    [
        ([], [], {}, "no vectors"),
        (numbered(2), unit_vectors([3]), {}, "2 documents came with 1"),
        (numbered(1) * 2, unit_vectors([3, 3]), {}, "duplicate id 'd0'"),
        (numbered(2), unit_vectors([3]) + unit_vectors([3], dim=8), {}, "same dim"),
        (numbered(1), [np.full((2, 4), np.nan)], {}, "NaN"),
        ([Document("a", "\ud800")], unit_vectors([3]), {}, "not valid Unicode"),
        ([Document("a", "", {"year": np.nan})], unit_vectors([3]), {}, "document 0: .*nan"),
        ([Document("a", "", {1: "x"})], unit_vectors([3]), {}, "JSON cannot"),
        ([Document("")], unit_vectors([3]), {}, "its id must be text"),
        ([Document(7)], unit_vectors([3]), {}, "its id must be text"),
        ([{"id": "a", "year": 1}], unit_vectors([3]), {}, "put other fields in metadata"),
        (numbered(1), [np.eye(2, dtype=complex)], {}, "real numbers"),
        (numbered(1), [None], {}, "same dim"),
        (numbered(1), unit_vectors([3]), {"encoder": {"name": "a/b"}}, "encoder must be"),
        (numbered(1), unit_vectors([3]), {"encoder": 7}, "encoder must be"),
        (numbered(1), unit_vectors([3]), {"since": 1}, "--since"),
        (numbered(1), unit_vectors([3]), {"nbits": 3}, "nbits"),
        (numbered(1), unit_vectors([3]), {"seed": -1}, "seed"),
        (numbered(1), unit_vectors([3]), {"segment_documents": 2**24 + 1}, "16,777,216"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_file(tmp_path, documents, vectors, options, message):
    with pytest.raises(InvalidArgument, match=message):
        write_index(tmp_path, documents, vectors, **options)
    assert files_of(tmp_path) == {}


def test_a_model_given_by_name_answers_text_queries_and_must_fit_the_vectors(tmp_path):
    model, texts = str(write_tiny_model(tmp_path / "model")), ["toll bridge", "river water"]
    documents = [Document(text, text) for text in texts]
    vectors = Encoder(resolve(model)).encode_documents(texts)
    write_index(tmp_path / "index", documents, vectors, encoder=model)
    assert Searcher.open(tmp_path / "index").search("river water").hits[0].id == "river water"
    for encoder in (model, resolve(model).to_json()):
        with pytest.raises(InvalidArgument, match=r"dimension 8, but model .* makes 32"):
            write_index(tmp_path / "other", documents, unit_vectors([3, 3], dim=8), encoder=encoder)


@given(st.lists(st.integers(0, 30), min_size=1))
def test_segments_are_as_large_as_their_limits_allow(lengths):
    cutter, segments = SegmentCutter(max_documents=4, max_vectors=25), {}
    for length in lengths:
        [(number, _, _)] = cutter.cut([length])
        segments.setdefault(number, []).append(length)
    assert list(segments) == list(range(len(segments)))
    for number, members in segments.items():
        assert len(members) == 1 or (len(members) <= 4 and sum(members) <= 25)
        if following := segments.get(number + 1):
            assert len(members) == 4 or sum(members) + following[0] > 25


@given(st.integers(1, 300) | st.integers(2**32, 2**40), st.integers(1, 200), st.data())
def test_a_sample_is_spread_evenly_and_the_same_however_it_is_divided(total, size, data):
    whole = spread_sample(total, size, 7, 0, total)
    assert len(set(whole)) == min(size, total)
    assert np.diff([-1, *whole, total]).max() <= 2 * (total // len(whole) + 1)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, total), max_size=6))), total]
    parts = [spread_sample(total, size, 7, *span) for span in pairwise(cuts)]
    assert np.concatenate(parts).tolist() == whole.tolist()
