"""Turns checked queries into the vectors that shards search."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property, lru_cache
from math import frexp
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from coordinator.search.call import Call, FairSemaphore
from latefleet.api.errors import InvalidArgument
from latefleet.api.requests import CheckedQuery
from latefleet.devices import choose_device
from latefleet.encoder.cache import EncoderCache
from latefleet.index.manifest import model_identity
from latefleet.simd.target import brief_kernel

if TYPE_CHECKING:
    from latefleet.encoder.batching import QueryBatcher
    from latefleet.encoder.encoder import Encoder
    from latefleet.encoder.tokenization import Tokenizer, Window
    from latefleet.index.reader import Index


_SMALLEST, _LARGEST = 1e-8, 1e12  # a query with a sum of squares in this range is not rescaled
_CACHED_QUERIES = 512
_CACHED_CHARACTERS, _CACHED_MAXLEN = 200, 128  # longer queries would make the cache large
UNREADABLE = (
    "the index's model knows no word of the query, so the query finds nothing; the model may be "
    "for another language"
)


class Deferred(NamedTuple):
    """A text that is encoded only when its search's batch starts, with the batch's other texts."""

    window: "Window"
    held: list[np.ndarray]  # its vectors, once they are known


class QueryEncoding:
    """Loads the index's model on first use, so that searches with vectors never load it."""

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
        self._dim, self._spec, self.model = dim, spec, model
        self._relocated = (model_identity(spec), model)  # kept in case of a switch back
        self._threads, self._device = threads, device
        self._cache = EncoderCache(model, threads)
        self._model_lock = FairSemaphore(1)
        # A list that holds the query's vectors once they are known. A hit shows in a search's
        # time, so callers with different scopes share no entry.
        self._cached = lru_cache(_CACHED_QUERIES)(lambda scope, text, maxlen: list[np.ndarray]())

    def warm(self) -> None:
        if self._spec is not None:
            self._encoder().warm()

    def following(self, index: "Index") -> "QueryEncoding":
        """The encoding for another generation: this one, unless the model has changed."""
        if (index.dim, model_identity(index.encoder)) == (self._dim, model_identity(self._spec)):
            return self
        return self._for_model(index.dim, index.encoder)

    @property
    def loaded(self) -> "Encoder | None":
        """The index's model, if it has one."""
        return None if self._spec is None else self._encoder()

    @property
    def tokenizer(self) -> "Tokenizer":
        return self._encoder().tokenizer

    def encoder(self, spec: Mapping[str, Any]) -> "Encoder":
        """The encoder for a write, which may be to a generation whose model is not served yet."""
        if model_identity(spec) == model_identity(self._spec):
            return self._encoder()
        return self._for_model(self._dim, spec)._encoder()

    def is_readable(self, query: CheckedQuery, query_maxlen: int | None) -> bool:
        if not isinstance(query, str):
            return True
        # The first word nearly always settles it, and spares tokenising the query twice.
        texts = query.partition(" ")[0], query
        return any(self.tokenizer.is_readable(text, query_maxlen) for text in texts)

    def encode(
        self, queries: list[CheckedQuery], query_maxlen: int | None, call: Call | None = None
    ) -> list[np.ndarray]:
        """Refuses text with no known word, whose vectors would give meaningless results."""
        for query in queries:
            if not self.is_readable(query, query_maxlen):
                raise InvalidArgument(f"{query!r:.60}: {UNREADABLE}")
        return self.encode_readable(queries, query_maxlen, call or Call())

    def encode_readable(
        self,
        queries: list[CheckedQuery],
        query_maxlen: int | None,
        call: Call,
        use_cache: bool = False,
    ) -> list[np.ndarray]:
        """float32 [tokens, dim] each. Cached vectors are shared, so never write to them."""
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
        encoded = iter(self._encode_texts(texts, query_maxlen, call, use_cache))
        return [next(encoded) if isinstance(query, str) else query for query in queries]

    def defer(
        self, query: CheckedQuery, query_maxlen: int | None, call: Call, use_cache: bool
    ) -> Deferred | None:
        """For a text that a GPU must encode, where a pass takes as long for one as for many."""
        if not isinstance(query, str) or not self._is_on_gpu:
            return None
        if held := self._cache_entry(query, query_maxlen, call, use_cache):
            return None
        return Deferred(self.tokenizer.query(query, query_maxlen), held)

    def complete(self, queries: Sequence[np.ndarray | Deferred], call: Call) -> list[np.ndarray]:
        """The vectors of a batch of searches."""
        if texts := [each for each in queries if isinstance(each, Deferred) and not each.held]:
            encoded = self._batcher.submit_together([each.window for each in texts])
            for text, vectors in zip(texts, encoded, strict=True):
                text.held[:] = [_result(vectors, call)]
        return [each.held[0] if isinstance(each, Deferred) else each for each in queries]

    def _for_model(self, dim: int, spec: Mapping[str, Any] | None) -> "QueryEncoding":
        model = self._relocated[1] if model_identity(spec) == self._relocated[0] else None
        encoding = QueryEncoding(dim, spec, model, self._threads, self._device)
        encoding._relocated = self._relocated
        return encoding

    def _encode_texts(
        self, texts: list[str], query_maxlen: int | None, call: Call, use_cache: bool
    ) -> list[np.ndarray]:
        if len(texts) == 1 and not call.niceness:
            if not (held := self._cache_entry(texts[0], query_maxlen, call, use_cache)):
                held[:] = [_result(self._batcher.submit(texts[0], query_maxlen), call)]
            return held
        tokenizer = self._encoder().tokenizer
        windows = [tokenizer.query(text, query_maxlen) for text in texts]
        return [vectors for _, vectors in self.encode_windows(enumerate(windows), call)]

    def _cache_entry(
        self, text: str, query_maxlen: int | None, call: Call, use_cache: bool
    ) -> list[np.ndarray]:
        short = len(text) <= _CACHED_CHARACTERS and (query_maxlen or 0) <= _CACHED_MAXLEN
        scope = call.scope.json if call.scope else None
        return self._cached(scope, text, query_maxlen) if use_cache and short else []

    def encode_windows(
        self, windows: "Iterable[tuple[int, Window]]", call: Call
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Bulk calls run one batch at a time, so a single query competes with one batch at most."""
        from latefleet.encoder.encoder import batches

        encoder = self._encoder()
        for batch in batches(windows, encoder.batch_tokens, lambda pair: pair[1]):
            call.check_cancelled()
            self._model_lock.take(call)
            try:
                encoded = encoder.encode_windows([window for _, window in batch])
            finally:
                self._model_lock.leave()
            yield from zip([at for at, _ in batch], encoded, strict=True)

    def _encoder(self) -> "Encoder":
        if self._spec is None:
            raise InvalidArgument(
                "this index was built from vectors and has no model to encode text with; "
                "send query vectors, or build it again with --model"
            )
        return self._cache(self._spec, self._chosen_device)

    @cached_property
    def _chosen_device(self) -> str:
        return choose_device(self._device)

    @cached_property
    def _is_on_gpu(self) -> bool:
        return self._chosen_device == "cuda"

    @cached_property
    def _batcher(self) -> "QueryBatcher":
        from latefleet.encoder.batching import QueryBatcher

        return QueryBatcher(self._encoder())


def _result(vectors: Future[np.ndarray], call: Call) -> np.ndarray:
    """It waits in a way that lets the event loop go on."""
    if not vectors.done():
        vectors.add_done_callback(lambda _: call.wake())
    while not vectors.done():
        if call.cancelled and vectors.cancel():
            call.check_cancelled()
        call.sleep()
    return vectors.result()


def bring_into_range(query: np.ndarray) -> tuple[np.ndarray, float]:
    """Rescales a very large or small query. Returns it and the factor that restores its scores.

    The factor is a power of two, so that neither step rounds.
    """
    if _SMALLEST < sum_of_squares(query) < _LARGEST:
        return query, 1.0
    _, exponent = frexp(np.abs(query).max())
    return np.ldexp(query, -exponent), 2.0**exponent


@brief_kernel
def sum_of_squares(vectors: np.ndarray) -> float:
    total = np.float32(0)
    for component in vectors.ravel():
        total += component * component
    return float(total)
