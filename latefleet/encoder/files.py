"""Finds a model's files, and reads them with errors that name what is wrong."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import xxhash

from latefleet.api.errors import InvalidArgument
from latefleet.encoder import hub
from latefleet.encoder.weights import damaged, read_weights

# These families number their positions from past the padding id.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")


class Projection(NamedTuple):
    weight: np.ndarray  # float32 [dim, hidden]
    bias: np.ndarray  # float32 [dim]


@dataclass(frozen=True)
class ModelFiles:
    """Any transformers model. A `Checkpoint` is one that was trained for late interaction."""

    name: str
    revision: str | None
    folder: Path

    @classmethod
    def find(cls, model: str) -> Self:
        folder = Path(model).expanduser()
        if model and folder.is_dir():
            return cls(str(folder.resolve()), None, folder.resolve())
        if folder.is_absolute() or model.startswith(".") or folder.exists():
            raise InvalidArgument(
                f"model folder {model!r} does not exist; give the folder that holds the checkpoint"
            )
        name, _, revision = model.partition("@")
        folder = hub.snapshot(name, revision or None)
        return cls(name, folder.name, folder)

    @property
    def reference(self) -> str:
        """The name that `find` resolves to these same files."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def has(self, name: str) -> bool:
        """Downloads the file if it is a hub model's and not cached."""
        if (self.folder / name).is_file():
            return True
        return self.revision is not None and hub.fetch(self.name, self.revision, name)

    def file(self, *names: str) -> Path:
        """The first of these files that exists."""
        for name in names:
            if self.has(name):
                return self.folder / name
        raise InvalidArgument(
            f"model {self.name!r} has no {' or '.join(names)}; "
            "save the whole model there, with its tokenizer"
        )

    def read_json(self, name: str, kind: type = dict) -> Any:
        path = self.file(name)
        try:
            stored = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise damaged(path, error) from error
        if not isinstance(stored, kind):
            raise damaged(path, f"it should hold a {kind.__name__}")
        return stored

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json(hub.CONFIG)

    @cached_property
    def weights(self) -> Mapping[str, np.ndarray]:
        return read_weights(self.file(*hub.WEIGHTS))

    def tensor(
        self, name: str, shape: tuple[int, ...], weights: Mapping[str, np.ndarray] | None = None
    ) -> np.ndarray:
        """A C-contiguous tensor that is known to have this shape, where -1 is any size."""
        weights = self.weights if weights is None else weights
        if name not in weights:
            raise self.lacks(name)
        tensor = np.ascontiguousarray(weights[name])
        sizes = zip(shape, tensor.shape, strict=False)
        if tensor.ndim != len(shape) or any(wanted not in (-1, size) for wanted, size in sizes):
            raise self.lacks(f"{name} of shape {shape}")
        return tensor

    def lacks(self, tensor: str) -> InvalidArgument:
        return InvalidArgument(
            f"model {self.name!r} lacks the weights {tensor} that its configuration calls for; "
            "save or download it again"
        )

    def unsupported(self, setting: str, value: object, file: str) -> InvalidArgument:
        return InvalidArgument(
            f"model {self.name!r} sets {setting} to {value!r:.200} in {file}, which latefleet "
            "does not understand; its vectors would be wrong, so use another model"
        )

    def max_tokens(self) -> int:
        positions = int(self.config.get("max_position_embeddings", 512))
        if self.config.get("model_type") in _OFFSET_POSITIONS:
            return positions - int(self.config.get("pad_token_id", 1)) - 1
        return positions

    def has_code(self, kind: str = "AutoModel") -> bool:
        """Whether loading it as AutoModel, or as the class `kind`, runs the model's own code."""
        return not {"AutoModel", kind}.isdisjoint(self.config.get("auto_map") or ())

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        for path in self._pinned_files():
            with path.open("rb") as stream:
                while block := stream.read(1 << 20):
                    digest.update(block)
        return digest.hexdigest()

    def _pinned_files(self) -> Iterable[Path]:
        return self.file(hub.CONFIG), self.file(hub.TOKENIZER), self.file(*hub.WEIGHTS)


class Checkpoint(ModelFiles):
    """A ColBERT model. Each subclass reads one file format."""

    FORMAT: ClassVar[str]

    def projection(self) -> Projection:
        raise NotImplementedError

    def conventions(self) -> dict[str, Any]:
        """The fields of EncoderSpec that the checkpoint sets."""
        raise NotImplementedError

    def _read_conventions(
        self, file: str, stored: dict, known: dict[str, tuple[str, type]]
    ) -> dict[str, Any]:
        """`known` maps each stored key to its EncoderSpec field and its type."""
        picked = {}
        for theirs, (ours, kind) in known.items():
            if (value := stored.get(theirs)) is None:
                continue
            if type(value) is not kind:
                raise self.unsupported(theirs, value, file)
            picked[ours] = value
        return picked
