"""Replays the launches of work that has been seen before, as one CUDA graph."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch

from latefleet.cuda.streams import Stream

Result = TypeVar("Result")
_MAX_KEYS = 128
_GRAPH_BYTES = 2**24  # besides its tensors: each graph's memory is a pool of whole blocks

_log = logging.getLogger(__name__)


class _Graph(NamedTuple):
    inputs: list[torch.Tensor]
    replay: Callable
    size: int


class Graphs(Generic[Result]):
    """An LRU cache of CUDA graphs, within `budget` bytes. For the stream's thread alone."""

    def __init__(self, stream: Stream, budget: int) -> None:
        self._stream, self._budget = stream, budget
        self._seen: OrderedDict[Hashable, _Graph | None] = OrderedDict()

    def run(
        self,
        key: Hashable,
        size: int,
        work: Callable[..., Result],
        inputs: Sequence[torch.Tensor],
    ) -> Result:
        """`work(*inputs)` on the device, whose launches must follow from `key` and the shapes.

        It takes `size` bytes. The result is valid until the next call. A pinned input must not
        change until the result has been read.
        """
        key = (key, *(tensor.shape for tensor in inputs))
        is_new = key not in self._seen
        graph = self._seen.pop(key, None)
        if graph is not None:
            for held, given in zip(graph.inputs, inputs, strict=True):
                held.copy_(given, non_blocking=True)
        else:
            copies = [tensor.to(self._stream.where, copy=True) for tensor in inputs]
            size += _GRAPH_BYTES
            self._make_room(0 if is_new else size)
            if is_new:  # run it plainly: a capture cannot compile, and the key may not recur
                result = work(*copies)
                self._seen[key] = None
                return result
            graph = _Graph(copies, self._capture(key, partial(work, *copies)), size)
        self._seen[key] = graph
        return graph.replay()

    def _capture(self, key: Hashable, work: Callable[[], Result]) -> Callable[[], Result]:
        try:
            return self._stream.capture(work)
        except Exception as error:  # the plain pass raises it again, if it was not the capture's
            _log.warning("%s runs without a CUDA graph, since its capture failed: %s", key, error)
            return work

    def _make_room(self, size: int) -> None:
        while self._seen and (
            len(self._seen) >= _MAX_KEYS
            or size + sum(graph.size for graph in self._seen.values() if graph) > self._budget
        ):
            self._seen.popitem(last=False)
