"""ModernBERT's steps: rotary positions, local and global layers, GeGLU, and normalising first."""

from typing import Any

import numpy as np

from latefleet.encoder.cpu.linear import ONTO_TARGET, THEN_GEGLU
from latefleet.encoder.cpu.network import Buffer, Network

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_UNSUPPORTED = ("rope_scaling", "head_dim", "sliding_window", "is_causal")


class ModernBert(Network):
    PREFIX = "model."

    @staticmethod
    def supports(config: dict[str, Any]) -> bool:
        return (
            config.get("model_type") == "modernbert"
            and config.get("hidden_activation", "gelu") == "gelu"
            and "max_position_embeddings" in config
            and not any(map(config.get, _UNSUPPORTED))
            and all(_thetas(config).get(kind) for kind in _layer_types(config))
        )

    def inputs(self, ids: np.ndarray, positions: np.ndarray) -> dict[Buffer, np.ndarray]:
        angles = {buffer: table[positions] for buffer, table in self._angles.values()}
        return {self._hidden: self._words[ids], **angles}

    def _add_backbone(self) -> None:
        config, width, inner = self._config, self._width, self._inner
        max_tokens, kinds = self._checkpoint.max_tokens(), _layer_types(config)
        reach = {_GLOBAL: max_tokens, _LOCAL: config.get("local_attention", 128) // 2}
        self._words = self._read("embeddings.tok_embeddings.weight", config["vocab_size"], width)
        self._angles = {
            kind: (self._buffer(self._head), _cosines_and_sines(theta, self._head, max_tokens))
            for kind, theta in _thetas(config).items()
            if kind in kinds
        }
        normalised = self._mixed  # which is free except during attention
        # The kernels rotate, and gate, neighbouring channels. Reordering those of queries and keys
        # alike changes no product of the two.
        rotary_order = np.arange(3 * width)
        rotary_order[: 2 * width] = _pair_halves(2 * width, self._head)
        gate_order = _pair_halves(2 * inner.features, 2 * inner.features)

        self._layer_norm("embeddings.norm", self._hidden)
        for number, kind in enumerate(kinds):
            layer = f"layers.{number}"
            if number:
                self._layer_norm(f"{layer}.attn_norm", normalised)
            weight, bias = self._weights(f"{layer}.attn.Wqkv", "attention_bias", 3 * width, width)
            angles, _ = self._angles[kind]
            self._attend(weight[rotary_order], bias[rotary_order], reach[kind], angles)
            weight, bias = self._weights(f"{layer}.attn.Wo", "attention_bias", width, width)
            self._project(weight, bias, self._hidden, finish=ONTO_TARGET)

            self._layer_norm(f"{layer}.mlp_norm", normalised)
            weight, bias = self._weights(f"{layer}.mlp.Wi", "mlp_bias", 2 * inner.features, width)
            self._project(weight[gate_order], bias[gate_order], inner, finish=THEN_GEGLU)
            self._quantise(inner)
            weight, bias = self._weights(f"{layer}.mlp.Wo", "mlp_bias", width, inner.features)
            self._project(weight, bias, self._hidden, finish=ONTO_TARGET)
        self._layer_norm("final_norm", normalised)

    def _layer_norm(self, name: str, target: Buffer) -> None:
        scales, bias = self._weights(name, "norm_bias", self._width)
        self._normalise(scales, bias, self._config.get("norm_eps", 1e-5), target)

    def _weights(self, name: str, has_bias: str, *shape: int) -> tuple[np.ndarray, np.ndarray]:
        """The bias is zero unless the configuration sets `has_bias`."""
        weight = self._read(f"{name}.weight", *shape)
        if self._config.get(has_bias):
            return weight, self._read(f"{name}.bias", len(weight))
        return weight, np.zeros(len(weight), np.float32)


def _layer_types(config: dict[str, Any]) -> list[str]:
    """As transformers 5 saves them, or from the setting that transformers 4 saves."""
    period = config.get("global_attn_every_n_layers", 3)
    layers = range(config["num_hidden_layers"])
    return config.get("layer_types") or [_LOCAL if n % period else _GLOBAL for n in layers]


def _thetas(config: dict[str, Any]) -> dict[str, float]:
    """Of each type of layer whose rotary positions are the plain kind."""
    thetas = {}
    for kind, name, default in [(_GLOBAL, "global", 160_000), (_LOCAL, "local", 10_000)]:
        rope = (config.get("rope_parameters") or {}).get(kind) or {}
        if rope.get("rope_type", rope.get("type", "default")) == "default":
            thetas[kind] = rope.get("rope_theta", config.get(f"{name}_rope_theta", default))
    return thetas


def _cosines_and_sines(theta: float, head: int, max_tokens: int) -> np.ndarray:
    """float32 [max_tokens, head]: the cosine and then the sine for each pair of channels."""
    frequencies = (theta ** -(np.arange(0, head, 2) / head)).astype(np.float32)
    angles = np.arange(max_tokens, dtype=np.float32)[:, None] * frequencies
    return np.stack((np.cos(angles), np.sin(angles)), axis=2).reshape(max_tokens, head)


def _pair_halves(channels: int, run: int) -> np.ndarray:
    """An order that interleaves the two halves of each `run` channels."""
    return np.arange(channels).reshape(-1, 2, run // 2).transpose(0, 2, 1).ravel()
