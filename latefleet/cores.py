"""How many cores this process may use, and how many of those others leave free."""

import os
from collections.abc import Collection
from contextlib import suppress
from math import inf
from pathlib import Path
from time import monotonic, process_time

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_LIGHT_USE = 0.4  # a core is free if others use less of it than this


def usable_cores() -> int:
    """The least of the CPUs that it may run on, and its cgroups' CPU quotas in whole cores."""
    return max(1, int(min(len(_allowed_cpus()), _quota())))


class FreeCores:
    """Each call gives the usable cores that other processes have left free since the last."""

    def __init__(self) -> None:
        self._last = self._sample()

    def __call__(self) -> int:
        (then, own_then, busy_then), self._last = self._last, self._sample()
        now, own, busy = self._last
        allowed = _allowed_cpus()
        spent = sum(busy[cpu] - busy_then[cpu] for cpu in busy.keys() & busy_then & set(allowed))
        others = (spent - (own - own_then)) / max(now - then, 1e-9)
        return max(1, min(usable_cores(), int(len(allowed) - others + _LIGHT_USE)))

    @staticmethod
    def _sample() -> tuple[float, float, dict[int, float]]:
        busy = [cpu.user + cpu.nice + cpu.system for cpu in psutil.cpu_times(percpu=True)]
        return monotonic(), process_time(), dict(enumerate(busy))


def _allowed_cpus() -> Collection[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return range(os.cpu_count() or 1)


def _quota() -> float:
    least = inf
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):  # cgroup v2, or v1
                # The name "cpu" leads to v1's folder, whichever controllers share it.
                root, own = _CGROUPS / ("cpu" if controllers else ""), Path(path.lstrip("/"))
                for folder in (own, *own.parents):  # a limit on any ancestor holds too
                    least = min(least, _quota_of(root / folder))
    return least


def _quota_of(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, and v1
        with suppress(OSError, ValueError):
            quota, period = (int(word) for n in names for word in (folder / n).read_text().split())
            return quota / period if quota > 0 else inf
    return inf
