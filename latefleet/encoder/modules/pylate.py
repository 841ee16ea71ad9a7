"""PyLate's format: Dense modules after the backbone, and markers that are inserted as tokens."""

import string
from pathlib import Path
from typing import Any

from latefleet.encoder.files import ModelFiles, Projection
from latefleet.encoder.modules.listing import (
    BACKBONE_SETTINGS,
    DENSE_FOLDER,
    MODULES,
    SETTINGS,
    Allowed,
    ModularCheckpoint,
    module_types,
    write_listing,
)

_BACKBONE = "sentence_transformers.models.Transformer"
_DENSE = "pylate.models.Dense.Dense"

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
_OTHER_SETTINGS: Allowed = {
    "__version__": None,
    "model_type": ("ColBERT", "SentenceTransformer"),
    "similarity_fn_name": (None, "MaxSim", "cosine"),
    "prompts": (None, {}),
    "default_prompt_name": None,  # it names one of the prompts, which are empty
}
_OTHER_BACKBONE_SETTINGS: Allowed = {"max_seq_length": None, "do_lower_case": (False, True)}


def is_pylate(files: ModelFiles) -> bool:
    """Also true for other Dense modules, so that they are refused rather than ignored."""
    kinds = module_types(files)
    projects_tokens = len(kinds) > 1 and kinds[1].endswith(".Dense")
    return projects_tokens or any(kind.startswith("pylate.") for kind in kinds)


class PylateCheckpoint(ModularCheckpoint):
    FORMAT = "pylate"

    def conventions(self) -> dict[str, Any]:
        stored = self.read_json(SETTINGS)
        if isinstance(prompts := stored.get("prompts"), dict):
            stored["prompts"] = {name: text for name, text in prompts.items() if text}
        self._check(SETTINGS, stored, _OTHER_SETTINGS | dict.fromkeys(_CONVENTIONS))
        conventions = _DEFAULTS | self._read_conventions(SETTINGS, stored, _CONVENTIONS)
        skipped = self._words(SETTINGS, "skiplist_words", conventions["skip_tokens"])
        self._tokenizer_settings()
        backbone = self.read_json(BACKBONE_SETTINGS) if self.has(BACKBONE_SETTINGS) else {}
        self._check(BACKBONE_SETTINGS, backbone, _OTHER_BACKBONE_SETTINGS)
        lowercase = bool(backbone.get("do_lower_case"))
        return conventions | {"skip_tokens": skipped, "lowercase": lowercase}

    def _dense_modules(self) -> list[str]:
        if len(self._modules) < 2 or self._modules[0] != (_BACKBONE, ""):
            raise self.unsupported("the modules", self._modules, MODULES)
        for kind, _ in self._modules[1:]:
            if kind != _DENSE:
                raise self.unsupported("a module's type", kind, MODULES)
        return [path for _, path in self._modules[1:]]


def write_modules(folder: Path, projection: Projection, conventions: dict[str, Any]) -> None:
    """Makes a checkpoint of a folder that holds a backbone and its tokenizer.

    `conventions` are fields of EncoderSpec.
    """
    settings = {theirs: conventions[ours] for theirs, (ours, _) in _CONVENTIONS.items()}
    files = {
        SETTINGS: {"model_type": "ColBERT", "similarity_fn_name": "MaxSim"} | settings,
        BACKBONE_SETTINGS: {
            "max_seq_length": conventions["document_length"],
            "do_lower_case": conventions["lowercase"],
        },
    }
    write_listing(folder, projection, [(_BACKBONE, ""), (_DENSE, DENSE_FOLDER)], files)
