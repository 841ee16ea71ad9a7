"""Computes an Architecture in torch.

Unlike transformers, it takes no time to import, launches few kernels, and never waits for a GPU.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from latefleet.encoder.backbones.architecture import Affine, Architecture

_HIDDEN = -3e4  # the score of a key that is out of reach: finite, in case all of them are


class TorchLayers:
    def __init__(self, source: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        def load(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(device).to(dtype)

        def linear(part: Affine) -> partial[Tensor]:
            bias = load(part.bias) if part.bias.any() else None
            return partial(functional.linear, weight=load(part.weight), bias=bias)

        def norm(part: Affine) -> partial[Tensor]:
            normalise = partial(functional.layer_norm, normalized_shape=[source.width])
            return partial(normalise, weight=load(part.weight), bias=load(part.bias), eps=epsilon)

        self._head, self._is_gated, epsilon = source.head, source.IS_GATED, source.epsilon
        self._normalises_hidden = source.NORMALISES_HIDDEN
        words, positions, first_norm = source.embeddings()
        self._words, self._first_norm = load(words), norm(first_norm)
        self._positions = None if positions is None else load(positions)
        kinds = linear, linear, norm, linear, linear, norm
        self._layers = [
            (
                each.reach,
                each.theta,
                [kind(part) for kind, part in zip(kinds, each[:6], strict=True)],
            )
            for each in source.layers()
        ]
        self._rotations = {}  # each is [2, tokens, 1, 1, head]
        for theta in {theta for _, theta, _ in self._layers if theta}:
            cosines, sines = np.cos(source.angles(theta)), np.sin(source.angles(theta))
            table = np.stack([np.hstack([cosines, cosines]), np.hstack([-sines, sines])])
            self._rotations[theta] = load(table[:, :, None, None])

    def __call__(self, ids: Tensor, attended: Tensor) -> Tensor:
        """The last hidden state. `attended` is bool, and like `ids` is [rows, tokens]."""
        hidden = functional.embedding(ids, self._words)
        if self._positions is not None:
            hidden += self._positions[: ids.shape[1]]
        hidden = normalised = self._first_norm(hidden)
        masks = {reach: self._mask(attended, reach) for reach in {each[0] for each in self._layers}}
        for reach, theta, parts in self._layers:
            heads, attention_output, attention_norm, inner, output, output_norm = parts
            mixed = self._attend(heads(normalised), theta, *masks[reach])
            hidden, normalised = self._add(hidden, attention_output(mixed), attention_norm)
            activated = self._activate(inner(normalised))
            hidden, normalised = self._add(hidden, output(activated), output_norm)
        return normalised

    def _mask(self, attended: Tensor, reach: int) -> tuple[Tensor, Tensor | None]:
        """What to add to the scores, and which tokens reach any key, unless all do."""
        seen, sees_any = attended[:, None, None], None
        if reach < (tokens := attended.shape[1]):
            near = attended.new_ones(tokens, tokens).triu(-reach).tril(reach)
            seen = seen & near
            sees_any = seen.any(-1, keepdim=True)
        return (~seen).to(self._words.dtype) * _HIDDEN, sees_any

    def _attend(
        self, heads: Tensor, theta: float | None, mask: Tensor, sees_any: Tensor | None
    ) -> Tensor:
        rows, tokens, _ = heads.shape
        heads = heads.view(rows, tokens, 3, -1, self._head)
        pairs, values = heads[:, :, :2], heads[:, :, 2]
        if theta:
            cosines, sines = self._rotations[theta][:, :tokens]
            halves = pairs.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
            pairs = torch.addcmul(pairs * cosines, halves, sines)
        queries, keys, values = (part.transpose(1, 2) for part in (*pairs.unbind(2), values))
        mixed = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
        if sees_any is not None:
            mixed *= sees_any
        return mixed.transpose(1, 2).flatten(2)

    def _activate(self, inner: Tensor) -> Tensor:
        if not self._is_gated:
            return functional.gelu(inner)
        values, gates = inner.chunk(2, -1)
        return functional.gelu(values).mul_(gates)

    def _add(self, hidden: Tensor, change: Tensor, norm: partial[Tensor]) -> tuple[Tensor, Tensor]:
        """The new hidden state, and what the next step reads."""
        normalised = norm(change.add_(hidden))
        return normalised if self._normalises_hidden else change, normalised
