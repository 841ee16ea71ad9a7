"""Corpora and indexes in object storage, on a real S3 server."""

import gzip
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cluster.build.resume import lock
from cluster.build.scan import corpus
from coordinator import Searcher
from latefleet.api.errors import InvalidArgument, LatefleetError
from latefleet.corpus import files
from latefleet.corpus.documents import read_documents
from latefleet.corpus.queries import read_queries
from latefleet.storage.locations import open_store
from tests.support.builds import LocalWorkers, build, interrupt, stored
from tests.support.stored_indexes import unit_vectors, write_vectors_folder

pytestmark = pytest.mark.usefixtures("small_units")


def upload(folder, url):
    for key, content in stored(folder).items():
        open_store(url).write(key, content)
    return url


def found(path):
    try:
        return [(row.document, row.line) for row in read_documents([path])]
    except InvalidArgument as error:
        return str(error).split()[1:4]


def test_a_bucket_reads_as_a_folder_does(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_BYTES", 300)
    for name, content in {
        "notes/é #1%20.md": b"one",
        "notes/deep/b.txt": b"",
        "notes/.hidden/c.md": b"no",
        f"notes/index/manifests/{1:020}.json": b"{}",
        "beir/corpus.jsonl.gz": gzip.compress(b'{"_id": 1, "text": "a"}'),
        "beir/queries.tsv": b"9\tq",
        "tables/a.csv": b'id,text\r\n007,"x\r\ny"\r\n',
    }.items():
        open_store(tmp_path).write(name, content)
    pq.write_table(pa.table({"id": range(99), "text": ["t"] * 99}), tmp_path / "tables/b.parquet")
    upload(tmp_path, s3)
    for path in ["notes", "notes/", "beir", "tables", "tables/b.parquet", "**/*.md", "t*", "n*/d*"]:
        assert found(f"{s3}/{path}") == found(f"{tmp_path}/{path}"), path
        assert found(f"{s3}/{path}")[0][0].id
    for path in ["absent.csv", "note", "notes/index"]:
        assert found(f"{s3}/{path}") == found(f"{tmp_path}/{path}"), path
    assert read_queries(f"{s3}/beir/queries.tsv") == {"9": "q"}


def test_text_builds_from_a_bucket_into_one_and_resumes(s3, texts, model, root, monkeypatch):
    monkeypatch.setattr(corpus, "PIECE_BYTES", 2000)
    paths, index = [f"{upload(texts.parent, f'{s3}/in')}/{texts.name}"], f"{s3}/index"
    interrupt(paths, index, at=42, model=model)
    with pytest.raises(InvalidArgument, match="has not finished"):
        Searcher.open(index)
    assert build(paths, index, model=model).resumed
    build([texts], root, model=model)
    assert stored(index) == stored(root)
    assert build(paths, index, model=model).up_to_date


def test_vectors_build_from_a_bucket(s3, tmp_path, root):
    folder = write_vectors_folder(tmp_path / "v", unit_vectors([90, 0, 70, 45]), "abcd")
    build([upload(folder, s3)], root, pool=2)
    build([folder], tmp_path / "local", pool=2)
    assert stored(root, manifests=False) == stored(tmp_path / "local", manifests=False)
    open_store(s3).write("vectors.npy", (folder / "vectors.npy").read_bytes()[:-9])
    with pytest.raises(InvalidArgument, match=r"vectors\.npy is not a complete array"):
        build([s3], tmp_path / "cut")


def test_an_index_lies_at_its_prefix_as_typed(s3, tmp_path):
    build([write_vectors_folder(tmp_path / "v", unit_vectors([9]))], f"{s3}/é #1%20?")
    assert {key.partition("/")[0] for key in stored(s3)} == {"é #1%20?"}


def test_a_bucket_takes_one_build_at_a_time_and_outlives_a_killed_one(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.1)
    folder = write_vectors_folder(tmp_path / "v", unit_vectors([50]))
    open_store(s3).write(lock._HEARTBEAT, b"the last of a killed build")

    def compete(finished):
        if finished == 1:
            with pytest.raises(InvalidArgument, match="another build is writing"):
                build([folder], s3, nbits=1, overwrite=True)

    assert build([folder], s3, LocalWorkers(compete)).nbits == 2
    assert {key.partition("/")[0] for key in stored(s3)} == {"codebooks", "manifests", "segments"}


def test_missing_credentials_are_named(s3, texts, model, root, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    for paths, index in [([texts], s3), ([f"{s3}/corpus.jsonl"], root)]:
        with pytest.raises(LatefleetError, match="AWS_ACCESS_KEY_ID"):
            build(paths, index, model=model)


def test_a_build_that_was_taken_for_dead_gives_way(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.05)
    folder, store = write_vectors_folder(tmp_path / "v", unit_vectors([50])), open_store(s3)

    def take_over(finished):
        for _ in range(5 if finished == 1 else 0):
            store.write(lock._HEARTBEAT, b"another's")
            time.sleep(0.1)

    with pytest.raises(LatefleetError, match="another build has taken over"):
        build([folder], s3, LocalWorkers(take_over))
    assert store.read(lock._HEARTBEAT) == b"another's"
    assert build([folder], s3).resumed
