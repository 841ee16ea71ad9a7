"""What a compaction rewrites, how it slows a writer, and how large the journal grows."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latefleet import InvalidArgument
from latefleet.index import segment_writer
from latefleet.index.manifest import SegmentRecord
from latefleet.index.reader import Index
from latefleet.index.segment import MAX_SEGMENT_VECTORS
from latefleet.index.updates import editor as editors
from latefleet.index.updates import journal, policy
from latefleet.index.updates.commits import commit_next
from latefleet.index.updates.editor import Editor
from latefleet.index.updates.swap import switch_to
from latefleet.storage.groups import ZarrGroup
from tests.support.changing import built, contents, document
from tests.support.waiting import eventually


def editor(location):
    return Editor(Index.open(location))


def part(name, size):
    group = ZarrGroup(f"segments/{name}", {"cell_documents": None}, {})
    return policy.Part(SegmentRecord(1, size, group), 0, size)


@settings(max_examples=10)
@given(st.integers(2**18, 2**21))
def test_a_load_of_a_billion_vectors_leaves_few_segments_and_copies_each_vector_few_times(flush):
    parts, copied, flushes = [], 0, 10**9 // flush
    for name in range(flushes):
        merged = policy.next_merge(parts, flush, ())
        size = flush + sum(each.size for each in parts if each.segment.name in merged)
        parts = [each for each in parts if each.segment.name not in merged] + [part(name, size)]
        copied += size
        assert size <= MAX_SEGMENT_VECTORS and sum(each.size < 2**22 for each in parts) <= 4
    assert len(parts) <= 24 and copied <= 9 * flush * flushes


def test_a_compaction_leaves_large_segments_alone_unless_many_documents_are_deleted(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(policy, "_PENDING_ROWS", 1)
    own = editor(built(tmp_path, 60, segment_documents=50))
    large, small = (each.name for each in own.index.manifest.segments)
    own.upsert([document("d0", 99)])
    own.maintain()
    assert [each.name for each in own.index.manifest.segments[:2]] == [large, small]
    own.delete([f"d{n}" for n in range(11)])
    own.maintain()
    assert [each.documents for each in own.index.manifest.segments] == [39, 10]
    assert own.index.manifest.segments[1].name == small


def test_a_thorough_compaction_commits_a_segment_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "MAX_SEGMENT_VECTORS", 130)
    monkeypatch.setattr(policy, "MAX_SEGMENT_DOCUMENTS", 130)
    own = editor(built(tmp_path, 60, segment_documents=10))
    own.delete([f"d{n}" for n in range(0, 60, 10)])
    assert own.compact().generation == 5
    assert [each.documents for each in own.index.manifest.segments] == [18] * 3
    assert len(contents(tmp_path)) == 54


def test_a_thorough_compaction_stores_the_arrays_that_format_1_lacks(tmp_path, monkeypatch):
    own = editor(built(tmp_path))
    for module in (policy, segment_writer):
        monkeypatch.setattr(module, "FEW_DOCUMENTS", 10)
    assert own.compact().generation == own.compact().generation == 2
    assert "id_order" in own.index.manifest.segments[0].group.arrays


def test_positions_past_16_bits_are_deleted(tmp_path, monkeypatch):
    own, ids = editor(built(tmp_path, 2)), [f"e{n}" for n in range(66_000)]
    rows = own.index.rows(own.index.manifest.segments[0])
    empty = editors.planning.ingest.id_rows(dict.fromkeys(ids, 0), own.index.codebook)
    writer = segment_writer.SegmentWriter(own.index.store, tmp_path, own.index.codebook)
    batches = [segment_writer.DocumentBatch.of(each, 0, each.count) for each in (rows, empty)]
    segments = tuple(writer.write_segments(batches, True, segment_writer.SegmentCutter()))
    own._amend(
        lambda h: replace(h.manifest, segments=segments, base=2, documents=66_002),
        editors.IN_PROCESS,
    )
    monkeypatch.setattr(policy, "_PENDING_ROWS", 1)
    for id_ in ("e1", "e65537", "e65999"):  # the first two are equal in 16 bits
        assert own.delete([id_]).existed == 1 and own.maintain().segments == 1
    assert own.index.deleted(own.index.manifest.segments[0]).tolist() == [3, 65_539, 66_001]
    assert own.delete(["e1", "e65537", "e65998"]).existed == 1


def test_a_write_stores_the_same_bytes_however_many_segments_there_are(tmp_path):
    sizes = []
    for each in (4, 1):
        own = editor(built(tmp_path / str(each), 4, segment_documents=each))
        own.delete(["d0"])
        sizes.append(len(own.index.manifest.content))
        assert len(contents(tmp_path / str(each))) == 3
    assert abs(sizes[0] - sizes[1]) < 8 and sizes[0] < 1500


def test_a_writer_that_outruns_compaction_waits_until_that_catches_up(tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "_PENDING_ROWS", 10)
    own, waits = editor(built(tmp_path)), []
    monkeypatch.setattr(editors, "sleep", lambda s: (waits.append(s), editor(tmp_path).compact()))
    own.upsert([document(n) for n in range(20)])
    own.upsert([document(n) for n in range(20, 60)])
    manifest = own.index.manifest
    assert not waits and policy.write_delay(manifest, 5, 0) == 5 * policy.write_delay(
        manifest, 1, 0
    )
    own.upsert([document(n) for n in range(60, 70)])
    assert len(waits) == 1 and len(contents(tmp_path)) == 110


def test_a_slow_commit_is_not_starved_by_quick_writes(tmp_path):
    own, written, ended = editor(built(tmp_path, 3)), [], threading.Event()

    def write():
        while not ended.is_set():
            written.append(own.upsert([document(len(written))]))

    def slowly(head):
        """It lasts until a write has overtaken it, if writes go on."""
        eventually(lambda: head.manifest.reserved or own.index.generation > head.generation)
        return replace(head.manifest, search_defaults={"k": 3})

    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(write)
        try:
            commit_next(Index.open(tmp_path), slowly, insist=True)
        finally:
            ended.set()
        writing.result()
    assert Index.open(tmp_path).manifest.search_defaults == {"k": 3}
    assert len(written) >= 4 and len(contents(tmp_path)) == 3 + len(written)


def test_a_reservation_that_is_never_used_ends(tmp_path):
    commit_next(Index.open(built(tmp_path, 3)), lambda head: head.manifest, reserve=0.05)
    assert editor(tmp_path).delete(["d0"]).generation == 3
    assert not Index.open(tmp_path).manifest.reserved


@given(st.lists(st.dictionaries(st.integers(0, 2**64 - 1) | st.integers(0, 9), st.integers(1, 9))))
def test_merging_the_journal_keeps_the_last_generation_of_each_hash(files):
    last = {key: max(each.get(key, 0) for each in files) for each in files for key in each}
    arrays = [np.array(sorted(each.items()), np.uint64).reshape(-1, 2) for each in files]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal, "_AT_ONCE", 3)
        merged = [tuple(entry) for each in journal._merged(arrays, 2) for entry in each.tolist()]
    assert merged == sorted(each for each in last.items() if each[1] > 2)


def test_the_journal_forgets_the_oldest_writes_and_then_refuses_to_replay_them(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(journal, "SPARE_ENTRIES", 20)
    monkeypatch.setattr(policy, "_PENDING_ROWS", 1)
    own, other = editor(built(tmp_path / "index", 3)), Index.open(built(tmp_path / "other", 3))
    for n in range(12):
        own.delete([f"{n}-{at}" for at in range(10)] + ["d1"] * (n == 11))
        own.maintain()
        assert sum(each.rows for each in own.index.manifest.journal) <= 2 * (3 + 20)
    with pytest.raises(InvalidArgument, match="can tell only what came after generation"):
        switch_to(own.index, other, 1, False)
    switch_to(own.index, other, own.index.manifest.forgotten, False)
    assert contents(tmp_path / "index").keys() == {"d0", "d2"}
