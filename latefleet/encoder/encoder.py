"""Queries and documents to unit vectors, one for each token."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.encoder.backbones.architecture import Architecture
from latefleet.encoder.backbones.known import architecture
from latefleet.encoder.checkpoint import locate
from latefleet.encoder.files import Checkpoint
from latefleet.encoder.passages import EncodedDocument
from latefleet.encoder.spec import EncoderSpec
from latefleet.encoder.tokenization import Tokenizer, Window

if TYPE_CHECKING:
    from torch import Tensor

    from latefleet.encoder.cpu.network import Network

Item = TypeVar("Item")
PRECISIONS = ("auto", "int16", "fp16", "fp32")
# Packing weights takes half a second, so a build and the searcher that follows it share them.
_last_packed: dict[tuple[str, Path], "Network"] = {}


class ModelRunner(Protocol):
    batch_tokens: int  # the most that is worth passing to `forward` at once

    def forward(self, windows: Sequence[Window]) -> list[np.ndarray]:
        """Unit vectors, float32 [tokens, dim], for every position of each window."""

    def submit(self, windows: Sequence[Window]) -> Future[list[np.ndarray]]:
        """`forward`, on a thread of the model's."""


class Encoder:
    """The pinned model, loaded. Thread-safe.

    `model` says where the checkpoint is now, if it has moved. Unless `threads` fixes their number,
    up to 8 threads run, on the cores that are free.
    """

    def __init__(
        self,
        spec: EncoderSpec,
        *,
        model: str | Path | None = None,
        device: str = "cpu",
        threads: int | None = None,
        precision: str = "auto",
    ) -> None:
        if device.partition(":")[0] not in ("cpu", "cuda"):
            raise InvalidArgument(f"device must be cpu or cuda, not {device!r}")
        if precision not in PRECISIONS:
            raise InvalidArgument(
                f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}"
            )
        if threads is not None and threads < 1:
            raise InvalidArgument(f"threads must be at least 1, not {threads!r}")
        checkpoint = locate(spec, model)
        self.spec = spec
        self.tokenizer = Tokenizer(spec, checkpoint)
        known = None if spec.remote_code else architecture(checkpoint.config)
        self.precision = _choose_precision(bool(known), device, precision)
        known = None if self.precision == "fp32" else known  # transformers is the reference
        self.ignores_padding = bool(known)  # others might not, as a convolution would not
        self._model = _load_model(spec, checkpoint, known, device, self.precision, threads)

    @property
    def batch_tokens(self) -> int:
        """How many tokens one pass of the model takes."""
        return self._model.batch_tokens

    def encode_queries(
        self, texts: Sequence[str], query_maxlen: int | None = None
    ) -> list[np.ndarray]:
        """float32 [tokens, dim] each. `query_maxlen` cuts and pads to exactly that many tokens."""
        _check_many(texts)
        return self.encode_windows([self.tokenizer.query(text, query_maxlen) for text in texts])

    def encode_passages(
        self, texts: Sequence[str], truncate: int | None = None
    ) -> list[EncodedDocument]:
        """Documents as an index stores them. `truncate` keeps the first tokens, as one passage."""
        _check_many(texts)
        documents = [self.tokenizer.split(text, truncate) for text in texts]
        encoded = self._encode_joined([document.windows for document in documents])
        return list(map(EncodedDocument, encoded, [document.passages for document in documents]))

    def encode_documents(
        self, texts: Sequence[str], truncate: int | None = None, *, keep_unreadable: bool = False
    ) -> list[np.ndarray]:
        """float32 [vectors, dim] each, as one passage. `truncate` keeps only the first tokens.

        Unless `keep_unreadable`, as in colbert-ai and PyLate, an unknown token gets no vector, and
        a document with no readable token gets none at all.
        """
        _check_many(texts)
        split = partial(self.tokenizer.stored_windows, keep_unreadable=keep_unreadable)
        return self._encode_joined([split(text, truncate) for text in texts])

    def encode_windows(self, windows: Sequence[Window]) -> list[np.ndarray]:
        """The vectors at the kept positions of each window."""
        return [
            vectors[window.kept]
            for batch in batches(windows, self.batch_tokens, lambda window: window)
            for window, vectors in zip(batch, self._model.forward(batch), strict=True)
        ]

    def submit(self, windows: Sequence[Window]) -> Future[list[np.ndarray]]:
        """Starts one pass, which gives vectors for every position of each window, kept or not."""
        return self._model.submit(windows)

    def encode_on_device(self, ids: np.ndarray, lengths: np.ndarray) -> "Tensor":
        """float32 [rows, tokens, dim], for int32 [rows, tokens] whose rows have these lengths.

        The work goes to the calling thread's stream, and is neither awaited nor checked for NaN.
        """
        if (encode := getattr(self._model, "on_device", None)) is None:
            raise InvalidArgument("only the precisions fp16 and fp32 give tensors")
        return encode(ids, lengths)

    def warm(self) -> None:
        """Compiles kernels and captures graphs, so that neither delays a real query."""
        self.encode_queries(["warm"])
        if capture := getattr(self._model, "capture_graphs", None):
            capture()

    def _encode_joined(self, documents: list[list[Window]]) -> list[np.ndarray]:
        encoded = iter(self.encode_windows([window for parts in documents for window in parts]))
        none = np.empty((0, self.spec.dim), np.float32)
        return [np.concatenate([none, *(next(encoded) for _ in parts)]) for parts in documents]


def _choose_precision(is_known: bool, device: str, precision: str) -> str:
    has_kernels = device == "cpu" and is_known
    if precision == "auto":
        return "int16" if has_kernels else "fp32" if device == "cpu" else "fp16"
    if precision == "int16" and not has_kernels:
        raise InvalidArgument(
            "precision int16 is for BERT and ModernBERT models with GELU, on a CPU; "
            "leave precision as auto"
        )
    return precision


def _load_model(
    spec: EncoderSpec,
    checkpoint: Checkpoint,
    known: type[Architecture] | None,
    device: str,
    precision: str,
    threads: int | None,
) -> ModelRunner:
    # numba and torch each take long to import, and a model needs only one of them.
    if precision == "int16" and known:
        from latefleet.encoder.cpu.model import KernelModel
        from latefleet.encoder.cpu.network import Network

        if (packed := _last_packed.get(key := (spec.fingerprint, checkpoint.folder))) is None:
            _last_packed.clear()  # first, so that two models are not held at once
            packed = _last_packed[key] = Network(known(checkpoint))
        return KernelModel(packed, threads)
    from latefleet.encoder.torch_model import TorchModel

    return TorchModel(checkpoint, known, device, precision, threads, spec.remote_code)


def batches(
    items: Iterable[Item], budget: int, window_of: Callable[[Item], Window]
) -> Iterator[list[Item]]:
    """Consecutive items whose windows have at most `budget` tokens in all, or one with more."""
    batch: list[Item] = []
    tokens = 0
    for item in items:
        length = len(window_of(item).ids)
        if batch and tokens + length > budget:
            yield batch
            batch, tokens = [], 0
        batch.append(item)
        tokens += length
    if batch:
        yield batch


def _check_many(texts: Sequence[str]) -> None:
    if isinstance(texts, str):
        raise InvalidArgument("texts must be a list of strings, not one string; pass [text]")
