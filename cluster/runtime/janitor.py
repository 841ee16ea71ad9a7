"""Ends a private Ray's processes and removes its folders, even after its owner is killed.

ray.shutdown misses a frozen worker and a head that was still starting, and a killed owner leaves
agents that have no parent. So processes are found by a variable that all of them inherit.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_MARK = "LATEFLEET_PRIVATE_RAY"
_MOST_ROUNDS = 5  # limited, since a process that is blocked on a disk cannot be killed


def marked_environment(folder: Path) -> dict[str, str]:
    """The variables by which the processes of the Ray in `folder` are found later."""
    # Without SPT_NOENV, a process that sets its title overwrites the environment that others see.
    return {_MARK: str(folder), "SPT_NOENV": "1"}


@contextmanager
def watching(folder: Path, *others: Path) -> Iterator[None]:
    """Starts a process that cleans up if this one dies. Ctrl-C does not reach its group."""
    command = [sys.executable, "-P", __file__, str(folder), *map(str, others)]
    pipe, null = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(command, stdin=pipe, stdout=null, process_group=0) as watcher:
        try:
            yield
        finally:
            _end_processes(str(folder))
            watcher.kill()


def _end_processes(folder: str) -> None:
    for _ in range(_MOST_ROUNDS):  # one may start another before it is killed
        if not (processes := list(_marked(folder))):
            return
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=1)


def _marked(folder: str) -> Iterator[psutil.Process]:
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(_MARK) == folder and process.pid != os.getpid():
                yield process


if __name__ == "__main__":
    sys.stdin.read()  # returns when the owner dies and its end of the pipe closes
    _end_processes(sys.argv[1])
    for each in sys.argv[1:]:
        shutil.rmtree(each, ignore_errors=True)
