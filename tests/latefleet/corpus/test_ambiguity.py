"""Files that could be read in two ways, and rows that a write would refuse."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cluster.cli.indexing.upsert_input import NewCorpus
from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.corpus.documents import Columns, read_documents
from latefleet.corpus.queries import read_qrels, read_queries

UNCLEAR = {
    "questions": "Question,Answer\nHow do I pay?,By card\nWhere is it?,Here\n",
    "one row": "Question,Answer\n",
    "short values": "name,blurb\nlamp,A light\n",
    "long names": "Your name,What did you think of the service today?\nAnn,Good\n",
    "chinese": "问题,答案\n怎么付款,用卡\n",
    "numbered": "col1,col2\nd1,x\n",
    "a digit in a name": "ICD10,Description\nA00,Cholera\nA01,Typhoid fever\n",
    "a slash in a name": "SKU/Code,Description\nA1,red hat\nA2,blue hat\n",
    "numbered questions": "Question 1,Answer 1\nWhy?,Because\n",
    "pandas": "0,1\nd1,x\n",
    "text first": "Seen it 3 times and loved it,1\nNot for me at all,0\n",
}


def read(path, content, columns=None, **options):
    path.write_text(content)
    return [row.document for row in read_documents([path], columns, **options)]


@pytest.mark.parametrize("name", UNCLEAR)
@pytest.mark.parametrize(("ending", "separator"), [("csv", ","), ("tsv", "\t")])
def test_a_file_that_may_have_a_header_is_refused(tmp_path, name, ending, separator):
    path, content = tmp_path / f"a.{ending}", UNCLEAR[name].replace(",", separator)
    with pytest.raises(InvalidArgument, match="--id-column and --text-column"):
        read(path, content, Columns(), on_bad_row=lambda row: None)
    for reader in (read_queries, lambda path: list(read_documents([path]))):
        with pytest.raises(InvalidArgument) as caught:  # their commands have no such flags
            reader(path)
        assert "--" not in caught.value.cause


def test_the_flags_that_the_error_names_settle_it(tmp_path):
    path, content = tmp_path / "a.csv", "name,blurb\nlamp,A light\n"
    lamp = Document("lamp", "A light")
    assert read(path, content, Columns("name", "blurb")) == [lamp]
    assert read(path, content, Columns("@1", "@2")) == [Document("name", "blurb"), lamp]
    assert read(path, "x,T,a,red\n", Columns("@3", "@1", "@2")) == [
        Document("a", "T\nx", {"@4": "red"})
    ]
    with pytest.raises(InvalidArgument, match="--text-column is '@3'"):
        read(path, content, Columns("@1", "@3"))


@pytest.mark.parametrize("id_", ["0", "MED-10", "doc 1", "notes/tolls", "<dbpedia:Toll>", "a@b.c"])
def test_a_file_that_starts_with_an_id_needs_no_header(tmp_path, id_):
    assert read(tmp_path / "a.tsv", f"{id_}\tx\n") == [Document(id_, "x")]
    assert len(read(tmp_path / "a.tsv", f"{id_}\tx\n{id_}2\ty\n")) == 2
    assert len(read(tmp_path / "a.tsv", f"{id_}\tThe toll is due.\nother\ty\n")) == 2


def test_judgments_need_no_header_whatever_their_ids(tmp_path):
    (path := tmp_path / "qrels.tsv").write_text("tolls\tbridge\t1\nq2\triver\t0\n")
    assert read_qrels(path) == {"tolls": {"bridge": 1}, "q2": {"river": 0}}
    path.write_text("asked\tfound\tworth\ntolls\tbridge\t1\n")
    with pytest.raises(InvalidArgument, match="line 1"):
        read_qrels(path)


@pytest.mark.parametrize("header", ["id,question,text", "id,qid,query"])
def test_two_columns_that_could_be_the_query_or_its_id_are_refused(tmp_path, header):
    (path := tmp_path / "queries.csv").write_text(f"{header}\n1,a,b\n")
    with pytest.raises(InvalidArgument, match="could each be"):
        read_queries(path)


def test_joined_files_whose_columns_differ_in_order_are_refused(tmp_path):
    with pytest.raises(InvalidArgument, match=r"line 3: .* another order"):
        read(tmp_path / "a.csv", "id,text\n1,x\ntext,id\ny,2\n", on_bad_row=lambda row: None)


def saved(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_vectors_are_refused_where_they_would_not_be_used(tmp_path, name):
    rows = [
        {"id": "a", "text": "x", "vectors": None},
        {"id": "b", "text": "y", "vectors": [[0.6, 0.8]]},
    ]
    path = saved(tmp_path / name, rows)
    corpus = NewCorpus([path], Columns())
    assert corpus.check(None) == 2
    [[a, b]] = corpus.batches(10)
    assert (a, a.vectors, b) == (Document("a", "x"), None, Document("b", "y"))
    np.testing.assert_array_equal(b.vectors, np.float32([[0.6, 0.8]]))
    with pytest.raises(InvalidArgument, match=r" 2: the row has vectors, which"):
        list(read_documents([path], Columns(), lambda row: None))


def test_a_row_with_vectors_needs_no_text(tmp_path):
    path = saved(tmp_path / "a.jsonl", [{"id": "a", "vectors": [[1, 0]], "year": 2020}])
    assert list(NewCorpus([path], Columns()).batches(10)) == [[Document("a", "", {"year": 2020})]]


@pytest.mark.parametrize(
    ("vectors", "cause"),
    [([1, 0], "shape"), ("x", "real numbers"), ([[2, 0]], "length 2"), ([[1]], "dimension 1")],
)
def test_wrong_vectors_are_found_before_anything_is_upserted(tmp_path, vectors, cause):
    rows = [{"id": "a", "vectors": [[1, 0]]}, {"id": "b", "vectors": vectors}]
    with pytest.raises(InvalidArgument, match=f"line 2: .*{cause}"):
        NewCorpus([saved(tmp_path / "a.jsonl", rows)], Columns()).check(None)


@pytest.mark.parametrize(("value", "cause"), [("9" * 310, "1,024 bits"), ("1e999", "JSON cannot")])
def test_a_row_that_a_write_would_refuse_is_a_bad_row(tmp_path, value, cause):
    content, bad = f'{{"id": 1, "text": "x", "n": {value}}}\n{{"id": 2, "text": "y"}}', []
    assert read(tmp_path / "a.jsonl", content, on_bad_row=bad.append) == [Document("2", "y")]
    assert [(row.line, cause in row.cause) for row in bad] == [(1, True)]


def test_a_text_file_whose_path_is_too_long_for_an_id_is_a_bad_row(tmp_path):
    (folder := tmp_path.joinpath(*["d" * 200] * 6)).mkdir(parents=True)
    (folder / "a.txt").write_text("x")
    with pytest.raises(InvalidArgument, match="1,024 characters"):
        list(read_documents([tmp_path]))
