import asyncio
import threading
from contextlib import suppress

import numpy as np
import pytest

from coordinator.rpc import admission
from coordinator.rpc.access import Access
from coordinator.rpc.admission import Gate
from latefleet import AsyncClient, Overloaded, Unavailable
from latefleet.api.settings import MAX_CONCURRENT, MAX_QUEUED
from tests.support.fleet import Fleet
from tests.support.topics import DIM

SEARCH, HEALTH = "/latefleet.v1.Retrieval/Search", "/grpc.health.v1.Health/Check"
LIMIT = MAX_CONCURRENT + MAX_QUEUED


class Door:
    """A gate with a made-up clock, in front of a pool that is as full as a test says."""

    def __init__(self, monkeypatch):
        self.now, self.fullness = 0.0, 0.0
        monkeypatch.setattr(admission, "perf_counter", lambda: self.now)
        monkeypatch.setattr(admission, "sleep", lambda s: setattr(self, "now", self.now + s))
        self.gate = Gate(Access(), self, self, lambda *_: None)

    def admit(self, scope):
        if self.fullness >= 1:
            raise Overloaded("full")

    def pause(self, fullness, method=SEARCH):
        before, self.fullness = self.now, fullness
        with suppress(Overloaded):
            self.gate.admit_slowly(method, {})
        return self.now - before

    def refuse(self, per_second):
        for _ in range(per_second):
            assert self.pause(1) == 0
            self.now += 1 / per_second


def test_only_a_flood_slows_the_accepting_of_searches(monkeypatch):
    door = Door(monkeypatch)
    door.refuse(40)
    assert (door.gate.is_flooded, door.pause(0.9)) == (False, 0)
    door.refuse(2000)
    assert door.gate.is_flooded
    assert 0 == door.pause(0.5) == door.pause(0.9, HEALTH) < door.pause(0.6) < door.pause(0.9)


@pytest.mark.parametrize(("fullness", "lasts"), [(0.1, False), (0.7, True), (1, False)])
def test_a_flood_lasts_while_pauses_keep_the_queue_from_filling(monkeypatch, fullness, lasts):
    door = Door(monkeypatch)
    door.refuse(2000)
    for _ in range(100):
        door.now += 1
        door.pause(fullness)
    assert door.gate.is_flooded == lasts


def test_while_python_is_busy_grpc_holds_a_full_queue_and_refuses_the_rest(topics):
    async def burst(address, release):
        async with AsyncClient(address) as client:
            query = np.ones((2, DIM), np.float32)
            calls = [asyncio.create_task(client.search(query)) for _ in range(LIMIT + 50)]
            try:
                for _, ended in zip(range(40), asyncio.as_completed(calls, timeout=20)):  # noqa: B905
                    with pytest.raises(Overloaded, match="overloaded or stopping") as refusal:
                        await ended
                    assert isinstance(refusal.value, Unavailable)
            finally:
                release.set()
            return await asyncio.gather(*calls, return_exceptions=True)

    with Fleet(topics.index, 1) as fleet:
        gate, release = fleet.server._gate, threading.Event()
        admit = gate.admit
        gate.admit = lambda *arguments: release.wait(60) and admit(*arguments)
        results = asyncio.run(burst(fleet.address, release))
    refused = [each for each in results if isinstance(each, Exception)]
    assert len(results) - len(refused) >= LIMIT
    assert all(isinstance(each, Overloaded) for each in refused)
