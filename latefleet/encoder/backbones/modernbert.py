"""ModernBERT: rotary positions, local and global layers, GeGLU, and normalising first."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from latefleet.encoder.backbones.architecture import Affine, Architecture, Layer

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_UNSUPPORTED = ("rope_scaling", "head_dim", "sliding_window", "is_causal")


class ModernBert(Architecture):
    PREFIX, NORMALISES_HIDDEN, IS_GATED = "model.", False, True

    @staticmethod
    def supports(config: dict[str, Any]) -> bool:
        return (
            config.get("model_type") == "modernbert"
            and config.get("hidden_activation", "gelu") == "gelu"
            and "max_position_embeddings" in config
            and not any(map(config.get, _UNSUPPORTED))
            and all(_thetas(config).get(kind) for kind in _layer_types(config))
        )

    @property
    def epsilon(self) -> float:
        return self._config.get("norm_eps", 1e-5)

    def embeddings(self) -> tuple[np.ndarray, None, Affine]:
        shape = self._config["vocab_size"], self.width
        words = self._read("embeddings.tok_embeddings.weight", *shape)
        return words, None, self._weights("embeddings.norm", "norm_bias", self.width)

    def layers(self) -> Iterator[Layer]:
        config, width, inner = self._config, self.width, self.inner_width
        kinds, thetas = _layer_types(config), _thetas(config)
        reach = {_GLOBAL: self.max_tokens, _LOCAL: config.get("local_attention", 128) // 2}
        for number, kind in enumerate(kinds):
            layer, is_last = f"layers.{number}", number == len(kinds) - 1
            next_norm = "final_norm" if is_last else f"layers.{number + 1}.attn_norm"
            yield Layer(
                self._weights(f"{layer}.attn.Wqkv", "attention_bias", 3 * width, width),
                self._weights(f"{layer}.attn.Wo", "attention_bias", width, width),
                self._weights(f"{layer}.mlp_norm", "norm_bias", width),
                self._weights(f"{layer}.mlp.Wi", "mlp_bias", 2 * inner, width),
                self._weights(f"{layer}.mlp.Wo", "mlp_bias", width, inner),
                self._weights(next_norm, "norm_bias", width),
                reach[kind],
                thetas[kind],
            )

    def _weights(self, name: str, has_bias: str, *shape: int) -> Affine:
        """The bias is zero unless the configuration sets `has_bias`."""
        weight = self._read(f"{name}.weight", *shape)
        if self._config.get(has_bias):
            return Affine(weight, self._read(f"{name}.bias", len(weight)))
        return Affine(weight, np.zeros(len(weight), np.float32))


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
