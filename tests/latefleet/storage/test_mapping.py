"""A reader checks, and downloads, only the blocks of the documents that it asks for."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latefleet import DamagedIndex
from latefleet.index.partition import split
from latefleet.index.reader import Index
from latefleet.index.updates.editor import Editor
from latefleet.index.verification import verify_index
from latefleet.storage import checksums
from latefleet.storage.bucket import Bucket
from latefleet.storage.checksums import FileHasher, FileRecord
from shard_worker.shard import Shard
from tests.support.changing import built, contents

BLOCK = 256


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checksums, "BLOCK_BYTES", BLOCK)
        yield


@given(st.lists(st.integers(0, 3 * BLOCK), max_size=5))
def test_a_files_record_does_not_depend_on_the_pieces_that_it_came_in(sizes):
    content, hasher = np.random.default_rng(0).bytes(sum(sizes)), FileHasher()
    for size, end in zip(sizes, np.cumsum(sizes), strict=True):
        hasher.update(memoryview(content[end - size : end]))
    record = hasher.record()
    assert FileRecord(record.size, record.checksum) == FileRecord.of(content)
    assert len(record.block_numbers) == max(1, -(-len(content) // BLOCK))
    for at in record.block_numbers if record.blocks else ():
        assert record.matches(at, [content[at * BLOCK : (at + 1) * BLOCK]])


def test_damage_stops_only_the_shard_that_maps_it(tmp_path):
    path = next(built(tmp_path, 200).glob("segments/*/residuals/c/0/0"))
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    index = Index.open(tmp_path)
    first, second = split(index, 2)
    assert Shard(index, first).documents == 100
    with pytest.raises(DamagedIndex, match="residuals"):
        Shard(index, second)
    assert list(verify_index(tmp_path).damaged) == [path.relative_to(tmp_path).as_posix()]


def test_a_node_downloads_only_the_vectors_that_it_uses_and_each_once(s3, tmp_path, monkeypatch):
    whole, fetched, read = Index.open(built(tmp_path, 200)), [], Bucket.read

    def noted(bucket, key, *arguments):
        content = read(bucket, key, *arguments)
        fetched.extend([len(content)] if "residuals/c" in key else [])
        return content

    shutil.rmtree(Index.open(built(s3, 200)).store.folder, ignore_errors=True)
    monkeypatch.setattr(Bucket, "read", noted)
    expected = whole.segment(whole.manifest.segments[0].name).residuals
    for _ in range(2):
        index = Index.open(s3)
        [own] = split(index, 4)[1]
        Shard(index, [own])
        found = index.segment(own.segment, own.start, own.stop).residuals
        assert np.array_equal(found[300:600], expected[300:600])
        assert expected.nbytes / 4 <= sum(fetched) <= expected.nbytes / 4 + 2 * BLOCK
    fetched.clear()
    editor = Editor(index)
    editor.update([{"id": "d199", "metadata": {"n": 0}}])
    assert 0 < sum(fetched) <= 2 * BLOCK
    editor.compact()
    compacted = editor.index.rows(editor.index.manifest.segments[0])["residuals"]
    assert np.array_equal(compacted, expected) and len(contents(s3)) == 200
