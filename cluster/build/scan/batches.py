"""A batch: consecutive documents, which wait in the work folder until a segment holds them.

Its files are the documents, their numbers of vectors, their tokens, and any vectors that their rows
gave.
"""

import numpy as np

from cluster.build.resume.workfolder import WorkFolder
from latefleet.codec.pooling import pooled_count
from latefleet.index.segment import pack_fields


def batch_file(batch: str) -> str:
    return f"batches/{batch}.npz"


def lengths_file(batch: str) -> str:
    return f"batches/{batch}.lengths.npz"


def tokens_file(batch: str) -> str:
    return f"batches/{batch}.tokens.npz"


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


def pooled_lengths(counted: dict[str, np.ndarray], pool: int) -> np.ndarray:
    """Each document's number of vectors after pooling, from a batch's lengths file."""
    return counted.get("vectors", pooled_count(counted["lengths"], pool))
