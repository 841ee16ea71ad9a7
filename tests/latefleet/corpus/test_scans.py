"""Named columns, rows that are left out, and files that are read in stretches."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.corpus.documents import Columns, read_documents, read_source
from latefleet.corpus.lines import Scan, refuse
from latefleet.corpus.sources import CorpusFile


def read(path, content, columns=None, on_bad_row=refuse):
    path.write_bytes(content)
    return [row.document for row in read_documents([path], columns, on_bad_row)]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (Columns("SKU"), Document("7", "T\nx", {"id": "1", "2024 notes": "n"})),
        (Columns(text="2024 notes"), Document("1", "T\nn", {"sku": "7", "text": "x"})),
        (Columns(text="title"), Document("1", "T", {"sku": "7", "text": "x", "2024 notes": "n"})),
        (Columns(title=""), Document("1", "x", {"sku": "7", "title": "T", "2024 notes": "n"})),
    ],
)
def test_a_named_column_comes_before_the_usual_names(tmp_path, columns, expected):
    content = b"sku;id;title;text;2024 notes\n7;1;T;x;n\n"
    assert read(tmp_path / "a.csv", content, columns) == [expected]


@pytest.mark.parametrize(
    ("content", "columns", "cause"),
    [
        (b"id\ttext\n1\tx\n", Columns(title="name"), "--title-column is 'name', but .*'id'"),
        (b"1\tx\n", Columns(text="body"), "--text-column is 'body'"),
        (b"id\tblurb\n1\tx\n", Columns(), "or name one with --text-column"),
    ],
)
def test_a_column_that_is_not_there_is_refused_with_its_flag(tmp_path, content, columns, cause):
    with pytest.raises(InvalidArgument, match=cause):
        read(tmp_path / "a.tsv", content, columns, lambda row: None)


SPOILED = {
    "a.jsonl": (b'{\n{"id":1,"text":"x"}\n{"id":"\xff"}\n{"id":3}\n{"id":2,"text":"y"}', [1, 3, 4]),
    "a.tsv": (b"1\tx\nmore\n3\t\xe9\n\tno id\n2\ty\n", [2, 3, 4]),
    "a.csv": (b'id,text\n1,x\n3,"one\ncaf\xe9\n4,two"\n5,a,b\n2,y\n', [3, 6]),
}


@pytest.mark.parametrize("name", SPOILED)
def test_a_skipped_row_is_reported_and_takes_no_other_with_it(tmp_path, name):
    (content, lines), skipped = SPOILED[name], []
    documents = read(tmp_path / name, content, on_bad_row=skipped.append)
    assert documents == [Document("1", "x"), Document("2", "y")]
    assert [row.line for row in skipped] == lines


@pytest.mark.parametrize("content", [b'id,text\n1,"x\n2,y\n', b"id,text,caf\xe9\n1,x,y\n"])
def test_a_fault_that_puts_later_rows_in_doubt_is_never_skipped(tmp_path, content):
    with pytest.raises(InvalidArgument, match="line"):
        read(tmp_path / "a.csv", content, on_bad_row=lambda row: None)


@given(
    st.lists(st.text("aé😀\x85\u2028 ", max_size=9), min_size=1, max_size=9),
    st.lists(st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\n\ufeff"]), min_size=10, max_size=10),
    st.sampled_from(["a.jsonl", "a.tsv", "header.tsv", "a.parquet"]),
    st.integers(1, 60),
)
def test_adjoining_stretches_give_each_row_once(tmp_path_factory, texts, endings, name, step):
    path = tmp_path_factory.getbasetemp() / name
    rows = [{"id": str(number), "text": text} for number, text in enumerate(texts)]
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=2)
        step *= 20
    else:
        lines = ["id\ttext"] * (name == "header.tsv") + [
            json.dumps(row, ensure_ascii=False) if name == "a.jsonl" else "\t".join(row.values())
            for row in rows
        ]
        path.write_bytes("".join(map("".join, zip(lines, endings, strict=False))).encode())
    size, above, found = path.stat().st_size, 0, []
    for start in range(0, size, step):
        scan = Scan(start=start, stop=min(start + step, size))
        stretch = read_source(CorpusFile(path, name), Columns(), scan)
        found += [(row.document, above + row.line) for row in stretch]
        above += scan.lines
    assert found == [(row.document, row.line) for row in read_documents([path])]
    assert len(found) == len(texts)


def test_a_parquet_date_past_the_year_9999_is_explained(tmp_path):
    never = pa.array([2**62], pa.timestamp("us"))
    pq.write_table(pa.table({"id": [1], "text": ["a"], "until": never}), tmp_path / "a.parquet")
    with pytest.raises(InvalidArgument, match=r"a\.parquet.*date value out of range"):
        list(read_documents([tmp_path / "a.parquet"]))
