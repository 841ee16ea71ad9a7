"""The commands that change an index: on its folder in this process, and on a cluster on Ray."""

import json
import os
import signal

import pytest
from typer.testing import CliRunner

from cluster.cli import app
from latefleet import Client, InvalidArgument
from tests.support.changing import DIM, built, contents, document
from tests.support.serving import Serve
from tests.support.shards import tokens
from tests.support.stored_indexes import write_vectors_folder
from tests.support.tiny_model import write_tiny_model
from tests.support.waiting import eventually

TABLE = "ID;Text;year\n007;a toll bridge;2019\nNA;river water;2021\né/2;upload error;2022\n"


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def ids(report):
    return [hit["id"] for hit in report["hits"]]


@pytest.fixture
def index(tmp_path):
    model, table = write_tiny_model(tmp_path / "model"), tmp_path / "table.csv"
    assert run("create", tmp_path / "index", "--model", model)["documents"] == 0
    table.write_text(TABLE)
    assert run("upsert", tmp_path / "index", table, "--batch", 2)["added"] == 3
    return tmp_path / "index"


def test_a_stored_index_is_filled_filtered_reranked_and_emptied(index, tmp_path):
    assert run("upsert", index, tmp_path / "table.csv")["replaced"] == 3
    recent = run("search", index, "river", "--filter", '{"year": {"gte": 2020}}', "--fields", "")
    assert sorted(ids(recent)) == ["NA", "é/2"] and recent["hits"][0]["text"] == ""
    assert ids(run("search", index, "river", "--id", "007", "--id", "x")) == ["007"]
    reranked = run("rerank", index, "river", "007", "x", "NA", "--normalize")
    assert (sorted(ids(reranked)), reranked["unknown_ids"]) == (["007", "NA"], ["x"])
    assert all(abs(hit["score"]) <= 1.01 for hit in reranked["hits"])
    assert sorted(ids(run("rerank", index, "river", "--text", "a", "--text", "b"))) == ["0", "1"]

    (tmp_path / "ids.txt").write_bytes("\ufeffNA\r\n\r\né/2\r\n".encode())
    deleted = run("delete", index, "x", "--ids-file", tmp_path / "ids.txt")
    assert (deleted["deleted"], deleted["unknown"], deleted["documents"]) == (2, 1, 1)
    assert run("compact", index)["segments"] == 1
    assert contents(index) == {"007": "a toll bridge"}


@pytest.mark.parametrize(
    ("last", "message"), [('{"id": "a", "text": "again"}', "duplicate id 'a'"), ("{", "line 2")]
)
def test_a_fault_late_in_a_corpus_stops_the_upsert_before_it_begins(index, tmp_path, last, message):
    (tmp_path / "more.jsonl").write_text(f'{{"id": "a", "text": "first"}}\n{last}\n')
    with pytest.raises(InvalidArgument, match=message):
        run("upsert", index, tmp_path / "more.jsonl", "--batch", 1)
    assert "a" not in contents(index)


@pytest.fixture
def notes(index, tmp_path):
    for name in ("index.md", "sub/index.md", "notes/index.md"):
        (path := tmp_path / "notes" / name).parent.mkdir(exist_ok=True)
        path.write_text(name)
    assert run("upsert", index, tmp_path / "notes")["added"] == 3
    return tmp_path / "notes"


@pytest.mark.parametrize("part", ["sub/index.md", "sub", "sub/*.md"])
def test_a_text_file_is_not_upserted_under_a_second_id(index, notes, part):
    before = contents(index)
    with pytest.raises(InvalidArgument, match=f"as 'sub/index.md'.*the folder {notes} instead"):
        run("upsert", index, notes / part)
    assert contents(index) == before
    for path, count in [(notes, 3), (notes / "index.md", 1), (notes / "s*/index.md", 1)]:
        assert run("upsert", index, path)["replaced"] == count


def test_a_new_file_does_not_replace_its_namesake_in_silence(index, notes, caplog):
    (notes / "new").mkdir()
    (notes / "new/index.md").write_text("river")
    run("upsert", index, notes / "new")
    assert f"may have come from {notes / 'index.md'}" in caplog.text


def test_text_that_gets_no_vectors_is_reported(index, tmp_path):
    (table := tmp_path / "thai.csv").write_text("id,text\nen,river\nth,สวัสดีครับ\n")
    printed = CliRunner().invoke(app, ["upsert", str(index), str(table)]).stderr
    assert "1 of 2 documents, such as 'th', got no vectors" in printed


def test_vectors_without_ids_are_not_upserted_over_others(index, tmp_path):
    with pytest.raises(InvalidArgument, match=r"no ids\.txt"):
        run("upsert", index, write_vectors_folder(tmp_path / "v", [tokens(3, 32, 0)]))


@pytest.mark.ray
def test_a_cluster_keeps_its_writes_through_a_kill_a_scale_and_a_switch(tmp_path):
    index, query = tmp_path / "index", tokens(6, DIM, 1000)
    run("create", index, "--dim", DIM)
    vectors = [document(n, n).vectors for n in range(30)]
    folder = write_vectors_folder(tmp_path / "v", vectors, range(30))
    with Serve(index, "--replicas", "2") as serve, Client(address := serve.address()) as client:
        assert run("upsert", address, folder)["documents"] == 30
        os.kill(lost := client.status().shards[0].pid, signal.SIGKILL)
        client.upsert([document("new", 1000)])
        assert run("delete", address, "1", "2")["documents"] == 29
        hits = client.search(query, 100).hits
        assert hits[0].id == "new" and len(hits) == 29

        def caught_up():
            rows = client.status().shards
            return all(r.state == "ready" and r.pid != lost and r.documents == 29 for r in rows)

        eventually(caught_up)
        client.scale(2, 1)
        since = run("compact", address)["generation"]
        assert client.search(query, 100).hits == hits
        client.upsert([document("late", 1000)])
        switched = run("switch", index, "--to", built(tmp_path / "other", 3), "--since", since)
        hits = client.search(query, min_generation=switched["generation"]).hits
        assert {hit.id for hit in hits} == {"d0", "d1", "d2", "late"}
        assert run("switch", index, "--back")["documents"] == 30
        eventually(lambda: len(client.search(query, 100).hits) == 30)
        assert serve.stop(signal.SIGTERM) == 0
        assert serve.leftovers() == []
