"""Builds on a running Ray, and has a process killed in the middle of each kind of step.

    python -m tests.support.killing ADDRESS FOLDER CORPUS MODEL worker|driver

A kill comes when the step has done its work and is about to write. FOLDER gets the index, a file
for each kill, and `writes`: a line for each result that a worker has computed.
"""

import os
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from cluster.build import codebook, driver, sample
from cluster.build.resume.record import BuildRecord
from cluster.build.scan import corpus
from cluster.build.workers import choose_workers
from cluster.runtime.progress import Progress
from cluster.runtime.tasks import Task
from latefleet.codec import sampling
from latefleet.index.manifest import WORK
from latefleet.storage.folder import Folder
from tests.support.builds import shrink


def enable_every_step(monkeypatch):
    """Lowers the limits, so that a small corpus takes every kind of step."""
    shrink(monkeypatch)
    monkeypatch.setattr(corpus, "PIECE_BYTES", 2000)
    monkeypatch.setattr(sample, "CHUNK_VECTORS", (500, 500))
    monkeypatch.setattr(sampling, "MOST_PICKS_AT_ONCE", 0)
    monkeypatch.setattr(codebook, "SAMPLES_PER_TASK", 500)


def kill_once(folder, name, pid):
    with suppress(FileExistsError):
        (folder / f"killed-in-{name}").touch(exist_ok=False)
        os.kill(pid, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)  # as Ray would, once it missed the driver


def watched(step, folder, driver_pid):
    def run(*arguments):
        def write(store, key, content):
            if key.startswith(WORK):
                with (folder / "writes").open("a") as log:
                    log.write(f"{key.split('/', 2)[2]}\n")
            kill_once(folder, step.__name__, driver_pid or os.getpid())
            plain(store, key, content)

        plain = Folder.write
        with pytest.MonkeyPatch.context() as patch:
            enable_every_step(patch)
            patch.setattr(Folder, "write", write)
            return step(*arguments)

    return run


class Watched:
    def __init__(self, workers, *watch):
        self.device, self.training_threads, self.encoder_threads = workers.device, 1, 1
        self._workers, self._watch, self._tasks = workers, watch, {}

    def run(self, queue):
        self._queue = queue
        for task, result in self._workers.run(self):
            yield self._tasks[task.step], result

    def pop(self):
        if task := self._queue.pop():
            self._tasks[step := watched(task.step, *self._watch)] = task
            return Task(step, task.arguments)
        return None


def main(address, folder, texts, model, victim):
    folder, patch = Path(folder), pytest.MonkeyPatch()
    enable_every_step(patch)

    def killed_before(owner, name):
        plain = getattr(owner, name)
        patch.setattr(
            owner, name, lambda *a, **k: kill_once(folder, name, os.getpid()) or plain(*a, **k)
        )

    if victim == "driver":
        killed_before(BuildRecord, "amended")
        killed_before(driver, "commit_build")
        killed_before(BuildRecord, "end")

    @contextmanager
    def start(units, model):
        with choose_workers(address, "cpu", Progress())(2, model) as workers:
            yield Watched(workers, folder, victim == "driver" and os.getpid())

    driver.build_index([texts], folder / "index", model=model, start_workers=start)


if __name__ == "__main__":
    from tests.support import killing  # so that workers can import what they are sent

    killing.main(*sys.argv[1:])
