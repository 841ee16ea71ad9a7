"""Reading a corpus in pieces, leaving rows out, and the dry run."""

import io
import json
import subprocess
import sys

import pytest

from cluster.build import preview
from cluster.build.preview import preview_build
from cluster.build.scan import corpus, reading
from cluster.build.sources import files
from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.corpus.documents import Columns
from latefleet.index.reader import Index
from tests.support.builds import LocalWorkers, build, interrupt, stored
from tests.support.stored_indexes import read_back, unit_vectors, write_vectors_folder

pytestmark = pytest.mark.usefixtures("small_units")


def spoil(path, **lines):
    rows = path.read_text().splitlines()
    for name, row in lines.items():
        rows[int(name.removeprefix("line")) - 1] = row
    path.write_text("\n".join(rows))


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(corpus, "PIECE_BYTES", 700)


def test_pieces_read_in_any_order_give_the_index_of_one_reading(texts, model, root, request):
    build([texts], whole := root.with_name("whole"), model=model)
    request.getfixturevalue("small_pieces")
    build([texts], root, workers := LocalWorkers(backwards=True), model=model)
    assert workers.finished.count(reading.read_if_visible) > 5
    assert stored(root, manifests=False) == stored(whole, manifests=False)


def test_the_driver_reads_what_workers_cannot_see(texts, model, root, small_pieces, monkeypatch):
    def unseen(path):
        raise FileNotFoundError

    monkeypatch.setattr(files, "known_stamp", unseen)
    assert build([texts], root, model=model).documents == 23


def test_faults_in_later_pieces_are_named_by_their_lines_in_the_file(
    texts, model, root, small_pieces
):
    spoil(texts, line12="{", line20="[]", line22='{"id": "t9", "text": ""}')
    with pytest.raises(InvalidArgument, match=r"corpus\.jsonl, line 12: not JSON"):
        build([texts], root, LocalWorkers(backwards=True), model=model)
    with pytest.raises(InvalidArgument, match=r"'t9' at .* line 10 and .* line 22"):
        build([texts], root, model=model, skip_bad_rows=True)
    assert not root.exists()


def test_skipping_lists_every_row_and_a_resume_must_ask_for_it_again(
    texts, model, root, small_pieces
):
    spoil(texts, line1="{", line20="[]")
    interrupt([texts], root, at=40, model=model, skip_bad_rows=True)
    with pytest.raises(InvalidArgument, match="line 1: not JSON"):
        build([texts], root, model=model)
    report = build([texts], root, log=(log := io.StringIO()), model=model, skip_bad_rows=True)
    assert (report.documents, report.resumed) == (21, True)
    assert [row["line"] for row in report.skipped_rows] == [1, 20]
    assert f"skipped: {texts}, line 20: not a JSON object" in log.getvalue()


def test_a_file_that_changes_while_it_is_read_is_refused(texts, model, root, monkeypatch):
    def append(identifier):
        if identifier == b"t3":
            texts.write_text(texts.read_text() + "\n")
        return hash(identifier) % 2**64

    monkeypatch.setattr(reading, "id_hash", append)
    with pytest.raises(InvalidArgument, match=r"corpus\.jsonl changed during the build"):
        build([texts], root, model=model)


def test_named_columns_are_built_and_are_part_of_the_settings(model, root, tmp_path):
    (table := tmp_path / "a.csv").write_text("sku,name,blurb,text\n007,Toll,a bridge,old\n")
    build([table], root, model=model, columns=Columns("sku", "blurb", "name"))
    assert read_back(Index.open(root))[0] == [Document("007", "Toll\na bridge", {"text": "old"})]
    with pytest.raises(InvalidArgument, match="already holds an index"):
        build([table], root, model=model, columns=Columns("sku"))


@pytest.mark.parametrize("settings", [{}, {"pool": 2, "truncate": 25}])
def test_a_dry_run_foresees_the_build_and_writes_nothing(texts, model, root, settings):
    texts.write_text(texts.read_text().replace("river", "river,"))  # a token with no vector
    foreseen = build([texts], root, command=preview_build, model=model, **settings)
    assert not root.exists()
    built = build([texts], root, model=model, **settings)
    assert (foreseen.documents, foreseen.vectors) == (built.documents, built.vectors)
    assert foreseen.counts_are_exact
    assert foreseen.tokens > foreseen.vectors


def test_a_dry_run_sizes_an_index_of_vectors(tmp_path, root):
    folder = write_vectors_folder(tmp_path / "vectors", unit_vectors([999] * 8, dim=64))
    foreseen, built = build([folder], root, command=preview_build), build([folder], root)
    assert (foreseen.tokens, foreseen.vectors) == (None, built.vectors)
    assert foreseen.index_bytes == pytest.approx(built.bytes, rel=0.05)


def test_a_dry_run_of_a_large_corpus_counts_a_sample(model, root, tmp_path, monkeypatch):
    (table := tmp_path / "a.tsv").write_text("".join(f"{n}\tthe river\n" for n in range(100)))
    monkeypatch.setattr(preview, "COUNTED_BYTES", 200)
    foreseen = build([table], root, command=preview_build, model=model)
    assert (foreseen.tokens, foreseen.counts_are_exact) == (500, False)


def test_the_dry_run_command_lists_every_fault_and_exits_with_status_2(texts, model, root):
    spoil(texts, line2="\x1b", line5="[]", line7='{"id": "t0", "text": ""}')
    command = [sys.executable, "-c", "from cluster.cli import main; main()", "build", texts]
    command += ["--index", root, "--model", model, "--dry-run", "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    report = json.loads(result.stdout)
    assert result.returncode == 2
    assert [row["line"] for row in report["bad_rows"]] == [2, 5]
    assert report["duplicate_ids"] == [
        {"id": "t0", "first": f"{texts}, line 1", "again": f"{texts}, line 7"}
    ]
    assert result.stderr.count("bad row: ") == 2
