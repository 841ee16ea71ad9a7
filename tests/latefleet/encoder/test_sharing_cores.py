import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from latefleet.encoder import threads
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.cpu.turns import Turns
from latefleet.encoder.encoder import Encoder
from latefleet.encoder.threads import ThreadCount
from tests.support.tiny_model import write_tiny_model


@pytest.mark.parametrize(
    ("fixed", "omp", "cores", "expected"),
    [(None, "", 3, 3), (None, "", 64, 8), (None, "2", 4, 2), (None, "3,1", 4, 3), (12, "2", 1, 12)],
)
def test_the_thread_count_keeps_to_its_limits(monkeypatch, fixed, omp, cores, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    assert ThreadCount(fixed, lambda: cores).now() == expected


def test_the_thread_count_follows_the_cores_without_counting_them_for_every_pass(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "monotonic", iter([0, 0.01, 1, 2]).__next__)
    count = ThreadCount(None, iter([4, 1, 6]).__next__)
    assert [count.now() for _ in range(4)] == [4, 4, 1, 6]


class FakePass:
    def __init__(self, tasks):
        self.tasks, self.done, self.stop = tasks, 0, 0

    def stop_at(self, tasks):
        self.stop = min(tasks, self.tasks)


def test_turns_come_in_the_order_of_asking_and_a_long_pass_pauses_for_short_ones():
    turns, log = Turns(), []
    long, short, medium = FakePass(1000), FakePass(10), FakePass(100)

    def take_turn(work):
        with turns.take(work):
            log.append((work, work.stop))

    with ThreadPoolExecutor(2) as pool, turns.take(long):
        assert long.stop == 1000
        for place, work in enumerate([short, medium], 2):
            pool.submit(take_turn, work)
            while len(turns._queue) < place:
                time.sleep(0.001)
        assert (long.stop, log) == (6, [])
        long.done = 6
    take_turn(long)
    assert log == [(short, 10), (medium, 100), (long, 1000)]


def test_a_pass_that_fails_gives_up_its_turn():
    turns, second = Turns(), FakePass(7)
    with pytest.raises(MemoryError), turns.take(FakePass(5)):
        raise MemoryError
    with turns.take(second):
        assert second.stop == 7


def test_threads_that_lose_their_cores_change_no_bit(tmp_path):
    # Wide enough for a pass to outlast a time slice, so that threads lose their cores within tasks.
    spec = resolve(write_tiny_model(tmp_path, hidden=256, heads=4, intermediate_size=2048))
    documents = [f"the toll bridge {'and the water ' * number}" for number in range(16)]
    jobs = [documents * 2, documents[:1], documents[5:9], documents[::-1]]
    alone, crowded = (Encoder(spec, threads=n) for n in (1, min(4 * (os.cpu_count() or 1), 64)))
    expected = [np.concatenate(alone.encode_documents(job)) for job in jobs]
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(crowded.encode_documents, jobs * 25)
        for ours, theirs in zip(results, expected * 25, strict=True):
            np.testing.assert_array_equal(np.concatenate(ours), theirs)
