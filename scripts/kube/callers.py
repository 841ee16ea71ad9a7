"""Callers that search and write through the Service while something happens to the cluster.

The searches run in a process of their own, so that they can use another release's client.
"""

import json
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from latefleet import Client, LatefleetError

ADDRESS = "localhost:50051"
Truth = list[tuple[Any, dict[str, float]]]  # each query, with its best documents' scores
_PAUSE_SECONDS = 0.02


@contextmanager
def searching(source: Path, truth: Truth) -> Iterator[dict[str, Any]]:
    """The figures are filled in on exit."""
    environment, pipe = os.environ | {"PYTHONPATH": str(source)}, subprocess.PIPE
    command, figures = [sys.executable, "-P", __file__], {}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as process:
        assert process.stdin is not None and process.stdout is not None
        pickle.dump(truth, process.stdin)
        process.stdin.flush()
        process.stdout.readline()
        time.sleep(1)
        yield figures
        time.sleep(1)
        figures |= json.loads(process.communicate()[0])


class Writer:
    """Upserts new documents, and remembers those that were acknowledged."""

    def __init__(self, dim: int) -> None:
        self.acknowledged: list[str] = []
        self.paused = threading.Lock()
        threading.Thread(target=self._write, args=(dim,), daemon=True).start()

    def lost(self) -> int:
        with self.paused, Client(ADDRESS) as client:
            time.sleep(2)  # another coordinator may have taken the last write
            ids = self.acknowledged
            return sum(client.get(ids[n : n + 500]).count(None) for n in range(0, len(ids), 500))

    def _write(self, dim: int) -> None:
        client, vectors = Client(ADDRESS), np.eye(1, dim, dtype=np.float32)
        while True:
            name = f"drill-{time.time_ns()}"
            with self.paused, suppress(LatefleetError):
                client.upsert([{"id": name, "vectors": vectors}], timeout=30)
                self.acknowledged.append(name)
            time.sleep(0.5)


def _search_until_input_ends() -> None:
    truth: Truth = pickle.load(sys.stdin.buffer)
    stopped, outcomes = threading.Event(), []

    def search() -> None:
        with Client(ADDRESS) as client:
            for query, scores in cycle(truth):
                start, outcome = time.monotonic(), "right"
                try:
                    hits = [
                        hit for hit in client.search(query, timeout=30).hits if hit.id in scores
                    ]
                    if not hits or any(abs(hit.score - scores[hit.id]) > 1e-3 for hit in hits):
                        outcome = "wrong"
                except LatefleetError as error:
                    outcome = str(error)
                outcomes.append((start, time.monotonic(), outcome))
                if stopped.wait(_PAUSE_SECONDS):
                    return

    with ThreadPoolExecutor(4) as threads:
        runs = [threads.submit(search) for _ in range(4)]
        print(flush=True)
        sys.stdin.buffer.read()
        stopped.set()
    for run in runs:
        run.result()
    failed = [each for each in outcomes if each[2] not in ("right", "wrong")]
    figures = {
        "searches": len(outcomes),
        "failed": len(failed),
        "wrong": sum(outcome == "wrong" for *_, outcome in outcomes),
        "slowest_s": round(max(end - start for start, end, _ in outcomes), 2),
        "outage_s": round(failed[-1][1] - failed[0][0], 2) if failed else 0,
        "errors": sorted({error[:200] for *_, error in failed})[:3],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    _search_until_input_ends()
