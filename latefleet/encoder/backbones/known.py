"""Which models latefleet computes itself. transformers runs the others."""

from typing import Any

from latefleet.encoder.backbones.architecture import Architecture
from latefleet.encoder.backbones.bert import Bert
from latefleet.encoder.backbones.modernbert import ModernBert

_SIZES = {"hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"}
_HEAD_STEP = 8  # kernels take so many of a head's channels at once


def architecture(config: dict[str, Any]) -> type[Architecture] | None:
    if not config.keys() >= _SIZES:
        return None
    kind = next((kind for kind in (Bert, ModernBert) if kind.supports(config)), None)
    if kind and config["hidden_size"] % (config["num_attention_heads"] * _HEAD_STEP) == 0:
        return kind
    return None
