"""colbert-ai's format: one weights file with the projection, and settings in artifact.metadata."""

from typing import Any

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.encoder import hub
from latefleet.encoder.files import Checkpoint, Projection
from latefleet.encoder.spec import DEFAULT_MODEL

PROJECTION = "linear.weight"
CONVENTIONS = {
    "query_token_id": ("query_marker", str),
    "doc_token_id": ("document_marker", str),
    "query_maxlen": ("query_length", int),
    "attend_to_mask_tokens": ("attend_to_masks", bool),
    "mask_punctuation": ("drop_punctuation", bool),
}


class ColbertAiCheckpoint(Checkpoint):
    FORMAT = "colbert-ai"

    def projection(self) -> Projection:
        weight = self.tensor(PROJECTION, (-1, self.config.get("hidden_size", -1)))
        return Projection(weight, np.zeros(len(weight), np.float32))

    def conventions(self) -> dict[str, Any]:
        # EncoderSpec has the default model's conventions already.
        if self.name == DEFAULT_MODEL or not self.has(hub.CONVENTIONS):
            return {}
        stored = self.read_json(hub.CONVENTIONS)
        if isinstance(stored.get("config"), dict):  # as early versions wrote it
            stored = stored["config"]
        if stored.get("similarity", "cosine") != "cosine":
            raise InvalidArgument(
                f"model {self.name!r} was trained for {stored['similarity']!r} similarity; "
                "only cosine is supported"
            )
        if stored.get("interaction", "colbert") != "colbert":
            raise self.unsupported("interaction", stored["interaction"], hub.CONVENTIONS)
        return self._read_conventions(hub.CONVENTIONS, stored, CONVENTIONS)
