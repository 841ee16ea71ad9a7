"""BERT: learnt positions, and a normalisation after each residual sum."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from latefleet.encoder.backbones.architecture import Affine, Architecture, Layer


class Bert(Architecture):
    PREFIX, NORMALISES_HIDDEN, IS_GATED = "bert.", True, False

    @staticmethod
    def supports(config: dict[str, Any]) -> bool:
        return (
            config.get("model_type") == "bert"
            and config.get("hidden_act") == "gelu"
            and config.get("position_embedding_type", "absolute") == "absolute"
            and not config.get("is_decoder")
        )

    @property
    def epsilon(self) -> float:
        return self._config.get("layer_norm_eps", 1e-12)

    def embeddings(self) -> tuple[np.ndarray, np.ndarray, Affine]:
        width = self.width
        words = self._read("embeddings.word_embeddings.weight", self._config["vocab_size"], width)
        positions = self._read("embeddings.position_embeddings.weight", self.max_tokens, width)
        kinds = self._read("embeddings.token_type_embeddings.weight", -1, width)
        return words, positions + kinds[0], self._norm("embeddings")

    def layers(self) -> Iterator[Layer]:
        width, inner = self.width, self.inner_width
        for number in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            parts = [
                self._dense(f"{layer}.attention.self.{part}", width, width)
                for part in ("query", "key", "value")
            ]
            yield Layer(
                Affine(*map(np.concatenate, zip(*parts, strict=True))),
                self._dense(f"{layer}.attention.output.dense", width, width),
                self._norm(f"{layer}.attention.output"),
                self._dense(f"{layer}.intermediate.dense", inner, width),
                self._dense(f"{layer}.output.dense", width, inner),
                self._norm(f"{layer}.output"),
                self.max_tokens,
            )

    def _norm(self, name: str) -> Affine:
        # Some versions of transformers save these under TensorFlow's names.
        is_renamed = f"{self._prefix}{name}.LayerNorm.gamma" in self.checkpoint.weights
        parts = ("gamma", "beta") if is_renamed else ("weight", "bias")
        return Affine(*(self._read(f"{name}.LayerNorm.{part}", self.width) for part in parts))

    def _dense(self, name: str, outputs: int, inputs: int) -> Affine:
        weight = self._read(f"{name}.weight", outputs, inputs)
        return Affine(weight, self._read(f"{name}.bias", outputs))
