"""The arithmetic of a build on a CPU, and the interface that a GPU shares with it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from cluster.build.scan.tokens import Windows
from latefleet.codec.pooling import pool_vectors
from latefleet.encoder.cache import EncoderCache

if TYPE_CHECKING:
    from latefleet.codec.codebook import Codebook, Compressed

Vectors = Any  # [n, dim]: an array, or a tensor on a GPU
_opening = threading.Lock()


class Device:
    """Every method takes arrays, and what the other methods return. Thread-safe."""

    save_every_tokens = 2**14  # a longer unit is saved in parts of this size: 7 seconds on a core

    def __init__(self, threads: int) -> None:
        self._encoders = EncoderCache(threads=threads)

    def encode(self, model: Mapping[str, Any], windows: Windows) -> Vectors:
        """The float32 vectors of the kept tokens. `model` is as a manifest records it."""
        from latefleet.encoder.tokenization import Window

        ids, bounds = windows.ids.astype(np.int32), pairwise(windows.offsets.tolist())
        each = [
            Window(ids[start:stop], stop - start, windows.kept[start:stop])
            for start, stop in bounds
        ]
        return np.concatenate(self._encoders(model).encode_windows(each))

    def pool(self, vectors: Vectors, lengths: np.ndarray, factor: int) -> Vectors:
        """Pools passages that have these numbers of vectors."""
        passages = np.split(vectors, np.cumsum(lengths[:-1]))
        return np.concatenate([pool_vectors(each, factor) for each in passages])

    def join(self, parts: Sequence[Vectors]) -> Vectors:
        """Rounds them to float16 too."""
        return np.concatenate(parts, dtype=np.float16)

    def to_host(self, vectors: Vectors) -> np.ndarray:
        return np.asarray(vectors)

    def compressor(self, codebook: "Codebook") -> "Callable[[Vectors], Compressed]":
        return codebook.compress


def open_device(name: str, threads: int) -> Device:
    """`name` is cpu for the CPU kernels, and any other is a device of torch."""
    with _opening:
        return _opened(name, threads)


def load_model(name: str, model: Mapping[str, Any]) -> None:
    """Encodes one window, so that the first task finds the model and its kernels loaded."""
    window = Windows(np.zeros(8, np.int32), np.ones(8, bool), np.array([8]), np.array([True]))
    open_device(name, 1).encode(model, window)


def forget_device() -> None:
    _opened.cache_clear()


@lru_cache(maxsize=2)  # a GPU's worker may run the CPU's steps too
def _opened(name: str, threads: int) -> Device:
    if name == "cpu":
        return Device(threads)
    from cluster.build.vectors.gpu import TorchDevice

    return TorchDevice(name, threads)
