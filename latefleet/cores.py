"""How many cores this process may use."""

import os
from contextlib import suppress
from math import inf
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The least of the CPUs that it may run on, and its cgroups' CPU quotas in whole cores."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min(allowed or 1, _quota())))


def _quota() -> float:
    least = inf
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = _CGROUPS / controllers / path.lstrip("/")
            for folder in (own, *own.parents):  # a limit on any ancestor holds too
                least = min(least, _quota_of(folder))
    return least


def _quota_of(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, and v1
        with suppress(OSError, ValueError):
            quota, period = (int(word) for n in names for word in (folder / n).read_text().split())
            return quota / period if quota > 0 else inf
    return inf
