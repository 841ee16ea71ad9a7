import os

import pytest

from latefleet.api.errors import InvalidArgument
from latefleet.corpus.queries import read_qrels, read_queries

QUERIES = {
    "beir.jsonl": '{"_id": "01", "text": "why?", "metadata": {}}\n{"_id": 2, "text": "a \\"b"}\n',
    "marco.tsv": '01\twhy?\r\n\r\n2\ta "b\r\n',
    "topics.txt": '01\twhy?\n2\ta "b',
    "sheet.csv": '\ufeffQuery;QID\nwhy?;01\n"a ""b";2\n',
}
QRELS = {
    "beir.tsv": "query-id\tcorpus-id\tscore\n01\ta\t2\n01\tb\t0\n2\tNA\t-1\n",
    "headerless.tsv": "01\ta\t2\n01\tb\t0\n2\tNA\t-1\n",
    "marco.tsv": "01\t0\ta\t2\n01\t0\tb\t0\n2\t0\tNA\t-1\n",
    "trec.qrels": "\ufeff01 Q0  a 2\r\n\r\n01 Q0 b\t0\r\n 2 Q0 NA -1\r\n",
    "trec.tsv": "01 0 a 2\n01 0 a 2\n01 0 b 0\n2 0 NA -1\n",
    "sheet.csv": "Relevance,DocID,QID\n2.0,a,01\n0.0,b,01\n-1.0,NA,2\n",
}


def written(folder, name, content):
    (folder / name).write_bytes(content.encode())
    return folder / name


@pytest.mark.parametrize("name", QUERIES)
def test_every_layout_gives_the_same_queries(tmp_path, name):
    assert read_queries(written(tmp_path, name, QUERIES[name])) == {"01": "why?", "2": 'a "b'}


@pytest.mark.parametrize("name", QRELS)
def test_every_layout_gives_the_same_judgments(tmp_path, name):
    expected = {"01": {"a": 2, "b": 0}, "2": {"NA": -1}}
    assert read_qrels(written(tmp_path, name, QRELS[name])) == expected


@pytest.mark.parametrize("separator", [" ", "\t"])
def test_judgments_from_a_pipe_are_read_whole(separator):
    content = "".join(separator.join((str(n), "0", "a", "1\n")) for n in range(1200))
    reading, writing = os.pipe()
    with open(reading):
        with open(writing, "w") as pipe:
            pipe.write(content)
        assert read_qrels(f"/dev/fd/{reading}") == {str(n): {"a": 1} for n in range(1200)}


def test_an_id_may_hold_a_space_where_tabs_separate_fields(tmp_path):
    assert read_qrels(written(tmp_path, "qrels", "1\tmy notes.md\t1\n")) == {
        "1": {"my notes.md": 1}
    }


@pytest.mark.parametrize(
    ("reader", "content", "cause"),
    [
        (read_queries, "1\ta\n\n1\tb\n", "line 3: line 1 has the id '1' too"),
        (read_queries, "1\ta\n2\t \n", "line 2: query '2' has no text"),
        (read_queries, "a query with no id\n", "line 1: cannot tell the columns"),
        (read_queries, "\n", "holds no queries"),
        (read_qrels, "1 0 a 0.5\n", "line 1: the score '0.5' must be a whole number"),
        (read_qrels, "1 0 a 1\n1 0 a 2\n", "line 2: document 'a' already has the score 1"),
        (read_qrels, "1 0 a 1\n1 b 1\n", "line 2: expected 4 fields"),
        (read_qrels, "1 Q0 a 1 21.5 a-run-file\n", "line 1: cannot tell the columns"),
        (read_qrels, "query-id\tcorpus-id\tscore\n", "holds no judgments"),
    ],
)
def test_a_fault_is_refused_with_its_line(tmp_path, reader, content, cause):
    with pytest.raises(InvalidArgument, match=cause):
        reader(written(tmp_path, "file.txt", content))


@pytest.mark.parametrize("reader", [read_queries, read_qrels])
def test_a_missing_file_is_named(tmp_path, reader):
    with pytest.raises(InvalidArgument, match=r"cannot read .*absent\.tsv"):
        reader(tmp_path / "absent.tsv")
