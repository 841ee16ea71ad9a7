"""Finds a model's files, and reads them with errors that name what is wrong."""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import xxhash

from latefleet.api.errors import InvalidArgument, Unavailable
from latefleet.encoder import hub
from latefleet.encoder.weights import damaged, read_weights

# These families number their positions from past the padding id.
_OFFSET_POSITIONS = (
    *("camembert", "data2vec-text", "ibert", "longformer", "luke", "mpnet", "roberta"),
    *("roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
)

log = logging.getLogger(__name__)


class Projection(NamedTuple):
    weight: np.ndarray  # float32 [dim, hidden]
    bias: np.ndarray  # float32 [dim]


@dataclass(frozen=True)
class ModelFiles:
    """Any transformers model. A `Checkpoint` is one that was trained for late interaction."""

    name: str
    revision: str | None
    folder: Path
    language: str | None = None
    code_revision: str | None = None
    weight_files: tuple[str, ...] = hub.WEIGHTS  # in order of preference

    @classmethod
    def find(cls, model: str) -> Self:
        """`model` is a folder, a hub name or `name@revision`, and may end in `#language`."""
        folder = Path(model).expanduser()
        if "#" in folder.name and not folder.exists():
            model, _, language = model.rpartition("#")
            return replace(cls.find(model), language=language)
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
        pinned = f"{self.name}@{self.revision}" if self.revision else self.name
        return f"{pinned}#{self.language}" if self.language else pinned

    def has(self, name: str) -> bool:
        """Whether it has an optional file. With no connection to the hub, the cache decides."""
        try:
            return self._fetch(name)
        except hub.Offline:
            log.warning(
                "the hub cannot be reached, so model %r is taken to have no %s", self.name, name
            )
            return False

    def file(self, *names: str) -> Path:
        """The first of these files that exists, or with no connection the first that is cached."""
        failure: Unavailable | None = None
        for name in names:
            try:
                if self._fetch(name):
                    return self.folder / name
            except hub.Offline as error:
                failure = error
        if failure:
            raise failure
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
        return read_weights(self.weights_path)

    @cached_property
    def weights_path(self) -> Path:
        return self.file(*self.weight_files)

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

    def pin_code(self) -> str | None:
        """The present commit of its code, if another repository holds that."""
        classes = self.config["auto_map"]
        places = [
            str(classes.get(kind, "")).rpartition("--") for kind in ("AutoModel", "AutoConfig")
        ]
        modules = {where or self.name: name.partition(".")[0] for where, _, name in places if name}
        if len(modules) > 1:  # transformers takes one revision for all of the code
            raise InvalidArgument(
                f"model {self.name!r} takes its code from several repositories (auto_map in "
                "config.json), which cannot be pinned; copy the code into a folder with the model"
            )
        [(repository, module)] = modules.items()
        return None if repository == self.name else hub.commit(repository, f"{module}.py")

    def check_language(self) -> None:
        """An X-MOD model has adapters for each language, and cannot run until one is chosen."""
        known = self.config.get("languages", []) if self.config.get("model_type") == "xmod" else []
        if self.language and not known:
            raise InvalidArgument(
                f"model {self.name!r} has no languages to choose from; remove #{self.language}"
            )
        if known and (self.language or self.config.get("default_language")) not in known:
            raise InvalidArgument(
                f"model {self.name!r} needs one of its languages after its name, as in "
                f"{self.name}#{known[0]}; it has {', '.join(known)}"
            )

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        for path in self._pinned_files():
            with path.open("rb") as stream:
                while block := stream.read(1 << 20):
                    digest.update(block)
        return digest.hexdigest()

    def _pinned_files(self) -> Iterable[Path]:
        return self.file(hub.CONFIG), self.file(hub.TOKENIZER), self.weights_path

    def _fetch(self, name: str) -> bool:
        """Whether the file exists. It is downloaded if it is a hub model's and not cached."""
        if (self.folder / name).is_file():
            return True
        return self.revision is not None and hub.fetch(self.name, self.revision, name)


class Checkpoint(ModelFiles):
    """A ColBERT model. Each subclass reads one file format."""

    FORMAT: ClassVar[str]

    def projection(self) -> Projection:
        raise NotImplementedError

    def conventions(self) -> dict[str, Any]:
        """The fields of EncoderSpec that the checkpoint sets."""
        raise NotImplementedError

    def _read_conventions(
        self, file: str, stored: dict, known: Mapping[str, tuple[str, type]]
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
