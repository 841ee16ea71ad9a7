"""The `build` and `verify` commands as users run them, on real Ray."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from cluster.build.pool_size import cpu_pool_size, cpus_beside_gpus, gpu_pool_size
from latefleet.api.results import Document
from latefleet.index.manifest import WORK
from latefleet.index.reader import Index
from latefleet.index.writer import write_index
from tests.support.builds import stored
from tests.support.stored_indexes import numbered, unit_vectors, write_vectors_folder
from tests.support.tiny_model import write_tiny_model

ALWAYS_ON_RAY = "import cluster.build.workers as w; w.MOST_UNITS_WITHOUT_RAY = 0; "
COMMAND = [sys.executable, "-c", ALWAYS_ON_RAY + "from cluster.cli import main; main()"]


def latefleet(*arguments):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@contextmanager
def running(*arguments):
    """Yields the command's process, and a function that lists it with all that it started."""
    process = subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    seen = set()

    def started():
        with suppress(psutil.NoSuchProcess):
            seen.update(psutil.Process(process.pid).children(recursive=True))
        return [each for each in seen if is_alive(each)]

    try:
        yield process, started
    finally:
        for each in started():
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.kill()
        process.communicate()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for(process, root, pattern):
    while not any(root.glob(f"{WORK}/*/{pattern}")):
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


@pytest.mark.ray
def test_a_build_survives_ctrl_c_and_a_killed_worker_with_the_same_bytes(tmp_path):
    vectors = unit_vectors([100] * 3000, dim=32)
    write_index(tmp_path / "plain", [Document(str(n)) for n in range(3000)], vectors)
    root = tmp_path / "index"
    command = ("build", write_vectors_folder(tmp_path / "v", vectors), "--index", root, "--json")

    with running(*command) as (process, started):
        wait_for(process, root, "training/*.sample")
        assert started()
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=120)
        assert process.returncode == 130
        assert "again to resume" in errors
        assert "Traceback" not in errors
        assert started() == []

    with running(*command) as (process, started):
        wait_for(process, root, "groups/codebook.json")
        workers = [each for each in started() if "BuildWorker" in " ".join(each.cmdline())]
        assert not any("torch" in mapped.path for mapped in workers[0].memory_maps())
        workers[0].kill()
        output, errors = process.communicate(timeout=300)
        assert process.returncode == 0, errors
    assert json.loads(output)["resumed"]
    assert stored(root, manifests=False) == stored(tmp_path / "plain", manifests=False)


@pytest.mark.ray
def test_text_builds_on_a_ray_that_is_already_running(tmp_path):
    from cluster.runtime.startup import connect

    model = write_tiny_model(tmp_path / "model")
    corpus = tmp_path / "corpus.tsv"
    corpus.write_text("".join(f"{n}\tthe toll on bridge {n} of the river\n" for n in range(200)))
    with connect():
        import ray

        address = ray.get_runtime_context().gcs_address
        arguments = ("--index", tmp_path / "index", "--model", model, "--ray-address", address)
        result = latefleet("build", corpus, *arguments, "--json")
        assert result.returncode == 0, result.stderr
        assert any(node["Alive"] for node in ray.nodes())
    assert json.loads(result.stdout)["documents"] == Index.open(tmp_path / "index").documents == 200
    assert "Encoding the sample" in result.stderr
    assert "\x1b" not in result.stderr


def test_verify_lists_damage_and_exits_with_status_2(tmp_path):
    write_index(tmp_path, numbered(3), unit_vectors([4] * 3))
    assert json.loads(latefleet("verify", tmp_path, "--json").stdout)["ok"]
    lost = [next(tmp_path.glob(f"segments/*/{name}/c/0")) for name in ("codes", "text")]
    for path in lost:
        path.unlink()
    result = latefleet("verify", tmp_path)
    assert result.returncode == 2
    assert result.stdout.splitlines() == [f"{p.relative_to(tmp_path)} is missing" for p in lost]


@pytest.mark.parametrize(
    ("nodes", "units", "threaded", "expected"),
    [
        ([(8, 64)], 100, False, (8, 1)),
        ([(8, 5)], 100, False, (2, 1)),
        ([(8, 1)], 100, False, (1, 1)),
        ([(8, 64)], 3, False, (3, 1)),
        ([(0, 64), (4, 64), (2, 64)], 100, False, (6, 1)),
        ([(0, 64)], 100, False, (1, 1)),
        ([(8, 64)], 100, True, (1, 8)),
        ([(24, 64)], 100, True, (2, 12)),
    ],
)
def test_workers_are_bounded_by_cpus_memory_and_work(nodes, units, threaded, expected):
    resources = [{"CPU": cpus, "memory": gigabytes * 2**30} for cpus, gigabytes in nodes]
    size = cpu_pool_size(resources, units, 2 * 2**30, threaded)
    assert (size.processes, size.threads) == expected


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([(8, 2), (64, 0)], (2, 1)),
        ([(3, 8)], (3, 1)),
        ([(8, 0.25), (8, 0.125)], (1, 0.25)),
        ([(0, 1), (8, 0)], None),
    ],
)
def test_gpu_workers_go_only_where_there_is_a_gpu_and_a_cpu(nodes, expected):
    resources = [{"CPU": cpus, "GPU": gpus, "memory": 2**40} for cpus, gpus in nodes]
    size = gpu_pool_size(resources, 100, 2**30)
    assert (size and (size.processes, size.gpus)) == expected


@pytest.mark.parametrize(
    ("cpus", "gigabytes", "units", "expected"),
    [(16, 64, 1000, 15), (96, 64, 1000, 16), (16, 64, 20, 2), (16, 5, 1000, 4), (1, 64, 1000, 0)],
)
def test_cpu_workers_take_only_the_room_that_gpu_workers_leave(cpus, gigabytes, units, expected):
    free = [{"CPU": cpus, "GPU": 1, "memory": gigabytes * 2**30}]
    gpus = gpu_pool_size(free, units, 2**30)
    assert cpus_beside_gpus(free, units, gpus).processes == expected
