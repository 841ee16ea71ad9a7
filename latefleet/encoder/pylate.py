"""PyLate's format: a sentence-transformers folder, with Dense modules after the backbone."""

import json
import re
import string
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
_SETTINGS = "config_sentence_transformers.json"
_BACKBONE_SETTINGS = "sentence_bert_config.json"
_BACKBONE = "sentence_transformers.models.Transformer"
_DENSE = "pylate.models.Dense.Dense"
_IDENTITY = "torch.nn.modules.linear.Identity"

_CONVENTIONS = {
    "query_prefix": ("query_marker", str),
    "document_prefix": ("document_marker", str),
    "query_length": ("query_length", int),
    "document_length": ("document_length", int),
    "do_query_expansion": ("expand_queries", bool),
    "attend_to_expansion_tokens": ("attend_to_masks", bool),
    "skiplist_words": ("skip_tokens", list),
}
_DEFAULTS = {
    "query_marker": "[Q] ",
    "document_marker": "[D] ",
    "document_length": 180,
    "drop_punctuation": False,
    "skip_tokens": list(string.punctuation),
    "strip_text": True,
}
# Each other setting that a file may hold, and the values that are understood. None allows any.
_Allowed = dict[str, tuple | None]
_OTHER_SETTINGS: _Allowed = {
    "__version__": None,
    "model_type": ("ColBERT", "SentenceTransformer"),
    "similarity_fn_name": (None, "MaxSim", "cosine"),
    "prompts": (None, {}),
    "default_prompt_name": None,  # it names one of the prompts, which are empty
}
_OTHER_BACKBONE_SETTINGS: _Allowed = {"max_seq_length": None, "do_lower_case": (False, True)}
_DENSE_SETTINGS: _Allowed = {
    "in_features": None,
    "out_features": None,
    "bias": (False, True),
    "use_residual": (False, True),
    # Versions of PyLate disagree on whether any other is applied.
    "activation_function": (_IDENTITY,),
}


def is_pylate(files: ModelFiles) -> bool:
    """Also true for other Dense modules, so that they are refused rather than ignored."""
    modules = files.read_json(MODULES, list) if files.has(MODULES) else []
    kinds = [str(module.get("type")) for module in modules if isinstance(module, dict)]
    projects_tokens = len(kinds) > 1 and kinds[1].endswith(".Dense")
    return projects_tokens or any(kind.startswith("pylate.") for kind in kinds)


class PylateCheckpoint(Checkpoint):
    FORMAT = "pylate"

    def projection(self) -> Projection:
        """The Dense modules are affine, so they are multiplied into one."""
        width = self.config.get("hidden_size", -1)
        total: Projection | None = None
        for module in self._dense_modules:
            weight, bias = self._dense(module, len(total.bias) if total else width)
            if total:
                weight, bias = weight @ total.weight, weight @ total.bias + bias
            total = Projection(weight, bias)
        assert total
        return total

    def conventions(self) -> dict[str, Any]:
        stored = self.read_json(_SETTINGS)
        if isinstance(prompts := stored.get("prompts"), dict):
            stored["prompts"] = {name: text for name, text in prompts.items() if text}
        self._check(_SETTINGS, stored, _OTHER_SETTINGS | dict.fromkeys(_CONVENTIONS))
        conventions = _DEFAULTS | self._read_conventions(_SETTINGS, stored, _CONVENTIONS)
        skipped = conventions["skip_tokens"]
        if not isinstance(skipped, list) or not all(isinstance(word, str) for word in skipped):
            raise self.unsupported("skiplist_words", skipped, _SETTINGS)

        named = self.read_json(hub.SPECIAL_TOKENS)
        for side in ("padding_side", "truncation_side"):
            if named.get(side, "right") != "right":
                raise self.unsupported(side, named[side], hub.SPECIAL_TOKENS)
        backbone = self.read_json(_BACKBONE_SETTINGS) if self.has(_BACKBONE_SETTINGS) else {}
        self._check(_BACKBONE_SETTINGS, backbone, _OTHER_BACKBONE_SETTINGS)
        lowercase = bool(backbone.get("do_lower_case"))
        return conventions | {"skip_tokens": tuple(skipped), "lowercase": lowercase}

    @cached_property
    def _dense_modules(self) -> list[str]:
        """Their folders, in order."""
        try:
            modules = [(each["type"], each["path"]) for each in self.read_json(MODULES, list)]
        except (KeyError, TypeError):
            raise damaged(self.file(MODULES), "a module lacks its type or path") from None
        if len(modules) < 2 or modules[0] != (_BACKBONE, ""):
            raise self.unsupported("the modules", modules, MODULES)
        for kind, path in modules[1:]:
            if kind != _DENSE:
                raise self.unsupported("a module's type", kind, MODULES)
            if not re.fullmatch(r"\w[\w.-]*", str(path)):
                raise self.unsupported("a module's path", path, MODULES)
        return [path for _, path in modules[1:]]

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

    def _check(self, file: str, stored: dict[str, Any], allowed: _Allowed) -> None:
        for name, value in stored.items():
            if (values := allowed.get(name, ())) is not None and value not in values:
                raise self.unsupported(name, value, file)

    def _pinned_files(self) -> Iterable[Path]:
        yield from super()._pinned_files()
        for module in self._dense_modules:
            yield self.file(f"{module}/{hub.CONFIG}")
            yield self._dense_weights(module)


def write_modules(folder: Path, projection: Projection, conventions: dict[str, Any]) -> None:
    """Makes a checkpoint of a folder that holds a backbone and its tokenizer.

    `conventions` are fields of EncoderSpec.
    """
    dense = folder / "1_Dense"
    dense.mkdir(exist_ok=True)
    tensors = {"linear.weight": projection.weight}
    if has_bias := bool(projection.bias.any()):
        tensors["linear.bias"] = projection.bias
    save_file(tensors, dense / hub.WEIGHTS[0], {"format": "pt"})
    settings = {theirs: conventions[ours] for theirs, (ours, _) in _CONVENTIONS.items()}
    files = {
        dense / hub.CONFIG: {
            "in_features": projection.weight.shape[1],
            "out_features": len(projection.weight),
            "bias": has_bias,
            "activation_function": _IDENTITY,
        },
        folder / _SETTINGS: {"model_type": "ColBERT", "similarity_fn_name": "MaxSim"} | settings,
        folder / _BACKBONE_SETTINGS: {
            "max_seq_length": conventions["document_length"],
            "do_lower_case": conventions["lowercase"],
        },
        folder / MODULES: [
            {"idx": 0, "name": "0", "path": "", "type": _BACKBONE},
            {"idx": 1, "name": "1", "path": dense.name, "type": _DENSE},
        ],
    }
    for path, content in files.items():
        path.write_text(json.dumps(content, indent=2))
