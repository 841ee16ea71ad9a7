"""The arithmetic of a build in torch. Vectors stay on the GPU until they are compressed.

Each thread has its own stream, so that one task's copies and files overlap another's work.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from cluster.build.scan.tokens import Windows
from cluster.build.vectors.device import Device, Vectors
from latefleet.codec.codebook import Codebook, Compressed
from latefleet.codec.torch_codec import TorchCodec, to_device
from latefleet.codec.torch_pooling import pool_passages
from latefleet.encoder.torch_model import PAD_TO, check_finite

PASS_TOKENS = 2**16  # in one pass of the model, with padding
_MOST_PADDING = 2**12  # tokens in a pass; more would cost the GPU more than another pass does
_WIDTH_STEP = 8


class TorchDevice(Device):
    save_every_tokens = 2**21

    def __init__(self, name: str, threads: int) -> None:
        super().__init__(threads)
        self._name, self._own, self._lock = name, threading.local(), threading.Lock()
        self._codec: tuple[Codebook, TorchCodec] | None = None

    def encode(self, model: Mapping[str, Any], windows: Windows) -> Vectors:
        with self._sharing():
            encoder = self._encoders(model, self._name)
        lengths, starts = windows.lengths, windows.offsets[:-1]
        outputs, places, place = [], np.empty(len(lengths), np.int64), 0
        for rows, width in like_lengths(lengths, encoder.spec.max_tokens, encoder.ignores_padding):
            columns = np.arange(width)
            ids = windows.ids.take(starts[rows, None] + columns, mode="clip").astype(np.int32)
            ids *= columns < lengths[rows, None]
            outputs.append(encoder.encode_on_device(ids, lengths[rows]).flatten(0, 1))
            places[rows], place = place + np.arange(len(rows)) * width, place + ids.size
        kept = ((places - starts).repeat(lengths) + np.arange(len(windows.ids)))[windows.kept]
        vectors = torch.cat(outputs)[self._put(kept)]
        check_finite(self.to_host(vectors.sum(0)))
        return vectors

    def pool(self, vectors: Vectors, lengths: np.ndarray, factor: int) -> Vectors:
        return pool_passages(self._put(vectors), lengths, factor)

    def join(self, parts: Sequence[Vectors]) -> Vectors:
        return torch.cat([self._put(part).half() for part in parts])

    def to_host(self, vectors: Vectors) -> np.ndarray:
        return vectors.cpu().numpy() if isinstance(vectors, torch.Tensor) else vectors

    def compressor(self, codebook: Codebook) -> Callable[[Vectors], Compressed]:
        with self._sharing():
            if self._codec is None or self._codec[0] is not codebook:
                self._codec = codebook, TorchCodec(codebook, self._name)
            return self._codec[1].compress

    def _put(self, values: Vectors) -> torch.Tensor:
        self._use_own_stream()
        return to_device(values, self._name)

    def _use_own_stream(self) -> None:
        if self._name.startswith("cuda") and not hasattr(self._own, "stream"):
            self._own.stream = torch.cuda.Stream(self._name)
            torch.cuda.set_stream(self._own.stream)

    @contextmanager
    def _sharing(self) -> Iterator[None]:
        """What is made within is complete before any other thread's stream can read it."""
        self._use_own_stream()
        with self._lock:
            yield
            if hasattr(self._own, "stream"):
                self._own.stream.synchronize()


def like_lengths(
    lengths: np.ndarray, widest: int, ignores_padding: bool
) -> Iterator[tuple[np.ndarray, int]]:
    """Divides windows into passes, longest first. Yields each one's windows and padded width.

    If padding changes the model's vectors, a window gets exactly as much as in an upsert.
    """
    step, most_padding = (_WIDTH_STEP, _MOST_PADDING) if ignores_padding else (PAD_TO, 0)
    left = np.argsort(-lengths, kind="stable")
    widths = np.minimum(-(-lengths // step) * step, widest)
    while len(left):
        width = int(widths[left[0]])
        padding = np.cumsum(width - widths[left[: max(1, PASS_TOKENS // width)]])
        rows, left = np.split(left, [padding.searchsorted(most_padding, "right")])
        yield rows, width
