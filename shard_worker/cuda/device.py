"""A shard's calls that need CUDA, and a stand-in device that runs its other code on a CPU."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from time import perf_counter
from typing import Any, Protocol

import torch

from latefleet.api.errors import InvalidArgument
from latefleet.cuda.streams import CudaStream, HostStream, Stream, release_cached_memory
from latefleet.devices import choose_device

_PORTABLE_AND_MAPPED = 3  # cudaHostRegisterPortable | cudaHostRegisterMapped
_CONTEXT_BYTES = 2**29  # about what a process holds on a GPU before its first tensor


class Device(Stream, Protocol):
    def free_bytes(self) -> int:
        """The memory that this shard may still take."""

    def host_bytes(self, rows: int, width: int) -> torch.Tensor:
        """uint8 [rows, width] in host memory, which kernels can read in place."""

    def staging(self, rows: int, width: int) -> torch.Tensor:
        """float32 [rows, width] in host memory, for a copy that does not wait.

        It is valid until the next call.
        """

    def exclusive(self) -> AbstractContextManager:
        """Sends the calling thread's work to the stream, and keeps other threads off it."""

    def mark(self) -> Any:
        """Records a timing event after the work queued so far, without waiting for it."""

    def milliseconds(self, start: Any, stop: Any) -> float:
        """The time between two marks, both of which must have completed."""


class Gpu(CudaStream):
    """The current CUDA device, of whose memory this process may use `share`."""

    def __init__(self, share: float = 1.0) -> None:
        choose_device("cuda")
        super().__init__()
        _start_triton()
        self._share, self._lock = share, threading.RLock()
        # A dropped shard's memory is for other processes too. Its tensors go a moment after this.
        release = threading.Timer(1, release_cached_memory)
        release.daemon = True
        weakref.finalize(self, release.start).atexit = False

    def free_bytes(self) -> int:
        release_cached_memory()
        free, total = torch.cuda.mem_get_info(self.where)
        # A shard that loads beside another in this process has only the rest of the process's cap.
        cap = total * torch.cuda.get_per_process_memory_fraction(self.where)
        allowed = min(total * self._share, cap - torch.cuda.memory_reserved(self.where))
        return max(0, min(free, int(allowed) - _CONTEXT_BYTES))

    def host_bytes(self, rows: int, width: int) -> torch.Tensor:
        # Not pin_memory=True, whose allocator rounds every size up to a power of two.
        tensor = torch.empty((rows, width), dtype=torch.uint8)
        runtime, address = torch.cuda.cudart(), tensor.data_ptr()
        status = runtime.cudaHostRegister(address, tensor.nbytes, _PORTABLE_AND_MAPPED)
        if status != runtime.cudaError.success:
            raise InvalidArgument(
                f"cannot lock {tensor.nbytes / 1e9:.2f} GB of host memory for the GPU to read "
                f"({runtime.cudaGetErrorString(status)}); use more shards and GPUs, or device cpu"
            )
        weakref.finalize(tensor, runtime.cudaHostUnregister, address)
        return tensor

    def staging(self, rows: int, width: int) -> torch.Tensor:
        return torch.empty((rows, width), dtype=torch.float32, pin_memory=True)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._lock, torch.cuda.stream(self._stream):
            yield

    def mark(self) -> Any:
        # An external event becomes a node of a graph, so that each replay records it again.
        event = torch.cuda.Event(enable_timing=True, external=True)
        event.record()
        return event

    def milliseconds(self, start: Any, stop: Any) -> float:
        return start.elapsed_time(stop)


def _start_triton() -> None:
    """Triton compiles its launcher on first use. Fail now, rather than after a long load."""
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # it asserts, runs a compiler, and loads libraries
        raise InvalidArgument(
            f"a shard on a GPU needs Triton, a C compiler and Python's headers ({error}); "
            "install them, or use device cpu"
        ) from None


class Interpreter(HostStream):
    """CPU tensors, for a process that set TRITON_INTERPRET=1 before it imported Triton."""

    def __init__(self, memory: int = 2**34) -> None:
        self._memory, self._lock = memory, threading.RLock()
        self._staging = torch.empty(0)  # kept, as torch keeps pinned memory

    def free_bytes(self) -> int:
        return self._memory

    def host_bytes(self, rows: int, width: int) -> torch.Tensor:
        return torch.empty((rows, width), dtype=torch.uint8)

    def staging(self, rows: int, width: int) -> torch.Tensor:
        if len(self._staging) < rows * width:
            self._staging = torch.empty(rows * width, dtype=torch.float32)
        return self._staging[: rows * width].view(rows, width)

    def exclusive(self) -> AbstractContextManager:
        return self._lock

    def mark(self) -> Any:
        return perf_counter()

    def milliseconds(self, start: Any, stop: Any) -> float:
        return (stop - start) * 1e3
