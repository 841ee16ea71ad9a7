"""Builds from parts that are made on demand."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.build import codebook, sample, units
from cluster.build.preview import preview_build
from cluster.build.scan.duplicates import IdHashes
from cluster.build.sources.stream import Stream, VectorStream
from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.index.manifest import WORK
from latefleet.index.reader import Index
from tests.support.builds import IDS, VECTORS, LocalWorkers, build, interrupt, stored
from tests.support.stored_indexes import assert_close, files_of, read_back, unit_vectors

pytestmark = pytest.mark.usefixtures("small_units")


class Encoded(VectorStream):
    name, dim = "encoded", VECTORS[0].shape[1]

    def __init__(self, documents=IDS, vectors=VECTORS, size=3):
        self.all = [Document(each) if isinstance(each, str) else each for each in documents]
        self.matrices, self.size, self.made = vectors, size, []
        self.parts = -(-len(vectors) // size)

    def documents(self, part):
        return self.all[part * self.size :][: self.size]

    def lengths(self, part):
        return list(map(len, self.matrices[part * self.size :][: self.size]))

    def vectors(self, part):
        self.made.append(part)
        return np.concatenate(self.matrices[part * self.size :][: self.size])


class Lines(Stream):
    name, parts = "lines", 4

    def __init__(self, rows):
        self.rows = rows

    def documents(self, part):
        return self.rows[part * 6 :][:6]


def rows_of(path):
    rows = map(json.loads, path.read_text().splitlines())
    return [{"id": row["id"], "text": row["text"], "metadata": {"n": row["n"]}} for row in rows]


@pytest.mark.parametrize(("size", "pool"), [(1, 1), (3, 2), (13, 1)])
def test_a_stream_gives_the_bytes_of_a_folder_however_it_is_divided(folder, root, size, pool):
    built = build([folder], whole := root.with_name("whole"), pool=pool)
    build(Encoded(size=size), root, LocalWorkers(backwards=True), pool=pool)
    assert stored(root, False) == stored(whole, False)
    assert (
        build(Encoded(size=size), root, command=preview_build, pool=pool).vectors == built.vectors
    )


def test_a_stream_of_text_gives_the_bytes_of_a_file(texts, model, root):
    build([texts], whole := root.with_name("whole"), model=model)
    build(Lines(rows_of(texts)), root, model=model)
    assert stored(root, False) == stored(whole, False)


def test_a_streams_text_and_metadata_are_stored_and_its_vectors_count_as_given(root):
    documents = [Document(id_, f"about {id_}", {"n": n}) for n, id_ in enumerate(IDS)]
    build(Encoded(documents), root, nbits=4)
    index = Index.open(root)
    assert read_back(index)[0] == documents
    assert_close(read_back(index)[1], VECTORS)
    assert all(index.rows(segment)["given"].all() for segment in index.manifest.segments)


def test_parts_outside_the_sample_are_made_once_and_units_go_with_their_segment(root, monkeypatch):
    monkeypatch.setattr(sample, "ENCODED_SAMPLE_VECTORS", 0)
    monkeypatch.setattr(sample, "SAMPLED_UNITS", 4)
    for module in (sample, codebook):
        monkeypatch.setattr(module, "sample_size", lambda total: 400)
    stream, waiting = Encoded(map(str, range(40)), unit_vectors([60] * 40), size=2), []

    class InTurn(LocalWorkers):
        def run(self, queue):
            for task in iter(queue.pop, None):
                yield task, task.step(*task.arguments)
                waiting.append(len(list(root.glob(f"{WORK}/*/compressed/*/*"))))

    assert build(stream, root, InTurn()).segments == 5
    assert sorted(np.bincount(stream.made)) == [1] * 16 + [2] * 4
    assert max(waiting) == 4  # one segment's


def test_a_stream_resumes_unless_its_name_has_changed(root):
    build(Encoded(), whole := root.with_name("whole"), workers := LocalWorkers())
    interrupt(Encoded(), root, at=len(workers.finished) - 3)
    (renamed := Encoded()).name = "other"
    with pytest.raises(InvalidArgument, match="other differs"):
        build(renamed, root)
    assert build(stream := Encoded(), root).resumed
    assert len(stream.made) < stream.parts
    assert files_of(root) == files_of(whole)
    assert build(Encoded(), root).up_to_date


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": ""}, "Encoded.name must"),
        ({"parts": 0}, "Encoded.parts must"),
        ({"dim": 7}, r"part 0: .* call for float16 or float32 of shape \(43, 7\)"),
        ({"lengths": lambda part: [1.5]}, "part 0: lengths must be"),
        ({"lengths": lambda part: [1, 2]}, "part 0 has 3 documents and 2 lengths"),
        ({"vectors": lambda part: None}, "its vectors are NoneType"),
        ({"matrices": [*VECTORS[:4], 2 * VECTORS[4], *VECTORS[5:]]}, "part 1: .* row 0 has length"),
        ({"all": [{"id": 5}] * 13}, "part 0, document 0: its id must be text"),
        (
            {"all": list(map(Document, [*IDS[:-1], "NA"]))},
            "'NA' at encoded, part 0, document 1 and encoded, part 4, document 0",
        ),
    ],
)
def test_a_streams_faults_are_named_and_leave_nothing(root, changes, message):
    vars(stream := Encoded()).update(changes)
    with pytest.raises(InvalidArgument, match=message):
        build(stream, root, skip_bad_rows=True)
    assert not root.exists()


def test_a_bad_document_in_a_stream_of_text_can_be_skipped(texts, model, root):
    rows = rows_of(texts)
    rows[8]["text"] = 5
    with pytest.raises(InvalidArgument, match="lines, part 1, document 2: its text"):
        build(Lines(rows), root, model=model)
    assert build(Lines(rows), root, model=model, skip_bad_rows=True).documents == len(rows) - 1


@given(st.lists(st.lists(st.integers(0, 40), max_size=8), min_size=1, max_size=6))
def test_the_suspects_are_the_hashes_that_repeat(tmp_path_factory, pieces):
    pieces = [np.sort(np.array(piece, np.uint64) * np.uint64(2**64 // 40)) for piece in pieces]
    every = np.concatenate(pieces).tolist()
    with (tmp_path_factory.getbasetemp() / "hashes").open("w+b") as file:
        hashes = IdHashes(file)
        for piece in pieces:
            hashes.add(piece)
        found = {piece: own.tolist() for piece, own in hashes.suspects().items()}
    repeats = ([each for each in piece.tolist() if every.count(each) > 1] for piece in pieces)
    assert found == {number: own for number, own in enumerate(repeats) if own}


@given(st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=12), min_size=1, max_size=4))
def test_units_cover_the_documents_in_order_within_their_limits(batches):
    given_ = [units.Batch(str(n), 0, *[np.array(each)] * 2) for n, each in enumerate(batches)]
    cut, seen = units.cut_units(given_, 25), []
    for unit in map(cut.__getitem__, range(len(cut))):
        own = batches[int(unit.batch)][unit.first_document :][: unit.documents]
        assert (unit.first_vector, unit.rows, unit.documents) == (sum(seen), sum(own), len(own))
        assert unit.rows <= 25 or unit.documents == 1
        seen += own
    assert seen == [length for batch in batches for length in batch]
