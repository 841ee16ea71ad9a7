"""Tokenises a batch, once, and keeps its windows until they are encoded."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cluster.build.resume.workfolder import WorkFolder
from cluster.build.scan.batches import batch_file, lengths_file, tokens_file
from latefleet.encoder.spec import EncoderSpec
from latefleet.index.segment import Strings, pack_passages

if TYPE_CHECKING:
    from latefleet.encoder.tokenization import SplitDocument, Tokenizer


class Windows(NamedTuple):
    """The model's input sequences, end to end."""

    ids: np.ndarray  # [tokens]
    kept: np.ndarray  # bool [tokens]: which of them yield a vector
    lengths: np.ndarray  # [windows]
    opens: np.ndarray  # bool [windows]: which of them start a passage

    @classmethod
    def of_documents(cls, saved: Mapping[str, np.ndarray], start: int, stop: int) -> "Windows":
        """`saved` is a batch's tokens file."""
        return cls(*(saved[name] for name in cls._fields)).between(*saved["firsts"][[start, stop]])

    @classmethod
    def joined(cls, parts: Iterable["Windows"]) -> "Windows":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def offsets(self) -> np.ndarray:
        return _offsets(self.lengths)

    def between(self, start: int, stop: int) -> "Windows":
        tokens, windows = slice(*self.offsets[[start, stop]]), slice(start, stop)
        return Windows(self.ids[tokens], self.kept[tokens], *(each[windows] for each in self[2:]))

    def passage_vectors(self) -> np.ndarray:
        """How many vectors each passage has."""
        return np.add.reduceat(self.kept, self.offsets[:-1][self.opens], dtype=np.int64)


def tokenize_batch(
    work: WorkFolder, batch: str, spec: EncoderSpec, truncate: int | None, pool: int
) -> dict[str, np.ndarray]:
    """Saves and returns each document's vector counts and passages, and [unknown, all] tokens."""
    if work.has(lengths_file(batch)):
        return work.load(lengths_file(batch))
    arrays = work.load(batch_file(batch))
    stored, given = Strings(arrays, "text"), np.diff(arrays["given_offsets"])
    # A document whose vectors were given counts as empty text, which yields none.
    texts = ["" if is_given else stored[at] for at, is_given in enumerate(arrays["given"].tolist())]
    documents, unknown = tokenizer(spec).split_all(texts, truncate)
    work.save(tokens_file(batch), _packed(documents))
    counted = {
        "lengths": given + [document.count() for document in documents],
        "vectors": given + [document.count(pool) for document in documents],
        "unknown": np.array(unknown),
        **pack_passages([document.pooled_passages(pool) for document in documents]),
    }
    work.save(lengths_file(batch), counted)
    return counted


@lru_cache(maxsize=1)
def tokenizer(spec: EncoderSpec) -> "Tokenizer":
    from latefleet.encoder.tokenization import Tokenizer

    return Tokenizer(spec)


def _packed(documents: list["SplitDocument"]) -> dict[str, np.ndarray]:
    windows = [window for document in documents for window in document.windows]
    ids = np.concatenate([np.empty(0, np.int32), *(window.ids for window in windows)])
    opens = [not at or len(each.passages) for each in documents for at in range(len(each.windows))]
    packed = Windows(
        ids.astype(np.min_scalar_type(ids.max(initial=0))),
        np.concatenate([np.empty(0, bool), *(window.kept for window in windows)]),
        np.array([len(window.ids) for window in windows], np.int32),
        np.array(opens, bool),
    )
    return packed._asdict() | {"firsts": _offsets([len(each.windows) for each in documents])}


def _offsets(lengths: np.ndarray | list[int]) -> np.ndarray:
    return np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)
