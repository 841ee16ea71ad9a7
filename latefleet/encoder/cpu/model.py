"""Runs a network's forward passes on the kernels."""

from collections.abc import Sequence
from concurrent.futures import Future
from queue import LifoQueue

import numpy as np

from latefleet.cores import usable_cores
from latefleet.encoder.cpu import program
from latefleet.encoder.cpu.network import Network
from latefleet.encoder.cpu.turns import Turns
from latefleet.encoder.threads import ThreadCount
from latefleet.encoder.tokenization import Window
from latefleet.forks import ForkSafePool
from latefleet.simd.dots import aligned
from latefleet.simd.vectors import LANES

_PASSES_AT_ONCE = 4  # more than a coordinator has: single queries, a bulk call and a write


class KernelModel:
    """Windows are packed end to end, with no padding. Passes take turns on all the threads."""

    batch_tokens = 512  # a pass's activations stay in the last-level cache

    def __init__(self, network: Network, threads: int | None) -> None:
        self._network = network
        # Busy cores count too, since a thread that loses its core does not hold up a pass.
        self._threads = ThreadCount(threads, usable_cores)
        self._pool = ForkSafePool(max(1, self._threads.most - 1), "encoder")
        self._leader = ForkSafePool(1, "queries")
        self._turns = Turns()
        self._spare: LifoQueue[np.ndarray | None] = LifoQueue()  # activations, made on first use
        for _ in range(_PASSES_AT_ONCE):
            self._spare.put(None)

    def forward(self, windows: Sequence[Window]) -> list[np.ndarray]:
        """Unit vectors, float32 [tokens, dim], for every position of each window."""
        lengths = [len(window.ids) for window in windows]
        ends = np.cumsum(lengths)
        starts = ends - lengths
        stops = starts + [window.attended for window in windows]
        spans = np.repeat(np.column_stack((starts, stops, ends)), lengths, axis=0)
        vectors = self._vectors(np.concatenate([window.ids for window in windows]), spans)
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return np.split(vectors, ends[:-1])

    def submit(self, windows: Sequence[Window]) -> Future[list[np.ndarray]]:
        return self._leader.submit(self.forward, windows)

    def _vectors(self, ids: np.ndarray, spans: np.ndarray) -> np.ndarray:
        network, tokens = self._network, len(ids)
        tiles, usual_tiles = -(-tokens // LANES), self.batch_tokens // LANES
        activations, reusable = self._spare.get(), None
        try:
            if activations is None or tiles > usual_tiles:
                activations = aligned((max(tiles, usual_tiles), network.rows, LANES), np.float32)
            for buffer, values in network.inputs(ids, np.arange(tokens) - spans[:, 0]).items():
                padded = np.zeros((tiles, LANES, buffer.features), np.float32)
                padded.reshape(-1, buffer.features)[:tokens] = values
                activations[:tiles, buffer.rows] = padded.transpose(0, 2, 1)
            self._run(program.Pass(network.steps, spans, activations))
            vectors = activations[:tiles, network.output.rows].transpose(0, 2, 1).copy()
            # Not after an interruption, when threads may still be writing.
            reusable = activations if tiles <= usual_tiles else None
        finally:
            self._spare.put(reusable)
        return vectors.reshape(-1, network.output.features)[:tokens]

    def _run(self, work: program.Pass) -> None:
        while work.done < work.tasks:
            with self._turns.take(work):
                for _ in range(self._threads.now() - 1):
                    self._pool.submit(self._help, work)
                work.run()

    def _help(self, work: program.Pass) -> None:
        work.run()  # a method, so that the weights outlive a thread that is late
