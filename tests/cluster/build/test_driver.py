"""What whole builds store and refuse, with the steps run in this process."""

import json
import os

import numpy as np
import pytest

from cluster.build import codebook, sample
from cluster.build.driver import build_index
from cluster.build.scan import reading, summary
from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.codec import sampling
from latefleet.codec.pooling import pool_vectors
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder
from latefleet.encoder.vocabulary import Vocabulary
from latefleet.index.reader import Index
from latefleet.index.writer import write_index
from tests.support.builds import (
    IDS,
    LENGTHS,
    VECTORS,
    LocalWorkers,
    build,
    failing_at,
    interrupt,
    kill,
    stored,
    write_jsonl,
)
from tests.support.stored_indexes import (
    assert_close,
    files_of,
    read_back,
    unit_vectors,
    write_vectors_folder,
)

pytestmark = pytest.mark.usefixtures("small_units")


def test_units_in_any_order_give_the_bytes_that_one_process_writes(folder, tmp_path):
    write_index(tmp_path / "plain", list(map(Document, IDS)), VECTORS, seed=3, segment_documents=8)
    for backwards in (False, True):
        root = tmp_path / str(backwards)
        report = build([folder], root, LocalWorkers(backwards=backwards), seed=3)
        assert stored(root, False) == stored(tmp_path / "plain", False)
        assert sorted(os.listdir(root)) == ["codebooks", "manifests", "segments"]
    assert (report.documents, report.vectors, report.segments) == (13, sum(LENGTHS), 2)
    assert Index.open(root).encoder is None
    assert 0 < report.stages["Compressing"] < sum(report.stages.values()) <= report.seconds + 0.01


@pytest.mark.parametrize(
    "vectors",
    [
        unit_vectors([1]),
        unit_vectors([5]) * 20,
        unit_vectors([0] * 9 + [4] + [0] * 9),
        unit_vectors([30, 9], dim=1),
        unit_vectors([30, 9], dim=37, dtype=np.float32),
        [np.asfortranarray(each) for each in unit_vectors([200])],
    ],
    ids=["one vector", "identical", "empty segments", "dim 1", "dim 37", "Fortran order"],
)
def test_odd_corpora_build_with_no_id_shifted(tmp_path, root, vectors):
    build([write_vectors_folder(tmp_path / "odd", vectors)], root, nbits=4)
    documents, kept = read_back(Index.open(root))
    assert [document.id for document in documents] == list(map(str, range(len(vectors))))
    assert_close(kept, vectors)


def test_groups_found_in_shared_rounds_are_those_of_one_process_and_as_good(
    tmp_path, root, monkeypatch
):
    vectors = unit_vectors([90] * 40)
    folder = write_vectors_folder(tmp_path / "vectors", vectors)
    at_once = build([folder], tmp_path / "at once")
    monkeypatch.setattr(sampling, "MOST_PICKS_AT_ONCE", 0)
    monkeypatch.setattr(codebook, "SAMPLES_PER_TASK", 2000)
    documents = [Document(str(n)) for n in range(40)]
    write_index(tmp_path / "plain", documents, vectors, segment_documents=8)
    interrupt([folder], root, at=30)
    shared = build([folder], root, workers := LocalWorkers(backwards=True))
    assert 0 < workers.finished.count(codebook.move_centres) < sampling.ITERATIONS
    assert stored(root, False) == stored(tmp_path / "plain", False)
    assert shared.reconstruction_error == pytest.approx(at_once.reconstruction_error, rel=0.1)


def test_several_vectors_folders_build_as_one(folder, tmp_path, root):
    halves = [
        write_vectors_folder(tmp_path / name, VECTORS[part], IDS[part])
        for name, part in [("a", slice(6)), ("b", slice(6, None))]
    ]
    build(halves, root)
    build([folder], tmp_path / "whole")
    assert stored(root, False) == stored(tmp_path / "whole", False)


def test_text_is_stored_whole_and_each_document_is_encoded_once(texts, model, root, monkeypatch):
    rows = [json.loads(line) for line in texts.read_text().splitlines()]
    whole = Encoder(resolve(model), threads=1).encode_passages([row["text"] for row in rows])
    expected = [each.vectors for each in whole]
    encoded, encode = [], Encoder.encode_windows
    monkeypatch.setattr(
        Encoder,
        "encode_windows",
        lambda self, batch: encoded.extend(each.kept for each in batch) or encode(self, batch),
    )
    monkeypatch.setattr(sample, "ENCODED_SAMPLE_VECTORS", 0)
    for module in (sample, codebook):
        monkeypatch.setattr(module, "sample_size", lambda total: 400)
    for stop in (2, 9):
        with pytest.raises(KeyboardInterrupt):
            stopping = LocalWorkers(lambda _, stop=stop: len(encoded) > stop and kill())
            build([texts], root, stopping, model=model, nbits=4)
    assert 0 < len(encoded) < len(rows)
    build([texts], root, model=model, nbits=4)
    assert np.concatenate(encoded).sum() == sum(map(len, expected))
    index = Index.open(root)
    documents, kept = read_back(index)
    assert documents == [Document(row["id"], row["text"], {"n": row["n"]}) for row in rows]
    assert_close(kept, expected)
    assert index.encoder == resolve(model).to_json()


def test_each_text_is_tokenised_once(texts, model, root, monkeypatch):
    read, prepare = [], Vocabulary._prepared
    monkeypatch.setattr(Vocabulary, "_prepared", lambda *a: read.append(a[1]) or prepare(*a))
    build([texts], root, model=model)
    bodies = [json.loads(line)["text"] for line in texts.read_text().splitlines()]
    assert [text for text in read if len(text) > 1] == list(filter(None, bodies))


def test_truncation_cuts_the_vectors_but_not_the_stored_text(texts, model, root):
    build([texts], root, model=model, truncate=10)
    index = Index.open(root)
    documents, kept = read_back(index)
    assert max(map(len, kept)) == index.manifest.build["truncate"] == 10
    assert len(documents[2].text.split()) == 300


def test_the_units_encoded_for_the_sample_span_the_corpus():
    vectors = np.array([10, 100] * 500)
    chosen = sample.choose_units(vectors, 5_000, seed=0)
    assert 5_000 <= vectors[chosen].sum() < 7_000
    assert set(chosen // 50) == set(range(20))


def test_pooled_vectors_are_stored_as_if_they_had_been_given(folder, tmp_path, root):
    pooled = [pool_vectors(each, 3) for each in VECTORS]
    write_index(tmp_path / "plain", list(map(Document, IDS)), pooled, segment_documents=8)
    assert build([folder], root, pool=3).pool == 3
    assert stored(root, False) == stored(tmp_path / "plain", False)


def test_long_text_is_stored_as_passages_and_pooled_within_each(texts, model, root):
    bodies = [json.loads(line)["text"] for line in texts.read_text().splitlines()]
    encoded = Encoder(resolve(model), threads=1).encode_passages(bodies)
    pooled = [each.pooled(2) for each in encoded]
    build([texts], root, model=model, pool=2, nbits=4)
    index = Index.open(root)
    assert_close(read_back(index)[1], [each.vectors for each in pooled])
    tables = [
        table.tolist()
        for rows in map(index.rows, index.manifest.segments)
        for table in np.split(rows["passages"], rows["passage_offsets"][1:-1])
    ]
    assert tables == [each.passages.tolist() for each in pooled]
    assert len(tables[2]) > 1


def test_a_model_named_with_vectors_is_pinned(folder, model, root):
    build([folder], root, model=model)
    assert Index.open(root).encoder == resolve(model).to_json()


def test_mistakes_are_refused_before_any_task_and_leave_nothing(folder, texts, model, tmp_path):
    first = write_jsonl(tmp_path / "a.jsonl", [{"id": name, "text": "a"} for name in "xyz"])
    second = write_jsonl(tmp_path / "b.jsonl", [{"id": name, "text": "a"} for name in "wvuy"])
    (tmp_path / "bad.jsonl").write_text('{"id": "a", "text": "a"}\n{"id": \n')
    (tmp_path / "empty.jsonl").touch()
    wide = write_vectors_folder(tmp_path / "wide", unit_vectors([3, 3], dim=24))
    twice = write_vectors_folder(tmp_path / "twice", unit_vectors([3] * 3), "aba")
    hollow = write_vectors_folder(tmp_path / "hollow", unit_vectors([0, 0]))
    with_model = {"model": model}
    for paths, settings, message in [
        ([first, second], with_model, r"'y' at .*a\.jsonl, line 2 and .*b\.jsonl, line 4"),
        ([twice], {}, r"'a' at .*ids\.txt, line 1 and .*ids\.txt, line 3"),
        ([tmp_path / "bad.jsonl"], with_model, r"bad\.jsonl.*2"),
        ([tmp_path / "empty.jsonl"], with_model, r"empty\.jsonl"),
        ([tmp_path / "absent.jsonl"], {}, "does not exist"),
        ([hollow], {}, "no vectors"),
        ([wide], with_model, "dimension 24.*makes 16"),
        ([folder, wide], {}, "one dimension"),
        ([folder, texts], {}, "cannot be mixed"),
        ([folder], {"nbits": 3}, "nbits must be"),
        ([folder], {"pool": 0}, "pool must be"),
        ([folder], {"truncate": 30}, "--truncate"),
        ([texts], {"truncate": 0, **with_model}, "truncate must be"),
        ([texts], {"model": str(tmp_path / "no-model")}, "no-model"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            build(paths, tmp_path / "index", failing_at(0, AssertionError), **settings)
        assert not (tmp_path / "index").exists()


def test_ids_whose_hashes_collide_are_not_duplicates(folder, root, monkeypatch):
    for module in (reading, summary):
        monkeypatch.setattr(module, "id_hash", len)
    assert build([folder], root).documents == len(IDS)


def test_a_bad_vector_is_named_before_training_and_the_fixed_input_builds(folder, root):
    rows = np.concatenate(VECTORS)
    rows[400, 2] = np.nan
    np.save(folder / "vectors.npy", rows)
    workers = LocalWorkers()
    with pytest.raises(InvalidArgument, match=r"vectors\.npy.*row 400 holds NaN"):
        build([folder], root, workers)
    assert codebook.find_groups not in workers.finished
    np.save(folder / "vectors.npy", np.concatenate(VECTORS))
    assert build([folder], root).documents == len(IDS)


def test_the_gpu_steps_on_cpu_tensors_store_the_vectors_that_the_cpu_steps_do(
    texts, model, tmp_path
):
    in_torch = LocalWorkers()
    in_torch.device = "cpu:0"
    for name, workers in [("torch", in_torch), ("cpu", LocalWorkers())]:
        build([texts], tmp_path / name, workers, model=model, nbits=4)
    (documents, vectors), expected = (read_back(Index.open(tmp_path / n)) for n in ("torch", "cpu"))
    assert documents == expected[0]
    assert_close(vectors, expected[1], cosine=0.98)
    assert files_of(tmp_path / "torch") != files_of(tmp_path / "cpu")


@pytest.mark.parametrize(("device", "cause"), [("cuda", "use device cpu"), ("tpu", "auto, cpu or")])
def test_a_device_that_is_not_there_is_refused_before_any_work(
    folder, root, monkeypatch, device, cause
):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(InvalidArgument, match=cause):
        build_index([folder], root, device=device)
    assert not root.exists()
