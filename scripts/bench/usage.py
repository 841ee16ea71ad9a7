"""The time and memory that a process and all its descendants use."""

import contextlib
import resource
import subprocess
import time
from pathlib import Path

import psutil

_SAMPLING_SHARE = 0.03  # of one core: reading PSS walks the page tables


def memory_of(pid: int) -> dict[str, int]:
    """Proportional set size in bytes: all of it, and the part that no file on disk backs."""
    rows = map(str.split, Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:])
    sizes = {name: int(size) * 1024 for name, size, _ in rows}
    return {"pss": sizes["Pss:"], "private": sizes["Pss_Anon:"] + sizes["Pss_Shmem:"]}


def watch(process: subprocess.Popen) -> dict[str, float]:
    """Wait for a process that has just started, and return what its tree used."""
    start, reaped_before, busy_before = time.perf_counter(), _reaped_cpu(), _machine_cpu()
    root = psutil.Process(process.pid)
    cpu: dict[int, float] = {}
    peak = {"pss": 0, "private": 0}
    while process.poll() is None:
        sampling = time.process_time()
        total = dict.fromkeys(peak, 0)
        for member in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error, OSError, KeyError):  # it has just ended
                cpu[member.pid] = sum(member.cpu_times()[:2])
                total = {name: total[name] + size for name, size in memory_of(member.pid).items()}
        peak = {name: max(peak[name], total[name]) for name in peak}
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0.1, (time.process_time() - sampling) / _SAMPLING_SHARE))
    # Samples miss a process's last moments; the kernel's total misses orphans, as Ray's are.
    used = max(sum(cpu.values()), _reaped_cpu() - reaped_before)
    return {
        "wall_s": time.perf_counter() - start,
        "cpu_s": used,
        "other_cpu_s": max(0.0, _machine_cpu() - busy_before - used),
        "peak_pss_bytes": peak["pss"],
        "peak_private_bytes": peak["private"],
    }


def _reaped_cpu() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _machine_cpu() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system
