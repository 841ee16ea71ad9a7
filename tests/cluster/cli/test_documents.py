"""The commands `count`, `scan`, `export`, `update` and `delete --filter`."""

import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from cluster.cli import app
from cluster.cli.documents import formats
from coordinator import Searcher
from latefleet import InvalidArgument, Unavailable
from latefleet.api.scans import Scan
from tests.support.builds import build
from tests.support.fleet import Fleet
from tests.support.stored_indexes import unit_vectors
from tests.support.texts import write_texts
from tests.support.topics import METADATA, write_topics

AWKWARD = [
    {"id": " 007 ", "text": "  river\r\n\u2028\x00 \n", "metadata": METADATA},
    {"id": "empty", "text": "", "metadata": {"id": 1, "text": None, "title": "t", "a.b": {}}},
    {"id": "given", "text": "toll", "vectors": unit_vectors([5], 32)[0], "metadata": {"n": "x"}},
]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    with Searcher.open(index := write_texts(tmp_path_factory.mktemp("documents"), 20)) as searcher:
        searcher.upsert(AWKWARD)
    return index


@pytest.mark.parametrize("name", ["all.jsonl", "all.jsonl.gz", "all.parquet"])
def test_export_and_then_build_give_the_same_documents(source, tmp_path, name, monkeypatch):
    monkeypatch.setattr(formats, "_GROUP_DOCUMENTS", 10)
    report = json.loads(run("export", source, "--out", tmp_path / name, "--json"))
    build([tmp_path / name], tmp_path / "index", model=str(source.with_name("model")))
    before, after = (
        list(Searcher.open(n).scan(vectors="given")) for n in (source, tmp_path / "index")
    )
    assert before == after and report["exported"] == len(after) == 27
    [(old, new)] = [
        (a.vectors, b.vectors) for a, b in zip(before, after, strict=True) if a.id == "given"
    ]
    assert np.sum(old * new, axis=1).min() > 0.9
    assert sum(each.vectors is not None for each in after) == 1


@pytest.mark.parametrize("name", ["all.jsonl", "all.parquet"])
def test_an_index_without_a_model_is_exported_with_its_vectors(tmp_path, name):
    topics = write_topics(tmp_path / "topics", 30)
    run("export", topics.index, "--out", tmp_path / name)
    build([tmp_path / name], tmp_path / "index", model=None)
    assert list(Searcher.open(tmp_path / "index").scan()) == sorted(
        topics.documents, key=lambda d: d.id
    )


def test_a_failed_export_leaves_the_earlier_file(source, tmp_path, monkeypatch):
    def fail(scan):
        raise Unavailable("gone")

    (out := tmp_path / "out.parquet").write_text("earlier")
    monkeypatch.setattr(Scan, "__next__", fail)
    with pytest.raises(Unavailable):
        run("export", source, "--out", out)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]
    for wrong, cause in ((tmp_path / "out.csv", "must end in"), (out / "a.jsonl", "cannot write")):
        with pytest.raises(InvalidArgument, match=cause):
            run("export", source, "--out", wrong)


@pytest.mark.parametrize("served", [False, True])
def test_documents_are_counted_patched_listed_and_deleted(source, tmp_path, served):
    index, patches = shutil.copytree(source, tmp_path / "index"), tmp_path / "patches.jsonl"
    lines = [
        json.dumps({"id": id_, "metadata": {"t": "a", "n": None}}) for id_ in ("p2", "p1", "x")
    ]
    with Fleet(index) if served else Searcher.open(index) as opened:
        target, tagged = opened.address if served else index, ["--filter", '{"t": "a"}']
        patches.write_text("\n".join([*lines, '{"id": "p3"}']))
        with pytest.raises(InvalidArgument, match=r"line 4: .*nothing was updated"):
            run("update", target, patches)
        assert run("count", target, *tagged) == "0\n"
        patches.write_text("\ufeff" + "\r\n\r\n".join(lines))
        report = json.loads(run("update", target, patches, "--batch", 2, "--json"))
        assert (report["updated"], report["unknown"]) == (2, 1)
        listed = run("scan", target, *tagged, "--fields", "metadata").splitlines()
        assert list(map(json.loads, listed)) == [
            {"id": n, "metadata": {"t": "a"}} for n in ("p1", "p2")
        ]
        for wrong in (["--filter", "{}"], ["p1", *tagged], ["--filter", ""]):
            with pytest.raises(InvalidArgument, match="filter"):
                run("delete", target, *wrong)
        assert json.loads(run("delete", target, *tagged, "--json"))["deleted"] == 2
        assert json.loads(run("count", target, "--json")) == {"count": 25}
