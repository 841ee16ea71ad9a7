"""Whether this process has a GPU to use. Asking for the CPU never imports torch."""

import logging

from latefleet.api.errors import InvalidArgument

DEVICES = ("auto", "cpu", "cuda")

_log = logging.getLogger(__name__)


def check_device(requested: str) -> None:
    if requested not in DEVICES:
        raise InvalidArgument(f"the device must be auto, cpu or cuda, not {requested!r}")


def choose_device(requested: str) -> str:
    """Returns cpu or cuda. Without a usable GPU, auto warns and cuda raises."""
    check_device(requested)
    if requested == "cpu":
        return "cpu"
    if (fault := _gpu_fault()) is None:
        return "cuda"
    if requested == "cuda":
        raise InvalidArgument(f"device cuda needs {fault}, or use device cpu")
    _log.warning("using the CPU, since device cuda needs %s", fault)
    return "cpu"


def _gpu_fault() -> str | None:
    import torch

    if torch.version.cuda is None:
        return f"a CUDA build of torch, which {torch.__version__} is not; install one"
    if not torch.cuda.is_available():
        return (
            f"a GPU, and torch finds none; check that the driver supports CUDA {torch.version.cuda}"
            ", that libcuda.so.1 is on LD_LIBRARY_PATH, and CUDA_VISIBLE_DEVICES"
        )
    if torch.cuda.get_device_capability() < (8, 0):
        name = torch.cuda.get_device_name()
        return f"compute capability 8.0 or later, which {name} lacks; choose another GPU"
    return None
