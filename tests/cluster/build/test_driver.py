"""Whole builds, with the steps run in this process so that a test can count and interrupt them."""

import errno
import json
import os

import numpy as np
import pytest

from cluster.build import codebook, job, reading, sample, steps, survey
from cluster.build.attempt import Attempt
from cluster.build.driver import build_index
from cluster.build.workfolder import WorkFolder
from coordinator import Searcher
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder
from latefleet.errors import DamagedIndex, InvalidArgument, LatefleetError
from latefleet.index import sampling
from latefleet.index.manifest import WORK
from latefleet.index.pooling import pool_vectors
from latefleet.index.reader import Index
from latefleet.index.store import Folder
from latefleet.index.writer import write_index
from latefleet.results import Document
from tests.builds import (
    LocalWorkers,
    build,
    failing_at,
    interrupt,
    stored,
    write_jsonl,
    write_texts,
)
from tests.stored_indexes import (
    assert_close,
    files_of,
    read_back,
    unit_vectors,
    write_vectors_folder,
)

pytestmark = pytest.mark.usefixtures("small_units")

LENGTHS = [0, 40, 3, 0, 150, 22, 61, 8, 0, 35, 90, 17, 0]
VECTORS = unit_vectors(LENGTHS)
IDS = ["007", "NA", "é/2", *(f"d{n}" for n in range(10))]


@pytest.fixture
def folder(tmp_path):
    return write_vectors_folder(tmp_path / "vectors", VECTORS, IDS)


def test_units_in_any_order_give_the_bytes_that_one_process_writes(folder, tmp_path):
    write_index(tmp_path / "plain", list(map(Document, IDS)), VECTORS, seed=3, segment_documents=8)
    for backwards in (False, True):
        root = tmp_path / str(backwards)
        report = build([folder], root, LocalWorkers(backwards=backwards), seed=3)
        assert stored(root, False) == stored(tmp_path / "plain", False)
        assert sorted(os.listdir(root)) == ["codebooks", "manifests", "segments"]
    assert (report.documents, report.vectors, report.segments) == (13, sum(LENGTHS), 2)
    assert Index.open(root).encoder is None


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
    monkeypatch.setattr(codebook, "PICKS_A_TASK", 2000)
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


def test_a_build_interrupted_before_any_task_resumes_and_repeats_nothing(folder, tmp_path):
    undisturbed = LocalWorkers()
    build([folder], tmp_path / "whole", undisturbed)
    for at in range(len(undisturbed.finished)):
        root, first, second = tmp_path / str(at), failing_at(at), LocalWorkers()
        with pytest.raises(KeyboardInterrupt):
            build([folder], root, first)
        with pytest.raises(InvalidArgument, match="has not finished"):
            Index.open(root)
        assert build([folder], root, second).resumed
        assert files_of(root) == files_of(tmp_path / "whole")
        assert len(first.finished + second.finished) == len(undisturbed.finished)


def test_a_kill_after_any_write_loses_no_other_and_gives_the_same_index(
    model, tmp_path, monkeypatch
):
    texts = write_texts(tmp_path / "corpus.jsonl", [150, 60])
    written, doomed, write = [], [None], WorkFolder.save

    def save(work, file, arrays):
        write(work, file, arrays)
        written.append(file)
        if len(written) == doomed[0]:
            raise KeyboardInterrupt

    monkeypatch.setattr(WorkFolder, "save", save)
    monkeypatch.setattr(job, "RUN_TOKENS", 100)
    build([texts], tmp_path / "whole", model=model)
    for doomed[0] in range(1, (total := len(written)) + 1):
        written.clear()
        with pytest.raises(KeyboardInterrupt):
            build([texts], root := tmp_path / str(doomed[0]), model=model)
        build([texts], root, model=model)
        assert files_of(root) == files_of(tmp_path / "whole")
        again = {file.partition("/")[0] for file in written if written.count(file) > 1}
        assert again <= {"batches", "passages", "units.npz"}  # which another write completes
        assert len(written) <= total + 2


def test_a_failure_at_any_disk_sync_is_explained_and_recovered_from(tmp_path, monkeypatch):
    folder = write_vectors_folder(tmp_path / "vectors", unit_vectors([70, 70]))
    calls, failing = [], [None]

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == failing[0]:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    build([folder], tmp_path / "whole")
    total = len(calls)
    for at in [*range(1, total - 5, 7), *range(total - 5, total + 1)]:
        root, failing[0] = tmp_path / str(at), at
        calls.clear()
        with pytest.raises(LatefleetError, match=r"No space left.*free some space"):
            build([folder], root)
        build([folder], root)
        assert files_of(root) == files_of(tmp_path / "whole")


@pytest.mark.parametrize("overwrite", [False, True])
def test_work_left_by_a_kill_just_after_the_commit_is_cleared(folder, root, monkeypatch, overwrite):
    with monkeypatch.context() as patch:
        patch.setattr(Attempt, "end", lambda attempt: None)
        build([folder], root, overwrite=overwrite)
    assert (root / WORK).exists()
    report = build([folder], root, failing_at(0, AssertionError), overwrite=overwrite)
    assert (report.up_to_date, report.generation) == (True, 1)
    assert not (root / WORK).exists()


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_finished_command_finds_the_index_up_to_date(texts, model, root, overwrite):
    first, before = build([texts], root, model=model), files_of(root)
    again = build([texts], root, failing_at(0, AssertionError), model=model, overwrite=overwrite)
    assert (first.up_to_date, again.up_to_date, again.documents) == (False, True, first.documents)
    assert files_of(root) == before
    with pytest.raises(InvalidArgument, match="already holds an index"):
        build([texts], root, model=model, pool=2)
    texts.write_text(texts.read_text().replace("river", "water"))
    with pytest.raises(InvalidArgument, match="already holds an index"):
        build([texts], root, model=model)


def test_overwriting_with_the_same_input_repairs_damage(folder, root):
    build([folder], root)
    whole = stored(root, manifests=False)
    next(root.glob("segments/*/codes/c/0")).write_bytes(b"")
    assert build([folder], root, overwrite=True).generation == 2
    assert whole.items() <= stored(root).items()


def test_a_restart_removes_what_the_abandoned_build_had_published(folder, root, tmp_path):
    build([folder], tmp_path / "whole", workers := LocalWorkers())
    interrupt([folder], root, at=len(workers.finished) - 1, nbits=1)
    assert any(root.glob("segments/*"))
    build([folder], root, overwrite=True)
    assert files_of(root) == files_of(tmp_path / "whole")


def test_a_damaged_unit_is_not_built_into_the_index(folder, root, tmp_path):
    build([folder], tmp_path / "whole", workers := LocalWorkers())
    interrupt([folder], root, at=workers.finished.index(steps.assemble_segment))
    path = next(root.glob(f"{WORK}/*/compressed/0/0.npz"))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(DamagedIndex, match=path.name):
        build([folder], root)


@pytest.mark.parametrize("change", [{"nbits": 1}, {"seed": 5}, {"truncate": 9}, {"pool": 2}])
def test_changed_settings_are_refused_by_name_or_restarted(texts, model, root, change):
    interrupt([texts], root, at=25, model=model)
    before = files_of(root)
    with pytest.raises(InvalidArgument, match=f"--{next(iter(change))} was .* --overwrite"):
        build([texts], root, model=model, **change)
    assert files_of(root) == before
    assert not build([texts], root, model=model, overwrite=True, **change).resumed


def test_changed_text_is_refused_by_name_but_moved_text_resumes(texts, model, root):
    interrupt([texts], root, at=25, model=model)
    moved = texts.with_name("moved.jsonl")
    moved.write_bytes(texts.read_bytes())
    texts.write_text(texts.read_text().replace("river", "water"))
    with pytest.raises(InvalidArgument, match=r"corpus\.jsonl differs"):
        build([texts], root, model=model)
    assert build([moved], root, model=model).resumed


def test_changed_vectors_are_refused_by_name(folder, root):
    def rewrite(finished):
        if any(root.glob("codebooks/*")):
            np.save(folder / "vectors.npy", -np.concatenate(VECTORS))

    with pytest.raises(InvalidArgument, match=r"vectors\.npy changed during the build"):
        build([folder], root, LocalWorkers(rewrite))
    with pytest.raises(InvalidArgument, match=r"vectors\.npy differs"):
        build([folder], root)


def test_overwriting_shows_the_old_index_until_the_commit(folder, tmp_path, root):
    build([folder], root)
    (root / "notes.txt").write_text("mine")
    old = files_of(root)
    other = write_vectors_folder(tmp_path / "other", unit_vectors([60] * 3, seed=1))
    with pytest.raises(InvalidArgument, match=r"already holds an index.*--overwrite"):
        build([other], root)
    assert files_of(root) == old
    interrupt([other], root, overwrite=True)
    seen = []
    watching = LocalWorkers(lambda _: seen.append(Index.open(root).documents))
    assert build([other], root, watching, overwrite=True).resumed
    assert set(seen) == {13}
    assert Index.open(root).documents == 3
    assert old.items() <= files_of(root).items()


def test_a_build_that_lost_the_first_commit_can_replace_the_winner(folder, root):
    def compete(finished):
        if finished == 1:
            write_index(root, [Document("other")], unit_vectors([9]))

    with pytest.raises(InvalidArgument, match=r"another writer committed.*--overwrite"):
        build([folder], root, LocalWorkers(compete))
    report = build([folder], root, overwrite=True)
    assert (report.resumed, report.generation, report.documents) == (True, 2, len(IDS))


def write_to(root, upserted, deleted):
    searcher = Searcher.open(root)
    searcher.upsert([{"id": upserted, "vectors": VECTORS[2]}])
    return searcher.delete([deleted]).generation


def present(root, *ids):
    return [document is not None for document in Searcher.open(root).get(ids)]


@pytest.mark.parametrize("detour", ["none", "a kill in the restart", "a mistake"])
def test_writes_during_a_rebuild_outlast_its_restart(folder, root, tmp_path, monkeypatch, detour):
    build([folder], root)
    interrupt([folder], root, overwrite=True, nbits=1)
    write_to(root, "new", "007")
    if detour == "a mistake":
        twice = write_vectors_folder(tmp_path / "twice", unit_vectors([3, 3]), "aa")
        with pytest.raises(InvalidArgument, match="duplicate id"):
            build([twice], root, overwrite=True)
    elif detour != "none":
        with monkeypatch.context() as patch:
            patch.setattr(Folder, "delete_tree", lambda *_: kill())
            interrupt([folder], root, overwrite=True, nbits=4)
    assert build([folder], root, overwrite=True, nbits=4).nbits == 4
    assert present(root, "new", "007", "NA") == [True, False, True]
    assert not (root / WORK).exists()


def test_since_keeps_later_writes_through_a_resume_and_must_be_a_generation(folder, root):
    build([folder], root)
    exported = write_to(root, "before", "007")
    newest = write_to(root, "after", "NA")
    for wrong in [{"since": 1}, *({"since": n, "overwrite": True} for n in (0, newest + 1))]:
        with pytest.raises(InvalidArgument, match="--since"):
            build([folder], root, **wrong)
    interrupt([folder], root, overwrite=True, since=exported)
    assert build([folder], root, overwrite=True).resumed
    assert present(root, "before", "007", "after", "NA") == [False, True, True, False]


def test_a_folder_or_file_that_is_not_ours_is_never_written(folder):
    before = files_of(folder)
    with pytest.raises(InvalidArgument, match="holds other files"):
        build([folder], folder, overwrite=True)
    with pytest.raises(InvalidArgument, match="is a file"):
        build([folder], folder / "ids.txt", overwrite=True)
    assert files_of(folder) == before


def test_a_second_build_is_refused_while_one_runs(folder, root):
    def compete(finished):
        with pytest.raises(InvalidArgument, match="another build is writing"):
            build([folder], root, overwrite=True, nbits=1)

    build([folder], root, LocalWorkers(compete), nbits=4)
    assert_close(read_back(Index.open(root))[1], VECTORS)


def kill():
    raise KeyboardInterrupt


def test_text_is_stored_whole_and_each_document_is_encoded_once(texts, model, root, monkeypatch):
    rows = [json.loads(line) for line in texts.read_text().splitlines()]
    expected = Encoder(resolve(model), threads=1).encode_documents([row["text"] for row in rows])
    encoded, encode = [], Encoder.encode_windows
    monkeypatch.setattr(
        Encoder,
        "encode_windows",
        lambda self, batch: encoded.extend(each.kept for each in batch) or encode(self, batch),
    )
    monkeypatch.setattr(sample, "KEPT_VECTORS", 0)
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


def test_text_is_pooled_within_each_document(texts, model, root):
    bodies = [json.loads(line)["text"] for line in texts.read_text().splitlines()]
    encoded = Encoder(resolve(model), threads=1).encode_documents(bodies)
    build([texts], root, model=model, pool=2, nbits=4)
    assert_close(read_back(Index.open(root))[1], [pool_vectors(each, 2) for each in encoded])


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
    for module in (reading, survey):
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


def test_writes_while_a_rebuild_first_compares_its_input_are_kept(
    folder, root, tmp_path, monkeypatch
):
    build([folder], root)
    other, read = write_vectors_folder(tmp_path / "other", VECTORS[::-1], IDS), survey.read_piece

    def read_slowly(piece, purpose):
        if not present(root, "new")[0]:
            write_to(root, "new", "007")
        return read(piece, purpose)

    monkeypatch.setattr(survey, "read_piece", read_slowly)
    build([other], root, overwrite=True)
    assert present(root, "new", "007", "NA") == [True, False, True]


@pytest.mark.parametrize("stranger", [-np.concatenate(VECTORS), VECTORS[2]], ids=["other", "cut"])
def test_vectors_that_were_swapped_and_put_back_are_not_mixed_in(folder, root, tmp_path, stranger):
    build([folder], tmp_path / "whole", workers := LocalWorkers())

    def swap(finished):
        if finished == workers.finished.index(steps.compress_unit) + 1:
            (folder / "vectors.npy").rename(tmp_path / "kept.npy")
            np.save(folder / "vectors.npy", stranger)

    with pytest.raises(InvalidArgument, match=r"vectors\.npy changed during the build"):
        build([folder], root, LocalWorkers(swap))
    (tmp_path / "kept.npy").rename(folder / "vectors.npy")
    assert build([folder], root).resumed
    assert files_of(root) == files_of(tmp_path / "whole")


@pytest.mark.parametrize("mine", ["segments/talks/a.txt", "codebooks/survey.pdf", "manifests/a"])
def test_a_folder_that_only_shares_a_name_with_ours_is_refused(folder, root, mine):
    Folder(root).write(mine, b"mine")
    with pytest.raises(InvalidArgument, match=f"other files, such as '{mine}'"):
        build([folder], root)
