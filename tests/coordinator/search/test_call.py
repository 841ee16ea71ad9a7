"""A call sleeps and wakes in the same way on a thread and in a greenlet."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator.event_loop import in_greenlet, shared_loop
from coordinator.search.call import Call, FairSemaphore
from latefleet import DeadlineExceeded


@pytest.fixture(params=["thread", "greenlet"])
def start(request):
    with ThreadPoolExecutor(1) as thread:
        on_loop = lambda work: shared_loop().start(in_greenlet(work, print))  # noqa: E731
        yield thread.submit if request.param == "thread" else on_loop


def test_a_sleep_ends_with_a_wake_that_came_before_it_or_else_with_its_time(start):
    (call := Call()).wake()
    assert start(lambda: [call.sleep(30), call.sleep(0.01)]).result(60) == [True, False]


def test_no_wake_from_another_thread_is_lost(start):
    ping, pong = Call(), Call()
    answering = start(lambda: [ping.sleep(30) and not pong.wake() for _ in range(200)])
    assert all(not ping.wake() and pong.sleep(30) for _ in range(200))
    assert all(answering.result(60))


def test_a_cancelled_task_cancels_its_call_and_the_work_ends_by_itself():
    async def cancel_while_waiting():
        task = asyncio.create_task(in_greenlet(lambda: slots.take(call), call.cancel))
        await asyncio.sleep(0)
        task.cancel()
        await task

    slots, call = FairSemaphore(0), Call()
    with pytest.raises(DeadlineExceeded):
        shared_loop().start(cancel_while_waiting()).result(60)
    assert not slots._waiting
