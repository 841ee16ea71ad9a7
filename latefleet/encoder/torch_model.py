"""Runs a model's forward passes in torch. On a GPU, small passes are replayed as CUDA graphs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np
import torch
from torch import Tensor

from latefleet.api.errors import InvalidArgument
from latefleet.cores import FreeCores
from latefleet.cuda.graphs import Graphs
from latefleet.cuda.streams import CudaStream, HostStream, Stream
from latefleet.encoder.backbones.architecture import Architecture
from latefleet.encoder.backbones.torch_layers import TorchLayers
from latefleet.encoder.files import Checkpoint
from latefleet.encoder.threads import ThreadCount
from latefleet.encoder.tokenization import Window
from latefleet.forks import ForkSafePool

Shape = tuple[int, int]  # rows, and tokens in each
Backbone = Callable[[Tensor, Tensor], Tensor]  # as TorchLayers is called

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16}
PAD_TO = 32
# Smallest first. A larger pass takes a GPU longer to compute than the host to launch.
_GRAPH_SHAPES = [
    (rows, width)
    for width in (32, 64, 128)
    for rows in (1, 2, 4, 8, 16, 32, 64)
    if rows * width <= 4096
]
# None is ever dropped: torch would free the cuBLAS workspace that the others use.
_GRAPH_BUDGET = 2**62


class TorchModel:
    """Unless its architecture is `known`, transformers runs the backbone."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        known: type[Architecture] | None,
        device: str,
        precision: str,
        threads: int | None,
        remote_code: bool,
    ) -> None:
        self._stream = _open_stream(device)
        where, dtype = self._stream.where, _DTYPES[precision]
        # torch's threads all wait for the slowest, so none may share a core.
        self._threads = ThreadCount(threads, FreeCores()) if device == "cpu" else None
        self.batch_tokens = 512 if device == "cpu" else 8192
        self._backbone = _load_backbone(checkpoint, known, where, dtype, remote_code)
        self._ignores_padding = bool(known)  # convolutions and Fourier transforms do not
        self._projection = [torch.tensor(part, device=where) for part in checkpoint.projection()]
        self._max_tokens = checkpoint.max_tokens()
        fitting = [shape for shape in _GRAPH_SHAPES if shape[1] <= self._max_tokens]
        self._shapes = fitting if device.startswith("cuda") else []
        self._graphs: Graphs[Tensor] = Graphs(self._stream, _GRAPH_BUDGET)
        # One thread makes every pass, since torch keeps GPU memory for each thread that calls it.
        self._thread = ForkSafePool(1, "encoder")
        self._thread.submit(self._stream.enter).result()

    def forward(self, windows: Sequence[Window]) -> list[np.ndarray]:
        """Unit vectors, float32 [tokens, dim], for every position of each window."""
        return self.submit(windows).result()

    def submit(self, windows: Sequence[Window]) -> Future[list[np.ndarray]]:
        return self._thread.submit(self._forward, windows)

    @torch.inference_mode()
    def on_device(self, ids: np.ndarray, lengths: np.ndarray) -> Tensor:
        inputs = [torch.from_numpy(each) for each in (ids, lengths)]
        if self._stream.where.type == "cuda":  # a copy from other memory waits for the stream
            inputs = [each.pin_memory() for each in inputs]
        return self._vectors(*(each.to(self._stream.where, non_blocking=True) for each in inputs))

    def capture_graphs(self) -> None:
        for rows, width in self._shapes[::-1]:  # the smaller then fit in the memory of the larger
            window = Window(np.zeros(width, np.int32), width - 1, np.ones(width, bool))
            for _ in range(2):  # a shape is captured when it recurs
                self.forward([window] * rows)

    @torch.inference_mode()
    def _forward(self, windows: Sequence[Window]) -> list[np.ndarray]:
        if self._threads and (threads := self._threads.now()) != torch.get_num_threads():
            torch.set_num_threads(threads)
        vectors: dict[int, np.ndarray] = {}
        for width, positions in self._by_width(windows).items():
            alike = [windows[position] for position in positions]
            vectors.update(zip(positions, self._forward_padded(alike, width), strict=False))
        return [vectors[position][: len(window.ids)] for position, window in enumerate(windows)]

    def _by_width(self, windows: Sequence[Window]) -> dict[int, list[int]]:
        """The positions of the windows that are padded to each width, and share a pass."""
        by_width = defaultdict(list)
        for position, window in enumerate(windows):
            width = min(-(-len(window.ids) // PAD_TO) * PAD_TO, self._max_tokens)
            by_width[width].append(position)
        widest = max(by_width, default=0)
        if len(by_width) > 1 and self._ignores_padding and self._graph_shape(len(windows), widest):
            return {widest: list(range(len(windows)))}
        return by_width

    def _graph_shape(self, rows: int, width: int) -> Shape | None:
        widths = range(width, 1 + (self._max_tokens if self._ignores_padding else width))
        return next((each for each in self._shapes if each[0] >= rows and each[1] in widths), None)

    def _forward_padded(self, windows: Sequence[Window], width: int) -> np.ndarray:
        shape = self._graph_shape(len(windows), width)
        rows, width = shape or (len(windows), width)
        packed = np.zeros((rows, 1 + width), np.int32)  # one copy for both of the inputs
        packed[:, 0] = 1
        for row, window in zip(packed, windows, strict=False):
            row[0], row[1 : 1 + len(window.ids)] = window.attended, window.ids
        if shape:
            result = self._graphs.run("the encoder", 0, self._unpack, [torch.from_numpy(packed)])
        else:
            result = self._unpack(torch.from_numpy(packed).to(self._stream.where))
        if len(windows) > 1:  # so the server is busy, and its cores are better spent on calls
            self._stream.sleep_until_done()
        vectors = result[: len(windows)].cpu().numpy()
        check_finite(vectors)
        return vectors

    def _unpack(self, packed: Tensor) -> Tensor:
        return self._vectors(packed[:, 1:], packed[:, 0])

    def _vectors(self, ids: Tensor, lengths: Tensor) -> Tensor:
        attended = torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]
        hidden = self._backbone(ids, attended)
        projected = torch.nn.functional.linear(hidden.float(), *self._projection)
        return torch.nn.functional.normalize(projected, dim=-1)


def check_finite(values: np.ndarray) -> None:
    """For vectors that a model gave, or for numbers that were computed from them."""
    if not np.isfinite(values).all():
        raise InvalidArgument(
            "the model gave NaN or infinity; if it overflows half precision, use device cpu"
        )


def _open_stream(device: str) -> Stream:
    if not device.startswith("cuda"):
        return HostStream()
    if not torch.cuda.is_available():
        raise InvalidArgument(f"device {device!r} needs a GPU and torch finds none; use cpu")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile a plan for each new shape
    # torch reuses 32 streams of each priority, and a shard's must never be this one.
    return CudaStream(device, one_pool=True, priority=-1)


def _load_backbone(
    checkpoint: Checkpoint,
    known: type[Architecture] | None,
    where: torch.device,
    dtype: torch.dtype,
    remote_code: bool,
) -> Backbone:
    if known:
        return TorchLayers(known(checkpoint), where, dtype)
    from latefleet.encoder.backbones.pretrained import load_pretrained  # takes seconds to import

    model = load_pretrained(checkpoint, remote_code).to(where, dtype)
    return lambda ids, attended: model(input_ids=ids.long(), attention_mask=attended.long())[0]
