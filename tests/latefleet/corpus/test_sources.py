import pytest

from latefleet.api.errors import InvalidArgument
from latefleet.corpus.documents import read_documents


def lay_out(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode())


def texts(*paths):
    return [(row.document.id, row.document.text) for row in read_documents(paths)]


def test_each_text_file_is_a_document_named_by_its_path(tmp_path):
    lay_out(tmp_path, {"b.txt": "", "a/é.md": "\ufeff# One\r\ntwo\r\n", ".git/x.txt": "hidden"})
    assert texts(tmp_path) == [("a/é.md", "# One\ntwo"), ("b.txt", "")]


def test_a_folder_of_tables_is_read_in_name_order_without_its_notes(tmp_path):
    lay_out(tmp_path, {"2.csv": "2,b", "1.tsv": "1\ta", "README.md": "about"})
    assert texts(tmp_path) == [("1", "a"), ("2", "b")]


@pytest.mark.parametrize("corpus", ["corpus.tsv", "corpus/part-0.tsv"])
def test_a_beir_folder_means_its_corpus(tmp_path, corpus):
    lay_out(tmp_path, {corpus: "1\ta", "queries.tsv": "9\tq", "qrels/test.tsv": "9\t1\t1"})
    assert texts(tmp_path) == [("1", "a")]


def test_a_glob_names_text_files_from_its_fixed_part(tmp_path):
    lay_out(tmp_path, {"a/x.md": "1", "b/c/x.md": "2", "b/y.txt": "3"})
    assert texts(tmp_path / "**" / "*.md") == [("a/x.md", "1"), ("b/c/x.md", "2")]


def test_a_name_that_looks_like_a_glob_is_taken_literally_if_it_exists(tmp_path):
    lay_out(tmp_path, {"a[1].tsv": "1\tliteral", "a1.tsv": "1\tmatched"})
    assert texts(tmp_path / "a[1].tsv") == [("1", "literal")]


def test_a_file_named_twice_is_read_once(tmp_path):
    lay_out(tmp_path, {"a.tsv": "1\ta"})
    assert texts(tmp_path, tmp_path / "a.tsv") == [("1", "a")]


def test_files_of_other_formats_are_left_out_with_a_warning(tmp_path, caplog):
    lay_out(tmp_path, {"a.md": "x", "paper.pdf": ""})
    assert texts(tmp_path) == [("a.md", "x")]
    assert "paper.pdf" in caplog.text


def test_an_empty_table_and_a_lone_text_file_are_pointed_out(tmp_path, caplog):
    lay_out(tmp_path, {"empty.csv": "id,text\n", "table.txt": "1\ta\n2\tb"})
    assert texts(tmp_path / "empty.csv") == []
    assert len(texts(tmp_path / "table.txt")) == 1
    assert "empty.csv' holds no documents" in caplog.text
    assert "'table.txt' as one document" in caplog.text


@pytest.mark.parametrize("sign", [f"manifests/{1:020}.json", ".latefleet-build/plan.json"])
@pytest.mark.parametrize("path", ["", "*", "**/*.json*"])
def test_an_index_kept_beside_its_corpus_is_passed_over(tmp_path, sign, path):
    corpus = {"a.jsonl": '{"id": 1, "text": "a"}', "manifests/b.json": '{"id": 2, "text": "b"}'}
    lay_out(tmp_path, corpus | {f"index/{sign}": "{}", "index/segments/0/zarr.json": "{}"})
    assert texts(tmp_path / path) == [("1", "a"), ("2", "b")]


@pytest.mark.parametrize("path", ["", "*.tsv", "2.tsv"])
def test_a_broken_link_is_refused_rather_than_left_out(tmp_path, path):
    lay_out(tmp_path, {"1.tsv": "1\ta"})
    (tmp_path / "2.tsv").symlink_to(tmp_path / "unmounted" / "2.tsv")
    with pytest.raises(InvalidArgument, match=r"2\.tsv is a broken link"):
        texts(tmp_path / path)


def test_a_link_to_a_folder_is_passed_over_with_a_warning(tmp_path, caplog):
    lay_out(tmp_path, {"notes/a.md": "x", "elsewhere/b.md": "y"})
    (tmp_path / "notes" / "more").symlink_to(tmp_path / "elsewhere")
    assert texts(tmp_path / "notes") == [("a.md", "x")]
    assert "more', a link to a folder" in caplog.text


def test_vectors_cached_beside_a_table_are_left_out(tmp_path):
    lay_out(tmp_path, {"a.tsv": "1\ta", "cache/vectors.npy": "", "cache/ids.txt": "1"})
    assert texts(tmp_path) == [("1", "a")]


def test_a_missing_path_is_refused_before_any_row(tmp_path):
    lay_out(tmp_path, {"a.tsv": "1\ta"})
    with pytest.raises(InvalidArgument, match=r"b\.tsv does not exist"):
        next(read_documents([tmp_path / "a.tsv", tmp_path / "b.tsv"]))


@pytest.mark.parametrize(
    ("files", "path", "cause"),
    [
        ({"a.pdf": ""}, "", "holds no file"),
        ({"a.tsv": ""}, "*.csv", "no file matches"),
        ({"a.tsv": "", "b.md": ""}, "", "both tables"),
        ({"collection.tsv": "", "queries.dev.tsv": ""}, "", "queries or judgments"),
        ({"x/corpus.jsonl": "", "x/queries.jsonl": ""}, "", "queries or judgments"),
        ({"vectors.npy": "", "ids.txt": ""}, "", "is a vectors folder"),
        ({"part/vectors.npy": "", "part/ids.txt": "a"}, "", "part is a vectors folder"),
        ({f"manifests/{1:020}.json": "{}"}, "", "is an index"),
    ],
)
def test_an_unclear_folder_or_glob_is_refused(tmp_path, files, path, cause):
    lay_out(tmp_path, files)
    with pytest.raises(InvalidArgument, match=cause):
        texts(tmp_path / path)


def test_scifact_reads_whole(shared):
    assert len(dict(texts(shared / "data" / "scifact"))) == 5183


def test_a_link_to_a_text_file_does_not_take_its_place(tmp_path):
    (tmp_path / "v2.md").write_text("a")
    (tmp_path / "latest.md").symlink_to("v2.md")
    rows = read_documents([tmp_path, tmp_path / "v2.md"])
    assert [row.document.id for row in rows] == ["latest.md", "v2.md"]
