"""`eval`, `tune`, `why` and `search --explain`, on a stored index and on a running one."""

import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from cluster.cli import app
from coordinator import Searcher
from latefleet import InvalidArgument, LatefleetError
from tests.support.fleet import Fleet
from tests.support.texts import SPECIAL, sentences, write_texts
from tests.support.topics import ids
from tests.support.waiting import eventually

QUERIES = sentences(45, seed=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quality")
    write_texts(folder, 400)
    (folder / "queries.tsv").write_text("".join(f"q{n}\t{q}\n" for n, q in enumerate(QUERIES)))
    return folder


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def report(*arguments):
    return json.loads(run(*arguments, "--json"))


def test_each_loss_is_measured_against_its_own_truth(folder, tmp_path):
    searcher, names = (
        Searcher.open(folder / "index"),
        [each.id for each in SPECIAL] + [f"p{n}" for n in range(400)],
    )
    names.remove("long")  # it is stored as one passage, so encoding it again gives another score
    texts, kept, qrels = [each.text for each in searcher.get(names)], [], []
    for n, query in enumerate(QUERIES[:3]):
        stored = searcher.search(query, exhaustive=True).hits
        fresh = {names[int(hit.id)] for hit in searcher.rerank(query, texts=texts, k=10).hits}
        shallow = set(ids(searcher, query, effort=0.01))
        kept.append([len({hit.id for hit in stored} & other) / 10 for other in (shallow, fresh)])
        qrels.append(f"q{n} 0 {stored[2].id} 1\n")
    (tmp_path / "qrels").write_text("".join(qrels))
    command = ["eval", folder / "index", "--queries", folder / "queries.tsv", "--losses"]
    command += ["--qrels", tmp_path / "qrels", "--effort", 0.01]
    cascade, compression = 1 - np.mean(kept, axis=0)
    assert cascade > 0 and compression > 0
    expected = {"cascade": cascade, "compression": compression, "model": 0.5}
    assert report(*command)["losses"] == pytest.approx(expected)
    assert "lost by model" in run(*command)


def test_a_sweep_is_reported_and_drawn(folder, tmp_path):
    command = ["eval", folder / "index", "--queries", folder / "queries.tsv"]
    sweep = ["--sweep", "ndocs=10,404", "--ncells", 9999]  # with every cell, only ndocs can lose
    shallow, deep = report(*command, *sweep, "--plot", tmp_path / "a.png")["sweep"]
    assert shallow["recall_vs_exhaustive@10"] < deep["recall_vs_exhaustive@10"] == 1
    assert (shallow["ndocs"], deep["ndocs"]) == (10, 404) and shallow["bytes_read"] < deep[
        "bytes_read"
    ]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    for flags, cause in [
        (["--sweep", "k"], "takes one of"),
        (["--sweep", "ndocs=1.5"], "write --sweep ndocs=10,20,40"),
        (["--sweep", "effort=0"], "effort must be"),
        (["--plot", tmp_path / "a.png"], "add one"),
        (["--sweep", "effort", "--plot", tmp_path / "a.doc"], "must end in"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            run(*command, *flags)


@pytest.mark.parametrize("through", ["index", "cluster"])
def test_a_running_cluster_picks_up_tuned_settings(folder, tmp_path, through):
    index = shutil.copytree(folder / "index", tmp_path / "index")
    with Fleet(index, 1) as fleet:
        command = ["tune", index if through == "index" else fleet.address]
        tuned = report(*command, "--queries", folder / "queries.tsv", "--recall", 0.8)
        assert tuned["reached"] and min(tuned["lower_bound"], tuned["held_back_recall"]) >= 0.8
        assert tuned["queries"] + tuned["held_back_queries"] == len(set(QUERIES))
        assert [row["query_maxlen"] for row in tuned["query_maxlen"]] == [None, 24, 16]
        client = fleet.client
        eventually(lambda: client.status().generation == tuned["generation"])
        assert client.status().search_defaults == {**tuned["settings"], "k": 10}
        stored, given, built_in = (
            client.search(QUERIES[0], **settings).trace.bytes_read
            for settings in (
                {},
                {"use_defaults": False, **tuned["settings"]},
                {"use_defaults": False},
            )
        )
        assert stored == given != built_in


def test_nothing_is_stored_by_a_dry_run_or_for_a_recall_out_of_reach(folder, monkeypatch):
    command = ["tune", folder / "index", "--queries", folder / "queries.tsv", "--recall"]
    assert "stored     no" in run(*command, 0.8, "--dry-run")
    with pytest.raises(InvalidArgument, match="out of reach: it takes at least 407"):
        run(*command, 0.999)
    monkeypatch.setattr("cluster.quality.tuning.share_kept", lambda found, best: 0.5)
    monkeypatch.setattr("cluster.quality.tuning._STEPS", 1)
    with pytest.raises(LatefleetError, match="out of reach, so nothing was stored"):
        run(*command, 0.8)
    assert Searcher.open(folder / "index").status().generation == 1


def test_why_and_explain_print_what_they_found(folder):
    asked = [folder / "index", "river water"]
    assert report("why", *asked, "accents", "--filter", '{"n": 1}')["lost_at"] == "filter"
    assert run("why", *asked, "p0").startswith("lost at rank: ")
    rows = [
        line.split() for line in run("search", *asked, "--explain", "--id", "accents").splitlines()
    ]
    assert [row[2:] for row in rows if row[:1] == ["river"]] == [["R\u00cdVER", "16:21"]]


def judged(folder, tmp_path, name, qrels, *flags):
    (tmp_path / "queries.tsv").write_text(f"id\ttext\n{name}\t{QUERIES[0]}\n")
    (tmp_path / "qrels").write_text("".join(f"{name} 0 {each} 1\n" for each in qrels))
    files = ["--queries", tmp_path / "queries.tsv", "--qrels", tmp_path / "qrels"]
    command = ["eval", folder / "index", *files, "--ndocs", 404, "--json", *flags]
    result = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)
    return json.loads(result.stdout), result.stderr


def test_a_querys_own_document_is_not_counted(folder, tmp_path):
    best = ids(Searcher.open(folder / "index"), QUERIES[0], k=11, exhaustive=True)
    flags = ["--losses", "--sweep", "ndocs=404", "--run", tmp_path / "run"]
    found, notes = judged(folder, tmp_path, best[0], [best[1]], *flags)
    assert (found["nDCG@10"], found["sweep"][0]["nDCG@10"], found["losses"]["model"]) == (1, 1, 0)
    assert found["recall_vs_exhaustive@10"] == 1 and "their own id" in notes
    assert [line.split()[2] for line in (tmp_path / "run").read_text().splitlines()] == best[1:]
    assert judged(folder, tmp_path, best[0], [best[10]])[0]["RR@10"] == pytest.approx(0.1)
    assert judged(folder, tmp_path, best[0], [best[0]])[0]["nDCG@10"] == 1


def test_judged_documents_that_the_index_lacks_are_not_the_models_loss(folder, tmp_path):
    best = ids(Searcher.open(folder / "index"), QUERIES[0], exhaustive=True)[0]
    found, notes = judged(folder, tmp_path, "q", [best, "gone"], "--losses")
    assert (found["losses"]["model"], found["absent_documents"]) == (0, 1)
    assert found["nDCG@10"] == pytest.approx(0.6131, abs=1e-4)
    assert "'gone', are not in the index" in notes
    with pytest.raises(InvalidArgument, match="none of the documents"):
        judged(folder, tmp_path, "q", ["gone"])


@pytest.mark.parametrize("command", [["eval"], ["tune", "--recall", 0.8, "--dry-run"]])
def test_the_advice_for_a_long_query_can_be_followed(folder, tmp_path, command):
    queries = tmp_path / "queries.tsv"
    queries.write_text((folder / "queries.tsv").read_text() + f"long\t{'river ' * 600}\n")
    command = [*command, folder / "index", "--queries", queries]
    with pytest.raises(InvalidArgument, match=r"'long'.*set --query-maxlen"):
        run(*command)
    assert report(*command, "--query-maxlen", 40)["queries"]


def test_an_unreadable_query_stops_neither_eval_nor_tune(folder, tmp_path):
    (queries := tmp_path / "queries.tsv").write_text(
        f"{(folder / 'queries.tsv').read_text()}q99\t?!\n"
    )
    index = shutil.copytree(folder / "index", tmp_path / "index")
    assert report("eval", index, "--queries", queries, "--losses", "--sample", 2)["queries"] == 46
    assert report("tune", index, "--queries", queries, "--recall", 0.5)["reached"]
