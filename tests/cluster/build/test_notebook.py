"""`latefleet.build` and `latefleet.Searcher`."""

import subprocess
import sys

import pandas as pd
import pytest

import latefleet
from cluster.build import workers
from cluster.build.sources import memory
from latefleet import Document, InvalidArgument
from latefleet.corpus.documents import Columns
from tests.support.builds import IDS, VECTORS, build, stored

pytestmark = pytest.mark.usefixtures("small_units")


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    monkeypatch.setattr(workers, "connect", lambda address: pytest.fail("Ray was started"))


def test_strings_dicts_and_documents_are_indexed_and_searched(model, root):
    given = [
        "the river",
        {"id": 7, "title": "Toll", "text": "a bridge", "year": 2020},
        {"text": "water", "metadata": {"a": [1]}},
        Document(" d ", " as it is ", {"id": 1}),
    ]
    searcher = latefleet.build(iter(given), root, model=model)
    assert isinstance(searcher, latefleet.Searcher)
    assert searcher.get(["0", "7", "2", " d "]) == [
        Document("0", "the river"),
        Document("7", "Toll\na bridge", {"year": 2020}),
        Document("2", "water", {"a": [1]}),
        given[3],
    ]
    assert len(searcher.search("river", filter={"year": 2020}).hits) == 1
    assert latefleet.build(given, root, model=model).status().generation == 1  # a cell run again
    with pytest.raises(InvalidArgument, match="pass overwrite=True to replace it"):
        latefleet.build(["other"], root, model=model)
    assert latefleet.build(["other"], root, model=model, overwrite=True).count() == 1


def test_a_dataframe_and_a_file_give_the_bytes_of_any_other_build(texts, model, root, monkeypatch):
    build([texts], root, model=model)
    latefleet.build(texts, from_file := root.with_name("file"), model=model)
    monkeypatch.setattr(memory, "PART_BYTES", 500)
    monkeypatch.setattr(workers, "MOST_UNITS_WITHOUT_RAY", 2**30)
    frame = pd.read_json(texts, lines=True).rename(columns={"text": "words"})
    latefleet.build(frame, from_frame := root.with_name("frame"), model=model, text_column="words")
    assert stored(from_file) == stored(root)
    assert stored(from_frame, False) == stored(root, False)


def test_a_dataframes_gaps_and_times_become_metadata(model, root):
    times = pd.to_datetime(["2020-01-02", None])
    frame = pd.DataFrame({"text": ["river", "toll"], "price": [1.5, None], "when": times})
    first, second = latefleet.build(frame, root, model=model).get(["0", "1"])
    assert first.metadata == {"price": 1.5, "when": "2020-01-02T00:00:00"}
    assert not any(second.metadata.values())


def test_the_row_labels_of_a_filtered_dataframe_are_not_metadata(tmp_path):
    frame = pd.DataFrame({"text": ["a", "b", "c", "d"], "n": [1, 2, 3, 4]})
    documents = memory.SpooledDocuments(frame[frame.n != 2], Columns(), tmp_path).documents(0)
    assert [each.metadata for each in documents] == [{"n": 1}, {"n": 3}, {"n": 4}]


def test_documents_with_vectors_need_no_model(folder, root):
    build([folder], whole := root.with_name("whole"))
    documents = [{"id": id_, "vectors": own} for id_, own in zip(IDS, VECTORS, strict=True)]
    assert latefleet.build(documents, root).search(VECTORS[2], k=1).hits[0].score > 2.7
    assert stored(root, False) == stored(whole, False)


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ("corpus.jsonl", "pathlib.Path for files"),
        ({"id": "a", "text": "b"}, "must be a list"),
        (None, "must be a list"),
        ([], "no documents"),
        (["a", None], "document 1: it must be a string"),
        (["a", {"id": "b"}], "document 1: no text column"),
        (["a", {"id": 0, "text": "b"}], "duplicate id '0' at document 0 and document 1"),
    ],
)
def test_mistakes_are_named_by_position_and_leave_nothing(model, root, documents, message):
    with pytest.raises(InvalidArgument, match=message):
        latefleet.build(documents, root, model=model)
    assert not root.exists()


def test_importing_latefleet_loads_no_engine():
    program = "import sys, latefleet; print(*{'cluster', 'coordinator', 'numba'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b""
