"""Documents as columns of arrays, which can be cut and joined without decoding them.

Besides a segment's columns there are `raw` (uncompressed float16 vectors, where they are kept),
`given` (1 if the caller supplied the vectors), `deleted`, and `generations` (of each row's write).
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from latefleet.api.results import Document
from latefleet.index.segment import STRING_COLUMNS, VECTOR_COLUMNS, Strings, content_at

if TYPE_CHECKING:
    from latefleet.codec.codebook import Codebook

# Each array of offsets, and the columns whose rows it divides among documents.
RAGGED = {
    "offsets": VECTOR_COLUMNS,
    "raw_offsets": ("raw",),
    **{offsets: (column,) for column, offsets in STRING_COLUMNS.items()},
}
FLAT = {"given": np.uint8, "deleted": np.uint8, "generations": np.int64}  # one value a document

Run = dict[str, np.ndarray]  # views of consecutive documents; offsets need not start at 0


class Rows:
    """The rows of a segment or a write-ahead log file. A deleted row has only an id."""

    def __init__(self, arrays: Mapping[str, np.ndarray], codebook: "Codebook") -> None:
        """Columns that are left out are empty."""
        self.count, self._codebook = len(arrays["id_offsets"]) - 1, codebook
        nothing = np.zeros(self.count + 1, np.int64)
        self.arrays: dict[str, Any] = {
            **dict.fromkeys(RAGGED, nothing),
            **dict.fromkeys(STRING_COLUMNS, np.zeros(0, np.uint8)),
            **{name: np.zeros(self.count, dtype) for name, dtype in FLAT.items()},
            **codebook.allocate(0)._asdict(),
            "raw": np.zeros((0, codebook.dim), np.float16),
            **arrays,
        }

    @classmethod
    def join(cls, runs: Sequence[Run], codebook: "Codebook") -> "Rows":
        if not runs:
            return cls({"id_offsets": np.zeros(1, np.int64)}, codebook)
        arrays = {name: [run[name] for run in runs] for name in runs[0]}
        joined = {
            name: join_offsets(blocks) if name in RAGGED else np.concatenate(blocks)
            for name, blocks in arrays.items()
        }
        return cls(joined, codebook)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    @cached_property
    def ids(self) -> list[str]:
        return Strings(self, "ids").between(0, self.count)

    def run(self, start: int, stop: int) -> Run:
        run = {name: self[name][start:stop] for name in FLAT}
        for offsets, columns in RAGGED.items():
            bounds = run[offsets] = self[offsets][start : stop + 1]
            run |= {column: self[column][bounds[0] : bounds[-1]] for column in columns}
        return run

    def runs(self, chosen: np.ndarray) -> Iterator[Run]:
        return (self.run(start, stop) for start, stop in spans(chosen))

    def take(self, chosen: np.ndarray) -> "Rows":
        return self if chosen.all() else Rows.join(list(self.runs(chosen)), self._codebook)

    def without_raw(self) -> "Rows":
        kept = {name: array for name, array in self.arrays.items() if not name.startswith("raw")}
        return Rows(kept, self._codebook)

    def document(self, position: int) -> Document:
        text, metadata = Strings(self, "text"), Strings(self, "metadata")
        return Document(Strings(self, "ids")[position], *content_at(text, metadata, position))

    def raw(self, position: int) -> np.ndarray | None:
        """A document's float16 vectors, if they were kept."""
        start, stop = self["raw_offsets"][position : position + 2]
        length = self["offsets"][position + 1] - self["offsets"][position]
        return self["raw"][start:stop] if stop - start == length else None


def spans(chosen: np.ndarray) -> list[list[int]]:
    """The start and stop of each run of True in a bool array."""
    return np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2).tolist()


def join_offsets(blocks: Iterable[np.ndarray]) -> np.ndarray:
    lengths = np.concatenate([block[1:] - block[:-1] for block in blocks])
    return np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)


def latest(batches: Iterable[Rows], codebook: "Codebook") -> Rows:
    """The newest row for each id. `batches` are oldest first, and none repeats an id."""
    seen: set[str] = set()
    runs: list[Run] = []
    for rows in reversed(list(batches)):
        runs[:0] = rows.runs(np.array([id_ not in seen for id_ in rows.ids], bool))
        seen.update(rows.ids)
    return Rows.join(runs, codebook)
