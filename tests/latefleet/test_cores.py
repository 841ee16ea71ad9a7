from types import SimpleNamespace

import pytest

from latefleet import cores

V1_PERIOD = {"cpu/a/cpu.cfs_period_us": "100000"}


@pytest.fixture(autouse=True)
def eight_cpus(monkeypatch, tmp_path):
    monkeypatch.setattr(cores, "_allowed_cpus", lambda: range(8))
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"membership": "0::/a", "a/cpu.max": "max 100000"}, 8),
        ({"membership": "0::/a", "a/cpu.max": "250000 100000"}, 2),
        ({"membership": "0::/a", "a/cpu.max": "5000 100000"}, 1),
        ({"membership": "0::/a", "a/cpu.max": "9900000 100000"}, 8),
        ({"membership": "0::/a/b", "a/cpu.max": "3000 1000", "a/b/cpu.max": "5000 1000"}, 3),
        ({"membership": "0::/outside/the/container", "cpu.max": "4000 1000"}, 4),
        ({"membership": "0::/a", "b/cpu.max": "1000 1000"}, 8),
        ({"membership": "2:cpu:/a", "cpu/a/cpu.cfs_quota_us": "-1", **V1_PERIOD}, 8),
        ({"membership": "2:cpu:/a\n0::/", "cpu/a/cpu.cfs_quota_us": "200000", **V1_PERIOD}, 2),
        ({"membership": "2:cpuacct,cpu:/a", "cpu/a/cpu.cfs_quota_us": "200000", **V1_PERIOD}, 2),
        ({"membership": "2:cpuset:/a", "cpu/a/cpu.cfs_quota_us": "200000", **V1_PERIOD}, 8),
    ],
)
def test_usable_cores_follow_the_least_quota(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.usable_cores() == expected


@pytest.mark.parametrize(("others", "expected"), [(0, 8), (0.3, 8), (1, 7), (2.5, 5), (8, 1)])
def test_free_cores_leave_out_only_what_other_processes_use(monkeypatch, others, expected):
    seconds = 0

    def cpu_times(percpu):
        allowed = SimpleNamespace(user=seconds * (2 + others) / 8, nice=0, system=0)
        return [allowed] * 8 + [SimpleNamespace(user=seconds, nice=0, system=0)]

    monkeypatch.setattr(cores, "monotonic", lambda: seconds)
    monkeypatch.setattr(cores, "process_time", lambda: 2 * seconds)
    monkeypatch.setattr(cores.psutil, "cpu_times", cpu_times)
    free = cores.FreeCores()
    seconds = 10
    assert free() == expected
