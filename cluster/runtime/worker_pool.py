"""Runs a queue of plain functions on Ray actors."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import (
    ActorUnavailableError,
    OutOfMemoryError,
    RayActorError,
    RayError,
    RayTaskError,
)

from cluster.runtime.nodes import survey_nodes
from cluster.runtime.tasks import Queue, Task
from latefleet.api.errors import LatefleetError, Unavailable

RETRIES = 3  # of one task
NOTICE_SECONDS = 15.0
MISSED_HEARTBEATS = 8  # NOTICE_SECONDS apart; after this many, a worker counts as frozen
_POLL_SECONDS = 0.2
# Parallelism comes from running many units at once, not from inside a library call.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


@dataclass(frozen=True, slots=True)
class PoolSize:
    processes: int
    threads: int  # in each process, and the CPUs it reserves
    memory: int  # bytes reserved by each process
    training_threads: int
    gpus: float = 0.0  # reserved by each process

    def fitting(self, node: dict[str, float]) -> int:
        """How many of its processes a node with these resources holds."""
        needs = {"CPU": self.threads, "memory": self.memory, "GPU": self.gpus}
        return int(min(node.get(name, 0) // need for name, need in needs.items() if need))


class BuildWorker:
    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


class RayWorkers:
    """A pool of actors that Ray places and restarts. An actor gets tasks once it answers a probe.

    A dead actor's task goes to the next idle one, since the dead one's node may never return.
    While a pool that `grows` is busy, more actors wait for room, so that an autoscaler adds nodes.
    """

    def __init__(
        self, size: PoolSize, units: int, note: Callable[[str], None], grows: bool = False
    ) -> None:
        self.device = "cuda" if size.gpus else "cpu"
        self.training_threads, self.encoder_threads, self._grows = size.training_threads, 1, grows
        self._size, self._most, self._note = size, -(-units // size.threads), note
        # Passed as a dict because Ray's type stubs omit this option.
        heartbeat_thread: dict[str, Any] = {"concurrency_groups": {"heartbeat": 1}}
        self._remote = ray.remote(**heartbeat_thread)(BuildWorker).options(
            num_cpus=size.threads,
            num_gpus=size.gpus,
            memory=size.memory,
            max_concurrency=size.threads,
            max_restarts=-1,
            runtime_env={"env_vars": _ONE_THREAD},
        )
        self._actors: list[Any] = []
        # An actor appears in these three once for each of its threads.
        self._starting: dict[Any, Any] = {}  # by the probe that it has yet to answer
        self._restarting: list[Any] = []  # probed again by us, as Ray's retries would fill the log
        self._idle: list[Any] = []
        self._heartbeats: dict[Any, tuple[Any, int]] = {}  # by actor: the call, and beats missed
        self._nodes = set(survey_nodes())
        self._checked = self._polled = self._worked = time.monotonic()
        self._add(size.processes)

    def run(self, queue: Queue) -> Iterator[tuple[Task, Any]]:
        running: dict[Any, tuple[Any, Task, int]] = {}  # actor, task, and its retries so far
        pending: list[tuple[Task, int]] = []
        while True:
            if not pending and (self._idle or not running) and (task := queue.pop()):
                pending.append((task, 0))
            if pending and self._idle:
                actor, (task, retries) = self._idle.pop(), pending.pop()
                running[actor.run.remote(task.step, *task.arguments)] = actor, task, retries
                continue
            if not pending and not running:
                return
            if not (awaited := [*running, *self._starting]):
                time.sleep(_POLL_SECONDS)  # ray.wait returns at once for an empty list
            ended, _ = ray.wait(awaited, timeout=_POLL_SECONDS)
            self._supervise({actor for actor, _, _ in running.values()})
            for reference in ended:
                if reference in self._starting:
                    self._on_ready(reference)
                    continue
                actor, task, retries = running.pop(reference)
                if retries < RETRIES and _failed(reference, RayActorError | OutOfMemoryError):
                    self._note(f"A worker died in {task.step.__name__}; that task runs again")
                    self._restarting += [actor, *self._idle]  # idle ones may have died with it
                    self._idle.clear()
                    pending.append((task, retries + 1))
                    continue
                self._idle.append(actor)
                yield task, result_of(reference)

    def _add(self, processes: int) -> None:
        for _ in range(min(processes, self._most - len(self._actors))):
            self._actors.append(self._remote.remote())
            for _ in range(self._size.threads):
                self._probe(self._actors[-1])

    def _probe(self, actor: Any) -> None:
        self._starting[actor.run.remote(bool)] = actor

    def _on_ready(self, reference: Any) -> None:
        if _failed(reference, ActorUnavailableError):
            self._restarting.append(self._starting.pop(reference))
        else:
            result_of(reference)
            self._idle.append(self._starting.pop(reference))

    def _supervise(self, working: set[Any]) -> None:
        """Probes restarting actors, adds workers for new nodes, and reports a wait for Ray."""
        now, size = time.monotonic(), self._size
        self._worked = now if working else self._worked
        if now - self._polled >= _POLL_SECONDS:
            self._polled = now
            while self._restarting:
                self._probe(self._restarting.pop())
        if now - self._checked < NOTICE_SECONDS:
            return
        self._checked = now
        self._kill_frozen(working)
        joined = {id_: node for id_, node in survey_nodes().items() if id_ not in self._nodes}
        self._nodes.update(joined)
        unplaced = (len(self._starting) + len(self._restarting)) // size.threads
        wanted = sum(size.fitting(node.total) for node in joined.values())
        if self._grows and not self._idle:  # asks to double
            wanted += len(working)
        self._add(wanted - unplaced)
        if now - self._worked >= NOTICE_SECONDS:
            gpus = f", {size.gpus:g} GPU" if size.gpus else ""
            free = ray.available_resources()
            self._note(
                f"waiting for Ray to place a worker with {size.threads} CPU{gpus} and "
                f"{size.memory / 1e9:.1f} GB of memory; all nodes together have free "
                f"{free.get('CPU', 0):g} CPU, {free.get('GPU', 0):g} GPU and "
                f"{free.get('memory', 0) / 1e9:.1f} GB"
            )

    def _kill_frozen(self, working: set[Any]) -> None:
        """Ray does not notice a frozen actor, so busy ones must answer heartbeats.

        A separate thread answers them, so a long task is not mistaken for a freeze.
        """
        asked, self._heartbeats = self._heartbeats, {}
        for actor in working:
            call, missed = asked.get(actor, (None, 0))
            if call is None or ray.wait([call], timeout=0)[0]:
                call = actor.run.options(concurrency_group="heartbeat").remote(bool)
                self._heartbeats[actor] = call, 0
            elif missed + 1 < MISSED_HEARTBEATS:
                self._heartbeats[actor] = call, missed + 1
            else:
                self._note(f"A worker has been silent for {MISSED_HEARTBEATS * NOTICE_SECONDS:g} s")
                ray.kill(actor, no_restart=False)

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)


def _failed(reference: Any, kind: Any) -> bool:
    try:
        ray.get(reference)
    except RayError as error:
        return isinstance(error, kind)
    return False


def result_of(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, LatefleetError | OSError):
            raise error.cause from None
        raise
    except RayError as error:
        cause = str(error).strip().partition("\n")[0]
        raise Unavailable(
            f"build workers keep dying ({cause}); check the machine's "
            "memory, then run the same command again to resume"
        ) from error
