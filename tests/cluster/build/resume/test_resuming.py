"""Builds that are interrupted, with the steps run in this process so that they can be counted."""

import errno
import os

import numpy as np
import pytest

from cluster.build import steps
from cluster.build.resume.record import BuildRecord
from cluster.build.resume.workfolder import WorkFolder
from cluster.build.vectors.device import Device
from latefleet.api.errors import DamagedIndex, InvalidArgument, LatefleetError
from latefleet.index.manifest import WORK
from latefleet.index.reader import Index
from tests.support.builds import (
    VECTORS,
    LocalWorkers,
    build,
    failing_at,
    interrupt,
    write_texts,
)
from tests.support.stored_indexes import (
    files_of,
    unit_vectors,
    write_vectors_folder,
)

pytestmark = pytest.mark.usefixtures("small_units")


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
    monkeypatch.setattr(Device, "save_every_tokens", 100)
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
        patch.setattr(BuildRecord, "end", lambda record: None)
        build([folder], root, overwrite=overwrite)
    assert (root / WORK).exists()
    report = build([folder], root, failing_at(0, AssertionError), overwrite=overwrite)
    assert (report.up_to_date, report.generation) == (True, 1)
    assert not (root / WORK).exists()


def test_a_restart_removes_what_the_abandoned_build_had_published(folder, root, tmp_path):
    build([folder], tmp_path / "whole", workers := LocalWorkers())
    interrupt([folder], root, at=len(workers.finished) - 1, nbits=1)
    assert any(root.glob("segments/*"))
    build([folder], root, overwrite=True)
    assert files_of(root) == files_of(tmp_path / "whole")


def test_a_damaged_unit_is_not_built_into_the_index(folder, root, tmp_path):
    build([folder], tmp_path / "whole", workers := LocalWorkers())
    interrupt([folder], root, at=workers.finished.index(steps.assemble_segment))
    path = next(root.glob(f"{WORK}/*/compressed/0/0-1.npz"))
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


@pytest.mark.parametrize("stranger", [-np.concatenate(VECTORS), VECTORS[2]], ids=["other", "cut"])
def test_vectors_that_were_swapped_and_put_back_are_not_mixed_in(folder, root, tmp_path, stranger):
    build([folder], tmp_path / "whole", workers := LocalWorkers())

    def swap(finished):
        if finished == workers.finished.index(steps.compress_units) + 1:
            (folder / "vectors.npy").rename(tmp_path / "kept.npy")
            np.save(folder / "vectors.npy", stranger)

    with pytest.raises(InvalidArgument, match=r"vectors\.npy changed during the build"):
        build([folder], root, LocalWorkers(swap))
    (tmp_path / "kept.npy").rename(folder / "vectors.npy")
    assert build([folder], root).resumed
    assert files_of(root) == files_of(tmp_path / "whole")
