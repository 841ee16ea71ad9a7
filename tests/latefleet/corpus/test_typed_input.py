"""JSON arrays, columns with named types, exported rows, and the metadata of text files."""

import gzip
import json
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.corpus import json_rows
from latefleet.corpus.documents import Columns, read_documents, read_source
from latefleet.corpus.lines import Scan
from latefleet.corpus.sources import CorpusFile

texts = st.text(st.sampled_from('a ",:[]{}\\\n\t\0é😀\ufeff'), max_size=6)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)
keys = texts | st.sampled_from(["id", "text", "title", "metadata", "vectors"])
corpora = st.lists(
    st.builds(Document, texts.filter(len), texts, st.dictionaries(keys, values, max_size=3)),
    max_size=4,
)
ROW = '{"id": 1, "text": "x"}'


def read(path, *types, **options):
    return [row.document for row in read_documents([path], Columns(types=types), **options)]


@given(corpora, st.sampled_from([None, 1]), st.booleans(), st.integers(1, 40))
def test_documents_read_back_exactly(tmp_path_factory, documents, indent, escape, block):
    folder = tmp_path_factory.getbasetemp()
    rows = [{"id": each.id, "text": each.text, "metadata": each.metadata} for each in documents]
    array = json.dumps(rows, indent=indent, ensure_ascii=escape)
    (folder / "a.json.gz").write_bytes(gzip.compress(f"\ufeff{array}\r\n".encode()))
    lines = "".join(f"{json.dumps(row, ensure_ascii=escape)}\n" for row in rows)
    (folder / "a.jsonl").write_text(lines)
    table = {name: [getattr(each, name) for each in documents] for name in ("id", "text")}
    table["metadata"] = pa.array([json.dumps(each.metadata) for each in documents], pa.json_())
    pq.write_table(pa.table(table), folder / "a.parquet")
    with patch.object(json_rows, "_READ_CHARACTERS", block):
        for name in ("a.json.gz", "a.jsonl", "a.parquet"):
            assert read(folder / name) == documents


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"[{ROW}, {ROW}", "item 3: .* not closed"),
        (f"[{ROW} {ROW}]", "item 2: .* comma is missing"),
        (f"[{ROW},]", "item 2: not JSON"),
        (f'[{ROW}, {{"id": "cut', "item 2: not JSON"),
        (f"[{ROW}]\n[{ROW}]", "item 2: .*more follows"),
        ("[" * 100_000, "item 1: .* too deeply"),
    ],
    ids=range(6),
)
def test_a_broken_array_is_never_skipped(tmp_path, content, cause):
    (path := tmp_path / "a.json").write_text(content)
    with pytest.raises(InvalidArgument, match=f"a.json, {cause}"):
        read(path, on_bad_row=lambda row: None)


def test_a_bad_item_can_be_skipped_and_ranges_of_an_array_share_no_row(tmp_path):
    (path := tmp_path / "a.json").write_text(f'[7,\n{{"id": 1, "id": 2}},\n{ROW},\n{ROW}\n]')
    bad, source = [], CorpusFile(path, "")
    scans = [Scan(bad.append, start, start + 10) for start in range(0, 100, 10)]
    assert [row.line for scan in scans for row in read_source(source, None, scan)] == [3, 4]
    assert [row.line for row in bad] == [1, 2]


def cell(tmp_path, text, kind):
    quoted = text.replace('"', '""')
    (path := tmp_path / "a.csv").write_text(f'id,text,My Field\n1,x,"{quoted}"\n')
    return read(path, f"my_field={kind}")[0].metadata["My Field"]


@pytest.mark.parametrize(
    ("text", "kind", "expected"),
    [
        (" 007", "number", 7),
        ("9007199254740993", "number", 2**53 + 1),
        ("-1.5E-05", "number", -1.5e-5),
        ("", "number", None),
        ("NaN", "number", None),
        ("Yes", "boolean", True),
        ("0", "boolean", False),
        ("a, b c,,007", "list", ["a", "b c", "007"]),
        ('["a,b", 1]', "list", ["a,b", 1]),
        ("""['a', "it's", 'x\\ty']""", "list", ["a", "it's", "x\ty"]),
        (" ", "list", []),
        ("[a], b; c=d", "list:;", ["[a], b", "c=d"]),
        ('{"a": [null]}', "json", {"a": [None]}),
    ],
)
def test_a_cell_is_read_as_its_column_s_type(tmp_path, text, kind, expected):
    assert repr(cell(tmp_path, text, kind)) == repr(expected)


@pytest.mark.parametrize(
    ("text", "kind", "cause"),
    [
        ("1,234", "number", "line 2: 'My Field' holds '1,234', which is not a number"),
        ("1e+999", "number", "not a number"),
        ("maybe", "boolean", "none of true"),
        ("['a' 'b']", "list", "not a list"),
        ("a;b", "list", "as in list:;"),
        ("{", "json", "not JSON"),
        ("1", "date", "takes NAME=TYPE"),
    ],
)
def test_a_cell_that_does_not_fit_is_refused(tmp_path, text, kind, cause):
    with pytest.raises(InvalidArgument, match=cause):
        cell(tmp_path, text, kind)


def test_a_type_for_a_missing_column_is_never_skipped_unless_rows_differ(tmp_path):
    (path := tmp_path / "a.tsv").write_text("id\ttext\tyear\n1\tx\t2\n")
    with pytest.raises(InvalidArgument, match="names 'yaer', but the columns are"):
        read(path, "yaer=number", on_bad_row=lambda row: None)
    (path := tmp_path / "a.jsonl").write_text(f'{ROW}\n{{"id": 2, "text": "", "year": "2"}}')
    assert [each.metadata for each in read(path, "year=number")] == [{}, {"year": 2}]


def test_a_text_file_has_its_path_and_folders_as_metadata(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    for name in ("a/b/c.md", "top.txt"):
        (tmp_path / name).write_text("x")
    assert [each.metadata for each in read(tmp_path)] == [
        {"path": "a/b/c.md", "folder": "a/b", "folders": ["a", "a/b"]},
        {"path": "top.txt", "folder": "", "folders": []},
    ]
