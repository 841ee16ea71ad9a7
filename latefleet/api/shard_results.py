"""What a shard answers. It is held in columns, so that a batch costs little more than one query."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

TO_THE_END = 2**31 - 1  # may stand for the end of a span that ends with its text


class Detail(IntEnum):
    """What a shard answers a search with."""

    SCORES = 0
    ESTIMATES = 1  # estimated scores, if that lets the shard skip the rescore
    DOCUMENTS = 2  # exact scores and the documents


@dataclass(slots=True)
class Contents:
    """The selected fields of some documents, as they are stored. Each column has one for each id.

    A reply has room for only so many bytes. A document that did not fit has its size, and
    empty fields.
    """

    sizes: np.ndarray  # int64: the bytes of its selected fields
    loaded: np.ndarray  # bool: whether it fitted
    texts: Sequence[bytes]  # UTF-8
    metadata: Sequence[bytes]  # a JSON object, or empty
    vectors: Sequence[np.ndarray] = ()  # float32 [tokens, dim], if they were asked for
    # int32 [ids, 2]: where each document's best passage starts and ends, in code points of its
    # text. Both are -1 if its vectors were given. Documents that did not fit have them too.
    spans: np.ndarray | None = None
    passage_texts: Sequence[bytes] = ()  # UTF-8, if the passage was asked for without the text
    # With `vectors`, int32 [passages, 3]: each passage's number of vectors, start and end.
    # A document of one passage has no rows.
    passages: Sequence[np.ndarray] = ()


@dataclass(slots=True)
class ShardResults:
    """One shard's hits for a batch of queries. Each query's are best first, ties by id.

    A get counts as one query, whose hits are the ids that were found, with scores of 0.
    """

    offsets: np.ndarray  # int64 [queries + 1]: where each query's hits start in the next two
    ids: Sequence[str]
    scores: np.ndarray  # float64
    # float64 [queries]. -1 if the query's scores are exact. Otherwise they are estimates, which
    # may be this much too low.
    margins: np.ndarray
    traces: np.ndarray  # float64 [queries, columns]; see traces.py
    contents: Contents | None = None  # if documents were asked for
    field_types: Mapping[str, Collection[str]] | None = None  # the types at each filtered field
    known_fields: Sequence[str] = ()  # spelling hints, if a filtered field does not exist
    last_stage: str = ""  # for `why`: the last stage before the rescore that its document entered
