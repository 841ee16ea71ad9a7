"""Runs a served index's maintenance in a separate process, at the lowest priority."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict
from math import inf
from time import monotonic

from coordinator.telemetry.logs import Log
from latefleet.api.errors import LatefleetError, Unavailable
from latefleet.api.results import Compaction
from latefleet.encoder.cache import EncoderCache
from latefleet.index import leases
from latefleet.index.leases import staging_folders
from latefleet.index.reader import Index
from latefleet.index.updates.editor import Editor
from latefleet.index.updates.policy import AUTO_REENCODE_LIMIT
from latefleet.storage.store import Store

_RETRY_SECONDS, _POLL_SECONDS = 30.0, 10.0


class Compactor:
    def __init__(self, store: Store, model: Callable[[], str | None], log: Log) -> None:
        """`model` says where the served checkpoint is now, if it has moved."""
        self._store, self._model, self._log = store, model, log
        self._next_run = inf
        if staging_folders(store):
            self._run_again_after(leases.LEASE_SECONDS)
        self._due, self._closed = threading.Event(), threading.Event()
        self._running = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        threading.Thread(target=self._loop, name="compactor", daemon=True).start()

    def schedule(self) -> None:
        self._due.set()

    def compact(self, drop_previous: bool) -> Compaction:
        result = self._run("drop_previous" if drop_previous else "compact")
        self._run_again_after(leases.GRACE_SECONDS)
        return result

    def close(self) -> None:
        self._closed.set()
        self._due.set()
        if process := self._process:
            process.kill()

    def _run_again_after(self, seconds: float) -> None:
        """Clean-up can remove files only once their grace period or lease has ended."""
        self._next_run = monotonic() + seconds + _POLL_SECONDS

    def _loop(self) -> None:
        last = 0
        while True:
            is_due = self._due.wait(_POLL_SECONDS) or monotonic() > self._next_run
            if self._closed.is_set():
                return
            if not is_due:
                continue
            self._due.clear()
            self._next_run = inf
            try:
                generation = self._run("maintain").generation
                if generation != last or staging_folders(self._store):
                    self._run_again_after(leases.GRACE_SECONDS)
                last = generation
            except (LatefleetError, OSError) as error:
                if not self._closed.is_set():
                    self._log.write("error", "compaction_failed", error=str(error))
                self._run_again_after(leases.GRACE_SECONDS)
                self._closed.wait(_RETRY_SECONDS)

    def _run(self, task: str) -> Compaction:
        arguments = task, self._store.location, self._model() or ""
        command = [sys.executable, "-P", "-m", __name__, *arguments]
        paths = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"}
        with self._running:
            process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | paths)
            self._process = process
            os.setpriority(os.PRIO_PROCESS, process.pid, 19)
            output = process.communicate()[0]
        if process.returncode:
            raise Unavailable(f"the compaction ended with status {process.returncode}; try again")
        answer = json.loads(output.splitlines()[-1])
        if "error" in answer:
            raise LatefleetError(answer["error"])
        return Compaction(**answer)


def main(task: str, location: str, model: str) -> None:
    try:
        load, drop = EncoderCache(model or None), task == "drop_previous"
        editor = Editor(Index.open(location), load, reencode_limit=AUTO_REENCODE_LIMIT)
        done = editor.maintain() if task == "maintain" else editor.compact(drop_previous=drop)
        print(json.dumps(asdict(done)))
    except LatefleetError as error:
        print(json.dumps({"error": str(error)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
