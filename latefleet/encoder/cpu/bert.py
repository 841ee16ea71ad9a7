"""Turns a BERT checkpoint into a list of kernel steps, and runs its forward passes."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np

from latefleet.encoder.cpu import attention, linear, program
from latefleet.encoder.cpu.products import CHANNELS, GROUP
from latefleet.encoder.files import Checkpoint
from latefleet.encoder.tokenization import Window
from latefleet.simd.dots import aligned
from latefleet.simd.vectors import LANES

_BATCH_TOKENS = 512  # a pass's activations stay in the last-level cache
_TASK_CHANNELS = 96
_MAX_DEFAULT_THREADS = 8  # a single query's smallest steps have only this many tasks


def supports(config: dict[str, Any]) -> bool:
    """Whether the kernels compute this architecture."""
    return (
        config.get("model_type") == "bert"
        and config.get("hidden_act") == "gelu"
        and config.get("position_embedding_type", "absolute") == "absolute"
        and not config.get("is_decoder")
        and config["hidden_size"] % (config["num_attention_heads"] * CHANNELS) == 0
    )


class Bert:
    """Windows are packed end to end, with no padding. One pass runs at a time, on all threads."""

    def __init__(self, checkpoint: Checkpoint, threads: int | None) -> None:
        cores = int(os.environ.get("OMP_NUM_THREADS") or numba.config.NUMBA_DEFAULT_NUM_THREADS)
        threads = threads or min(cores, _MAX_DEFAULT_THREADS)
        self.batch_tokens = max(_BATCH_TOKENS, checkpoint.max_tokens())
        self._network = _Network(checkpoint, self.batch_tokens)
        rows = attention.scratch_rows(checkpoint.max_tokens())
        self._scratch = aligned((threads, rows, LANES), np.float32)
        self._pool = ThreadPoolExecutor(threads, "encoder")
        self._lock = threading.Lock()

    def forward(self, windows: Sequence[Window]) -> list[np.ndarray]:
        """Unit vectors, float32 [tokens, dim], for every position of each window."""
        network = self._network
        lengths = [len(window.ids) for window in windows]
        ends = np.cumsum(lengths)
        starts, tokens = ends - lengths, int(ends[-1])
        stops = starts + [window.attended for window in windows]
        spans = np.repeat(np.column_stack((starts, stops, ends)), lengths, axis=0)
        tiles = -(-tokens // LANES)
        embedded = np.zeros((tiles, LANES, network.width), np.float32)
        rows = embedded.reshape(-1, network.width)
        for window, start, end in zip(windows, starts, ends, strict=True):
            np.add(network.words[window.ids], network.positions[: end - start], out=rows[start:end])
        with self._lock:
            network.hidden[:tiles, : network.width] = embedded.transpose(0, 2, 1)
            self._run(spans)
            vectors = network.output[:tiles, : network.dim].transpose(0, 2, 1).copy()
        vectors = vectors.reshape(-1, network.dim)[:tokens]
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return np.split(vectors, ends[:-1])

    def _run(self, spans: np.ndarray) -> None:
        shared = self._network.steps, spans, program.new_counters()
        try:
            for scratch in self._scratch[1:]:
                self._pool.submit(program.run, *shared, scratch.ctypes.data)
        finally:  # even if interrupted: a pass that has begun must end before the next begins
            program.run(*shared, self._scratch[0].ctypes.data)


class _Network:
    """The weights, the activations' buffers, and the steps that hold their addresses."""

    def __init__(self, checkpoint: Checkpoint, tokens: int) -> None:
        config = checkpoint.config
        self._checkpoint = checkpoint
        self._prefix = "bert." if any(n.startswith("bert.") for n in checkpoint.weights) else ""
        self._tiles = -(-tokens // LANES)
        self._steps: list[np.ndarray] = []
        self._keep_alive: list[np.ndarray] = []  # keeps alive whatever the steps point into

        self.width = width = config["hidden_size"]
        inner_width = config["intermediate_size"]
        self.words = self._read("embeddings.word_embeddings.weight", config["vocab_size"], width)
        self.positions = (
            self._read("embeddings.position_embeddings.weight", checkpoint.max_tokens(), width)
            + self._read("embeddings.token_type_embeddings.weight", -1, width)[0]
        )
        projection = checkpoint.projection()
        self.dim = len(projection.weight)
        self.hidden, self.output = self._buffer(width), self._buffer(self.dim)
        self._rounded = self._buffer(linear.quantised_rows(max(width, inner_width)))
        heads, mixed, inner = map(self._buffer, (3 * width, width, inner_width))

        self._normalise("embeddings")
        for number in range(config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            self._attend(f"{layer}.attention.self", heads, mixed)
            self._quantise(mixed, width)
            self._add_to_hidden(f"{layer}.attention.output", width)
            weight, bias = self._dense(f"{layer}.intermediate.dense", inner_width, width)
            self._project(weight, bias, inner, linear.THEN_GELU)
            self._quantise(inner, inner_width)
            self._add_to_hidden(f"{layer}.output", inner_width)
        self._project(projection.weight, projection.bias, self.output)
        self.steps = np.concatenate(self._steps)

    def _attend(self, name: str, heads: np.ndarray, mixed: np.ndarray) -> None:
        width = self.width
        head = width // self._checkpoint.config["num_attention_heads"]
        parts = [self._dense(f"{name}.{part}", width, width) for part in ("query", "key", "value")]
        weight, bias = (np.concatenate(tensors) for tensors in zip(*parts, strict=True))
        for tensor in (weight, bias):
            tensor[:width] *= np.float32(np.log2(np.e) / np.sqrt(head))  # softmax runs in base 2
        self._project(weight, bias, heads)
        self._add(program.ATTEND, heads, mixed, outputs=width, stride=head)

    def _add_to_hidden(self, name: str, inputs: int) -> None:
        weight, bias = self._dense(f"{name}.dense", self.width, inputs)
        self._project(weight, bias, self.hidden, linear.ONTO_TARGET)
        self._normalise(name)

    def _normalise(self, name: str) -> None:
        # Some versions of transformers save these under TensorFlow's names.
        is_renamed = f"{self._prefix}{name}.LayerNorm.gamma" in self._checkpoint.weights
        scales, bias = ("gamma", "beta") if is_renamed else ("weight", "bias")
        self._add(
            program.NORMALISE,
            self.hidden,
            self._rounded,
            features=self.width,
            scales=self._read(f"{name}.LayerNorm.{scales}", self.width),
            bias=self._read(f"{name}.LayerNorm.{bias}", self.width),
            epsilon=self._checkpoint.config.get("layer_norm_eps", 1e-12),
        )

    def _quantise(self, source: np.ndarray, features: int) -> None:
        self._add(program.QUANTISE, source, self._rounded, features=features)

    def _project(
        self, weight: np.ndarray, bias: np.ndarray, target: np.ndarray, finish: int = linear.PLAIN
    ) -> None:
        packed = linear.pack(weight, bias)
        self._add(
            program.PROJECT,
            self._rounded,
            target,
            features=weight.shape[1],
            outputs=len(weight),
            stride=_TASK_CHANNELS,
            weights=packed.blocks,
            scales=packed.scales,
            bias=packed.bias,
            finish=finish,
        )

    def _add(self, kind: int, source: np.ndarray, target: np.ndarray, **fields: Any) -> None:
        step = np.zeros(1, program.STEP)
        step["kind"], step["outputs"], step["stride"] = kind, 1, 1
        step["source_rows"], step["target_rows"] = source.shape[1], target.shape[1]
        for name, value in (fields | {"source": source, "target": target}).items():
            if isinstance(value, np.ndarray):
                self._keep_alive.append(value)
                value = value.ctypes.data
            step[name] = value
        self._steps.append(step)

    def _buffer(self, features: int) -> np.ndarray:
        # The kernels write whole blocks of channels and read whole groups of features.
        return aligned((self._tiles, features + max(CHANNELS, GROUP), LANES), np.float32)

    def _dense(self, name: str, outputs: int, inputs: int) -> tuple[np.ndarray, np.ndarray]:
        return self._read(f"{name}.weight", outputs, inputs), self._read(f"{name}.bias", outputs)

    def _read(self, name: str, *shape: int) -> np.ndarray:
        return self._checkpoint.tensor(self._prefix + name, shape)
