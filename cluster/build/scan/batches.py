"""A batch: consecutive documents, which wait in the work folder until a segment holds them.

Its files are the documents, their numbers of vectors, and any vectors that their rows gave.
"""

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from cluster.build.resume.workfolder import WorkFolder
from latefleet.codec.pooling import pooled_count
from latefleet.encoder.spec import EncoderSpec
from latefleet.index.segment import Strings, pack_fields, pack_passages

if TYPE_CHECKING:
    from latefleet.encoder.tokenization import Tokenizer


def batch_file(batch: str) -> str:
    return f"batches/{batch}.npz"


def lengths_file(batch: str) -> str:
    return f"batches/{batch}.lengths.npz"


def vectors_file(batch: str) -> str:
    return f"batches/{batch}.vectors"


class BatchWriter:
    """Saves a piece's batches, or nothing without `work`. `lengths` is as `Part.lengths` gives."""

    def __init__(
        self, work: WorkFolder | None, piece: str, lengths: np.ndarray | None, encodes: bool
    ) -> None:
        self._work, self._piece, self._lengths, self._encodes = work, piece, lengths, encodes
        self._fields: list[tuple[bytes, bytes, bytes]] = []
        self._vectors: list[np.ndarray | None] = []
        self._saved = 0  # documents
        self.names: list[str] = []

    def add(self, fields: tuple[bytes, bytes, bytes], vectors: np.ndarray | None) -> None:
        """`vectors` are float16, and already pooled."""
        if self._work:
            self._fields.append(fields)
            self._vectors.append(vectors)

    def end_batch(self) -> None:
        if not (self._work and self._fields):
            return
        self.names.append(name := f"{self._piece}-{len(self.names)}")
        if given := [each for each in self._vectors if each is not None and len(each)]:
            self._work.save_rows(vectors_file(name), np.concatenate(given))
        lengths = np.array([0 if each is None else len(each) for each in self._vectors])
        columns = {
            "given": np.array(
                [v is not None or not self._encodes for v in self._vectors], np.uint8
            ),
            "given_offsets": np.cumulative_sum(lengths, include_initial=True),
        }
        self._work.save(batch_file(name), pack_fields(self._fields) | columns)
        if self._lengths is not None:
            own = self._lengths[self._saved :][: len(self._fields)]
            self._work.save(lengths_file(name), {"lengths": own})
        elif not self._encodes:
            self._work.save(lengths_file(name), {"lengths": lengths, "vectors": lengths})
        self._saved += len(self._fields)
        self._fields, self._vectors = [], []


def texts_to_encode(batch: dict[str, np.ndarray], start: int, stop: int) -> list[str]:
    """A document whose vectors were given counts as empty text, which yields none."""
    texts = Strings(batch, "text")
    return ["" if batch["given"][at] else texts[at] for at in range(start, stop)]


def count_batch(
    work: WorkFolder, batch: str, spec: EncoderSpec, truncate: int | None, pool: int
) -> dict[str, np.ndarray]:
    """Saves and returns each document's vector counts and passages, and [unknown, all] tokens."""
    if work.has(lengths_file(batch)):
        return work.load(lengths_file(batch))
    arrays = work.load(batch_file(batch))
    texts, given = (
        texts_to_encode(arrays, 0, len(arrays["given"])),
        np.diff(arrays["given_offsets"]),
    )
    documents = [tokenizer(spec).split(text, truncate) for text in texts]
    counted = {
        "lengths": given + [document.count() for document in documents],
        "vectors": given + [document.count(pool) for document in documents],
        "unknown": np.sum([tokenizer(spec).count_unknown(text, truncate) for text in texts], 0),
        **pack_passages([document.pooled_passages(pool) for document in documents]),
    }
    work.save(lengths_file(batch), counted)
    return counted


def pooled_lengths(counted: dict[str, np.ndarray], pool: int) -> np.ndarray:
    """Each document's number of vectors after pooling, from a batch's lengths file."""
    return counted.get("vectors", pooled_count(counted["lengths"], pool))


@lru_cache(maxsize=1)
def tokenizer(spec: EncoderSpec) -> "Tokenizer":
    from latefleet.encoder.tokenization import Tokenizer

    return Tokenizer(spec)
