"""What the formats share: the list of modules, the Dense modules, and checks of their settings."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from latefleet.encoder import hub
from latefleet.encoder.files import Checkpoint, ModelFiles, Projection
from latefleet.encoder.weights import damaged, read_weights

MODULES = "modules.json"
SETTINGS = "config_sentence_transformers.json"
BACKBONE_SETTINGS = "sentence_bert_config.json"
DENSE_FOLDER = "1_Dense"
_IDENTITY = "torch.nn.modules.linear.Identity"

# Each setting that a file may hold, and the values that are understood. None allows any.
Allowed = dict[str, tuple | None]
ON_TOKENS: Allowed = {
    "module_input_name": ("token_embeddings",),
    "module_output_name": ("token_embeddings",),
}
_DENSE_SETTINGS: Allowed = ON_TOKENS | {
    "in_features": None,
    "out_features": None,
    "bias": (False, True),
    "use_residual": (False, True),
    # Versions of PyLate disagree on whether any other is applied.
    "activation_function": (_IDENTITY,),
}


def module_types(files: ModelFiles) -> list[str]:
    modules = files.read_json(MODULES, list) if files.has(MODULES) else []
    return [str(module.get("type")) for module in modules if isinstance(module, dict)]


class ModularCheckpoint(Checkpoint):
    def projection(self) -> Projection:
        """The Dense modules are affine, so they are multiplied into one."""
        width = self.config.get("hidden_size", -1)
        total: Projection | None = None
        for module in self._dense_modules():
            weight, bias = self._dense(module, len(total.bias) if total else width)
            if total:
                weight, bias = weight @ total.weight, weight @ total.bias + bias
            total = Projection(weight, bias)
        return total or Projection(np.eye(width, dtype=np.float32), np.zeros(width, np.float32))

    def _dense_modules(self) -> list[str]:
        """Their folders, in order."""
        raise NotImplementedError

    @cached_property
    def _modules(self) -> list[tuple[str, str]]:
        """The type and the folder of each."""
        try:
            modules = [(str(each["type"]), each["path"]) for each in self.read_json(MODULES, list)]
        except (KeyError, TypeError):
            raise damaged(self.file(MODULES), "a module lacks its type or path") from None
        for _, path in modules[1:]:
            if not re.fullmatch(r"\w[\w.-]*", str(path)):
                raise self.unsupported("a module's path", path, MODULES)
        return modules

    def _tokenizer_settings(self) -> dict[str, Any]:
        named = self.read_json(hub.SPECIAL_TOKENS)
        for side in ("padding_side", "truncation_side"):
            if named.get(side, "right") != "right":
                raise self.unsupported(side, named[side], hub.SPECIAL_TOKENS)
        return named

    def _words(self, file: str, setting: str, words: object) -> tuple[str, ...]:
        if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
            raise self.unsupported(setting, words, file)
        return tuple(words)

    def _dense(self, module: str, inputs: int) -> Projection:
        file = f"{module}/{hub.CONFIG}"
        config = self.read_json(file)
        self._check(file, config, _DENSE_SETTINGS)
        weights = {
            f"{module}/{name}": tensor
            for name, tensor in read_weights(self._dense_weights(module)).items()
        }
        weight = self.tensor(f"{module}/linear.weight", (-1, inputs), weights)
        bias = np.zeros(len(weight), np.float32)
        if config.get("bias", True):
            bias = self.tensor(f"{module}/linear.bias", bias.shape, weights)
        if not config.get("use_residual"):
            return Projection(weight, bias)
        if len(weight) == weight.shape[1]:
            return Projection(weight + np.eye(len(weight), dtype=np.float32), bias)
        residual = self.tensor(f"{module}/residual.weight", weight.shape, weights)
        return Projection(weight + residual, bias)

    def _dense_weights(self, module: str) -> Path:
        return self.file(*(f"{module}/{name}" for name in hub.WEIGHTS))

    def _check(self, file: str, stored: dict[str, Any], allowed: Allowed) -> None:
        for name, value in stored.items():
            if (values := allowed.get(name, ())) is not None and value not in values:
                raise self.unsupported(name, value, file)

    def _pinned_files(self) -> Iterable[Path]:
        yield from super()._pinned_files()
        for module in self._dense_modules():
            yield self.file(f"{module}/{hub.CONFIG}")
            yield self._dense_weights(module)


def write_listing(
    folder: Path, projection: Projection, modules: list[tuple[str, str]], files: dict[str, Any]
) -> None:
    """Writes the projection as one Dense module, the list of `modules`, and other JSON `files`."""
    tensors = {"linear.weight": projection.weight}
    if has_bias := bool(projection.bias.any()):
        tensors["linear.bias"] = projection.bias
    dense = {
        "in_features": projection.weight.shape[1],
        "out_features": len(projection.weight),
        "bias": has_bias,
        "activation_function": _IDENTITY,
    }
    listed = [
        {"idx": number, "name": str(number), "path": path, "type": kind}
        for number, (kind, path) in enumerate(modules)
    ]
    for name, content in (files | {f"{DENSE_FOLDER}/{hub.CONFIG}": dense, MODULES: listed}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2))
    save_file(tensors, folder / DENSE_FOLDER / hub.WEIGHTS[0], {"format": "pt"})
