"""SIGKILL in every stage, and a build that must wait for room, on real Ray."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
import ray

from cluster.runtime import worker_pool
from cluster.runtime.startup import connect, environment
from cluster.runtime.tasks import call
from latefleet.api.errors import InvalidArgument, Unavailable
from tests.support.builds import build, stored
from tests.support.killing import enable_every_step
from tests.support.waiting import eventually

pytestmark = pytest.mark.ray

REPOSITORY = str(Path(__file__).parents[4])
WORKERS = 2
STEPS = {
    *("label_picks", "move_centres", "sort_chunk"),
    *("read_if_visible", "tokenize_batch", "keep_encoded", "draw_chunk", "find_groups"),
    *("split_groups", "join_codebook", "compress_units", "assemble_segment", "measure_quality"),
}


@pytest.fixture(scope="module")
def address():
    with environment({"PYTHONPATH": REPOSITORY}), connect():
        yield ray.get_runtime_context().gcs_address


@pytest.mark.ci
@pytest.mark.parametrize("victim", ["worker", "driver"])
def test_a_kill_in_every_stage_repeats_little_and_changes_nothing(
    address, texts, model, tmp_path, monkeypatch, victim
):
    enable_every_step(monkeypatch)
    build([texts], tmp_path / "undisturbed", model=model)
    command = [
        sys.executable,
        "-m",
        "tests.support.killing",
        address,
        tmp_path,
        texts,
        model,
        victim,
    ]
    (writes := tmp_path / "writes").touch()
    runs = []
    while not runs or runs[-1].returncode == -signal.SIGKILL:
        before = writes.read_text().split()
        runs.append(subprocess.run(command, capture_output=True, text=True, timeout=600))
        if victim == "driver":  # a task may write several files, the last of which ends it
            again = set(before) & set(writes.read_text().split()[len(before) :])
            assert len([f for f in again if not f.startswith(("batches", "pass"))]) <= WORKERS
    assert runs[-1].returncode == 0, runs[-1].stderr
    assert stored(tmp_path / "index") == stored(tmp_path / "undisturbed")
    kills = {file.name.removeprefix("killed-in-") for file in tmp_path.glob("killed-in-*")}
    if victim == "driver":
        assert kills == STEPS | {"amended", "commit_build", "end"}
    else:
        assert (kills, len(runs)) == (STEPS, 1)
        assert sum(n - 1 for n in Counter(writes.read_text().split()).values()) <= len(STEPS)


def test_a_build_says_what_it_waits_for_and_gives_up_on_a_task_that_always_kills(
    address, monkeypatch
):
    monkeypatch.setattr(worker_pool, "NOTICE_SECONDS", 0.2)
    monkeypatch.setattr(worker_pool, "RETRIES", 1)
    other = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    assert other.wait(60)
    notes = []

    def note(message):
        if not notes:
            ray.util.remove_placement_group(other)
        notes.append(message)

    with closing(worker_pool.RayWorkers(worker_pool.PoolSize(1, 1, 10**8, 1), 1, note)) as pool:
        assert call(pool, abs, -3) == 3
        assert "waiting for Ray to place a worker with 1 CPU and 0.1 GB" in notes[0]
        with pytest.raises(Unavailable, match="keep dying"):
            call(pool, signal.raise_signal, signal.SIGKILL)


def test_a_frozen_worker_is_replaced_but_a_slow_one_is_not(address, tmp_path, monkeypatch):
    monkeypatch.setattr(worker_pool, "NOTICE_SECONDS", 0.2)
    mark, notes = tmp_path / "frozen", []

    def freeze_once():
        if not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(60)  # another thread may take the signal, and this one run on for a moment
        return os.getpid()

    with closing(
        worker_pool.RayWorkers(worker_pool.PoolSize(1, 1, 10**8, 1), 1, notes.append)
    ) as pool:
        first = call(pool, os.getpid)
        call(pool, time.sleep, 3)
        assert call(pool, os.getpid) == first
        assert call(pool, freeze_once) != first
    assert any("silent" in note for note in notes)


def test_only_the_tasks_that_need_no_device_go_to_the_cpu_workers(address):
    size = worker_pool.PoolSize(1, 1, 10**8, 1)
    with closing(worker_pool.RayWorkers(size, 1, print)) as pool:
        main = call(pool, os.getpid)
        pool.add_cpu_workers(size)
        eventually(lambda: call(pool, os.getpid) != main)
        assert call(pool, os.getpid, on_device=True) == main


@pytest.mark.parametrize("wrong", ["", "local"])
def test_an_address_that_would_start_ray_with_its_defaults_is_refused(wrong, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was started"))
    with pytest.raises(InvalidArgument, match="names no cluster"), connect(wrong):
        pass
