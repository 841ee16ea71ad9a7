"""Checks queries, ids and other arguments, for the clients, the server and Searcher alike."""

from collections.abc import Callable, Iterable, Mapping
from math import isfinite
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from latefleet.api.errors import InvalidArgument
from latefleet.api.filters import Filter, check_filter
from latefleet.api.settings import (
    MAX_K,
    MAX_QUERY_CHARACTERS,
    MAX_QUERY_VECTORS,
    MAX_REPLICAS,
    MAX_SHARDS,
    check_count,
)

MAX_BATCH_QUERIES = 256  # in one call, where their k may also add up to at most MAX_K
MAX_IDS = MAX_K
MAX_IDS_WITH_VECTORS = 1_000
MAX_WAIT_SECONDS = 86_400
_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
Query: TypeAlias = str | ArrayLike
CheckedQuery: TypeAlias = str | np.ndarray  # float32 [tokens, dim], C-contiguous and writable
# Sums the squares of float32 vectors. A server passes a kernel, since NumPy's gives up the GIL.
Squares: TypeAlias = Callable[[np.ndarray], float]


def _squares(vectors: np.ndarray) -> float:
    return float(np.vdot(vectors, vectors))


def check_query(query: Query, squares: Squares = _squares) -> CheckedQuery:
    if not isinstance(query, str):
        return _check_vectors(query, squares)
    if not query or query.isspace():
        raise InvalidArgument("the query is empty; give text or query vectors")
    if len(query) > MAX_QUERY_CHARACTERS:
        raise InvalidArgument(
            f"the query has {len(query):,} characters; shorten it to {MAX_QUERY_CHARACTERS:,}"
        )
    check_unicode(query, "the query")
    return query


def check_queries(queries: Iterable[Query], squares: Squares = _squares) -> list[CheckedQuery]:
    checked = []
    for position, query in enumerate(as_list(queries, "queries")):
        try:
            checked.append(check_query(query, squares))
        except InvalidArgument as error:
            raise InvalidArgument(f"query {position} of the batch: {error}") from None
    return checked


def check_texts(queries: Iterable[str]) -> list[CheckedQuery]:
    texts = as_list(queries, "queries")
    if not all(isinstance(text, str) for text in texts):
        raise InvalidArgument("only texts can be encoded")
    return check_queries(texts)


def check_query_maxlen(query_maxlen: int | None) -> int | None:
    if query_maxlen is None:
        return None
    if not isinstance(query_maxlen, Integral) or not 1 <= query_maxlen <= MAX_QUERY_VECTORS:
        raise InvalidArgument(
            f"query_maxlen must be a number of tokens that the model takes, not {query_maxlen!r}"
        )
    return query_maxlen


def check_scale(shards: int | None, replicas: int | None, wait: float | None) -> None:
    if shards is None and replicas is None:
        raise InvalidArgument("give a number of shards, of replicas, or both")
    for name, value, most in (("shards", shards, MAX_SHARDS), ("replicas", replicas, MAX_REPLICAS)):
        if value is not None:
            check_count(name, value, most)
    check_wait(wait)


def check_wait(wait: float | None) -> None:
    if wait is not None and not (isinstance(wait, Real) and 0 <= wait <= MAX_WAIT_SECONDS):
        raise InvalidArgument(f"wait must be from 0 to {MAX_WAIT_SECONDS:,} seconds, not {wait!r}")


def check_ids(ids: Iterable[str], with_vectors: bool = False) -> list[str]:
    return check_strings(ids, "ids", MAX_IDS_WITH_VECTORS if with_vectors else MAX_IDS)


def check_strings(items: Iterable[str], name: str, most: int) -> list[str]:
    checked = as_list(items, name)
    if len(checked) > most:
        raise InvalidArgument(f"{len(checked):,} {name} were given; give at most {most:,} at once")
    for item in checked:
        if not isinstance(item, str):
            raise InvalidArgument(f"{name} are strings, and {item!r:.60} is not one")
        if not item.isascii():
            check_unicode(item, f"one of the {name}")
    return checked


def as_filter(given: Mapping[str, Any] | Filter | None) -> Filter | None:
    return given if isinstance(given, Filter) else check_filter(given)


def as_list(items: Iterable, name: str) -> list:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InvalidArgument(f"{name} must be a list, not {type(items).__name__}")
    return list(items)


def as_array(given: Any) -> np.ndarray:
    """Like np.asarray, but takes bfloat16, and torch tensors on any device or with gradients."""
    if type(given) is np.ndarray:
        is_bfloat16 = given.dtype.kind == "V" and given.dtype.name == "bfloat16"
        return given.astype(np.float32) if is_bfloat16 else given
    if hasattr(given, "detach"):  # torch need not be installed
        return (given.float() if given.is_floating_point() else given).numpy(force=True)
    if isinstance(given, list | tuple) and given and hasattr(given[0], "detach"):
        return np.asarray([as_array(row) for row in given])
    return as_array(np.asarray(given))


def check_unicode(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(
            f"{name} is not valid Unicode at character {error.start}; check its encoding"
        ) from None


def _check_vectors(query: ArrayLike, squares: Squares) -> np.ndarray:
    try:
        given = as_array(query)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgument(f"the query cannot be read as a NumPy array: {error}") from None
    is_float32 = given.dtype == np.float32
    if not is_float32 and not np.can_cast(given.dtype, np.float64, "same_kind"):
        raise InvalidArgument(
            f"a query is text or a [tokens, dim] array of real numbers, not {query!r:.60}"
        )
    if given.size == 0:
        raise InvalidArgument("the query is empty; give at least one query vector")
    if given.ndim != 2:
        raise InvalidArgument(f"query vectors must have the shape [tokens, dim], not {given.shape}")
    if len(given) > MAX_QUERY_VECTORS:
        raise InvalidArgument(
            f"the query has {len(given):,} vectors; give at most {MAX_QUERY_VECTORS:,}"
        )
    # If the sum of squares is finite, so is every component. That test takes a microsecond.
    if not (is_float32 and isfinite(squares(given))):
        _check_components(given)
    if is_float32 and given.flags.carray:
        return given
    return np.array(given, dtype=np.float32, order="C")


def _check_components(vectors: np.ndarray) -> None:
    finite = np.isfinite(vectors).all(axis=1)
    if not finite.all():
        row = int(finite.argmin())
        found = "NaN" if np.isnan(vectors[row]).any() else "infinity"
        raise InvalidArgument(f"query vector {row} holds {found}; every component must be finite")
    largest = max(float(vectors.max()), -float(vectors.min()))
    if largest and vectors.itemsize > 4 and not _SMALLEST <= largest <= _LARGEST:
        raise InvalidArgument(
            f"the query's largest component, {largest:.3g}, does not fit float32; rescale it"
        )
