"""What BERT and ModernBERT have in common, which the CPU kernels and torch both compute."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from latefleet.encoder.files import Checkpoint


class Affine(NamedTuple):
    """A linear layer's matrix or a normalisation's scales, and the bias. Both are float32."""

    weight: np.ndarray
    bias: np.ndarray


class Layer(NamedTuple):
    """Attention and then an MLP. Each adds to the hidden state, and a normalisation follows."""

    heads: Affine  # to queries, keys and values
    attention_output: Affine
    attention_norm: Affine
    inner: Affine
    output: Affine
    output_norm: Affine
    reach: int  # how many tokens it attends to, each way
    theta: float | None = None  # the base of its rotary positions


class Architecture:
    """Reads a checkpoint's weights when they are asked for, so that few are held at once."""

    PREFIX: ClassVar[str]  # of the weights' names, unless the backbone was saved alone
    # Whether a normalisation replaces the hidden state, or only feeds what comes next.
    NORMALISES_HIDDEN: ClassVar[bool]
    IS_GATED: ClassVar[bool]  # whether the second half of `inner` multiplies the GELU of the first

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self._config = checkpoint, checkpoint.config
        has_prefix = any(name.startswith(self.PREFIX) for name in checkpoint.weights)
        self._prefix = self.PREFIX if has_prefix else ""
        self.width: int = self._config["hidden_size"]
        self.head: int = self.width // self._config["num_attention_heads"]
        self.inner_width: int = self._config["intermediate_size"]
        self.max_tokens = checkpoint.max_tokens()

    @staticmethod
    def supports(config: dict[str, Any]) -> bool:
        """Whether the layers compute what transformers does with this configuration."""
        raise NotImplementedError

    @property
    def epsilon(self) -> float:
        """Of its normalisations."""
        raise NotImplementedError

    def embeddings(self) -> tuple[np.ndarray, np.ndarray | None, Affine]:
        """A row for each token, one to add for each position, and the sum's normalisation."""
        raise NotImplementedError

    def layers(self) -> Iterator[Layer]:
        raise NotImplementedError

    def angles(self, theta: float) -> np.ndarray:
        """float32 [max_tokens, head / 2]: each turns a channel of each half of a head together."""
        frequencies = (theta ** -(np.arange(0, self.head, 2) / self.head)).astype(np.float32)
        return np.arange(self.max_tokens, dtype=np.float32)[:, None] * frequencies

    def _read(self, name: str, *shape: int) -> np.ndarray:
        return self.checkpoint.tensor(self._prefix + name, shape)
