"""Documents as columns of arrays, which can be cut and joined without decoding them.

Besides a segment's columns there are `raw` (uncompressed float16 vectors, where they are kept),
`given` (1 if the caller supplied the vectors), `deleted`, and `generations` (of each row's write).
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from latefleet.api.results import Document
from latefleet.index.segment import NO_PASSAGES, RAGGED, STRING_COLUMNS, Strings, content_at

if TYPE_CHECKING:
    from latefleet.codec.codebook import Codebook

FLAT = {"given": np.uint8, "deleted": np.uint8, "generations": np.int64}  # one value a document

Run = dict[str, np.ndarray]  # views of consecutive documents; offsets need not start at 0


class Rows:
    """The rows of a segment or a write-ahead log file. A deleted row has only an id."""

    def __init__(self, arrays: Mapping[str, np.ndarray], codebook: "Codebook") -> None:
        """Columns that are left out are empty. A segment's derived arrays are ignored."""
        self.count, self._codebook = len(arrays["id_offsets"]) - 1, codebook
        empty: dict[str, Any] = {
            **dict.fromkeys(RAGGED, np.zeros(self.count + 1, np.int64)),
            **dict.fromkeys(STRING_COLUMNS, np.zeros(0, np.uint8)),
            **{name: np.zeros(self.count, dtype) for name, dtype in FLAT.items()},
            **codebook.allocate(0)._asdict(),
            "passages": NO_PASSAGES,
            "raw": np.zeros((0, codebook.dim), np.float16),
        }
        self.arrays = {name: arrays.get(name, default) for name, default in empty.items()}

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

    def run(self, start: int = 0, stop: int | None = None) -> Run:
        stop = self.count if stop is None else stop
        run = {name: self[name][start:stop] for name in FLAT}
        for offsets, columns in RAGGED.items():
            bounds = run[offsets] = self[offsets][start : stop + 1]
            run |= {column: self[column][bounds[0] : bounds[-1]] for column in columns}
        return run

    def take(self, chosen: np.ndarray) -> "Rows":
        """The documents that a bool array marks."""
        return self if chosen.all() else self.at(np.flatnonzero(chosen))

    def at(self, positions: np.ndarray) -> "Rows":
        """These documents, in this order. Consecutive ones are copied together."""
        positions = np.asarray(positions, np.int64)
        starts = positions[np.diff(positions, prepend=-2) != 1]
        stops = positions[np.diff(positions, append=-2) != 1] + 1
        arrays = {name: self[name][positions] for name in FLAT}
        for name, columns in RAGGED.items():
            offsets = self[name]
            lengths = offsets[positions + 1] - offsets[positions]
            arrays[name] = np.cumulative_sum(lengths, include_initial=True)
            if arrays[name][-1]:
                runs = list(map(slice, offsets[starts].tolist(), offsets[stops].tolist()))
                for column in columns:
                    arrays[column] = np.concatenate([self[column][run] for run in runs])
        return Rows(arrays, self._codebook)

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


def join_offsets(blocks: Iterable[np.ndarray]) -> np.ndarray:
    lengths = np.concatenate([block[1:] - block[:-1] for block in blocks])
    return np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)


def latest(batches: Iterable[Rows], codebook: "Codebook") -> Rows:
    """The newest row for each id. `batches` are oldest first, and none repeats an id."""
    seen: set[str] = set()
    runs: list[Run] = []
    for rows in reversed(list(batches)):
        runs.insert(0, rows.take(np.array([id_ not in seen for id_ in rows.ids], bool)).run())
        seen.update(rows.ids)
    return Rows.join(runs, codebook)
