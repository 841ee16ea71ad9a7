"""Runs a queue of plain functions on Ray actors."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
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
_ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


@dataclass(frozen=True, slots=True)
class PoolSize:
    processes: int
    threads: int  # in each process
    memory: int  # bytes reserved by each process
    training_threads: int
    gpus: float = 0.0  # reserved by each process

    @property
    def cpus(self) -> int:
        """Reserved by each process. The threads of one on a GPU mostly wait for that."""
        return 1 if self.gpus else self.threads

    def fitting(self, node: dict[str, float]) -> int:
        """How many of its processes a node with these resources holds."""
        needs = {"CPU": self.cpus, "memory": self.memory, "GPU": self.gpus}
        return int(min(node.get(name, 0) // need for name, need in needs.items() if need))


class BuildWorker:
    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


class _Actors:
    """Actors of one size, which Ray places and restarts. One is idle once it answers a probe."""

    def __init__(self, size: PoolSize, most: int) -> None:
        self.size, self._most, self.created = size, most, time.monotonic()
        # Passed as a dict because Ray's type stubs omit this option.
        heartbeat_thread: dict[str, Any] = {"concurrency_groups": {"heartbeat": 1}}
        self._remote = ray.remote(**heartbeat_thread)(BuildWorker).options(
            num_cpus=size.cpus,
            num_gpus=size.gpus,
            memory=size.memory,
            max_concurrency=size.threads,
            max_restarts=-1,
            runtime_env={"env_vars": _ONE_THREAD},
        )
        self.all: list[Any] = []
        # An actor appears in these three once for each of its threads.
        self.starting: dict[Any, Any] = {}  # by the probe that it has yet to answer
        self.restarting: list[Any] = []  # probed again by us, as Ray's retries would fill the log
        self.idle: list[Any] = []
        self.add(size.processes)

    @property
    def unplaced(self) -> int:
        return (len(self.starting) + len(self.restarting)) // self.size.threads

    def add(self, processes: int) -> None:
        for _ in range(min(processes, self._most - len(self.all))):
            self.all.append(self._remote.remote())
            for _ in range(self.size.threads):
                self.probe(self.all[-1])

    def probe(self, actor: Any) -> None:
        self.starting[actor.run.remote(bool)] = actor

    def on_answer(self, reference: Any) -> None:
        if _failed(reference, ActorUnavailableError):
            self.restarting.append(self.starting.pop(reference))
        else:
            result_of(reference)
            self.idle.append(self.starting.pop(reference))

    def on_death(self, actor: Any) -> None:
        self.restarting += [actor, *self.idle]  # idle ones may have died with it
        self.idle.clear()


class RayWorkers:
    """A pool of actors. One of actors on GPUs may have more on CPUs, for the tasks that need none.

    A dead actor's task goes to the next idle one, since the dead one's node may never return.
    While a pool that `grows` is busy, more actors wait for room, so that an autoscaler adds nodes.
    """

    def __init__(
        self, size: PoolSize, units: int, note: Callable[[str], None], grows: bool = False
    ) -> None:
        self.device = "cuda" if size.gpus else "cpu"
        self.training_threads, self.encoder_threads, self._grows = size.training_threads, 1, grows
        self._note, self._nodes = note, set(survey_nodes())
        self._heartbeats: dict[Any, tuple[Any, int]] = {}  # by actor: the call, and beats missed
        self._checked = self._polled = self._worked = time.monotonic()
        self._main = _Actors(size, -(-units // size.threads))
        self._kinds = [self._main]

    def add_cpu_workers(self, size: PoolSize) -> None:
        self._kinds.append(_Actors(size, size.processes))

    def prepare(self, step: Callable[..., Any], *arguments: Any) -> None:
        """Starts a step on every main actor, and does not wait. Its errors are left to recur."""
        for actor in self._main.all:
            actor.run.remote(_quietly, step, *arguments)

    def run(self, queue: Queue) -> Iterator[tuple[Task, Any]]:
        running: dict[Any, tuple[_Actors, Any, Task, int]] = {}  # with the task's retries so far
        pending: list[tuple[Task, int]] = []
        while True:
            has_room = not running or any(kind.idle for kind in self._kinds)
            if not pending and has_room and (task := queue.pop()):
                pending.append((task, 0))
            if pending and (kind := self._kind_for(pending[-1][0])).idle:
                actor, (task, retries) = kind.idle.pop(), pending.pop()
                running[actor.run.remote(task.step, *task.arguments)] = kind, actor, task, retries
                continue
            if not pending and not running:
                return
            starting = {probe: kind for kind in self._kinds for probe in kind.starting}
            if not (awaited := [*running, *starting]):
                time.sleep(_POLL_SECONDS)  # ray.wait returns at once for an empty list
            ended, _ = ray.wait(awaited, timeout=_POLL_SECONDS)
            self._supervise({actor for _, actor, _, _ in running.values()})
            for reference in ended:
                if reference in starting:
                    starting[reference].on_answer(reference)
                    continue
                kind, actor, task, retries = running.pop(reference)
                if retries < RETRIES and _failed(reference, RayActorError | OutOfMemoryError):
                    self._note(f"A worker died in {task.step.__name__}; that task runs again")
                    kind.on_death(actor)
                    pending.append((task, retries + 1))
                    continue
                kind.idle.append(actor)
                yield task, result_of(reference)

    def _kind_for(self, task: Task) -> _Actors:
        """The main actors do everything if there are no others, or if Ray does not place any."""
        last = self._kinds[-1]
        is_overdue = not last.all or time.monotonic() - last.created >= NOTICE_SECONDS
        is_absent = is_overdue and last.unplaced == len(last.all)
        return self._main if task.on_device or is_absent else last

    def _supervise(self, working: set[Any]) -> None:
        """Probes restarting actors, adds workers for new nodes, and reports a wait for Ray."""
        now, main, size = time.monotonic(), self._main, self._main.size
        self._worked = now if working else self._worked
        if now - self._polled >= _POLL_SECONDS:
            self._polled = now
            for kind in self._kinds:
                while kind.restarting:
                    kind.probe(kind.restarting.pop())
        if now - self._checked < NOTICE_SECONDS:
            return
        self._checked = now
        self._kill_frozen(working)
        joined = {id_: node for id_, node in survey_nodes().items() if id_ not in self._nodes}
        self._nodes.update(joined)
        wanted = sum(size.fitting(node.total) for node in joined.values())
        if self._grows and not main.idle:  # asks to double
            wanted += len(working.intersection(main.all))
        main.add(wanted - main.unplaced)
        if now - self._worked >= NOTICE_SECONDS:
            gpus = f", {size.gpus:g} GPU" if size.gpus else ""
            free = ray.available_resources()
            self._note(
                f"waiting for Ray to place a worker with {size.cpus} CPU{gpus} and "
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
        for kind in self._kinds:
            for actor in kind.all:
                ray.kill(actor)


def _quietly(step: Callable[..., Any], *arguments: Any) -> None:
    with suppress(Exception):
        step(*arguments)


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
