"""The time and memory that a process and all its descendants use."""

import contextlib
import ctypes
import gc
import mmap
import os
import resource
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

_SAMPLING_SHARE = 0.03  # of one core: reading PSS walks the page tables
_PROCESS_MADVISE, _MADV_PAGEOUT = 440, 21  # the same on x86 and Arm
_MOST_ADVISED = 2**30  # bytes; Linux cuts a longer range short
_libc = ctypes.CDLL(None, use_errno=True)


def memory_of(pid: int) -> dict[str, int]:
    """Proportional set size in bytes: all of it, and the part that no file on disk backs."""
    rows = map(str.split, Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:])
    sizes = {name: int(size) * 1024 for name, size, _ in rows}
    return {"pss": sizes["Pss:"], "private": sizes["Pss_Anon:"] + sizes["Pss_Shmem:"]}


def private_bytes() -> int:
    gc.collect()
    _libc.malloc_trim(0)  # freed memory would otherwise hide what is allocated next
    return memory_of(os.getpid())["private"]


def evict(index: Path, servers: Iterable[int] = ()) -> int:
    """Drops an index from the page cache. Returns the bytes that `servers` still have mapped.

    Linux keeps any page that is mapped, so this process and those let go of theirs first. Theirs
    take root's rights, and a page that two of them share stays.
    """
    for start, stop, _ in _mappings(os.getpid(), index):
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
    kept = sum(_page_out(pid, index) for pid in servers)
    for path in filter(Path.is_file, index.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return kept


def _page_out(pid: int, index: Path) -> int:
    process = os.pidfd_open(pid)
    try:
        for start, stop, _ in _mappings(pid, index):
            for at in range(start, stop, _MOST_ADVISED):
                span = (ctypes.c_size_t * 2)(at, min(_MOST_ADVISED, stop - at))
                if _libc.syscall(_PROCESS_MADVISE, process, span, 1, _MADV_PAGEOUT, 0) < 0:
                    raise OSError(ctypes.get_errno(), f"cannot page out process {pid}")
    finally:
        os.close(process)
    return sum(resident for _, _, resident in _mappings(pid, index))


def _mappings(pid: int, index: Path) -> list[tuple[int, int, int]]:
    """The start, stop and proportional resident size of each mapping of the index's files."""
    inside = f"{index.resolve()}/"
    return [
        (int(each.addr.split("-")[0], 16), int(each.addr.split("-")[1], 16), each.pss)
        for each in psutil.Process(pid).memory_maps(grouped=False)
        if each.path.startswith(inside)
    ]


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
