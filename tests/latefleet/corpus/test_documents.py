import csv
import datetime
import decimal
import gzip
import io
import json
import pickle
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.corpus import lines
from latefleet.corpus.documents import read_documents

PLAIN = [Document("007", "first text"), Document("NA", "second"), Document("é/2", "third")]
PLAIN_TSV = "007\tfirst text\nNA\tsecond\né/2\tthird\n"
PLAIN_JSON = "".join(json.dumps({"id": each.id, "text": each.text}) + "\n" for each in PLAIN)


def read(folder, name, content):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [row.document for row in read_documents([path])]


def parquet(columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


SAME_DOCUMENTS = {
    "plain.jsonl": PLAIN_JSON,
    "windows.JSONL": "\ufeff" + PLAIN_JSON.replace("\n", "\r\n\r\n"),
    "joined.ndjson": "".join("\ufeff" + line for line in PLAIN_JSON.splitlines(keepends=True)),
    "other-names.json": PLAIN_JSON.replace('"id"', '"DocID"').replace('"text"', '"Contents"'),
    "packed.jsonl.gz": gzip.compress(PLAIN_JSON.encode(), mtime=0),
    "headerless.tsv": PLAIN_TSV,
    "unterminated.tsv": PLAIN_TSV.rstrip(),
    "header.tsv": "\ufeffPID\tPassage\r\n" + PLAIN_TSV.replace("\n", "\r\n\t\r\n"),
    "old-mac.tsv": PLAIN_TSV.replace("\n", "\r"),
    "trailing-tabs.tsv": PLAIN_TSV.replace("\n", "\t\t\n"),
    "headerless.csv": PLAIN_TSV.replace("\t", ","),
    "semicolons.csv": ";\nID;Text\n" + PLAIN_TSV.replace("\t", ";") + ";\n",
    "tabs.csv": "id\ttext\n" + PLAIN_TSV,
    "hint.csv": "sep=|\nid|text\n" + PLAIN_TSV.replace("\t", "|"),
    "spaced.csv": 'id, text\n007, "first text"\nNA , second\né/2, third \n',
    "pandas.csv": ",text,id\n0,first text,007\n1,second,NA\n2,third,é/2\n",
    "joined.csv": "id,text\n007,first text\n\ufeffid,text\nNA,second\né/2,third\n",
    "table.parquet": parquet({"ID": ["007", "NA", "é/2"], "body": [each.text for each in PLAIN]}),
}


@pytest.mark.parametrize("name", SAME_DOCUMENTS)
def test_every_spelling_of_a_corpus_gives_the_same_documents(tmp_path, name):
    assert read(tmp_path, name, SAME_DOCUMENTS[name]) == PLAIN


def test_the_title_leads_the_text_and_other_columns_become_metadata(tmp_path):
    row = {"_id": 7, "title": "T", "text": "x", "doc_id": "d", "metadata": {"year": 2020}}
    expected = Document("7", "T\nx", {"doc_id": "d", "year": 2020})
    assert read(tmp_path, "a.jsonl", json.dumps(row)) == [expected]


def test_csv_metadata_stays_as_typed(tmp_path):
    [document] = read(tmp_path, "a.csv", "id,text,zip,when\n1,x,01234,01/02/2024\n")
    assert document.metadata == {"zip": "01234", "when": "01/02/2024"}


def test_parquet_metadata_becomes_json(tmp_path):
    columns = {
        "id": [1],
        "text": [None],
        "day": [datetime.date(2024, 2, 1)],
        "price": [decimal.Decimal("1.5")],
        "scores": [[1.0, float("nan")]],
    }
    metadata = {"day": "2024-02-01", "price": 1.5, "scores": [1.0, None]}
    assert read(tmp_path, "a.parquet", parquet(columns)) == [Document("1", "", metadata)]


def test_a_parquet_id_may_be_a_uuid(tmp_path):
    key = uuid.UUID(int=7)
    content = parquet({"id": pa.array([key.bytes], pa.uuid()), "text": ["x"]})
    assert read(tmp_path, "a.parquet", content) == [Document(str(key), "x")]


def test_an_empty_text_is_a_document_even_on_the_first_line(tmp_path):
    assert read(tmp_path, "a.tsv", "1\t\n2\tx\n") == [Document("1", ""), Document("2", "x")]


def test_a_stray_quote_in_tsv_swallows_nothing(tmp_path):
    texts = ['"open', 'a 5" disk', '"Stop," she said, "now"', 'close"']
    content = "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))
    assert [document.text for document in read(tmp_path, "a.tsv", content)] == texts


def test_a_tsv_field_quoted_by_a_spreadsheet_is_unquoted(tmp_path):
    assert read(tmp_path, "a.tsv", '1\t"a 5"" disk"\n') == [Document("1", 'a 5" disk')]


def test_commas_in_the_text_do_not_outvote_a_semicolon(tmp_path):
    assert read(tmp_path, "a.csv", "1;a, b, c\n") == [Document("1", "a, b, c")]


def test_rows_carry_the_line_on_which_they_start(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('\nid,text\n1,"two\nlines"\n\n2,x\n')
    assert [(row.path, row.line) for row in read_documents([path])] == [(path, 3), (path, 6)]


def test_rows_stream_out_before_a_later_fault(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(PLAIN_JSON + "broken\n")
    rows = read_documents([path])
    assert next(rows).document == PLAIN[0]
    with pytest.raises(InvalidArgument) as caught:
        list(rows)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_csv_field_may_be_longer_than_the_csv_module_allows_by_default(tmp_path):
    assert len(read(tmp_path, "a.csv", "id,text\n1," + "x" * 200_000)[0].text) == 200_000


def test_a_line_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InvalidArgument, match="line 2: the line passes the limit"):
        read(tmp_path, "a.tsv", "1\tx\n2\t" + "x" * lines.MAX_ROW_CHARACTERS)


FAULTS = {
    "cut.jsonl": (PLAIN_JSON + '{"id": "4", "te', "line 4: not JSON"),
    "array.jsonl": ('[{"id": 1, "text": "x"}]', "line 1: not a JSON object"),
    "no-text.jsonl": ('{"id": 1, "blurb": "x"}', "line 1: no text column among .*blurb"),
    "no-id.jsonl": (PLAIN_JSON + '{"text": "x"}', "line 4: no id column"),
    "null-id.jsonl": ('{"id": null, "text": "x"}', "line 1: the id is empty"),
    "float-id.jsonl": ('{"id": 1.10, "text": "x"}', "string or an integer"),
    "long-id.tsv": ("1" * 2000 + "\tx", "line 1: the id passes the limit"),
    "list-text.jsonl": ('{"id": 1, "text": ["x"]}', "text must be a string"),
    "two-ids.jsonl": ('{"id": 1, "_id": 2, "text": "x"}', "'id' and '_id' could each"),
    "key-twice.jsonl": ('{"id": 1, "text": "x", "text": "y"}', "'text' appears twice"),
    "surrogate.jsonl": ('{"id": 1, "text": "\\ud83d"}', "line 1: .* surrogate"),
    "deep.jsonl": ('{"id": 1, "text": "", "m": ' + "[" * 99 + "]" * 99 + "}", "levels deep"),
    "clash.jsonl": ('{"id": 1, "text": "", "a": 1, "metadata": {"a": 2}}', "both a column"),
    "latin.tsv": ("1\tx\n2\tcafé\n".encode("cp1252"), "line 2: this is not UTF-8"),
    "wide.tsv": ("1\tx\n".encode("utf-16-le"), "line 1: there is a NUL byte"),
    "extra.tsv": ("1\tx\n2\ty\tz\n", "line 2: expected 2 fields .* found 3"),
    "broken-line.tsv": ("1\tx\nmore\n", "line 2: expected 2 fields .* found 1"),
    "three.tsv": ("1\ttitle?\ttext?\n", "line 1: cannot tell the columns"),
    "odd-header.tsv": ("key\tmy blurb\nD1\tx\n", "line 1: cannot tell the columns"),
    "commas.tsv": ("id,text\n1,x\n", "line 1: .* separate fields by tabs"),
    "unnamed.csv": ("id,,text\n1,,x\n2,lost,y\n", "line 3: a value is in a column with no name"),
    "no-id.csv": ("name,text\na,x\n", "line 1: no id column"),
    "two-texts.csv": ("id,body,abstract\n1,x,y\n", "'body' and 'abstract' could each"),
    "name-twice.csv": ("id,text,a,a\n1,x,y,z\n", "repeats a name"),
    "titled.csv": (
        "My export,2024\nBy,me\nid,text\n1,x\n",
        "line 1: there is a row above the header",
    ),
    "unquoted.csv": ("id,text\n1,a, b\n", "line 2: expected 2 fields"),
    "open-quote.csv": ('id,text\n1,x\n2,"y\n3,z\n', "line 3: broken quoting"),
    "cut.tsv.gz": (gzip.compress(PLAIN_TSV.encode())[:-12], "not a complete gzip file"),
    "text.parquet": (PLAIN_TSV, "as a Parquet table"),
    "bytes.parquet": (parquet({"id": [1], "text": ["x"], "b": [b"x"]}), "row 1: 'b' holds bytes"),
    "sheet.xlsx": ("", "cannot tell the format"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_refused_with_its_file_and_cause(tmp_path, name):
    content, cause = FAULTS[name]
    with pytest.raises(InvalidArgument, match=cause) as caught:
        read(tmp_path, name, content)
    assert name in str(caught.value)


def test_an_error_escapes_the_control_characters_that_it_quotes(tmp_path):
    with pytest.raises(InvalidArgument) as caught:
        read(tmp_path, "a.csv", "id,\x1b[2Jblurb\n1,x\n")
    assert "\x1b" not in str(caught.value)


def corpora(awkward):
    characters = st.sampled_from(awkward + ",;| é\x85\u2028\x0c\\")
    texts = st.text(characters, max_size=12).map(lambda text: f"<{text}>")
    return st.lists(st.builds(Document, texts, texts, st.just({})), min_size=1, max_size=5)


@given(corpora('"\t\r\n'), st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]))
def test_csv_round_trips_any_text(tmp_path_factory, documents, separator, ending):
    writer = csv.writer(
        buffer := io.StringIO(), delimiter=separator, lineterminator=ending, quoting=csv.QUOTE_ALL
    )
    writer.writerows([("id", "text"), *((each.id, each.text) for each in documents)])
    assert read(tmp_path_factory.getbasetemp(), "a.csv", buffer.getvalue()) == documents


@given(corpora('"'))
def test_tsv_round_trips_any_text_without_tabs_or_line_breaks(tmp_path_factory, documents):
    content = "".join(f"{each.id}\t{each.text}\n" for each in documents)
    assert read(tmp_path_factory.getbasetemp(), "a.tsv", content) == documents


@given(corpora('"\t\r\n😀'), st.booleans())
def test_json_lines_round_trip_any_text(tmp_path_factory, documents, escape):
    rows = (
        json.dumps({"id": each.id, "text": each.text}, ensure_ascii=escape) for each in documents
    )
    assert read(tmp_path_factory.getbasetemp(), "a.jsonl", "\n".join(rows)) == documents


@given(
    st.lists(
        st.sampled_from([b"id", b"text", b"1", b"\xff", *(bytes([c]) for c in b'\t\r\n",;{}[: ')])
    ),
    st.sampled_from(["a.csv", "a.tsv", "a.jsonl", "a.parquet", "a.csv.gz"]),
)
def test_any_bytes_give_documents_with_ids_or_a_clear_error(tmp_path_factory, pieces, name):
    try:
        assert all(each.id for each in read(tmp_path_factory.getbasetemp(), name, b"".join(pieces)))
    except InvalidArgument as error:
        assert name in str(error)
