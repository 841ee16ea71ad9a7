"""Runs a peer's own build, but hands it the centroids and the codes of `centroids.py`."""

import importlib
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import fingerprints

_ATEN = torch.ops.aten


def build(module: str, ready: str, **inputs: str) -> None:
    adapter, arrays = importlib.import_module(f"..{module}", __package__), dict(np.load(ready))
    target, trained = adapter.kmeans_of(torch.from_numpy(arrays["centroids"]))
    with patch(target, return_value=trained), _KnownCodes(arrays) as known:
        adapter.build(**inputs)
    assert known.given >= len(arrays["codes"]), f"{module} found its codes in some other way"


class _KnownCodes(TorchDispatchMode):
    """Skips the product of the centroids and a batch, and answers its argmax from the table."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        super().__init__()
        self._arrays, self.given = arrays, 0
        self._codes: torch.Tensor | None = None

    def __torch_dispatch__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        operation, centroids = function.overloadpacket, self._arrays["centroids"]
        if operation in (_ATEN.mm, _ATEN.matmul):
            left, right = args
            if centroids.shape in (left.shape, right.shape[::-1]):
                self._codes = self._look_up(right.T if left.shape == centroids.shape else left)
                return left.new_zeros(()).expand(len(left), right.shape[1])
        if self._codes is not None and operation in (_ATEN.argmax, _ATEN.max):
            codes, self._codes = self._codes, None
            self.given += len(codes)
            return codes if operation == _ATEN.argmax else (args[0].new_zeros(len(codes)), codes)
        return function(*args, **kwargs or {})

    def _look_up(self, batch: torch.Tensor) -> torch.Tensor:
        keys, known = fingerprints(batch.half().contiguous().numpy()), self._arrays["fingerprints"]
        places = np.searchsorted(known, keys)
        assert (known[places] == keys).all(), "the peer has changed the vectors"
        return torch.from_numpy(self._arrays["codes"][places])
