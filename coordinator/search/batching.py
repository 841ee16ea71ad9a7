"""Joins concurrent searches with the same settings into one batch, so that they share requests."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from coordinator.search.answer import Answer
from coordinator.search.call import Call
from coordinator.search.encoding import Deferred
from coordinator.search.traces import Stopwatch
from latefleet.api.errors import Overloaded
from latefleet.api.traces import COLUMN, LATENCY

_MOST_QUERIES = 64
# A batch is full once a shard would work on it for so long. Slow queries thus wait for no others.
_BATCH_MS = 20.0
_MOST_RISE = 1.5  # by which one batch can multiply the estimate of a query's time
# A batch is slow once it has run for several times as long as usual, within these bounds.
_SLOW_FACTOR, _SLOW_SECONDS = 3, (0.025, 0.25)
_MOST_LANES = 256
_HOST = COLUMN["host"]  # a stage that only a GPU shard has

Query = np.ndarray | Deferred
# Searches a batch, and gives an answer for each of its queries.
Find = Callable[[list[Query], Call, Stopwatch], list[Answer]]


class _Batch:
    def __init__(self, owner: object) -> None:
        self.owner = owner
        self.queries: list[Query] = []
        self.calls: list[Call] = []  # the first one runs the batch
        self.started: float | None = None
        self.outcome: tuple[list[Answer], Stopwatch] | None = None  # no answers, if it failed


@dataclass(slots=True)
class _Lane:
    """The batches of one kind of search."""

    running: set[_Batch] = field(default_factory=set)
    waiting: _Batch | None = None
    shard_ms: list[float] = field(default_factory=list)  # that one query takes, by shard
    usual_ms: float = 0.0  # the most of those
    usual_seconds: float = 0.0  # that a batch takes
    usual_size: float = 1.0

    @property
    def slow_seconds(self) -> float:
        least, most = _SLOW_SECONDS
        return min(max(least, _SLOW_FACTOR * self.usual_seconds), most)

    def note(self, answers: list[Answer], seconds: float) -> None:
        """A shard's time includes any wait for a core, so its estimate may only rise slowly.

        Otherwise a shortage of cores would shrink the batches, and so deepen the shortage. For
        that reason too, a GPU's time, which is for the whole batch, counts without its wait.
        """
        ms = [
            (row[LATENCY] - row[_HOST]) / len(answers) if row[_HOST] else row[LATENCY]
            for row in answers[-1].traces[0].tolist()
        ]
        if len(ms) == len(self.shard_ms):
            pairs = zip(ms, self.shard_ms, strict=True)
            ms = [min(new, _MOST_RISE * old) if old else new for new, old in pairs]
        self.shard_ms, self.usual_ms = ms, max(ms)
        self.usual_seconds += 0.1 * (seconds - self.usual_seconds)
        self.usual_size += 0.25 * (len(answers) - self.usual_size)


class Batcher:
    """Thread-safe, with no thread of its own. No search waits for others to arrive.

    A search starts at once if few batches of its kind are under way. Otherwise it joins the next
    batch, which starts when one of those ends or turns out slow, or when it is full.
    """

    def __init__(self) -> None:
        self.replicas = 1  # of each shard
        self._lanes: dict[Hashable, _Lane] = {}
        self._lock = threading.Lock()

    def find(
        self,
        owner: object,
        kind: Hashable,
        query: Query,
        call: Call,
        watch: Stopwatch,
        find: Find,
    ) -> Answer:
        """Searches with the same `owner` and `kind` must have equivalent functions to `find`."""
        lane, batch = self._join(owner, kind, query, call)
        at = batch.calls.index(call)
        if at == 0:
            self._await_start(lane, batch, call)
            if len(batch.calls) == 1:
                return self._run(lane, batch, find, call, watch)[0]
            self._run_shared(lane, batch, find)
        while batch.outcome is None:
            call.check_cancelled()
            call.sleep()
        answers, batch_watch = batch.outcome
        if not answers:  # so that one caller's bad query or huge answer fails no other's
            watch.lap("queue")
            return find([query], call, watch)[0]
        watch.lap_as(batch_watch)
        return answers[at]

    def _join(
        self, owner: object, kind: Hashable, query: Query, call: Call
    ) -> tuple[_Lane, _Batch]:
        with self._lock:
            if (lane := self._lanes.get(kind)) is None:
                if len(self._lanes) >= _MOST_LANES:
                    self._lanes.clear()
                lane = self._lanes[kind] = _Lane()
            if lane.waiting and lane.waiting.owner is not owner:
                self._start(lane)
            batch = lane.waiting = lane.waiting or _Batch(owner)
            batch.queries.append(query)
            batch.calls.append(call)
            size = len(batch.calls)
            is_full = size == _MOST_QUERIES or (size + 1) * lane.usual_ms > _BATCH_MS
            if is_full or self._has_room(lane):
                self._start(lane)
        return lane, batch

    def _has_room(self, lane: _Lane) -> bool:
        # Under light load a second search need not wait. Under heavy load, few batches cost less.
        depth = self.replicas * (2 if lane.usual_size < 2 else 1)
        if len(lane.running) < depth:
            return True
        recent = perf_counter() - lane.slow_seconds
        return sum((batch.started or 0) > recent for batch in lane.running) < depth

    def _start(self, lane: _Lane) -> None:
        """Call it with the lock held."""
        if batch := lane.waiting:
            lane.waiting, batch.started = None, perf_counter()
            lane.running.add(batch)
            batch.calls[0].wake()

    def _await_start(self, lane: _Lane, batch: _Batch, call: Call) -> None:
        while batch.started is None:
            if not call.sleep(lane.slow_seconds):
                with self._lock:
                    if lane.waiting is batch:
                        self._start(lane)

    def _run(
        self, lane: _Lane, batch: _Batch, find: Find, call: Call, watch: Stopwatch
    ) -> list[Answer]:
        try:
            watch.lap("queue")
            started = perf_counter()
            answers = find(batch.queries, call, watch)
            lane.note(answers, perf_counter() - started)
            return answers
        finally:
            with self._lock:
                lane.running.discard(batch)
                if self._has_room(lane):
                    self._start(lane)

    def _run_shared(self, lane: _Lane, batch: _Batch, find: Find) -> None:
        """The batch goes on while any of its callers waits."""
        shared, watch = Call(admit_heavy=_refuse_heavy), Stopwatch()
        shared.cancel_after(batch.calls)
        answers: list[Answer] = []
        try:
            with suppress(Exception):  # each search then runs alone, and meets any fault itself
                answers = self._run(lane, batch, find, shared, watch)
        finally:
            batch.outcome = answers, watch
            for call in batch.calls[1:]:
                call.wake()


def _refuse_heavy(call: Call) -> None:
    raise Overloaded("the batch is too heavy to share")
