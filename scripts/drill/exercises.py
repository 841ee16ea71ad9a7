"""Each drill does one thing to a serving cluster, and returns what its callers saw."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from coordinator import Searcher
from latefleet import Client, LayoutRefused, SearchResult, ShardStatus, Unavailable
from latefleet.api.requests import CheckedQuery

from .flood import REFUSED, Flood
from .lab import RAY_ADDRESS, Lab
from .load import SteadyLoad

Figures = dict[str, Any]
_NAME = ("--name", "drill")
_RAY = ("--ray-address", RAY_ADDRESS)
_RECOVERY_SECONDS = 240


@dataclass
class Drills:
    lab: Lab
    index: Path
    queries: Sequence[CheckedQuery]
    seconds: float  # of each overload
    soak_seconds: float
    k: int  # of each overload's queries
    _address: str = ""
    _layouts: set[int] = field(default_factory=set)  # the numbers of shards that may be answering

    def serve(self, *flags: object) -> None:
        served = self.lab.latefleet("serve", self.index, "--detach", *_NAME, *_RAY, *flags)
        self._address, self._layouts = served["address"], {served["shards"]}
        self._client = Client(self._address)
        self._expected = cache(self._search_in_process)

    def scale(self) -> Figures:
        steps = {}
        for shards in (1, 4, 2):
            self._expected(shards)
        with self._load() as load:
            for shards, replicas in ((4, 1), (2, 1), (2, 2)):
                start = time.monotonic()
                self._scale(shards, replicas)
                steps[f"{shards}x{replicas}"] = time.monotonic() - start
            try:
                self._client.scale(shards=200, wait=0)
                refused = False
            except LayoutRefused:
                refused = True
        holds = refused and self._apart() and len(self._ready()) == 4
        return load.figures() | {"scale_s": steps, "holds": holds}

    def kill(self) -> Figures:
        return self._lose_replica(lambda pid: os.kill(pid, signal.SIGKILL))

    def freeze(self) -> Figures:
        return self._lose_replica(lambda pid: os.kill(pid, signal.SIGSTOP))

    def remove_node(self) -> Figures:
        return self._lose_replica(lambda pid: self.lab.kill(self.lab.node_of(pid)))

    def partition(self) -> Figures:
        self.lab.add_node()
        return self._lose_replica(lambda pid: self.lab.partition(self.lab.node_of(pid)))

    def controller(self) -> Figures:
        """Kills the controller. The next keeps the replicas, and restarts a dead coordinator."""
        before = {row.pid for row in self._ready()}
        with self._load() as load:
            [controller] = self.lab.named("ray::ControllerActor")
            controller.kill()
            found = self.lab.latefleet("find", "drill", *_RAY)
        [coordinator] = self.lab.named("ray::CoordinatorActor")
        coordinator.kill()
        coordinator.wait()
        seconds = _await(lambda: {row.pid for row in self._ready()} == before)
        holds = found["address"] == self._address and self._answers_are_right()
        return load.figures() | {"coordinator_back_s": seconds, "holds": holds}

    def both(self) -> Figures:
        """Kills the coordinator too, so the next controller must load the saved layout."""
        before = {row.pid for row in self._ready()}
        for title in ("ray::CoordinatorActor", "ray::ControllerActor"):
            self.lab.named(title)[0].kill()
        seconds = _await(lambda: len({row.pid for row in self._ready()} - before) == len(before))
        return {"recovered_s": seconds, "holds": self._answers_are_right()}

    def overload(self) -> Figures:
        flood = Flood(self._address, self.queries, self.k)
        peak = max(flood.closed_loop(clients, self.seconds / 4) for clients in (16, 64, 128))
        _, _, before = self._watch(lambda: flood.open_loop(5 * peak, self.seconds / 4))
        figures, checks, after = self._watch(lambda: flood.open_loop(5 * peak, self.seconds))
        is_orderly = {"OK"} <= figures["codes"].keys() <= {"OK", *REFUSED}
        return figures | {
            "peak_per_s": peak,
            "share_of_peak": figures["answered_per_s"] / peak,
            "slowest_status_s": max(checks),
            "memory_bytes": [max(before), max(after)],
            "holds": is_orderly and self._answers_are_right(),
        }

    def soak(self) -> Figures:
        samples = []
        with self._load() as load:
            for _ in range(10):
                time.sleep(self.soak_seconds / 10)
                samples.append(_private_bytes(self._processes()))
        return load.figures() | {"memory_bytes": samples}

    def restart(self) -> Figures:
        """Kills every process. One command on a new Ray then serves the same layout and answers."""
        layout = [(row.shard, row.replica) for row in self._ready()]
        self.lab.kill_all()
        self.lab.start(workers=2)
        start = time.monotonic()
        self.serve()
        seconds = time.monotonic() - start
        same = [(row.shard, row.replica) for row in self._ready()] == layout
        return {"serve_s": seconds, "holds": same and self._answers_are_right()}

    def stop(self) -> Figures:
        self.lab.latefleet("stop", "drill", *_RAY)
        titles = ("ray::ShardActor", "ray::CoordinatorActor", "ray::ControllerActor")
        return {"gone_s": _await(lambda: not any(map(self.lab.named, titles)))}

    def grow(self) -> Figures:
        """After `stop`: the autoscaler is shown a replica that fits no node, until one joins."""
        self.serve("--shards", 1, "--replicas", self.lab.workers, "--shard-cpus", 2)
        with self._load() as load, ThreadPoolExecutor(1) as thread:
            scaling = thread.submit(self._client.scale, replicas=self.lab.workers + 1)
            _await(lambda: "'CPU': 2.0" in self.lab.demands())
            self.lab.add_node()
            scaling.result()
        return load.figures() | {"holds": len(self._ready()) == self.lab.workers and self._apart()}

    def _watch(self, work: Callable[[], Figures]) -> tuple[Figures, list[float], list[int]]:
        """Also gives the seconds of `Status` calls, and the memory in use, while `work` runs."""
        processes, checks, memory = self._processes(), list[float](), list[int]()
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(work)
            while not (checks and running.done()):
                start = time.monotonic()
                self._client.status(timeout=60)
                checks.append(time.monotonic() - start)
                memory.append(_private_bytes(processes))
                time.sleep(0.25)
        return running.result(), checks, memory

    def _scale(self, shards: int, replicas: int) -> None:
        self._layouts.add(shards)
        self._client.scale(shards, replicas)

    def _lose_replica(self, harm: Callable[[int], None]) -> Figures:
        self._scale(2, 2)
        victim = self._ready()[0].pid

        def is_whole() -> bool:
            pids = [row.pid for row in self._ready()]
            return len(pids) == 4 and victim not in pids

        with self._load() as load:
            harm(victim)
            seconds = _await(lambda: is_whole() and self._apart())
        return load.figures() | {"recovered_s": seconds}

    def _load(self) -> SteadyLoad:
        for shards in self._layouts:
            self._expected(shards)
        return SteadyLoad(self._address, self.queries, self._is_right)

    def _search_in_process(self, shards: int) -> list[SearchResult]:
        return list(map(Searcher.open(self.index, shards).search, self.queries))

    def _is_right(self, position: int, result: SearchResult) -> bool:
        """A layout's answer is exact: the same ids, scores and text as in one process."""
        shards = len(result.trace.shards)
        return shards in self._layouts and result.hits == self._expected(shards)[position].hits

    def _answers_are_right(self) -> bool:
        return all(self._is_right(n, self._client.search(q)) for n, q in enumerate(self.queries))

    def _ready(self) -> list[ShardStatus]:
        try:
            return [row for row in self._client.status().shards if row.state == "ready"]
        except Unavailable:
            return []

    def _apart(self) -> bool:
        rows = self._ready()
        return len({(row.shard, self.lab.node_of(row.pid)) for row in rows}) == len(rows)

    def _processes(self) -> list[psutil.Process]:
        """The replicas that serve, the coordinator and the controller."""
        replicas = [psutil.Process(row.pid) for row in self._ready()]
        others = [*self.lab.named("ray::CoordinatorActor"), *self.lab.named("ray::ControllerActor")]
        return replicas + others


def _private_bytes(processes: list[psutil.Process]) -> int:
    usages = [process.memory_info() for process in processes]
    return sum(usage.rss - usage.shared for usage in usages)


def _await(condition: Callable[[], bool]) -> float:
    start = time.monotonic()
    while not condition():
        if time.monotonic() > start + _RECOVERY_SECONDS:
            raise TimeoutError(f"the cluster did not recover in {_RECOVERY_SECONDS} s")
        time.sleep(0.1)
    return time.monotonic() - start
