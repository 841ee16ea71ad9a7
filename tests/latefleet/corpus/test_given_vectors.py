"""Vectors come with text and metadata, from a table or a folder, as models give them."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cluster.cli.indexing.upsert_input import NewCorpus
from latefleet.api.errors import InvalidArgument
from latefleet.corpus import vectors
from latefleet.corpus.documents import Columns, given_dim
from latefleet.corpus.sources import find_sources
from latefleet.storage.locations import open_store

MATRICES = [np.eye(2, 4), np.zeros((0, 4)), -np.eye(3, 4, 1)]
PADDED = np.stack([np.pad(3 * each, [(0, 3 - len(each)), (0, 0)]) for each in MATRICES])
TABLE = "id,text,year\na,x,1\nb,,2\nc,z,3\n"


def read(path, **options):
    corpus = NewCorpus([str(path)], Columns(**options))
    corpus.check(None)
    return [document for batch in corpus.batches(2) for document in batch]


def check(documents):
    assert [each.id for each in documents] == ["a", "b", "c"]
    for document, expected in zip(documents, MATRICES, strict=True):
        np.testing.assert_array_equal(document.vectors, expected.astype(np.float32), strict=True)


def parquet(folder, column, name="vectors"):
    ids = list("abcd"[: len(column)])
    pq.write_table(pa.table({"id": ids, "text": ids, name: column}), folder / "a.parquet")
    return folder / "a.parquet"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(vectors, "_BLOCK_BYTES", 20)
    np.save(tmp_path / "vectors.npy", np.concatenate(MATRICES).astype(np.float16))
    np.save(tmp_path / "lengths.npy", [2, 0, 3])
    (tmp_path / "corpus.csv").write_text(TABLE)
    return tmp_path


@pytest.mark.parametrize(
    "kind",
    [
        pa.list_(pa.list_(pa.float32())),
        pa.large_list(pa.large_list(pa.float64())),
        pa.list_(pa.list_(pa.float16(), 4)),
        pa.list_(pa.list_(pa.int64())),
    ],
    ids=str,
)
def test_a_list_column_gives_each_row_its_vectors_or_none(tmp_path, kind):
    path = parquet(tmp_path, pa.array([*(each.tolist() for each in MATRICES), None]).cast(kind))
    *given, encoded = read(path)
    check(given)
    assert encoded.vectors is None and given_dim(find_sources([path]), None) == 4


def test_padded_vectors_of_any_length_need_the_flag(tmp_path):
    path = parquet(tmp_path, pa.FixedShapeTensorArray.from_numpy_ndarray(PADDED), "tokens")
    check(read(path, vectors="tokens", normalize=True))
    with pytest.raises(InvalidArgument, match=r"row 1: .* has length 3, .* --normalize-vectors"):
        read(path, vectors="tokens")
    rows = [{"id": i, "vectors": m} for i, m in zip("abc", PADDED.tolist(), strict=True)]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    check(read(path, normalize=True))


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ([[[1.0, 0.0]], [[1.0, 0.0], [1.0]]], "row 2: its vectors are not an array"),
        ([[[1.0, 0.0]], [[1.0, None]]], "row 2: .* NaN"),
        ([[[1.0, 0.0]], [[1.0, 0.0], None]], "row 2: its vectors are not an array"),
        ([[[1.0, 0.0]], [[1.0]]], "row 2: its vectors have dimension 1"),
        ([[[float("inf"), 0.0]]], "row 1: .* infinity"),
        ([[1.0, 0.0]], r"row 1: .* shape \[tokens, dim\]"),
    ],
)
def test_bad_vectors_are_refused_by_row(tmp_path, column, cause):
    with pytest.raises(InvalidArgument, match=cause):
        read(parquet(tmp_path, column), normalize=True)


def test_a_table_in_a_vectors_folder_gives_ids_text_and_metadata(folder, caplog):
    (folder / "config.json").write_text("{}")
    (folder / "queries.tsv").write_text("1\tx\n")
    check(documents := read(folder, types=("year=number",)))
    assert (documents[2].text, documents[2].metadata) == ("z", {"year": 3})
    assert "config.json" in caplog.text and "queries.tsv" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("ids.txt", "a\nc\nb\n", "line 3: the id is 'b', but line 2 of ids.txt has 'c'"),
        ("more.csv", "id\nd\n", "vectors for 3 documents, and 4 rows"),
        ("corpus.csv", "id\na\n", "vectors for 3 documents, and 1 rows"),
        ("corpus.csv", TABLE.replace("b,", ","), "line 3: the id is empty"),
    ],
)
def test_a_table_that_does_not_line_up_is_never_skipped(folder, name, content, cause):
    (folder / name).write_text(content)
    with pytest.raises(InvalidArgument, match=cause):
        NewCorpus([str(folder)], Columns()).check(lambda row: None)


def test_a_folder_may_hold_float64_bfloat16_or_a_padded_batch(folder):
    whole = np.concatenate(MATRICES)
    for stored in (
        whole,
        (whole.astype(np.float32).view(np.uint32) >> 16).astype("<u2").view("V2"),
    ):
        np.save(folder / "vectors.npy", stored)
        check(read(folder))
    np.save(folder / "vectors.npy", np.where(PADDED.any(2, keepdims=True), PADDED, 9))
    check(read(folder, normalize=True))
    np.save(folder / "vectors.npy", np.stack([np.roll(m, 3 - m.any(1).sum(), 0) for m in PADDED]))
    with pytest.raises(InvalidArgument, match="pads document 0 at its start"):
        read(folder, normalize=True)
    (folder / "lengths.npy").unlink()
    check(read(folder, normalize=True))


def test_a_folder_in_a_bucket_has_its_table_too(folder, s3):
    for file in folder.iterdir():
        open_store(s3).write(f"v/{file.name}", file.read_bytes())
    open_store(s3).write("v/below/other.csv", TABLE.encode())
    check(documents := read(f"{s3}/v/"))
    assert documents[0].text == "x"
