"""A model as a list of kernel steps."""

from typing import Any, NamedTuple

import numpy as np

from latefleet.encoder.backbones.architecture import Affine, Architecture, Layer
from latefleet.encoder.cpu import linear, program
from latefleet.encoder.cpu.products import CHANNELS, GROUP, ROW


class Buffer(NamedTuple):
    """Some rows of every tile of a pass's activations."""

    first: int
    features: int

    @property
    def rows(self) -> slice:
        return slice(self.first, self.first + self.features)


class Network:
    """Holds the weights, and never changes, so that any number of passes can share it."""

    def __init__(self, source: Architecture) -> None:
        self._source = source
        self._steps: list[np.ndarray] = []
        self._keep_alive: list[np.ndarray] = []  # whatever the steps point into
        self.rows = 0  # in a tile

        self._width, self._head = source.width, source.head
        width, inner_width = source.width, source.inner_width
        self._hidden, self._heads, self._mixed, self._inner, self._rounded = map(
            self._buffer,
            (width, 3 * width, width, inner_width, linear.quantised_rows(max(width, inner_width))),
        )
        self._angles: dict[float, tuple[Buffer, np.ndarray]] = {}  # by theta
        self._words, self._positions, norm = source.embeddings()
        self._normalise(norm, self._hidden)
        for layer in source.layers():
            self._add_layer(layer)
        projection = source.checkpoint.projection()
        self.output = self._buffer(len(projection.weight))
        self._project(*projection, self.output)
        self.steps = np.concatenate(self._steps)

    def inputs(self, ids: np.ndarray, positions: np.ndarray) -> dict[Buffer, np.ndarray]:
        """What a pass starts with, each float32 [tokens, features]."""
        hidden = self._words[ids]
        if self._positions is not None:
            hidden += self._positions[positions]
        angles = {buffer: table[positions] for buffer, table in self._angles.values()}
        return {self._hidden: hidden, **angles}

    def _add_layer(self, layer: Layer) -> None:
        """It starts from a normalised hidden state that is quantised, and ends with one."""
        # The kernels rotate, and gate, neighbouring channels. Reordering those of queries and keys
        # alike changes no product of the two.
        heads, inner, angles, finish = layer.heads, layer.inner, None, linear.THEN_GELU
        if layer.theta:
            order = np.arange(3 * self._width)
            order[: 2 * self._width] = _pair_halves(2 * self._width, self._head)
            heads, angles = Affine(*(part[order] for part in heads)), self._rotation(layer.theta)
        if self._source.IS_GATED:
            order = _pair_halves(len(inner.bias), len(inner.bias))
            inner, finish = Affine(*(part[order] for part in inner)), linear.THEN_GEGLU
        # The buffer `_mixed` is free except during attention.
        normalised = self._hidden if self._source.NORMALISES_HIDDEN else self._mixed

        self._attend(*heads, layer.reach, angles)
        self._project(*layer.attention_output, self._hidden, finish=linear.ONTO_TARGET)
        self._normalise(layer.attention_norm, normalised)
        self._project(*inner, self._inner, finish=finish)
        self._quantise(self._inner)
        self._project(*layer.output, self._hidden, finish=linear.ONTO_TARGET)
        self._normalise(layer.output_norm, normalised)

    def _rotation(self, theta: float) -> Buffer:
        """It holds the cosine and then the sine for each pair of a head's channels."""
        if theta not in self._angles:
            angles = self._source.angles(theta)
            table = np.stack((np.cos(angles), np.sin(angles)), axis=2).reshape(-1, self._head)
            self._angles[theta] = self._buffer(self._head), table
        return self._angles[theta][0]

    def _attend(
        self, weight: np.ndarray, bias: np.ndarray, reach: int, angles: Buffer | None
    ) -> None:
        """Projects to queries, keys and values, attends `reach` tokens each way, and quantises."""
        scales = np.ones(len(bias), np.float32)
        scales[: self._width] = np.log2(np.e) / np.sqrt(self._head)  # softmax runs in base 2
        rotation = {"finish": linear.THEN_ROTATE, "extra": angles} if angles else {}
        self._project(weight * scales[:, None], bias * scales, self._heads, **rotation)
        sizes = {"outputs": self._width, "stride": self._head, "reach": reach}
        self._add(program.ATTEND, self._heads, self._mixed, **sizes)
        self._quantise(self._mixed)

    def _normalise(self, norm: Affine, target: Buffer) -> None:
        """Normalises the hidden state into `target`, and quantises that."""
        fields = {"scales": norm.weight, "bias": norm.bias, "epsilon": self._source.epsilon}
        self._add(program.NORMALISE, self._hidden, self._rounded, extra=target, **fields)

    def _quantise(self, source: Buffer) -> None:
        self._add(program.QUANTISE, source, self._rounded)

    def _project(self, weight: np.ndarray, bias: np.ndarray, target: Buffer, **fields: Any) -> None:
        """A linear layer, from whatever was quantised last."""
        packed = linear.pack(weight, bias)
        self._add(
            program.PROJECT,
            self._rounded,
            target,
            features=weight.shape[1],
            outputs=len(weight),
            stride=linear.TASK_CHANNELS,
            weights=packed.blocks,
            scales=packed.scales,
            bias=packed.bias,
            head=self._head,
            **fields,
        )

    def _add(self, kind: int, source: Buffer, target: Buffer, **fields: Any) -> None:
        step = np.zeros(1, program.STEP)
        step["kind"], step["features"] = kind, source.features
        step["outputs"] = step["stride"] = 1
        for name, value in (fields | {"source": source, "target": target}).items():
            if isinstance(value, np.ndarray):
                self._keep_alive.append(value)
                value = value.ctypes.data
            step[name] = value.first * ROW if isinstance(value, Buffer) else value
        self._steps.append(step)

    def _buffer(self, features: int) -> Buffer:
        buffer = Buffer(self.rows, features)
        # The kernels write whole blocks of channels and read whole groups of features.
        self.rows += features + max(CHANNELS, GROUP)
        return buffer


def _pair_halves(channels: int, run: int) -> np.ndarray:
    """An order that interleaves the two halves of each `run` channels."""
    return np.arange(channels).reshape(-1, 2, run // 2).transpose(0, 2, 1).ravel()
