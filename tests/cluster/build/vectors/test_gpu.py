"""The steps of a build on a GPU, run on CPU tensors."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cluster.build import plan, pool_size, sample, steps, workers
from cluster.build.driver import build_index
from cluster.build.vectors import gpu
from cluster.build.vectors.encoding import keep_encoded
from latefleet.codec import sampling
from latefleet.index.reader import Index
from tests.support.builds import VECTORS, LocalWorkers, build, failing_at, write_jsonl
from tests.support.stored_indexes import assert_close, files_of, read_back


@pytest.fixture
def runs(small_units, monkeypatch):
    """Each task gets a few units, and only some of them are in the sample."""
    monkeypatch.setattr(plan, "GPU_TASK_ROWS", 250)
    monkeypatch.setattr(sample, "choose_units", lambda vectors, *_: np.arange(1, len(vectors), 2))
    monkeypatch.setattr(sampling, "SAMPLE_PER_CENTROID", 1)
    monkeypatch.setattr(gpu.TorchDevice, "save_every_tokens", 200)
    yield
    steps.forget()


def in_torch(pool=None):
    pool = pool or LocalWorkers()
    pool.device = "cpu:0"
    return pool


def assert_alike(one, other):
    (documents, vectors), expected = (read_back(Index.open(each)) for each in (one, other))
    assert documents == expected[0]
    assert_close(vectors, expected[1], cosine=0.97)


def test_runs_of_units_give_the_same_bytes_in_any_order_and_after_interruptions(
    runs, texts, model, root, tmp_path
):
    build([texts], tmp_path / "whole", whole := in_torch(), model=model)
    build([texts], tmp_path / "cpu", on_cpu := LocalWorkers(), model=model)
    for step in (keep_encoded, steps.compress_units):
        assert 1 < whole.finished.count(step) < on_cpu.finished.count(step)
    first, second = whole.finished.index(keep_encoded), whole.finished.index(steps.compress_units)
    for at in (first + 1, second - first):
        with pytest.raises(KeyboardInterrupt):
            build([texts], root, in_torch(failing_at(at)), model=model)
    build([texts], root, in_torch(LocalWorkers(backwards=True)), model=model)
    assert files_of(root) == files_of(tmp_path / "whole")


@pytest.mark.ray
@pytest.mark.ci
def test_a_gpus_worker_and_cpu_workers_on_ray_give_the_bytes_of_one_thread(
    small_units, texts, model, root, tmp_path, monkeypatch, request
):
    start_pool, threads = pool_size.start_pool, torch.get_num_threads()
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1, "CPU": 3}')
    monkeypatch.setattr(plan, "GPU_TASK_ROWS", 250)
    monkeypatch.setattr(workers, "MOST_UNITS_WITHOUT_RAY", 0)
    monkeypatch.setattr(workers, "choose_device", str)
    monkeypatch.setattr(pool_size, "start_pool", lambda *given: in_torch(start_pool(*given)))
    build_index([texts], root, model=model, device="cuda", pool=2)

    request.addfinalizer(lambda: (torch.set_num_threads(threads), steps.forget()))
    torch.set_num_threads(1)  # as in a worker
    build([texts], tmp_path / "alone", in_torch(), model=model, pool=2)
    assert files_of(root) == files_of(tmp_path / "alone")


@pytest.mark.parametrize("devices", [("cpu", "cpu:0"), ("cpu:0", "cpu")])
def test_a_build_resumes_on_another_device(runs, texts, model, root, tmp_path, devices):
    def stop(_):
        if first.finished.count(steps.compress_units) == 3:
            raise KeyboardInterrupt

    first, second = LocalWorkers(stop), LocalWorkers()
    first.device, second.device = devices
    with pytest.raises(KeyboardInterrupt):
        build([texts], root, first, model=model, nbits=4)
    assert build([texts], root, second, model=model, nbits=4).resumed
    build([texts], tmp_path / "cpu", model=model, nbits=4)
    assert_alike(root, tmp_path / "cpu")


def test_given_vectors_are_pooled_and_mixed_with_text_as_on_a_cpu(runs, folder, model, tmp_path):
    rows = [
        {"id": n, "vectors": each.tolist()} if n % 2 else {"id": n, "text": "the river " * n}
        for n, each in enumerate(filter(len, VECTORS))
    ]
    for corpus, pool in [(folder, 2), (write_jsonl(tmp_path / "mixed.jsonl", rows), 1)]:
        indexes = tmp_path / f"torch-{pool}", tmp_path / f"cpu-{pool}"
        for index, each in zip(indexes, (in_torch(), LocalWorkers()), strict=True):
            build([corpus], index, each, model=model, nbits=4, pool=pool)
        assert_alike(*indexes)


@given(st.lists(st.integers(1, 500), min_size=1), st.integers(1, 200), st.booleans())
def test_every_window_is_in_one_pass_of_bounded_size(lengths, copies, ignores_padding):
    lengths = np.array(lengths * copies)
    passes = list(gpu.like_lengths(lengths, 500, ignores_padding))
    assert sorted(np.concatenate([rows for rows, _ in passes])) == list(range(len(lengths)))
    for rows, width in passes:
        assert lengths[rows].max() <= width <= 500
        assert len(rows) * width <= gpu.PASS_TOKENS
        assert ignores_padding or width - lengths[rows].min() < 32
