"""Turns checked queries into the vectors that shards search."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from math import frexp
from typing import TYPE_CHECKING, Any

import numpy as np

from coordinator.search.call import Call, FairSemaphore
from latefleet.api.errors import InvalidArgument
from latefleet.api.requests import CheckedQuery
from latefleet.devices import choose_device
from latefleet.index.updates.ingest import model_identity

if TYPE_CHECKING:
    from latefleet.encoder.batching import QueryBatcher
    from latefleet.encoder.encoder import Encoder
    from latefleet.encoder.tokenization import Window
    from latefleet.index.reader import Index


_SMALLEST, _LARGEST = 1e-8, 1e12  # sums of squares that are passed on as they are
UNREADABLE = (
    "the index's model knows no word of the query, so the query finds nothing; the model may be "
    "for another language"
)


class QueryEncoding:
    """Loads the index's model when the first text arrives, so that vectors never pay for it."""

    def __init__(
        self,
        dim: int,
        spec: Mapping[str, Any] | None,
        model: str | None = None,
        threads: int | None = None,
        device: str = "cpu",
    ) -> None:
        if spec is None and model is not None:
            raise InvalidArgument(
                "this index records no model, so another cannot be checked against its vectors; "
                "leave the model out, or build the index again with --model"
            )
        self._dim = dim
        self._spec = spec
        self.model = model
        self._moved = (model_identity(spec), model)  # handed on, for a switch back
        self._threads = threads
        self._device = device
        self._loaded: tuple[Encoder, QueryBatcher] | None = None
        self._loading = threading.Lock()
        self._turn = FairSemaphore(1)

    def warm(self) -> None:
        if self._spec is not None:
            self._load()[0].warm()

    def following(self, index: "Index") -> "QueryEncoding":
        """Itself, unless that generation has another model."""
        if (index.dim, model_identity(index.encoder)) == (self._dim, model_identity(self._spec)):
            return self
        return self._of(index.dim, index.encoder)

    @property
    def loaded(self) -> "Encoder | None":
        """The index's model, if it has one."""
        return None if self._spec is None else self._load()[0]

    def encoder(self, spec: Mapping[str, Any]) -> "Encoder":
        """For a write, which may be to a generation whose model is not served yet."""
        if model_identity(spec) == model_identity(self._spec):
            return self._load()[0]
        return self._of(self._dim, spec)._load()[0]

    def is_readable(self, query: CheckedQuery, query_maxlen: int | None) -> bool:
        if not isinstance(query, str):
            return True
        return self._load()[0].tokenizer.is_readable(query, query_maxlen)

    def encode_documents(
        self, texts: list[str], truncate: int | None, call: Call
    ) -> Iterator[tuple[int, np.ndarray]]:
        """A text's position with some of its vectors, in order. An unreadable text has none."""
        tokenizer = self._load()[0].tokenizer
        windows = (
            (at, window)
            for at, text in enumerate(texts)
            for window in tokenizer.stored_windows(text, truncate)
            if window.kept.any()
        )
        return self._in_passes(windows, call)

    def encode(
        self, queries: list[CheckedQuery], query_maxlen: int | None, call: Call | None = None
    ) -> list[np.ndarray]:
        """Refuses unreadable text, since a search could not tell its vectors from any others."""
        for query in queries:
            if not self.is_readable(query, query_maxlen):
                raise InvalidArgument(f"{query!r:.60}: {UNREADABLE}")
        return self.encode_readable(queries, query_maxlen, call or Call())

    def encode_readable(
        self, queries: list[CheckedQuery], query_maxlen: int | None, call: Call
    ) -> list[np.ndarray]:
        """float32 [tokens, dim] each."""
        texts, vectors = [], []
        for query in queries:
            if isinstance(query, str):
                texts.append(query)
            elif query.shape[1] == self._dim:
                vectors.append(query)
            else:
                raise InvalidArgument(
                    f"the query vectors have dimension {query.shape[1]}, but this index holds "
                    f"dimension {self._dim}; encode queries with the model that encoded it"
                )
        if not texts:
            return vectors
        encoded = iter(self._encode_texts(texts, query_maxlen, call))
        return [next(encoded) if isinstance(query, str) else query for query in queries]

    def _of(self, dim: int, spec: Mapping[str, Any] | None) -> "QueryEncoding":
        model = self._moved[1] if model_identity(spec) == self._moved[0] else None
        encoding = QueryEncoding(dim, spec, model, self._threads, self._device)
        encoding._moved = self._moved
        return encoding

    def _encode_texts(
        self, texts: list[str], query_maxlen: int | None, call: Call
    ) -> list[np.ndarray]:
        encoder, batcher = self._load()
        if len(texts) == 1 and not call.niceness:
            return [batcher.encode(texts[0], query_maxlen)]
        windows = [encoder.tokenizer.query(text, query_maxlen) for text in texts]
        return [vectors for _, vectors in self._in_passes(enumerate(windows), call)]

    def _in_passes(
        self, windows: "Iterable[tuple[int, Window]]", call: Call
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Calls take turns, so that a lone query waits for one of their passes at most."""
        encoder = self._load()[0]
        for batch in _batches(windows, encoder.batch_tokens):
            call.check_cancelled()
            self._turn.take(call)
            try:
                encoded = encoder.encode_windows([window for _, window in batch])
            finally:
                self._turn.leave()
            yield from zip([at for at, _ in batch], encoded, strict=True)

    def _load(self) -> "tuple[Encoder, QueryBatcher]":
        if self._spec is None:
            raise InvalidArgument(
                "this index was built from vectors and has no model to encode text with; "
                "send query vectors, or build it again with --model"
            )
        with self._loading:
            if self._loaded is None:
                from latefleet.encoder.batching import QueryBatcher
                from latefleet.encoder.encoder import Encoder
                from latefleet.encoder.spec import EncoderSpec

                spec = EncoderSpec.from_json(self._spec)
                device = choose_device(self._device)
                encoder = Encoder(spec, model=self.model, device=device, threads=self._threads)
                self._loaded = encoder, QueryBatcher(encoder)
            return self._loaded


def _batches(
    windows: "Iterable[tuple[int, Window]]", budget: int
) -> "Iterator[list[tuple[int, Window]]]":
    batch: list[tuple[int, Window]] = []
    tokens = 0
    for at, window in windows:
        if batch and tokens + len(window.ids) > budget:
            yield batch
            batch, tokens = [], 0
        batch.append((at, window))
        tokens += len(window.ids)
    if batch:
        yield batch


def bring_into_range(query: np.ndarray) -> tuple[np.ndarray, float]:
    """A query to search instead, and the factor that restores its scores.

    The factor is a power of two, so that neither step rounds.
    """
    if _SMALLEST < float(np.vdot(query, query)) < _LARGEST:
        return query, 1.0
    _, exponent = frexp(np.abs(query).max())
    return np.ldexp(query, -exponent), 2.0**exponent
