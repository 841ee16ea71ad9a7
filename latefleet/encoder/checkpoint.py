"""Reads colbert-ai checkpoints: pins one as an EncoderSpec, and finds the pinned one again."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from latefleet.encoder import hub
from latefleet.encoder.spec import DEFAULT_MODEL, EncoderSpec
from latefleet.errors import InvalidArgument

PROJECTION = "linear.weight"
_CONVENTIONS = {  # colbert-ai's name: ours
    "query_token_id": "query_marker",
    "doc_token_id": "document_marker",
    "query_maxlen": "query_length",
    "attend_to_mask_tokens": "attend_to_masks",
    "mask_punctuation": "drop_punctuation",
}
# These families number their positions from past the padding id.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")


def resolve(name_or_folder: str | Path = DEFAULT_MODEL) -> EncoderSpec:
    """Pins a folder, a hub name or `name@revision` as it is now."""
    checkpoint = Checkpoint.find(str(name_or_folder), needs_conventions=True)
    if PROJECTION not in checkpoint.weights:
        raise InvalidArgument(
            f"model {checkpoint.name!r} has no projection weights ({PROJECTION}), so it is not a "
            f"trained ColBERT checkpoint; use one such as {DEFAULT_MODEL}"
        )
    has_conventions = (checkpoint.folder / hub.CONVENTIONS).is_file()
    stored = checkpoint.read_json(hub.CONVENTIONS) if has_conventions else {}
    if stored.get("similarity", "cosine") != "cosine":
        raise InvalidArgument(
            f"model {checkpoint.name!r} was trained for {stored['similarity']!r} similarity; "
            "only cosine is supported"
        )
    return EncoderSpec(
        name=checkpoint.name,
        revision=checkpoint.revision,
        fingerprint=checkpoint.fingerprint(),
        dim=len(checkpoint.weights[PROJECTION]),
        max_tokens=checkpoint.max_tokens(),
        **{ours: stored[theirs] for theirs, ours in _CONVENTIONS.items() if theirs in stored},
    )


def locate(spec: EncoderSpec, model: str | Path | None = None) -> "Checkpoint":
    """The pinned checkpoint, from where it was or from `model`. Any other is refused."""
    if model is None or str(model) == spec.name:
        model = f"{spec.name}@{spec.revision}" if spec.revision else spec.name
    checkpoint = Checkpoint.find(str(model))
    if checkpoint.fingerprint() != spec.fingerprint:
        revision = f" at revision {spec.revision}" if spec.revision else " as it was then"
        raise InvalidArgument(
            f"model {str(model)!r} is not the one this index was built with ({spec.name}"
            f"{revision}): its weights, configuration or tokenizer differ; "
            "give that model, or build the index again"
        )
    return checkpoint


@dataclass(frozen=True)
class Checkpoint:
    """A model's files on this machine."""

    name: str
    revision: str | None
    folder: Path

    @classmethod
    def find(cls, model: str, needs_conventions: bool = False) -> "Checkpoint":
        folder = Path(model).expanduser()
        if model and folder.is_dir():
            return cls(str(folder.resolve()), None, folder.resolve())
        if folder.is_absolute() or model.startswith(".") or folder.exists():
            raise InvalidArgument(
                f"model folder {model!r} does not exist; give the folder that holds the checkpoint"
            )
        name, _, revision = model.partition("@")
        # EncoderSpec has the default model's conventions already.
        folder = hub.snapshot(name, revision or None, needs_conventions and name != DEFAULT_MODEL)
        return cls(name, folder.name, folder)

    def file(self, *names: str) -> Path:
        """The first of these files that exists."""
        for name in names:
            if (self.folder / name).is_file():
                return self.folder / name
        raise InvalidArgument(
            f"model {self.name!r} has no {' or '.join(names)}; "
            "save both the model and its tokenizer there with save_pretrained"
        )

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.file(name)
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise damaged(path, error) from error

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json(hub.CONFIG)

    @cached_property
    def weights(self) -> Mapping[str, np.ndarray]:
        """Every tensor as float32, under its stored name."""
        path = self.file(*hub.WEIGHTS)
        return _Safetensors(path) if path.suffix == ".safetensors" else _read_torch_file(path)

    def tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """A C-contiguous tensor that is known to have this shape, where -1 is any size."""
        if name not in self.weights:
            raise self.lacks(name)
        tensor = np.ascontiguousarray(self.weights[name])
        sizes = zip(shape, tensor.shape, strict=False)
        if tensor.ndim != len(shape) or any(wanted not in (-1, size) for wanted, size in sizes):
            raise self.lacks(f"{name} of shape {shape}")
        return tensor

    def lacks(self, tensor: str) -> InvalidArgument:
        return InvalidArgument(
            f"model {self.name!r} lacks the weights {tensor} that its configuration calls for; "
            "save or download it again"
        )

    def max_tokens(self) -> int:
        positions = int(self.config.get("max_position_embeddings", 512))
        if self.config.get("model_type") in _OFFSET_POSITIONS:
            return positions - int(self.config.get("pad_token_id", 1)) - 1
        return positions

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        for path in (self.file(hub.CONFIG), self.file(hub.TOKENIZER), self.file(*hub.WEIGHTS)):
            with path.open("rb") as stream:
                while block := stream.read(1 << 20):
                    digest.update(block)
        return digest.hexdigest()


def damaged(path: Path, error: Exception) -> InvalidArgument:
    return InvalidArgument(f"model file {path} is damaged ({error}); copy or download it again")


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
    return {name: tensor.float().numpy() for name, tensor in tensors.items()}
