"""A queue of work on a GPU that can be recorded as a graph, and its stand-in on a CPU.

An encoder and shards may share a process, each with a stream and a thread of its own. Waiting for
the whole GPU, as `torch.cuda.synchronize` does, would abort another's capture. Wait for a stream.
"""

import threading
from collections.abc import Callable
from typing import Protocol, TypeVar

import torch

Result = TypeVar("Result")
_CAPTURING = threading.Lock()  # torch allows a process one capture at a time


def release_cached_memory() -> None:
    """Gives back what torch keeps of freed tensors, which no other stream or process can use."""
    with _CAPTURING:
        torch.cuda.empty_cache()


class Stream(Protocol):
    where: torch.device

    def enter(self) -> None:
        """Sends all of the calling thread's later work to this stream."""

    def sleep_until_done(self) -> None:
        """Waits for the work queued so far. Reading a result wakes sooner, but holds a core."""

    def works(self) -> bool:
        """False after an error that lasts, such as an illegal address or a memory fault."""

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Records `work`, which must have run once, as a graph. Returns its replay function."""


class CudaStream:
    """On the current GPU, unless `device` names another.

    With `one_pool`, its graphs share their working memory, which dropping one does not free.
    """

    def __init__(self, device: str = "cuda", one_pool: bool = False, priority: int = 0) -> None:
        self._stream = torch.cuda.Stream(device, priority)  # the default stream cannot be captured
        self.where = self._stream.device
        self._pool = torch.cuda.graph_pool_handle() if one_pool else None
        self._failed: list[torch.cuda.CUDAGraph] = []

    def enter(self) -> None:
        torch.cuda.set_device(self.where)
        torch.cuda.default_stream().synchronize()  # which loaded the weights or the tables
        release_cached_memory()
        torch.cuda.set_stream(self._stream)

    def sleep_until_done(self) -> None:
        self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

    def works(self) -> bool:
        try:
            self._stream.synchronize()
        except RuntimeError:
            return False
        return True

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        graph = torch.cuda.CUDAGraph()
        self._failed.append(graph)  # torch's allocator still points to a graph that fails
        pool, self._pool = self._pool, None  # and a failure may leave its pool unusable
        with _CAPTURING:  # not torch.cuda.graph, which waits for the whole GPU
            torch.cuda.empty_cache()  # a capture cannot free memory to make room
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        self._failed.pop()
        self._pool = pool

        def replay() -> Result:
            graph.replay()
            return result

        return replay


class HostStream:
    """CPU tensors, on which a replay is the work itself."""

    where = torch.device("cpu")

    def enter(self) -> None:
        pass

    def sleep_until_done(self) -> None:
        pass

    def works(self) -> bool:
        return True

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        return work
