"""All calls that need CUDA, and a stand-in device that runs the other GPU code on a CPU."""

import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol, TypeVar

import torch

from latefleet.api.errors import InvalidArgument
from latefleet.devices import choose_device

Result = TypeVar("Result")
_PORTABLE_AND_MAPPED = 3  # cudaHostRegisterPortable | cudaHostRegisterMapped
_CONTEXT_BYTES = 2**29  # about what a process holds on a GPU before its first tensor


class Device(Protocol):
    where: torch.device

    def free_bytes(self) -> int:
        """The memory that this shard may still take."""

    def host_bytes(self, rows: int, width: int) -> torch.Tensor:
        """uint8 [rows, width] in host memory, which kernels can read in place."""

    def enter(self) -> None:
        """Prepares the calling thread to run searches."""

    def works(self) -> bool:
        """False after an error that lasts, such as an illegal address or a memory fault."""

    def mark(self) -> Any:
        """Records a timing event after the work queued so far, without waiting for it."""

    def milliseconds(self, start: Any, stop: Any) -> float:
        """The time between two marks, both of which must have completed."""

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Records `work`, which must have run once, as a graph. Returns its replay function."""


class Gpu:
    """The current CUDA device, of whose memory this process may use `share`."""

    def __init__(self, share: float = 1.0) -> None:
        choose_device("cuda")
        self.where = torch.device("cuda", torch.cuda.current_device())
        _start_triton()
        self._share = share
        self._stream = torch.cuda.Stream(self.where)  # the default stream cannot be captured

    def free_bytes(self) -> int:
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

    def enter(self) -> None:
        torch.cuda.set_device(self.where)
        torch.cuda.synchronize()  # the tables were filled on another stream
        torch.cuda.empty_cache()
        torch.cuda.set_stream(self._stream)

    def works(self) -> bool:
        try:
            torch.cuda.synchronize(self.where)
        except RuntimeError:
            return False
        return True

    def mark(self) -> Any:
        # An external event becomes a node of a graph, so that each replay records it again.
        event = torch.cuda.Event(enable_timing=True, external=True)
        event.record()
        return event

    def milliseconds(self, start: Any, stop: Any) -> float:
        return start.elapsed_time(stop)

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Result:
            graph.replay()
            return result

        return replay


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


class Interpreter:
    """CPU tensors, for a process that set TRITON_INTERPRET=1 before it imported Triton."""

    where = torch.device("cpu")

    def __init__(self, memory: int = 2**34) -> None:
        self._memory = memory

    def free_bytes(self) -> int:
        return self._memory

    def host_bytes(self, rows: int, width: int) -> torch.Tensor:
        return torch.empty((rows, width), dtype=torch.uint8)

    def enter(self) -> None:
        pass

    def works(self) -> bool:
        return True

    def mark(self) -> Any:
        return perf_counter()

    def milliseconds(self, start: Any, stop: Any) -> float:
        return (stop - start) * 1e3

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        return work
