"""Reads a file of tensors, in either of the forms that transformers writes."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from latefleet.api.errors import InvalidArgument


def damaged(path: Path, error: Exception | str) -> InvalidArgument:
    return InvalidArgument(f"model file {path} is damaged ({error}); copy or download it again")


def read_weights(path: Path) -> Mapping[str, np.ndarray]:
    """Every tensor as float32, under its stored name."""
    return _Safetensors(path) if path.suffix == ".safetensors" else _read_torch_file(path)


class _Safetensors(Mapping[str, np.ndarray]):
    """Reads one tensor at a time, so that converting a model never holds two copies of it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._file = safe_open(path, "numpy")
        except SafetensorError as error:
            raise damaged(path, error) from error
        self._names = dict.fromkeys(self._file.keys())

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise KeyError(name)
        if self._file.get_slice(name).get_dtype() == "BF16":  # NumPy has no such type
            return safe_open(self._path, "pt").get_tensor(name).float().numpy()
        return self._file.get_tensor(name).astype(np.float32, copy=False)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _read_torch_file(path: Path) -> dict[str, np.ndarray]:
    import pickle

    import torch

    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise damaged(path, error) from error
    if not isinstance(tensors, Mapping) or not all(map(torch.is_tensor, tensors.values())):
        raise damaged(path, "it should hold only tensors by name, as save_pretrained writes them")
    return {name: tensor.float().numpy() for name, tensor in tensors.items()}
