"""A model as a list of kernel steps. Each architecture is a subclass that lists its own."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from latefleet.encoder.cpu import linear, program
from latefleet.encoder.cpu.products import CHANNELS, GROUP, ROW
from latefleet.encoder.files import Checkpoint


class Buffer(NamedTuple):
    """Some rows of every tile of a pass's activations."""

    first: int
    features: int

    @property
    def rows(self) -> slice:
        return slice(self.first, self.first + self.features)


class Network:
    """Holds the weights, and never changes, so that any number of passes can share it."""

    PREFIX: ClassVar[str]  # of the weights' names, unless the backbone was saved alone

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._config = checkpoint, checkpoint.config
        has_prefix = any(name.startswith(self.PREFIX) for name in checkpoint.weights)
        self._prefix = self.PREFIX if has_prefix else ""
        self._steps: list[np.ndarray] = []
        self._keep_alive: list[np.ndarray] = []  # whatever the steps point into
        self.rows = 0  # in a tile

        self._width = width = self._config["hidden_size"]
        self._head = width // self._config["num_attention_heads"]
        inner_width = self._config["intermediate_size"]
        self._hidden, self._heads, self._mixed, self._inner, self._rounded = map(
            self._buffer,
            (width, 3 * width, width, inner_width, linear.quantised_rows(max(width, inner_width))),
        )
        self._add_backbone()
        projection = checkpoint.projection()
        self.output = self._buffer(len(projection.weight))
        self._project(*projection, self.output)
        self.steps = np.concatenate(self._steps)

    @staticmethod
    def supports(config: dict[str, Any]) -> bool:
        """Whether the steps compute what transformers does with this configuration."""
        raise NotImplementedError

    def inputs(self, ids: np.ndarray, positions: np.ndarray) -> dict[Buffer, np.ndarray]:
        """What a pass starts with, each float32 [tokens, features]."""
        raise NotImplementedError

    def _add_backbone(self) -> None:
        """Adds the steps from the inputs to the last hidden state, which they leave quantised."""
        raise NotImplementedError

    def _attend(
        self, weight: np.ndarray, bias: np.ndarray, reach: int, angles: Buffer | None = None
    ) -> None:
        """Projects to queries, keys and values, attends `reach` tokens each way, and quantises."""
        scales = np.ones(len(bias), np.float32)
        scales[: self._width] = np.log2(np.e) / np.sqrt(self._head)  # softmax runs in base 2
        rotation = {"finish": linear.THEN_ROTATE, "extra": angles} if angles else {}
        self._project(weight * scales[:, None], bias * scales, self._heads, **rotation)
        sizes = {"outputs": self._width, "stride": self._head, "reach": reach}
        self._add(program.ATTEND, self._heads, self._mixed, **sizes)
        self._quantise(self._mixed)

    def _normalise(
        self, scales: np.ndarray, bias: np.ndarray, epsilon: float, target: Buffer
    ) -> None:
        """Normalises the hidden state into `target`, and quantises that."""
        fields = {"scales": scales, "bias": bias, "epsilon": epsilon, "extra": target}
        self._add(program.NORMALISE, self._hidden, self._rounded, **fields)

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

    def _read(self, name: str, *shape: int) -> np.ndarray:
        return self._checkpoint.tensor(self._prefix + name, shape)
