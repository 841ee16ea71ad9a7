"""BERT's steps: learnt positions, and a normalisation after each residual sum."""

from typing import Any

import numpy as np

from latefleet.encoder.cpu.linear import ONTO_TARGET, THEN_GELU
from latefleet.encoder.cpu.network import Buffer, Network


class Bert(Network):
    PREFIX = "bert."

    @staticmethod
    def supports(config: dict[str, Any]) -> bool:
        return (
            config.get("model_type") == "bert"
            and config.get("hidden_act") == "gelu"
            and config.get("position_embedding_type", "absolute") == "absolute"
            and not config.get("is_decoder")
        )

    def inputs(self, ids: np.ndarray, positions: np.ndarray) -> dict[Buffer, np.ndarray]:
        return {self._hidden: self._words[ids] + self._positions[positions]}

    def _add_backbone(self) -> None:
        config, width, inner = self._config, self._width, self._inner
        max_tokens = self._checkpoint.max_tokens()
        self._words = self._read("embeddings.word_embeddings.weight", config["vocab_size"], width)
        self._positions = (
            self._read("embeddings.position_embeddings.weight", max_tokens, width)
            + self._read("embeddings.token_type_embeddings.weight", -1, width)[0]
        )
        self._layer_norm("embeddings")
        for number in range(config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            parts = [
                self._dense(f"{layer}.attention.self.{part}", width, width)
                for part in ("query", "key", "value")
            ]
            weight, bias = (np.concatenate(tensors) for tensors in zip(*parts, strict=True))
            self._attend(weight, bias, max_tokens)
            self._add_to_hidden(f"{layer}.attention.output", width)
            weight, bias = self._dense(f"{layer}.intermediate.dense", inner.features, width)
            self._project(weight, bias, inner, finish=THEN_GELU)
            self._quantise(inner)
            self._add_to_hidden(f"{layer}.output", inner.features)

    def _add_to_hidden(self, name: str, inputs: int) -> None:
        weight, bias = self._dense(f"{name}.dense", self._width, inputs)
        self._project(weight, bias, self._hidden, finish=ONTO_TARGET)
        self._layer_norm(name)

    def _layer_norm(self, name: str) -> None:
        # Some versions of transformers save these under TensorFlow's names.
        is_renamed = f"{self._prefix}{name}.LayerNorm.gamma" in self._checkpoint.weights
        parts = ("gamma", "beta") if is_renamed else ("weight", "bias")
        scales, bias = (self._read(f"{name}.LayerNorm.{part}", self._width) for part in parts)
        self._normalise(scales, bias, self._config.get("layer_norm_eps", 1e-12), self._hidden)

    def _dense(self, name: str, outputs: int, inputs: int) -> tuple[np.ndarray, np.ndarray]:
        return self._read(f"{name}.weight", outputs, inputs), self._read(f"{name}.bias", outputs)
