"""The format of sentence-transformers' MultiVectorEncoder, whose markers are prompts."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from latefleet.encoder import hub
from latefleet.encoder.files import ModelFiles, Projection
from latefleet.encoder.modules.listing import (
    BACKBONE_SETTINGS,
    DENSE_FOLDER,
    MODULES,
    ON_TOKENS,
    SETTINGS,
    Allowed,
    ModularCheckpoint,
    module_types,
    write_listing,
)

_MASK, _NORMALIZE = "MultiVectorMask", "Normalize"
_DENSE = "sentence_transformers.base.modules.dense.Dense"
_ORDER = re.compile(rf"Transformer( Dense)* ({_MASK} {_NORMALIZE}|{_NORMALIZE} {_MASK})")

_SETTINGS: Allowed = {
    "model_type": ("MultiVectorEncoder",),
    "similarity_fn_name": (None, "maxsim", "meanmaxsim"),  # the two rank alike
} | dict.fromkeys(("__version__", "prompts", "default_prompt_name", "truncate_dim"))
_BACKBONE_SETTINGS: Allowed = {
    "transformer_task": ("feature-extraction",),
    "modality_config": (
        {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    ),
    "module_output_name": ("token_embeddings",),
} | dict.fromkeys(("unpad_inputs", "query_length", "document_length", "query_expansion"))
_EXPANSION = {
    "length": ("query_length", int),
    "attend": ("attend_to_masks", bool),
    "token": ("expansion_token", str),
}
_PROMPTS = {"query": ("query_prompt", str), "document": ("document_prompt", str)}
_MASK_SETTINGS: Allowed = {
    "skiplist_words": None,
    "skiplist_tasks": None,
    "keep_only_token_ids": (None, []),
}


def is_multi_vector(files: ModelFiles) -> bool:
    return any(kind.endswith(f".{_MASK}") for kind in module_types(files))


class MultiVectorCheckpoint(ModularCheckpoint):
    FORMAT = "sentence-transformers"

    def projection(self) -> Projection:
        weight, bias = super().projection()
        dim = self._settings.get("truncate_dim")
        if dim is not None and (type(dim) is not int or dim < 1):
            raise self.unsupported("truncate_dim", dim, SETTINGS)
        return Projection(weight[:dim], bias[:dim])

    def conventions(self) -> dict[str, Any]:
        normalize = self._config_of(_NORMALIZE)
        self._check(normalize, self.read_json(normalize), ON_TOKENS)
        prompts = self._table(SETTINGS, self._settings, "prompts")
        return (
            {"query_marker": "", "document_marker": "", "drop_punctuation": False}
            | self._read_conventions(SETTINGS, prompts, _PROMPTS)
            | self._lengths()
            | self._skipped()
        )

    def write_modules(self, folder: Path, projection: Projection) -> None:
        """Makes a checkpoint with these conventions of a folder that holds a backbone."""
        names = SETTINGS, BACKBONE_SETTINGS, self._config_of(_MASK), self._config_of(_NORMALIZE)
        modules = [self._modules[0], (_DENSE, DENSE_FOLDER), *self._modules[-2:]]
        write_listing(folder, projection, modules, {name: self.read_json(name) for name in names})

    @cached_property
    def _settings(self) -> dict[str, Any]:
        self._check(SETTINGS, stored := self.read_json(SETTINGS), _SETTINGS)
        return stored

    def _lengths(self) -> dict[str, Any]:
        stored = self.read_json(BACKBONE_SETTINGS)
        self._check(BACKBONE_SETTINGS, stored, _BACKBONE_SETTINGS)
        expansion = self._table(BACKBONE_SETTINGS, stored, "query_expansion")
        # A long query is kept whole, as with "min", unless query_maxlen cuts it as "fixed" would.
        allowed = dict.fromkeys(_EXPANSION) | {"strategy": ("fixed", "min")}
        self._check(BACKBONE_SETTINGS, expansion, allowed)
        longest = self._tokenizer_settings().get("model_max_length")
        is_shorter = isinstance(longest, int) and longest < self.max_tokens()
        own_length = {"document_length": ("document_length", int)}
        return (
            {"expand_queries": bool(expansion), "document_length": longest if is_shorter else None}
            | self._read_conventions(BACKBONE_SETTINGS, stored, own_length)
            | self._read_conventions(BACKBONE_SETTINGS, expansion, _EXPANSION)
        )

    def _skipped(self) -> dict[str, Any]:
        file = self._config_of(_MASK)
        self._check(file, stored := self.read_json(file), _MASK_SETTINGS)
        words = self._words(file, "skiplist_words", stored.get("skiplist_words", []))
        tasks = self._words(file, "skiplist_tasks", stored.get("skiplist_tasks", ["document"]))
        return {
            "skip_tokens": words if "document" in tasks else (),
            "query_skip_tokens": words if "query" in tasks else (),
        }

    def _table(self, file: str, stored: dict[str, Any], setting: str) -> dict[str, Any]:
        if not isinstance(table := stored.get(setting) or {}, dict):
            raise self.unsupported(setting, table, file)
        return table

    def _config_of(self, name: str) -> str:
        [folder] = self._folders(name)
        return f"{folder}/{hub.CONFIG}"

    def _dense_modules(self) -> list[str]:
        return self._folders("Dense")

    def _folders(self, name: str) -> list[str]:
        """The folders of the modules of one class."""
        classes = [re.sub(r"^sentence_transformers\..*\.", "", kind) for kind, _ in self._modules]
        if not _ORDER.fullmatch(" ".join(classes)) or self._modules[0][1]:
            raise self.unsupported("the modules", classes, MODULES)
        return [path for (_, path), own in zip(self._modules, classes, strict=True) if own == name]
