"""Makes the starting model from --base, which is a ColBERT checkpoint or a plain encoder."""

import string
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from cluster.training.process_group import ProcessGroup
from cluster.training.settings import Recipe
from cluster.training.student import Student
from latefleet.api.errors import InvalidArgument
from latefleet.encoder import hub
from latefleet.encoder.backbones.pretrained import load_pretrained, load_tokenizer
from latefleet.encoder.checkpoint import pin
from latefleet.encoder.files import ModelFiles, Projection
from latefleet.encoder.modules.pylate import write_modules
from latefleet.encoder.spec import EncoderSpec

DEFAULT_DIM = 128
DEFAULT_TRUNCATE = 300
_MARKERS = {"query_marker": "[Q] ", "document_marker": "[D] "}


@dataclass(frozen=True, slots=True)
class BaseModel:
    files: ModelFiles
    spec: EncoderSpec | None  # None for a plain encoder
    truncate: int  # tokens of a document that training reads

    @classmethod
    def find(cls, model: str, recipe: Recipe) -> Self:
        files = ModelFiles.find(model)
        spec = pin(files)
        if spec and recipe.dim not in (None, spec.dim):
            raise InvalidArgument(
                f"model {files.name!r} has a trained projection to {spec.dim} dimensions; "
                "--dim is for plain encoders, so leave it out"
            )
        limit = files.max_tokens()
        if recipe.truncate and recipe.truncate > limit:
            raise InvalidArgument(
                f"model {files.name!r} reads at most {limit:,} tokens; lower --truncate to that"
            )
        own = spec.document_length if spec else None
        return cls(files, spec, recipe.truncate or min(own or DEFAULT_TRUNCATE, limit))

    def write_start(self, folder: Path, recipe: Recipe) -> None:
        if self.spec:
            Student(self.spec, ProcessGroup()).save(folder)
            return
        torch.manual_seed(recipe.seed)
        backbone = load_pretrained(self.files, self.files.has_code())
        tokenizer = load_tokenizer(self.files)
        for role in ("cls", "sep", "mask"):
            if getattr(tokenizer, f"{role}_token") is None:
                raise InvalidArgument(
                    f"the tokenizer of model {self.files.name!r} has no {role}_token in "
                    f"{hub.SPECIAL_TOKENS}; start from an encoder such as BERT or ModernBERT"
                )
        tokenizer.add_tokens(list(_MARKERS.values()))
        if len(tokenizer) > backbone.config.vocab_size:
            backbone.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        backbone.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        # Of random projections, an orthogonal one best keeps what the encoder already knows.
        # In float32 its last bits would depend on the number of threads.
        shape = recipe.dim or DEFAULT_DIM, backbone.config.hidden_size
        weight = torch.nn.init.orthogonal_(torch.empty(shape, dtype=torch.float64)).float()
        vocabulary = tokenizer.get_vocab()
        conventions = _MARKERS | {
            "query_length": min(32, self.files.max_tokens()),
            "document_length": self.truncate,
            "expand_queries": True,
            "attend_to_masks": False,
            "skip_tokens": [symbol for symbol in string.punctuation if symbol in vocabulary],
            "lowercase": False,
        }
        projection = Projection(weight.numpy(), np.zeros(len(weight), np.float32))
        write_modules(folder, projection, conventions)
